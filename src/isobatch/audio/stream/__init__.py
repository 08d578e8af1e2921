"""Streaming diffusion, after Fosdick's DEMON (2026). A latent is [width, frames]."""

from isobatch.errors import need_extra

need_extra("isobatch.audio.stream", "audio", "torch")

from isobatch.audio.stream.interface import Codec, Flow  # noqa: E402
from isobatch.audio.stream.ring import Request, Ring  # noqa: E402
from isobatch.audio.stream.windows import decode_window, margin_of  # noqa: E402

__all__ = ["Codec", "Flow", "Request", "Ring", "decode_window", "margin_of"]
