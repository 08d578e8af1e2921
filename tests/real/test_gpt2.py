"""GPT-2's own weights."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import isobatch
from isobatch.kernels.cpu import CpuKernels
from isobatch.kernels.numerics import numerics_of
from support.engines import all_logits, build_model

pytestmark = pytest.mark.real
MODEL = "openai-community/gpt2"
PROMPT = "The lighthouse keeper climbed the stairs at dusk, as he had for 31 years, and"


def test_logits_and_greedy_text_match_transformers():
    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModelForCausalLM.from_pretrained(MODEL)
    inputs = tokenizer(PROMPT, return_tensors="pt")
    tokens = model.generate(**inputs, do_sample=False, max_new_tokens=20)
    with torch.no_grad():
        expected = model(tokens).logits[0].numpy()
    f32, bf16 = (
        all_logits(build_model(MODEL, CpuKernels(numerics_of(p), 2)), tokens[0].tolist())
        for p in ("f32", "bf16")
    )
    print(f"largest difference {np.abs(f32 - expected).max():.1e}")
    assert np.abs(f32 - expected).max() < 1e-3 < np.abs(bf16 - expected).max()
    (result,) = isobatch.LLM(MODEL).generate([PROMPT], temperature=0, max_tokens=20)
    assert PROMPT + result.text == tokenizer.decode(tokens[0])
