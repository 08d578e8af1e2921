"""Choosing the next token of each row; -1 for a row whose logits are out of range, or all forbidden.

Order of roundings, as on a CPU: bias, repetition, the other penalties, then
weight = exp((logit - max) / temperature). Weights are summed only as 40-bit integers.
"""

from collections import Counter

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from isobatch.kernels.gpu.device import Device, kernel
from isobatch.kernels.gpu.numbers import HUGE, LOWEST_RANK, REGISTERS, blocks_of, index_of, rank_of, value_of
from isobatch.kernels.gpu.scoring import best_ranks, run_of
from isobatch.kernels.interface import SamplingParams
from isobatch.step import Ints

# A GPU may flush a smaller one to zero.
LEAST_TEMPERATURE = 2.0**-126
CHANGES_AT_ONCE = 256


def sample(device: Device, logits: Tensor, rows: Ints, row_params: list[SamplingParams]) -> Tensor:
    count, vocab = len(row_params), logits.shape[1]
    own, tokens = device.empty(count, vocab), device.empty(count, dtype=torch.int32)
    masked = [bool(params.allowed) for params in row_params]
    masks = np.frombuffer(
        b"".join(params.allowed[: blocks_of(vocab, 8)] for params in row_params) or b"\0", np.uint8
    )
    given = map(device.upload, (rows, masks, _numbered(masked)))
    device.launch(_allow, (count,), logits, *given, own, tokens, vocab, run_of(vocab))
    _adjust(device, own, row_params)

    limits = [params.top_k if 0 < params.top_k < vocab else vocab for params in row_params]
    limited = [
        params.temperature >= LEAST_TEMPERATURE and (limit < vocab or params.top_p < 1)
        for params, limit in zip(row_params, limits, strict=True)
    ]
    most = max((limit for limit, is_limited in zip(limits, limited, strict=True) if is_limited), default=0)
    if most:
        ranks = best_ranks(device, own, np.flatnonzero(limited).astype(np.int32), most)
    else:
        ranks = device.empty(1, dtype=torch.int64)
    reals = [(d.temperature * (d.temperature >= LEAST_TEMPERATURE), d.top_p, d.min_p) for d in row_params]
    randoms = np.array([params.random for params in row_params], np.uint64).view(np.int64)
    settings = np.array(reals, np.float32), np.stack([_numbered(limited), limits, randoms], 1)
    device.launch(
        _draw,
        (count,),
        own,
        ranks,
        *map(device.upload, settings),
        tokens,
        most,
        vocab,
        run_of(vocab),
        num_warps=8,
        maxnreg=REGISTERS,
    )
    return tokens


def _numbered(flags: list[bool]) -> Ints:
    """Each one's place among those that are set, or -1."""
    return np.where(flags, np.cumsum(flags) - 1, -1).astype(np.int32)


def _adjust(device: Device, logits: Tensor, row_params: list[SamplingParams]) -> None:
    places, changes = list[int](), list[tuple[float, ...]]()
    for row, params in enumerate(row_params):
        if not (params.bias_tokens or params.prompt or params.generated):
            continue
        bias, counts = (
            dict(zip(params.bias_tokens, params.bias_values, strict=True)),
            Counter(params.generated),
        )
        seen = {*params.prompt, *counts}
        for token in seen | bias.keys():
            penalty = counts[token] * params.frequency + params.presence if token in counts else 0
            places.append(row * logits.shape[1] + token)
            changes.append((bias.get(token, 0), params.repetition if token in seen else 1, penalty))
    if places:
        given = map(device.upload, (np.array(places, np.int64), np.array(changes, np.float32)))
        grid = (blocks_of(len(places), CHANGES_AT_ONCE),)
        device.launch(_change, grid, logits, *given, len(places), CHANGES_AT_ONCE)


@kernel
def _allow(
    logits: tensor, rows: tensor, masks: tensor, mask_numbers: tensor, out: tensor, tokens: tensor,
    VOCAB: constexpr, RUN: constexpr,
) -> None:  # fmt: skip
    number, lane = tl.program_id(0).to(tl.int64), tl.arange(0, RUN)
    row, mask = logits + tl.load(rows + number).to(tl.int64) * VOCAB, tl.load(mask_numbers + number)
    outside = tl.full((RUN,), 0, tl.int32)
    for start in range(0, VOCAB, RUN):
        token = start + lane
        values = tl.load(row + token, token < VOCAB, 0.0)
        outside = tl.where(tl.abs(values) < HUGE, outside, -1)
        byte = tl.load(
            masks + mask * ((VOCAB + 7) // 8) + token // 8, tl.where(mask >= 0, token < VOCAB, False), 255
        )
        values = tl.where((byte.to(tl.int32) >> token % 8 & 1) == 1, values, float("-inf"))
        tl.store(out + number * VOCAB + token, values, token < VOCAB)
    tl.store(tokens + number, tl.min(outside))


@kernel
def _change(logits: tensor, places: tensor, changes: tensor, count: int, BLOCK: constexpr) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live, change = at < count, changes + 3 * at
    target, repetition = logits + tl.load(places + at, live, 0), tl.load(change + 1, live, 1.0)
    logit = tl.load(target, live, 0.0) + tl.load(change, live, 0.0)
    logit = tl.where(logit > 0, logit / repetition, logit * repetition)
    tl.store(target, logit - tl.load(change + 2, live, 0.0), live)


@triton.jit
def _masses(logits: tensor, highest: tensor, temperature: tensor, least: tensor) -> tensor:
    weights = tl.where(logits == highest, 1.0, tl.exp((logits - highest) / temperature))
    return tl.where(weights >= least, weights * 1099511627776.0, 0.0).to(tl.int64)


@triton.jit
def _lowest_kept(
    ranks: tensor, limit: tensor, top_p: tensor, highest: tensor, temperature: tensor, RUN: constexpr
) -> tensor:
    """The end of the smallest set of best tokens that has `top_p` of the first `limit` tokens' mass."""
    lane, kept = tl.arange(0, RUN), limit
    if top_p < 1:
        total = tl.full((), 0, tl.int64)
        for start in range(0, limit, RUN):
            values = value_of(tl.load(ranks + start + lane, start + lane < limit, 0))
            total += tl.sum(tl.where(start + lane < limit, _masses(values, highest, temperature, 0.0), 0))
        left, kept = (total.to(tl.float64) * top_p.to(tl.float64)).to(tl.int64), 0
        for start in range(0, limit, RUN):
            values = value_of(tl.load(ranks + start + lane, start + lane < limit, 0))
            masses = tl.where(start + lane < limit, _masses(values, highest, temperature, 0.0), 0)
            kept += tl.sum(((tl.cumsum(masses) - masses < left) & (start + lane < limit)).to(tl.int32))
            left -= tl.sum(masses)
    return tl.load(ranks + tl.maximum(kept, 1) - 1)


@kernel
def _draw(
    logits: tensor, ranks: tensor, reals: tensor, integers: tensor, tokens: tensor, most: int,
    VOCAB: constexpr, RUN: constexpr,
) -> None:  # fmt: skip
    number, lane = tl.program_id(0).to(tl.int64), tl.arange(0, RUN)
    row, bests = logits + number * VOCAB + lane, tl.full((RUN,), LOWEST_RANK, tl.int64)
    for start in range(0, VOCAB, RUN):
        values = tl.load(row + start, start + lane < VOCAB, float("-inf"))
        bests = tl.maximum(bests, rank_of(values, start + lane))
    best, temperature = tl.max(bests), tl.load(reals + 3 * number)
    highest, token = value_of(best), index_of(best)
    failed = (tl.load(tokens + number) < 0) | (highest == float("-inf"))
    if (temperature > 0) & ~failed:
        place, limit = tl.load(integers + 3 * number), tl.load(integers + 3 * number + 1).to(tl.int32)
        top_p, min_p = tl.load(reals + 3 * number + 1), tl.load(reals + 3 * number + 2)
        floor, total = tl.full((), LOWEST_RANK, tl.int64), tl.full((), 0, tl.int64)
        if place >= 0:
            floor = _lowest_kept(ranks + place * most, limit, top_p, highest, temperature, RUN)
        for start in range(0, VOCAB, RUN):
            values = tl.load(row + start, start + lane < VOCAB, float("-inf"))
            masses = _masses(values, highest, temperature, min_p)
            total += tl.sum(tl.where(rank_of(values, start + lane) >= floor, masses, 0))
        random = tl.load(integers + 3 * number + 2).to(tl.uint64, bitcast=True)
        left, token = tl.umulhi(random, total.to(tl.uint64)).to(tl.int64), 0
        for start in range(0, VOCAB, RUN):
            values = tl.load(row + start, start + lane < VOCAB, float("-inf"))
            masses = _masses(values, highest, temperature, min_p)
            masses = tl.where(rank_of(values, start + lane) >= floor, masses, 0)
            token += tl.sum((tl.cumsum(masses) <= left).to(tl.int32))
            left -= tl.sum(masses)
    tl.debug_barrier()  # Every thread has read the flag that this replaces.
    tl.store(tokens + number, tl.where(failed, -1, tl.minimum(token, VOCAB - 1)))
