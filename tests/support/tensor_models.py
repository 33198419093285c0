"""In-memory tensor models, for testing the GPU back end without a server."""

import numpy as np
from onnx import TensorProto, helper

from framelane_server.graphs.inspection import get_signature
from framelane_server.model import Model, ModelInfo
from tests.support.model_directories import make_model

BOOL, FLOAT, INT64 = TensorProto.BOOL, TensorProto.FLOAT, TensorProto.INT64


def create_tensor_model(graph, max_batch_size=0, precision="fp32", **settings):
    inputs, outputs = get_signature(graph.graph)
    info = ModelInfo(name="plain", inputs=inputs, outputs=outputs, max_batch_size=max_batch_size)
    return Model(info=info, network=graph, precision=precision, **settings)


def create_dynamic_convolution_model(kernel, **settings):
    """A convolution without padding, whose batch size, height and width are dynamic."""
    weight = np.random.default_rng(0).normal(0, 1, (2, 3, kernel, kernel)).astype("f4")
    graph = make_model(
        [helper.make_node("Conv", ["x", "weight"], ["y"])],
        {"x": ("f4", ["N", 3, "H", "W"])},
        {"y": ("f4", ["N", 2, "h", "w"])},
        {"weight": weight},
    )
    return create_tensor_model(graph, **settings)


def create_counting_model(**settings):
    """Counts from its input to 500, so its output size is data-dependent."""
    make_value = helper.make_tensor_value_info
    body_nodes = [
        helper.make_node("Add", ["current", "one"], ["next"]),
        helper.make_node("Less", ["next", "end"], ["condition_out"]),
        helper.make_node("Identity", ["next"], ["scan_output"]),
    ]
    body = helper.make_graph(
        body_nodes,
        "step",
        [
            make_value("iteration", INT64, []),
            make_value("condition_in", BOOL, []),
            make_value("current", FLOAT, []),
        ],
        [
            make_value("condition_out", BOOL, []),
            make_value("next", FLOAT, []),
            make_value("scan_output", FLOAT, []),
        ],
    )
    loop = helper.make_node(
        "Loop", ["max_trip_count", "true", "x"], ["final", "counted"], body=body
    )
    weights = {
        "max_trip_count": np.int64(999),
        "true": np.True_,
        "one": np.float32(1),
        "end": np.float32(500),
    }
    graph = make_model([loop], {"x": ("f4", [])}, {"counted": ("f4", ["length"])}, weights)
    return create_tensor_model(graph, **settings)


def create_two_branch_model(**settings):
    """Two MatMul chains that can run concurrently, and a second input and output."""
    rng, nodes, weights = np.random.default_rng(0), [], {}
    for branch in ("left", "right"):
        for step, source in enumerate(["x", f"{branch}0/relu"]):
            name = f"{branch}{step}"
            weights[f"{name}/weight"] = rng.normal(0, 1 / 16, (256, 256)).astype("f4")
            nodes.append(helper.make_node("MatMul", [source, f"{name}/weight"], [name], name))
            nodes.append(helper.make_node("Relu", [name], [f"{name}/relu"]))
    nodes.append(helper.make_node("Add", ["left1/relu", "right1/relu"], ["sum"]))
    nodes.append(helper.make_node("Mul", ["counts", "counts"], ["squares"]))
    inputs = {"x": ("f4", ["N", 256]), "counts": ("i8", ["N", 1])}
    outputs = {"sum": ("f4", ["N", 256]), "squares": ("i8", ["N", 1])}
    return create_tensor_model(make_model(nodes, inputs, outputs, weights), **settings)
