"""The supported families, by their config's `model_type`."""

import msgspec

from isobatch.checkpoint.files import ModelFiles
from isobatch.errors import SetupError, excerpt
from isobatch.models.bert import Bert
from isobatch.models.common import DecoderConfig
from isobatch.models.decoder import Decoder
from isobatch.models.encoder import Encoder
from isobatch.models.granitemoe import GraniteMoe
from isobatch.models.llama import Llama
from isobatch.models.sentence import read_sentence_config

Config = DecoderConfig | Bert
Model = Decoder | Encoder

FAMILIES: dict[str, type[Config]] = {"bert": Bert, "granitemoe": GraniteMoe, "llama": Llama}


class _Identity(msgspec.Struct):
    model_type: str
    architectures: list[str] = []


def read_config(files: ModelFiles) -> Config:
    identity = files.parse("config.json", _Identity, required=True)
    if identity.model_type not in FAMILIES:
        raise SetupError(
            f"{files.name} has the model_type {excerpt(identity.model_type)}. "
            f"The supported ones are {', '.join(FAMILIES)}."
        )
    family = FAMILIES[identity.model_type]
    kind = "forcausallm" if issubclass(family, DecoderConfig) else "model"
    for architecture in identity.architectures:
        if architecture.lower() != identity.model_type + kind:
            raise SetupError(
                f"{files.name} has the architecture {excerpt(architecture)}, which is not supported."
            )
    config = files.parse("config.json", family)
    if isinstance(config, Bert):
        config.sentence = read_sentence_config(files)
    return config
