"""Log probabilities, and the order of a row's tokens.

Order of summation: exp(logit - max) is summed in runs of 2,048 by the compiler's tree, and the runs are added
in f64. Sorting is by integers that are all different, so any method gives one result.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from isobatch.kernels.gpu.device import Device, kernel
from isobatch.kernels.gpu.numbers import HUGE, blocks_of, index_of, power_of_two, rank_of
from isobatch.step import Ints

RUN = 2048


def run_of(vocab: int) -> int:
    return min(power_of_two(vocab, 16), RUN)


def best_ranks(device: Device, logits: Tensor, rows: Ints, count: int) -> Tensor:
    """Of those rows' best tokens, from the best down."""
    vocab = logits.shape[1]
    ranks, run = device.empty(len(rows), vocab, dtype=torch.int64), run_of(vocab)
    device.launch(_rank, (len(rows), blocks_of(vocab, run)), logits, device.upload(rows), ranks, vocab, run)
    return ranks.topk(count).values if count < vocab else ranks.sort(descending=True).values


def score(
    device: Device, logits: Tensor, rows: Ints, tokens: Ints, top: int
) -> tuple[Tensor, Tensor, Tensor]:
    vocab, ranks = logits.shape[1], best_ranks(device, logits, rows, top) if top else None
    found = (
        device.empty(len(rows)),
        device.empty(len(rows), top, dtype=torch.int32),
        device.empty(len(rows), top),
    )
    totals = device.empty(len(rows), 2, dtype=torch.float64)
    given = logits, device.upload(rows), totals
    # The sum is a kernel of its own, so that it is the same whatever `top` the batch wants.
    device.launch(_normalise, (len(rows),), *given, device.upload(tokens), found[0], vocab, run_of(vocab))
    device.launch(_report, (len(rows), blocks_of(top, 128)), *given, ranks, *found[1:], top, vocab, 128)
    return found


@kernel
def _rank(logits: tensor, rows: tensor, ranks: tensor, VOCAB: constexpr, RUN: constexpr) -> None:
    number, token = tl.program_id(0).to(tl.int64), tl.program_id(1) * RUN + tl.arange(0, RUN)
    values = tl.load(logits + tl.load(rows + number).to(tl.int64) * VOCAB + token, token < VOCAB, 0.0)
    tl.store(ranks + number * VOCAB + token, rank_of(values, token), token < VOCAB)


@triton.jit
def _logprob(logit: tensor, highest: tensor, log_total: tensor) -> tensor:
    return (logit.to(tl.float64) - highest - log_total).to(tl.float32)


@kernel
def _normalise(
    logits: tensor,
    rows: tensor,
    totals: tensor,
    tokens: tensor,
    out: tensor,
    VOCAB: constexpr,
    RUN: constexpr,
) -> None:
    number, lane = tl.program_id(0), tl.arange(0, RUN)
    row, highests = logits + tl.load(rows + number).to(tl.int64) * VOCAB, tl.full((RUN,), -HUGE, tl.float32)
    for start in range(0, VOCAB, RUN):
        values = tl.load(row + start + lane, start + lane < VOCAB, -HUGE / 2)
        highests = tl.maximum(highests, tl.where(tl.abs(values) < HUGE, values, HUGE))
    highest, total = tl.max(highests), tl.full((), 0, tl.float64)
    for start in range(0, VOCAB, RUN):
        values = tl.load(row + start + lane, start + lane < VOCAB, float("-inf"))
        total += tl.sum(tl.exp(values - highest)).to(tl.float64)
    shift, log_total = tl.where(highest < HUGE, highest, float("nan")).to(tl.float64), tl.log(total)
    tl.store(totals + 2 * number, shift)
    tl.store(totals + 2 * number + 1, log_total)
    tl.store(out + number, _logprob(tl.load(row + tl.load(tokens + number)), shift, log_total))


@kernel
def _report(
    logits: tensor, rows: tensor, totals: tensor, ranks: tensor, tokens: tensor, out: tensor, top: int,
    VOCAB: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    number, place = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, live = number * top + place, place < top
    token = index_of(tl.load(ranks + at, live, 0))
    logit = tl.load(logits + tl.load(rows + number).to(tl.int64) * VOCAB + token, live, 0.0)
    tl.store(tokens + at, token, live)
    tl.store(out + at, _logprob(logit, tl.load(totals + 2 * number), tl.load(totals + 2 * number + 1)), live)
