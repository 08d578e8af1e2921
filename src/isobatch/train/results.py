"""What a training leaves: its learning curves, and its model as ONNX."""

import json
import logging
import warnings
from collections.abc import Sequence
from pathlib import Path

import torch
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import nn

from isobatch.durable import replacing
from isobatch.train.folding import fold

PANELS = {
    "Loss": ("train_loss", "test_loss"),
    "Accuracy on the test set": ("accuracy",),
    "Epsilon": ("epsilon",),
}


def draw_curves(history: list[dict[str, float]], path: Path) -> None:
    panels = {title: own for title, names in PANELS.items() if (own := [n for n in names if n in history[0]])}
    figure = Figure((4 * len(panels), 3.2), layout="constrained")
    for axes, (title, names) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        for name in names:
            values = [each[name] for each in history]
            axes.plot(range(1, len(history) + 1), values, marker=".", label=name.replace("_", " "))
        axes.set(title=title, xlabel="Epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.legend()
    with replacing(path) as file:
        figure.savefig(file, format="svg")


def export(model: nn.Module, shape: Sequence[int], classes: list[str], path: Path) -> None:
    """From `images`, between 0 and 1, to `logits`, for any batch."""
    folded = fold(model).to(memory_format=torch.contiguous_format)
    # The exporter warns of packages and features that these models do not use.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        proto = torch.onnx.export(
            folded,
            (torch.zeros(2, *shape),),
            input_names=["images"],
            output_names=["logits"],
            dynamic_shapes=({0: "batch"},),
            dynamo=True,
            verbose=False,
        ).model_proto
    # It notes the paths of this machine's source files on each node.
    for node in proto.graph.node:
        node.ClearField("metadata_props")
    proto.metadata_props.add(key="classes", value=json.dumps(classes))
    with replacing(path) as file:
        file.write(proto.SerializeToString())
