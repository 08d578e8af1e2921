#!/usr/bin/env python3
"""BatchNorm and IterNorm in each unit: accuracy across learning rates, and what each convolution is fed."""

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

RATES, EXAMPLES, PROBED = (0.1, 0.5, 2.5), 12_800, 512
USUAL = WhiteningSettings(2, 128, RATES[0], 0, "iternorm", "new", 5, 16, 1)
CROSSED = [replace(USUAL, norm=norm, unit=unit) for norm in ("batch", "iternorm") for unit in ("old", "new")]
OTHERS = [replace(USUAL, unit="shift"), replace(USUAL, iterations=3), replace(USUAL, iterations=8)]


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


def trained(images: Images, settings: WhiteningSettings) -> list[float] | None:
    trainer = trainer_for(images, settings)
    try:
        for number in range(settings.epochs):
            list(trainer.epoch(number))
    except IsobatchError:
        return None
    accuracy = 100 * tested(trainer.model, images.test)["accuracy"]
    return [accuracy, *features_of(trainer.model, images.test.images[:PROBED])]


def accuracies(images: Images, seeds: int) -> None:
    for settings in [replace(each, learning_rate=rate) for rate in RATES for each in CROSSED] + OTHERS:
        runs = [run for seed in range(seeds) if (run := trained(images, replace(settings, seed=seed)))]
        line = f"{name_of(settings)}, rate {settings.learning_rate}: {seeds - len(runs)} diverged"
        if runs:
            table = torch.tensor(runs)
            accuracy, rank, correlation = table.mean(0)
            line += f", {accuracy:.1f} ± {table[:, 0].std():.1f}%, rank {rank:.2f}, |r| {correlation:.3f}"
        print(line, flush=True)


def times(images: Images) -> None:
    epochs = {name_of(each): trainer_for(images, each).epoch(0) for each in CROSSED + OTHERS}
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
