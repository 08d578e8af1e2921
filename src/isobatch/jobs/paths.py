"""Making sure that a job's files cannot overwrite each other."""

import os
from itertools import combinations
from pathlib import Path

from isobatch.durable import draft_of
from isobatch.errors import SetupError
from isobatch.jobs.manifest import manifest_path


def check_paths(input: Path, output: Path, summary: Path | None) -> Path:
    """Returns the output's real path, so that replacing the file does not replace a link to it."""
    try:
        if output.is_dir():
            raise SetupError(f"The output {output} is a folder. Name a file.")
        if output.is_symlink():
            output = Path(os.path.realpath(output))
        files = {
            "the input": input,
            "the output": output,
            "the manifest": manifest_path(output),
            "the output's draft": draft_of(output),
            "the manifest's draft": draft_of(manifest_path(output)),
        } | ({"the summary": summary} if summary else {})
        for (first, a), (second, b) in combinations(files.items(), 2):
            if a.samefile(b) if a.exists() and b.exists() else os.path.realpath(a) == os.path.realpath(b):
                raise SetupError(f"{b} cannot be both {first} and {second}.")
        if summary and (
            summary.is_dir() or not os.access(summary if summary.exists() else summary.parent, os.W_OK)
        ):
            raise SetupError(f"Cannot write the summary to {summary}.")
    except OSError as error:
        raise SetupError(f"Cannot use {error.filename}: {error.strerror}.") from error
    return output
