"""Exact equality: across rows, threads and chunks, and with the order of summation that the docs state."""

import numpy as np
import pytest

from isobatch.kernels.cpu import CpuKernels
from isobatch.kernels.interface import GatedWeights, Routing
from isobatch.kernels.numerics import numerics_of
from isobatch.kernels.variants import usable_variants
from support.engines import bits, ints, step_of, weights

COUNTS = (2, 3, 7, 16, 17, 64, 65)


def mixed(normal, *shape):
    return normal(*shape) * np.exp2(np.round(3 * normal(*shape)))


def row_is_invariant(function, row, neighbours):
    alone = bits(function(row[None])[0])
    for count in COUNTS:
        for at in (0, count // 2, count - 1):
            batch = neighbours[:count].copy()
            batch[at] = row
            if bits(function(batch)[at]) != alone:
                return False
    return True


def hostile(normal, width):
    rows = mixed(normal, max(COUNTS), width)
    rows[1], rows[4, 3], rows[5] = np.nan, np.inf, 1e38
    return rows


def test_a_product_does_not_depend_on_other_rows(cpu, normal):
    matrix = cpu.matrix(weights(mixed(normal, 150, 531)))
    assert row_is_invariant(lambda x: cpu.linear(x, matrix), mixed(normal, 531), hostile(normal, 531))


def test_control_a_product_that_splits_k_for_few_rows_is_caught(normal):
    cpu, weight = CpuKernels(numerics_of("f32"), 1), mixed(normal, 150, 531)
    whole, head, tail = (cpu.matrix(weights(w.copy())) for w in (weight, weight[:, :256], weight[:, 256:]))

    def split_k(x):
        return (
            cpu.linear(x, whole)
            if len(x) > 4
            else cpu.linear(x[:, :256], head) + cpu.linear(x[:, 256:], tail)
        )

    assert not row_is_invariant(split_k, mixed(normal, 531), hostile(normal, 531))


def test_an_moe_layer_does_not_depend_on_other_rows(cpu, normal):
    shapes = [(50, 70), (50, 70), (70, 50)]
    experts = cpu.expert_set([GatedWeights(*(weights(normal(*s)) for s in shapes)) for _ in range(8)])
    router, norm = cpu.matrix(weights(normal(8, 70)), exact=True), normal(70)

    def layer(x):
        x = cpu.rms_norm(x, norm, 1e-6)
        choices, shares = cpu.route(cpu.linear(x, router), Routing(3))
        return cpu.combine(cpu.experts(x, choices, experts), shares)

    assert row_is_invariant(layer, mixed(normal, 70), hostile(normal, 70))


def test_threads_do_not_change_a_product(cpu, normal):
    part, x = weights(mixed(normal, 700, 1030)), mixed(normal, 230, 1030)
    others = [CpuKernels(cpu.numerics, threads, cpu.isa) for threads in (1, 7, 64)]
    assert len({bits(kernels.linear(x, kernels.matrix(part))) for kernels in (cpu, *others)}) == 1


@pytest.mark.parametrize("isa", usable_variants()[:-1])
def test_int8_blocks_of_every_height_equal_the_portable_ones(isa, normal):
    """A matrix unit overlaps its last bands of rows, and takes the weights in chunks, two strips at once."""
    x, choices = mixed(normal, 130, 1030), ints([[i % 3 // 2] for i in range(130)])
    part = weights(normal(300, 1030), normal(300))
    gated = GatedWeights(*(weights(normal(*shape)) for shape in [(40, 1030), (40, 1030), (1030, 40)]))

    def results(cpu, counts):
        matrix, experts = cpu.matrix(part), cpu.expert_set([gated, gated])
        return [(cpu.linear(x[:n], matrix), cpu.experts(x[:n], choices[:n], experts)) for n in counts]

    (whole,) = results(CpuKernels(numerics_of("int8"), 1, "portable"), [130])
    for got in results(CpuKernels(numerics_of("int8"), 1, isa), [*range(1, 70), 97, 130]):
        assert [bits(each) for each in got] == [bits(each[: len(got[0])]) for each in whole]


def test_many_rows_equal_a_few_at_a_time(cpu, normal):
    """Enough for the weights to be widened in advance, in the variants that do so."""
    matrix, x = cpu.matrix(weights(mixed(normal, 530, 131))), mixed(normal, 130, 131)
    assert bits(cpu.linear(x, matrix)) == bits(
        np.vstack([cpu.linear(part, matrix) for part in np.split(x, 10)])
    )


def test_a_plain_block_is_the_same_when_threads_take_its_rows_in_blocks(cpu, normal):
    up, down, x = cpu.matrix(weights(normal(90, 70))), cpu.matrix(weights(normal(70, 90))), normal(205, 70)
    assert bits(cpu.mlp(x, up, down, "gelu")) == bits(
        np.vstack([cpu.mlp(part, up, down, "gelu") for part in np.split(x, 5)])
    )


def round_bf16(x):
    word = x.view(np.uint32)
    rounded = ((word + 0x7FFF + (word >> 16 & 1)) & 0xFFFF0000).view(np.float32)
    return np.where(np.abs(x) < 2.0**-50, np.float32(0), rounded)


@pytest.mark.parametrize("scale", [1, 2.0**-49])
@pytest.mark.parametrize("isa", usable_variants())
def test_bf16_sums_in_the_order_of_its_version(isa, normal, scale):
    x, weight = mixed(normal, 9, 75) * np.float32(scale), mixed(normal, 40, 75) * np.float32(scale)

    def chain(order):
        total = np.zeros((9, 40), np.float32)
        for k in order:
            total += np.outer(round_bf16(x)[:, k], round_bf16(weight)[:, k])
        return total

    def product(version):
        kernels = CpuKernels(numerics_of("bf16", version), 1, isa)
        return bits(kernels.linear(x, kernels.matrix(weights(weight))))

    def blocks(size):
        starts = range(0, 75, size)
        return sum(sum(chain(range(k + odd, min(k + size, 75), 2)) for odd in (0, 1)) for k in starts)

    assert product(1) == bits(chain([*(k ^ 1 for k in range(74)), 74])) != bits(chain(range(75)))
    assert product(2) == bits(blocks(32)) != bits(blocks(16))


def attend_in_chunks(cpu, qkv, chunk, cache=None):
    cache, table = cache or cpu.pages(10, 2, 24, 24), [4, 9, 1, 7, 0, 3, 8, 2, 6]
    steps = [step_of((at, min(chunk, len(qkv) - at), table)) for at in range(0, len(qkv), chunk)]
    return np.vstack([cpu.attention(qkv[s.positions], 6, cache, cpu.batch(s), 0.2) for s in steps])


def test_attention_is_the_same_under_every_chunking(cpu, normal):
    qkv = 2 * normal(131, 240)
    assert len({bits(attend_in_chunks(cpu, qkv, n)) for n in (1, 7, 15, 16, 17, 63, 64, 65, 130, 131)}) == 1


def test_rows_that_read_a_shared_prefix_together_keep_their_bits(cpu, normal):
    cache, trunk = cpu.pages(40, 2, 24, 24), list(range(8))
    cpu.attention(normal(256, 240), 6, cache, cpu.batch(step_of((0, 256, range(16)))), 0.2)
    branch = [*trunk[:4], 8, 9, 10, 11]
    tables = [trunk, branch, trunk, trunk[:5], branch, trunk[:3], trunk[:4], list(range(16))]
    spans = [(16 * len(table), 1 + i % 3, [*table, 20 + i]) for i, table in enumerate(tables)]
    rows = [normal(count, 240) for _, count, _ in spans]
    together = cpu.attention(np.vstack(rows), 6, cache, cpu.batch(step_of(*spans)), 0.2)
    alone = [cpu.attention(x, 6, cache, cpu.batch(step_of(s)), 0.2) for x, s in zip(rows, spans, strict=True)]
    assert bits(together) == bits(np.vstack(alone))


@pytest.mark.parametrize("column", [150, 239], ids=["key", "value"])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_later_token_cannot_spoil_an_earlier_one(cpu, normal, column, poison):
    qkv = normal(40, 240)
    clean = attend_in_chunks(cpu, qkv, 40)
    qkv[21, column] = poison
    spoilt = attend_in_chunks(cpu, qkv, 40)
    assert bits(spoilt[:21]) == bits(clean[:21])
    assert np.isnan(spoilt[21:]).any()


def test_a_recycled_page_leaves_no_trace(cpu, normal):
    qkv, cache = normal(70, 240), cpu.pages(10, 2, 24, 24)
    for leftovers in (np.nan, np.inf, -1e18):
        attend_in_chunks(cpu, np.full((131, 240), leftovers, np.float32), 131, cache)
        assert bits(attend_in_chunks(cpu, qkv, 3, cache)) == bits(attend_in_chunks(cpu, qkv, 3))


def test_a_caller_that_flushes_denormals_changes_nothing(cpu, normal):
    import torch

    x = normal(4, 32) * np.float32(1e-30)
    matrix = cpu.matrix(weights(normal(16, 32) * np.float32(1e-10)), exact=True)
    expected = cpu.linear(x, matrix)
    assert expected.all()
    try:
        assert torch.set_flush_denormal(True)
        control, got = bits(x * np.float32(1e-10)), bits(cpu.linear(x, matrix))
    finally:
        torch.set_flush_denormal(False)
    assert got == bits(expected)
    assert control != bits(x * np.float32(1e-10))


def test_a_score_does_not_depend_on_other_rows(cpu, normal):
    def score(x):
        return cpu.score(x, ints(range(len(x))), ints([5] * len(x)), 3)[2]

    assert row_is_invariant(score, normal(1100), hostile(normal, 1100))
