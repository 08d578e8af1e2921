"""What the two commands share: epochs with a test and a checkpoint after each, and the results."""

import logging
import pickle
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from blake3 import blake3

from isobatch.durable import replacing
from isobatch.errors import SetupError, excerpt, first_line
from isobatch.outputs import check_outputs, writing
from isobatch.train.accountant import MEANINGLESS
from isobatch.train.images import Examples, Images, read_images
from isobatch.train.results import draw_curves, export
from isobatch.train.trainers import (
    PrivateSettings,
    PrivateTrainer,
    Trainer,
    WhiteningSettings,
    WhiteningTrainer,
)

log = logging.getLogger(__name__)

VERSION, CHECKPOINT, MODEL, CURVES = 2, "checkpoint.pt", "model.onnx", "curves.svg"
PROGRESS_SECONDS, LEAST_SIDE = 10, 8
# One image in so many.
PUBLIC_IN_FORMAT_1 = 10
DAMAGE = (
    OSError,
    RuntimeError,
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    EOFError,
    pickle.UnpicklingError,
)

History = list[dict[str, float]]


def trainer_for(images: Images, settings: PrivateSettings | WhiteningSettings) -> Trainer:
    if min(images.train.images.shape[2:]) < LEAST_SIDE:
        raise SetupError(f"The images are under {LEAST_SIDE} pixels wide or high. Enlarge them with --size.")
    with torch.random.fork_rng([]):
        torch.manual_seed(settings.seed)
        if isinstance(settings, PrivateSettings):
            return PrivateTrainer(images, settings)
        return WhiteningTrainer(images, settings)


def run(
    images: Images, settings: PrivateSettings | WhiteningSettings, output: Path, overwrite: bool
) -> dict[str, Any]:
    path = output / CHECKPOINT
    resumes = path.exists() and not overwrite
    trainer, identity = trainer_for(images, settings), _identity(images, settings)
    check_outputs([path, output / MODEL, output / CURVES], [], overwrite or resumes)
    history = _resume(path, trainer, identity) if resumes else []
    for number in range(len(history), settings.epochs):
        started = reported = time.monotonic()
        for step, _ in enumerate(trainer.epoch(number), 1):
            if time.monotonic() > reported + PROGRESS_SECONDS:
                log.info("Epoch %d: step %d of %d", number + 1, step, trainer.steps)
                reported = time.monotonic()
        seconds = time.monotonic() - started
        history.append(trainer.facts() | {"seconds": seconds})
        state = {"settings": identity, "history": history, "model": trainer.model.state_dict()}
        # Nothing of an epoch is shown until it is saved, so one that must be repeated has cost no privacy.
        with writing(output):
            with replacing(path) as file:
                torch.save({"isobatch_train": VERSION, **state, "lesson": trainer.saved.state_dict()}, file)
            draw_curves(history, output / CURVES)
        facts = ", ".join(f"{name.replace('_', ' ')} {value:.4g}" for name, value in history[-1].items())
        log.info("Epoch %d of %d: %s", number + 1, settings.epochs, facts)
    with writing(output):
        draw_curves(history, output / CURVES)
        export(trainer.model, images.train.images.shape[1:], images.classes, output / MODEL)
    report = {name: value for name, value in history[-1].items() if name != "seconds"}
    more: dict[str, Any] = {"classes": images.classes, "model": str(output / MODEL), "history": history}
    if isinstance(settings, PrivateSettings):
        report |= {"delta": settings.delta, "meaningful": report["epsilon"] <= MEANINGLESS}
        report["unprotected_images"] = _unprotected(images)
    return report | more


def images_of_format_1(
    data: Path, size: int | None, output: Path, settings: PrivateSettings
) -> Images | None:
    """As a private run that began in format 1 divided them, if the checkpoint is of one."""
    if not (path := output / CHECKPOINT).exists():
        return None
    with _reading(path):
        if not _stored(path)["settings"].get("takes_public"):
            return None
    images = read_images(data, size, output, grey=False)
    if settings.layerwise or settings.group_size > 1:
        public, train = images.train.split(max(len(images.train.labels) // PUBLIC_IN_FORMAT_1, 2))
        images = images._replace(train=train, public=public)
    log.warning(
        "This run began by taking %d of the images to be public, and does NOT protect them. "
        "With --overwrite, a new one protects them all.",
        _unprotected(images),
    )
    return images


def _unprotected(images: Images) -> int:
    return (len(images.public.labels) if images.public else 0) + len(
        images.test.labels
    ) * images.test_is_public


def _identity(images: Images, settings: PrivateSettings | WhiteningSettings) -> dict[str, Any]:
    """A digest of private images would tell which of two candidates was among them."""
    shape, more = tuple(images.train.images.shape), dict[str, Any]()
    if not isinstance(settings, PrivateSettings):
        known: Examples | None = images.train
    elif images.test_is_public:
        known, more = images.test, {"takes_public": True}
        shape = (shape[0] + _unprotected(images) - len(images.test.labels), *shape[1:])
    else:
        known, count = images.public, _unprotected(images)
        more = {"classes": images.classes, "public_images": count, "test_images": len(images.test.labels)}
    digest = blake3(repr((shape, images.classes)).encode())
    for part in known or ():
        digest.update(part.contiguous().numpy().view("uint8").reshape(-1))
    return asdict(settings) | more | {"data": digest.hexdigest(8)}


def _stored(path: Path) -> dict[str, Any]:
    state: dict[str, Any] = torch.load(path, "cpu", weights_only=True)
    if (version := state["isobatch_train"]) == 1:
        state["settings"]["takes_public"] = "epsilon" in state["settings"]
    elif version != VERSION:
        raise SetupError(f"{path} has version {excerpt(version)}. Upgrade isobatch to read it.")
    return state


def _resume(path: Path, trainer: Trainer, identity: dict[str, Any]) -> History:
    with _reading(path):
        state = _stored(path)
        if others := [name for name, value in identity.items() if state["settings"].get(name) != value]:
            other = f"other {others[0].replace('_', ' ')}"
            raise SetupError(f"{path} is of a run with {other}. Use --overwrite, or choose another -o.")
        trainer.model.load_state_dict(state["model"])
        trainer.saved.load_state_dict(state["lesson"])
        history = list(state["history"])
    log.info("Going on after epoch %d", len(history))
    return history


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except DAMAGE as error:
        raise SetupError(
            f"{path} is damaged, so use --overwrite to start again: {first_line(error)}"
        ) from error
