"""Private training by batch clipping (Nguyen, Nguyen, Nguyen and van Dijk, 2023), around any model."""

import logging
import math
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, TensorDataset, default_collate

from isobatch.errors import IsobatchError, SetupError, excerpt
from isobatch.train.accountant import MEANINGLESS, check_range, epsilon_at, mu_of, noise_for
from isobatch.train.buffers import has_statistics, measure_afresh
from isobatch.train.gradients import Gradients, Loss, clipped_sums, norms_of
from isobatch.train.noise import with_noise

log = logging.getLogger(__name__)

VERSION = 1
# Of the largest constant.
LEAST_CONSTANT = 1e-3
# The public examples behind the constants, and the batches behind running statistics.
MEASURED, PUBLIC_BATCH, PUBLIC_BATCHES = 2048, 128, 32


class PrivateTraining:
    """It draws the batches itself, so that the account is of the sampler really used.

    A step takes `batch_size` examples and clips the mean gradient of each `group_size` of them. A group
    of 1 is individual clipping. Give `epsilon` and `epochs`, or else `noise`.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        loss: Loss,
        data: Dataset,
        *,
        batch_size: int,
        group_size: int,
        public: Dataset | None = None,
        clip: float = 1.0,
        layerwise: bool = False,
        epsilon: float | None = None,
        epochs: int | None = None,
        noise: float | None = None,
        delta: float = 1e-5,
        insecure_seed: int | None = None,
    ) -> None:
        if any(isinstance(each, DataLoader) or not hasattr(each, "__len__") for each in (data, public or ())):
            raise SetupError("data and public must be data sets with a length, such as a loader's .dataset.")
        check_range("batch_size", batch_size, 1, len(data))
        check_range("group_size", group_size, 1, batch_size)
        check_range("clip", clip, 1e-12, 1e12)
        if batch_size % group_size:
            raise SetupError(f"batch_size, {batch_size}, is not a multiple of group_size, {group_size}.")
        if (epsilon is None) == (noise is None) or (epsilon is None) != (epochs is None):
            raise SetupError("Give either epsilon and epochs, or noise.")
        least = max(group_size if layerwise else 0, 2)
        if (layerwise or any(map(has_statistics, model.modules()))) and (
            public is None or len(public) < least
        ):
            reason = "Layerwise constants" if layerwise else "The model's running statistics"
            other = "" if layerwise else " GroupNorm and LayerNorm have none, and need none."
            raise SetupError(f"{reason} need public data, of at least {least} examples.{other}")
        self._model, self._optimizer, self._data, self._public = model, optimizer, data, public
        self._gradients, self._seed = Gradients(model, loss, group_size), insecure_seed
        self._parameters = list(self._gradients.parameters.values())
        if not self._parameters:
            raise SetupError("The model has no parameters to train.")
        self._batch, self._group, self._clip, self._layerwise = batch_size, group_size, clip, layerwise
        self._layers, self._limit, self.delta = len(self._parameters) if layerwise else 1, epsilon, delta
        self.noise = noise or 0 if epsilon is None else noise_for(epsilon, epochs or 0, self._layers, delta)
        """Sigma. Each clipped sum gets noise of 2 sigma times its constant."""
        self.constants = torch.full((self._layers,), float(clip))
        self.steps, self._mu, self._left, self._drawn = 0, 0.0, torch.zeros(0, dtype=torch.long), False
        self._measured = list[tuple[Tensor, Tensor]]()
        epsilon_at(mu_of(self.noise, 1, self._layers), delta)
        if delta * len(data) >= 1:
            log.warning("A delta of %g allows one of %d examples to be published whole.", delta, len(data))

    @property
    def epsilon(self) -> float:
        """What has been spent, at `delta`. An epoch counts in full from its first batch."""
        return epsilon_at(self._mu, self.delta)

    def batches(self) -> Iterator[tuple[Tensor, Tensor]]:
        """An epoch, or the rest of one that was broken off. Examples that fill no batch sit it out."""
        if not len(self._left):
            self._begin_epoch()
        while len(self._left):
            chosen, self._left, self._drawn = self._left[: self._batch], self._left[self._batch :], True
            self._measured = []
            yield _examples_of(self._data, chosen)
        # The loop's body may have run the model on its batch after the last step, to log a loss.
        for buffer, measured in self._measured:
            buffer.copy_(measured)

    def step(self, inputs: Tensor, targets: Tensor) -> None:
        """On the batch just drawn. Its examples may have been changed one by one, but never mixed."""
        if not self._drawn or not len(inputs) == len(targets) == self._batch:
            raise IsobatchError("Each step needs its own batch from batches(), or epsilon would be false.")
        self._start_training()
        self._drawn, sums = False, [torch.zeros_like(each, dtype=torch.float64) for each in self._parameters]
        for gradients in self._gradients(*self._placed(inputs, targets)):
            torch._foreach_add_(sums, clipped_sums(gradients, self.constants))
        sums = self._noised(sums)
        torch._foreach_div_(sums, self._batch // self._group)
        # Whatever else the optimiser holds must not learn from an ordinary gradient that was left on it.
        self._optimizer.zero_grad()
        for parameter, total in zip(self._parameters, sums, strict=True):
            parameter.grad = total.to(parameter.dtype)
        self._optimizer.step()
        self.steps += 1
        if not len(self._left):
            self.update_statistics()

    def update_statistics(self) -> None:
        """From the public data. The last step of an epoch does it, so call it only to stop within one."""
        if (public := self._public) is None or not list(self._model.buffers()):
            return
        was, generator = self._model.training, torch.Generator().manual_seed(0)
        draws = (
            torch.randperm(len(public), generator=generator)[:PUBLIC_BATCH] for _ in range(PUBLIC_BATCHES)
        )
        self._start_training()
        measure_afresh(self._model, (self._placed(*_examples_of(public, chosen))[0] for chosen in draws))
        self._measured = [(each, each.clone()) for each in self._model.buffers()]
        if not was:
            self._model.eval()

    def state_dict(self) -> dict[str, Any]:
        """The optimiser, the account and the place in the epoch. Save it with the model's own."""
        return {
            "isobatch_private": VERSION,
            "settings": self._settings(),
            "optimizer": self._optimizer.state_dict(),
            "mu": self._mu,
            "steps": self.steps,
            "left": self._left.clone(),
            "constants": self.constants,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if (version := state.get("isobatch_private")) != VERSION:
            raise SetupError(
                f"This is not the state of a PrivateTraining, or is of version {excerpt(version)}."
            )
        # An epoch is paid for at its start, so it must end as it began. The next may differ.
        if len(state["left"]) and state["settings"] != self._settings():
            raise SetupError(
                f"The epoch began with {state['settings']}, and cannot go on with {self._settings()}."
            )
        self._optimizer.load_state_dict(state["optimizer"])
        # Going back to an earlier state gives back nothing that was spent, so a new epoch must follow.
        rewinds = (state["mu"], -len(state["left"])) < (self._mu, -len(self._left))
        self._mu, self._left = max(self._mu, state["mu"]), state["left"][: 0 if rewinds else None]
        self.steps, self._drawn, self._measured = state["steps"], False, []
        if len(self._left):
            self.constants = state["constants"]

    def _start_training(self) -> None:
        """A model that is in training mode keeps any modules that were frozen with eval()."""
        if not self._model.training:
            self._model.train()

    def _settings(self) -> dict[str, float]:
        return {
            "examples": len(self._data),
            "batch_size": self._batch,
            "noise": self.noise,
            "layers": self._layers,
        }

    def _begin_epoch(self) -> None:
        mu = math.hypot(self._mu, mu_of(self.noise, 1, self._layers))
        after = epsilon_at(mu, self.delta)
        if self._limit is not None and after > self._limit:
            raise IsobatchError(f"Another epoch would take epsilon to {after:.3g}, past {self._limit:g}.")
        if after > MEANINGLESS >= self.epsilon:
            log.warning("Epsilon is now %.3g, which is too large to promise any privacy.", after)
        if self._layerwise:
            self.constants = self._measured_constants()
        order = torch.from_numpy(self._generator().permutation(len(self._data)))
        self._mu, self._left = mu, order[len(order) % self._batch :]

    def _measured_constants(self) -> Tensor:
        assert self._public is not None
        count = min(len(self._public), max(MEASURED, self._group)) // self._group * self._group
        chosen = torch.randperm(len(self._public), generator=torch.Generator().manual_seed(0))[:count]
        self._start_training()
        groups = self._gradients(*self._placed(*_examples_of(self._public, chosen)))
        norms = torch.cat([norms_of([part.float() for part in each]) for each in groups], 1).mean(1).cpu()
        return self._clip * (norms / norms.max()).nan_to_num(1).clamp(LEAST_CONSTANT)

    def _noised(self, sums: list[Tensor]) -> list[Tensor]:
        read = os.urandom if self._seed is None else self._generator().bytes
        bounds = self.constants.expand(len(sums)).tolist()
        return [
            with_noise(each, 2 * self.noise * bound, read) for each, bound in zip(sums, bounds, strict=True)
        ]

    def _generator(self) -> np.random.Generator:
        """For the shuffle. PyTorch's takes only 32 bits of a seed, and its users fix that."""
        return np.random.default_rng(
            None if self._seed is None else [self._seed, self.steps, len(self._left)]
        )

    def _placed(self, inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return inputs.to(self._parameters[0].device), targets.to(self._parameters[0].device)


def _examples_of(data: Dataset, chosen: Tensor) -> tuple[Tensor, Tensor]:
    whole = (
        data[chosen] if type(data) is TensorDataset else default_collate([data[i] for i in chosen.tolist()])
    )
    if not (isinstance(whole, tuple | list) and len(whole) == 2 and all(map(torch.is_tensor, whole))):
        raise SetupError("Each example must be a pair of an input and a target, as tensors or numbers.")
    return whole[0], whole[1]
