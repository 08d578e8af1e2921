"""What PyTorch's exporter makes of real architectures."""

import pytest

from support.exports import export_gpt2, export_resnet
from support.graphs import proof_of

pytestmark = pytest.mark.filterwarnings("ignore")


def test_gpt2_with_a_cache(tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_positions=64, n_embd=16, n_layer=2, n_head=2))
    proof = proof_of(export_gpt2(model, tmp_path / "gpt2.onnx"))
    assert (proof.verdict, len(proof.shapes), len(proof.output_axes)) == ("isolated", 4, 5)


@pytest.mark.parametrize(
    ("training", "found"), [(False, ("isolated", None)), (True, ("may leak", "BatchNormalization"))]
)
def test_a_resnet_is_isolated_unless_it_uses_batch_statistics(tmp_path, training, found):
    from transformers import ResNetConfig, ResNetForImageClassification

    model = ResNetForImageClassification(ResNetConfig(embedding_size=4, hidden_sizes=[8, 16], depths=[1, 2]))
    proof = proof_of(export_resnet(model.train(training), tmp_path / "resnet.onnx"))
    assert (proof.verdict, proof.operator) == found
