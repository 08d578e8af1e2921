"""The public data sets as they are, against the reference libraries."""

import json
from pathlib import Path

import jsonschema
import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import isobatch
from support.tables import read_table

pytestmark = pytest.mark.real
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.mark.parametrize(
    ("file", "prompt", "labels"),
    [
        (
            "sst2-dev.tsv",
            "Review: {text}\nIs it positive or negative?",
            ["positive", "negative", "It is unclear"],
        ),
        ("boolq-dev.jsonl", "{passage}\n{question}? Answer yes or no.", ["Yes", "No"]),
    ],
)
def test_label_probabilities_match_transformers(data, smol, tmp_path, file, prompt, labels):
    output = tmp_path / "out.parquet"
    isobatch.run(data / file, output, model=smol, precision="f32", prompt=prompt, labels=labels, limit=2)
    tokenizer, model = (
        AutoTokenizer.from_pretrained(smol),
        AutoModelForCausalLM.from_pretrained(smol, dtype=torch.float32),
    )

    wording = json.loads(Path(f"{output}.manifest.json").read_text())["settings"]["question"]["wording"]

    def probability(row, spellings):
        messages = [{"role": "user", "content": wording["instruction"] + prompt.format(**row)}]
        start, total = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"], 0
        for tail in (tokenizer(opening + each).input_ids for each in spellings for opening in ("", " ", '"')):
            with torch.no_grad():
                logits = model(torch.tensor([start + tail])).logits[0, len(start) - 1 : -1]
            total += logits.log_softmax(-1)[range(len(tail)), tail].sum().exp().item()
        return total

    rows = read_table(output)
    found = np.array([[share * row["label_mass"] for share in row["probabilities"].values()] for row in rows])
    expected = np.array([[probability(row, each) for each in wording["spellings"]] for row in rows])
    masses = expected.sum(1, keepdims=True)
    assert np.abs((found - expected) / masses).max() < 5e-3 < np.abs((found - expected[::-1]) / masses).max()


def test_gsm8k_answers_fit_their_schema(data, smol, tmp_path):
    fields = {"working": {"type": "string", "maxLength": 80}, "answer": {"type": "integer", "maximum": 10**6}}
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    output, question = tmp_path / "out.parquet", {"prompt": "{question}", "schema": schema, "max_tokens": 80}
    isobatch.run(data / "gsm8k-test.jsonl", output, model=smol, expand=True, limit=12, **question)
    finished = [row for row in read_table(output) if row["finish_reason"] == "stop"]
    assert len(finished) > 8
    for row in finished:
        jsonschema.validate(json.loads(row["output"]), schema)
        assert isinstance(row["output_answer"], int)


@pytest.mark.parametrize("language", ["en", "zh"])
def test_xquad_embeddings_match_sentence_transformers(data, tmp_path, language):
    from sentence_transformers import SentenceTransformer

    output, question = tmp_path / "out.parquet", {"prompt": "{context}", "embed": True, "truncate": True}
    source = data / f"xquad.{language}.json"
    assert not isobatch.run(
        source, output, model=MINILM, records="data.paragraphs", limit=30, **question
    ).failed
    rows = read_table(output)
    expected = SentenceTransformer(MINILM, device="cpu").encode([row["context"] for row in rows])
    cosines = np.array([row["output"] for row in rows]) @ expected.T
    assert cosines.diagonal().min() > 0.99999 and cosines.diagonal(1).max() < 0.999
