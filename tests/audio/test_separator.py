"""The separator, its losses, the rule for counting and the joining of pieces."""

import pytest
import torch
from msgspec.structs import replace
from scipy.optimize import linear_sum_assignment
from torchmetrics.functional import audio as metrics

from isobatch.audio.voices import counting, identity, loss, pieces
from isobatch.audio.voices.separator import RATE, Separator, Shape, chunked, unchunked
from support.sounds import built, hum, noise

SMALL = Shape(features=64, kernel=16, hidden=32, pairs=2, segment=RATE)
TINY = Shape(features=32, kernel=16, hidden=8, pairs=2, segment=RATE // 4)


def test_the_sizes_are_the_papers():
    with torch.device("meta"):
        sizes = [sum(each.numel() for each in Separator(shape).parameters()) for shape in (Shape(), SMALL)]
    assert sizes == [7_558_913, 276_353] and Shape().chunk == 126


@pytest.mark.parametrize("steps", [1, 3, 8, 9, 100])
def test_chunks_add_up_to_twice_the_input(steps):
    x = noise(2, 3, steps)
    assert torch.equal(unchunked(chunked(x, 8), steps), 2 * x)


@pytest.mark.parametrize("shape", [SMALL, replace(TINY, kernel=4, voices=3)])
@pytest.mark.parametrize("samples", [1, 777, 800])
def test_every_sample_of_the_input_gets_an_output(shape, samples):
    stages = built(Separator, shape)(noise(2, samples), every_stage=True)
    assert stages.shape == (2, 2, shape.voices, samples) and stages.ne(0).all()


def test_the_decoder_is_the_mean_of_runs_of_features_overlapped():
    separator = built(Separator, replace(TINY, kernel=4))
    x = noise(6, 1, 5, 32)
    features = unchunked(separator.head(x).permute(1, 3, 2, 0), 12).view(2, 8, 4, 12)
    expected = torch.zeros(2, 2 * 11 + 8)
    for frame in range(12):
        expected[:, 2 * frame : 2 * frame + 8] += features[..., frame].mean(2)
    torch.testing.assert_close(separator._decoded(x, 12)[0], expected)


def test_a_row_does_not_depend_on_its_batch_but_would_on_padding():
    separator, rows = built(Separator, TINY), noise(3, 900) * torch.tensor([[1e-3], [1], [50]])
    together = pieces.estimates_of(separator, rows)
    for row, own in zip(rows, together, strict=True):
        torch.testing.assert_close(
            pieces.estimates_of(separator, row[None])[0], own, atol=1e-4 * row.std(), rtol=0
        )
    padded = pieces.estimates_of(separator, torch.nn.functional.pad(rows, (0, 300)))
    assert (padded[1, :, :900] - together[1]).abs().max() > 1e-3


@pytest.mark.parametrize("count", [2, 3, 5])
def test_the_loss_matches_torchmetrics_and_ignores_order_and_scale(count):
    targets = noise(6, count, 400)
    estimates = noise(6, count, count, seed=1) @ targets + noise(6, count, 400, seed=2) + 3
    theirs, _ = metrics.permutation_invariant_training(
        estimates, targets, metrics.scale_invariant_signal_noise_ratio
    )
    for changed in (estimates, estimates.roll(1, 1) * noise(6, count, 1)):
        torch.testing.assert_close(
            loss.si_snr(loss.matched(changed, targets), targets).mean(1), theirs, atol=1e-3, rtol=0
        )
    assert loss.si_snr(estimates, targets).mean() < theirs.mean() - 1


def test_trying_every_order_agrees_with_the_hungarian_method():
    for merits, order in zip(every := noise(30, 5, 5), loss.best_order(every), strict=True):
        assert order.tolist() == linear_sum_assignment(merits, maximize=True)[1].tolist()


def test_a_swap_halfway_is_worse_and_the_mixture_gains_nothing():
    targets = noise(2, 2, 2000)
    good = targets + 0.1 * noise(2, 2, 2000, seed=1)
    swapped = torch.cat([good[..., :1000], good[..., 1000:].flip(1)], -1)
    assert loss.improvement(good, targets) > 19 and loss.improvement(swapped, targets) < 0
    assert loss.improvement(targets.sum(1, keepdim=True).expand(2, 2, -1), targets) == pytest.approx(
        0, abs=1e-5
    )
    early, late = (
        loss.staged_loss(torch.stack(each), targets) for each in ((good, swapped), (swapped, good))
    )
    assert late == pytest.approx(
        -(loss.si_snr(swapped, targets).mean() / 2 + loss.si_snr(good, targets).mean()) / 2
    )
    assert late < early


def test_the_ideal_mask_parts_what_does_not_overlap():
    targets = torch.stack([hum(100, 1, RATE), hum(790, 1, RATE)])[None]
    assert loss.improvement(loss.ideally_masked(targets), targets) > 20


def test_every_lstm_learns_and_a_few_mixtures_are_overfitted():
    separator = built(Separator, TINY).train()
    separator.start_as_filter_bank()
    targets = torch.stack([hum(pitch, 0.1, RATE, pitch) for pitch in (110, 190, 130, 310)]).view(2, 2, -1)
    optimiser = torch.optim.Adam(separator.parameters(), 5e-3, fused=True)
    assert loss.improvement(separator(targets.sum(1))[-1].detach(), targets) < 0
    for _ in range(60):
        optimiser.zero_grad()
        loss.staged_loss(
            loss.matched(separator(targets.sum(1), every_stage=True), targets), targets
        ).backward()
        optimiser.step()
    lstms = [lstm for block in separator.blocks for lstm in block.lstms]
    assert len(lstms) == 8 and all(each.grad.any() for lstm in lstms for each in lstm.parameters())
    assert loss.improvement(separator(targets.sum(1))[-1].detach(), targets) > 6


def test_the_identity_loss_ignores_level_and_sign_but_not_the_voice():
    classifier = built(identity.Classifier, identity.Shape(2))
    voices = torch.stack([hum(110, 1, RATE), hum(500, 1, RATE)])[None]
    assert classifier.distance(-7 * voices, voices) < 1e-9
    swapped = voices.flip(1).requires_grad_()
    (distance := classifier.distance(swapped, voices)).backward()
    assert distance > 1e-3 and swapped.grad.any()


@pytest.mark.parametrize(
    ("active", "asked", "found"),
    [
        ({5: 5}, [5], 5),
        ({5: 3, 3: 3}, [5, 3], 3),
        ({5: 4, 4: 3, 3: 2}, [5, 4, 3], 2),
        ({5: 1}, [5], 2),
    ],
)
def test_counting_goes_down_until_every_channel_is_active(active, asked, found):
    calls = []

    def levels(count):
        calls.append(count)
        gains = torch.tensor([40] * active[count] + [0.4] * (count - active[count]))
        return counting.levels_of(noise(1, count, 999) * gains[:, None])[0]

    assert (counting.count(levels, dict.fromkeys(range(2, 6), 1e-3)), calls) == (found, asked)


def test_calibration_finds_spare_channels_that_the_papers_threshold_misses():
    cases = [(2, {3: torch.tensor([0.004, 0.03, 0.03])}), (3, {3: torch.tensor([0.016, 0.02, 0.03])})]
    assert counting.count(cases[0][1].get, papers := {2: 1e-3, 3: 1e-3}) == 3
    assert counting.calibrated(cases, papers)[3] == pytest.approx(0.008, rel=0.1)


@pytest.mark.parametrize(("pause", "likeness", "kept"), [(0, 0, True), (900, 1, True), (900, 0, False)])
def test_each_voice_keeps_its_channel_through_shuffled_pieces(monkeypatch, pause, likeness, kept):
    """Across a pause, only the sound of a voice can tell."""
    monkeypatch.setattr(pieces, "LIKENESS", likeness)
    monkeypatch.setattr(pieces, "BATCH", 2000)
    voices = torch.stack([hum(pitch, 2.001, RATE, pitch) for pitch in (110, 300, 700)])
    for start in range(2000, 14000, 2000):
        voices[:, start : start + pause] = 0
    truth, generator = iter(chunked(voices, 400).unbind(1)), torch.Generator().manual_seed(0)

    def shuffled(batch):
        return torch.stack([next(truth)[torch.randperm(3, generator=generator)] for _ in batch])

    def spectrum(sound):
        return torch.nn.functional.normalize(torch.fft.rfft(sound).abs(), dim=-1)

    found = pieces.in_pieces(voices.sum(0), 400, shuffled, spectrum)
    assert torch.allclose(loss.matched(found, voices), voices, atol=1e-6) == kept
