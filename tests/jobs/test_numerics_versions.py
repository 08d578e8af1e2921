"""A second numerics version beside the first. It keeps its keys and values in f32."""

import json
import sys

import pytest

import isobatch
from isobatch.engine.request import Request
from isobatch.kernels import numerics
from isobatch.loading.options import EngineOptions
from isobatch.protocol.dialects.chat_template import DEFAULT_DATE
from isobatch.protocol.service import Service
from support.batches import choices_by_id, completion
from support.servers import Server

SECOND = numerics.numerics_of("bf16", 1)._replace(version=99, kv="f32")
ROWS = [completion(f"r{i}", f"Row {i} of many", max_tokens=30, logprobs=1) for i in range(400)]
LATER_RELEASE = f"""
from isobatch.cli import main
from isobatch.kernels.numerics import KNOWN, Numerics
KNOWN.append({SECOND!r})
main()
"""


@pytest.fixture
def upgrade(monkeypatch):
    return lambda: monkeypatch.setattr(numerics, "KNOWN", [*numerics.KNOWN, SECOND])


def test_engines_of_two_versions_run_side_by_side(tiny, upgrade):
    def scores(service):
        updates = service.engine.run([Request(0, range(40), 4, logprobs=0)])
        return [update.score.logprob for update in updates]

    def service_of(version):
        return Service(
            str(tiny), None, EngineOptions(precision="bf16", numerics_version=version), DEFAULT_DATE
        )

    before = scores(service_of(1))
    upgrade()
    first, second = service_of(1), service_of(None)
    assert (first.identity["numerics"], second.identity["numerics"]) == (1, SECOND.version)
    assert scores(second) != scores(first) == before
    assert first.system_fingerprint != second.system_fingerprint
    assert first.loaded.cost_path != second.loaded.cost_path


@pytest.mark.parametrize("loaded", [False, True])
def test_a_stored_job_keeps_its_version_and_a_new_one_takes_the_latest(job, upgrade, loaded):
    whole = job.run(ROWS[:8], precision="bf16").digest
    job.run(limit=3, overwrite=True, precision="bf16")
    upgrade()
    llm = isobatch.LLM(job.model, precision="bf16")
    resumed = llm.run(job.input, job.output, progress=False) if loaded else job.run(precision="bf16")
    assert (resumed.resumed, resumed.digest) == (3, whole)
    verdict = isobatch.verify(job.input, job.output)
    assert (verdict.recomputed, verdict.wrong) == (8, 0)
    assert job.run(overwrite=True, precision="bf16").digest != whole
    assert json.loads(job.manifest.read_text())["parts"]["numerics"] == SECOND.version


def test_a_job_of_an_unknown_version_is_refused(job, upgrade, monkeypatch):
    known = numerics.KNOWN
    upgrade()
    job.run(ROWS[:2], precision="bf16")
    monkeypatch.setattr(numerics, "KNOWN", known)
    with pytest.raises(isobatch.SetupError, match=r"numerics \(was 99, now 2\).*--overwrite"):
        job.run(precision="bf16")


def test_a_server_finishes_its_batches_before_it_moves_on(job, tmp_path):
    def fingerprint():
        return server.call("POST", "/v1/completions", {"prompt": "a"}).json["system_fingerprint"]

    job.run(ROWS, precision="bf16")
    server, later = Server(tmp_path, job.model), [sys.executable, "-c", LATER_RELEASE]
    try:
        batch = server.start("--precision", "bf16", "--max-running", 1).submit(ROWS)
        server.stop()
        output = server.start("--precision", "bf16", command=later).finish(batch)[1]
        assert {r["custom_id"]: r["response"]["body"]["choices"] for r in output} == choices_by_id(job.output)
        assert "Keeping numerics version" in server.log
        kept = fingerprint()
        server.stop()
        server.start("--precision", "bf16", command=later)
        assert fingerprint() != kept
    finally:
        server.stop()
