"""`isobatch audio train voices`: the classifier, each separator in turn, their thresholds, and a test."""

import logging
from dataclasses import dataclass
from pathlib import Path

import torch
from msgspec.structs import replace
from torch import Tensor

from isobatch import machine
from isobatch.audio import checkpoints
from isobatch.audio.training import Budget, digest_of, generator_for, prepare_folder, train
from isobatch.audio.voices import counting, identity
from isobatch.audio.voices.identity import Classifier
from isobatch.audio.voices.loss import ideally_masked, improvement, matched, staged_loss
from isobatch.audio.voices.models import CLASSIFIER, SEPARATORS, Models
from isobatch.audio.voices.pieces import estimates_of
from isobatch.audio.voices.separator import LEAST_VOICES, RATE, Separator, Shape
from isobatch.audio.voices.speakers import Speakers, read_speakers, split
from isobatch.errors import SetupError, gigabytes

log = logging.getLogger(__name__)

# Each has its rate of learning.
SIZES = {
    "small": (Shape(features=64, kernel=32, hidden=32, pairs=2, segment=RATE), 3e-3),
    "paper": (Shape(), 5e-4),
}
BATCH, CLIPS, CLASSIFIER_RATE = 4, 32, 3e-3
# Beside SI-SNR in dB. The squared distance of two embeddings is at most 4.
IDENTITY_WEIGHT = 0.1
# Of the budget. The model for two voices gets more, since each other starts from the one before.
CLASSIFIER_SHARE, FIRST_WEIGHT = 0.01, 3
# Of mixtures of each count, for calibrating and for testing.
TEST_SAMPLES = 200 * RATE
# That a step keeps for each feature and LSTM unit of each frame and pair, as measured.
UNIT_BYTES = 310


@dataclass(frozen=True)
class Scores:
    """Each is by the true count of voices."""

    si_snr_improvement: dict[int, float]
    ideal_mask: dict[int, float]
    counted: dict[int, dict[int, int]]


def learn(
    folder: Path,
    output: Path,
    shape: Shape,
    rate: float,
    budget: Budget,
    unseen: Path | None,
    overwrite: bool,
) -> dict[str, Scores]:
    """Models for up to `shape.voices`. The scores are on held-out recordings, and on any unseen speakers."""
    if (needed := _memory_for(shape)) > machine.available_memory():
        raise SetupError(f"A model of this --size needs {gigabytes(needed)} of memory to train.")
    learning, calibrating, testing = split(read_speakers(folder, shape.voices), shape.segment)
    tests = {"held_out_recordings": testing}
    if unseen:
        others = read_speakers(unseen, LEAST_VOICES)
        if known := sorted(others.keys() & learning.names):
            log.warning("%r is among the speakers for training too, so may not be unseen.", known[0])
        tests["unseen_speakers"] = Speakers({k: torch.cat(v) for k, v in others.items()}, shape.segment)
    prepare_folder(output, [CLASSIFIER, *SEPARATORS.values()], overwrite)
    data, counts = digest_of(learning.sounds), range(LEAST_VOICES, shape.voices + 1)
    classifier = _classifier(output / CLASSIFIER, learning, data, budget.part(CLASSIFIER_SHARE))
    models, unit = Models(classifier, {}), (1 - CLASSIFIER_SHARE) / (FIRST_WEIGHT + len(counts) - 1)

    def loss_of(separator: Separator, generator: torch.Generator) -> Tensor:
        targets = learning.voices(BATCH, separator.shape.voices, generator)
        stages = matched(separator(targets.sum(1), every_stage=True), targets)
        return staged_loss(stages, targets) + IDENTITY_WEIGHT * classifier.distance(stages[-1], targets)

    def fresh() -> Separator:
        separator = Separator(replace(shape, voices=LEAST_VOICES + len(models.separators)))
        separator.start_as_filter_bank()
        if smaller := models.separators.get(separator.shape.voices - 1):
            for own, learnt in zip(separator.parameters(), smaller.parameters(), strict=True):
                own.detach()[: len(learnt)] = learnt
        return separator

    for count in counts:
        part = budget.part(unit * (FIRST_WEIGHT if count == LEAST_VOICES else 1))
        models.separators[count] = train(output / SEPARATORS[count], fresh, loss_of, data, part, rate)
    log.info("Calibrating the count of voices")
    _calibrate(models, calibrating, output)
    return {name: scores_of(models, speakers) for name, speakers in tests.items()}


def scores_of(models: Models, speakers: Speakers) -> Scores:
    scores = Scores({}, {}, {})
    for count, targets in _mixtures(models, speakers).items():
        log.info("Testing on %d voices", count)
        scores.si_snr_improvement[count] = improvement(
            estimates_of(models.separators[count], targets.sum(1)), targets
        )
        scores.ideal_mask[count] = improvement(ideally_masked(targets), targets)
        found = [counting.count(each.__getitem__, models.thresholds) for each in _levels(models, targets)]
        scores.counted[count] = {each: found.count(each) for each in models.separators}
    return scores


def _memory_for(shape: Shape) -> int:
    frames = BATCH * 2 * shape.segment // shape.kernel
    return UNIT_BYTES * frames * shape.pairs * (shape.features + shape.hidden)


def _classifier(path: Path, speakers: Speakers, data: str, budget: Budget) -> Classifier:
    def loss_of(classifier: Classifier, generator: torch.Generator) -> Tensor:
        who = torch.randint(len(speakers.names), (CLIPS,), generator=generator)
        clips = speakers.crops(who, generator)[:, : identity.CLIP]
        return torch.nn.functional.cross_entropy(classifier(clips), who)

    shape = identity.Shape(len(speakers.names))
    return train(path, lambda: Classifier(shape), loss_of, data, budget, CLASSIFIER_RATE)


def _calibrate(models: Models, speakers: Speakers, output: Path) -> None:
    mixtures = _mixtures(models, speakers)
    cases = [(count, each) for count, targets in mixtures.items() for each in _levels(models, targets)]
    for count, threshold in counting.calibrated(cases, models.thresholds).items():
        models.separators[count].threshold.fill_(threshold)
        path = output / SEPARATORS[count]
        checkpoints.save(path, models.separators[count], checkpoints.load(path, Separator)[1])


def _mixtures(models: Models, speakers: Speakers) -> dict[int, Tensor]:
    counts = [count for count in models.separators if count <= len(speakers.names)]
    rows = TEST_SAMPLES // speakers.samples
    return {count: speakers.voices(rows, count, generator_for("test", count)) for count in counts}


def _levels(models: Models, targets: Tensor) -> list[dict[int, Tensor]]:
    """For each mixture, from each model that has a say."""
    levels = {n: models.levels(n, targets.sum(1)) for n in models.separators if n > LEAST_VOICES}
    return [{count: each[row] for count, each in levels.items()} for row in range(len(targets))]
