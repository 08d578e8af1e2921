"""The whitening-first convolutional unit (Cho, Cho, Kim and Kim, ICCV 2021), and a ResNet of them."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from isobatch.errors import one_of
from isobatch.train.iternorm import IterNorm

FORMS = ("new", "shift", "old")
OFFSETS = [(row, column) for row in range(3) for column in range(3)]

Norm = Callable[[int], nn.Module]
WHITENING: Norm = functools.partial(IterNorm, affine=False)


def _convolution(inputs: int, outputs: int, kernel: int, stride: int, form: str) -> nn.Conv2d:
    """With He's start, as in the paper. No norm follows in the new unit, so the weights' scale counts."""
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=form != "old")
    nn.init.kaiming_normal_(convolution.weight, mode="fan_out", nonlinearity="relu")
    return convolution


class Shift(nn.Module):  # type: ignore[misc]
    """Moves each ninth of the channels by one offset of a 3 x 3 window."""

    def __init__(self, channels: int, stride: int) -> None:
        super().__init__()
        self.stride, self.sizes = stride, [len(range(place, channels, 9)) for place in range(9)]

    def forward(self, x: Tensor) -> Tensor:
        (height, width), parts = x.shape[2:], nn.functional.pad(x, (1, 1, 1, 1)).split(self.sizes, 1)
        moved = [
            part[:, :, row : row + height : self.stride, column : column + width : self.stride]
            for part, (row, column), size in zip(parts, OFFSETS, self.sizes, strict=True)
            if size
        ]
        return torch.cat(moved, 1)


class Unit(nn.Sequential):  # type: ignore[misc]
    """Without its ReLU. `new` is norm then convolution, and `old` the reverse.

    `shift` is shift, norm, then a 1 x 1 convolution, whose whole input is therefore white.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel: int = 3,
        stride: int = 1,
        form: str = "new",
        norm: Norm = WHITENING,
    ) -> None:
        one_of("The unit", form, FORMS)
        moves = list[nn.Module]()
        if form == "shift" and kernel > 1:
            moves, kernel, stride = [Shift(inputs, stride)], 1, 1
        elif kernel == 1 and stride > 1:
            # The norm need see only the pixels that are kept. On AVX2, PyTorch 2.13 also corrupts memory in
            # the gradient of a strided 1 x 1 convolution, if its input has few channels and they come last.
            moves, stride = [nn.AvgPool2d(1, stride)], 1
        convolution = _convolution(inputs, outputs, kernel, stride, form)
        layers = (convolution, norm(outputs)) if form == "old" else (norm(inputs), convolution)
        super().__init__(*moves, *layers)


class ResidualBlock(nn.Module):  # type: ignore[misc]
    def __init__(
        self, inputs: int, outputs: int, stride: int = 1, form: str = "new", norm: Norm = WHITENING
    ) -> None:
        super().__init__()
        self.first = Unit(inputs, outputs, 3, stride, form, norm)
        self.second = Unit(outputs, outputs, 3, 1, form, norm)
        projects = stride > 1 or inputs != outputs
        self.shortcut = Unit(inputs, outputs, 1, stride, form, norm) if projects else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return (self.shortcut(x) + self.second(self.first(x).relu())).relu()


class ResNet(nn.Sequential):  # type: ignore[misc]
    """For small images. Each width after the first halves them, and the stem divides them by `stride`."""

    def __init__(
        self,
        channels: int,
        classes: int,
        widths: Sequence[int] = (16, 32, 64),
        blocks: int = 1,
        stride: int = 1,
        form: str = "new",
        norm: Norm = WHITENING,
    ) -> None:
        old, stem = form == "old", _convolution(channels, widths[0], 2 * stride + 1, stride, form)
        layers, before = [stem, *([norm(widths[0])] if old else []), nn.ReLU()], widths[0]
        for stage, width in enumerate(widths):
            for block in range(blocks):
                layers.append(ResidualBlock(before, width, 2 if stage and not block else 1, form, norm))
                before = width
        # Before the pooling, where there are rows enough for a covariance.
        layers += [] if old else [norm(before)]
        super().__init__(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(before, classes))

    def __getitem__(self, index: int | slice) -> nn.Module:
        """Sequential would make a slice by calling this class with the layers."""
        return nn.Sequential(*self)[index]
