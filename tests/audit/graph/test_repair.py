"""Dynamic quantisation: the leak, and `--fix`."""

import json

import numpy as np
import onnx
import pytest

from isobatch.audit.graph.binding import Choices
from isobatch.audit.graph.report import audit_graph
from support import batches
from support.graphs import parsed, runner, saved, weights

ROUND_TRIP = """(float[batch, 2] x) => (float[batch, 2] y)
    { q, scale, zero = DynamicQuantizeLinear(x) y = DequantizeLinear(q, scale, zero) }"""
QUANTISED = "q, scale, zero = DynamicQuantizeLinear(x)"
SCALED = "f = Cast<to = 1>(sums) both = Mul(scale, step) y = Mul(f, both)"
PRODUCTS = {
    "plain": ("batch, 5, 8", (8, 6), f"{QUANTISED} sums = MatMulInteger(q, w, zero) {SCALED}"),
    "fused": ("batch, 5, 8", (8, 6), "y = com.microsoft.DynamicQuantizeMatMul(x, w, step)"),
    "to float": (
        "batch, 8",
        (8, 6),
        f"{QUANTISED} y = com.microsoft.MatMulIntegerToFloat(q, w, scale, step, zero)",
    ),
    "convolution": (
        "batch, 2, 6, 6",
        (3, 2, 3, 3),
        f"{QUANTISED} sums = ConvInteger<pads = [1, 1, 1, 1]>(q, w, zero) {SCALED}",
    ),
}


def fixed(folder, model):
    report = audit_graph(str(saved(folder, model)), None, Choices(), True, None, folder / "fixed.onnx")
    assert (report.proof.verdict, report.verdict) == ("may leak", "isolated")
    return runner(onnx.load(folder / "fixed.onnx"))


def test_a_neighbour_moves_a_quarter_until_the_fix(tmp_path):
    calm, loud = ({"x": np.array([[0.25, 1], [0, other]], np.float32)} for other in (1, 100))
    before, after = runner(parsed(ROUND_TRIP)), fixed(tmp_path, parsed(ROUND_TRIP))
    assert [round(float(before(batch)[0][0, 0]), 3) for batch in (calm, loud)] == [0.251, 0.392]
    assert after(calm)[0][0].tobytes() == after(loud)[0][0].tobytes()
    assert after(calm)[0][0] == pytest.approx([0.25, 1], abs=0.004)


@pytest.mark.parametrize("name", PRODUCTS)
def test_products_keep_their_meaning(tmp_path, name):
    dims, shape, body = PRODUCTS[name]
    stored = {"w": np.abs(20 * weights(*shape)).astype(np.uint8), "step": np.float32(0.05)}
    model = parsed(f"(float[{dims}] x) => (float[] y) {{ {body} }}", **stored)
    x = weights(3, *map(int, dims.split(",")[1:]))
    x[2] = 0
    before, after = runner(model), fixed(tmp_path, model)
    assert np.abs(after({"x": x})[0] - before({"x": x})[0]).max() < 0.03 * np.abs(before({"x": x})[0]).max()
    assert np.array_equal(after({"x": x})[0][:1], after({"x": x[:1]})[0])


def test_nothing_is_written_if_another_leak_remains(tmp_path):
    model = parsed(
        ROUND_TRIP.replace(
            "y = DequantizeLinear(q, scale, zero)",
            "d = DequantizeLinear(q, scale, zero) y = Softmax<axis = 0>(d)",
        )
    )
    report = audit_graph(str(saved(tmp_path, model)), None, Choices(), True, None, tmp_path / "fixed.onnx")
    assert (report.verdict, report.fix.proof.operator) == ("may leak", "Softmax")
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]


def test_the_command(tmp_path):
    saved(tmp_path, parsed(ROUND_TRIP))
    done = batches.isobatch("audit", "graph", "model.onnx", "--json", "--witness", "w.npz", cwd=tmp_path)
    report = json.loads(done.stdout)
    assert (done.returncode, report["verdict"], report["operator"]) == (
        3,
        "may leak",
        "DynamicQuantizeLinear",
    )
    assert np.load(tmp_path / "w.npz")["first/x"].tolist() == report["witness"]["first"]["x"]
    done = batches.isobatch("audit", "graph", "model.onnx", "--fix", "fixed.onnx", cwd=tmp_path)
    assert done.returncode == 0 and done.stdout.endswith("Verdict on fixed.onnx: isolated\n")
    done = batches.isobatch("audit", "graph", "model.onnx", "--fix", "model.onnx", cwd=tmp_path)
    assert done.returncode == 2 and "would replace the model" in done.stderr
