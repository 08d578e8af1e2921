"""One quantised matrix in safetensors: AWQ, GPTQ, compressed-tensors, bitsandbytes or FP8.

An input is JSON: the `quantization_config`, the matrix's size, and each tensor's type and shape. A third
entry gives a tensor its text, or the count of groups that it deals the inputs into. Other values are random.
Whatever is accepted must be multiplied by the kernels as it is unpacked.
"""

import json
import math
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from random import Random
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from isobatch.checkpoint.quantisation import Quantisation, read_quantisation
from isobatch.checkpoint.tensors import Tensors
from isobatch.errors import SetupError
from isobatch.kernels.cpu import CpuKernels
from isobatch.kernels.interface import Weights
from isobatch.kernels.numerics import numerics_of
from targets._json import mutate_line

Side = Annotated[int, msgspec.Meta(ge=1, le=256)]
FLOATS, BYTES = {"F32": "<f4", "F16": "<f2"}, {"I32": 4, "I8": 1, "U8": 1, "F8_E4M3": 1}
MOST_ELEMENTS = 1 << 16
KERNELS = CpuKernels(numerics_of("native"), 1)


class Stored(msgspec.Struct, array_like=True):
    dtype: Literal["F32", "F16", "I32", "I8", "U8", "F8_E4M3"]
    shape: list[Annotated[int, msgspec.Meta(ge=0, le=MOST_ELEMENTS)]]
    content: str | Side | None = None

    def data(self, rng: np.random.Generator) -> bytes:
        count = math.prod(self.shape)
        if self.dtype in FLOATS:
            return rng.uniform(0.1, 1, count).astype(FLOATS[self.dtype]).tobytes()
        size = count * BYTES[self.dtype]
        if isinstance(self.content, str):
            return self.content.encode().ljust(size)[:size]
        if self.content and self.dtype == "I32":
            return (np.arange(count, dtype="<i4") % self.content).tobytes()
        # As scales, these bytes are near 1.
        return rng.bytes(size) if self.dtype[0] == "I" else rng.integers(120, 127, size, np.uint8).tobytes()


class Case(msgspec.Struct, array_like=True):
    config: Any
    outputs: Side
    inputs: Side
    tensors: dict[str, Stored]


def seeds(folder: Path) -> Iterator[bytes]:
    def seed(config: dict[str, Any], **tensors: list[Any]) -> bytes:
        return json.dumps([config, 32, 64, tensors]).encode()

    scales, packed = ["F16", [2, 32]], {"quant_method": "compressed-tensors"}
    awq = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"}
    yield seed(awq, qweight=["I32", [64, 4]], scales=scales, qzeros=["I32", [2, 4]])
    for bits in (2, 3, 4, 8):
        gptq = {"quant_method": "gptq", "bits": bits, "group_size": 32, "checkpoint_format": "gptq"}
        words = {"qweight": ["I32", [2 * bits, 32]], "qzeros": ["I32", [2, bits]]}
        yield seed(gptq, scales=scales, g_idx=["I32", [64], 2], **words)
        config = packed | {"config_groups": {"a": {"weights": {"num_bits": bits, "group_size": 32}}}}
        words = {"weight_packed": ["I32", [32, 2 * bits]], "weight_zero_point": ["I32", [bits, 2]]}
        yield seed(config, weight_scale=["F32", [32, 2]], weight_g_idx=["I32", [64], 2], **words)
    codes, pairs = ["I8", [32, 64]], ["U8", [32, 32]]
    yield seed(packed, weight=codes, weight_scale=["F16", [32, 1]], weight_zero_point=["I8", [32, 1]])
    yield seed(packed, weight_packed=pairs, weight_scale=["U8", [32, 2]])
    yield seed(
        packed, weight_packed=pairs, weight_scale=["F8_E4M3", [32, 4]], weight_global_scale=["F32", [1]]
    )
    yield seed({"quant_method": "bitsandbytes", "load_in_8bit": True}, weight=codes, SCB=["F32", [32]])
    state = ["U8", [80], '{"blocksize": 64, "nested_blocksize": 16, "nested_offset": 0.5}']
    nested = {"absmax": ["U8", [32]], "nested_absmax": ["F32", [2]], "nested_quant_map": ["F32", [256]]}
    nested |= {"quant_map": ["F32", [16]], "quant_state.bitsandbytes__nf4": state}
    parts: dict[str, Any] = {f"weight.{name}": tensor for name, tensor in nested.items()}
    yield seed({"quant_method": "bitsandbytes"}, weight=["U8", [1024, 1]], **parts)
    fp8 = {"quant_method": "fp8", "weight_block_size": [16, 32]}
    yield seed(fp8, weight=["F8_E4M3", [32, 64]], weight_scale_inv=["F32", [2, 2]])


def mutate(data: bytes, draw: Random) -> bytes | None:
    """Sizes must agree to get far, so one is often changed wherever it stands."""
    if draw.random() < 0.3 or not (numbers := re.findall(rb"\b\d{1,5}\b", data)):
        return mutate_line(data, draw)
    old, share = int(draw.choice(numbers)), draw.choice([0.3, 0.7, 1])
    new = b"%d" % draw.choice([2 * old, 3 * old, old // 2, old + 1, abs(old - 1), 1])
    return re.sub(rb"\b%d\b" % old, lambda found: new if draw.random() < share else found[0], data)


def check(data: bytes, folder: Path) -> None:
    try:
        case = msgspec.json.decode(data, type=Case)
        how = msgspec.convert(read_quantisation(case.config), Quantisation | None)
    except (msgspec.MsgspecError, ValueError, RecursionError):
        return
    if any(math.prod(each.shape) > MOST_ELEMENTS for each in case.tensors.values()):
        return
    try:
        tensors = Tensors("model", [_written(case, folder / "model.safetensors")])
        tensors.quantisation = how
        view = tensors.take("map.weight", case.outputs, case.inputs)
        tensors.check_all_taken()
        floats = view.floats()
        assert floats.shape == (case.outputs, case.inputs)
        found = KERNELS.linear(np.eye(case.inputs, dtype=np.float32), KERNELS.matrix(Weights(view))).T
    except SetupError:
        return
    if np.isfinite(floats).all():
        # Codes and zero points are summed apart, so a matrix of zeros leaves their rounding.
        assert abs(found - floats).max() <= (0.01 * abs(floats).max() or 1e-4), (
            "The kernels have other weights."
        )


def _written(case: Case, path: Path) -> Path:
    header, body, rng = {}, b"", np.random.default_rng(0)
    for name, each in case.tensors.items():
        start, body = len(body), body + each.data(rng)
        header[f"map.{name}"] = {"dtype": each.dtype, "shape": each.shape, "data_offsets": [start, len(body)]}
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + body)
    return path
