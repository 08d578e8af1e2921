"""Tiny checkpoints whose bytes are the same on every machine."""

import json
import zlib
from pathlib import Path
from string import ascii_letters

import numpy as np
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

CONTROLS = ["<|end|>", "<|role|>", "<|poison|>"]
END, ROLE, POISON = 256, 257, 258
VOCAB = 259
CONTEXT = 400
TEMPLATE = (
    "{{ strftime_now('%Y') }}{% for m in messages %}<|role|>{{ m.role }}:{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|role|>assistant:{% endif %}"
)
# No size is a multiple of a strip, so that every tail is exercised.
WIDTH, INNER, HEADS, KV_HEADS, HEAD_DIM, EXPERTS = 72, 40, 6, 2, 12, 5


def noise(name, *shape, scale=0.25):
    """Uniform numbers from integer arithmetic alone, which no library version can change."""
    x = np.arange(np.prod(shape), dtype=np.uint64) + np.uint64(zlib.crc32(name.encode()) << 32)
    for shift in (31, 29, 32):
        x *= np.uint64(0x9E3779B97F4A7C15)
        x ^= x >> np.uint64(shift)
    return ((x >> np.uint64(40)).astype(np.float32) / 2**23 - 1).reshape(shape) * np.float32(scale)


def write_tokenizer(folder):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(CONTROLS)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"eos_token": "<|end|>", "chat_template": TEMPLATE})
    )


def write_model(folder: Path, family):
    """`<|poison|>` has a NaN embedding, so any row that reads it has NaN logits."""
    folder.mkdir(parents=True, exist_ok=True)
    config = {
        "model_type": family,
        "vocab_size": VOCAB,
        "hidden_size": WIDTH,
        "intermediate_size": INNER,
        "num_hidden_layers": 2,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "max_position_embeddings": CONTEXT,
        "eos_token_id": END,
    }
    shapes = {"model.embed_tokens": (VOCAB, WIDTH), "lm_head": (VOCAB, WIDTH), "model.norm": (WIDTH,)}
    layer = {
        "input_layernorm": (WIDTH,),
        "post_attention_layernorm": (WIDTH,),
        "self_attn.q_proj": (WIDTH, WIDTH),
        "self_attn.k_proj": (KV_HEADS * HEAD_DIM, WIDTH),
        "self_attn.v_proj": (KV_HEADS * HEAD_DIM, WIDTH),
        "self_attn.o_proj": (WIDTH, WIDTH),
    }
    if family == "llama":
        layer |= {
            "mlp.gate_proj": (INNER, WIDTH),
            "mlp.up_proj": (INNER, WIDTH),
            "mlp.down_proj": (WIDTH, INNER),
        }
    else:
        config |= {"num_local_experts": EXPERTS, "num_experts_per_tok": 3, "attention_multiplier": 0.3}
        config |= {"embedding_multiplier": 3.0, "residual_multiplier": 0.6, "logits_scaling": 0.7}
        layer |= {
            "block_sparse_moe.router.layer": (EXPERTS, WIDTH),
            "block_sparse_moe.input_linear": (EXPERTS, 2 * INNER, WIDTH),
            "block_sparse_moe.output_linear": (EXPERTS, WIDTH, INNER),
        }
    shapes |= {f"model.layers.{i}.{name}": shape for i in range(2) for name, shape in layer.items()}
    tensors = {
        f"{name}.weight": noise(name, *shape) + np.float32(len(shape) == 1) for name, shape in shapes.items()
    }
    # Every token has one large feature, which the head uses to rule the poison out as an answer.
    tensors["model.embed_tokens.weight"][:, 0] = 5
    tensors["lm_head.weight"][:, 0] = 0
    tensors["lm_head.weight"][POISON, 0] = -30
    tensors["model.embed_tokens.weight"][POISON] = np.nan
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder)
    return folder


def edit_json(path, **fields):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | fields))


def edit_tensors(folder, change):
    tensors = {name: array.copy() for name, array in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def add_tokens(folder, spellings, template=TEMPLATE):
    """Adds tokens that are not special, as reasoning models have. Returns their ids."""

    def grow(tensors):
        for name in ("model.embed_tokens.weight", "lm_head.weight"):
            tensors[name] = np.vstack([tensors[name], tensors[name][: len(spellings)] * np.float32(0.9)])

    edit_tensors(folder, grow)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(spellings)
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(folder / "config.json", vocab_size=VOCAB + len(spellings))
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    return list(range(VOCAB, VOCAB + len(spellings)))


def write_encoder(folder: Path, pooling="mean_tokens", modules=("Transformer", "Pooling", "Normalize")):
    """A BERT whose tokens are letters, with a limit of 100."""
    (folder / "1_Pooling").mkdir(parents=True)
    words = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        *"[]",
        *ascii_letters,
        *(f"##{c}" for c in ascii_letters),
    ]
    tokenizer = Tokenizer(models.WordPiece({word: i for i, word in enumerate(words)}, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.add_special_tokens(words[:5])
    tokenizer.save(str(folder / "tokenizer.json"))
    shapes = {
        f"embeddings.{name}_embeddings.weight": (rows, WIDTH)
        for name, rows in (("word", len(words)), ("position", 128), ("token_type", 2))
    }
    layer = {
        f"attention.{name}": (WIDTH, WIDTH)
        for name in ("self.query", "self.key", "self.value", "output.dense")
    }
    layer |= {"intermediate.dense": (INNER, WIDTH), "output.dense": (WIDTH, INNER)}
    layer |= {"attention.output.LayerNorm": (WIDTH,), "output.LayerNorm": (WIDTH,)}
    biased = {f"encoder.layer.{i}.{name}": shape for i in range(2) for name, shape in layer.items()}
    for name, shape in (biased | {"embeddings.LayerNorm": (WIDTH,), "pooler.dense": (WIDTH, WIDTH)}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    tensors = {
        name: noise(name, *shape) + np.float32("Norm.weight" in name) for name, shape in shapes.items()
    }
    save_file(tensors | {"embeddings.position_ids": np.arange(128)[None]}, folder / "model.safetensors")
    edit_json(
        folder / "config.json",
        model_type="bert",
        vocab_size=len(words),
        hidden_size=WIDTH,
        intermediate_size=INNER,
        num_hidden_layers=2,
        num_attention_heads=HEADS,
        max_position_embeddings=128,
    )
    edit_json(folder / "sentence_bert_config.json", max_seq_length=100)
    edit_json(folder / "1_Pooling/config.json", **{f"pooling_mode_{pooling}": True})
    paths = ["", "1_Pooling", "2_Other"]
    listed = [{"path": path, "type": f"models.{kind}"} for path, kind in zip(paths, modules, strict=False)]
    (folder / "modules.json").write_text(json.dumps(listed))
    return folder
