"""Labelled images, from a folder with one for each class or from IDX files."""

import logging
import os
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from blake3 import blake3
from PIL import Image, ImageOps
from torch import Tensor

from isobatch import machine
from isobatch.errors import SetupError, excerpt, first_line, valid_text
from isobatch.train.idx import Bytes, read_idx_sets

log = logging.getLogger(__name__)

SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm")
# Pillow knows others, and runs an outside program for some.
FORMATS = ("PNG", "JPEG", "BMP", "GIF", "WEBP", "TIFF", "PPM")
PARTS = {"train": ("train", "training"), "test": ("test", "testing", "val", "valid", "validation")}
SIZE, HELD_OUT, LEAST_IMAGES, IDX_CLASSES = 32, 10, 10, 10


class Examples(NamedTuple):
    images: Tensor
    """[examples, channels, height, width], from 0 to 1."""
    labels: Tensor

    def split(self, count: int) -> tuple["Examples", "Examples"]:
        """So many chosen at random, always the same, and the rest."""
        order = torch.randperm(len(self.labels), generator=torch.Generator().manual_seed(0))
        first, rest = (
            Examples(self.images[part], self.labels[part]) for part in (order[:count], order[count:])
        )
        return first, rest


class Images(NamedTuple):
    train: Examples
    test: Examples
    classes: list[str]
    public: Examples | None = None
    """Images that private training need not protect."""
    test_is_public: bool = True


class Part(NamedTuple):
    """A set of images as it was read."""

    pixels: Bytes
    labels: Bytes
    names: list[bytes] | None = None
    """Of pictures, within their classes' folders."""


def read_images(folder: Path, size: int | None, leaving: Path | None = None, grey: bool = True) -> Images:
    """Without images for testing, a tenth is held out. The folder `leaving` is passed over.

    If all pictures are grey they get one channel, unless `grey` is false.
    """
    parts, classes = _read(folder, size, [leaving], False)
    classes = classes or list(map(str, range(1 + max(int(part.labels.max()) for part in parts.values()))))
    if grey and all(part.names and (part.pixels == part.pixels[:, :1]).all() for part in parts.values()):
        parts = {name: part._replace(pixels=part.pixels[:, :1]) for name, part in parts.items()}
    found = _examples_in(folder, parts, size)
    if "test" not in found:
        found["test"], found["train"] = found["train"].split(len(found["train"].labels) // HELD_OUT)
    return Images(found["train"], found["test"], classes)


def read_private(
    folder: Path, size: int | None, leaving: Path | None, public: Path | None, count: int | None
) -> Images:
    """No image or label decides the classes, the channels, or which images are held out.

    IDX files do not name their classes, so they have `count`.
    """
    if public and folder.resolve().is_relative_to(public.resolve()):
        raise SetupError(f"--public {public} holds the private images too. Give it a folder of its own.")
    if public and public.resolve().parent == folder.resolve() and public.name.casefold() in PARTS["train"]:
        raise SetupError(f"--public {public} is the set to train on. Give it a folder of its own.")
    parts, classes = _read(folder, size, [leaving, public], True)
    if classes and count:
        raise SetupError(f"--classes is for IDX files. The folders in {folder} name its classes.")
    classes = classes or list(map(str, range(count or IDX_CLASSES)))
    if max(int(part.labels.max()) for part in parts.values()) >= len(classes):
        raise SetupError(
            f"{folder} has a label of {len(classes)} or more. Labels count from 0, so give --classes "
            "one more than the largest."
        )
    found = _examples_in(folder, parts, size)
    if "test" not in found:
        found["test"], found["train"] = _held_out_by_name(folder, found["train"], parts["train"].names)
    known = _public_examples(public, size, leaving, classes, found["train"]) if public else None
    return Images(found["train"], found["test"], classes, known, False)


def _held_out_by_name(
    folder: Path, examples: Examples, names: list[bytes] | None
) -> tuple[Examples, Examples]:
    """Pictures of one name go together, so that another label moves no picture to the other set."""
    if not names:
        return examples.split(len(examples.labels) // HELD_OUT)
    keys = [blake3(name).digest() for name in names]
    last = sorted(keys)[len(keys) // HELD_OUT - 1]
    held = torch.tensor([key <= last for key in keys])
    if 2 * held.sum() > len(keys):
        raise SetupError(
            f"{folder} has too few pictures in a class to hold some out. Add a folder for testing."
        )
    test, train = (Examples(examples.images[part], examples.labels[part]) for part in (held, ~held))
    return test, train


def _public_examples(
    folder: Path, size: int | None, leaving: Path | None, classes: list[str], private: Examples
) -> Examples:
    parts, own = _read(folder, size, [leaving], False)
    each = [_examples_of(part, size) for part in parts.values()]
    if others := {tuple(part.images.shape[1:]) for part in each} - {tuple(private.images.shape[1:])}:
        shapes = f"{min(others)}, and the private ones {tuple(private.images.shape[1:])}"
        raise SetupError(f"The images in --public {folder} have the shape {shapes}. Give both in one format.")
    names = [own[label] if own else str(label) for part in each for label in part.labels.tolist()]
    if len(names) < 2:
        raise SetupError(f"--public {folder} needs at least 2 images.")
    if strangers := set(names) - set(classes):
        raise SetupError(f"--public {folder} has the class {excerpt(min(strangers))}, which the data lacks.")
    return Examples(torch.cat([part.images for part in each]), torch.tensor(list(map(classes.index, names))))


def _read(
    folder: Path, size: int | None, leaving: Collection[Path | None], private: bool
) -> tuple[dict[str, Part], list[str]]:
    """IDX files have no list of classes."""
    if not folder.is_dir():
        raise SetupError(f"{folder} is not a folder.")
    try:
        if sets := read_idx_sets(folder):
            return {name: Part(*each) for name, each in sets.items()}, []
        return _read_folders(folder, size or SIZE, {each.resolve() for each in leaving if each}, private)
    except OSError as error:
        raise SetupError(f"Cannot read {error.filename or folder}: {error.strerror}.") from error


def _examples_in(folder: Path, parts: dict[str, Part], size: int | None) -> dict[str, Examples]:
    found = {name: _examples_of(part, size) for name, part in parts.items()}
    if len(found["train"].labels.unique()) < 2 or len(found["train"].labels) < LEAST_IMAGES:
        raise SetupError(
            f"{folder} needs at least {LEAST_IMAGES} images to train on, of two classes or more."
        )
    if len(shapes := {tuple(each.images.shape[1:]) for each in found.values()}) > 1:
        raise SetupError(
            f"The images for training and testing in {folder} differ in shape: {sorted(shapes)}."
        )
    return found


def _examples_of(part: Part, size: int | None) -> Examples:
    pixels = torch.tensor(part.pixels, dtype=torch.float32).contiguous().div_(255)
    if size and pixels.shape[2:] != (size, size):
        _check_memory(len(pixels), pixels.shape[1], size)
        pixels = torch.nn.functional.interpolate(pixels, size, mode="bilinear", antialias=True)
    return Examples(pixels, torch.tensor(part.labels, dtype=torch.long))


def _read_folders(
    folder: Path, size: int, leaving: set[Path], private: bool
) -> tuple[dict[str, Part], list[str]]:
    inner = {each.name.casefold(): each for each in _folders_in(folder, leaving)}
    roots = {part: inner[name] for part, names in PARTS.items() for name in names[::-1] if name in inner}
    # Beside other folders and with no test set, "train" is a class, as "bus" is.
    if "train" not in roots or len(roots) == 1 < len(inner):
        roots = {"train": folder}
    files = {part: _files_in(root, leaving, private) for part, root in roots.items()}
    # An empty folder is a private set's class too, or the list would tell whether one picture was there.
    named = (each.name for each in _folders_in(roots["train"], leaving)) if private else ()
    classes = sorted({*named, *files["train"].values()})
    if strangers := set(files.get("test", {}).values()) - set(classes):
        raise SetupError(f"{roots['test'] / min(strangers)} is a class that {roots['train']} lacks.")
    log.info("%d classes: %s", len(classes), excerpt(classes, 200))
    _check_memory(sum(map(len, files.values())), 3, size)
    numbers = {name: number for number, name in enumerate(classes)}
    return {
        part: Part(
            np.stack([_pixels_of(path, size) for path in own]),
            np.array([numbers[name] for name in own.values()]),
            [os.fsencode(path.relative_to(roots[part] / name)) for path, name in own.items()],
        )
        for part, own in files.items()
    }, list(map(valid_text, classes))


def _folders_in(root: Path, leaving: set[Path]) -> list[Path]:
    return [each for each in sorted(root.glob("[!.]*/")) if each.resolve() not in leaving]


def _files_in(root: Path, leaving: set[Path], private: bool) -> dict[Path, str]:
    """With the class of each, in order of name."""
    files = dict[Path, str]()
    for entry in sorted(root.glob("[!.]*")) if root.resolve() not in leaving else ():
        if entry.is_file() and entry.suffix.lower() in SUFFIXES:
            raise SetupError(f"{entry} is in no class's folder.")
    for entry in _folders_in(root, leaving):
        paths = [
            path for path in sorted(entry.rglob("*")) if path.is_file() or path.suffix.lower() in SUFFIXES
        ]
        shown = [path for path in paths if not any(p.startswith(".") for p in path.relative_to(root).parts)]
        pictures = [path for path in shown if path.suffix.lower() in SUFFIXES]
        if private and shown and not pictures:
            raise SetupError(f"{entry} has no image of a kind that can be read. Move it out of {root}.")
        if not (private or pictures):
            log.warning("%s is left out, as it has no image of a kind that can be read.", entry)
        files |= dict.fromkeys(pictures, entry.name)
    if not files:
        raise SetupError(f"{root} has neither IDX files nor a folder of images for each class.")
    return dict(sorted(files.items(), key=lambda each: each[0].name))


def _pixels_of(path: Path, size: int) -> Bytes:
    """[3, size, size]: upright, on white if it is transparent, and cut to the middle square."""
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=FORMATS) as opened:
            opened.draft(None, (2 * size, 2 * size))
            image = ImageOps.exif_transpose(opened)
            if image.mode == "F" or (image.mode, opened.format) == ("I", "TIFF"):
                raise SetupError(f"{path} has 32-bit pixels, whose range is unknown. Save it with 8 or 16.")
            if image.mode.startswith("I"):  # Of 16 bits, which Pillow would clip and not scale.
                image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
            image = ImageOps.fit(image.convert("RGBA"), (size, size))
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise SetupError(
            f"{path} is damaged or too large, or is not an image: {first_line(error)}"
        ) from error
    return np.asarray(image)[..., :3].transpose(2, 0, 1)


def _check_memory(count: int, channels: int, size: int) -> None:
    if 12 * count * channels * size**2 > machine.available_memory():
        raise SetupError(f"{count:,} images of {size} x {size} do not fit in memory. Use a smaller --size.")
