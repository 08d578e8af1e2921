"""The two ways in which the commands train a classifier, an epoch at a time."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from isobatch.errors import IsobatchError, SetupError
from isobatch.train.images import Examples, Images
from isobatch.train.iternorm import IterNorm
from isobatch.train.noise import with_noise
from isobatch.train.private import PrivateTraining
from isobatch.train.units import ResNet

MOMENTUM, WEIGHT_DECAY, WARM_UP = 0.9, 1e-4, 0.1
TEST_BATCH = 256


@dataclass(frozen=True)
class Settings:
    epochs: int
    batch_size: int
    learning_rate: float
    seed: int

    def set_rate(self, optimizer: torch.optim.Optimizer, epochs_done: float) -> None:
        """It rises in a line, then falls in one."""
        done = epochs_done / self.epochs
        optimizer.param_groups[0]["lr"] = self.learning_rate * min(done / WARM_UP, (1 - done) / (1 - WARM_UP))


@dataclass(frozen=True)
class PrivateSettings(Settings):
    group_size: int
    clip: float
    layerwise: bool
    epsilon: float | None
    noise: float | None
    delta: float


@dataclass(frozen=True)
class WhiteningSettings(Settings):
    norm: str
    unit: str
    iterations: int
    width: int
    blocks: int


def small_network(channels: int, classes: int, side: int, batch_norm: bool) -> nn.Module:
    """Noise grows with the number of weights, and tanh keeps gradients near their bound."""
    norm, stride = nn.BatchNorm2d if batch_norm else functools.partial(nn.GroupNorm, 4), max(side // 14, 1)
    layers = nn.Sequential(
        nn.Conv2d(channels, 16, 2 * stride + 1, stride, stride, bias=False),
        norm(16),
        nn.Tanh(),
        nn.AvgPool2d(2),
        nn.Conv2d(16, 32, 3, 2, 1, bias=False),
        norm(32),
        nn.Tanh(),
        nn.Flatten(),
    )
    return layers.append(nn.LazyLinear(classes))


def tested(model: nn.Module, examples: Examples) -> dict[str, float]:
    with torch.no_grad():
        logits = torch.cat([model.eval()(part) for part in examples.images.split(TEST_BATCH)])
    return {
        "accuracy": float((logits.argmax(1) == examples.labels).double().mean()),
        "test_loss": float(nn.functional.cross_entropy(logits, examples.labels)),
    }


class PrivateTrainer:
    def __init__(self, images: Images, settings: PrivateSettings) -> None:
        self._images, self._settings, examples, public = images, settings, images.train, images.public
        if settings.layerwise and not public:
            raise SetupError(
                "--layerwise measures its constants on images that need no protection. Give --public DIR."
            )
        channels, *sides = examples.images.shape[1:]
        # Running statistics have no noise, so they can come only from public images.
        batch_norm = bool(public) and settings.group_size > 1
        self.model = small_network(channels, len(images.classes), min(sides), batch_norm)
        self.model.eval()(torch.zeros_like(examples.images[:1]))
        self._layers = len(list(self.model.parameters())) if settings.layerwise else 1
        most = min(len(each.labels) for each in (examples, public if settings.layerwise else None) if each)
        group = min(settings.group_size, most)
        batch = max(min(settings.batch_size, len(examples.labels)) // group, 1) * group
        self.steps = len(examples.labels) // batch
        self._optimizer = torch.optim.SGD(self.model.parameters(), 0, MOMENTUM)
        self._private = self.saved = PrivateTraining(
            self.model,
            self._optimizer,
            nn.functional.cross_entropy,
            TensorDataset(*examples),
            public=public and TensorDataset(*public),
            batch_size=batch,
            group_size=group,
            clip=settings.clip,
            layerwise=settings.layerwise,
            epsilon=settings.epsilon,
            epochs=None if settings.epsilon is None else settings.epochs,
            noise=settings.noise,
            delta=settings.delta,
        )

    def epoch(self, number: int) -> Iterator[None]:
        for step, batch in enumerate(self._private.batches()):
            self._settings.set_rate(self._optimizer, number + (step + 0.5) / self.steps)
            self._private.step(*batch)
            yield

    def facts(self) -> dict[str, float]:
        """Never a loss on private images. A test spends on its images what an epoch does on the others."""
        found, count = tested(self.model, self._images.test), len(self._images.test.labels)
        if not self._images.test_is_public:
            deviation = self._private.noise / math.sqrt(self._layers)
            right = float(with_noise(torch.tensor(round(found["accuracy"] * count)), deviation))
            found = {"accuracy": min(max(right / count, 0), 1), "accuracy_noise": deviation / count}
        return found | {"epsilon": self._private.epsilon}


class WhiteningTrainer:
    def __init__(self, images: Images, settings: WhiteningSettings) -> None:
        examples, classes, self._test = images.train, len(images.classes), images.test
        self._examples, self._settings, self._losses = examples, settings, list[Tensor]()
        kind = (
            nn.BatchNorm2d
            if settings.norm == "batch"
            else functools.partial(IterNorm, iterations=settings.iterations)
        )
        norm = functools.partial(kind, affine=settings.unit == "old")
        (channels, *sides) = examples.images.shape[1:]
        widths, stride = [settings.width * 2**n for n in range(3)], max(min(sides) // 14, 1)
        self.model = ResNet(channels, classes, widths, settings.blocks, stride, settings.unit, norm)
        self.model.to(memory_format=torch.channels_last)
        self._optimizer = torch.optim.SGD(self.model.parameters(), 0, MOMENTUM, weight_decay=WEIGHT_DECAY)
        self.saved = self._optimizer
        # A small set gets smaller batches, or running statistics would have too few steps to settle.
        self.steps = max(len(examples.labels) // settings.batch_size, min(len(examples.labels) // 4, 20))

    def epoch(self, number: int) -> Iterator[None]:
        (images, labels), self._losses = self._examples, []
        generator = torch.Generator().manual_seed(self._settings.seed * self._settings.epochs + number)
        self.model.train()
        for step, chosen in enumerate(
            torch.randperm(len(labels), generator=generator).tensor_split(self.steps)
        ):
            self._settings.set_rate(self._optimizer, number + (step + 0.5) / self.steps)
            self._optimizer.zero_grad()
            if not (
                loss := nn.functional.cross_entropy(self.model(images[chosen]), labels[chosen])
            ).isfinite():
                raise IsobatchError(f"Training diverged in epoch {number + 1}. Use a lower --learning-rate.")
            loss.backward()
            self._optimizer.step()
            self._losses.append(loss.detach())
            yield

    def facts(self) -> dict[str, float]:
        return tested(self.model, self._test) | {"train_loss": float(torch.stack(self._losses).mean())}


Trainer = PrivateTrainer | WhiteningTrainer
"""`epoch` yields after each of `steps`. `facts` are for the curves, and `saved` goes into a checkpoint."""
