"""What the two commands share: epochs with a test and a checkpoint after each, and the results."""

import logging
import pickle
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from blake3 import blake3
from torch import nn

from isobatch.durable import replacing
from isobatch.errors import SetupError, excerpt, first_line
from isobatch.outputs import check_outputs, writing
from isobatch.train.accountant import MEANINGLESS
from isobatch.train.images import Examples, Images
from isobatch.train.lessons import Lesson, PrivateLesson, PrivateSettings, WhiteningLesson, WhiteningSettings
from isobatch.train.results import draw_curves, export

log = logging.getLogger(__name__)

VERSION, CHECKPOINT, MODEL, CURVES = 1, "checkpoint.pt", "model.onnx", "curves.svg"
TEST_BATCH, PROGRESS_SECONDS, LEAST_SIDE = 256, 10, 8

History = list[dict[str, float]]


def lesson_for(images: Images, settings: PrivateSettings | WhiteningSettings) -> Lesson:
    if min(images.train.images.shape[2:]) < LEAST_SIDE:
        raise SetupError(f"The images are under {LEAST_SIDE} pixels wide or high. Enlarge them with --size.")
    with torch.random.fork_rng([]):
        torch.manual_seed(settings.seed)
        if isinstance(settings, PrivateSettings):
            return PrivateLesson(images.train, len(images.classes), settings)
        return WhiteningLesson(images.train, len(images.classes), settings)


def run(
    images: Images, settings: PrivateSettings | WhiteningSettings, output: Path, overwrite: bool
) -> dict[str, Any]:
    path = output / CHECKPOINT
    resumes = path.exists() and not overwrite
    lesson, identity = lesson_for(images, settings), asdict(settings) | {"data": _digest_of(images, settings)}
    check_outputs([path, output / MODEL, output / CURVES], [], overwrite or resumes)
    history = _resume(path, lesson, identity) if resumes else []
    for number in range(len(history), settings.epochs):
        started = reported = time.monotonic()
        for step, _ in enumerate(lesson.epoch(number), 1):
            if time.monotonic() > reported + PROGRESS_SECONDS:
                log.info("Epoch %d: step %d of %d", number + 1, step, lesson.steps)
                reported = time.monotonic()
        seconds = time.monotonic() - started
        history.append(tested(lesson.model, images.test) | lesson.facts() | {"seconds": seconds})
        state = {"settings": identity, "history": history, "model": lesson.model.state_dict()}
        # Nothing of an epoch is shown until it is saved, so one that must be repeated has cost no privacy.
        with writing(output):
            with replacing(path) as file:
                torch.save({"isobatch_train": VERSION, **state, "lesson": lesson.state_dict()}, file)
            draw_curves(history, output / CURVES)
        facts = ", ".join(f"{name.replace('_', ' ')} {value:.4g}" for name, value in history[-1].items())
        log.info("Epoch %d of %d: %s", number + 1, settings.epochs, facts)
    with writing(output):
        draw_curves(history, output / CURVES)
        export(lesson.model, images.train.images.shape[1:], images.classes, output / MODEL)
    report = {name: value for name, value in history[-1].items() if name != "seconds"}
    more: dict[str, Any] = {"classes": images.classes, "model": str(output / MODEL), "history": history}
    if isinstance(settings, PrivateSettings):
        more = {"delta": settings.delta, "meaningful": report["epsilon"] <= MEANINGLESS} | more
    return report | more


@torch.no_grad()
def tested(model: nn.Module, examples: Examples) -> dict[str, float]:
    logits = torch.cat([model.eval()(part) for part in examples.images.split(TEST_BATCH)])
    return {
        "accuracy": float((logits.argmax(1) == examples.labels).double().mean()),
        "test_loss": float(nn.functional.cross_entropy(logits, examples.labels)),
    }


def _digest_of(images: Images, settings: object) -> str:
    """A digest of private images would tell which of two candidates was among them. Test images are not."""
    digest = blake3(repr((tuple(images.train.images.shape), images.classes)).encode())
    for part in images.test if isinstance(settings, PrivateSettings) else images.train:
        digest.update(part.contiguous().numpy().view("uint8").reshape(-1))
    return digest.hexdigest(8)


def _resume(path: Path, lesson: Lesson, identity: dict[str, Any]) -> History:
    try:
        state = torch.load(path, "cpu", weights_only=True)
        if (version := state["isobatch_train"]) != VERSION:
            raise SetupError(f"{path} has version {excerpt(version)}. Upgrade isobatch to read it.")
        if others := [name for name, value in identity.items() if state["settings"].get(name) != value]:
            other = f"other {others[0].replace('_', ' ')}"
            raise SetupError(f"{path} is of a run with {other}. Use --overwrite, or choose another -o.")
        lesson.model.load_state_dict(state["model"])
        lesson.load_state_dict(state["lesson"])
        history = list(state["history"])
    except (
        OSError,
        RuntimeError,
        ValueError,
        LookupError,
        TypeError,
        EOFError,
        pickle.UnpicklingError,
    ) as error:
        raise SetupError(
            f"{path} is damaged, so use --overwrite to start again: {first_line(error)}"
        ) from error
    log.info("Going on after epoch %d", len(history))
    return history
