"""Windowed decoding, and the margin that it needs."""

from types import SimpleNamespace

import pytest
import torch
from diffusers import AutoencoderOobleck
from torch import nn

from isobatch.audio.stream import autoencoder, decode_window, margin_of
from isobatch.errors import SetupError
from support.sounds import built, hum, noise


def codec_of(*layers, hop=1):
    network = nn.Sequential(*layers).double()
    return SimpleNamespace(width=2, hop=hop, decode=lambda latent: network(latent[None].double())[0])


@pytest.fixture
def plain():
    """3 frames, then 9 samples and the transposed kernel's 2, at 4 samples a frame, make 6 frames."""
    torch.manual_seed(0)
    layers = nn.Conv1d(2, 4, 7, padding=3), nn.ConvTranspose1d(4, 4, 8, 4, 2), nn.Conv1d(4, 2, 7, 1, 9, 3)
    return codec_of(layers[0], nn.Tanh(), *layers[1:], hop=4)


@pytest.mark.parametrize("start", [0, 3, 17, 33, 35])
def test_a_window_is_a_slice_of_the_whole_but_not_with_a_frame_less(plain, start):
    assert margin_of(plain) == 6
    latent = noise(2, 40)
    wanted = plain.decode(latent)[:, 4 * start : 4 * (start + 5)]
    torch.testing.assert_close(decode_window(plain, latent, start, 5, 6), wanted, atol=1e-14, rtol=0)
    assert start != 17 or (decode_window(plain, latent, start, 5, 5) - wanted).abs().max() > 1e-5


@pytest.mark.parametrize("frames", [3, 40])
def test_a_looped_window_runs_over_the_end(plain, frames):
    latent, start = noise(2, frames), frames - 2
    wanted = plain.decode(latent.repeat(1, 20))[:, 4 * (10 * frames + start) :][:, :20]
    torch.testing.assert_close(decode_window(plain, latent, start, 5, 6, looped=True), wanted)
    with pytest.raises(SetupError, match="not within a latent"):
        decode_window(plain, latent, start, 5, 6)


@pytest.mark.parametrize("start", [0, 30, 65])
def test_the_small_decoder_finds_the_same_phases_in_a_window(start):
    codec = built(autoencoder.Autoencoder, autoencoder.Shape(16)).requires_grad_(False)
    latent = 20 * codec.encode(hum(220, 2.8, codec.rate)[None])
    wanted = codec.decode(latent)[:, start * codec.hop :][:, : 5 * codec.hop]
    enough, short = (
        (decode_window(codec, latent, start, 5, margin) - wanted).norm() / wanted.norm()
        for margin in (margin_of(codec), 0)
    )
    assert enough < 1e-4 and short > 1e-2


def test_ace_steps_decoder_is_within_the_published_margin():
    vae = AutoencoderOobleck(4, [2, 4, 4, 6, 10], [1] * 5, 1, 2)
    assert margin_of(SimpleNamespace(width=2, hop=1920, decode=lambda x: vae.decoder(x[None])[0])) == 9


def test_decoders_without_a_margin_are_refused():
    with pytest.raises(SetupError, match="no finite margin"):
        margin_of(codec_of(nn.GroupNorm(1, 2)))
    with pytest.raises(SetupError, match="hides values"):
        margin_of(SimpleNamespace(width=2, hop=1, decode=torch.nan_to_num))
    with pytest.raises(SetupError, match="does not give 1 samples"):
        margin_of(codec_of(nn.Conv1d(2, 2, 3)))
