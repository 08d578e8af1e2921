"""The supported families, by their config's `model_type`."""

import msgspec

from isobatch.checkpoint.files import ModelFiles
from isobatch.errors import SetupError, excerpt
from isobatch.models.common import DecoderConfig
from isobatch.models.granitemoe import GraniteMoe
from isobatch.models.llama import Llama

FAMILIES: dict[str, type[DecoderConfig]] = {"granitemoe": GraniteMoe, "llama": Llama}


class _Identity(msgspec.Struct):
    model_type: str
    architectures: list[str] = []


def read_config(files: ModelFiles) -> DecoderConfig:
    identity = files.parse("config.json", _Identity, required=True)
    if identity.model_type not in FAMILIES:
        raise SetupError(
            f"{files.name} has the model_type {excerpt(identity.model_type)}. "
            f"The supported ones are {', '.join(FAMILIES)}."
        )
    for architecture in identity.architectures:
        if architecture.lower() != f"{identity.model_type}forcausallm":
            raise SetupError(
                f"{files.name} has the architecture {excerpt(architecture)}, which is not supported."
            )
    return files.parse("config.json", FAMILIES[identity.model_type])
