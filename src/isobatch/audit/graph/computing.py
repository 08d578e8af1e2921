"""The values of constants, from ONNX's own NumPy code, where every runtime must agree with it."""

from collections.abc import Mapping

import numpy as np
from onnx import NodeProto, helper
from onnx.reference import ReferenceEvaluator

from isobatch.audit.graph.node import Undecided
from isobatch.audit.graph.tensor import Value

# What exporters compute shapes and indices with. Any other result counts as not known, which is always safe.
COMPUTED = {
    "Abs", "Add", "And", "Cast", "CastLike", "Ceil", "Clip", "ConstantOfShape", "CumSum", "Div", "Equal",
    "Floor", "GatherElements", "GatherND", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Max", "Min",
    "Mod", "Mul", "Neg", "Not", "Or", "Pad", "Pow", "Range", "Reciprocal", "ReduceMax", "ReduceMin",
    "ReduceProd", "ReduceSum", "Round", "ScatterND", "Sign", "Sqrt", "Sub", "Trilu", "Where", "Xor",
}  # fmt: skip
# Runtimes order or widen these sums in their own ways, so only small whole numbers are safe.
ACCUMULATING = {"CumSum", "Pow", "Range", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceSum"}
# These round once, as IEEE 754 says, unless a runtime widens a narrow float.
ROUNDING = {"Add", "Div", "Mod", "Mul", "Reciprocal", "Sqrt", "Sub"}


def computed(proto: NodeProto, feeds: Mapping[str, Value], opset: int) -> list[Value]:
    twin = helper.make_node(proto.op_type, proto.input, [f"\0{i}" for i in range(len(proto.output))])
    twin.attribute.extend(proto.attribute)
    ends = ([helper.make_empty_tensor_value_info(name) for name in names] for names in (feeds, twin.output))
    graph = helper.make_graph([twin], "", *ends)
    try:
        with np.errstate(all="ignore"):
            results = list(map(np.asarray, ReferenceEvaluator(graph, {"": opset}).run(None, feeds)))
            agreed = _agreed(proto.op_type, list(feeds.values()), results[0])
    except (RuntimeError, ImportError, AssertionError) as error:
        raise Undecided(f"a constant from {proto.op_type} cannot be computed") from error
    if not agreed:
        raise Undecided(f"it needs a constant from {proto.op_type}, which runtimes may round differently")
    return results


def _agreed(operator: str, inputs: list[Value], result: Value) -> bool:
    is_float = result.dtype.kind not in "biu"
    narrow = is_float and result.dtype.itemsize < 4
    if operator in ACCUMULATING or (narrow and operator in ROUNDING):
        most = 2**8 if narrow else 2**24 if is_float else 2**53
        sizes = [np.abs(value.astype(float)) for value in (*inputs, result)]
        largest = max((size.sum() if "Sum" in operator else size.max(initial=0)) for size in sizes)
        return bool(largest < most and not any((size % 1).any() for size in sizes))
    if operator.startswith("Cast") and inputs[0].dtype.kind not in "biu" and result.dtype.kind in "iu":
        return bool((np.trunc(inputs[0].astype(float)) == result).all())  # Out of range, it is undefined.
    return True
