"""LoRA adapters (Hu et al., 2021), as PEFT saves them."""

import math
import re
from collections.abc import Collection
from concurrent.futures import Executor
from functools import partial
from typing import Annotated, Self

import msgspec
import numpy as np

from isobatch.checkpoint.catalogue import Catalogue
from isobatch.checkpoint.files import ADAPTER_CONFIG, Fields, ModelFiles
from isobatch.checkpoint.safetensors import read_header
from isobatch.checkpoint.views import View
from isobatch.errors import SetupError, excerpt
from isobatch.kernels.interface import LowRank

MERGE = "Merge it into the model with PEFT's merge_and_unload, and run the saved result"
# These matter only to training, or say what the tensors' names and shapes say again.
HARMLESS = {
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "task_type", "inference_mode"),
    *("r", "rank_pattern", "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("lora_dropout", "fan_in_fan_out", "megatron_core", "qalora_group_size", "runtime_config", "eva_config"),
    "ensure_weight_tying",
}
# The other ways to start also change the model's own weights.
PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")
# transformers and its checkpoints put different wrappers around the same module.
WRAPPERS = re.compile(
    r"^((base_model|model|language_model|text_model|backbone|transformer|\w*bert|roberta|mpnet)\.)*"
    r"|(?<=vision_tower\.)vision_model\."
)
Alpha = Annotated[float, msgspec.Meta(ge=-1e9, le=1e9)]


class LoraConfig(msgspec.Struct):
    lora_alpha: Alpha = 8
    alpha_pattern: dict[str, Alpha] = {}
    use_rslora: bool = False

    @classmethod
    def read(cls, files: ModelFiles) -> Self:
        return files.parse(ADAPTER_CONFIG, cls, True, cls.adapt)

    @classmethod
    def adapt(cls, fields: Fields) -> Fields:
        own = dict(fields)
        for key, usual in (
            ("peft_type", ["LORA"]),
            ("bias", ["none", None]),
            ("init_lora_weights", PLAIN_STARTS),
        ):
            if (value := own.pop(key, None)) not in usual:
                raise ValueError(f"it sets {key} to {excerpt(value)}. {MERGE}")
        for key, value in own.items():
            if value and key not in HARMLESS and key not in cls.__struct_fields__:
                raise ValueError(f"it sets {excerpt(key)[1:-1]}. {MERGE}")
        return own


class Adapter:
    def __init__(self, files: ModelFiles) -> None:
        self.files = files
        self._config = LoraConfig.read(files)
        self._stored = Catalogue(files.name, map(read_header, files.fetch(["adapter_model.safetensors"])))
        self._modules: dict[str, str] = {}
        for name in self._stored:
            module, _, rest = name.rpartition(".lora_")
            if rest not in ("A.weight", "B.weight"):
                raise SetupError(
                    f"The adapter {files.name} has the tensor {name}, which is not supported. {MERGE}."
                )
            self._modules[WRAPPERS.sub("", module)] = module
        if not self._modules:
            raise SetupError(f"The adapter {files.name} changes no part of a model.")
        self._waiting = set(self._modules)

    @property
    def size(self) -> int:
        """The number of its weights."""
        return sum(math.prod(tensor.shape) for tensor in self._stored.values())

    def update(self, name: str, outputs: int, inputs: int) -> LowRank | None:
        if not (module := self._modules.get(key := WRAPPERS.sub("", name))):
            return None
        a, b = (self._stored.take(f"{module}.lora_{part}.weight", None) for part in "AB")
        if not a.height or (a.shape, b.shape) != ((a.height, inputs), (outputs, a.height)):
            raise SetupError(
                f"The adapter {self.files.name} is for another model: its {key} maps {a.width} inputs to "
                f"{b.height} outputs, and this model's maps {inputs} to {outputs}."
            )
        scale = np.float32(
            self._alpha(module) / (math.sqrt(a.height) if self._config.use_rslora else a.height)
        )
        scaled = View(b.shape, lambda first, count: b.rows(first, count).floats() * scale)
        return LowRank(a, scaled, partial(self._waiting.discard, key))

    def _alpha(self, module: str) -> float:
        for pattern, alpha in self._config.alpha_pattern.items():
            try:
                if re.match(rf"(.*\.)?({pattern})$", module.removeprefix("base_model.model.")):
                    return alpha
            except (re.error, RecursionError, OverflowError) as error:
                raise SetupError(
                    f"alpha_pattern of {self.files.name} has {excerpt(pattern)}: {error}."
                ) from error
        return self._config.lora_alpha

    def check_all_applied(self, model: str, unread: Collection[str]) -> None:
        """`unread` are the model's parts that never run, such as a vision tower."""
        if waiting := {key for key in self._waiting if key.partition(".")[0] not in unread}:
            raise SetupError(
                f"The adapter {self.files.name} changes {min(waiting)}. Either {model} has no such "
                "module, or it is a routed expert, an embedding, the output head or kv_b_proj, "
                f"which take none. {MERGE}."
            )

        if self._waiting == self._modules.keys():
            raise SetupError(f"The adapter {self.files.name} changes no part of {model} that runs.")

    def identity(self, executor: Executor) -> object:
        """The first pattern that matches wins, so their order counts."""
        return [self._stored.digest(executor), self._config, list(self._config.alpha_pattern)]
