"""Running a graph in onnxruntime. It gets a process of its own, since a graph may crash or hang it."""

import pickle
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from isobatch.audit.graph.binding import Binding
from isobatch.audit.graph.tensor import Value
from isobatch.errors import first_line

T = TypeVar("T")
Batch = dict[str, Value]
MOST_SECONDS = 120


class CannotRun(Exception):
    pass


def apart(function: Callable[..., T], *arguments: object) -> T:
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-m", __name__],
            input=pickle.dumps((function, arguments)),
            capture_output=True,
            timeout=MOST_SECONDS,
        )
    except subprocess.TimeoutExpired as error:
        raise CannotRun(f"onnxruntime did not finish in {MOST_SECONDS} seconds") from error
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise CannotRun(f"onnxruntime failed: {said[:300] or f'status {done.returncode}'}")
    result: T = pickle.loads(done.stdout)
    return result


def session(path: Path) -> Callable[[Batch], Batch]:
    """It runs the graph as it is written."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    loaded = onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])
    names = [each.name for each in loaded.get_outputs()]
    return lambda batch: dict(zip(names, loaded.run(None, batch), strict=True))


def random_batch(binding: Binding, draw: np.random.Generator, integers: int) -> Batch:
    """Masks, positions and segments get their usual values, and other integers lie below `integers`."""
    batch = {}
    for name, each in binding.inputs.items():
        values: Any
        if each.value is not None or "mask" in name or "type_ids" in name:
            values = np.full(each.shape, "mask" in name if each.value is None else each.value)
        elif "position" in name and each.shape:
            values = np.broadcast_to(np.arange(each.shape[-1]), each.shape)
        elif np.dtype(each.dtype).kind in "biu":
            values = draw.integers(2 if each.dtype == "bool" else integers, size=each.shape)
        else:
            values = draw.standard_normal(each.shape)
        batch[name] = np.array(values).astype(each.dtype)
    return batch


if __name__ == "__main__":
    asked, given = pickle.load(sys.stdin.buffer)
    try:
        pickle.dump(asked(*given), sys.stdout.buffer)
    except Exception as error:  # Those of onnxruntime have no base of their own.
        sys.exit(first_line(error))
