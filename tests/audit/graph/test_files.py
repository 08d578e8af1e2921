"""Damaged, oversized and hostile files."""

import random

import onnx
import pytest

from isobatch import SetupError
from isobatch.audit.graph.binding import Choices
from isobatch.audit.graph.report import audit_graph
from isobatch.audit.graph.text import lines_of
from support.graphs import parsed, proof_of, saved, weights

ONE = "(float[batch, 4] x) => (float[batch, 4] y)"


def sound():
    body = """s = Shape(x) flat = Constant<value = int64[2] {-1, 2}>() r = Reshape(x, flat) p = MatMul(r, w)
        t = Softmax<axis = 1>(p) y = Reshape(t, s)"""
    return parsed(f"{ONE} {{ {body} }}", w=weights(2, 2))


def doubling(depth):
    head = '<domain: "own", opset_import: ["": 18, "own": 1]>'
    calls = (f"{head} F{i} (a) => (c) {{ b = own.F{i + 1}(a) c = own.F{i + 1}(b) }}" for i in range(depth))
    return parsed(f"{ONE} {{ y = own.F0(x) }} {' '.join(calls)} {head} F{depth} (a) => (c) {{ c = Relu(a) }}")


def lying():
    model = sound()
    model.graph.initializer[0].dims[:] = [1 << 20, 1 << 20]
    return model


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "no graph"),
        (b"version https://git-lfs.github.com/spec/v1\n", "not an ONNX model"),
        (sound().SerializeToString()[:100], "damaged"),
        (parsed(f"{ONE} {{ a = Relu(y) y = Add(a, x) }}"), "depends on its own result"),
        (parsed(f"{ONE} {{ y = Relu(ghost) }}"), "nothing makes 'ghost'"),
        (parsed(f"{ONE} {{ y = Softmax<axis = 0>(x) y = Relu(x) }}"), "defined twice"),
        (lying(), "less data than its shape"),
        (doubling(40), "more than 1,000,000 nodes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damaged_files_are_refused(tmp_path, data, message):
    (tmp_path / "m.onnx").write_bytes(data if isinstance(data, bytes) else data.SerializeToString())
    with pytest.raises(SetupError, match=message):
        proof_of(tmp_path / "m.onnx")


def test_an_oversized_file_is_refused_unread(tmp_path):
    with (tmp_path / "m.onnx").open("wb") as file:
        file.truncate(1 << 40)
    with pytest.raises(SetupError, match="holds at most"):
        proof_of(tmp_path / "m.onnx")


def test_a_huge_tensor_is_not_built(tmp_path):
    body = """n = Constant<value = int64 {99999999999}>() a = Constant<value = int64 {0}>()
        d = Constant<value = int64 {1}>() rows = Range(a, n, d) y = Gather(x, rows)"""
    assert proof_of(saved(tmp_path, parsed(f"{ONE} {{ {body} }}"))).verdict == "cannot decide"


def test_weights_beside_the_file_are_not_needed(tmp_path):
    onnx.save(sound(), tmp_path / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    (tmp_path / "m.data").unlink()
    assert proof_of(tmp_path / "m.onnx").verdict == "isolated"


def test_changed_bytes_give_a_verdict_or_a_refusal(tmp_path):
    draw, original, seen = random.Random(0), sound().SerializeToString(), set()
    for _ in range(1500):
        data = bytearray(original)
        for _ in range(draw.randint(1, 2)):
            data[draw.randrange(len(data))] = draw.choice([0, 1, 2, 255, draw.randrange(256)])
        (tmp_path / "m.onnx").write_bytes(data)
        try:
            report = audit_graph(str(tmp_path / "m.onnx"), None, Choices(), False, None, None)
            seen.add([*lines_of(report)][-1])
        except SetupError:
            seen.add("refused")
    assert seen == {"refused", "Verdict: isolated", "Verdict: may leak", "Verdict: cannot decide"}
