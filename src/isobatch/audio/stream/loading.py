"""Finding a model by its folder or its name."""

import os
import re
from pathlib import Path

from isobatch.audio.checkpoints import load
from isobatch.audio.stream.autoencoder import Autoencoder
from isobatch.audio.stream.flow import SmallFlow
from isobatch.audio.stream.interface import Model
from isobatch.errors import SetupError, need_extra

AUTOENCODER, FLOW = "autoencoder.safetensors", "flow.safetensors"


def load_model(name: str) -> Model:
    folder = Path(name)
    if os.access(folder / FLOW, os.F_OK):
        flow, codec = load(folder / FLOW, SmallFlow)[0], load(folder / AUTOENCODER, Autoencoder)[0]
        return Model(flow, codec, flow, [block.out for block in flow.blocks])
    on_hub = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and not os.access(folder.parent, os.F_OK)
    if not (on_hub or os.access(folder / "model_index.json", os.F_OK)):
        missing = f"{folder} has neither {FLOW} nor a diffusers pipeline"
        raise SetupError(f"{missing}. Make a model with: isobatch audio train stream AUDIO -o {folder}")
    need_extra("A diffusers pipeline", "ace-step", "diffusers", "transformers")
    from isobatch.audio.stream.ace_step import load_ace_step

    return load_ace_step(name)
