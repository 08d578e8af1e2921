"""Passing labels through a graph, node by node."""

import functools
import time
from collections import ChainMap, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from onnx import GraphProto, NodeProto, ValueInfoProto, checker, defs, shape_inference

from isobatch.audit.graph import rules  # noqa: F401
from isobatch.audit.graph.computing import COMPUTED, computed
from isobatch.audit.graph.labels import MARKS, TooLarge, core, join, mixed
from isobatch.audit.graph.loading import reads
from isobatch.audit.graph.node import RULES, Node, Result, Undecided, name_of
from isobatch.audit.graph.tensor import Tensor, Value
from isobatch.errors import excerpt, first_line

# The newest that the rules were tested on.
OPSETS = range(7, 29)
MARKED = functools.reduce(np.bitwise_or, MARKS)
MOST_SECONDS = 120
# They have no rule, since the shape of their result follows from values. On constants they are computed.
SELECTING = ("Compress", "NonZero")
Scope = ChainMap[str, Tensor]


class Stuck(Exception):
    def __init__(self, node: NodeProto, reason: str) -> None:
        super().__init__(reason)
        self.node = node


class Misfit(Stuck, ValueError):
    """The node cannot run on inputs of these shapes."""


class Walk:
    def __init__(self, opset: int) -> None:
        self._opset = opset
        self._deadline = time.monotonic() + MOST_SECONDS
        self.mixers: list[NodeProto] = []
        """The node that each of `MARKS` stands for. The last mark also stands for all later ones."""

    def through(self, graph: GraphProto, inputs: Mapping[str, Tensor], outer: Scope | None = None) -> Scope:
        """Every tensor of the graph. Raises Stuck."""
        stored = {each.name: Tensor.stored(each) for each in graph.initializer}
        scope = (outer or Scope()).new_child(stored | dict(inputs))
        read = {name for proto in graph.node for name in reads(proto)}
        claims = defaultdict[str, list[ValueInfoProto]](list)
        for info in (info for info in (*graph.value_info, *graph.output) if info.name in read):
            claims[info.name].append(info)
        for proto in graph.node:
            try:
                results = self._apply(proto, scope)
                for info in (info for name in results for info in claims[name]):
                    _check_declared(info, results[info.name].shape)
            except Stuck:
                raise
            except (Undecided, TooLarge) as error:
                raise Stuck(proto, str(error)) from error
            except (RecursionError, MemoryError) as error:
                raise Stuck(proto, "its constants take too much to compute") from error
            except (
                ArithmeticError,
                AttributeError,
                LookupError,
                TypeError,
                ValueError,
                checker.ValidationError,
                defs.SchemaError,
                shape_inference.InferenceError,
            ) as error:
                raise Misfit(proto, first_line(error).rstrip(".")) from error
            scope.update(results)
        return scope

    def _apply(self, proto: NodeProto, scope: Scope) -> dict[str, Tensor]:
        def run(graph: GraphProto, given: Sequence[Tensor]) -> list[Tensor]:
            self._check_time()
            inner = self.through(graph, dict(zip((i.name for i in graph.input), given, strict=True)), scope)
            return [inner[output.name] for output in graph.output]

        self._check_time()
        name, inputs = name_of(proto), [scope[each] if each else None for each in proto.input]
        constants = all(each is None or each.known for each in inputs)
        if self._opset not in OPSETS:
            raise Undecided(f"the rules are for opsets {OPSETS[0]} to {OPSETS[-1]}, and not {self._opset}")
        if name in SELECTING:
            if not constants:
                raise Undecided("the shape of its result follows from the graph's inputs")
            return {proto.output[0]: Tensor.of(self._compute(proto, inputs)[0])}
        if name not in RULES:
            raise Undecided("there is no rule for this operator")
        rule, node = RULES[name], Node(proto, self._opset, inputs, run)
        if any(inputs[rule.inputs :]):
            raise Undecided(f"its rule knows only its first {rule.inputs} inputs")
        found = rule.apply(node)
        if unread := node.unread - rule.ignores:
            raise Undecided(f"its rule does not know the attribute {min(unread)}")
        results: Sequence[Result] = [found] if isinstance(found, np.ndarray | Tensor) else found
        if any(proto.output[len(results) :]):
            raise Undecided(f"its rule knows only its first {len(results)} outputs")
        computable = constants and name in COMPUTED
        values = functools.cache(lambda: self._compute(proto, inputs))
        tensors = {}
        for i, (output, result) in enumerate(zip(proto.output, results, strict=False)):
            if not isinstance(result, Tensor):
                result = Tensor(result, functools.partial(lambda i: values()[i], i) if computable else None)
            tensors[output] = self._marked(result, proto)
        return tensors

    def _marked(self, tensor: Tensor, proto: NodeProto) -> Tensor:
        small = core(tensor.labels)
        fresh = mixed(small) & (small & MARKED == 0)
        if not fresh.any():
            return tensor
        if proto not in self.mixers and len(self.mixers) < len(MARKS):
            self.mixers.append(proto)
        mark = MARKS[self.mixers.index(proto) if proto in self.mixers else -1]
        return Tensor(join(tensor.labels, fresh * mark), lambda: tensor.value)

    def _compute(self, proto: NodeProto, inputs: Sequence[Tensor | None]) -> list[Value]:
        self._check_time()
        feeds = {name: each.value for name, each in zip(proto.input, inputs, strict=True) if each}
        return computed(proto, feeds, self._opset)

    def _check_time(self) -> None:
        if time.monotonic() > self._deadline:
            raise Undecided(f"the proof has taken {MOST_SECONDS} seconds")


def _check_declared(info: ValueInfoProto, shape: Sequence[int]) -> None:
    """A runtime believes a declared size, and folds it into whatever reads the shape."""
    dims = info.type.tensor_type.shape.dim
    fixed = [(axis, dim.dim_value) for axis, dim in enumerate(dims) if dim.WhichOneof("value") == "dim_value"]
    if any(size >= 0 and (len(dims) != len(shape) or size != shape[axis]) for axis, size in fixed):
        raise ValueError(f"the file declares another shape for {excerpt(info.name)} than its {list(shape)}")
