"""Small ONNX graphs, written as text or from one node."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from isobatch.audit.graph.binding import Choices
from isobatch.audit.graph.loading import read_model
from isobatch.audit.graph.proof import prove


def parsed(text, opset=18, **weights):
    """In ONNX's own syntax. Each node is named after its first output."""
    head = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1, "own": 1]>'
    model = onnx.parser.parse_model(f"{head} g {text}")
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(w), name) for name, w in weights.items()
    )
    for node in model.graph.node:
        node.name = node.output[0]
    return model


def saved(folder, model, name="model.onnx"):
    onnx.save(model, folder / name)
    return folder / name


def proof_of(path, **choices):
    return prove(read_model(str(path), path), Choices(**choices))


def runner(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda feeds: session.run(None, feeds)


def weights(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def info(name, value):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)
