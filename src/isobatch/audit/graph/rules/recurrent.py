"""Recurrent cells, whose inputs are [time, batch, features]."""

from isobatch.audit.graph.labels import Labels, along, join, per, stretch
from isobatch.audit.graph.node import Node, Undecided, rule

CELL = "activation_alpha activation_beta activations clip input_forget linear_before_reset"


@rule("GRU RNN", inputs=6, ignores=CELL)
@rule("LSTM", inputs=8, ignores=CELL)
@rule("ms.DynamicQuantizeLSTM", inputs=12, ignores=CELL)
def cell(node: Node) -> list[Labels]:
    if node.get("layout", 0):
        raise Undecided("its layout has the batch first")
    (steps, batch, _), axes = node[0].shape, {0: 1, 4: 0, 5: 1, 6: 1}
    if node.op == "DynamicQuantizeLSTM":  # Its scales span the batch.
        axes = {}
    rows = join(node.others(*axes), *(per(node[i], axis) for i, axis in axes.items() if node.has(i)))
    directions = 2 if node.get("direction", "forward") == "bidirectional" else 1
    width = node.get("hidden_size", 0) or node[2].shape[-1]
    state = stretch(along(stretch(rows, [batch]), 1, 3), [directions, batch, width])
    return [stretch(state, [steps, *state.shape]), state, state]
