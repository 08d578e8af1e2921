"""A loop that is made again and again with the settings of the moment, and played a tick at a time."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from isobatch.audio.stream.interface import Model
from isobatch.audio.stream.ring import Request, Ring
from isobatch.audio.stream.script import DEFAULTS, NEUTRAL
from isobatch.audio.stream.windows import decode_window, margin_of
from isobatch.errors import SetupError


@dataclass(frozen=True)
class Loop:
    frames: int
    source: Tensor | None = None
    target: Tensor | None = None


class Player:
    def __init__(self, model: Model, loop: Loop, depth: int, steps: int, stride: int) -> None:
        """A tick plays `stride` frames."""
        self.model, self.loop, self.stride, self.settings = model, loop, stride, dict(DEFAULTS)
        self.ring = Ring(model.flow, (model.codec.width, loop.frames), depth, steps)
        self.ring.share("target", loop.source if loop.target is None else loop.target)
        self.margin, self.position, self.ticks, self.results = margin_of(model.codec), 0, 0, 0
        self.latent: Tensor | None = None
        """The newest result."""
        self._condition = functools.lru_cache(64)(lambda text: model.prompts.condition(text, loop.frames))
        self._tail: Tensor | None = None

    @property
    def tick_seconds(self) -> float:
        return self.stride * self.model.codec.hop / self.model.codec.rate

    @property
    def missing(self) -> dict[str, str]:
        """The settings that could do nothing, and the option that each needs."""
        needs = {"strength": "--source", "migrate": "--source", "blend": "--source"}
        if self.loop.target is None:
            needs["pull"] = "--source or --target"
        return needs if self.loop.source is None else {}

    def check(self, changes: Mapping[str, Any]) -> None:
        for name in changes.keys() & self.missing:
            raise SetupError(f"The setting {name} needs {self.missing[name]}.")
        if "prompt" in changes:
            self._condition(changes["prompt"])

    def change(self, changes: Mapping[str, Any]) -> None:
        self.check(changes)
        self.settings |= changes
        for name in changes.keys() & NEUTRAL:
            self.ring.share(name, None if changes[name] is None else self.curve(changes[name]))
        if "strength" in changes and self.settings["migrate"]:
            self.ring.migrate(changes["strength"])

    def curve(self, value: float | list[float]) -> Tensor:
        points = torch.tensor(value, dtype=torch.float32).view(1, 1, -1)
        return torch.nn.functional.interpolate(points, self.loop.frames, mode="linear", align_corners=True)[
            0, 0
        ]

    def play(self) -> Tensor:
        """The next tick's sound, [channels, samples]. The first call waits for a first result."""
        self._tick()
        while self.latent is None:
            self._tick()
        codec = self.model.codec
        # One frame more, which fades out under the next tick's first, since that may be of another result.
        sound = decode_window(codec, self.latent, self.position, self.stride + 1, self.margin, looped=True)
        sound, tail = sound.nan_to_num().clamp(-1, 1).split(self.stride * codec.hop, 1)
        if self._tail is not None:
            sound[:, : codec.hop] = self._tail.lerp(sound[:, : codec.hop], torch.linspace(0, 1, codec.hop))
        self._tail, self.position = tail, (self.position + self.stride) % self.loop.frames
        return sound

    def _tick(self) -> None:
        ring, settings, source = self.ring, self.settings, self.loop.source
        # With fewer slots than steps, requests are spaced, or results would come in bursts and be stale.
        if self.ticks * ring.depth % ring.steps < ring.depth:
            strength = 1 if source is None else settings["strength"]
            ring.submit(Request(settings["seed"], strength, source, self._condition(settings["prompt"])))
        # Scaling a linear layer's output is scaling its weights, without a copy to restore them from.
        bent = self.model.branches if settings["bend"] != 1 else []
        hooks = [layer.register_forward_hook(lambda _, __, y: settings["bend"] * y) for layer in bent]
        try:
            if result := ring.tick():
                self.latent, self.results = result[1], self.results + 1
        finally:
            for hook in hooks:
                hook.remove()
        self.ticks += 1
