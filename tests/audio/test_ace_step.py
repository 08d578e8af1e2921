"""The adapter against diffusers' own pipeline, with tiny random weights."""

import json

import diffusers
import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from isobatch.audio.files import read_sound, write_sound
from isobatch.audio.stream import Request, Ring
from isobatch.audio.stream.loading import load_model
from isobatch.audio.stream.slot import Slot
from isobatch.errors import SetupError
from support.sounds import audio, noise, report

HEADS = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 8,
}
SHAPE = (4, 25)


@pytest.fixture(scope="module")
def pipeline():
    torch.manual_seed(0)
    words = Tokenizer(models.WordLevel({"?": 0, "slow": 1, "loud": 2, "drums": 3}, "?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    encoder = diffusers.AceStepConditionEncoder(
        text_hidden_dim=16,
        timbre_hidden_dim=4,
        num_lyric_encoder_hidden_layers=1,
        num_timbre_encoder_hidden_layers=1,
        **HEADS,
    )
    encoder.silence_latent.normal_()
    return diffusers.AceStepPipeline(
        vae=diffusers.AutoencoderOobleck(8, [10, 16], [1, 1], 4, 4, 2, 4000),
        text_encoder=transformers.Qwen3Model(
            transformers.Qwen3Config(vocab_size=4, num_hidden_layers=1, **HEADS)
        ),
        tokenizer=transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="?"),
        transformer=diffusers.AceStepTransformer1DModel(
            num_hidden_layers=2, in_channels=12, audio_acoustic_hidden_dim=4, is_turbo=True, **HEADS
        ),
        condition_encoder=encoder,
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(1),
    )


@pytest.fixture(scope="module")
def folder(pipeline, tmp_path_factory):
    pipeline.save_pretrained(folder := tmp_path_factory.mktemp("ace"))
    return folder


def test_prompts_of_several_lengths_in_one_ring_give_the_pipelines_own_results(pipeline, folder):
    model, prompts = load_model(str(folder)), ["slow drums", "loud", "loud drums"]
    ring = Ring(model.flow, SHAPE)
    for prompt in prompts:
        ring.submit(Request(condition=model.prompts.condition(prompt, 25)))
    start = Slot(Request(), 8, SHAPE).x.T[None]
    theirs = [
        pipeline(prompt, "", audio_duration=1, guidance_scale=1, latents=start, output_type="latent")
        .audios[0]
        .T
        for prompt in prompts
    ]
    alike = [[torch.allclose(ours, each, atol=1e-5, rtol=0) for each in theirs] for _, ours in ring.flush()]
    assert alike == torch.eye(3).bool().tolist()


def test_the_command_renders_a_source_in_stereo(folder, tmp_path):
    write_sound(tmp_path / "source.wav", 0.1 * noise(1, 8000).numpy(), 8000)
    (tmp_path / "script.json").write_text('{"events": [{"prompt": "slow drums", "bend": 0.5}]}')
    given = (
        "--source",
        tmp_path / "source.wav",
        "--script",
        tmp_path / "script.json",
        "-o",
        tmp_path / "out.wav",
    )
    assert report("stream", folder, *given)["seconds"] == 1
    left, right = read_sound(tmp_path / "out.wav", 4000, 2)
    assert len(left) == 4000 and (left != right).any()


@pytest.mark.parametrize(
    ("kind", "message"), [("FluxPipeline", "Only ACE-Step"), ("AceStepPipeline", "Cannot load")]
)
def test_other_pipelines_and_broken_ones_are_refused(tmp_path, kind, message):
    (tmp_path / "model_index.json").write_text(json.dumps({"_class_name": kind}))
    with pytest.raises(SetupError, match=message):
        audio("stream", tmp_path, "-o", tmp_path / "out.wav")
