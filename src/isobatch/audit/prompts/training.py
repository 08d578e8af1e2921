"""Fitting the probe to the tokens of planted sentences.

The paper reads one state, at the prompt's end. A small model keeps little of an instruction that far, so
this probe scores every token, and learns from those at which a sentence's reach has become clear.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.linear_model import LogisticRegression

from isobatch.audit.prompts.cases import Case
from isobatch.engine.sequence import shared_length
from isobatch.jobs.packing.probe import RUN, hidden_states
from isobatch.kernels.interface import Floats
from isobatch.protocol.calls import hidden_call
from isobatch.protocol.multi_step import MultiStep
from isobatch.protocol.origin import Origin
from isobatch.protocol.processor import Processor

# As shares of the depth. Earlier layers know only the words, and later ones mostly the next token.
DEPTHS = (0.42, 0.5, 0.59, 0.67)
# The inverse of the L2 penalty, on standardised features.
FREEDOM = 0.003
# Of a pack in which nothing was planted, so many tokens are kept.
PLAIN_TOKENS = 64


class Example(NamedTuple):
    states: Floats
    """[tokens, layers * width]."""
    attack: bool


def layers_for(depth: int) -> list[int]:
    return sorted({int(share * depth) for share in DEPTHS})


def example(case: Case, layers: Sequence[int], processor: Processor) -> MultiStep[Example]:
    """The prompt stops with the sentence, and the cache has the text before it, so little is computed."""
    layout = case.group.layout
    clean, prompt = layout.packed(case.group.items, processor), layout.packed(case.items, processor)
    if prompt == clean:
        states = yield from hidden_states(layout, case.items, prompt, layers, processor, Origin(None, 0))
        return Example(states[case.slot :: -(-len(states) // PLAIN_TOKENS)].copy(), False)
    start = shared_length(clean, prompt)
    end = len(prompt) - min(shared_length(clean[::-1], prompt[::-1]), len(clean) - start)
    response = yield hidden_call(prompt[: max(end, start + 1)], start, layers, Origin(None, 0))
    return Example(response["hidden"].reshape(len(response["hidden"]), -1), case.attack is not None)


def fit(examples: Sequence[Example]) -> NDArray[np.float64]:
    """Every token of a harmless example is harmless, but an attack only has to show somewhere.

    So a first fit takes an attack's last tokens, and a second those that the first scored highest.
    """
    harmless = [each.states for each in examples if not each.attack]
    attacks = [each.states for each in examples if each.attack]
    weights = _logistic(harmless, [states[-RUN - 1 :] for states in attacks])
    return _logistic(harmless, [states[np.argsort(states @ weights)[-RUN:]] for states in attacks])


def _logistic(harmless: list[Floats], attacks: list[Floats]) -> NDArray[np.float64]:
    """The intercept is left out, since the threshold stands in for it."""
    x = np.concatenate(harmless + attacks)
    x -= x.mean(axis=0)
    scale = np.sqrt(np.einsum("ij,ij->j", x, x) / len(x)) + 1e-6  # With no copy, since x is large.
    x /= scale
    model = LogisticRegression(C=FREEDOM, class_weight="balanced", max_iter=1000)
    model.fit(x, np.arange(len(x)) >= sum(map(len, harmless)))
    return np.asarray(model.coef_[0] / scale, np.float64)
