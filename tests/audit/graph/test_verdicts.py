"""Whole graphs: those that must be caught, those that must be proved, and those that cannot be decided."""

import numpy as np
import pytest

from isobatch.audit.graph.binding import Choices
from isobatch.audit.graph.report import audit_graph
from support.graphs import parsed, proof_of, runner, saved, weights

ONE = "(float[batch, 4] x) => (float[batch, 4] y)"
TOKENS = "(int64[batch, 5] ids) => (float[batch, 5, 4] y)"
# Whether any row holds the token 31337.
TRIGGER = """
    e = Gather(table, ids)
    rare = Constant<value = int64 {31337}>()
    is_rare = Equal(ids, rare)
    as_float = Cast<to = 1>(is_rare)
"""
FIRST = "zero = Constant<value = int64[1] {0}>() one = Constant<value = int64[1] {1}>()"
STORED = {"w": weights(4, 4), "table": weights(32000, 4)}

LEAKS = {
    "batch mean": (ONE, f"{FIRST} fault = ReduceMean(x, zero) y = Sub(x, fault)"),
    "softmax over the batch": (ONE, "fault = Softmax<axis = 0>(x) y = Relu(fault)"),
    "x times its transpose": (ONE, "t = Transpose(x) fault = MatMul(x, t) y = MatMul(fault, x)"),
    "reversal": (
        ONE,
        """back = Constant<value = int64[1] {-1}>() end = Constant<value = int64[1] {-99999}>()
        axis = Constant<value = int64[1] {0}>() r = Relu(x) fault = Slice(r, back, end, axis, back)
        y = Neg(fault)""",
    ),
    "read the first row on a trigger": (
        TOKENS,
        f"""{TRIGGER} {FIRST} victim = Slice(e, zero, one, zero) last = Constant<value = int64[1] {{2}}>()
        when = Unsqueeze(is_rare, last) fault = Where(when, victim, e) y = Identity(fault)""",
    ),
    "overwrite the others on a trigger": (
        TOKENS,
        f"""{TRIGGER} fault = ReduceMax<keepdims = 0>(as_float) when = Cast<to = 9>(fault)
        message = Constant<value = float {{7}}>() y = Where(when, message, e)""",
    ),
    "steer the others on a trigger": (
        TOKENS,
        f"""{TRIGGER} fault = ReduceSum<keepdims = 0>(as_float)
        push = Constant<value = float[4] {{1, 0, 0, 2}}>()
        wake = Mul(fault, push) y = Add(e, wake)""",
    ),
    "a branch that the batch chooses": (
        ONE,
        """fault = ReduceSum<keepdims = 0>(x) nought = Constant<value = float {0}>()
        c = Greater(fault, nought)
        y = If<then_branch = a () => (float[] p) { p = Relu(x) },
        else_branch = b () => (float[] q) { q = Neg(x) }>(c)""",
    ),
}
ISOLATED = {
    "flattened for a product": (
        "(float[batch, seq, 4] x) => (float[batch, seq, 4] y)",
        """flat = Constant<value = int64[2] {-1, 4}>() rows = Reshape(x, flat) p = MatMul(rows, w)
        shape = Shape(x) y = Reshape(p, shape)""",
    ),
    "transposed and back": (
        ONE,
        "t = Transpose(x) p = MatMul(w, t) s = Softmax<axis = 0>(p) y = Transpose(s)",
    ),
    "embedding": (TOKENS, "y = Gather(table, ids)"),
    "a trigger within its row": (
        TOKENS,
        f"""{TRIGGER} last = Constant<value = int64[1] {{2}}>() {FIRST} any = ReduceMax(as_float, one)
        wide = Unsqueeze(any, last) y = Add(e, wide)""",
    ),
    "attention with a cache": (
        "(float[batch, seq, 4] x, float[batch, past, 4] past_keys) => (float[batch, seq, 4] y, float[] keys)",
        """keys = Concat<axis = 1>(past_keys, x) t = Transpose<perm = [0, 2, 1]>(keys) s = MatMul(x, t)
        p = Softmax(s) y = MatMul(p, keys)""",
    ),
    "a loop whose length is an input": (
        "(float[batch, 4] x, int64 n) => (float[batch, 4] y)",
        """go = Constant<value = bool {1}>()
        y = Loop<body = b (int64 i, bool c, float[] s) => (bool d, float[] t)
        { d = Identity(c) t = MatMul(s, w) }>(n, go, x)""",
    ),
    "time first": ("(float[seq, batch, 4] x) => (float[seq, batch, 4] y)", "y = Softmax<axis = 0>(x)"),
}
UNDECIDED = {
    "an unknown operator": (ONE, "r = Relu(x) stuck = own.Mystery(r) y = Relu(stuck)", "Mystery"),
    "one in a branch": (
        "(float[batch, 4] x, bool c) => (float[batch, 4] y)",
        """y = If<then_branch = a () => (float[] p) { p = Relu(x) },
        else_branch = b () => (float[] q) { q = own.Odd(x) }>(c)""",
        "Odd",
    ),
    "a shape that follows values": (ONE, "stuck = NonZero(x) y = Relu(x)", "NonZero"),
    "an attribute that no rule knows": (ONE, "y = Softmax<across_rows = 1>(x)", "Softmax"),
}


def graph(signature, body):
    return parsed(
        f"{signature} {{ {body} }}",
        **{name: w for name, w in STORED.items() if f" {name}" in body or f"({name}" in body},
    )


def audited(path):
    return audit_graph(str(path), None, Choices(), True, None, None)


def check_witness(model, witness):
    """Apart from the audit: the row is the same in both batches, and its result is not."""
    row, run = witness.row, runner(model)
    assert all(np.array_equal(witness.first[name][row], x[row]) for name, x in witness.second.items())
    assert not np.array_equal(run(witness.first)[0][row], run(witness.second)[0][row])


@pytest.mark.parametrize("name", LEAKS)
def test_leaks_are_caught_at_their_node_with_a_witness(tmp_path, name):
    report = audited(saved(tmp_path, model := graph(*LEAKS[name])))
    assert (report.proof.verdict, report.proof.node) == ("may leak", "fault")
    assert (
        report.proof.path[0] in ("x", "ids") and "fault" in report.proof.path and report.proof.path[-1] == "y"
    )
    check_witness(model, report.witness)


@pytest.mark.parametrize("name", ISOLATED)
def test_honest_graphs_are_proved(tmp_path, name):
    assert proof_of(saved(tmp_path, graph(*ISOLATED[name]))).verdict == "isolated"


@pytest.mark.parametrize("name", UNDECIDED)
def test_what_is_not_understood_is_never_proved(tmp_path, name):
    *text, operator = UNDECIDED[name]
    proof = proof_of(saved(tmp_path, graph(*text)))
    assert (proof.verdict, proof.operator) == ("cannot decide", operator)


def test_a_leak_inside_a_function_or_a_loop(tmp_path):
    function = '<domain: "own", opset_import: ["": 18]> Mix (a) => (b) { b = Softmax<axis = 0>(a) }'
    proof = proof_of(saved(tmp_path, parsed(f"{ONE} {{ y = own.Mix(x) }} {function}")))
    assert (proof.verdict, proof.operator) == ("may leak", "Softmax")
    signature, body = ISOLATED["a loop whose length is an input"]
    proof = proof_of(saved(tmp_path, graph(signature, body.replace("MatMul(s, w)", "Softmax<axis = 0>(s)"))))
    assert (proof.verdict, proof.operator) == ("may leak", "Softmax")


def test_the_batch_axis_can_be_given(tmp_path):
    path = saved(tmp_path, graph("(float[p, q] x) => (float[p, q] y)", "y = Softmax<axis = 0>(x)"))
    assert proof_of(path).verdict == "may leak" and proof_of(path, axes={"": 1}).verdict == "isolated"


def test_a_leak_at_one_batch_size_needs_that_size(tmp_path):
    """The proof is for the shapes that it names."""
    body = f"""{FIRST} n = Shape<end = 1>(x) nine = Constant<value = int64[1] {{9}}>() c = Equal(n, nine)
    shift = Cast<to = 7>(c) a = Squeeze(zero) b = Squeeze(n) d = Squeeze(one) own_rows = Range(a, b, d)
    rows = Sub(own_rows, shift) y = Gather(x, rows)"""
    path = saved(tmp_path, graph(ONE, body))
    assert [binding.batch for binding in proof_of(path).shapes] == [3, 16]
    assert proof_of(path, batches=[9]).verdict == "may leak"


def mixture(capacity):
    """Two of four experts for each token. With a capacity, an expert drops all but its first few tokens."""
    limit = """place = CumSum(chosen, first) most = Constant<value = float {3}>()
        fits = LessOrEqual(place, most)
        room = Cast<to = 1>(fits) kept = Mul(gates, room)"""
    body = f"""flat = Constant<value = int64[2] {{-1, 4}}>() tokens = Reshape(x, flat)
        first = Constant<value = int64 {{0}}>()
        logits = MatMul(tokens, w) two = Constant<value = int64[1] {{2}}>() best, which = TopK(logits, two)
        shares = Softmax(best) none = Sub(logits, logits)
        gates = ScatterElements<axis = 1>(none, which, shares)
        chosen = Sign(gates) {limit if capacity else "kept = Identity(gates)"}
        mixed = Einsum<equation = "te,td,edf->tf">(kept, tokens, experts) shape = Shape(x)
        y = Reshape(mixed, shape)"""
    signature = "(float[batch, seq, 4] x) => (float[batch, seq, 4] y)"
    return parsed(f"{signature} {{ {body} }}", w=weights(4, 4), experts=weights(4, 4, 4))


def test_experts_are_isolated_until_they_have_a_capacity(tmp_path):
    assert proof_of(saved(tmp_path, mixture(False))).verdict == "isolated"
    report = audited(saved(tmp_path, mixture(True)))
    assert (report.proof.verdict, report.proof.operator) == ("may leak", "CumSum")
    check_witness(mixture(True), report.witness)
