"""Checkpoints, and training that is broken off."""

import itertools
import time
from pathlib import Path

import pytest
import safetensors.torch
import torch
from safetensors import safe_open

from isobatch.audio.checkpoints import load
from isobatch.audio.stream import autoencoder, flow
from isobatch.audio.training import Budget, train
from isobatch.audio.voices import identity, separator
from isobatch.errors import SetupError
from support.sounds import noise

STORED = Path(__file__).with_name("separator_format_1.safetensors")
GOLDEN = [-0.02737, -0.09852, -1.42247, 1.07029, 0.79413, 0.82377]


def trained(path, budget, data="a", hidden=4, breaks_at=None):
    calls = itertools.count()

    def loss_of(network, generator):
        if next(calls) == breaks_at:
            raise KeyboardInterrupt
        return network.loss(torch.randn(2, 1920, generator=generator), generator)

    return train(
        path, lambda: autoencoder.Autoencoder(autoencoder.Shape(hidden)), loss_of, data, budget, 1e-2
    )


def test_a_break_changes_nothing_but_losing_the_optimiser_would(tmp_path):
    whole, broken, forgetful = (tmp_path / name / "model" for name in "abc")
    for path in (whole, broken, forgetful):
        path.parent.mkdir()
    with pytest.raises(KeyboardInterrupt):
        trained(broken, Budget(1, 8), breaks_at=3)
    with safe_open(broken, "pt") as file:
        weights = {name: file.get_tensor(name) for name in file.keys() if name.startswith("weights.")}  # noqa: SIM118
        safetensors.torch.save_file(weights, forgetful, file.metadata())
    assert load(broken, autoencoder.Autoencoder)[1].progress.steps == 3
    first, second, third = (
        torch.cat([each.flatten() for each in trained(path, Budget(1, 8)).state_dict().values()])
        for path in (whole, broken, forgetful)
    )
    assert first.equal(second) and not first.equal(third)


def test_the_time_counts_earlier_runs_and_it_saves_as_it_goes(tmp_path, monkeypatch, caplog):
    clock, path, steps = itertools.count(0, 20), tmp_path / "model", []
    monkeypatch.setattr(time, "monotonic", lambda: next(clock))
    caplog.set_level("INFO")
    for seconds in (100, 100, 160):
        trained(path, Budget(seconds))
        steps.append(load(path, autoencoder.Autoencoder)[1].progress.steps)
    assert steps == [5, 5, 8] and "model: 40%, step 2" in caplog.text


def test_other_recordings_or_sizes_are_refused(tmp_path):
    trained(path := tmp_path / "model", Budget(1, 1))
    for other, word in (({"data": "b"}, "recordings"), ({"hidden": 6}, "settings or names")):
        with pytest.raises(SetupError, match=f"other {word}. Use --overwrite"):
            trained(path, Budget(1, 2), **other)


def test_a_checkpoint_stored_in_format_1_sounds_the_same():
    """The file must never be regenerated: it stands for what users have on disk."""
    network, saved = load(STORED, separator.Separator)
    assert network(noise(1, 500))[0, 0, :, [0, 250, 499]].flatten().tolist() == pytest.approx(
        GOLDEN, abs=1e-4
    )
    assert saved.progress.steps == 2 and "exp_avg.encoder.weight" in saved.optimiser


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b'"isobatch_audio":"1"', b'"isobatch_audio":"2"', "has version '2'. Upgrade"),
        (b'\\"hidden\\":2', b'\\"hidden\\":8', "is damaged"),
        (b'\\"voices\\":2', b'\\"voices\\":9', r"is damaged.*\$.voices"),
        (b'"progress"', b'"progrezz"', "is damaged"),
        (b'"data_offsets":[0', b'"data_offsets":[1', "is damaged"),
    ],
)
def test_damaged_checkpoints(tmp_path, old, new, message):
    assert old in STORED.read_bytes()
    (path := tmp_path / "model").write_bytes(STORED.read_bytes().replace(old, new))
    with pytest.raises(SetupError, match=message):
        load(path, separator.Separator)


def test_checkpoints_that_are_missing_spoilt_or_of_another_kind(tmp_path):
    (tmp_path / "spoilt").write_bytes(STORED.read_bytes()[:-4] + b"\xff" * 4)
    for path, kind, message in (
        (tmp_path / "gone", identity.Classifier, "Cannot read"),
        (tmp_path / "spoilt", separator.Separator, "not numbers"),
        (STORED, flow.SmallFlow, "not one of isobatch's flow checkpoints"),
    ):
        with pytest.raises(SetupError, match=message):
            load(path, kind)
