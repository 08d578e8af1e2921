"""The components of diffusers' ACE-Step pipeline, as a flow and a codec. It does text to music, unguided."""

import logging
import math
from collections.abc import Sequence
from typing import Any

import torch
from diffusers import AceStepPipeline
from torch import Tensor

from isobatch.audio.stream.interface import Model
from isobatch.errors import SetupError, excerpt, first_line

log = logging.getLogger(__name__)

# Without a reference recording, the pipeline takes its timbre from so much silence.
TIMBRE_SECONDS = 30


class AceStep:
    choices: list[str] | None = None

    def __init__(self, pipeline: Any) -> None:
        self._pipeline, vae = pipeline, pipeline.vae
        self.rate, self.channels, self.hop = pipeline.sample_rate, vae.config.audio_channels, vae.hop_length
        self.width = pipeline.transformer.config.audio_acoustic_hidden_dim

    @torch.no_grad()
    def encode(self, sound: Tensor) -> Tensor:
        return self._pipeline.vae.encode(sound[None]).latent_dist.mode()[0]

    @torch.no_grad()
    def decode(self, latent: Tensor) -> Tensor:
        # The autoencoder's own method would cut a long latent into tiles.
        return self._pipeline.vae.decoder(latent[None])[0]

    @torch.no_grad()
    def condition(self, prompt: str, frames: int) -> Tensor:
        pipeline = self._pipeline
        encoded = pipeline.encode_prompt(prompt, "", "cpu", audio_duration=frames * self.hop / self.rate)
        silence = pipeline.condition_encoder.silence_latent[
            :, : math.ceil(TIMBRE_SECONDS * self.rate / self.hop)
        ]
        return pipeline.condition_encoder(*encoded, silence, torch.arange(1))[0][0]

    def __call__(self, x: Tensor, t: Tensor, conditions: Sequence[Tensor]) -> Tensor:
        """Cross-attention has no mask, so padding would be heard. Each length of prompt gets its own pass."""
        silence, _ = self._pipeline.prepare_src_latents("cpu", x.dtype, 1, latent_length=x.shape[2])
        context, velocities = torch.cat([silence, torch.ones_like(silence)], -1), torch.empty_like(x)
        for length in {len(each) for each in conditions}:
            rows = [row for row, each in enumerate(conditions) if len(each) == length]
            velocities[rows] = self._pipeline.transformer(
                hidden_states=x[rows].mT,
                timestep=t[rows],
                timestep_r=t[rows],
                encoder_hidden_states=torch.stack([conditions[row] for row in rows]),
                context_latents=context.expand(len(rows), -1, -1),
            ).sample.mT
        return velocities


def load_ace_step(name: str) -> Model:
    try:
        if (kind := AceStepPipeline.load_config(name).get("_class_name")) != AceStepPipeline.__name__:
            raise SetupError(
                f"{name} is a pipeline of the kind {excerpt(kind)}. Only ACE-Step can be streamed."
            )
        pipeline = AceStepPipeline.from_pretrained(name, dtype=torch.float32, use_safetensors=True)
    except (OSError, ValueError, TypeError, AttributeError, RuntimeError, ImportError) as error:
        raise SetupError(f"Cannot load the pipeline {name}: {first_line(error)}") from error
    if not pipeline.is_turbo:
        log.warning("%s is not a turbo model, so it needs guidance, which streaming lacks.", name)
    adapter = AceStep(pipeline)
    return Model(adapter, adapter, adapter, [layer.mlp.down_proj for layer in pipeline.transformer.layers])
