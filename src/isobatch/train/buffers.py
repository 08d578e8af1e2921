"""A model's running statistics: keeping private data out of them, and measuring them on public data."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn


def has_statistics(module: nn.Module) -> bool:
    return getattr(module, "running_mean", None) is not None


@contextmanager
def on_copies(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Whatever is written to a buffer meanwhile is thrown away, even by a checkpoint's backward pass.

    The parameters are put back too, which `functional_call` fails to do for a module that is used twice.
    """
    saved = [(held, dict(held)) for each in modules for held in (each._parameters, each._buffers) if held]
    try:
        for each in modules:
            each._buffers.update({k: v.clone() for k, v in each._buffers.items() if v is not None})
        yield
    finally:
        for held, before in saved:
            held.update(before)


@torch.no_grad()
def measure_afresh(model: nn.Module, batches: Iterable[Tensor]) -> None:
    """The plain mean over the batches, with no trace of what came before. A norm in eval mode is frozen."""
    norms = [
        each
        for each in model.modules()
        if each.training and has_statistics(each) and hasattr(each, "reset_running_stats")
    ]
    momenta = [norm.momentum for norm in norms]
    try:
        for norm in norms:
            norm.reset_running_stats()
        for count, inputs in enumerate(batches, 1):
            for norm in norms:
                norm.momentum = 1 / count
            model(inputs)
    finally:
        for norm, momentum in zip(norms, momenta, strict=True):
            norm.momentum = momentum
