"""Reading and writing sound. A sound is [channels, samples] of f32."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import av
import numpy as np

from isobatch import machine
from isobatch.durable import replacing
from isobatch.errors import SetupError
from isobatch.kernels.interface import Floats

log = logging.getLogger(__name__)

SUFFIXES = (".wav", ".flac", ".mp3", ".m4a", ".aif", ".aiff", ".ogg", ".opus")
# Playlists, which FFmpeg also reads, would have it open other files and addresses.
CONTAINERS = "wav,w64,flac,mp3,mov,aiff,ogg"
LAYOUTS = {1: "mono", 2: "stereo"}
LONGEST_SECONDS = 3600
# Of the peak: 100 dB below full scale.
SILENCE = 1e-5


def read_sound(path: Path, rate: int, channels: int) -> Floats:
    """At that rate. If it has another number of channels, each is their mean. It may be silent."""
    try:
        with path.open("rb") as file:
            if not file.peek(1):
                raise SetupError(f"{path} is empty.")
            _check_length(path, file.peek(8))
            with av.open(
                file, options={"format_whitelist": CONTAINERS}, metadata_errors="ignore"
            ) as container:
                sound = _decoded(path, container, rate, channels)
    except av.FFmpegError as error:
        raise SetupError(f"{path} is damaged, or is not WAV, FLAC, MP3 or M4A: {error.strerror}.") from error
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from error
    if not np.abs(sound).max() < 1e6:
        raise SetupError(f"{path} has samples that are not numbers, or are far too loud.")
    return sound


def sounds_in(folder: Path) -> list[Path]:
    """At any depth. Hidden files and folders are passed over."""
    if not folder.is_dir():
        raise SetupError(f"{folder} is not a folder.")
    paths = [
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in SUFFIXES
        and not any(p.startswith(".") for p in path.relative_to(folder).parts)
    ]
    if not paths:
        raise SetupError(f"{folder} has no sound files.")
    return sorted(paths)


def read_sounds(paths: Sequence[Path], rate: int, channels: int) -> Iterator[tuple[Path, Floats]]:
    """For a caller that keeps them all, and a few copies. Silent ones are left out."""
    room = machine.available_memory()
    for path in paths:
        sound = read_sound(path, rate, channels)
        if (room := room - 4 * sound.nbytes) < 0:
            raise SetupError(f"The recordings up to {path} do not fit in memory. Use fewer.")
        if is_silent(sound):
            log.warning("%s is silent, and is left out.", path)
        else:
            yield path, sound


def is_silent(sound: Floats) -> bool:
    return bool(np.abs(sound).max() < SILENCE)


def write_sound(path: Path, sound: Floats, rate: int) -> None:
    """A WAV file of floats, which cannot clip."""
    layout = LAYOUTS[len(sound)]
    with replacing(path) as file, av.open(file, "w", "wav") as container:
        stream = container.add_stream("pcm_f32le", rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(sound, np.float32), "fltp", layout)
        frame.sample_rate = rate
        container.mux([*stream.encode(frame), *stream.encode(None)])


def _check_length(path: Path, head: bytes) -> None:
    """FFmpeg reads a cut WAV file without a word. A recorder that never finished leaves the largest size."""
    declared, size = int.from_bytes(head[4:8], "little"), path.stat().st_size
    if head[:4] == b"RIFF" and 0 < size < declared < 0x7FFF0000:
        log.warning("%s seems to be cut short: it has %.0f%% of its bytes.", path, 100 * size / declared)


def _decoded(path: Path, container: av.container.InputContainer, rate: int, channels: int) -> Floats:
    if not container.streams.audio or container.streams.audio[0].codec_context is None:
        raise SetupError(f"{path} has no sound that can be decoded.")
    stream = container.streams.audio[0]
    # That of an MP3 file may be a guess from its first frames.
    exact = stream.duration and container.format.name != "mp3"
    declared, pieces, count = float(stream.duration * stream.time_base) if exact else 0, list[Floats](), 0
    # Files that were joined may change their rate or their channels part way.
    for _, frames in itertools.groupby(container.decode(stream), _form_of):
        resampler = av.AudioResampler("flt", rate=rate)
        for frame in itertools.chain(frames, [None]):
            for each in resampler.resample(frame):
                piece = each.to_ndarray().reshape(each.samples, -1).T
                pieces.append(
                    piece if len(piece) == channels else piece.mean(0, keepdims=True).repeat(channels, 0)
                )
                count += each.samples
            if max(count / rate, declared) > LONGEST_SECONDS:
                raise SetupError(f"{path} is longer than {LONGEST_SECONDS // 60} minutes.")
    if not pieces:
        raise SetupError(f"{path} has no samples.")
    if count / rate < declared - 0.5:
        log.warning("%s seems to be cut short: it has %.1f s of %.1f s.", path, count / rate, declared)
    return np.ascontiguousarray(np.concatenate(pieces, 1))


def _form_of(frame: av.AudioFrame) -> tuple[int, str, str]:
    return frame.sample_rate, frame.layout.name, frame.format.name
