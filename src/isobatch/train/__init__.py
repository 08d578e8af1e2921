"""Batch-aware training, on PyTorch. It needs the extra [train], and the engine never imports it."""

from isobatch.errors import need_extra

need_extra("isobatch.train", "train", "torch")

from isobatch.train.accountant import epsilon_of, noise_for  # noqa: E402
from isobatch.train.folding import fold  # noqa: E402
from isobatch.train.iternorm import IterNorm  # noqa: E402
from isobatch.train.private import PrivateTraining  # noqa: E402
from isobatch.train.units import ResidualBlock, ResNet, Unit  # noqa: E402

__all__ = [
    "IterNorm",
    "PrivateTraining",
    "ResNet",
    "ResidualBlock",
    "Unit",
    "epsilon_of",
    "fold",
    "noise_for",
]
