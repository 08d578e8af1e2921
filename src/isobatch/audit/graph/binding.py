"""Choosing a number for each open dimension, and finding the axis that holds the batch."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from onnx import GraphProto, ValueInfoProto, helper

from isobatch.audit.graph.labels import UNKNOWN, of_rows, stretch
from isobatch.audit.graph.tensor import Tensor
from isobatch.errors import SetupError, excerpt

BATCH = re.compile(r"^(bs|bsz)$|^(?!.*[-+*/]).*batch", re.IGNORECASE)
# A single letter stands for the batch only where it comes first, or after the time.
LETTERS = re.compile(r"((t|s|l|time|seq\w*),)?[bn](,|$)", re.IGNORECASE)
USUAL = {"height|width|^[hw]$": 224, "channel": 3}
# All differ, so that a mix-up of axes shows.
BATCHES, TOKENS, PAST, OTHERS = (3, 4, 6, 9, 10), 5, 7, (11, 13, 17, 19, 23, 29, 31)


class NoBatch(Exception):
    pass


@dataclass(frozen=True)
class Choices:
    """What the user has fixed."""

    batches: Sequence[int] = ()
    sizes: Mapping[str, int] = field(default_factory=dict)
    """By a dimension's name, or the value of an input that has one element."""
    axes: Mapping[str, int | None] = field(default_factory=dict)
    """By the name of an input or an output. The empty name stands for all the others."""


@dataclass(frozen=True)
class Input:
    shape: list[int]
    dtype: str
    batch_axis: int | None
    """Without one it is taken to hold no row's data."""
    value: int | None = None

    def tensor(self, batch: int) -> Tensor:
        if self.batch_axis is not None:
            return Tensor(of_rows(self.shape, self.batch_axis, batch))
        if self.value is not None:
            return Tensor.of(np.full(self.shape, self.value, self.dtype))
        return Tensor(stretch(UNKNOWN, self.shape))


@dataclass(frozen=True)
class Binding:
    batch: int
    inputs: dict[str, Input]


class Binder:
    def __init__(self, graph: GraphProto, choices: Choices) -> None:
        stored = {each.name for each in graph.initializer}
        # Old exporters list weights as inputs. One with an open dimension is a real input with a default.
        self._inputs = {
            each.name: each
            for each in graph.input
            if each.name not in stored or str in map(type, _dims(each))
        }
        self._outputs, self._choices = {each.name: each for each in graph.output}, choices
        for name, each in self._inputs.items():
            tensor = each.type.tensor_type
            if not tensor.HasField("shape") or tensor.elem_type not in helper.get_all_tensor_dtypes():
                raise NoBatch(f"the input {excerpt(name)} is not a tensor of known rank and type")
        self._dims = {name: _dims(each) for name, each in self._inputs.items()}
        self._symbols = list(
            dict.fromkeys(d for dims in self._dims.values() for d in dims if isinstance(d, str))
        )
        self._check_choices()
        self._axes = {name: self._input_axis(name) for name in self._inputs}
        self._on_batch = {self._dims[name][axis] for name, axis in self._axes.items() if axis is not None}
        self._cached = any("past" in name.lower() for name in (*self._symbols, *self._inputs))

    def bindings(self) -> Iterator[Binding]:
        """For two batch sizes. With a cache: new tokens on a past, one token on a past, and no past."""
        batches, lengths = self._batches(), [(TOKENS, PAST), (1, PAST), (TOKENS, 0)]
        cases = [(batches[0], *each) for each in (lengths if self._cached else lengths[:1])]
        found = []
        for case in [*cases, *((batch, *lengths[0]) for batch in batches[1:])]:
            if (binding := self._bind(*case)) not in found:
                found.append(binding)
                yield binding

    def output_axis(self, name: str, shape: Sequence[int], batch: int) -> int | None:
        """An output without one must hold no row's data."""
        if name in self._choices.axes or (len(shape) > (self._choices.axes.get("") or len(shape))):
            axis = self._choices.axes.get(name, self._choices.axes.get(""))
            if axis is None or (axis < len(shape) and shape[axis] % batch == 0):
                return axis
            if name in self._choices.axes:
                raise SetupError(
                    f"The output {excerpt(name)} is {list(shape)}, so axis {axis} is not its batch."
                )
        dims = _dims(self._outputs[name])
        named = [
            i for i, d in enumerate(dims) if isinstance(d, str) and (d in self._on_batch or BATCH.match(d))
        ]
        fitting = [axis for axis in (*named, *range(len(shape))) if shape[axis : axis + 1] == (batch,)]
        # The batch may have been flattened together with the axis after it.
        return next(iter(fitting), 0 if shape and shape[0] % batch == 0 else None)

    def _check_choices(self) -> None:
        scalars = [name for name, dims in self._dims.items() if dims in ([], [1])]
        for flag, given, known in (
            ("--dim", self._choices.sizes, [*self._symbols, *scalars]),
            ("--batch-axis", self._choices.axes, ["", *self._inputs, *self._outputs]),
        ):
            if unknown := [name for name in given if name not in known]:
                listed = excerpt(", ".join(filter(None, known)), 400)
                raise SetupError(f"{flag} names {excerpt(unknown[0])}, but the graph has only {listed}.")

    def _input_axis(self, name: str) -> int | None:
        dims, given = self._dims[name], self._choices.axes
        if name in given or ("" in given and dims not in ([], [1])):
            axis = given.get(name, given.get(""))
            if axis is not None and axis >= len(dims):
                raise SetupError(
                    f"The input {excerpt(name)} has no axis {axis}. Give its own with --batch-axis NAME=AXIS."
                )
            return axis
        if named := [axis for axis, d in enumerate(dims) if isinstance(d, str) and BATCH.match(d)]:
            return named[0]
        if letters := LETTERS.match(",".join(map(str, dims))):
            return int(bool(letters[1]))
        firsts = [each[0] for each in self._dims.values() if each]
        if dims and isinstance(dims[0], str):  # Unless it is a length, as other inputs show.
            return (
                None if any(dims[0] in each[1:] and each[0] != dims[0] for each in self._dims.values()) else 0
            )
        if any(isinstance(first, str) for first in firsts):
            return next((axis for axis, d in enumerate(dims) if isinstance(d, str) and d in firsts), None)
        return 0 if dims and dims[0] != 1 else None

    def _batches(self) -> list[int]:
        fixed = {d if isinstance(d, int) else self._choices.sizes.get(d) for d in self._on_batch} - {None}
        if not self._on_batch or fixed == {1}:
            raise NoBatch("no input has a batch axis of more than one row. --batch-axis names one")
        if len(fixed) > 1:
            raise NoBatch(
                f"the inputs' batch axes differ in size, {fixed}. --batch-axis names the right ones"
            )
        if fixed and set(self._choices.batches) - fixed:
            raise SetupError(f"The graph takes batches of {fixed.pop()} only, so --batch cannot differ.")
        taken = {d for dims in self._dims.values() for d in dims} | set(self._choices.sizes.values())
        taken |= {3} if any("channel" in symbol.lower() for symbol in self._symbols) else set()
        usual = [batch for batch in BATCHES if batch not in taken] or BATCHES
        return [size for size in fixed if size] or list(self._choices.batches) or [usual[0], 16]

    def _bind(self, batch: int, tokens: int, past: int) -> Binding:
        sizes, spare = dict(self._choices.sizes), itertools.cycle(OTHERS)
        past = next((size for name, size in sizes.items() if _role(name) == "past"), past)
        tokens = next((size for name, size in sizes.items() if _role(name) == "tokens"), tokens)
        roles = {"past": past, "tokens": tokens, "total": past + tokens}
        for symbol in self._symbols:
            usual = next((n for words, n in USUAL.items() if re.search(words, symbol.lower())), None)
            size = batch if symbol in self._on_batch else roles.get(_role(symbol), usual)
            sizes.setdefault(symbol, self._unnamed(symbol, roles, spare) if size is None else size)
        inputs = {}
        for name, dims in self._dims.items():
            shape = [sizes[d] if isinstance(d, str) else d for d in dims]
            dtype = helper.tensor_dtype_to_np_dtype(self._inputs[name].type.tensor_type.elem_type)
            value = {"use_cache_branch": int(past > 0), "total_sequence_length": past + tokens}.get(name)
            inputs[name] = Input(shape, str(dtype), self._axes[name], self._choices.sizes.get(name, value))
        return Binding(batch, inputs)

    def _unnamed(self, symbol: str, roles: Mapping[str, int], spare: Iterator[int]) -> int:
        """For a name that says nothing, as exporters make up, the input's own name and rank may."""
        users = [(name.lower(), dims) for name, dims in self._dims.items() if symbol in dims]
        name, dims = users[0]
        if "past" in name:
            return roles["past"]
        if re.search("mask|ids", name):
            return roles["total" if self._cached and "mask" in name else "tokens"]
        return 224 if len(dims) == 4 and dims[1] in (1, 3) else next(spare)


def _role(symbol: str) -> str:
    name = symbol.lower()
    if "total" in name or ("past" in name and "+" in name):
        return "total"
    if "past" in name:
        return "past"
    return "tokens" if re.fullmatch(r"(decoder_)?(seq(uence)?(_?len(gth)?)?|tokens|s)", name) else ""


def _dims(info: ValueInfoProto) -> list[int | str]:
    """An open dimension without a name is called after its place."""
    return [
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else str(dim.dim_param or f"{info.name}:{i}")
        for i, dim in enumerate(info.type.tensor_type.shape.dim)
    ]
