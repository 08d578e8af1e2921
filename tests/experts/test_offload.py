"""Experts on disk: the same bits, bounded memory, one read each, and failures that lose nothing."""

import errno
import logging
import os
import re
import subprocess
import sys
import threading
from collections import Counter

import pytest

import isobatch
from isobatch import machine
from isobatch.bench.random_model import write_random_model
from isobatch.checkpoint.expert_file import ExpertFile
from isobatch.engine.request import Request, Sampling
from isobatch.engine.speculative import NO_SPECULATION
from isobatch.experts.offloaded import Offload
from isobatch.experts.stream import Stream
from isobatch.kernels.expert_form import ExpertForm
from isobatch.layers.interface import Footprint
from isobatch.loading import placement
from isobatch.loading.options import EngineOptions
from support import batches
from support.batches import varied_rows, write_rows
from support.engines import run_requests
from support.families import MOE_FAMILIES, fields_of

ROWS = varied_rows(20)
TINY_EXPERT = 40960


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ISOBATCH_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def reads(monkeypatch):
    real, counts = ExpertFile.read, Counter()

    def read(file, index, block):
        counts[index] += 1
        real(file, index, block)

    monkeypatch.setattr(ExpertFile, "read", read)
    return counts


@pytest.mark.parametrize("family", MOE_FAMILIES)
def test_every_family_has_the_resident_digest(job, tmp_path, family):
    write_random_model(job_model := tmp_path / family, fields_of(family))
    for precision, budget in (("f32", 70_000), ("bf16", 40_000), ("int8", 20_000), ("int4", 20_000)):
        options = {"model": job_model, "precision": precision, "overwrite": True}
        resident, offloaded = job.run(ROWS, **options), job.run(expert_memory=budget, **options)
        assert (offloaded.digest, offloaded.fingerprint) == (resident.digest, resident.fingerprint)
        assert resident.expert_bytes_read == resident.failed == 0 < offloaded.expert_bytes_read


@pytest.mark.parametrize("experts", [1, 2, 3, 9, 10])
def test_every_budget_is_kept_and_changes_nothing(job, monkeypatch, experts):
    real, held = Stream.__init__, []
    monkeypatch.setattr(
        Stream, "__init__", lambda s, f, blocks, *r: real(s, f, held.extend(blocks) or blocks, *r)
    )
    digest = job.run(ROWS).digest
    summary = job.run(expert_memory=(experts + 1) * TINY_EXPERT - 1, overwrite=True)
    assert summary.digest == digest
    assert sum(map(len, held)) == experts * TINY_EXPERT * (experts < 10)  # All ten need no file.


def test_control_a_block_that_holds_another_expert_changes_the_digest(job, monkeypatch):
    digest, real = job.run(ROWS).digest, ExpertFile.read
    monkeypatch.setattr(ExpertFile, "read", lambda file, index, block: real(file, index ^ 1, block))
    assert job.run(expert_memory="100KB", overwrite=True).digest != digest


@pytest.mark.parametrize("attention_tokens", [8, 100, 1000])
def test_each_expert_is_read_once_where_batches_of_8_read_it_21_times(tmp_path, reads, attention_tokens):
    fields = {"num_hidden_layers": 1, "num_experts": 64, "num_experts_per_tok": 8, "vocab_size": 999}
    write_random_model(tmp_path / "model", fields_of("olmoe") | fields)

    def count(**options):
        service = isobatch.LLM(tmp_path / "model", expert_memory=80_000, step_tokens=256, **options)._service
        engine = service.engine.variant(attention_tokens=attention_tokens)
        reads.clear()
        run_requests(engine, [Request(i, [i], 1) for i in range(256)])
        assert service.loaded.offload.stream.bytes_read == reads.total() * service.loaded.offload._form.bytes
        return reads.total()

    assert count() == 64 and set(reads.values()) == {1}
    assert count(max_running=8) == pytest.approx(32 * 64 * (1 - (7 / 8) ** 8), rel=0.05)


def test_reading_ahead_never_reads_an_expert_twice_in_a_pass(tiny, reads):
    engine = isobatch.LLM(tiny, expert_memory=4 * TINY_EXPERT, step_tokens=64)._service.engine
    reads.clear()
    run_requests(engine, [Request(i, [i, i + 1], 20) for i in range(32)])
    assert engine.counters.steps <= max(reads.values()) <= engine.counters.steps + 1


@pytest.mark.parametrize(("rows", "drafts"), [(8, True), (1, False)])
def test_only_steps_that_read_every_expert_anyway_are_filled_with_drafts(tiny, monkeypatch, rows, drafts):
    monkeypatch.setattr(Offload, "_time_reading", lambda self: (1.0, self.stream.load([0], keep=False)))
    engine = isobatch.LLM(tiny, expert_memory=4 * TINY_EXPERT)._service.engine
    plain = engine.variant(speculation=NO_SPECULATION)
    requests = [Request(i, [i, 1], 40, Sampling(temperature=0, logit_bias={1: 99})) for i in range(rows)]
    assert run_requests(engine, requests) == run_requests(plain, requests)
    assert (engine.counters.steps < plain.counters.steps / 2) == drafts


def test_packing_holds_one_expert_at_a_time(tmp_path):
    fields = {"num_experts": 64, "hidden_size": 128, "moe_intermediate_size": 256}
    weights = write_random_model(tmp_path / "model", fields_of("qwen3_moe") | fields)
    script = "import isobatch, sys; isobatch.LLM(sys.argv[1], expert_memory=sys.argv[2]); "
    script += "print(next(line for line in open('/proc/self/status') if 'VmHWM' in line).split()[1])"
    small, whole = (
        1024 * int(subprocess.check_output([sys.executable, "-c", script, tmp_path / "model", size]))
        for size in ("2MB", "1GB")
    )
    assert whole - small > 0.8 * 4 * weights


def test_it_switches_on_when_the_model_does_not_fit(job, monkeypatch, caplog):
    digest = job.run(ROWS).digest
    monkeypatch.setattr(placement, "RESERVE_BYTES", 0)
    monkeypatch.setattr(machine, "total_memory", lambda: 15 * TINY_EXPERT)
    with caplog.at_level(logging.INFO, "isobatch"):
        summary = job.run(overwrite=True)
    assert summary.digest == digest and summary.expert_bytes_read and "does not fit" in caplog.text


def test_without_a_disk_a_tight_fit_is_still_tried(job, monkeypatch, caplog, cache):
    cache.touch()
    monkeypatch.setattr(placement, "RESERVE_BYTES", 0)
    monkeypatch.setattr(machine, "available_memory", lambda: 15 * TINY_EXPERT)
    assert job.run(ROWS).expert_bytes_read == 0 and "Cannot write the packed experts" in caplog.text


def test_the_budget_shrinks_gently_and_leaves_room_for_the_pool_that_was_asked_for():
    model = placement.Survey(10**9, 10**7, share := 13 * 10**9, 13, 100, Footprint(page_bytes=10**6))

    def budget(free, kv_tokens=0):
        return placement._budget_for(model, share, placement.RankInfo(0, 1, int(free), int(free)), kv_tokens)

    assert budget(15e9) == share and 0.85 * share < budget(14.9e9) < share
    assert budget(4.5e9) == pytest.approx(0.5e9, rel=0.01)
    assert budget(14.9e9, kv_tokens=160_000) < 3.5e9


def test_the_file_is_packed_once_and_again_when_it_is_stale(job, tiny_copy, cache, monkeypatch):
    real, packed = ExpertForm.pack, []
    monkeypatch.setattr(ExpertForm, "pack", lambda *arguments: packed.append(real(*arguments)))

    def packs():
        packed.clear()
        digests.add(job.run(ROWS, model=tiny_copy, expert_memory="100KB", overwrite=True).digest)
        return len(packed)

    digests = set()
    assert (packs(), packs()) == (10, 0)
    (file,) = cache.glob("*-experts")
    for damage in (
        lambda: os.truncate(file, TINY_EXPERT),
        lambda: file.write_bytes(file.read_bytes().replace(b'"version":1', b'"version":2')),
        (tiny_copy / "model.safetensors").touch,
    ):
        damage()
        assert (packs(), packs()) == (10, 0)
    with file.open("r+b") as handle:
        handle.write(b"\xff" * 4)
    with pytest.raises(isobatch.IsobatchError, match="damaged at byte 0"):
        packs()
    assert packs() == 10 and len(digests) == 1


@pytest.mark.parametrize(
    ("fault", "message"),
    [("error", "Input/output error"), ("hang", "not ended after 1 s"), ("short", "damaged")],
)
def test_a_failed_read_ends_the_job_and_it_resumes(job, monkeypatch, fault, message):
    digest, real, release = job.run(ROWS).digest, os.preadv, threading.Event()
    job.output.unlink()

    def preadv(*arguments):
        if not (job.output.exists() and job.output.stat().st_size):
            return real(*arguments)
        if fault == "error":
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return fault == "hang" and release.wait() and 0

    options = {"expert_memory": "100KB", "max_running": 2}
    with monkeypatch.context() as patch:
        patch.setenv("ISOBATCH_DEADLINE", "1")
        patch.setattr(os, "preadv", preadv)
        with pytest.raises(isobatch.IsobatchError, match=f"{message}.*Run the same command again"):
            job.run(**options)
    again = job.run(**options)
    release.set()
    assert again.digest == digest and 0 < again.resumed < len(ROWS)


def test_a_model_goes_on_after_a_failed_read(tiny, monkeypatch):
    llm, real = isobatch.LLM(tiny, expert_memory=3 * TINY_EXPERT), os.preadv
    expected = isobatch.LLM(tiny).generate("Hello", max_tokens=9, logprobs=1)[0].body["choices"]
    for after in range(12):
        calls = iter(range(10**6))

        def preadv(*arguments, calls=calls, after=after):
            if next(calls) >= after:
                raise OSError(errno.EIO, "It failed")
            return real(*arguments)

        with monkeypatch.context() as patch:
            patch.setattr(os, "preadv", preadv)
            with pytest.raises(isobatch.IsobatchError, match="It failed"):
                llm.generate("Another", max_tokens=9, ignore_eos=True)
        assert llm.generate("Hello", max_tokens=9, logprobs=1)[0].body["choices"] == expected


def test_sizes():
    sizes = {"600MB": 6e8, "1.5 GiB": 1.5 * 2**30, "2g": 2e9, "4096": 4096, "512B": 512, 77: 77}
    assert {size: EngineOptions(expert_memory=size).expert_bytes() for size in sizes} == sizes
    for size in ("", "lots", "-1GB", "0", "1.5", "1e9", 0, 1.5, True):
        with pytest.raises(isobatch.SetupError, match="--expert-memory is"):
            EngineOptions(expert_memory=size)


def test_refusals(job, cache, tiny_models):
    write_rows(job.input, ROWS[:1])
    for options, how, message in (
        (["--expert-memory", "1KB"], {}, "one expert of .* takes 40,960"),
        (["--expert-memory", "99KB"], {"preexec_fn": batches.limit_files(99_000)}, "Cannot write the packed"),
        (["--expert-memory", "99KB"], {"env": {"ISOBATCH_DEADLINE": "soon"}}, "ISOBATCH_DEADLINE"),
    ):
        done = batches.isobatch(*job.arguments, *options, **how)
        assert done.returncode == 2 and re.search(message, done.stderr), done.stderr
    assert not list(cache.glob(".*partial"))
    done = batches.isobatch(*job.arguments, "--model", tiny_models["llama"], "--expert-memory", "1KB")
    assert done.returncode == 0 and "has no experts" in done.stderr
