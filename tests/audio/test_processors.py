"""Each processor against its formula, and the console against itself."""

import math

import numpy as np
import pytest
import torch

from isobatch.audio.mix import processors
from isobatch.audio.mix.console import Console, Node
from isobatch.audio.mix.processors import KINDS

RATE = 4000


def applied(kind, x, **given):
    zeros = {name: torch.zeros(1, *shape) for name, shape in KINDS[kind].shapes.items()}
    parameters = {name: zero + torch.as_tensor(given.get(name, 0.0)) for name, zero in zeros.items()}
    return KINDS[kind].process(x[None], parameters, RATE)[0]


def impulse(length, at):
    return (torch.arange(length) == at).float().expand(2, -1)


def test_the_equaliser_has_its_magnitudes_and_no_phase():
    wanted = torch.sin(torch.linspace(0, 9, 1024))
    response = applied("equaliser", impulse(2047, 1023), log_magnitude=wanted)[0]
    spectrum = torch.fft.rfft(response.roll(-1023))
    assert (spectrum.real.log() - wanted).abs().max() < 0.01 and spectrum.imag.abs().max() < 1e-4


@pytest.mark.parametrize(
    ("kind", "level", "expected"),
    [
        ("compressor", -9, -9),
        ("compressor", -2, -6 + 4 / 3),
        ("compressor", -5.5, -5.5 + (1 / 3 - 1) * 1.5**2 / 4),
        ("gate", -2, -2),
        ("gate", -8, -6 + 3 * -2),
        ("gate", -6.5, -6.5 + (1 - 3) * 1.5**2 / 4),
    ],
)
def test_the_static_curves(kind, level, expected):
    """The threshold is -6, the ratio 3 and the half-knee 1."""
    x = torch.full((2, 2000), math.sqrt(math.exp(level) - 1e-5))
    assert (applied(kind, x, log_ratio=math.log(2)) / x)[0, -1].log() == pytest.approx(
        expected - level, abs=0.01
    )


@pytest.mark.parametrize("curve", [processors.compressor_curve, processors.gate_curve])
def test_the_curves_have_no_step_or_corner_at_the_knees(curve):
    levels = torch.linspace(-3, 3, 601, dtype=torch.float64)

    def bend(knee):
        return curve(levels, *torch.tensor([0.0, 4.0, knee])).diff(n=2).abs().max()

    assert bend(1.0) < 2e-4 < 5e-3 < bend(1e-6)


def test_the_imager_and_the_gain():
    x = torch.tensor([[3.0], [1.0]])
    assert applied("imager", x, log_side_gain=math.log(2)).flatten().tolist() == pytest.approx([4, 0])
    assert applied("gain", x, log_gain=[0, math.log(5)]).flatten().tolist() == pytest.approx([3, 5])


def test_a_tap_finds_a_known_delay_from_a_wrong_start():
    levels = torch.full((2, 20, 20), -20.0)
    levels[:, 1] = 0
    x = torch.randn(2, 1500, generator=torch.Generator().manual_seed(0))
    x = processors.convolve(x, torch.hann_window(41) / 4)
    target, angle = torch.nn.functional.pad(x, (612, 0))[:, :1500], torch.zeros(2, 20, requires_grad=True)
    optimiser = torch.optim.Adam([angle], 0.01)

    def place():
        return applied("delay", impulse(900, 0), angle=angle, log_magnitude=levels).argmax(1).tolist()

    assert place() == [600, 600]
    for _ in range(60):
        optimiser.zero_grad()
        (applied("delay", x, angle=angle, log_magnitude=levels) - target).square().mean().backward()
        optimiser.step()
    assert place() == pytest.approx([612, 612], abs=1)


def test_the_reverb_decays_at_its_rate():
    tail = applied("reverb", impulse(2 * RATE, 0), log_decay=math.log(0.5))
    early, late = (tail[:, at : at + 1500].square().mean().log() / 2 for at in (500, 500 + RATE))
    assert early - late == pytest.approx(2, abs=0.15) and tail.square().sum() == pytest.approx(2, rel=1e-3)


@pytest.mark.parametrize("kind", ["equaliser", "delay", "reverb"])
def test_the_end_does_not_wrap_round(kind):
    out = applied(
        kind, impulse(3000, 2500), log_magnitude=torch.linspace(0, 1, 1024) if kind == "equaliser" else 0.0
    )
    assert out[:, :1400].abs().max() < 1e-6 < 1e-3 < out[:, 2400:].abs().max()


def console_of(groups, share, seed=0):
    generator, rng = torch.Generator().manual_seed(seed), np.random.default_rng(seed)
    chains = range(len(groups) + max(groups) + 1)
    nodes = [Node.fresh(kind, chain, generator) for chain in chains for kind in KINDS if rng.random() < share]
    for tensor in (tensor for node in nodes for tensor in node.tensors):
        tensor.add_(0.3 * torch.randn(tensor.shape, generator=generator)).requires_grad_()
    return Console(RATE, groups, nodes), 0.1 * torch.randn(len(groups), 2, 1200, generator=generator)


@pytest.mark.parametrize("seed", range(2))
def test_batched_and_one_by_one_agree_in_sound_and_gradients(seed):
    console, stems = console_of([0, 1, 0], 0.6, seed)
    tensors, found = [tensor for node in console.nodes for tensor in node.tensors], []
    for batched in (True, False):
        mix = console.render(stems, batched)
        found.append(
            [mix, torch.cat([g.flatten() for g in torch.autograd.grad(mix.square().sum(), tensors)])]
        )
    for ours, theirs in zip(*found, strict=True):
        assert (ours - theirs).norm() < 1e-3 * theirs.norm()


@torch.no_grad()
def test_a_track_does_not_depend_on_those_batched_with_it():
    console, stems = console_of([0, 0, 0], 1)
    alone, stems[1:] = console.through(stems[:1], [0]), 100 * stems[1:]
    together = console.through(stems, console.tracks)
    assert (
        (together[0] - alone[0]).norm()
        < 1e-4 * alone.norm()
        < (console.through(stems[:1], [1]) - alone).norm()
    )


@pytest.mark.parametrize("groups", [[0], [0, 1, 1, 2, 0]])
@torch.no_grad()
def test_a_full_console_takes_a_call_for_each_kind_and_level(groups, monkeypatch):
    (console, stems), calls = console_of(groups, 1), []
    for name, kind in KINDS.items():
        monkeypatch.setitem(KINDS, name, kind._replace(process=lambda x, *_: calls.append(len(x)) or x))
    console.render(stems)
    assert calls == [len(groups)] * 7 + [max(groups) + 1] * 7


@torch.no_grad()
def test_removing_a_node_is_making_it_dry():
    console, stems = console_of([0, 0], 0.7)
    whole, removed = console.render(stems), console.without(console.nodes[::2]).render(stems)
    for node in console.nodes[::2]:
        node.logit.fill_(-math.inf)
    assert (console.render(stems) - removed).norm() < 1e-4 * removed.norm() < (whole - removed).norm()
