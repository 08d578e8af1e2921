"""Products. An element follows from one row of the left factor and one column of the right."""

import string

import numpy as np

from isobatch.audit.graph.labels import Labels, check_size, join, over, stretch
from isobatch.audit.graph.node import Node, Undecided, rule

ROUTING = (
    "activation_alpha activation_beta activation_type k normalize_routing_weights swiglu_fusion swiglu_limit "
    "swiglu_limit_after_activation use_sparse_mixer"
)


def product(left: Labels, right: Labels) -> Labels:
    a, b = left[None] if left.ndim == 1 else left, right[:, None] if right.ndim == 1 else right
    if a.shape[-1] != b.shape[-2]:
        raise ValueError(f"{list(left.shape)} cannot be multiplied by {list(right.shape)}")
    return join(over(a, [-1]), over(b, [-2])).squeeze((-2,) * (left.ndim == 1) + (-1,) * (right.ndim == 1))


@rule("MatMul", inputs=2)
@rule("MatMulInteger", inputs=4)
@rule("QLinearMatMul", inputs=8)
def matmul(node: Node) -> Labels:
    right = 3 if node.op == "QLinearMatMul" else 1
    return join(product(node[0], node[right]), node.others(0, right))


@rule("ms.MatMulIntegerToFloat", inputs=7)
def scaled_matmul(node: Node) -> Labels:
    return join(product(node[0], node[1]), node[2], node.others(0, 1, 2))


@rule("ms.DynamicQuantizeMatMul", inputs=5)
def quantising_matmul(node: Node) -> Labels:
    return join(product(node[0], node[1]), node.others())


@rule("ms.FusedMatMul", inputs=2, ignores="alpha")
def fused_matmul(node: Node) -> Labels:
    if node.get("transBatchA", 0) | node.get("transBatchB", 0):
        raise Undecided("it transposes its batch axes")
    return product(_turned(node, 0, "transA"), _turned(node, 1, "transB"))


@rule("Gemm", inputs=3, ignores="alpha beta")
@rule(
    "ms.FusedGemm",
    inputs=3,
    ignores="activation activation_alpha activation_beta activation_gamma alpha beta",
)
@rule("ms.QGemm", inputs=9, ignores="alpha")
def gemm(node: Node) -> Labels:
    right, bias = (3, 6) if node.op == "QGemm" else (1, 2)
    if node[0].ndim != 2 or node[right].ndim != 2:
        raise Undecided("its factors are not both matrices")
    result = product(_turned(node, 0, "transA"), _turned(node, right, "transB"))
    return stretch(join(result, node.optional(bias), node.others(0, right, bias)), result.shape)


@rule("ms.MatMulNBits", inputs=6, ignores="accuracy_level bits block_size weight_prepacked")
def narrow_matmul(node: Node) -> Labels:
    return product(node[0], stretch(node.others(0), [node.get("K"), node.get("N")]))


@rule("ms.MoE", inputs=8, ignores=ROUTING)
@rule(
    "ms.QMoE",
    inputs=14,
    ignores=f"{ROUTING} block_size expert_weight_bits fc1_expert_weight_bits fc2_expert_weight_bits "
    "fc3_expert_weight_bits weights_prepacked",
)
def experts(node: Node) -> Labels:
    """These drop no token."""
    x, scores = node[0], over(node[1], [-1])
    check_size(scores.shape)
    return join(x, over(x, [-1]), scores.reshape([*x.shape[:-1], 1]), node.others(0, 1))


@rule("Einsum")
def einsum(node: Node) -> Labels:
    given, arrow, wanted = node.get("equation").replace(" ", "").partition("->")
    operands = [node[i] for i in range(len(node.inputs))]
    if not arrow:
        once = sorted(letter for letter in given if letter.isalpha() and given.count(letter) == 1)
        if "".join(once) not in ("".join(once).lower(), "".join(once).upper()):
            raise Undecided("runtimes differ on how its letters sort")
        wanted = "..." * ("..." in given) + "".join(once)
    spare = "".join(letter for letter in string.ascii_letters if letter not in given + wanted)
    terms = given.split(",")
    hidden = [x.ndim - len(term) + 3 if "..." in term else 0 for term, x in zip(terms, operands, strict=True)]
    wanted, parts = wanted.replace("...", spare[: max(hidden)]), []
    for term, x, count in zip(terms, operands, hidden, strict=True):
        term = term.replace("...", spare[max(hidden) - count : max(hidden)])
        letters = "".join(dict.fromkeys(term))
        # NumPy lets an empty axis pass for any size here, and its view then reads memory that is not ours.
        if len(set(zip(term, x.shape, strict=True))) > len(letters):
            raise ValueError(f"{list(x.shape)} has no diagonal {term}")
        x = np.asarray(np.einsum(f"{term}->{letters}", x))  # A view of the diagonal, with nothing summed.
        order = [letters.index(letter) for letter in wanted if letter in letters]
        summed = [axis for axis in range(x.ndim) if axis not in order]
        x = over(x, summed).transpose(order + summed).squeeze(tuple(range(len(order), x.ndim)))
        parts.append(x[(*[slice(None) if letter in letters else None for letter in wanted], ...)])
    return join(*parts)


def _turned(node: Node, index: int, attribute: str) -> Labels:
    return node[index].swapaxes(-1, -2) if node.get(attribute, 0) and node[index].ndim > 1 else node[index]
