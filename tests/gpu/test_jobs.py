"""Whole jobs and every family: the CPU's bits in f32, int8 and int4, and bits of its own in bf16."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch

import isobatch
from isobatch.engine.request import Request
from isobatch.errors import IsobatchError, SetupError
from isobatch.kernels.gpu.device import Device
from isobatch.kernels.gpu.kernels import GpuKernels
from isobatch.kernels.numerics import numerics_of
from isobatch.loading import gpu_check
from support.batches import read_records
from support.engines import bits, engine_of
from support.families import FAMILIES, model_of
from support.gpus import STEM, as_loaded, gpu_model, write_job
from support.images import chat_of, picture, write_vision_model
from support.pooling import TEXTS, write_embedder
from support.tiny import edit_json

ISA = GpuKernels(numerics_of("int8")).isa


@pytest.mark.parametrize("precision", ["int8", "int4"])
@pytest.mark.parametrize("family", ["granitemoe", "llama", "granitemoehybrid"])
def test_a_job_has_the_cpus_digest_and_moves_between_the_two(tmp_path, family, precision):
    source, options = write_job(tmp_path, family, precision)
    expected = isobatch.run(source, tmp_path / "cpu.jsonl", **options)
    output, devices = tmp_path / "out.jsonl", ["cuda", "cpu"][:: 1 if precision == "int8" else -1]
    begun = isobatch.run(source, output, limit=2, device=devices[0], **options)
    ended = isobatch.run(source, output, device=devices[1], **options)
    assert ISA in (begun.isa, ended.isa) and begun.isa != ended.isa and ended.resumed == 2
    assert (ended.digest, ended.fingerprint, ended.failed) == (expected.digest, expected.fingerprint, 0)
    # Between them, the GPU has then computed every row.
    verdict = isobatch.verify(source, output, device="cuda")
    assert (verdict.wrong, verdict.recomputed, verdict.isa) == (0, 4, ISA)
    assert isobatch.verify(source, output).wrong == 0


def test_control_one_rounding_changes_the_digest(tmp_path, monkeypatch):
    source, options = write_job(tmp_path, "llama", "int8")
    linear = GpuKernels.linear
    monkeypatch.setattr(GpuKernels, "linear", lambda *given: linear(*given) * (1 + 2**-23))
    found = (
        isobatch.run(source, tmp_path / f"{d}.jsonl", limit=1, device=d, **options) for d in ("cpu", "cuda")
    )
    assert len({summary.digest for summary in found}) == 2


@pytest.mark.parametrize("precision", ["int4", "int8", "f32"])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_has_the_cpus_bits(family, precision):
    batch = [Request(i, [*STEM[:26], i], 2, logprobs=0, score_prompt=not i) for i in range(2)]
    found = gpu_check.scores_of(as_loaded(gpu_model(family, precision)), batch)
    assert found == gpu_check.scores_of(engine_of(model_of(family, precision)), batch)


@pytest.mark.parametrize("family", ["bert", "mpnet", "modernbert", "gemma3_text"])
def test_embeddings(tmp_path, family):
    fields = {"use_bidirectional_attention": True} if family == "gemma3_text" else {}
    write_embedder(tmp_path / "model", family, "cls" if family == "bert" else "mean", **fields)
    ours, cpu = (
        isobatch.LLM(tmp_path / "model", precision="int8", device=device) for device in ("cuda", "cpu")
    )
    assert [bits(each.embedding) for each in ours.embed(TEXTS[2:4])] == [
        bits(each.embedding) for each in cpu.embed(TEXTS[2:4])
    ]


@pytest.mark.parametrize(("family", "options"), [("gemma3", {"cpu_attention": 1}), ("qwen3_vl", {})])
def test_images(tmp_path, family, options):
    write_vision_model(tmp_path / "model", family)
    models = (
        isobatch.LLM(tmp_path / "model", precision="int8", **own)
        for own in (options | {"device": "cuda"}, {})
    )
    ours, cpu = (
        llm.chat([chat_of(picture("a", 16, 16), "Hi")], max_tokens=2, logprobs=True)[0] for llm in models
    )
    assert ours.body | {"created": 0} == cpu.body | {"created": 0}
    assert ours.body["choices"][0]["logprobs"]["content"]


def test_bf16_keeps_its_device(tmp_path):
    (source, options), output = write_job(tmp_path, "llama", "bf16"), tmp_path / "out.jsonl"
    flags = [
        "-o",
        output,
        "--model",
        options["model"],
        "--precision",
        "bf16",
        "--device",
        "cuda",
        "--limit",
        "1",
    ]
    subprocess.run([sys.executable, "-m", "isobatch", "run", source, *flags], check=True)
    isobatch.run(source, tmp_path / "cpu.jsonl", limit=1, **options)
    ours, cpu = (read_records(path)[0]["response"]["body"] for path in (output, tmp_path / "cpu.jsonl"))
    np.testing.assert_allclose(
        *(body["choices"][0]["logprobs"]["token_logprobs"] for body in (ours, cpu)), atol=0.03
    )
    assert ours["system_fingerprint"] != cpu["system_fingerprint"]
    # A resume and a check find the device by themselves, and the other one is refused.
    assert isobatch.run(source, output, limit=1, **options).resumed == 1
    verdict = isobatch.verify(source, output)
    assert (verdict.wrong, verdict.isa) == (0, ISA)
    with pytest.raises(SetupError, match=r"device \(was .cuda"):
        isobatch.run(source, output, device="cpu", **options)
    # The kernels of version 1 are gone, so its results must not be mixed with today's.
    manifest = next(tmp_path.glob("out.jsonl.*json"))
    edit_json(manifest, parts=json.loads(manifest.read_text())["parts"] | {"numerics": 1})
    with pytest.raises(SetupError, match=r"numerics \(was 1, now 2\).*--overwrite"):
        isobatch.run(source, output, **options)


def test_the_pools_grow_with_the_job_and_running_out_is_resumable(tmp_path, monkeypatch):
    (source, options), output = write_job(tmp_path, "llama", "int8"), tmp_path / "out.jsonl"
    llm, zeros = isobatch.LLM(options["model"], precision="int8", device="cuda", max_running=1), Device.zeros
    engine = llm._service.engine

    def scarce(self, *shape, **more):
        if output.stat().st_size:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return zeros(self, *shape, **more)

    with (
        monkeypatch.context() as patch,
        pytest.raises(IsobatchError, match=r"Out of memory.*Run the same command"),
    ):
        patch.setattr(Device, "zeros", scarce)
        llm.run(source, output, progress=False)
    again = llm.run(source, output, progress=False)
    assert again.resumed and again.digest == isobatch.run(source, tmp_path / "cpu.jsonl", **options).digest
    assert len(engine.runner.memory.states[0].keys) <= 8 and engine.config.capacity.pages > 10_000
