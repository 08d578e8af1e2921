"""The gradient of each mini-batch of a step, and their clipped sum."""

import logging
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap

from isobatch.errors import SetupError, first_line
from isobatch.train.buffers import on_copies

log = logging.getLogger(__name__)

# Up to this size, mini-batches are faster side by side than in turn.
LARGEST_MAPPED = 16
# At once: the examples, and the elements of their gradients.
MOST_EXAMPLES, MOST_ELEMENTS = 512, 1 << 25

Loss = Callable[[Tensor, Tensor], Tensor]


class Gradients:
    """Each mini-batch runs with its own copy of the model's buffers, which is then thrown away.

    So no statistic is shared between two, and no running average learns anything from them.
    """

    def __init__(self, model: nn.Module, loss: Loss, size: int) -> None:
        self._model, self._loss, self._size, self._mapped = model, loss, size, size <= LARGEST_MAPPED
        self._modules, self._all = list(model.modules()), list(model.parameters())
        _check_modules(model)
        self._trained = [each.requires_grad for each in self._all]
        self.parameters = {name: each for name, each in model.named_parameters() if each.requires_grad}
        elements = sum(each.numel() for each in self.parameters.values())
        self._at_once = max(min(MOST_EXAMPLES // size, MOST_ELEMENTS // max(elements, 1)), 1)

    def __call__(self, inputs: Tensor, targets: Tensor) -> Iterator[list[Tensor]]:
        """For a few mini-batches at a time, [mini-batches, ...] for each parameter."""
        if self._trained != [each.requires_grad for each in self._all]:
            raise SetupError(
                "Parameters were frozen or unfrozen. Make a new PrivateTraining, and add its epsilon."
            )
        inputs, targets = (each.unflatten(0, (-1, self._size)) for each in (inputs, targets))
        for some in zip(inputs.split(self._at_once), targets.split(self._at_once), strict=True):
            if self._mapped and len(some[0]) > 1 and (found := self._side_by_side(*some)):
                yield found
            else:
                yield from (self._alone(*each) for each in zip(*some, strict=True))

    def _alone(self, inputs: Tensor, targets: Tensor) -> list[Tensor]:
        with on_copies(self._modules):
            loss = self._loss(self._model(inputs), targets).mean()
            found = torch.autograd.grad(loss, list(self.parameters.values()), materialize_grads=True)
        return [each[None] for each in found]

    def _side_by_side(self, inputs: Tensor, targets: Tensor) -> list[Tensor] | None:
        def loss(weights: dict[str, Tensor], buffers: dict[str, Tensor], x: Tensor, y: Tensor) -> Tensor:
            return self._loss(functional_call(self._model, (weights, buffers), (x,)), y).mean()

        weights = {name: each.detach() for name, each in self.parameters.items()}
        buffers = {
            name: each.expand(len(inputs), *each.shape).clone() for name, each in self._model.named_buffers()
        }
        try:
            with on_copies(self._modules):
                mapped = vmap(grad(loss), (None, 0, 0, 0), randomness="different")
                found = mapped(weights, buffers, inputs, targets)
        except RuntimeError as error:
            log.warning("The model's mini-batches will run in turn, which is slower: %s", first_line(error))
            self._mapped = False
            return None
        return list(found.values())


def _check_modules(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and (module.max_norm or module.sparse):
            reason = "has max_norm or is sparse, which would show the rows that private data used"
            raise SetupError(f"The embedding {name!r} {reason}.")
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise SetupError("The model has lazy parameters. Run it once on a public or made-up input first.")


def norms_of(gradients: Sequence[Tensor]) -> Tensor:
    """[parameters, mini-batches]."""
    return torch.stack([torch.linalg.vector_norm(each.reshape(len(each), -1), dim=1) for each in gradients])


def clipped_sums(gradients: Sequence[Tensor], bounds: Tensor) -> list[Tensor]:
    """With one bound for the whole gradient, or one for each parameter.

    In float64, since the rounding errors of a shorter sum would let one example move it past its bound.
    """
    gradients = [each.double() for each in gradients]
    norms = norms_of(gradients)
    if len(bounds) == 1:
        norms = torch.linalg.vector_norm(norms, dim=0, keepdim=True)
    scales = (bounds.to(norms)[:, None] / norms).clamp(max=1)
    # An example that makes a gradient overflow would otherwise show through any noise.
    if not norms.isfinite().all():
        gradients, scales = [each.nan_to_num() for each in gradients], scales.where(norms.isfinite(), 0)
    scales = scales.expand(len(gradients), -1)
    return [
        (own @ each.reshape(len(own), -1)).view(each.shape[1:])
        for own, each in zip(scales, gradients, strict=True)
    ]
