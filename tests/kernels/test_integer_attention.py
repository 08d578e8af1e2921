"""Attention over int8 keys and values, on the inputs that are known to break such schemes."""

import numpy as np
import pytest

from isobatch.kernels.cpu import CpuKernels
from isobatch.kernels.numerics import numerics_of
from isobatch.layers import attention
from isobatch.layers.norm import HeadNorm
from support.engines import step_of, weights
from support.reference import ReferenceKernels

SIZE = 64
INT8 = CpuKernels(numerics_of("int8"), 2)


def error(q, k, v, wide=False, sinks=None):
    """Of the worst row, as a share of its length."""
    qkv, pages = np.hstack([q, k, v]).astype(np.float32), -(-len(q) // 16)
    step = step_of((0, len(q), range(pages)))
    got, expected = (
        each.attention(qkv, 1, each.pages(pages, 1, SIZE, SIZE, wide), each.batch(step), SIZE**-0.5, 0, sinks)
        for each in (INT8, ReferenceKernels())
    )
    return (np.linalg.norm(got - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()


def test_the_cache_takes_little_more_than_half_of_bf16s():
    assert INT8.page_bytes(4, 128, 128) / INT8.page_bytes(4, 128, 128, wide=True) < 0.53


def test_even_weights_over_many_keys_do_not_vanish(normal):
    assert error(0 * normal(3000, SIZE), normal(3000, SIZE), normal(3000, SIZE)) < 0.015


@pytest.mark.parametrize("value", [1, 0.05, 0])
def test_a_first_token_that_takes_most_of_the_weight_drowns_no_other(normal, value):
    """It outweighs each other key by 600 to 1, so that weights of 8 bits would lose them all."""
    q, k, v = normal(200, SIZE) / 4, normal(200, SIZE) / 4, normal(200, SIZE)
    q[:, 0], k[:, 0], k[0, 0] = 8, 0, np.log(600)
    v[:, 0], v[0] = 3, value * v[0] + 1e-9
    assert error(q, k, v) < 0.04


@pytest.mark.parametrize("sink", [-20, 5, 30])
def test_a_learned_sink_only_scales_the_result(normal, sink):
    assert error(*normal(3, 200, SIZE), sinks=np.float32([sink])) < 0.04


def layer_of(normal, bias, **options):
    qkv = [weights(normal(SIZE, 8), own) for own in (None, bias, None)]
    return attention.Attention(INT8, qkv, weights(normal(8, SIZE)), SIZE, None, 1, **options)


@pytest.mark.parametrize("norm", [0, 22, 921])
def test_keys_with_a_huge_bias_keep_more_bits(normal, norm):
    """Qwen2.5's biases have such norms. They lie in a few channels, which its queries hardly read."""
    (q, k, v), bias = normal(3, 200, SIZE), np.zeros(SIZE, np.float32)
    q[:, :4], bias[:4] = q[:, :4] / 100, norm / 2
    assert error(q, k + bias, v, layer_of(normal, bias).state.wide) < 0.08
    assert (error(q, k + bias, v) < 0.08) == (norm < 921)  # The control.


def test_a_layer_with_sinks_or_large_norm_weights_keeps_more_bits(normal):
    def norms(weight):
        return [HeadNorm(INT8, np.full((2, SIZE), weight, np.float32), 1e-6)]

    assert layer_of(normal, None, sinks=weights(normal(1, 1)).weight).state.wide
    assert layer_of(normal, None, norms=norms(-200)).state.wide
    assert not layer_of(normal, None, norms=norms(3)).state.wide
