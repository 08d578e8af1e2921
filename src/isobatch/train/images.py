"""Labelled images, from a folder with one for each class or from IDX files."""

import logging
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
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
SIZE, HELD_OUT, LEAST_IMAGES = 32, 10, 10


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


def read_images(folder: Path, size: int | None, leaving: Path | None = None, private: bool = False) -> Images:
    """Without images for testing, a tenth is held out. The folder `leaving` is passed over.

    Grey pictures get one channel, unless they are `private`: the shape would tell that none had colour.
    """
    if not folder.is_dir():
        raise SetupError(f"{folder} is not a folder.")
    try:
        if sets := read_idx_sets(folder):
            classes = list(map(str, range(1 + max(int(labels.max()) for _, labels in sets.values()))))
        else:
            sets, classes = _read_folders(folder, size or SIZE, leaving and leaving.resolve(), private)
    except OSError as error:
        raise SetupError(f"Cannot read {error.filename or folder}: {error.strerror}.") from error
    found = {part: _examples_of(*each, size) for part, each in sets.items()}
    if len(found["train"].labels.unique()) < 2 or len(found["train"].labels) < LEAST_IMAGES:
        raise SetupError(
            f"{folder} needs at least {LEAST_IMAGES} images to train on, of two classes or more."
        )
    if "test" not in found:
        found["test"], found["train"] = found["train"].split(len(found["train"].labels) // HELD_OUT)
    if len(shapes := {tuple(each.images.shape[1:]) for each in found.values()}) > 1:
        raise SetupError(
            f"The images for training and testing in {folder} differ in shape: {sorted(shapes)}."
        )
    return Images(found["train"], found["test"], classes)


def _examples_of(images: Bytes, labels: Bytes, size: int | None) -> Examples:
    pixels = torch.tensor(images, dtype=torch.float32).contiguous().div_(255)
    if size and pixels.shape[2:] != (size, size):
        _check_memory(len(pixels), pixels.shape[1], size)
        pixels = torch.nn.functional.interpolate(pixels, size, mode="bilinear", antialias=True)
    return Examples(pixels, torch.tensor(labels, dtype=torch.long))


def _read_folders(
    folder: Path, size: int, leaving: Path | None, private: bool
) -> tuple[dict[str, tuple[Bytes, Bytes]], list[str]]:
    inner = {each.name.casefold(): each for each in folder.glob("[!.]*/") if each.resolve() != leaving}
    roots = {part: inner[name] for part, names in PARTS.items() for name in names[::-1] if name in inner}
    # Beside other folders and with no test set, "train" is a class, as "bus" is.
    if "train" not in roots or len(roots) == 1 < len(inner):
        roots = {"train": folder}
    files = {part: _files_in(root, leaving) for part, root in roots.items()}
    classes = sorted(set(files["train"].values()))
    if strangers := set(files.get("test", {}).values()) - set(classes):
        raise SetupError(f"{roots['test'] / min(strangers)} is a class that {roots['train']} lacks.")
    log.info("%d classes: %s", len(classes), excerpt(classes, 200))
    _check_memory(sum(map(len, files.values())), 3, size)
    images = {part: np.stack([_pixels_of(path, size) for path in own]) for part, own in files.items()}
    grey = not private and all((each == each[:, :1]).all() for each in images.values())
    numbers = {name: number for number, name in enumerate(classes)}
    return {
        part: (images[part][:, : 1 if grey else 3], np.array([numbers[name] for name in own.values()]))
        for part, own in files.items()
    }, list(map(valid_text, classes))


def _files_in(root: Path, leaving: Path | None) -> dict[Path, str]:
    """With the class of each. They are in order of name, so that another label moves none to another set."""
    files = dict[Path, str]()
    for entry in sorted(root.glob("[!.]*")):
        if entry.is_file() and entry.suffix.lower() in SUFFIXES and root.resolve() != leaving:
            raise SetupError(f"{entry} is in no class's folder.")
        if entry.is_dir() and entry.resolve() != leaving:
            paths = [path for path in sorted(entry.rglob("*")) if path.suffix.lower() in SUFFIXES]
            shown = [
                path for path in paths if not any(p.startswith(".") for p in path.relative_to(root).parts)
            ]
            if not shown:
                log.warning("%s is left out, as it has no image of a kind that can be read.", entry)
            files |= dict.fromkeys(shown, entry.name)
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
