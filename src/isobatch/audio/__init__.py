"""Batched audio tools, on PyTorch. They need the extra [audio], and the engine never imports them."""
