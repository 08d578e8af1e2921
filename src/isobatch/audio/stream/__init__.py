"""Streaming diffusion, after Fosdick's DEMON (2026). A latent is [width, frames]."""

from isobatch.audio.stream.interface import Codec, Flow
from isobatch.audio.stream.ring import Request, Ring
from isobatch.audio.stream.windows import decode_window, margin_of

__all__ = ["Codec", "Flow", "Request", "Ring", "decode_window", "margin_of"]
