"""The audit of a graph, from its name to a report: the proof, a witness, and the repair."""

import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from isobatch.audit.graph.binding import Binding, Choices
from isobatch.audit.graph.labels import ROWS, total
from isobatch.audit.graph.loading import Model, find_model, read_model, weight_files
from isobatch.audit.graph.proof import Proof, prove
from isobatch.audit.graph.repair import Rewriter
from isobatch.audit.graph.runtime import CannotRun, apart, random_batch, session
from isobatch.audit.graph.walk import Scope
from isobatch.audit.graph.witness import Witness, find_witness
from isobatch.durable import replacing
from isobatch.errors import IsobatchError, SetupError, first_line

# Larger batches are left out of the JSON. --witness saves any.
MOST_LISTED = 4096
# Below this, on random inputs, a rewritten graph is taken to compute something else.
LEAST_COSINE = 0.9


@dataclass(kw_only=True)
class Fix:
    rewritten: int
    proof: Proof
    cosine: float | None = None
    """The lowest between an output and the original's, on a random batch."""
    path: str | None = None
    problem: str | None = None
    """Why it was not written, or not compared."""


@dataclass(kw_only=True)
class Report:
    model: str
    digest: str
    nodes: int
    proof: Proof
    witness: Witness | None = None
    no_witness: str | None = None
    fix: Fix | None = None
    seconds: float = 0.0

    @property
    def verdict(self) -> str:
        """With a repair, of the graph that was written."""
        return (self.fix.proof if self.fix and self.fix.path else self.proof).verdict

    def as_json(self) -> dict[str, Any]:
        fields = asdict(self)
        fields |= fields.pop("proof")
        if self.fix:
            fields["fix"] |= fields["fix"].pop("proof")
        for side in ("first", "second") if self.witness else ():
            batch = fields["witness"][side]
            listed = sum(value.size for value in batch.values()) <= MOST_LISTED
            listed &= all(np.isfinite(value).all() for value in batch.values())
            fields["witness"][side] = (
                {name: value.tolist() for name, value in batch.items()} if listed else None
            )
        return fields


def audit_graph(
    name: str, revision: str | None, choices: Choices, run: bool, witness: Path | None, fix: Path | None
) -> Report:
    """Only if it may `run` the graph does it look for a witness, or compare a repair with the original."""
    model, started = find_model(name, revision), time.perf_counter()
    _check_outputs(model, [path for path in (witness, fix) if path])
    ranks, constants = dict[str, int](), set[str]()

    def keep(scope: Scope) -> None:
        ranks.update({name: len(tensor.shape) for name, tensor in scope.items()})
        constants.update(
            name for name, tensor in scope.items() if tensor.labels.size and not total(tensor.labels) & ROWS
        )

    proof = prove(model, choices, keep)
    report = Report(model=name, digest=model.digest, nodes=len(model.proto.graph.node), proof=proof)
    if run and proof.verdict == "may leak":
        try:
            report.witness = find_witness(model, proof.shapes[0], proof.output_axes)
            report.no_witness = None if report.witness else "no batch that was tried showed it"
        except CannotRun as error:
            report.no_witness = str(error)
    if witness and report.witness:
        sides = {"first": report.witness.first, "second": report.witness.second}
        arrays: dict[str, Any] = {f"{s}/{name}": x for s, batch in sides.items() for name, x in batch.items()}
        with _writing(witness), replacing(witness) as file:
            np.savez(file, **arrays)
    if fix:
        with _writing(fix):
            report.fix = _repair(model, Rewriter(model, ranks, constants), choices, run, fix)
    report.seconds = round(time.perf_counter() - started, 2)
    return report


def least_cosine(original: Path, rewritten: Path, binding: Binding) -> float:
    runs, least = [session(path) for path in (original, rewritten)], 1.0
    try:
        before = runs[0](batch := random_batch(binding, np.random.default_rng(0), 1000))
    except Exception:  # Its table of tokens may be smaller.
        before = runs[0](batch := random_batch(binding, np.random.default_rng(0), 2))
    for name, after in runs[1](batch).items():
        # The quantised integers themselves, and their scale, are meant to differ.
        if after.dtype.kind == "f" and before[name].ndim and before[name].any():
            a, b = before[name].astype(float).ravel(), after.astype(float).ravel()
            cosine = a @ b / (np.linalg.norm(a) * np.linalg.norm(b)) if a.shape == b.shape else 0.0
            least = min(least, float(np.nan_to_num(cosine)))
    return least


def _repair(model: Model, rewriter: Rewriter, choices: Choices, run: bool, target: Path) -> Fix:
    """What is proved is the file, read back. It takes its name only if it is isolated."""
    rewriter.rewrite()
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=f".{target.name}.") as folder:
        draft = Path(folder) / target.name
        if beside := bool(weight_files(model.proto)):
            onnx.load_external_data_for_model(model.proto, str(model.path.parent))
        onnx.save_model(
            model.proto, draft, "protobuf", save_as_external_data=beside, location=f"{target.name}.data"
        )
        fix = Fix(rewritten=rewriter.rewritten, proof=prove(read_model(str(target), draft), choices))
        if fix.proof.verdict != "isolated":
            fix.problem = "it is not proved isolated"
            return fix
        try:
            fix.cosine = apart(least_cosine, model.path, draft, fix.proof.shapes[0]) if run else None
        except CannotRun as error:
            fix.problem = str(error)
            return fix
        if fix.cosine is not None and fix.cosine < LEAST_COSINE:
            fix.problem = f"its results have a cosine of only {fix.cosine:.3f} with the original's"
            return fix
        for made in sorted(Path(folder).iterdir(), reverse=True):  # The weights first.
            made.replace(target.parent / made.name)
    fix.path = str(target)
    return fix


def _check_outputs(model: Model, paths: list[Path]) -> None:
    taken = {
        os.path.realpath(model.path.parent / file) for file in (model.path.name, *weight_files(model.proto))
    }
    for path in paths:
        if {os.path.realpath(path), os.path.realpath(f"{path}.data")} & taken:
            raise SetupError(f"{path} would replace the model, or the other file that is asked for.")
        if path.is_dir() or not path.parent.is_dir():
            raise SetupError(f"{path} must be a file in a folder that exists.")
        taken.add(os.path.realpath(path))


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise IsobatchError(f"Cannot write {path}: {first_line(error)}.") from error
