"""Graphs that leak in onnxruntime, where a careless reading of ONNX would prove them isolated."""

import numpy as np
import onnxruntime
import pytest
from onnx import helper

from support.graphs import parsed, proof_of, saved, weights

ONE = "(float[batch, 4] x) => (float[batch, 4] y)"
# Each row gets the one that is `shift` further on.
ROTATED = """s = Shape(x) n = Gather(s, zero) r = Range(zero, n, one)
    t = Add(r, shift) j = Mod(t, n) y = Gather(x, j)"""
SUMMED = "axes = Constant<value_ints = [0]>() r = ReduceSum({}, axes) y = Add(x, r)"
WHOLE = {"zero": np.int64(0), "one": np.int64(1)}
X, F = weights(3, 4), np.float32


def misdeclared():
    body = f"h = Relu(x) q = Shape(h) v = Gather(q, zero) k = Equal(v, odd) shift = Cast<to = 7>(k) {ROTATED}"
    model = parsed(f"{ONE} {{ {body} }}", odd=np.int64(77), **WHOLE)
    model.graph.value_info.append(helper.make_tensor_value_info("h", 1, [77, 4]))
    return model


TRICKS = {
    "a backward slice": (
        parsed(f"{ONE} {{ h = Slice(x, a, b, z, a) {SUMMED.format('h')} }}", a=[-1], b=[2**63 - 1], z=[0]),
        {},
    ),
    "an input with a default": (
        parsed(
            f"(float[batch, 4] x, float[batch, 4] h) => (float[batch, 4] y) {{ {SUMMED.format('h')} }}",
            h=np.zeros((1, 4), F),
        ),
        {"h": X},
    ),
    "a width that is called n": (
        parsed(f"(float[rows, n] x) => (float[rows, n] y) {{ {SUMMED.format('x')} }}"),
        {},
    ),
    "a range that rounds": (
        parsed(
            f"""{ONE} {{ u = Range(a, b, c) e = Gather(u, i) k = Less(e, m)
            shift = Cast<to = 7>(k) {ROTATED} }}""",
            **{"a": F(0), "b": F(3.05), "c": F(0.1), "i": [30], "m": F(3)} | WHOLE,
        ),
        {},
    ),
    "a sum that rounds": (
        parsed(
            f"{ONE} {{ u = ReduceSum(a) shift = Sub(b, u) {ROTATED} }}", a=[2**53, 1], b=[2**53 + 1], **WHOLE
        ),
        {},
    ),
    "a false shape": (misdeclared(), {}),
    "a mask that fits only without a past": (
        parsed(
            """(float[batch, seq] x, float[batch, past_seq] past, float[batch, seq] mask)
            => (float[batch, k] y)
            { r = ReduceSum(past, z) p = Add(past, r) c = Concat<axis = 1>(p, x) y = Mul(c, mask) }""",
            z=[0],
        ),
        {"past": X, "mask": weights(3, 8)},
    ),
}


@pytest.mark.parametrize("name", TRICKS)
def test_it_is_not_proved(tmp_path, name):
    model, more = TRICKS[name]
    session, calm = onnxruntime.InferenceSession(model.SerializeToString()), {"x": X} | more
    loud = {key: np.concatenate([value[:1], value[1:] + 9]) for key, value in calm.items()}
    assert not np.array_equal(session.run(None, calm)[0][0], session.run(None, loud)[0][0])
    assert proof_of(saved(tmp_path, model)).verdict != "isolated"


def test_control_without_a_shift_it_is(tmp_path):
    model = parsed(f"{ONE} {{ shift = ReduceSum(a) {ROTATED} }}", a=[5, -5], **WHOLE)
    assert proof_of(saved(tmp_path, model)).verdict == "isolated"
