"""ONNX exports of transformers' models."""

import torch
from transformers import DynamicCache


class _Cached(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, position_ids, *past):
        cache = DynamicCache()
        for layer, pair in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(*pair, layer)
        out = self.model(
            input_ids, past_key_values=cache, attention_mask=attention_mask, position_ids=position_ids
        )
        return out.logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))


def export_gpt2(model, path):
    config, ids = model.config, torch.ones(2, 3, dtype=torch.long)
    model.set_attn_implementation("eager")
    parts = [f"{layer}.{kind}" for layer in range(config.n_layer) for kind in ("key", "value")]
    past = [torch.zeros(2, config.n_head, 4, config.n_embd // config.n_head) for _ in parts]
    axes = {name: {0: "batch_size", 1: "sequence_length"} for name in ("input_ids", "position_ids")}
    axes["attention_mask"] = {0: "batch_size", 1: "total_sequence_length"}
    axes |= {f"past_key_values.{part}": {0: "batch_size", 2: "past_sequence_length"} for part in parts}
    torch.onnx.export(
        _Cached(model).eval(),
        (ids, torch.ones(2, 7, dtype=torch.long), ids.clone(), *past),
        path,
        input_names=["input_ids", "attention_mask", "position_ids", *list(axes)[3:]],
        output_names=["logits", *(f"present.{part}" for part in parts)],
        dynamic_axes=axes,
        dynamo=False,
    )
    return path


def export_resnet(model, path):
    torch.onnx.export(
        model,
        (torch.zeros(2, 3, 224, 224),),
        path,
        input_names=["pixel_values"],
        dynamic_axes={"pixel_values": {0: "batch_size"}},
        training=torch.onnx.TrainingMode.PRESERVE,
        dynamo=False,
    )
    return path
