"""Each rule against onnxruntime: an element without a label must not follow the values that bear it."""

from contextlib import suppress

import numpy as np
import pytest
from onnx import helper, numpy_helper

from isobatch.audit.graph import labels as algebra
from isobatch.audit.graph.computing import ACCUMULATING
from isobatch.audit.graph.node import RULES, Undecided
from isobatch.audit.graph.tensor import Tensor
from isobatch.audit.graph.walk import Walk
from support.graphs import info, runner
from support.operators import CASES, Drawn

BIT = np.uint64(1)
TRIALS = 40
RANDOM = ("Bernoulli", "Dropout", "Multinomial", "Random")


def model_of(case, values, as_constants=False):
    names = [f"in{i}" * (given is not None) for i, given in enumerate(case.inputs)]
    kept = range(case.outputs) if isinstance(case.outputs, int) else case.outputs
    outputs = [f"out{i}" * (i in kept) for i in range(max(kept) + 1)]
    operator = case.name.removeprefix("ms.")
    attributes = {name.rstrip("_"): value for name, value in case.attributes.items()}
    domain = "com.microsoft" * (operator != case.name)
    node = helper.make_node(
        operator, names[:1] if operator == "If" else names, outputs, domain=domain, **attributes
    )
    stored = {n: np.asarray(x) for n, x in zip(names, case.inputs, strict=True) if n and n not in values}
    graph = helper.make_graph(
        [node],
        "g",
        [] if as_constants else [info(name, value) for name, value in values.items()],
        [helper.make_empty_tensor_value_info(name) for name in outputs if name],
        [numpy_helper.from_array(x, name) for name, x in (stored | (values if as_constants else {})).items()],
    )
    opsets = [helper.make_opsetid("", case.opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def drawn(case, rng):
    return {f"in{i}": given.draw(rng) for i, given in enumerate(case.inputs) if isinstance(given, Drawn)}


def chosen(values, rng):
    """One element or one slice of one input. Slices are stored once, as a real graph's labels are."""
    masks = {name: np.broadcast_to(False, value.shape) for name, value in values.items()}
    if filled := [name for name, value in values.items() if value.size]:
        name = filled[rng.integers(len(filled))]
        small = np.zeros([size if rng.random() < 0.6 else 1 for size in values[name].shape], bool)
        small.flat[rng.integers(small.size)] = True
        masks[name] = np.broadcast_to(small, values[name].shape)
    return masks


def outputs_of(model, inputs, opset):
    scope = Walk(opset).through(model.graph, inputs)
    return [scope[each.name] for each in model.graph.output]


def violations(case):
    rng = np.random.default_rng(0)
    model, found = model_of(case, drawn(case, rng)), 0
    session = runner(model)

    def run(values):  # A new session starts its random numbers again.
        return (runner(model) if case.name.startswith(RANDOM) else session)(values)

    for _ in range(6 if case.name.startswith(RANDOM) else TRIALS):
        values, fresh = drawn(case, rng), drawn(case, rng)
        masks = chosen(values, rng)
        changed = {name: np.where(masks[name], fresh[name], value) for name, value in values.items()}
        results = outputs_of(model, {name: Tensor(mask * BIT) for name, mask in masks.items()}, case.opset)
        for result, before, after in zip(results, run(values), run(changed), strict=True):
            assert result.shape == before.shape
            differs = (before != after) & ((before == before) | (after == after))
            if case.name == "ms.MoE":  # An expert's product rounds by how many tokens it has.
                differs &= ~np.isclose(before, after, rtol=0, atol=1e-6 * np.abs(before).max())
            found += (differs & (result.labels & BIT == 0)).any()
    return found


def test_every_rule_has_a_case():
    assert {case.name for case in CASES} == set(RULES)


@pytest.mark.parametrize("name", sorted(RULES))
def test_no_influence_escapes_a_rule(name):
    assert not [case for case in CASES if case.name == name and violations(case)]


def test_constants_come_out_as_in_onnxruntime():
    wrong, compared = [], 0
    for case in CASES:
        values = drawn(case, np.random.default_rng(1))
        if case.name in ACCUMULATING - {"Range"}:  # Of these, only whole numbers are computed.
            values = {name: np.asarray(np.ceil(value), value.dtype) for name, value in values.items()}
        results = outputs_of(model_of(case, values, as_constants=True), {}, case.opset)
        for result, expected in zip(results, runner(model_of(case, values))(values), strict=True):
            with suppress(Undecided):  # A constant that may round otherwise is never used.
                if result.known and not np.allclose(result.value, expected, 1e-5, 1e-6, equal_nan=True):
                    wrong.append(case)
                compared += result.known
    assert not wrong and compared > 100


def last_axis_only(node):
    return [algebra.join(algebra.spread(node[0], [-1]), node.others(0))] + [
        algebra.over(node[0], range(node.get("axis") % 3, 3))
    ] * 2


def last_update_wins(node):
    labels = node[0].copy()
    if node.tensor(1).known:
        labels[tuple(node.value(1).T)] = node[2]
    return algebra.join(labels, node[0], node.others(0) * (not node.tensor(1).known))


@pytest.mark.parametrize(
    ("name", "unsound"),
    [
        ("LayerNormalization", last_axis_only),
        ("ScatterND", last_update_wins),
        ("ms.RotaryEmbedding", lambda node: algebra.spread(node[0], range(1, node[0].ndim))),
        ("DynamicQuantizeLinear", lambda node: [node[0], *[algebra.stretch(node.others(), [])] * 2]),
    ],
)
def test_control_an_unsound_rule_is_caught(name, unsound, monkeypatch):
    monkeypatch.setitem(RULES, name, RULES[name]._replace(apply=unsound))
    assert any(violations(case) for case in CASES if case.name == name)


def test_two_rows_join_to_a_mixed_label_and_one_does_not():
    rows = algebra.of_rows([algebra.MOST_ROWS], 0, algebra.MOST_ROWS)
    assert np.array_equal(algebra.mixed(rows[:, None] | rows), ~np.eye(len(rows), dtype=bool))
