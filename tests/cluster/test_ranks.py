"""Experts over local processes: the same bits, and failures that end the job and lose nothing."""

import gc
import os
import pickle
import signal
import subprocess
from contextlib import ExitStack
from multiprocessing import Pipe
from pathlib import Path

import pytest

import isobatch
from isobatch.bench.measure import measure
from isobatch.bench.random_model import write_random_model
from isobatch.cluster.expert_parallel import leader, messages
from isobatch.cluster.expert_parallel.control import ControlChannel
from isobatch.cluster.expert_parallel.messages import Clear, SentRow, Turn
from isobatch.experts.parallel import ParallelExperts
from isobatch.jobs.journal.ledger import Ledger
from isobatch.loading.options import EngineOptions
from support import batches
from support.batches import choices_by_id, completion, heed_interrupts, varied_rows, write_rows
from support.families import fields_of
from support.servers import Server, until
from support.tables import numbered
from support.tiny import edit_tensors

ROWS = [*varied_rows(40), b"{broken", completion("bad", temperature=9), completion("poison", "<|poison|>")]
MANY = [completion(f"r{i}", f"{i} rows", max_tokens=20, logprobs=1) for i in range(600)]


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def followers(parent=None):
    """Only that process's own."""
    done = subprocess.run(
        ["pgrep", "-P", str(parent or os.getpid()), "-f", "expert_parallel.follower"],
        capture_output=True,
    )
    return sorted(map(int, done.stdout.split()))


@pytest.mark.parametrize(
    "options",
    [
        {"expert_ranks": 2, "expert_overlap": "on"},
        {"expert_ranks": 4, "expert_overlap": "off", "precision": "int8"},
        {"expert_ranks": 2, "precision": "int4"},
        {"expert_ranks": 2, "expert_memory": "50KB", "expert_overlap": "on", "precision": "bf16"},
        {"expert_ranks": 3, "step_tokens": 5, "threads": 2},
    ],
    ids=str,
)
def test_ranks_share_the_rows_and_give_the_resident_digest(job, monkeypatch, options):
    alone = job.run(ROWS, precision=options.get("precision", "auto"))
    real, works = leader.WorkDone.total, []
    monkeypatch.setattr(leader.WorkDone, "total", lambda parts: real(works.extend(parts) or works))
    spread = job.run(overwrite=True, **options)
    assert (spread.digest, spread.fingerprint, spread.failed) == (alone.digest, alone.fingerprint, 3)
    assert len(works) == options["expert_ranks"] and all(work.prompt_tokens for work in works)
    assert all(bool(work.expert_bytes_read) == ("expert_memory" in options) for work in works)
    assert not followers()


@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss", "qwen3_next"])
def test_shared_experts_dense_layers_biases_and_hybrids(job, tmp_path, family):
    write_random_model(model := tmp_path / family, fields_of(family))
    digest = job.run(ROWS, model=model).digest
    assert job.run(model=model, overwrite=True, expert_ranks=2).digest == digest


def test_control_results_in_the_wrong_slots_change_the_digest(job, monkeypatch):
    digest, real = job.run(ROWS).digest, ParallelExperts.result
    monkeypatch.setattr(ParallelExperts, "result", lambda *arguments: real(*arguments)[:, ::-1].copy())
    assert job.run(overwrite=True, expert_ranks=2).digest != digest


def test_a_loaded_model_takes_calls_and_jobs_until_it_is_interrupted(tiny, table, monkeypatch):
    def answer(llm):
        return [
            result.body["choices"] for result in llm.generate(["One", "Two"], max_tokens=9, n=3, logprobs=1)
        ]

    llm, expected, digest = (
        isobatch.LLM(tiny, expert_ranks=2),
        answer(isobatch.LLM(tiny)),
        table.run(numbered(9)).digest,
    )
    for _ in range(2):
        assert answer(llm) == expected
        asked = {name: value for name, value in table.options.items() if name != "model"}
        assert llm.run(table.input, table.output, overwrite=True, **asked).digest == digest
    verdict = isobatch.verify(table.input, table.output, expert_ranks=2)
    assert (verdict.recomputed, verdict.wrong) == (9, 0)

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ParallelExperts, "result", interrupt)
        answer(llm)
    with pytest.raises(isobatch.IsobatchError, match="Load the model again"):
        answer(llm)
    isobatch.LLM(tiny, expert_ranks=2)
    gc.collect()
    assert not followers()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("kill", "Rank 2 failed. Its process has ended"),
        ("stop", "Rank 2 has not answered for 5 s"),
        ("disk", "damaged"),
    ],
)
def test_a_failed_rank_ends_the_job_and_it_resumes(job, monkeypatch, tmp_path, fault, message):
    monkeypatch.setenv("ISOBATCH_CACHE", str(tmp_path / "cache"))
    digest, real, struck = job.run(MANY).digest, Ledger.sync, []
    options = {"expert_ranks": 3, "max_running": 16, "expert_memory": "50KB" if fault == "disk" else None}

    def sync(ledger):
        real(ledger)
        if ledger.tally.rows and not struck:
            struck.append(monkeypatch.delenv("ISOBATCH_DEADLINE"))
            if fault == "disk":  # Rank 2 alone has the last expert.
                os.truncate(file := next((tmp_path / "cache").glob("*-experts")), file.stat().st_size - 9000)
            else:
                os.kill(followers()[-1], signal.SIGKILL if fault == "kill" else signal.SIGSTOP)

    monkeypatch.setenv("ISOBATCH_DEADLINE", "5")
    monkeypatch.setattr(Ledger, "sync", sync)
    with pytest.raises(isobatch.IsobatchError, match=f"{message}.*Run the same command again"):
        job.run(overwrite=True, **options)
    assert not followers()
    again = job.run(**options)
    assert again.digest == digest and 0 < again.resumed < len(MANY)


def test_a_rank_that_stops_reading_its_orders(job, monkeypatch):
    real = ControlChannel.send

    def send(control, rank, order):
        if isinstance(order, Turn):
            os.kill(*followers(), signal.SIGSTOP)
            order = Turn([SentRow(1, "", None, "", bytes(1 << 22), b"", None)], order.job)
        real(control, rank, order)

    monkeypatch.setenv("ISOBATCH_DEADLINE", "5")
    monkeypatch.setattr(ControlChannel, "send", send)
    with pytest.raises(isobatch.IsobatchError, match="Rank 1 has not answered for 5 s"):
        job.run(ROWS, expert_ranks=2)


class Mkdir:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_message_cannot_run_code_on_either_side(job, monkeypatch, tmp_path):
    pickled, real = pickle.dumps(Mkdir(tmp_path / "ran")), messages.encode
    with (
        monkeypatch.context() as patch,
        pytest.raises(isobatch.IsobatchError, match=r"Rank 1 failed.*cannot be read"),
    ):
        patch.setattr(messages, "encode", lambda order: pickled if isinstance(order, Turn) else real(order))
        job.run(ROWS, expert_ranks=2)
    empty = b'{"type":"Report","records":[[1,{}]],"queued_bytes":0,"busy":false,"work":[0,0,0]}'
    for sent, said in ((pickled, "cannot be read"), (real(Clear()), "out of turn"), (empty, "not a record")):
        ours, theirs = Pipe()
        theirs.send_bytes(sent)
        with ExitStack() as stack, theirs, pytest.raises(isobatch.IsobatchError, match=said):
            ControlChannel({1: ours}, stack).receive(1)
    assert not (tmp_path / "ran").exists()
    pickle.loads(pickled)  # The control.
    assert (tmp_path / "ran").exists()


def test_each_run_of_a_benchmark_finds_every_ranks_cache_empty(job):
    write_rows(job.input, varied_rows(40))
    options = EngineOptions(expert_ranks=2, threads=1)
    once, twice = (measure([job.input], str(job.model), None, options, repeat=repeat) for repeat in (1, 2))
    assert once.threads == 2
    assert once.workloads[0].computed_prompt_tokens == twice.workloads[0].computed_prompt_tokens


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_no_rank_outlives_the_command(job, how):
    write_rows(job.input, MANY)
    command = [*batches.COMMAND, *map(str, job.arguments), "--expert-ranks", "2", "--max-running", "1"]
    with subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=heed_interrupts,
    ) as process:
        until(lambda: job.output.exists() and job.output.stat().st_size)
        (follower,) = followers(process.pid)
        (os.killpg if how == signal.SIGINT else os.kill)(process.pid, how)
        said = process.stderr.read()
    until(lambda: not alive(follower))
    assert "Traceback" not in said and ("Interrupted" in said) == (how == signal.SIGINT)


def test_a_server_that_loses_a_rank_stops_and_its_batch_carries_on(tmp_path, tiny, job):
    job.run(MANY)
    server = Server(tmp_path, tiny).start("--expert-ranks", 2, "--max-running", 2)
    try:
        batch = server.submit(MANY)
        until(lambda: server.batch(batch)["request_counts"]["completed"])
        os.kill(*followers(server.process.pid), signal.SIGKILL)
        assert server.process.wait(60) == 1 and "Rank 1 failed" in server.log
        _, output, errors = server.start("--expert-memory", "50KB", "--expert-ranks", 2).finish(batch)
        os.kill(*followers(server.process.pid), signal.SIGKILL)
        assert server.process.wait(60) == 1  # Though it is idle.
    finally:
        server.stop()
    assert not errors
    assert {r["custom_id"]: r["response"]["body"]["choices"] for r in output} == choices_by_id(job.output)


def test_a_rank_with_other_weights_is_refused(job, tiny_copy, monkeypatch):
    real = leader.Recipe.of
    edit_tensors(tiny_copy, lambda tensors: tensors["model.norm.weight"].fill(2))
    monkeypatch.setattr(leader.Recipe, "of", lambda _, *rest: real(str(tiny_copy), *rest))
    with pytest.raises(isobatch.SetupError, match="Rank 1 differs from rank 0 in its weights"):
        job.run(ROWS, expert_ranks=2)
    assert not followers()


def test_dropping_a_model_ends_its_ranks_after_a_job(job):
    write_rows(job.input, MANY[:4])
    before, llm = set(followers()), isobatch.LLM(job.model, expert_ranks=2)
    (follower,) = set(followers()) - before
    gc.disable()
    try:
        llm.run(job.input, job.output, progress=False)
        del llm
        assert not alive(follower)
    finally:
        gc.enable()


def test_refusals(job, tiny_models):
    write_rows(job.input, ROWS)
    for options, message in (
        ({"expert_ranks": 6}, "has 5 experts in a layer"),
        ({"expert_ranks": 0}, "from 1 to 256"),
        ({"expert_ranks": 2, "model": tiny_models["llama"]}, "no experts to spread"),
        ({"expert_ranks": 2, "workers": 2}, "not both"),
        ({"expert_ranks": 2, "expert_memory": 9}, "one expert"),
        ({"expert_overlap": True}, "--expert-overlap is True"),
    ):
        with pytest.raises(isobatch.SetupError, match=message):
            job.run(**options)
    for audit in ("causal", "timing"):
        done = batches.isobatch("audit", audit, "--model", job.model, "--expert-ranks", 2)
        assert done.returncode == 2 and "cannot take --expert-ranks" in done.stderr
