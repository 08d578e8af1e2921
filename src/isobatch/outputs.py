"""For the tools on PyTorch: checks on where results go, made before the work that they would waste."""

import tempfile
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from isobatch.errors import IsobatchError, SetupError, os_errors


def check_outputs(paths: Sequence[Path], inputs: Sequence[Path], overwrite: bool) -> None:
    """All of `paths` are in one folder, which this makes."""
    folder, taken = paths[0].parent, {each.resolve() for each in inputs}
    with os_errors(f"Cannot write in {folder}"):
        for path in paths:
            if path.resolve() in taken:
                raise SetupError(f"{path} is an input, and would be overwritten. Choose another -o.")
            if path.is_dir():
                raise SetupError(f"{path} is a folder. Choose another -o.")
            if path.exists() and not overwrite:
                raise SetupError(f"{path} exists. Use --overwrite, or choose another -o.")
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()


def writing(folder: Path) -> AbstractContextManager[None]:
    return os_errors(f"Cannot write in {folder}", IsobatchError)
