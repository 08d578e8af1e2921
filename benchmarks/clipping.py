#!/usr/bin/env python3
"""Batch clipping beside Opacus: accuracy and epsilon over seeds, or the time of a step beside a plain one."""

import argparse
import functools
import logging
import statistics
import timeit
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import opacus
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from isobatch.train import PrivateTraining, ResNet, epsilon_of, noise_for
from isobatch.train.images import Examples, Images, read_images
from isobatch.train.trainers import MOMENTUM, PrivateSettings, small_network, tested
from isobatch.train.training_loop import trainer_for

EPOCHS, DELTA, ROUNDS = 5, 1e-5, 30
# Where some must be public, it is one image in so many.
PUBLIC = 10
REGIMES = {
    "The paper's noise": PrivateSettings(EPOCHS, 64, 0.025, 0, 64, 0.095, False, None, 0.01875, DELTA),
    "Epsilon 8": PrivateSettings(EPOCHS, 1024, 0.1, 0, 8, 1, False, 8, None, DELTA),
}

Step = Callable[[], None]


def ours(
    images: Images, settings: PrivateSettings, public: bool, layerwise: bool = False
) -> tuple[float, float]:
    if public:
        known, private = images.train.split(len(images.train.labels) // PUBLIC)
        images = images._replace(train=private, public=known)
    trainer = trainer_for(images, replace(settings, layerwise=layerwise))
    for number in range(settings.epochs):
        list(trainer.epoch(number))
    return tested(trainer.model, images.test)["accuracy"], trainer.facts()["epsilon"]


def network(examples: Examples, individual: bool) -> nn.Module:
    channels, side, _ = examples.images.shape[1:]
    model = small_network(channels, int(examples.labels.max()) + 1, side, not individual)
    model(examples.images[:2])
    return model


def by_opacus(images: Images, settings: PrivateSettings, poisson: bool) -> tuple[float, float]:
    """On the same private images. Its multiplier is twice our sigma, unless its own accountant sets it."""
    torch.manual_seed(settings.seed)
    _, private = images.train.split(len(images.train.labels) // PUBLIC)
    model, engine = network(private, True), opacus.PrivacyEngine()
    noise = settings.noise or noise_for(settings.epsilon, settings.epochs, 1, DELTA)
    wrap = (
        functools.partial(
            engine.make_private_with_epsilon,
            target_epsilon=settings.epsilon,
            target_delta=DELTA,
            epochs=EPOCHS,
        )
        if poisson
        else functools.partial(engine.make_private, noise_multiplier=2 * noise, poisson_sampling=False)
    )
    model, optimizer, loader = wrap(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), 0, MOMENTUM),
        data_loader=DataLoader(TensorDataset(*private), settings.batch_size, shuffle=True, drop_last=True),
        max_grad_norm=settings.clip,
    )
    for number in range(settings.epochs):
        for step, batch in enumerate(loader):
            settings.set_rate(optimizer, number + (step + 0.5) / len(loader))
            plain_step(model, optimizer, *batch)
    epsilon = float(engine.get_epsilon(DELTA)) if poisson else epsilon_of(noise, settings.epochs, 1, DELTA)
    return tested(model, images.test)["accuracy"], epsilon


def plain_step(model: nn.Module, optimizer: torch.optim.Optimizer, inputs: Tensor, labels: Tensor) -> None:
    optimizer.zero_grad()
    cross_entropy(model(inputs), labels).backward()
    optimizer.step()


def accuracies(images: Images, seeds: int) -> None:
    methods = {
        "batch clipping": functools.partial(ours, public=False),
        "batch clipping, a tenth public": functools.partial(ours, public=True),
        "batch clipping, a tenth public, layerwise": functools.partial(ours, public=True, layerwise=True),
        "Opacus, shuffled": functools.partial(by_opacus, poisson=False),
        "Opacus, by its own account": functools.partial(by_opacus, poisson=True),
    }
    for regime, settings in REGIMES.items():
        for name, method in list(methods.items())[: 5 if settings.epsilon else 4]:
            runs = [method(images, replace(settings, seed=seed)) for seed in range(seeds)]
            found, epsilon = [100 * run[0] for run in runs], runs[0][1]
            spread = f"{statistics.mean(found):.1f} ± {statistics.stdev(found):.1f}%"
            warning = ", which promises NO privacy" * (epsilon > 20)
            print(f"{regime}, {name}: {spread} at epsilon {epsilon:,.1f}{warning}", flush=True)


def steps_of(build: Callable[[bool], nn.Module], data: Examples, batch: int, group: int) -> dict[str, Step]:
    examples, some = TensorDataset(*data), [each[:batch] for each in data]

    def plain(individual: bool) -> Step:
        optimizer = torch.optim.SGD((model := build(individual)).parameters(), 1e-3, MOMENTUM)
        if individual:
            model = opacus.GradSampleModule(model)
            optimizer = opacus.optimizers.DPOptimizer(
                optimizer, noise_multiplier=1, max_grad_norm=1, expected_batch_size=batch
            )
        return functools.partial(plain_step, model, optimizer, *some)

    def clipped(layerwise: bool) -> Step:
        optimizer = torch.optim.SGD((model := build(False)).parameters(), 1e-3, MOMENTUM)
        options = {"batch_size": batch, "group_size": group, "layerwise": layerwise, "noise": 1}
        private = PrivateTraining(model, optimizer, cross_entropy, examples, public=examples, **options)
        batches = private.batches()
        return lambda: private.step(*next(batches))

    return {"plain": plain(False), "batch": clipped(False), "layerwise": clipped(True), "Opacus": plain(True)}


def times(data: Examples) -> None:
    def resnet(individual: bool) -> nn.Module:
        norm = functools.partial(nn.GroupNorm, 4) if individual else nn.BatchNorm2d
        return ResNet(data.images.shape[1], int(data.labels.max()) + 1, stride=2, form="old", norm=norm)

    for name, build in (("The command's network", functools.partial(network, data)), ("A ResNet", resnet)):
        for batch, group in ((64, 64), (1024, 64), (1024, 8)):
            steps = steps_of(build, data, batch, group)
            rounds = [[timeit.timeit(step, number=1) for step in steps.values()] for _ in range(ROUNDS)]
            plain, *others = map(statistics.median, zip(*rounds, strict=True))
            ratios = ", ".join(f"{k} {v / plain:.2f}x" for k, v in zip(list(steps)[1:], others, strict=True))
            print(f"{name}, {batch} in groups of {group}: plain {1000 * plain:.1f} ms, {ratios}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="Fashion-MNIST's IDX files.")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--times", action="store_true")
    given = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    images = read_images(given.data, None)
    if given.times:
        times(images.train)
    else:
        accuracies(images, given.seeds)


if __name__ == "__main__":
    main()
