"""The supported families, by their config's `model_type`."""

import msgspec

from isobatch.checkpoint.files import ModelFiles
from isobatch.errors import SetupError, excerpt
from isobatch.models.armt import Armt
from isobatch.models.bert import Bert
from isobatch.models.common import ModelConfig
from isobatch.models.deepseek import DeepseekV2, DeepseekV3
from isobatch.models.gemma3 import Gemma3, Gemma3Text
from isobatch.models.gpt2 import Gpt2
from isobatch.models.gpt_oss import GptOss
from isobatch.models.granitemoe import GraniteMoe
from isobatch.models.granitemoehybrid import GraniteMoeHybrid
from isobatch.models.llama import Llama
from isobatch.models.mamba2 import Mamba2
from isobatch.models.mistral import Mistral, Mixtral
from isobatch.models.olmoe import Olmoe
from isobatch.models.qwen import Qwen2, Qwen3
from isobatch.models.qwen3_next import Qwen3Next
from isobatch.models.qwen_moe import Qwen2Moe, Qwen3Moe
from isobatch.models.stack import Stack

FAMILIES: dict[str, type[ModelConfig]] = {
    "bert": Bert,
    "deepseek_v2": DeepseekV2,
    "deepseek_v3": DeepseekV3,
    "gemma3": Gemma3,
    "gemma3_text": Gemma3Text,
    "gpt2": Gpt2,
    "gpt_oss": GptOss,
    "granitemoe": GraniteMoe,
    "granitemoehybrid": GraniteMoeHybrid,
    "isobatch_armt": Armt,
    "isobatch_stack": Stack,
    "llama": Llama,
    "mamba2": Mamba2,
    "mistral": Mistral,
    "mixtral": Mixtral,
    "olmoe": Olmoe,
    "qwen2": Qwen2,
    "qwen2_moe": Qwen2Moe,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
    "qwen3_next": Qwen3Next,
}


class _Identity(msgspec.Struct):
    model_type: str
    architectures: list[str] = []


def read_config(files: ModelFiles) -> ModelConfig:
    identity = files.parse("config.json", _Identity, required=True)
    if identity.model_type not in FAMILIES:
        raise SetupError(
            f"{files.name} has the model_type {excerpt(identity.model_type)}. "
            f"The supported ones are {', '.join(FAMILIES)}."
        )
    family = FAMILIES[identity.model_type]
    expected = family.ARCHITECTURE or f"{family.__name__}ForCausalLM"
    for architecture in identity.architectures:
        if architecture.lower() != expected.lower():
            raise SetupError(
                f"{files.name} has the architecture {excerpt(architecture)}, which is not supported."
            )
    return family.read(files)
