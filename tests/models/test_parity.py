"""Each family against transformers, on random checkpoints that transformers saved."""

import numpy as np
import pytest
import torch
import transformers

import isobatch
from isobatch.kernels.cpu import CpuKernels
from isobatch.kernels.reference import ReferenceKernels
from support.engines import all_logits, build_model
from support.tiny import VOCAB, edit_json, write_tokenizer

TOKENS = [(i * 37) % VOCAB for i in range(150)]
SIZES = {"vocab_size": VOCAB, "hidden_size": 48, "intermediate_size": 56, "num_hidden_layers": 2}
LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
MULTIPLIERS = {"attention_multiplier": 0.2, "embedding_multiplier": 12.0, "residual_multiplier": 0.22}
CASES = {
    "llama": ("llama", {}),
    "llama-gqa-tied": ("llama", {"num_key_value_heads": 2, "tie_word_embeddings": True, "head_dim": 20}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 1e-2}),
    "llama-linear-rope": (
        "llama",
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 5e3, "factor": 4.0}},
    ),
    "llama3-rope": ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0} | LLAMA3}),
    "granitemoe": ("granitemoe", {"attention_multiplier": 0.3}),
    "granitemoe-scaled": (
        "granitemoe",
        {"num_experts_per_tok": 3, "logits_scaling": 6.0, "attention_bias": True, "num_key_value_heads": 1}
        | MULTIPLIERS,
    ),
}


def saved(folder, case, dtype=torch.float32, **options):
    """Saves a random model, and returns its logits in f32."""
    family, fields = CASES[case]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, num_attention_heads=4, **SIZES, **fields)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(1 if "norm" in name else 0, 0.2)
        model.to(dtype).save_pretrained(folder, **options)
        write_tokenizer(folder)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        return model(torch.tensor([TOKENS])).logits[0].numpy()


def distance(folder, expected, kernels=None):
    logits = all_logits(build_model(folder, kernels or CpuKernels("f32", 2)), TOKENS)
    return np.abs(logits - expected).max() / np.abs(expected).max()


@pytest.mark.parametrize("case", CASES)
def test_logits_match(tmp_path, case):
    expected = saved(tmp_path, case)
    assert distance(tmp_path, expected) < 2e-5
    assert distance(tmp_path, expected, ReferenceKernels()) < 2e-5


def test_control_a_slightly_wrong_config_does_not_match(tmp_path):
    expected = saved(tmp_path, "llama")
    edit_json(tmp_path / "config.json", rope_parameters={"rope_theta": 10010.0})
    assert distance(tmp_path, expected) > 2e-5


def test_the_older_spelling_of_rotary_scaling_matches(tmp_path):
    expected = saved(tmp_path, "llama3-rope")
    scaling = {"type": "llama3"} | LLAMA3
    edit_json(tmp_path / "config.json", rope_parameters=None, rope_theta=500, rope_scaling=scaling)
    assert distance(tmp_path, expected) < 2e-5


@pytest.mark.parametrize(("dtype", "auto"), [("float32", "f32"), ("bfloat16", "bf16"), ("float16", "bf16")])
def test_shards_and_stored_types(tmp_path, dtype, auto):
    summaries = []
    (tmp_path / "in.jsonl").write_text(
        '{"custom_id": "a", "url": "/v1/completions", "body": {"prompt": "a"}}'
    )
    for name, options in (("whole", {}), ("sharded", {"max_shard_size": "50KB"})):
        expected = saved(tmp_path / name, "granitemoe", getattr(torch, dtype), **options)
        assert distance(tmp_path / name, expected) < 2e-5
        summaries.append(
            isobatch.run(tmp_path / "in.jsonl", tmp_path / f"{name}.jsonl", model=tmp_path / name)
        )
    assert len(list((tmp_path / "sharded").glob("*.safetensors"))) > 2
    assert {(s.precision, s.digest, s.fingerprint) for s in summaries} == {
        (auto, summaries[0].digest, summaries[0].fingerprint)
    }
