"""A checkpoint's tensors by name, across its shards."""

from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Executor
from pathlib import Path

from blake3 import blake3

from isobatch.checkpoint.safetensors import StoredTensor, read_header
from isobatch.errors import SetupError
from isobatch.kernels.interface import Weights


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
        self._unused = set(self._tensors)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def take(self, name: str, *shape: int) -> StoredTensor:
        if name not in self._tensors:
            raise SetupError(f"{self._model} lacks the tensor {name}.")
        tensor = self._tensors[name]
        if tensor.shape != shape:
            raise SetupError(
                f"{self._model}: tensor {name} has shape {list(tensor.shape)}, "
                f"but config.json implies {list(shape)}."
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
            counts[tensor.dtype] += tensor.height * tensor.width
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
