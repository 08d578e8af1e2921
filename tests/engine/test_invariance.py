"""The same-bits promise, on tiny models."""

import functools
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import isobatch
from isobatch.engine.request import Request, Sampling
from isobatch.kernels.cpu import CpuKernels
from isobatch.kernels.variants import usable_variants
from isobatch.step import pages_for
from support.batches import varied_rows, write_rows
from support.engines import build_model, engine_of, run_requests
from support.tiny import POISON, edit_tensors

PRECISIONS = ["f32", "bf16", "int8"]
STEM = [(i * 37) % 251 for i in range(130)]
# Numerics version 1, for every CPU. A change here is a change to users' results: see docs/numerics.md.
GOLDEN = {
    ("granitemoe", "f32"): "fb1de07a22a3f1c2a856eff89afadd67",
    ("granitemoe", "bf16"): "640153659c632b75f08db4795a7971b4",
    ("granitemoe", "int8"): "a79dfa3406fcbd0145943dbecb82f6b9",
    ("llama", "int8"): "7e76745351772501f7756a4babd38b5f",
    ("llama", "f32"): "0ae359e22e1cdc9446b55113ce6b6159",
    ("llama", "bf16"): "38a5954760b152faecbe517577d67794",
}


@functools.cache
def model_of(folder, precision, threads, isa):
    return build_model(folder, CpuKernels(precision, threads, isa))


@st.composite
def requests(draw):
    prompt = STEM[: draw(st.sampled_from([0, 5, 15, 16, 17, 63, 64, 65, 127, 128]))]
    prompt += draw(st.lists(st.sampled_from([1, 2, 3, 1, 2, 3, 1, 2, POISON]), min_size=1, max_size=4))
    sampling = Sampling(
        temperature=draw(st.sampled_from([0, 1])),
        top_p=draw(st.sampled_from([1, 0.9])),
        frequency_penalty=draw(st.sampled_from([0, 0.5])),
        seed=draw(st.integers(0, 1)),
    )
    return Request(
        0,
        prompt,
        draw(st.sampled_from([0, 1, 2, 9, 17, 60])),
        sampling,
        logprobs=2,
        score_prompt=draw(st.booleans()),
    )


def numbered(batch):
    return [replace(request, id=i) for i, request in enumerate(batch)]


def one_by_one(model, batch):
    return {request.id: run_requests(engine_of(model), [request])[request.id] for request in batch}


@settings(max_examples=200)
@given(
    family=st.sampled_from(["granitemoe", "llama"]),
    precision=st.sampled_from(PRECISIONS),
    batch=st.lists(requests(), min_size=2, max_size=7).map(numbered).flatmap(st.permutations),
    step_tokens=st.sampled_from([1, 7, 17, 64, 4096]),
    spare_pages=st.sampled_from([0, 1, 3, 100]),
    threads=st.sampled_from([1, 2, 5]),
    isa=st.sampled_from(usable_variants()),
)
def test_a_row_depends_on_nothing_but_itself(
    tiny_models, family, precision, batch, step_tokens, spare_pages, threads, isa
):
    expected = one_by_one(model_of(tiny_models[family], precision, 1, usable_variants()[0]), batch)
    pages = max(pages_for(len(request.prompt) + request.max_tokens) for request in batch) + spare_pages
    engine = engine_of(model_of(tiny_models[family], precision, threads, isa), pages, step_tokens)
    assert run_requests(engine, batch) == expected
    assert run_requests(engine, batch) == expected  # Now from a warm cache.


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_poisoned_neighbour_fails_alone_under_preemption(tiny, precision):
    model = model_of(tiny, precision, 2, usable_variants()[0])
    prompts = [[*STEM[:21], POISON, 1], [*STEM[:21], 2], STEM[:18], [POISON], STEM[40:60]]
    batch = numbered(Request(0, prompt, 80, logprobs=1) for prompt in prompts)
    engine = engine_of(model, pages=9)
    results = run_requests(engine, batch)
    assert results == one_by_one(model, batch)
    assert [updates[-1][2] for updates in results.values()] == [
        "not_finite",
        "length",
        "length",
        "not_finite",
        "length",
    ]
    assert engine.scheduler.preemptions


def test_control_one_bit_that_follows_the_batch_is_caught(tiny):
    class Leaky(CpuKernels):
        def rms_norm(self, x, weight, eps):
            normed = super().rms_norm(x, weight, eps)
            return np.nextafter(normed, np.inf) if len(x) == 2 else normed

    model = build_model(tiny, Leaky("f32", 1))
    batch = numbered(Request(0, STEM[i : i + 9], 5, logprobs=1) for i in range(2))
    assert run_requests(engine_of(model), batch) != one_by_one(model, batch)


def digest(folder, tmp_path, **options):
    source = write_rows(tmp_path / "in.jsonl", varied_rows(30))
    return isobatch.run(source, tmp_path / "out.jsonl", model=folder, progress=False, **options).digest


@pytest.mark.parametrize("isa", usable_variants())
@pytest.mark.parametrize(("family", "precision"), GOLDEN)
def test_golden_digests(tiny_models, tmp_path, monkeypatch, family, precision, isa):
    monkeypatch.setenv("ISOBATCH_ISA", isa)
    assert digest(tiny_models[family], tmp_path, precision=precision) == GOLDEN[family, precision]


def test_control_the_last_bit_of_one_weight_changes_the_digest(tiny_copy, tmp_path):
    def nudge(tensors):
        tensors["model.norm.weight"].view(np.uint32)[1] ^= 1

    edit_tensors(tiny_copy, nudge)
    assert digest(tiny_copy, tmp_path, precision="f32") != GOLDEN["granitemoe", "f32"]
