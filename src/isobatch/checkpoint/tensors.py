"""A checkpoint's tensors by name, across its shards."""

import math
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Executor
from pathlib import Path

from blake3 import blake3

from isobatch.checkpoint import dequantise
from isobatch.checkpoint.safetensors import StoredTensor, read_header
from isobatch.checkpoint.views import Source, View
from isobatch.errors import SetupError
from isobatch.kernels.interface import Weights

FLOATS = ("f32", "bf16", "f16")
# FP8 checkpoints carry scales for activations too. Ours are never FP8.
ACTIVATION_SCALES = (
    ".input_scale",
    ".input_scale_ub",
    ".activation_scale",
    ".k_scale",
    ".v_scale",
    ".kv_scale",
)


class Tensors:
    def __init__(self, model: str, files: Sequence[Path]) -> None:
        self.files = files
        self._model = model
        self._tensors: dict[str, StoredTensor] = {}
        for file in files:
            for name, tensor in read_header(file).items():
                if name in self._tensors:
                    raise SetupError(f"{model} has the tensor {name} in two shards.")
                self._tensors[name] = tensor
        self._unused = {name for name in self._tensors if not name.endswith(ACTIVATION_SCALES)}
        self.block = dequantise.USUAL_BLOCK
        """The rows and columns of FP8 weights that share a scale."""

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def take(self, name: str, *shape: int) -> Source:
        tensor = self._stored(name, shape, (*FLOATS, "f8_e4m3"))
        return tensor if tensor.dtype in FLOATS else self._fp8(name, tensor)

    def take_mxfp4(self, name: str, *shape: int) -> View:
        groups = (*shape[:-1], shape[-1] // dequantise.MXFP4_BLOCK)
        if shape[-1] % dequantise.MXFP4_BLOCK:
            raise SetupError(
                f"{self._model}: config.json implies rows of {name} that are not whole MXFP4 blocks."
            )
        blocks = self._stored(f"{name}_blocks", (*groups, dequantise.MXFP4_BLOCK // 2), ["u8"])
        return dequantise.mxfp4(blocks, self._stored(f"{name}_scales", groups, ["u8"]))

    def _fp8(self, name: str, codes: StoredTensor) -> View:
        # Despite its name, weight_scale_inv is a multiplier too.
        name += "_scale" if f"{name}_scale" in self else "_scale_inv"
        shape = self._tensors[name].shape if name in self else ()
        height, width = codes.height, codes.width
        block = (
            {1: (height, width), height: (1, width)}.get(math.prod(shape))
            if shape[1:] in ((), (1,))
            else None
        )
        if not block:
            block, shape = self.block, (-(-height // self.block[0]), -(-width // self.block[1]))
        scales = self._stored(name, shape, FLOATS).floats()
        return dequantise.fp8(codes, scales.reshape(-(-height // block[0]), -1), block)

    def _stored(self, name: str, shape: tuple[int, ...], types: Sequence[str]) -> StoredTensor:
        if name not in self._tensors:
            raise SetupError(f"{self._model} lacks the tensor {name}.")
        tensor = self._tensors[name]
        if tensor.shape != shape:
            raise SetupError(
                f"{self._model}: tensor {name} has shape {list(tensor.shape)}, "
                f"but config.json implies {list(shape)}."
            )
        if tensor.dtype not in types:
            raise SetupError(
                f"{self._model}: tensor {name} has type {tensor.dtype.upper()}, which does not suit it."
            )
        self._unused.discard(name)
        return tensor

    def linear(self, name: str, outputs: int, inputs: int, bias: bool = False) -> Weights:
        weight = self.take(f"{name}.weight", outputs, inputs)
        return Weights(weight, self.take(f"{name}.bias", outputs) if bias else None)

    def pass_over(self, prefix: str) -> None:
        """For a part of the checkpoint that is known to play no role."""
        self._unused = {name for name in self._unused if not name.startswith(prefix)}

    def check_all_taken(self) -> None:
        """A tensor that nothing reads means that the checkpoint is not the architecture it was taken for."""
        if self._unused:
            raise SetupError(
                f"{self._model} has {len(self._unused)} tensors that its architecture does not use, "
                f"such as {min(self._unused)}."
            )

    def parameters(self) -> Counter[str]:
        """How many numbers are stored in each type."""
        counts: Counter[str] = Counter()
        for tensor in self._tensors.values():
            counts[tensor.dtype] += tensor.height * tensor.width * (2 if tensor.dtype == "u8" else 1)
        return counts

    def digest(self, executor: Executor) -> str:
        """A hash of every tensor, which is the same however they are sharded."""
        return blake3(b"".join(executor.map(self._digest_of, sorted(self._tensors)))).hexdigest()

    def _digest_of(self, name: str) -> bytes:
        tensor = self._tensors[name]
        digest = blake3(f"{name} {tensor.dtype} {list(tensor.shape)}\n".encode())
        for slab in tensor.slabs():
            digest.update(slab.ravel().data)
        return digest.digest()
