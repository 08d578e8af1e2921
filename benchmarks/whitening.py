#!/usr/bin/env python3
"""ResNet-20 with BatchNorm, and with IterNorm in each unit: accuracy, and what each convolution is fed."""

import argparse
import statistics
import timeit
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from isobatch.errors import IsobatchError
from isobatch.train.images import Images, read_images
from isobatch.train.trainers import WhiteningSettings, tested
from isobatch.train.training_loop import trainer_for

# Few images, so that a CPU has time to fit them: the paper's claim is about generalisation.
EXAMPLES, PROBED, MARGIN = 4096, 512, 2
NEW = WhiteningSettings(20, 64, 0.1, 0, "iternorm", "new", 5, 16, 3)
UNITS = [replace(NEW, norm="batch", unit="old"), replace(NEW, unit="old"), NEW]
COMPARED = [
    *UNITS,
    *(replace(each, learning_rate=1.0) for each in UNITS),
    *(replace(each, learning_rate=1.0, iterations=9) for each in UNITS[1:]),
]


def name_of(settings: WhiteningSettings) -> str:
    return f"{settings.norm}, {settings.unit}" + f", T {settings.iterations}" * (settings.norm != "batch")


@torch.no_grad()
def features_of(model: nn.Module, images: Tensor) -> list[float]:
    """Means over the convolutions after the stem: of the rank's share of the channels, and of |correlation|.

    The rank is the effective one, the exponential of the entropy of the singular values.
    """
    found = []

    def measure(_: nn.Module, inputs: tuple[Tensor]) -> None:
        channels = inputs[0].transpose(0, 1).flatten(1).double()
        values, count = torch.linalg.eigvalsh(channels.cov()).clamp(0).sqrt(), len(channels)
        others = channels.corrcoef().abs()[~torch.eye(count, dtype=torch.bool)]
        found.append([torch.special.entr(values / values.sum()).sum().exp() / count, others.nanmean()])

    for convolution in [each for each in model.modules() if isinstance(each, nn.Conv2d)][1:]:
        convolution.register_forward_pre_hook(measure)
    model.eval()(images)
    return torch.tensor(found).nanmean(0).tolist()


def augmented(images: Tensor, generator: torch.Generator) -> Tensor:
    """The paper's random crops and flips."""
    padded, side = nn.functional.pad(images, [MARGIN] * 4, "replicate"), images.shape[-1]
    corners = torch.randint(2 * MARGIN + 1, (len(images), 2), generator=generator).tolist()
    crops = torch.stack([x[:, a : a + side, b : b + side] for x, (a, b) in zip(padded, corners, strict=True)])
    return torch.where(torch.rand(len(images), 1, 1, 1, generator=generator) < 0.5, crops.flip(-1), crops)


def trained(images: Images, settings: WhiteningSettings) -> list[float] | None:
    shown, generator = images.train.images.clone(), torch.Generator().manual_seed(settings.seed)
    trainer = trainer_for(images._replace(train=images.train._replace(images=shown)), settings)
    try:
        for number in range(settings.epochs):
            shown.copy_(augmented(images.train.images, generator))
            list(trainer.epoch(number))
    except IsobatchError:
        return None
    accuracies = [100 * tested(trainer.model, each)["accuracy"] for each in (images.test, images.train)]
    return [*accuracies, *features_of(trainer.model, images.test.images[:PROBED])]


def accuracies(images: Images, seeds: int) -> None:
    for settings in COMPARED:
        runs = [run for seed in range(seeds) if (run := trained(images, replace(settings, seed=seed)))]
        line = f"{name_of(settings)}, rate {settings.learning_rate}: {seeds - len(runs)} diverged"
        if runs:
            table = torch.tensor(runs)
            accuracy, fit, rank, correlation = table.mean(0)
            line += f", {accuracy:.2f} ± {table[:, 0].std():.2f}%, {fit:.1f}% on its own images"
            line += f", rank {rank:.2f}, |r| {correlation:.3f}"
        print(line, flush=True)


def times(images: Images) -> None:
    epochs = {name_of(each): trainer_for(images, each).epoch(0) for each in UNITS}
    rounds = [[timeit.timeit(epoch.__next__, number=1) for epoch in epochs.values()] for _ in range(30)]
    for name, seconds in zip(epochs, zip(*rounds, strict=True), strict=True):
        print(f"{name}: {1000 * statistics.median(seconds):.0f} ms a step")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="Fashion-MNIST's IDX files.")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--times", action="store_true")
    given = parser.parse_args()
    images = read_images(given.data, None)
    images = images._replace(train=images.train.split(EXAMPLES)[0])
    if given.times:
        times(images)
    else:
        accuracies(images, given.seeds)


if __name__ == "__main__":
    main()
