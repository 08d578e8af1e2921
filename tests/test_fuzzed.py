"""Inputs that once broke a parser, and a check that the harnesses in fuzz/ still fit the product."""

import importlib
import json
import socket
import struct
import time
from itertools import islice
from multiprocessing.connection import Connection
from pathlib import Path
from types import SimpleNamespace

import pytest
from onnx import TensorProto

from isobatch.audit.graph.binding import Choices
from isobatch.audit.graph.report import audit_graph
from isobatch.checkpoint.safetensors import read_header
from isobatch.errors import PlacementError, SetupError
from isobatch.files.places import Place
from isobatch.files.reading import Reading
from isobatch.files.tables import Tables
from isobatch.jobs.inputs.table_source import TableFile
from isobatch.jobs.inputs.table_spec import TableSpec
from isobatch.jobs.journal import records
from isobatch.jobs.journal.manifest import read_manifest
from isobatch.jobs.journal.store import local_store
from isobatch.jobs.packing.probe import Probe
from isobatch.transport import rendezvous
from support.graphs import parsed, proof_of, saved

FUZZ = Path(__file__).parents[1] / "fuzz"


@pytest.fixture
def target(monkeypatch):
    monkeypatch.syspath_prepend(FUZZ)
    return lambda name: importlib.import_module(f"targets.{name}")


@pytest.mark.parametrize("name", sorted(path.stem for path in FUZZ.glob("targets/[!_]*.py")))
def test_a_harness_passes_its_first_seeds(target, name, tmp_path):
    for number, seed in enumerate(islice(target(name).seeds(tmp_path), 6)):
        (folder := tmp_path / str(number)).mkdir()
        target(name).check(seed, folder)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("answers", b'PLAIN think\n{"input":"a","max_output_tokens":2,"min_tokens":%d}\n' % 2**64),
        (
            "ranks",
            b'{"type":"Turn","rows":[],"job":{"type":"TableJob","spec":{"prompt":"{a}","schema":"x"},'
            b'"seed":0,"conventions":{}}}',
        ),
        ("quantised", b'[null,1,32,{"weight":["I8",[1,32]],"SCB":["F32",[1,0]]}]'),
        (
            "quantised",
            b'[{"quant_method":"awq","group_size":%d},8,32,{"qweight":["I32",[32,1]],' % 2**64
            + b'"scales":["F16",[1,8]],"qzeros":["I32",[1,1]]}]',
        ),
        (
            "quantised",
            b'[{"quant_method":"awq","group_size":1},1,1,{"qweight":["I32",[1,1]],'
            b'"scales":["F16",[1,1]],"qzeros":["I32",[1,1]]}]',
        ),
        ("transport", b"2\n[]"),
        ("transport", b'2\n["\\u0000",["::1",-426],"\\u0000"]'),
        ("transport", b'2\n["\\u0000",["a..b",1],"\\u0000"]'),
        ("transport", b"o" + struct.pack("<QH", 2**63, 30000)),
        ("transport", b"o" + struct.pack("<QH", 0, 0)),
        ("weights", b'trailer\n{"a":' + b"[" * 2000),
        ("weights", b'header\n{"a":{"dtype":"F32","shape":[0,2],"data_offsets":[0,0]}}'),
        ("weights", b'header\n{"a":{"dtype":"F32","shape":[1000000000000000,0],"data_offsets":[0,0]}}'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_input_that_broke_a_harness(target, name, data, tmp_path):
    target(name).check(data, tmp_path)


@pytest.mark.parametrize(
    ("said", "cause"),
    [
        (b"\0\0\0\0", "rank 1 sent a message that cannot be read"),
        (b'\0\0\0\4"/a"', "claims to listen at '/a'"),
        (b"\xff" * 12, "bad message length"),
    ],
)
def test_a_rank_that_talks_nonsense(said, cause, monkeypatch):
    ours, theirs = socket.socketpair()
    with theirs, Connection(ours.detach()) as control:
        theirs.sendall(said)
        monkeypatch.setattr(rendezvous, "_mesh", lambda *_: rendezvous.Mesh(0, 2, {}, {1: control}))
        with pytest.raises(PlacementError, match=cause):
            rendezvous.gather(SimpleNamespace(address="\0a", admit=lambda *_: {}), 2, 1, b"")


@pytest.mark.parametrize(
    ("shape", "offsets", "cause"),
    [([2], [4, 12], "the tensors a and b overlap"), ([2**40, 2**40, 0], [8, 8], "tensor b has the shape")],
)
def test_a_header_that_cannot_be_true(shape, offsets, cause, tmp_path):
    entries = {"a": ([2], [0, 8]), "b": (shape, offsets)}
    header = json.dumps({n: {"dtype": "F32", "shape": s, "data_offsets": o} for n, (s, o) in entries.items()})
    (path := tmp_path / "model").write_bytes(struct.pack("<Q", len(header)) + header.encode() + bytes(16))
    with pytest.raises(SetupError, match=cause):
        read_header(path)


@pytest.mark.parametrize("name", ["model", "revision", "written"])
def test_a_setting_of_another_type_in_the_manifest(name, tmp_path):
    store = local_store(Place(str(tmp_path / "out.jsonl")), True)
    store.manifest.write_text(
        json.dumps({"version": 1, "fingerprint": "", "parts": {}, "settings": {name: 1}})
    )
    with pytest.raises(SetupError, match=rf"Cannot read .*manifest.json: .*{name}"):
        read_manifest(store)


@pytest.mark.parametrize("answer", [{}, {"output": ["y"]}])
def test_an_edited_label_is_read_with_its_line_and_not_when_it_is_counted(answer):
    def outcome(answer):
        choice = {"finish_reason": "stop", "probabilities": {"y": 1}} | answer
        body = {"place": "row 1", "choices": [choice], "usage": {"prompt_tokens": 1, "completion_tokens": 1}}
        record = {"id": f"batch_req_{'0' * 32}", "custom_id": "a", "response": {"body": body}, "error": None}
        return records.read_outcome(json.dumps(record).encode() + b"\n")

    assert outcome({"output": "y"}).label == "y" and outcome(answer) is None


@pytest.mark.parametrize("checksum", [{}, {"request_id": f"req_{'0' * 32}"}])
def test_a_record_without_a_checksum_is_not_intact(checksum):
    record = {"id": f"batch_req_{'0' * 32}_1", "error": {"code": "a", "message": "No.", "line": 1} | checksum}
    assert not records.is_intact(json.dumps(record).encode())
    assert records.is_intact(json.dumps(records.sealed(record)).encode())


@pytest.mark.parametrize(
    ("question", "answer", "fits"),
    [
        ({"labels": ("y", "n")}, {"probabilities": {"y": 0.25, "n": 0.75}}, True),
        ({"labels": ("y", "n")}, {"probabilities": {"y": 0.25, "n": 0.75}, "label_mass": None}, False),
        ({"labels": ("y", "n")}, {}, False),
        ({"labels": ("y", "n")}, {"probabilities": {"y": "a", "n": 1}}, False),
        ({"labels": ("y", "n")}, {"probabilities": {"yes": 1}}, False),
        ({}, {"output": [1]}, False),
        ({"embed": True}, {"output": "AACAPw=="}, True),
        ({"embed": True}, {"output": "some text"}, False),
    ],
)
def test_a_sealed_record_must_answer_this_question(question, answer, fits, tmp_path):
    (path := tmp_path / "in.csv").write_text("text\na\n")
    source = TableFile(Place(str(path)), TableSpec(prompt="{text}", **question), Reading())
    choice = (
        {"output": "y", "finish_reason": "stop"}
        | ({"label_mass": 1.0} if "labels" in question else {})
        | answer
    )
    record = records.success(next(source.rows()), {"choices": [choice]})
    assert source.trusts(json.dumps(record).encode()) == fits


def test_a_probe_that_was_saved_again_with_sorted_keys_is_the_same():
    text = (Path(__file__).parent / "jobs/format_1_packed/probe.json").read_text().strip()
    assert Probe.of(json.dumps(json.loads(text), sort_keys=True)).text() == text


@pytest.mark.parametrize(
    ("text", "columns", "rows"),
    [("a," * 20_000 + "text\n1\n", 20_001, 1), ("text,b\n" + 'a","\n' * 8000, 2, 8000)],
    ids=["equal names", "open quotes"],
)
def test_a_table_is_not_read_in_quadratic_time(text, columns, rows, tmp_path):
    (path := tmp_path / "in.csv").write_text(text)
    started = time.thread_time()
    tables = Tables(Place(str(path)), ["text"], Reading())
    assert (len(tables.columns), len(list(tables.rows()))) == (columns, rows)
    assert time.thread_time() - started < 3


def test_names_in_a_graph_that_are_not_text(tmp_path):
    model = parsed("(float[batch,4] x, float[batch] in_Q) => (float[batch,4] y) {y = Relu(x)}", w=[1.0])
    model.graph.initializer[0].data_location = TensorProto.EXTERNAL
    model.graph.initializer[0].external_data.add(key="location", value="file_Q")
    for name in (b"in_", b"file_"):
        (path := tmp_path / "model.onnx").write_bytes(
            model.SerializeToString().replace(name + b"Q", name + b"\xff")
        )
        with pytest.raises(SetupError, match=r"is damaged.*not text"):
            proof_of(path)


def test_an_operator_that_its_opset_lacks(tmp_path):
    model = parsed("(float[batch,4] x) => (float y) {y = Resize(x, s)}", 7, s=[1.0, 2.0])
    assert "No schema" in proof_of(saved(tmp_path, model)).reason


def test_the_diagonal_of_an_empty_axis_and_a_full_one(tmp_path):
    model = parsed('(float[batch,0,4] x) => (float y) {y = Einsum<equation="bii->ib">(x)}')
    assert "[3, 0, 4] has no diagonal bii" in proof_of(saved(tmp_path, model)).reason


@pytest.mark.parametrize(("inputs", "cause"), [(1, f"{2**40:,} elements"), (2**40, "of its 1 inputs")])
def test_a_scan_that_is_too_large_is_not_begun(inputs, cause, tmp_path):
    body = "body = g (float[?] a) => (float[?] b) {b = Neg(a)}"
    node = f"y = Scan<num_scan_inputs = {inputs}, scan_input_axes = [1], {body}>(x)"
    proof = proof_of(saved(tmp_path, parsed(f"(float[batch,{2**40}] x) => (float y) {{{node}}}")))
    assert proof.verdict == "cannot decide" and cause in proof.reason


def test_moved_rows_beside_an_axis_too_long_to_write_out(tmp_path):
    nodes = "a = Slice(x, back, end, zero, back) b = Unsqueeze(a, two) c = Expand(b, long) y = Identity(c)"
    constants = {"back": [-1], "end": [-99], "zero": [0], "two": [2], "long": [3 << 40]}
    proof = proof_of(saved(tmp_path, parsed(f"(float[batch,4] x) => (float y) {{{nodes}}}", **constants)))
    assert (proof.verdict, proof.node) == ("may leak", "a")


@pytest.mark.parametrize(
    "nodes",
    [
        "y, s, z = DynamicQuantizeLinear()",
        "y, s, z, more = DynamicQuantizeLinear(x)",
        "q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q)",
        "q, s, z = DynamicQuantizeLinear(x) y = MatMulInteger(q)",
        "q, s, z = DynamicQuantizeLinear(x) y = ConvInteger(q)",
    ],
)
def test_repairing_a_node_with_the_wrong_number_of_ends(nodes, tmp_path):
    path = saved(tmp_path, parsed(f"(float[batch,4] x) => (float y) {{{nodes}}}"))
    report = audit_graph(str(path), None, Choices(), False, None, tmp_path / "fixed.onnx")
    assert (report.fix.proof.verdict, report.fix.path) == ("cannot decide", None)
