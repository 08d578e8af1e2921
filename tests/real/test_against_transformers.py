import datetime
import json

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import isobatch
from isobatch.checkpoint.files import ModelFiles
from isobatch.kernels.cpu import CpuKernels
from isobatch.kernels.numerics import numerics_of
from isobatch.models.registry import read_config
from isobatch.protocol.bodies import CHAT_URL, parse_body
from isobatch.protocol.processor import load_processor
from isobatch.protocol.prompts import prompts_of
from support.engines import all_logits, build_model

pytestmark = pytest.mark.real
NEW_TOKENS = 16


@pytest.fixture(scope="module")
def prompts(data):
    lines = (data / "gsm8k-test.jsonl").read_text("utf-8").splitlines()[:24]
    return [f"Question: {json.loads(line)['question']}\nAnswer:" for line in lines]


@pytest.fixture(scope="module")
def oracle(model_name, prompts):
    """transformers' logits on four prompts in f32 and bf16, and its greedy f32 text on all, with the
    smallest lead that a chosen token had."""
    tokenizer = AutoTokenizer.from_pretrained(model_name, padding_side="left")
    tokens, found = [tokenizer(prompt).input_ids for prompt in prompts[:4]], {}
    for precision, dtype in (("bf16", torch.bfloat16), ("f32", torch.float32)):
        model = AutoModelForCausalLM.from_pretrained(model_name, dtype=dtype)
        with torch.no_grad():
            found[precision] = np.vstack([model(torch.tensor([t])).logits[0].float().numpy() for t in tokens])
    inputs = tokenizer(prompts, return_tensors="pt", padding=True)
    made = model.generate(
        **inputs, do_sample=False, max_new_tokens=NEW_TOKENS, output_logits=True, return_dict_in_generate=True
    )
    answers = made.sequences[:, -NEW_TOKENS:]
    texts = tokenizer.batch_decode(answers, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    leads = torch.stack(made.logits).topk(2).values.diff().abs().amin((0, 2)).tolist()
    return found | {"tokens": tokens, "texts": texts, "leads": leads}


def ours(model_name, precision, oracle):
    model = build_model(model_name, CpuKernels(numerics_of(precision), 2))
    return np.vstack([all_logits(model, tokens) for tokens in oracle["tokens"]])


def test_f32_logits_match_to_rounding(model_name, oracle):
    largest = np.abs(ours(model_name, "f32", oracle) - oracle["f32"]).max()
    print(f"largest difference {largest:.1e}, largest logit {np.abs(oracle['f32']).max():.1f}")
    assert largest < 1e-3 < np.abs(oracle["bf16"] - oracle["f32"]).max()


def test_bf16_is_as_close_to_f32_as_transformers_bf16_is(model_name, oracle):
    mine, theirs = (
        np.sqrt(np.mean((x - oracle["f32"]) ** 2)) for x in (ours(model_name, "bf16", oracle), oracle["bf16"])
    )
    print(f"RMS distance from f32: ours {mine:.3f}, transformers {theirs:.3f}")
    assert mine <= theirs


def test_f32_greedy_text_matches(model_name, prompts, oracle):
    results = isobatch.LLM(model_name, precision="f32").generate(
        prompts, temperature=0, max_tokens=NEW_TOKENS
    )
    # Where transformers' two best logits are equal to rounding, greedy text is not defined.
    decided = [i for i, lead in enumerate(oracle["leads"]) if lead > 1e-4]
    print(f"{len(decided)} of {len(prompts)} prompts have no tie; smallest lead {min(oracle['leads']):.1e}")
    assert len(decided) >= 20
    assert [results[i].text for i in decided] == [oracle["texts"][i] for i in decided]


def test_chat_prompts_match(model_name):
    processor = load_processor(files := ModelFiles(model_name), read_config(files), datetime.date.today())
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    turns = [
        ("system", "Be brief."),
        ("user", "Hi, {{ you }}!"),
        ("assistant", " Grüß dich\n"),
        ("user", "你好 12 🙂"),
    ]
    for start in (0, 1, 3):
        messages = [{"role": role, "content": content} for role, content in turns[start:]]
        expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert prompts_of(parse_body(CHAT_URL, {"messages": messages}), processor)[0].tokens == expected
