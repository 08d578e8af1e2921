"""LoRA adapters, against PEFT and under the same-bits promise."""

import copy
import json
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers

import isobatch
from isobatch.checkpoint.random import CENTRES
from isobatch.kernels.cpu import CpuKernels
from isobatch.kernels.numerics import numerics_of
from isobatch.kernels.variants import usable_variants
from isobatch.planning.cost.timings import Timer
from isobatch.step import SharingKey
from support.batches import Workspace, choices_by_id, completion, read_records, varied_rows
from support.batches import isobatch as command
from support.engines import all_logits, build_model
from support.families import fields_of
from support.ggufs import WIDTH, write_gguf
from support.servers import Server, until
from support.tiny import VOCAB, edit_json, write_tokenizer

TOKENS = [(i * 37) % VOCAB for i in range(90)]
ATTENTION = ["q_proj", "v_proj", "o_proj"]
ALL = {"target_modules": "all-linear"}
PROMPT = "The same prompt, and one that is long enough to fill several pages of the cache."


def write_base(folder, case, **sizes):
    torch.manual_seed(0)
    fields = copy.deepcopy(fields_of(case)) | {"bos_token_id": 0, "eos_token_id": 1} | sizes
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**fields))
    for name, tensor in model.state_dict().items():
        tensor.normal_(next((centre for part, centre in CENTRES.items() if part in name), 0), 0.15)
    model.save_pretrained(folder)
    write_tokenizer(folder)
    return folder


def write_adapter(folder, base, seed=0, **options):
    """Returns PEFT's logits."""
    torch.manual_seed(seed)
    config = peft.LoraConfig(**{"r": 6, "lora_alpha": 7, "init_lora_weights": False} | options)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), config).eval()
    model.save_pretrained(folder, save_embedding_layers=False)
    with torch.no_grad():
        return model(torch.tensor([TOKENS]), use_cache=False).logits[0].numpy()


def distance(model, expected, precision="f32"):
    logits = all_logits(build_model(model, CpuKernels(numerics_of(precision), 2)), TOKENS)
    return np.linalg.norm(logits - expected) / np.linalg.norm(expected)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Its blocks are wide enough for int4 to set outlying neurons apart."""
    return write_base(tmp_path_factory.mktemp("base"), "qwen3", intermediate_size=200, num_hidden_layers=3)


@pytest.fixture(scope="module")
def adapters(base, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    kinds = {
        "one": ALL,
        "two": {"target_modules": ATTENTION, "r": 71},
        "three": {"target_modules": ["up_proj"]},
    }
    for seed, (name, options) in enumerate(kinds.items()):
        write_adapter(root / name, base, seed, **options)
    return {name: root / name for name in kinds}


@pytest.mark.parametrize(
    ("case", "options"),
    [
        ("llama-biases", ALL),
        ("llama", ALL | {"use_rslora": True}),
        ("llama", ALL | {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {r"1\.mlp\.up_proj": 30}}),
        ("llama", {"target_modules": ATTENTION, "layers_to_transform": [1], "lora_dropout": 0.1}),
        ("phi3-window", ALL),
        ("gpt2", ALL | {"fan_in_fan_out": True}),
        ("gemma3_text", ALL),
        ("gemma4_text-keys-as-values", ALL),
        ("lfm2", {"target_modules": ["in_proj", "q_proj", "w1", "w2"]}),
        ("qwen3_5_text", ALL),
        ("qwen3_next", {"target_modules": ["in_proj_qkvz", "in_proj_ba", "out_proj", *ATTENTION]}),
        ("granitemoehybrid", {"target_modules": r".*(\.in_proj|q_proj|shared_mlp\..*_linear)"}),
        ("deepseek_v3", {"target_modules": ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]}),
        ("llama4_text", {"target_modules": ["k_proj", *ATTENTION]}),
        ("gpt_oss", {"target_modules": ATTENTION}),
    ],
)
def test_a_peft_folder_as_the_model_matches_peft(tmp_path, case, options):
    expected = write_adapter(tmp_path / "adapter", write_base(tmp_path / "base", case), **options)
    assert distance(tmp_path / "adapter", expected) < 1e-5 < 1e-2 < distance(tmp_path / "base", expected)
    isobatch.LLM(tmp_path / "adapter")  # Every tensor was used.


@pytest.mark.parametrize("precision", ["bf16", "int8", "int4"])
def test_it_applies_at_any_precision(base, tmp_path, precision):
    expected = write_adapter(tmp_path, base, **ALL, lora_alpha=20)
    assert distance(tmp_path, expected, precision) < distance(base, expected, precision) / 4


def test_it_applies_to_a_gguf_file(tmp_path):
    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_key_value_heads": 2}
    write_adapter(adapter := tmp_path / "adapter", write_base(tmp_path / "base", "llama", **sizes), **ALL)
    found = {}
    for name, widened in (("codes", False), ("wide", True)):
        file = write_gguf(tmp_path / f"{name}.gguf", widened=widened)
        edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(file))
        found[name] = all_logits(
            build_model(adapter, CpuKernels(numerics_of("f32" if widened else "native"), 1)), TOKENS
        )
    moved = np.linalg.norm(found["codes"] - found["wide"]) / np.linalg.norm(found["wide"])
    assert moved < distance(file, found["wide"]) / 10


def answers(llm, **fields):
    return [
        r.body["choices"] for r in llm.generate([PROMPT], max_tokens=6, logprobs=2, temperature=0, **fields)
    ]


@pytest.mark.parametrize("precision", ["f32", "bf16", "int8", "int4"])
def test_a_row_has_the_same_bits_alone_and_among_other_adapters_with_its_prompt(
    base, adapters, tmp_path, monkeypatch, precision
):
    alone = {name: answers(isobatch.LLM(path, precision=precision))[0] for name, path in adapters.items()}
    alone["none"] = answers(isobatch.LLM(base, precision=precision))[0]
    assert len(set(map(json.dumps, alone.values()))) == 4
    fields = {"max_tokens": 6, "logprobs": 2, "temperature": 0}
    rows = [
        completion(f"{name} {i}", PROMPT, **fields | ({"model": name} if name in adapters else {}))
        for i in range(3)
        for name in alone
    ]
    job, expected = (
        Workspace(tmp_path, base),
        {f"{name} {i}": alone[name] for name in alone for i in range(3)},
    )
    for place, isa in enumerate(usable_variants()):
        monkeypatch.setenv("ISOBATCH_ISA", isa)
        summary = job.run(
            rows, adapter=adapters, precision=precision, step_tokens=(900, 7)[place % 2], overwrite=True
        )
        assert choices_by_id(job.output) == expected
        assert summary.computed_prompt_tokens < 5 * len(PROMPT)
    # The control: a cache that takes no notice of the adapter.
    monkeypatch.setattr(SharingKey, "__hash__", lambda key: 0)
    monkeypatch.setattr(SharingKey, "__eq__", lambda *_: True)
    job.run(adapter=adapters, precision=precision, overwrite=True, max_running=1)
    assert choices_by_id(job.output) != expected


def test_a_rows_fingerprint_has_its_own_adapter_and_no_other(base, adapters):
    def fingerprint(model, name=None, **options):
        fields = {"model": name} if name else {}
        return (
            isobatch.LLM(model, **options)
            .generate(["a"], max_tokens=1, **fields)[0]
            .body["system_fingerprint"]
        )

    one, plain = fingerprint(adapters["one"]), fingerprint(base)
    assert one == fingerprint(base, adapter=adapters["one"]) == fingerprint(base, "one", adapter=adapters)
    assert plain == fingerprint(base, adapter=adapters)
    assert len({one, plain, fingerprint(base, "two", adapter=adapters)}) == 3


def test_a_job_resumes_and_verifies_only_with_the_adapters_that_it_began_with(base, adapters, tmp_path):
    own = shutil.copytree(adapters["one"], tmp_path / "own")
    rows, job = varied_rows(9), Workspace(tmp_path, base)
    for row, name in zip(rows, ["mine", "two", str(base)] * 3, strict=True):
        row["body"]["model"] = name
    given = [f"mine={own}", f"two={adapters['two']}"]
    digest = job.run(rows, adapter=given).digest
    assert [record["response"]["body"]["model"] for record in read_records(job.output)[:2]] == ["mine", "two"]
    assert command("verify", job.input, job.output).returncode == 0
    job.output.write_bytes(b"".join(job.output.read_bytes().splitlines(True)[:4]))
    assert job.run(adapter=given).digest == digest
    edit_json(own / "adapter_config.json", lora_alpha=8)
    with pytest.raises(isobatch.SetupError, match="adapter mine"):
        job.run(adapter=given)
    assert "adapter mine" in command("verify", job.input, job.output).stderr


def test_a_misspelt_name_never_runs_without_its_adapter(base, adapters, tmp_path):
    job = Workspace(tmp_path, base)
    summary = job.run([completion("a", model="one"), completion("b", model="onee")], adapter=adapters)
    assert summary.failed == 1 and choices_by_id(job.output).keys() == {"a"}


def test_the_server_has_each_by_name_and_keeps_a_tenants_own_from_the_others(base, adapters, tmp_path):
    options = [part for name, path in adapters.items() for part in ("--adapter", f"{name}={path}")]
    server = Server(tmp_path, base).start(*options, "--adapter-tenant", "one=a")
    try:
        fields = {"prompt": PROMPT, "max_tokens": 6, "logprobs": 2, "temperature": 0}
        for name in ("one", "two"):
            assert [server.complete(model=name, **fields).json["choices"]] == answers(
                isobatch.LLM(adapters[name])
            )
        listed = {
            who: {m["id"] for m in server.call("GET", "/v1/models", who=who).json["data"]} for who in "ab"
        }
        assert listed["a"] - listed["b"] == {"one"} and "two" in listed["b"]
        hidden, absent = (server.complete("b", model=name) for name in ("one", "xyz"))
        assert hidden.status == 404 and hidden.data == absent.data.replace(b"xyz", b"one")
        rows = [completion("r", model="one", **fields)]
        _, (record,), _ = server.finish(server.submit(rows))
        assert [record["response"]["body"]["choices"]] == answers(isobatch.LLM(adapters["one"]))
        assert not server.finish(server.submit(rows, who="b"), "b")[1]
    finally:
        server.stop()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"use_dora": True}, "it sets use_dora"),
        ({"bias": "all"}, "it sets bias to 'all'"),
        ({"modules_to_save": ["lm_head"]}, "it sets modules_to_save"),
        ({"init_lora_weights": "pissa"}, "it sets init_lora_weights to 'pissa'"),
        ({"target_modules": ["lm_head"]}, "changes lm_head"),
        ({"target_modules": ["embed_tokens"]}, "lora_embedding_A"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_what_is_not_honoured_is_refused_by_name(base, tmp_path, options, cause):
    write_adapter(tmp_path, base, **{"target_modules": ATTENTION} | options)
    with pytest.raises(isobatch.SetupError, match=f"{cause}.*merge_and_unload"):
        isobatch.LLM(base, adapter=tmp_path)


def test_an_adapter_for_another_model_is_refused(adapters, tiny_models):
    with pytest.raises(isobatch.SetupError, match="is for another model"):
        isobatch.LLM(tiny_models["llama"], adapter=adapters["one"])


def test_a_batch_keeps_the_adapters_that_its_tenant_had_when_it_began(base, adapters, tmp_path):
    server, fields = Server(tmp_path, base).start("--max-running", 1), {"temperature": 0, "logprobs": 0}
    # Equal rows would run once, and the batch could be over before the restart.
    rows = [
        completion(str(i), str(i), model="one", max_tokens=30, ignore_eos=True, **fields) for i in range(150)
    ]
    try:
        begun = server.submit(rows)
        until(lambda: server.batch(begun)["request_counts"]["completed"])
        server.stop()
        server.start("--adapter", f"one={adapters['one']}", "--adapter-tenant", "one=a", "--max-running", 1)
        assert server.batch(begun)["status"] == "in_progress"

        def fingerprints(batch, who="a"):
            return [r["response"]["body"]["system_fingerprint"] for r in server.finish(batch, who)[1]]

        (plain,) = fingerprints(server.submit(rows[:1], who="b"), "b")  # As if there were no such adapter.
        assert fingerprints(begun) == [plain] * len(rows) and fingerprints(server.submit(rows[:1])) != [plain]
    finally:
        server.stop()


def test_the_order_of_alpha_patterns_is_in_the_fingerprint(adapters, tmp_path):
    own, patterns, found = (
        shutil.copytree(adapters["one"], tmp_path / "own"),
        [("q_proj", 1), (".*", 50)],
        set(),
    )
    for order in (patterns, patterns[::-1]):
        edit_json(own / "adapter_config.json", alpha_pattern=dict(order))
        found.add(isobatch.LLM(own)._service.system_fingerprint)
    assert len(found) == 2


def test_a_folder_may_have_the_bases_config_or_the_whole_base(base, adapters, tmp_path):
    own, expected = shutil.copytree(adapters["one"], tmp_path / "own"), answers(isobatch.LLM(adapters["one"]))
    shutil.copy(base / "config.json", own)
    assert answers(isobatch.LLM(own)) == expected
    edit_json(
        shutil.copytree(base, own, dirs_exist_ok=True) / "adapter_config.json", base_model_name_or_path="./no"
    )
    assert answers(isobatch.LLM(own)) == expected


def test_what_names_no_model_takes_no_named_adapter(base, adapters):
    from isobatch.harness import IsobatchLM

    with pytest.raises(isobatch.SetupError, match="without a name such as one"):
        IsobatchLM(str(base), adapter=adapters)
    for audit in ("prompts", "causal"):
        done = command("audit", audit, "--model", base, "--adapter", f"one={adapters['one']}")
        assert "without a name such as one" in done.stderr


def test_steps_are_timed_under_the_adapters_and_that_cost_is_kept_apart(base, adapters, monkeypatch):
    services = [isobatch.LLM(model, threads=1)._service for model in (base, adapters["one"])]
    services.append(named := isobatch.LLM(base, adapter=adapters, threads=1)._service)
    assert len({service.loaded.cost_path for service in services}) == 3
    assert services[0].loaded.weight_bytes < services[1].loaded.weight_bytes < named.loaded.weight_bytes
    used, launch = set(), named.engine.launch
    monkeypatch.setattr(
        named.engine, "launch", lambda step, places: used.update(step.adapters()) or launch(step, places)
    )
    Timer(named).batch(8)
    assert used == {1, 2, 3}
