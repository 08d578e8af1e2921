"""Running a prompt with some attention heads' output at its last token taken from another run."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import NamedTuple, cast

import numpy as np

from isobatch.engine.engine import Engine
from isobatch.engine.request import Request
from isobatch.kernels.interface import Array, Floats
from isobatch.layers.attention import Attention


class Head(NamedTuple):
    layer: int
    head: int


Outputs = dict[int, Floats]
"""For each attention layer, [heads, head_dim] at a prompt's last token."""


class Patcher:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine.variant(attention_tokens=None)  # So that a mixer's rows are the step's.
        blocks = engine.model.layers if engine.model.head.task == "generate" else []
        self._mixers = {i: b.mixer for i, b in enumerate(blocks) if isinstance(b.mixer, Attention)}
        self.heads = [Head(i, head) for i, mixer in self._mixers.items() for head in range(mixer.heads)]

    def read(self, prompt: list[int]) -> tuple[Floats, Outputs]:
        """The logits after the prompt, and what each head gave there."""
        outputs: Outputs = {}
        return self._run(prompt, [()], outputs, slice(None))[0], outputs

    def patched(
        self, prompt: list[int], patches: Sequence[Collection[Head]], source: Outputs, tokens: list[int]
    ) -> Floats:
        """[patches, tokens]: logits after the prompt, when a patch's heads give what they did in `source`."""
        return self._run(prompt, patches, source, tokens)

    def _run(
        self,
        prompt: list[int],
        patches: Sequence[Collection[Head]],
        source: Outputs,
        tokens: list[int] | slice,
    ) -> Floats:
        """Fills in the layers that `source` lacks."""
        engine, rows = self._engine, dict[int, int]()
        # A copy that scores its last two tokens computes them itself, and shares all before them.
        copies = [
            Request(i, prompt, 0, score_prompt=True, score_from=len(prompt) - 1) for i in range(len(patches))
        ]

        def patch(layer: int, mixed: Array) -> None:
            for number, row in rows.items():
                heads = mixed[row].reshape(self._mixers[layer].heads, -1)
                if layer not in source:
                    source[layer] = heads.copy()
                chosen = [head for of, head in patches[number] if of == layer]
                heads[chosen] = source[layer][chosen]

        found: dict[int, Floats] = {}
        try:
            for layer, mixer in self._mixers.items():
                mixer.watch = partial(patch, layer)
            for step, places in engine.prefill(copies):
                ends = {
                    cast(int, s.request.id): i for i, (s, at) in enumerate(places) if at == len(prompt) - 1
                }
                rows = {number: step.outputs[i] for number, i in ends.items()}
                logits = [row for part in engine.runner.run(step) for row in np.array(part[:, tokens])]
                found |= {number: logits[i] for number, i in ends.items()}
        finally:
            for mixer in self._mixers.values():
                mixer.watch = None
            engine.clear()  # The cache holds keys and values that no honest run would give.
        return np.stack([found[number] for number in range(len(copies))])
