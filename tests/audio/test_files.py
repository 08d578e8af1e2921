import wave

import av
import numpy as np
import pytest

from isobatch.audio.files import read_sound, write_sound
from isobatch.errors import SetupError


def tone(rate, seconds=1):
    return (0.4 * np.sin(2 * np.pi * 440 * np.arange(seconds * rate) / rate)).astype(np.float32)


def encoded(path, codec, rate, layout):
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(
            np.tile(tone(rate), (len(stream.layout.channels), 1)), "fltp", layout
        )
        frame.sample_rate = rate
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return path


@pytest.mark.parametrize(
    ("name", "codec", "rate", "layout"),
    [
        ("a.wav", "pcm_u8", 8000, "mono"),
        ("a.wav", "pcm_s24le", 96000, "5.1"),
        ("a.flac", "flac", 22050, "stereo"),
        ("a.mp3", "mp3", 44100, "mono"),
        ("a.m4a", "aac", 48000, "stereo"),
    ],
)
def test_any_format_rate_and_count_of_channels(tmp_path, name, codec, rate, layout):
    path = encoded(tmp_path / name, codec, rate, layout)
    for channels in (1, 2):
        sound = read_sound(path, 16000, channels)
        assert len(sound) == channels and sound.shape[1] == pytest.approx(16000, abs=800)
        assert np.abs(np.fft.rfft(sound[0], 16000)).argmax() == 440
        assert layout == "5.1" or np.abs(sound[:, 4000:12000]).max() == pytest.approx(0.4, abs=0.03)


def test_what_is_written_comes_back_unclipped(tmp_path):
    sound = np.stack([tone(8000), -5 * tone(8000)])
    write_sound(tmp_path / "a: b.wav", sound, 8000)
    np.testing.assert_array_equal(read_sound(tmp_path / "a: b.wav", 8000, 2), sound)


def test_bad_files_are_named(tmp_path, monkeypatch):
    write_sound(good := tmp_path / "good.wav", tone(8000, 2)[None], 8000)
    write_sound(tmp_path / "nan.wav", np.full((1, 9), np.nan, np.float32), 8000)
    whole, m4a = good.read_bytes(), encoded(tmp_path / "a.m4a", "aac", 8000, "mono").read_bytes()
    for name, data, message in (
        ("empty.wav", b"", "is empty"),
        ("text.mp3", b"not sound\n" * 50, "is damaged"),
        ("cut.m4a", m4a[: len(m4a) // 2], "is damaged"),
        ("header.wav", whole[: whole.index(b"data") + 8], "has no samples"),
        ("list.wav", b"ffconcat version 1.0\nfile good.wav\n", "is damaged"),
        ("nan.wav", None, "not numbers"),
        ("absent.wav", None, "No such file"),
    ):
        if data is not None:
            (tmp_path / name).write_bytes(data)
        with pytest.raises(SetupError, match=f"{name}.* {message}"):
            read_sound(tmp_path / name, 8000, 1)
    monkeypatch.setattr("isobatch.audio.files.LONGEST_SECONDS", 1)
    with pytest.raises(SetupError, match="longer than"):
        read_sound(good, 8000, 1)


@pytest.mark.parametrize("channels", [6, 9, 20])
def test_no_channel_of_many_is_lost(tmp_path, channels):
    samples = np.zeros((800, channels), "<i2")
    samples[:, 3] = 16384
    with wave.open(str(path := tmp_path / "many.wav"), "wb") as file:
        file.setparams((channels, 2, 16000, 0, "NONE", ""))
        file.writeframes(samples.tobytes())
    np.testing.assert_allclose(read_sound(path, 8000, 2), np.full((2, 400), 0.5 / channels), rtol=1e-3)


def test_mp3_files_that_were_joined(tmp_path):
    with (path := tmp_path / "joined.mp3").open("wb") as file:
        for rate, layout in ((44100, "stereo"), (48000, "mono")):
            with av.open(file, "w", "mp3", options={"write_xing": "0", "id3v2_version": "0"}) as container:
                stream = container.add_stream("mp3", rate, layout=layout)
                frame = av.AudioFrame.from_ndarray(np.full((1, rate), 0.1, np.float32), "fltp", "mono")
                frame.sample_rate = rate
                container.mux([*stream.encode(frame), *stream.encode(None)])
    assert read_sound(path, 8000, 2).shape[1] == pytest.approx(16000, rel=0.06)


def test_a_cut_file_gets_a_warning(tmp_path, caplog):
    write_sound(path := tmp_path / "cut.wav", np.ones((1, 80_000), np.float32), 8000)
    read_sound(path, 8000, 1)
    assert not caplog.text
    path.write_bytes(path.read_bytes()[:32_000])
    assert read_sound(path, 8000, 1).size < 8000 and "cut.wav seems to be cut short" in caplog.text
