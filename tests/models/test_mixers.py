"""The stack of mixers: its arrangements, and each mixer against the plainest version of it."""

import json

import numpy as np
import pytest

from isobatch.bench.random_model import random_model
from isobatch.checkpoint.random import RandomTensors
from isobatch.engine.request import Request
from isobatch.kernels.cpu import CpuKernels
from isobatch.kernels.numerics import numerics_of
from isobatch.models.stack import KINDS, arrange
from support.batches import completion, isobatch, varied_rows
from support.engines import all_logits, bits, engine_of, run_requests
from support.families import fields_of, model_of
from support.reference import ReferenceKernels

TOKENS = [(i * 37) % 251 for i in range(70)]
HEADS, KV_HEADS, SIZE = 4, 2, 12


def test_a_latin_square_balances_rows_and_columns_and_a_cycle_only_rows():
    def balanced(lines):
        return all(sorted(line) == sorted(KINDS) for line in lines.tolist())

    latin, periodic = (np.reshape(arrange(KINDS, 49, name), (7, 7)) for name in ("latin", "periodic"))
    assert balanced(latin) and balanced(latin.T) and balanced(periodic) and not balanced(periodic.T)
    assert arrange(range(7), 49, "latin")[1:8] == [1, 2, 3, 4, 5, 6, 1]
    assert {np.flatnonzero(latin == kind).mean() for kind in KINDS} == {24}
    assert [arrange("ab", 4, name) for name in ("banded", "alike")] == [list("aabb"), list("aaaa")]


def rms(x):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)


def turned(x, size):
    angles = np.arange(len(x))[:, None, None] * 1e4 ** -(np.arange(0, size, 2) / size)
    a, b = np.split(x.reshape(len(x), -1, size), 2, axis=2)
    return np.dstack(
        [a * np.cos(angles) - b * np.sin(angles), b * np.cos(angles) + a * np.sin(angles)]
    ).reshape(x.shape)


def softmax(query, keys):
    weights = np.exp(keys @ query / np.sqrt(len(query)))
    return weights / weights.sum()


def naive(kind, x, weights, name, window=8, block=4, chosen=3):
    """One position and one head at a time."""
    if kind == "hybrid":
        return sum(naive(part, x, weights, f"{name}.{part}") for part in ("nsa", "differential")) / 2
    q, k, v = ((x @ weights[f"{name}.{p}_proj.weight"].T).reshape(len(x), -1, SIZE) for p in "qkv")
    q, k = (turned(each, SIZE // 2 if kind == "differential" else SIZE) for each in (q, k))
    gates = 1 / (1 + np.exp(-x @ weights[f"{name}.gate_proj.weight"].T)) if kind in ("nsa", "gated") else None
    out = np.zeros_like(q)
    for t, h in np.ndindex(len(x), HEADS):
        query, keys, values, half = q[t, h], k[: t + 1, h // 2], v[: t + 1, h // 2], SIZE // 2
        near = softmax(query, keys[-window:]) @ values[-window:]
        if kind == "differential":
            maps = [softmax(query[part], keys[:, part]) for part in (slice(half), slice(half, None))]
            out[t, h] = (maps[0] - weights[f"{name}.lambda"] * maps[1]) @ values
        elif kind == "nsa":
            means = [a[: (t + 1) // block * block].reshape(-1, block, SIZE).mean(1) for a in (keys, values)]
            importance = sum(softmax(member, means[0]) for member in q[t, h // 2 * 2 :][:2])
            blocks = [*np.argsort(-importance[: t // block])[: chosen - 1], t // block]
            seen = [i for i in range(t + 1) if i // block in blocks]
            branches = softmax(query, means[0]) @ means[1], softmax(query, keys[seen]) @ values[seen], near
            out[t, h] = gates[t, h::HEADS] @ np.array(branches)
        else:
            out[t, h] = near if kind == "sliding" else softmax(query, keys) @ values
    out = out.reshape(len(x), -1)
    if kind == "gated":
        out = rms(out * gates) * weights[f"{name}.norm.weight"]
    return out @ weights[f"{name}.o_proj.weight"].T


class Edited(RandomTensors):
    def __init__(self, values):
        super().__init__()
        self.values = values

    def take(self, name, *shape):
        tensor = super().take(name, *shape)
        for ending, value in (self.values | {"down_proj.weight": 0}).items():
            if name.endswith(ending):
                self.made[name][:] = value
        return tensor


def one_layer(kind, values=None, kernels=None, **fields):
    """The mixer's input, its output and the weights."""
    fields = fields_of("isobatch_stack") | {"num_hidden_layers": 1, "mixers": [kind]} | fields
    model, seen = (
        random_model(fields, kernels or CpuKernels(numerics_of("f32"), 2), tensors := Edited(values or {})),
        [],
    )
    all_logits(model, TOKENS, lambda _, x: seen.append(x.astype(np.float64)))
    return (
        rms(seen[0]) * tensors.made["model.layers.0.input_layernorm.weight"],
        seen[1] - seen[0],
        tensors.made,
    )


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "ssm"])  # That one is Mamba-2's.
def test_each_mixer_matches_its_plain_version_and_no_other(kind):
    x, found, weights = one_layer(kind)
    expected = naive(kind, x, weights, "model.layers.0.mixer")
    np.testing.assert_allclose(found, expected, atol=2e-5)
    np.testing.assert_allclose(one_layer(kind, kernels=ReferenceKernels())[1], expected, atol=2e-5)
    assert kind == "full" or np.abs(found - one_layer("full")[1]).max() > 0.1


def test_the_limits_of_the_mixers():
    _, full, weights = one_layer("full")
    assert bits(one_layer("sliding", sliding_window=70)[1]) == bits(full)
    assert bits(one_layer("sliding", sliding_window=69)[1]) != bits(full)
    # With every gate at a half, all blocks and an endless window, two branches are full attention.
    options = {"values": {"mixer.gate_proj.weight": 0}, "sliding_window": 70, "selected_blocks": 99}
    np.testing.assert_allclose(one_layer("nsa", block_size=1, **options)[1], 1.5 * full, atol=2e-5)
    np.testing.assert_allclose(one_layer("nsa", block_size=16, **options)[1][:15], full[:15], atol=2e-5)
    # Without the second map, the second half of the keys has no say.
    keys = (
        weights["model.layers.0.mixer.k_proj.weight"]
        * np.tile(np.repeat([1, -3], SIZE // 2), KV_HEADS)[:, None]
    )
    for weight in (0, 0.5):
        both = [
            one_layer("differential", {"lambda": weight} | edit)[1] for edit in ({}, {"k_proj.weight": keys})
        ]
        assert (bits(both[0]) == bits(both[1])) == (weight == 0)


def test_decoding_and_packing_match_a_lone_run_at_every_edge():
    model = model_of("isobatch_stack", "bf16")
    lengths = [edge + shift for edge in (4, 8, 16, 64) for shift in (-1, 0, 1)]
    batch = [Request(n, TOKENS[:n], 1, logprobs=3) for n in lengths]
    alone = {request.id: run_requests(engine_of(model), [request])[request.id] for request in batch}
    assert (
        run_requests(engine_of(model), batch) == run_requests(engine_of(model, step_tokens=1), batch) == alone
    )


def test_a_latin_square_of_49_layers_runs_in_mixed_batches_and_audits_clean(job, tmp_path):
    settings = ["sliding_window=8", "block_size=4", "selected_blocks=3", "num_experts=4", "state_size=8"]
    job.model = tmp_path / "square"
    done = isobatch(
        "stack", job.model, "--width", 32, *(part for each in settings for part in ("--set", each))
    )
    assert done.returncode == 0, done.stderr
    assert json.loads((job.model / "config.json").read_text())["mixers"] == arrange(KINDS, 49, "latin")
    mixed = job.run(
        varied_rows(4) + [completion(str(i), "A prefix that they share. " * 3 + "ab" * i) for i in range(4)]
    )
    assert mixed.succeeded == 8 and mixed.computed_prompt_tokens < 0.9 * mixed.prompt_tokens
    assert job.run(overwrite=True, max_running=1, step_tokens=23).digest == mixed.digest
    assert isobatch("verify", job.input, job.output).returncode == 0
    for audit in ("causal", "neighbours"):
        done = isobatch("audit", audit, "--model", job.model, "--json")
        report = json.loads(done.stdout)
        assert (done.returncode, report["layers"], report["findings"]) == (0, 49, [])
        assert sum(control["located"] for control in report["controls"]) == 24


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["--mixers", "full,linear"], "linear"),
        (["--arrangement", "spiral"], "spiral"),
        (["--set", "window=3"], "sliding_window"),
        (["--set", "block_size=5"], "block_size"),
        (["--segment", "8", "--mixers", "ssm"], "--segment"),
        (["--set", "vocab_size=8000000", "--width", "65536"], "memory"),
    ],
)
def test_a_stack_that_cannot_be_is_refused(tmp_path, arguments, named):
    done = isobatch("stack", tmp_path / "new", *arguments)
    assert done.returncode == 2 and named in done.stderr and not (tmp_path / "new").exists()


def test_bench_gives_each_mixers_cost_and_state_against_length():
    costs = json.loads(isobatch("bench", "--mixers", "--scale", 0.125, "--json").stdout)["mixers"]
    state = {(cost["mixer"], cost["tokens"]): cost["state_bytes"] for cost in costs}
    assert len(state) == 21 and state["ssm", 64] == state["ssm", 1024]
    assert state["full", 1024] == 16 * state["full", 64] == 2 * state["sliding", 1024]
