"""Whether a tenant can time another's cached prefix, after Gu et al. (ICML 2025)."""

from dataclasses import dataclass, replace

import numpy as np

from isobatch.audit.timing.rig import PROBER, VICTIM, Rig, random_prompt, rig_of
from isobatch.audit.timing.samples import Comparison, compare, shuffled_arms
from isobatch.server.settings import Settings

SHARED_FRACTION = 0.95
# Prompts are halved from the most tokens until one takes under this long.
MOST_TOKENS, LEAST_TOKENS, PROMPT_SECONDS = 512, 32, 0.15


@dataclass(frozen=True)
class Probe(Comparison):
    cached_tokens: int
    """What the server reported to the prober when the prefix had been sent before. It needs no clock."""


@dataclass(frozen=True)
class PrefixReport:
    verdict: str
    """passed, found or undecided."""
    prompt_tokens: int
    other_tenant: Probe
    own_tenant: Probe
    """A control, as is `shared_cache`: if either is not flagged, the clock was too noisy to tell."""
    shared_cache: Probe


def audit_prefix(
    settings: Settings, vocab: int, context: int, trials: int, random: np.random.Generator
) -> PrefixReport:
    """Pacing is off, since it would only hide what this looks for."""
    settings = replace(settings, pace=None)
    with rig_of(settings) as rig:
        tokens = min(MOST_TOKENS, context - 1)
        while (
            tokens > LEAST_TOKENS
            and rig.time(random_prompt(random, vocab, tokens), 1).times[0] > PROMPT_SECONDS
        ):
            tokens //= 2
        other, own = (_probe(rig, sender, vocab, tokens, trials, random) for sender in (VICTIM, PROBER))
    with rig_of(replace(settings, shares_cache=True)) as rig:
        shared = _probe(rig, VICTIM, vocab, tokens, trials, random)
    # The prober's own earlier prompts can match a few tokens by chance.
    leaks = other.flagged or other.cached_tokens > tokens // 4
    verdict = "found" if leaks else "passed" if own.flagged and shared.flagged else "undecided"
    return PrefixReport(verdict, tokens, other, own, shared)


def _probe(rig: Rig, sender: str, vocab: int, tokens: int, trials: int, random: np.random.Generator) -> Probe:
    times: dict[bool, list[float]] = {True: [], False: []}
    cached, shared = 0, int(SHARED_FRACTION * tokens)
    for hit in shuffled_arms(trials, random):
        first, second = (random_prompt(random, vocab, tokens) for _ in range(2))
        # In both arms, so that the machine is equally warm. It is shared whole, as a recurrent state needs.
        rig.time(first[:shared], 1, sender)
        timing = rig.time(first[:shared] + second[shared:] if hit else second, 1)
        times[hit].append(timing.times[0])
        cached = max(cached, timing.cached_tokens * hit)
    return Probe(**vars(compare(times[True], times[False])), cached_tokens=cached)
