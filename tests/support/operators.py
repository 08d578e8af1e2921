"""At least one use of each operator that has a rule. An input is a way to draw values, or else a constant."""

from dataclasses import dataclass

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper


@dataclass
class Drawn:
    shape: tuple
    dtype: type = np.float32
    low: float = -2
    high: float = 2

    def draw(self, rng):
        if np.dtype(self.dtype).kind == "f":
            return np.asarray(rng.uniform(self.low, self.high, self.shape), self.dtype)
        return np.asarray(rng.integers(self.low, self.high, self.shape)).astype(self.dtype)


@dataclass
class Case:
    name: str
    inputs: tuple
    outputs: int
    opset: int
    attributes: dict


CASES = []


def case(names, *inputs, outputs=1, opset=21, **attributes):
    CASES.extend(Case(name, inputs, outputs, opset, attributes) for name in names.split())


def f(*shape):
    return Drawn(shape)


def positive(*shape):
    return Drawn(shape, low=0.05, high=0.9)


def index(limit, *shape, dtype=np.int64, low=0):
    return Drawn(shape, dtype, low, limit)


def u8(*shape):
    return index(120, *shape, dtype=np.uint8)


def i32(limit, *shape, low=0):
    return index(limit, *shape, dtype=np.int32, low=low)


def flag(*shape):
    return index(2, *shape, dtype=np.bool_)


def ints(*values):
    return np.array(values, np.int64)


def floats(*values):
    return np.array(values, np.float32)


def body(text):
    return onnx.parser.parse_graph(f"body {text}")


X, IMAGE, TIME = f(3, 4, 5), f(3, 4, 7, 6), f(5, 3, 4)
SCALE = Drawn((), low=0.02, high=0.05)
Q = SCALE, u8()  # A scale and a zero point.
WIDE = np.array(2, np.float32), np.array(128, np.uint8)

case("Abs Asinh Atan Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid HardSwish LeakyRelu Mish Neg", X)
case("Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Tan Tanh ThresholdedRelu", X)
case("Identity IsInf IsNaN ms.Gelu ms.QuickGelu Flatten Transpose Shape Size Trilu", X)
case("Swish", X, opset=24)
case("Acos Asin Atanh Log Sqrt", positive(3, 4))
case("Acosh", Drawn((3, 4), low=1, high=3))
case("Add Div Equal Greater GreaterOrEqual Less LessOrEqual Mul Sub", f(3, 1, 5), f(4, 1))
case("Div Mod", index(9, 3, 4, low=-9), index(4, 4, low=1))
case("Max Mean Min Sum", f(3, 1, 5), f(4, 1), f(5))
case("Pow", positive(3, 4), f(4))
case("PRelu ms.BiasGelu ms.FastGelu", X, f(5))
case("And Or Xor", flag(3, 1), flag(4))
case("Not", flag(3, 4))
case("BitwiseAnd BitwiseOr BitwiseXor", u8(3, 1), u8(4))
case("BitwiseNot", u8(3, 4))
case("BitShift", u8(3, 4), index(3, 4, dtype=np.uint8), direction="RIGHT")
case("Clip", X, f(), positive())
case("Trilu", X, index(3), upper=0)
case("Cast", X, to=TensorProto.INT64)
case("CastLike", X, ints(1))
case("Where", flag(3, 1, 5), f(4, 1), X)
case("Where", np.eye(4, dtype=bool), f(3, 1, 4), f(4, 1))
case("Dropout", X, outputs=2)
case("Dropout", X, np.float32(0.5), np.array(True), outputs=2, seed=1)
case("Bernoulli", positive(3, 4), seed=1.0)
case("Multinomial", f(3, 4), sample_size=6, seed=1.0)
case("RandomNormal RandomUniform", shape=[3, 4], seed=1.0)
case("RandomNormalLike RandomUniformLike", X, seed=1.0)
case("EyeLike", f(3, 4), k=1)

case("QuantizeLinear ms.QuantizeLinear", X, *Q)
case("QuantizeLinear", X, positive(3), u8(3), axis=0)
case("DequantizeLinear ms.DequantizeLinear", u8(3, 4, 4), positive(4), u8(4), axis=1)
case("DequantizeLinear", u8(3, 8), positive(3, 2), axis=1, block_size=4)
case("DynamicQuantizeLinear", f(2, 3), outputs=3)
case("ms.QLinearAdd ms.QLinearMul", u8(3, 1), *Q, u8(4), *Q, *Q)
case("ms.QLinearLeakyRelu ms.QLinearSigmoid", u8(3, 4), *Q, *Q)
case("ms.QLinearSoftmax", u8(3, 4, 2), np.float32(0.05), u8(), np.float32(1 / 256), u8(), axis=1, opset_=13)
case("ms.QLinearSoftmax", u8(3, 4, 2), np.float32(0.05), u8(), np.float32(1 / 256), u8(), axis=1, opset_=11)
case("ms.QLinearConcat", *Q, u8(3, 2), *Q, u8(3, 4), *Q, axis=1)

case("Constant", value=numpy_helper.from_array(floats(1, 2)))
case("Constant", value_ints=[4, 5])
case("ConstantOfShape", ints(3, 2), value=numpy_helper.from_array(ints(7)))
case("Range", *map(np.int64, (9, -2, -3)))
case("Range", *map(np.float32, (0, 2, 0.3)))
case("Shape", X, start=-2, end=9)

for shape in ((12, 5), (0, -1), (2, 6, 1, 5), (5, 4, 3), (1, 3, 20, 1)):
    case("Reshape", X, ints(*shape))
case("Flatten", X, axis=-1)
case("Squeeze", f(3, 1, 4, 1))
case("Squeeze", f(3, 1, 4, 1), ints(-1))
case("Unsqueeze", X, ints(-1, 1))
case("Unsqueeze", X, axes=[0], opset=11)
case("Transpose", X, perm=[1, 2, 0])
case("Expand", f(3, 1), ints(2, 1, 4))
case("Tile", X, ints(2, 1, 3))
case("Concat", X, f(3, 2, 5), np.ones((3, 1, 5), np.float32), f(3, 0, 5), axis=-2)
case("Split", X, outputs=2, axis=2, num_outputs=2)
case("Split", X, ints(1, 2), outputs=2)
case("Slice", X, ints(1, -1), ints(9, -9), ints(0, -1), ints(1, -2))
case("Slice", X, ints(-9), ints(-99), ints(0), ints(-1))
case("Slice", X, starts=[1], ends=[-1], axes=[1], opset=9)
case("Pad", X, ints(1, 0, -1, -1, 2, 1), f())
case("Pad", X, pads=[1, 0, 0, 0, 0, 2], opset=10)
for mode in ("reflect", "edge", "wrap"):
    case("Pad", X, ints(1, 2, 1, 0), None, ints(0, -1), mode=mode)
case("DepthToSpace", IMAGE, blocksize=2, mode="CRD")
case("SpaceToDepth", f(3, 2, 4, 6), blocksize=2)

for axis in (0, 1, -1):
    for indices in (index(3, 2, 6, low=-3), ints([2, -1], [0, 0]), np.int64(1)):
        case("Gather", X, indices, axis=axis)
    for indices in (index(3, 2, 3, 4, low=-3), np.arange(24).reshape(2, 3, 4) % 3 - 1):
        case("GatherElements", X, indices, axis=axis)
        case("ScatterElements", X, indices, f(2, 3, 4), axis=axis)
        case("ScatterElements", X, indices, f(2, 3, 4), axis=axis, reduction="add")
    case("OneHot", index(4, 3, 2), np.int64(4), f(2), axis=axis)
    case("ArgMax ArgMin", X, axis=axis, keepdims=axis % 2)
    case("TopK", X, ints(2), axis=axis, outputs=2)
    case("Hardmax LogSoftmax Softmax LpNormalization", X, axis=axis)
    case("Hardmax LogSoftmax Softmax", X, axis=axis, opset=11)
    case("CumSum CumProd", X, np.int64(axis), reverse=axis % 2, exclusive=int(axis < 0), opset=26)
    case("LayerNormalization", X, f(*X.shape[axis:]), f(*X.shape[axis:]), axis=axis, outputs=3)
    case("RMSNormalization", X, f(*X.shape[axis:]), axis=axis, opset=23)
    case("SimplifiedLayerNormalization", X, f(*X.shape[axis:]), axis=axis, opset=14)
case("Scatter", X, index(3, 2, 4, 5), f(2, 4, 5), opset=10)
case("GatherND", X, index(3, 6, 2))
case("GatherND", X, index(4, 3, 2, 1), batch_dims=1)
case("GatherND", X, ints([0, 1], [2, -1]))
for indices in (index(3, 4, 2), ints([0, 1], [2, 3], [0, 1], [-1, 0])):
    case("ScatterND", X, indices, f(4, 5), reduction="add")
case("ScatterND", X, index(3, 1), f(4, 5))
case("TensorScatter", f(3, 2, 6, 4), f(3, 2, 2, 4), index(4, 3), opset=24)
case("ReverseSequence", TIME, index(6, 3, low=1))
TABLE = np.arange(96, dtype=np.uint8).reshape(6, 16)
case("ms.GatherBlockQuantized", TABLE, index(6, 3, 2), f(6, 2), bits=4, block_size=16, quantize_axis=1)

REDUCTIONS = "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd"
for names in (REDUCTIONS, "ReduceSum ReduceSumSquare"):
    case(names, positive(3, 4, 2), ints(0, -1), keepdims=0)
    case(names, positive(3, 4, 2), axes=[1], opset=11)
    case(names, positive(2, 2))
case("ReduceSum", X, ints(), noop_with_empty_axes=1)
case("MeanVarianceNormalization", IMAGE)
case("MeanVarianceNormalization", IMAGE, axes=[1, 3])
case("InstanceNormalization", IMAGE, f(4), f(4))
case("GroupNormalization", IMAGE, f(4), f(4), num_groups=2)
case("LRN", IMAGE, size=3, alpha=1.0)
case("BatchNormalization", X, f(4), f(4), f(4), positive(4))
case("BatchNormalization", X, f(4), f(4), f(4), positive(4), training_mode=1, outputs=3)
case("ms.SkipLayerNormalization", X, X, f(5), f(5), f(5), outputs=(0, 3))
case("ms.SkipSimplifiedLayerNormalization", X, f(4, 5), f(5), outputs=(0, 3))

for left, right in ((X, f(5, 2)), (f(2, 1, 4, 5), f(3, 5, 6)), (f(5), f(3, 5, 2)), (X, f(5)), (f(2), f(2))):
    case("MatMul", left, right)
case("ms.FusedMatMul", X, f(3, 2, 4), transA=1, transB=1)
case("Gemm", f(4, 3), f(5, 4), f(3, 1), transA=1, transB=1)
case("ms.FusedGemm", f(3, 4), f(4, 5), f(5), activation="Tanh")
case("ms.QGemm", u8(3, 4), *Q, u8(5, 4), *Q, i32(99, 3, 5), transB=1)
case("MatMulInteger", u8(3, 2, 4), u8(4, 5), u8(), u8(5))
case("QLinearMatMul", u8(3, 4), *Q, u8(4, 5), *Q, *Q)
case("ms.MatMulIntegerToFloat", u8(3, 2, 4), u8(4, 5), positive(3, 2, 1), positive(5), u8(), u8(5), f(5))
case("ms.DynamicQuantizeMatMul", f(3, 2), u8(2, 5), positive(5), u8(5), f(5))
case("ms.MatMulNBits", f(3, 2, 32), u8(5, 1, 16), f(5, 1), K=32, N=5, block_size=32, accuracy_level=4)
for equation, *operands in (
    ("bij,bjk->bki", X, f(3, 5, 2)),
    ("...ij,...kj", X, f(1, 2, 5)),
    ("bii->ib", f(3, 4, 4)),
    ("ij,jk,k", f(3, 4), f(4, 5), f(5)),
    ("bi,ci->", f(2, 2), f(1, 2)),
):
    case("Einsum", *operands, equation=equation)
case(
    "ms.MoE",
    f(3, 2, 8),
    f(6, 4),
    f(4, 16, 8),
    None,
    f(4, 8, 8),
    k=2,
    activation_type="swiglu",
    swiglu_fusion=1,
)
case(
    "ms.QMoE",
    *(f(6, 8), f(6, 4), u8(4, 16, 8), positive(4, 16), None, u8(4, 8, 8), positive(4, 8)),
    k=2,
    activation_type="swiglu",
    swiglu_fusion=1,
    expert_weight_bits=8,
)

case("Conv", IMAGE, f(6, 2, 3, 2), f(6), group=2, strides=[2, 1], pads=[1, 0, 1, 1], dilations=[1, 2])
case("Conv", X, f(2, 4, 2), auto_pad="SAME_UPPER", strides=[2])
case("ConvTranspose", IMAGE, f(4, 3, 3, 3), group=2, strides=[2, 2], output_padding=[1, 0])
case("ConvInteger", u8(3, 2, 5, 5), u8(4, 2, 3, 3), u8(), u8())
case("QLinearConv", u8(3, 2, 5, 5), *Q, u8(4, 2, 3, 3), *Q, *WIDE, i32(99, 4))
case("ms.FusedConv", IMAGE, f(2, 4, 1, 1), f(2), f(3, 2, 7, 6), activation="Tanh")
case("AveragePool LpPool", IMAGE, kernel_shape=[3, 2], strides=[2, 2], pads=[1, 1, 1, 1])
for opset in (12, 22):
    case("MaxPool", X, kernel_shape=[2], strides=[2], pads=[1, 1], ceil_mode=1, outputs=2, opset=opset)
case("GlobalAveragePool GlobalLpPool GlobalMaxPool", IMAGE)
for last in (0, 1):
    case("ms.QLinearAveragePool", u8(3, 4, 5, 6), *Q, *Q, kernel_shape=[2, 2], channels_last=last)
    case("ms.QLinearGlobalAveragePool", u8(3, 4, 5, 6), *Q, *Q, channels_last=last)
case("Resize", IMAGE, None, floats(1, 1, 2, 0.5), mode="linear")
case("Resize", IMAGE, None, floats(1.3, 1, 1, 2))
case("Resize", IMAGE, None, None, ints(3, 4, 9, 9), mode="cubic")
case("Resize", IMAGE, None, None, ints(5, 2), axes=[0, 3])
CROP = floats(1, 0, 0, 0, 0, 1, 1, 1)
case("Resize", IMAGE, CROP, None, ints(3, 4, 7, 5), coordinate_transformation_mode="tf_crop_and_resize")
case("Upsample", IMAGE, floats(1, 1, 2, 2), opset=9)
case("Upsample", IMAGE, scales=[1.0, 1.0, 2.0, 2.0], opset=7)
case("GridSample", IMAGE, f(3, 2, 5, 2))

LENGTHS, STATE = i32(6, 3, low=1), f(2, 3, 2)
for name, gates in (("RNN", 1), ("GRU", 3), ("LSTM", 4)):
    both = f(2, 2 * gates, 4), f(2, 2 * gates, 2), f(2, 4 * gates), LENGTHS, *[STATE] * (1 + gates // 4)
    case(name, TIME, *both, hidden_size=2, direction="bidirectional", outputs=2 + gates // 4)
WEIGHT_SCALE = np.full(1, 0.01, np.float32), np.zeros(1, np.uint8)
case(
    "ms.DynamicQuantizeLSTM",
    TIME,
    u8(1, 4, 8),
    u8(1, 2, 8),
    *[None] * 5,
    *WEIGHT_SCALE * 2,
    hidden_size=2,
    outputs=3,
)

TOKENS, PAST, ANGLES = f(3, 5, 16), f(3, 2, 4, 8), f(12, 4)
case("Attention", f(3, 4, 3, 8), f(3, 2, 3, 8), f(3, 2, 3, 6), f(3, 3), opset=23)
case(
    "Attention",
    TOKENS,
    TOKENS,
    TOKENS,
    f(3, 1, 5, 9),
    PAST,
    PAST,
    q_num_heads=2,
    kv_num_heads=2,
    opset=23,
    outputs=4,
)
case("Attention", PAST, PAST, PAST, None, None, None, index(5, 3, low=1), opset=24)
case(
    "ms.MultiHeadAttention",
    *[TOKENS] * 3,
    f(48),
    i32(2, 3, 9),
    f(3, 2, 5, 9),
    PAST,
    PAST,
    num_heads=2,
    outputs=3,
)
case("ms.MultiHeadAttention", TOKENS, PAST, PAST, None, i32(5, 3, low=1), f(1, 2, 5, 4), num_heads=2)
case("ms.Attention", TOKENS, f(16, 48), f(48), i32(2, 3, 9), f(2, 3, 2, 4, 8), num_heads=2, outputs=2)
case(
    "ms.Attention",
    TOKENS,
    f(16, 24),
    f(24),
    i32(5, 6, low=1),
    None,
    f(3, 2, 5, 5),
    num_heads=2,
    qkv_hidden_sizes=[4, 4, 16],
)
case("ms.QAttention", u8(3, 5, 4), u8(4, 24), f(24), SCALE, SCALE, i32(5, 3, low=1), u8(), u8(), num_heads=2)
GROUPED = {"num_heads": 4, "kv_num_heads": 2, "outputs": 3}
STEP, CACHE, TURNS = f(3, 1, 32), f(3, 2, 6, 16), f(12, 8)
case("ms.GroupQueryAttention", f(3, 1, 64), STEP, STEP, CACHE, CACHE, i32(6, 3), np.int32(7), **GROUPED)
FIRST = f(3, 5, 128), *[None] * 4, np.full(3, 4, np.int32), np.int32(5)
case("ms.GroupQueryAttention", *FIRST, TURNS, TURNS, index(7, 3, 5), do_rotary=1, **GROUPED)
case("RotaryEmbedding", PAST, ANGLES, ANGLES, index(12, 3, 4), opset=23)
case("RotaryEmbedding", TOKENS, f(3, 5, 4), f(3, 5, 4), num_heads=2, opset=23)
case("ms.RotaryEmbedding", TOKENS, index(12, 3, 5), ANGLES, ANGLES)
case("ms.RotaryEmbedding", PAST, index(4, 1), ANGLES, ANGLES)
IDS = i32(6, 3, 5)
case("ms.EmbedLayerNormalization", IDS, IDS, *[f(6, 4)] * 3, f(4), f(4), i32(2, 3, 5), IDS, outputs=3)

SUMMED = body("() => (float[3,4] y) { a = Constant<value_int=0>() y = CumSum(in1, a) }")
for condition in (flag(), np.array(True), np.array(False)):
    case(
        "If",
        condition,
        f(3, 4),
        then_branch=SUMMED,
        else_branch=body("() => (float[3,4] z) { z = Neg(in1) }"),
    )
ROLL = "k = Constant<value_ints=[1, 2, 3, 4, 0]>() next = Gather(state, k)"
TURN = "(int64 i, bool go, float[5] state) => (bool more, float[5] next"
case(
    "Loop",
    np.int64(2),
    np.array(True),
    f(5),
    outputs=2,
    body=body(f"{TURN}, float s) {{ more = Identity(go) {ROLL} s = Gather(state, i) }}"),
)
case("Loop", index(4), flag(), f(5), body=body(f"{TURN}) {{ more = Identity(go) {ROLL} }}"))
UNTIL = """z = Constant<value_int=0>() first = Gather(state, z) t = Constant<value_float=0.0>()
    more = Less(first, t)"""
case("Loop", np.int64(2), np.array(True), f(5), body=body(f"{TURN}) {{ {UNTIL} {ROLL} }}"))
ADD = body("(float[3] sum, float[3] x) => (float[3] next, float[3] y) { next = Add(sum, x) y = Neg(next) }")
for back in (0, 1):
    order = {
        "scan_input_directions": [back],
        "scan_output_directions": [1 - back],
        "scan_output_axes": [back],
    }
    case("Scan", f(3), f(3, 4), body=ADD, num_scan_inputs=1, scan_input_axes=[1], outputs=2, **order)
