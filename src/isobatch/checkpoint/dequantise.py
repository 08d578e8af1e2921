"""Weights stored in 8 or 4 bits. Each is widened to f32 by one multiplication, and then packed."""

from typing import Annotated, Literal

import msgspec
import numpy as np

from isobatch.checkpoint.safetensors import StoredTensor
from isobatch.checkpoint.views import View
from isobatch.kernels.interface import Floats

Side = Annotated[int, msgspec.Meta(ge=1, le=1 << 23)]
USUAL_BLOCK = 128, 128
MXFP4_BLOCK = 32


class Quantisation(msgspec.Struct, omit_defaults=True):
    """A config's `quantization_config`. The tensors' own types say which of them it covers."""

    quant_method: Literal["fp8", "fbgemm_fp8", "compressed-tensors", "mxfp4"]
    format: Literal["float-quantized"] | None = None
    weight_block_size: tuple[Side, Side] | None = None


def _codes(exponent_bits: int, mantissa_bits: int) -> Floats:
    exponent, mantissa = np.divmod(np.arange(1 << (exponent_bits + mantissa_bits)), 1 << mantissa_bits)
    digits = mantissa + (exponent > 0) * (1 << mantissa_bits)
    values = np.ldexp(digits, np.maximum(exponent, 1) + 1 - (1 << (exponent_bits - 1)) - mantissa_bits)
    return np.concatenate([values, -values]).astype(np.float32)


E4M3 = _codes(4, 3)
E4M3[[0x7F, 0xFF]] = np.nan
# The two numbers of each byte, the low half first.
E2M1_PAIRS = _codes(2, 1)[np.stack([np.arange(256) & 15, np.arange(256) >> 4], axis=1)]
E8M0 = np.append(np.ldexp(1.0, np.arange(255) - 127), np.nan).astype(np.float32)


def fp8(codes: StoredTensor, scales: Floats, block: tuple[int, int]) -> View:
    """`scales` has a number for each block of rows and columns."""
    columns = np.arange(codes.width) // block[1]

    def read(first: int, count: int) -> Floats:
        rows = scales[np.arange(first, first + count) // block[0]]
        return np.asarray(E4M3[codes.rows(first, count).raw()] * rows[:, columns])

    return View(codes.shape, read)


def mxfp4(blocks: StoredTensor, scales: StoredTensor) -> View:
    each = scales.width

    def read(first: int, count: int) -> Floats:
        values = E2M1_PAIRS[blocks.rows(first * each, count * each).raw()].reshape(count, each, MXFP4_BLOCK)
        with np.errstate(over="ignore"):
            return np.asarray(values * E8M0[scales.rows(first, count).raw()][:, :, None]).reshape(count, -1)

    return View((*scales.shape[:-1], each * MXFP4_BLOCK), read)
