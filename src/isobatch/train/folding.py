"""Folding each norm into the convolution beside it, for inference."""

import copy

import torch
from torch import Tensor, nn

from isobatch.train.iternorm import IterNorm


class Bordered(nn.Module):  # type: ignore[misc]
    """A padded convolution after a norm. The padding never had the norm's offset, so edges get less."""

    def __init__(self, convolution: nn.Conv2d, offsets: Tensor) -> None:
        super().__init__()
        self.convolution = convolution
        self.register_buffer("offsets", offsets)

    def forward(self, x: Tensor) -> Tensor:
        own, ones = self.convolution, x.new_ones(1, 1, *x.shape[-2:])
        return own(x) + nn.functional.conv2d(ones, self.offsets, None, own.stride, own.padding, own.dilation)


@torch.no_grad()
def fold(model: nn.Module) -> nn.Module:
    """A copy in evaluation mode. Within a Sequential, IterNorm and BatchNorm2d join a Conv2d next to them."""
    model = copy.deepcopy(model).eval()
    for layers in [each for each in model.modules() if type(each).forward is nn.Sequential.forward]:
        for place in range(len(layers) - 1):
            first, second = layers[place], layers[place + 1]
            if _is_plain(first) and _is_norm(second):
                layers[place], layers[place + 1] = nn.Identity(), _after(first, *_map_of(second))
            elif _is_norm(first) and _is_plain(second):
                layers[place], layers[place + 1] = nn.Identity(), _before(second, *_map_of(first))
    return model.eval()


def _is_plain(layer: nn.Module) -> bool:
    return type(layer) is nn.Conv2d and layer.groups == 1 and layer.padding_mode == "zeros"


def _is_norm(layer: nn.Module) -> bool:
    return type(layer) in (IterNorm, nn.BatchNorm2d) and layer.running_mean is not None


def _map_of(norm: nn.Module) -> tuple[Tensor, Tensor]:
    """Its matrix and its offset."""
    if isinstance(norm, IterNorm):
        matrix = torch.block_diag(*norm.running_whitening)
    else:
        matrix = (norm.running_var + norm.eps).rsqrt().diag()
    matrix = norm.weight[:, None] * matrix if norm.affine else matrix
    return matrix, (norm.bias if norm.affine else 0) - matrix @ norm.running_mean


def _after(convolution: nn.Conv2d, matrix: Tensor, offset: Tensor) -> nn.Module:
    bias = offset if convolution.bias is None else offset + matrix @ convolution.bias
    return _with(convolution, torch.einsum("po,oihw->pihw", matrix, convolution.weight), bias)


def _before(convolution: nn.Conv2d, matrix: Tensor, offset: Tensor) -> nn.Module:
    weight = torch.einsum("oihw,ij->ojhw", convolution.weight, matrix)
    offsets = torch.einsum("oihw,i->ohw", convolution.weight, offset)[:, None]
    bias = weight.new_zeros(len(weight)) if convolution.bias is None else convolution.bias
    if convolution.padding in ((0, 0), "valid"):
        return _with(convolution, weight, bias + offsets.sum((1, 2, 3)))
    return Bordered(_with(convolution, weight, bias), offsets)


def _with(convolution: nn.Conv2d, weight: Tensor, bias: Tensor) -> nn.Conv2d:
    """A new one, since the old may also be used elsewhere."""
    convolution = copy.deepcopy(convolution)
    convolution.weight, convolution.bias = nn.Parameter(weight.contiguous()), nn.Parameter(bias.clone())
    return convolution
