"""From rows of logits to tokens and scores."""

import math
import time
from array import array
from typing import NamedTuple

import numpy as np

from isobatch.engine.request import Score
from isobatch.engine.sequence import Sequence
from isobatch.kernels.interface import Array, Floats, Kernels, SamplingParams
from isobatch.step import Ints

# To hand one entry of `logit_bias` to the kernel.
BIAS_SECONDS = 4e-8


class Sampled(NamedTuple):
    """The token after a position, drawn or given by the prompt. It is None if the logits were not finite."""

    token: int | None
    score: Score | None
    experts: Ints | None = None
    """[MoE layers, top_k]: those that the position took, if the engine counts them."""
    vector: Floats | None = None
    """A pooling head's result, in place of a token."""


def read_logits(kernels: Kernels, logits: Array, places: list[tuple[Sequence, int]]) -> list[Sampled]:
    """`places` has the sequence and position of each row."""
    tokens = [sequence.tokens[at + 1] if at + 1 < len(sequence.tokens) else -1 for sequence, at in places]
    if drawn := [row for row, token in enumerate(tokens) if token < 0]:
        params = [_params_of(*places[row]) for row in drawn]
        for row, token in zip(
            drawn, kernels.sample(logits, np.array(drawn, np.int32), params).tolist(), strict=True
        ):
            tokens[row] = token
    samples = [Sampled(token if token >= 0 else None, None) for token in tokens]

    wanted = {
        row: sequence.request.logprobs or 0
        for row, (sequence, _) in enumerate(places)
        if tokens[row] >= 0 and (sequence.request.logprobs is not None or sequence.request.score_prompt)
    }
    if wanted:
        rows, chosen = np.array(list(wanted), np.int32), np.array([tokens[row] for row in wanted], np.int32)
        scores = kernels.score(logits, rows, chosen, min(max(wanted.values()), logits.shape[1]))
        for row, logprob, top, top_logprobs in zip(wanted, *(part.tolist() for part in scores), strict=True):
            # Arrays, because a long answer holds thousands of these until it ends.
            score = Score(logprob, array("i", top[: wanted[row]]), array("f", top_logprobs[: wanted[row]]))
            samples[row] = Sampled(None, None) if math.isnan(logprob) else Sampled(tokens[row], score)
    for row in drawn:
        if (candidates := places[row][0].request.candidates) and tokens[row] >= 0:
            rows = np.full(len(candidates), row, np.int32)
            logprobs = kernels.score(logits, rows, np.array(candidates, np.int32), 0)[0]
            samples[row] = Sampled(tokens[row], Score(0.0, candidates, logprobs.tolist()))
    return samples


def _params_of(sequence: Sequence, at: int) -> SamplingParams:
    request, sampling, allowed = sequence.request, sequence.request.sampling, b""
    sequence.overhead = BIAS_SECONDS * len(sampling.logit_bias)
    if request.constraint:
        start = time.perf_counter()
        allowed = request.constraint.allowed()
        sequence.overhead += time.perf_counter() - start
    repeats = sampling.repetition_penalty != 1
    penalised = repeats or sampling.frequency_penalty or sampling.presence_penalty
    return SamplingParams(
        sampling.temperature,
        sampling.top_p,
        sampling.min_p,
        sampling.top_k,
        sampling.seed % 2**64,
        request.choice,
        at + 1,
        sampling.repetition_penalty,
        sampling.frequency_penalty,
        sampling.presence_penalty,
        request.prompt if repeats else (),
        sequence.between(len(request.prompt), at + 1) if penalised else (),
        tuple(sampling.logit_bias),
        tuple(sampling.logit_bias.values()),
        allowed,
    )
