"""Fused attention and its companions. Each joins all that it is given for one row of the batch."""

from collections.abc import Mapping

from isobatch.audit.graph.labels import Labels, Shape, along, join, per, stretch
from isobatch.audit.graph.node import Node, Undecided, rule

SCORES = "do_rotary mask_filter_value rotary_embedding_dim scale unidirectional"


@rule(
    "Attention",
    inputs=7,
    ignores="is_causal left_window_size qk_matmul_output_mode right_window_size scale softcap "
    "softmax_precision",
)
def standard(node: Node) -> list[Labels]:
    heads, shared = node.get("q_num_heads", 0), node.get("kv_num_heads", 0)
    query, key, value = _heads(node[0], heads), _heads(node[1], shared), _heads(node[2], shared)
    # A mask broadcasts from the right, so only one of rank 4 has a batch axis.
    rows = _rows(node, dict.fromkeys([0, 1, 2, 4, 5, 6] + [3] * (node.optional(3).ndim == 4), 0))
    length = key[2] + (node[4].shape[2] if node.has(4) else 0)
    result = [*query[:3], value[3]] if node[0].ndim == 4 else [query[0], query[2], query[1] * value[3]]
    return _fill(
        rows, result, [*key[:2], length, key[3]], [*value[:2], length, value[3]], [*query[:3], length]
    )


@rule("ms.MultiHeadAttention", inputs=8, ignores=SCORES)
def separate(node: Node) -> list[Labels]:
    if node[0].ndim != 3 or node[1].ndim not in (3, 4):
        raise Undecided("its queries, keys or values are packed")
    query, key, value = (_heads(node[i], node.get("num_heads")) for i in range(3))
    rows = _rows(node, dict.fromkeys([0, 1, 2, 4, 5, 6, 7], 0))
    length = key[2] + (node[6].shape[2] if node.has(6) else 0)
    result = [query[0], query[2], query[1] * value[3]]
    return _fill(
        rows, result, [*key[:2], length, key[3]], [*value[:2], length, value[3]], [*query[:3], length]
    )


@rule("ms.Attention", inputs=6, ignores=SCORES)
@rule("ms.QAttention", inputs=9, ignores=SCORES)
def projecting(node: Node) -> list[Labels]:
    if node.get("past_present_share_buffer", 0):
        raise Undecided("it writes its cache in place")
    mask, past, bias = (3, 4, 5) if node.op == "Attention" else (5, 8, 0)
    (batch, tokens, _), heads = node[0].shape, node.get("num_heads")
    width = node.get("qkv_hidden_sizes", [node[1].shape[1] // 3])[-1]
    rows = _rows(node, {0: 0, mask: 0, past: 1, bias: 0})
    length = tokens + (node[past].shape[3] if node.has(past) else 0)
    result, cache = _fill(rows, [batch, tokens, width], [batch, heads, length, width // heads])
    return [result, stretch(cache, [2, *cache.shape])]


@rule(
    "ms.GroupQueryAttention",
    inputs=12,
    ignores="causal do_rotary local_window_size qk_output rotary_interleaved scale smooth_softmax softcap",
)
def grouped(node: Node) -> list[Labels]:
    (batch, tokens, width), heads, shared = node[0].shape, node.get("num_heads"), node.get("kv_num_heads")
    size, (length,) = width // (heads if node.has(1) else heads + 2 * shared), node.ints(6)
    # The positions are left out: on a first prompt, onnxruntime gives every row those of the first.
    rows = _rows(node, dict.fromkeys([0, 1, 2, 3, 4, 5, 10], 0))
    cache = [batch, shared, max(length, node[3].shape[2] if node.has(3) else 0), size]
    return _fill(rows, [batch, tokens, heads * size], cache, cache, [batch, heads, tokens, length])


@rule("RotaryEmbedding", inputs=4, ignores="interleaved num_heads rotary_embedding_dim")
@rule("ms.RotaryEmbedding", inputs=4, ignores="interleaved num_heads rotary_embedding_dim scale")
def rotate(node: Node) -> Labels:
    if node.get("is_packed_batching", 0):
        raise Undecided("its sequences are packed")
    if node.proto.domain == "com.microsoft":
        by_row = [1] * (node[1].ndim == 2)
    else:
        by_row = [3] if node.has(3) else [1, 2]
    return _fill(_rows(node, dict.fromkeys([0, *by_row], 0)), node[0].shape)[0]


@rule("ms.EmbedLayerNormalization", inputs=9, ignores="epsilon mask_index_type")
def embed(node: Node) -> list[Labels]:
    shape = [*node[0].shape, node[2].shape[1]]
    return _fill(_rows(node, dict.fromkeys([0, 1, 7, 8], 0)), shape, shape[:1], shape)


def _heads(x: Labels, count: int) -> list[int]:
    """Its shape as [batch, heads, tokens, size]."""
    return list(x.shape) if x.ndim == 4 else [x.shape[0], count, x.shape[1], x.shape[2] // count]


def _rows(node: Node, axes: Mapping[int, int]) -> Labels:
    """A label for each row. `axes` are the inputs' batch axes. Any other input reaches every row."""
    batch = len(node[0])
    own = {i: axis for i, axis in axes.items() if node.optional(i).shape[axis : axis + 1] == (batch,)}
    return join(node.others(*own), *(per(node[i], axis) for i, axis in own.items()))


def _fill(rows: Labels, *shapes: Shape) -> list[Labels]:
    return [stretch(along(rows, 0, len(shape)), shape) for shape in shapes]
