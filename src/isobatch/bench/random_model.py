"""Models with random weights, for timing and auditing a design before anyone trains it."""

import json
from pathlib import Path

from safetensors import SafetensorError
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from isobatch.checkpoint.files import Fields, convert
from isobatch.checkpoint.random import RandomTensors
from isobatch.errors import SetupError
from isobatch.experts.interface import Placement
from isobatch.experts.resident import ResidentExperts
from isobatch.kernels.cpu import CpuKernels
from isobatch.kernels.interface import Kernels
from isobatch.kernels.numerics import numerics_of
from isobatch.models.common import TextConfig
from isobatch.models.model import Model
from isobatch.models.registry import FAMILIES

END = "<|end|>"
VOCAB = 257
HEAD_DIM = 64
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}assistant:"


def usual_fields(model_type: str, layers: int, width: int) -> Fields:
    heads = max(width // HEAD_DIM, 2)
    return {
        "model_type": model_type,
        "format_version": 1,
        "vocab_size": VOCAB,
        "hidden_size": width,
        "intermediate_size": 3 * width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": next(
            count for count in range(max(heads // 4, 1), heads + 1) if heads % count == 0
        ),
        "head_dim": min(HEAD_DIM, max(width // 8, 1) * 4),
        "max_position_embeddings": 1 << 18,
    }


def granite_fields(size: float = 1.0) -> Fields:
    """The shape of Granite 3.1 1B-A400M. A `size` under 1 shrinks every dimension."""
    width, experts = 128 * max(round(8 * size), 1), 4 * max(round(8 * size), 1)
    return {
        "model_type": "granitemoe",
        "vocab_size": max(round(49155 * size), VOCAB),
        "hidden_size": width,
        "intermediate_size": width // 2,
        "num_hidden_layers": max(round(24 * size), 1),
        "num_attention_heads": width // 64,
        "num_key_value_heads": width // 128,
        "num_local_experts": experts,
        "num_experts_per_tok": experts // 4,
        "max_position_embeddings": 4096,
        "tie_word_embeddings": True,
        "residual_multiplier": 0.22,
    }


def random_model(
    fields: Fields, kernels: Kernels, tensors: RandomTensors | None = None, place: Placement = ResidentExperts
) -> Model:
    family = FAMILIES[fields["model_type"]]
    assert issubclass(family, TextConfig)
    config = convert(fields, family, "The config", family.adapt)
    return config.build(tensors or RandomTensors(), kernels, place)


def write_random_model(folder: Path, fields: Fields, seed: int = 0) -> int:
    """A checkpoint whose tokens are bytes. Returns the number of its weights."""
    try:
        if folder.exists() and any(folder.iterdir()):
            raise SetupError(f"{folder} is not empty.")
        if (
            random_model(fields, CpuKernels(numerics_of("bf16"), 1), tensors := RandomTensors(seed)).vocab
            < VOCAB
        ):
            raise SetupError(f"vocab_size must be at least {VOCAB}, for the bytes and an end token.")
        folder.mkdir(parents=True, exist_ok=True)
        save_file(tensors.made, folder / "model.safetensors", {"format": "pt"})
        _write_all_but_weights(folder, fields)
    except (OSError, SafetensorError) as error:
        raise SetupError(f"Cannot write {folder}: {getattr(error, 'strerror', None) or error}.") from error
    return sum(tensor.size for tensor in tensors.made.values())


def _write_all_but_weights(folder: Path, fields: Fields) -> None:
    (folder / "tokenizer.json").write_text(_byte_tokenizer().to_str(), "utf-8")
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": END, "chat_template": TEMPLATE}))
    (folder / "config.json").write_text(json.dumps(fields, indent=2) + "\n")


def _byte_tokenizer() -> Tokenizer:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([END])
    return tokenizer
