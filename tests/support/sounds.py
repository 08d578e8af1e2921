"""For the tests of the audio tools."""

import json

import torch
from typer.testing import CliRunner

from isobatch.cli import app


def audio(*given):
    return CliRunner().invoke(app, ["audio", *map(str, given)], catch_exceptions=False).stdout


def report(*given):
    return json.loads(audio(*given, "--json"))


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def built(kind, shape):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return kind(shape).eval()


def hum(pitch, seconds, rate, seed=0):
    """A buzz whose pitch and level wander."""
    time = torch.arange(round(seconds * rate)) / rate
    slow, other = (torch.sin(each * time + 5 * each) for each in 8 + 3 * noise(2, seed=seed))
    phase = (2 * torch.pi * pitch * (1 + 0.05 * slow) / rate).cumsum(0)
    return 0.05 * (1.2 + other) * sum(torch.sin(n * phase) / n for n in range(1, 6))
