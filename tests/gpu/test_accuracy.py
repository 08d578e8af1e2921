"""Each GPU kernel against its float64 reference."""

import numpy as np
import pytest

from isobatch.kernels.cpu import CpuKernels
from isobatch.kernels.gpu.kernels import GpuKernels
from isobatch.kernels.interface import Activation, GatedWeights, Recurrence, Routing, SamplingParams
from isobatch.kernels.numerics import numerics_of
from support.engines import bits, ints, step_of, weights
from support.reference import ReferenceKernels

reference = ReferenceKernels()
# Of the largest error, as a share of the largest output.
ERROR = {"f32": 1e-5, "bf16": 1e-2, "int8": 3e-2}
RUNS = ints([(19, -1, 1), (1, 1, 0), (2, 0, 0), (3, 1, 1), (3, -1, 2)])


def agrees(kernels, work, precision="f32"):
    """`work` takes a set of kernels."""
    got, expected = kernels.floats(work(kernels)), work(reference)
    return (
        got.shape == expected.shape
        and np.abs(got - expected).max() < ERROR[precision] * np.abs(expected).max()
    )


@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 1, 1), (70, 130, 133)])
def test_linear(each, normal, rows, outputs, inputs):
    parts, x = (
        [weights(normal(outputs, inputs), normal(outputs)), weights(normal(7, inputs))],
        normal(rows, inputs),
    )
    assert agrees(each, lambda k: k.linear(k.vector(x), k.matrix(*parts)), each.numerics.precision)


def test_the_tile_for_wide_matrices_and_more_rows_than_a_band(gpu, normal):
    for rows, outputs in ((130, 4100), (600, 140)):
        part, x = weights(normal(outputs, 8)), normal(rows, 8)
        assert agrees(gpu, lambda k, part=part, x=x: k.linear(k.vector(x), k.matrix(part)), "bf16")


def test_control_bf16_is_really_rounded(gpu, normal):
    part, x = weights(normal(20, 64)), normal(3, 64)
    assert not agrees(gpu, lambda k: k.linear(k.vector(x), k.matrix(part)))
    assert agrees(gpu, lambda k: k.linear(k.vector(x), k.matrix(part, exact=True)))


@pytest.mark.parametrize("inputs", [33, 384, 512])
def test_int8_has_the_cpus_bits(normal, inputs):
    part, x = weights(normal(20, inputs)), normal(5, inputs)
    x[1], x[2, 3], x[3, 0] = 0, np.inf, 300
    ours, cpu = (
        k.floats(k.linear(k.vector(x), k.matrix(part)))
        for k in (
            GpuKernels(numerics_of("int8", device="cuda")),
            CpuKernels(numerics_of("int8", device="cuda"), 1),
        )
    )
    assert np.isnan(ours[2]).all() and bits(np.delete(ours, 2, 0)) == bits(np.delete(cpu, 2, 0))


@pytest.mark.parametrize("activation", [Activation(), Activation("clamped", 1.7, 1.0)])
def test_experts(each, normal, activation):
    shapes, x = [(20, 24), (20, 24), (24, 20)], normal(70, 24)
    experts = [
        GatedWeights(*(weights(normal(*s) / 5, normal(s[0])) for s in shapes), activation) for _ in range(4)
    ]
    for choices in (ints([[3, i % 2] for i in range(70)]), None):  # Expert 2 gets no rows, and 3 two tiles.
        assert agrees(
            each,
            lambda k, c=choices: k.experts(k.vector(x), c, k.expert_set(experts)),
            each.numerics.precision,
        )


def test_mlp_and_grouped_linear(each, normal):
    x, parts = normal(9, 24), [weights(normal(24, 24) / 5, normal(24)) for _ in range(2)]
    for work in (
        lambda k: k.mlp(k.vector(x), *map(k.matrix, parts), "gelu"),
        lambda k: k.mlp(k.vector(x), *map(k.matrix, parts), "gelu_tanh"),
        lambda k: k.grouped_linear(k.vector(x), ints([1, 0, 1] * 3), k.matrix_set([*map(k.matrix, parts)])),
    ):
        assert agrees(each, work, each.numerics.precision)


@pytest.mark.parametrize("width", [20, 1100])
def test_norms_gates_and_rotation(gpu, normal, width):
    x, weight, heads, gates = 3 * normal(5, width) + 1, normal(width), normal(2, 6), normal(5, 4)

    def work(k):
        y = k.layer_norm(
            k.rms_norm(k.vector(x), k.vector(weight), 1e-2), *map(k.vector, (weight, -weight)), 1e-5
        )
        k.norm_heads(y, 3, k.vector(heads), 1e-3)
        k.gate(y, k.vector(gates), "silu")
        k.add_scaled(y, k.vector(x), 0.3)
        k.divide(y, 6)
        k.rotate(
            y, k.rotary_table(ints([0, 1, 355, 131071, 2**24 - 1]), gpu.rotary_frequencies(1e4, 6)), 2, 8
        )
        return k.unit_length(k.mean_rows(k.join(*k.split(y, 7, width - 7)[::-1]), ints([0, 1, 5])))

    assert agrees(gpu, work)


@pytest.mark.parametrize(
    "routing",
    [Routing(5), Routing(3, normalise=False, groups=4, kept_groups=2), Routing(4, True, True, 6, 3, 2.5)],
)
def test_routing(gpu, normal, routing):
    logits, bias, outputs = normal(30, 36), normal(36) / 9, normal(30, routing.top_k, 21)
    logits[0], logits[1, :2], logits[1, 2:] = 1, (-0.0, 0.0), -1

    def route(k):
        return k.route(k.vector(logits), routing, k.vector(bias) if routing.sigmoid else None)

    assert gpu.ints(route(gpu)[0]).tolist() == route(reference)[0].tolist()
    assert agrees(gpu, lambda k: k.combine(k.vector(outputs), route(k)[1]))


@pytest.mark.parametrize(
    ("precision", "heads", "size", "value", "window", "causal"),
    [("f32", 2, 40, 40, 0, True), ("bf16", 6, 24, 24, 17, True), ("bf16", 2, 144, 130, 0, False)],
)
def test_attention(normal, precision, heads, size, value, window, causal):
    table, sinks = [7, 3, 9, 0, 12], normal(heads)
    steps = [
        step_of((0, 50, table), (0, 1, [6]), causal=causal),
        # The second copy reads what the first wrote.
        step_of(
            (50, 20, table),
            (37, 2, [7, 3, 10]),
            (35, 1, [7, 3, 11]),
            copies=[(9, 10, 5), (10, 11, 3)],
            causal=causal,
        ),
    ]
    rows = [normal(len(step.tokens), (heads + 2) * size + 2 * value) for step in steps]

    def work(k):
        cache, own = k.pages(13, 2, size, value), k.vector(sinks) if window else None
        for step, qkv in zip(steps, rows, strict=True):
            out = k.attention(k.vector(qkv), heads, cache, k.batch(step), size**-0.5, window, own)
        return out

    assert agrees(GpuKernels(numerics_of(precision, device="cuda")), work, precision)


def test_sparse_attention_over_more_means_than_one_fold_takes(normal):
    steps = step_of((0, 37, range(3))), step_of((37, 2, range(3)), (35, 1, [0, 1, 3]), copies=[(2, 3, 3)])
    rows = [normal(len(step.tokens), 40) for step in steps]

    def work(k):
        cache, means = k.pages(4, 1, 10, 10), k.slots(4, 8 * 20)
        for step, qkv in zip(steps, map(k.vector, rows), strict=True):
            k.attention(qkv, 2, cache, k.batch(step), 0.5)
            out = k.sparse_attention(qkv, 2, cache, means, k.batch(step), 0.5, 2, 5)
        return out

    assert agrees(GpuKernels(numerics_of("f32", device="cuda")), work)


@pytest.mark.parametrize("shape", [Recurrence(4, 2, 9, 40, True), Recurrence(2, 2, 128, 32)])
def test_recurrence_and_convolution(gpu, normal, shape):
    x = normal(28, shape.heads * shape.value_dim + 2 * shape.key_heads * shape.key_dim) / 3
    steps, constants, taps = (
        3 * normal(28, shape.heads * (1 + shape.corrects)),
        normal(3, shape.heads),
        normal(5, x.shape[1]) / 3,
    )

    def work(k):
        y = k.convolve(k.vector(x), k.vector(taps), k.slots(3, 3 * x.shape[1]), k.runs(RUNS))
        return k.recur(
            y, *map(k.vector, (steps, constants)), shape, k.slots(3, k.state_floats(shape)), k.runs(RUNS)
        )

    assert agrees(gpu, work)


def test_associative_memory(gpu, normal):
    written, x, queries = normal(28, 5 + 70 + 1), normal(28, 70), normal(28, 5)

    def work(k):
        memory, out = k.slots(3, k.memory_floats(5, 70)), k.vector(x)
        k.memorise(k.vector(written), 5, memory, k.runs(RUNS))
        k.recall(out, k.vector(queries), memory, k.runs(RUNS))
        return out

    assert agrees(gpu, work)


@pytest.mark.parametrize("vocab", [37, 2100])
def test_draws_and_scores(gpu, normal, vocab):
    logits, mask = (
        2 * normal(2, vocab),
        np.packbits(normal(vocab + -vocab % 32) > 1, bitorder="little").tobytes(),
    )
    kinds = [
        SamplingParams(),
        SamplingParams(0.7),
        SamplingParams(2, top_k=7),
        SamplingParams(1, 0.6),
        SamplingParams(1, 0),
        SamplingParams(1.5, 0.9, 0.2, 30),
        SamplingParams(1, 0.9, allowed=mask),
        SamplingParams(1, bias_tokens=[3, 4], bias_values=[9, -100]),
        SamplingParams(1, repetition=1.8, frequency=0.5, presence=1, prompt=range(30), generated=[33, 33, 2]),
    ]
    draws = [draw._replace(seed=2**64 - 1 - i, choice=i % 3) for i, draw in enumerate(kinds * 2)]
    rows = ints([0] * 9 + [1] * 9)
    assert (
        gpu.sample(gpu.vector(logits), rows, draws).tolist() == reference.sample(logits, rows, draws).tolist()
    )
    got, expected = (k.score(k.vector(logits), ints([1, 0]), ints([5, 36]), 4) for k in (gpu, reference))
    for ours, theirs in zip(got, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-6, atol=2e-6)


def test_ties_bad_logits_and_an_empty_mask(gpu):
    logits = gpu.vector(np.float32([[0, 3, 3, 1], [0, np.nan, 1, 1], [-np.inf, 0, 0, 0]]))
    draws = [
        SamplingParams(),
        SamplingParams(1, top_k=1),
        SamplingParams(1e-44),
        SamplingParams(allowed=bytes(4)),
        SamplingParams(1),
        SamplingParams(),
    ]
    assert gpu.sample(logits, ints([0, 0, 0, 0, 1, 2]), draws).tolist() == [1, 1, 1, -1, -1, -1]
    assert np.isnan(gpu.score(logits, ints([0, 1, 2]), ints([0] * 3), 2)[0]).tolist() == [False, True, True]
