"""MiniLM's published graphs."""

import numpy as np
import onnx
import pytest
from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer

from isobatch.audit.graph.binding import Choices
from isobatch.audit.graph.report import audit_graph
from support.graphs import runner

pytestmark = pytest.mark.real
MINILM = "Xenova/all-MiniLM-L6-v2"
TEXTS = [
    "The train to Leeds was late again.",
    "Whisk two eggs with the sugar.",
    "Who wrote it?",
    "Prices rose by 4%.",
]


def test_minilm_is_isolated_in_float_and_once_it_is_fixed(tmp_path):
    assert audit_graph(MINILM, None, Choices(), True, None, None).verdict == "isolated"
    report = audit_graph(
        f"{MINILM}/onnx/model_quantized.onnx", None, Choices(), True, None, tmp_path / "fixed.onnx"
    )
    assert report.proof.node == "/embeddings/LayerNorm/Add_1_output_0_QuantizeLinear"
    assert report.witness.difference > 0.01 and report.verdict == "isolated"

    batch = dict(AutoTokenizer.from_pretrained(MINILM)(TEXTS, padding=True, return_tensors="np"))

    def vectors(path, rows=slice(None)):
        feeds = {name: value[rows] for name, value in batch.items()}
        sums = (runner(onnx.load(path))(feeds)[0] * feeds["attention_mask"][..., None]).sum(axis=1)
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    exact, leaky = (hf_hub_download(MINILM, f"onnx/{name}.onnx") for name in ("model", "model_quantized"))
    fixed = vectors(tmp_path / "fixed.onnx")
    assert (fixed * vectors(exact)).sum(axis=1).min() > 0.99
    assert np.array_equal(vectors(tmp_path / "fixed.onnx", [0, 0, 0, 0])[0], fixed[0])
    assert not np.array_equal(vectors(leaky, [0, 0, 0, 0])[0], vectors(leaky)[0])
