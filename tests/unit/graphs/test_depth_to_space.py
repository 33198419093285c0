"""The replacement of transposed convolutions."""

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

from framelane_server.graphs.depth_to_space import replace_transposed_convolutions
from tests.support.model_directories import make_model, run_graph


def generate_noise(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def create_graph(kernel, has_bias=True, **attributes):
    weights = {"w": generate_noise(4, 4, *kernel)} | ({"b": generate_noise(4)} if has_bias else {})
    nodes = [
        make_node("ConvTranspose", [source, *weights], [target], **attributes)
        for source, target in (("x", "middle"), ("middle", "y"))
    ]
    inputs, outputs = {"x": ("float32", ["N", 4, 3, 2])}, {"y": ("float32", ["N", 4, "H", "W"])}
    return make_model(nodes, inputs, outputs, weights)


@pytest.mark.parametrize(("size", "has_bias"), [(2, True), (3, False), (4, True)])
def test_the_replacement_computes_the_same_outputs(size, has_bias):
    graph = create_graph((size, size), has_bias, strides=[size, size], pads=[0] * 4)
    rewritten, inputs = replace_transposed_convolutions(graph), generate_noise(2, 4, 3, 2)
    onnx.checker.check_model(rewritten, full_check=True)
    assert [node.op_type for node in rewritten.graph.node] == ["Conv", "DepthToSpace"] * 2
    np.testing.assert_allclose(run_graph(rewritten, inputs), run_graph(graph, inputs), atol=1e-5)


@pytest.mark.parametrize(
    ("kernel", "attributes"),
    [
        ((3, 3), {"strides": [2, 2]}),
        ((2, 4), {"strides": [2, 4]}),
        ((2, 2), {}),
        ((2, 2), {"strides": [2, 2], "pads": [1, 0, 0, 0]}),
        ((2, 2), {"strides": [2, 2], "output_padding": [1, 1]}),
        ((2, 2), {"strides": [2, 2], "dilations": [2, 2]}),
        ((2, 2), {"strides": [2, 2], "group": 2}),
    ],
)
def test_other_transposed_convolutions_are_kept(kernel, attributes):
    graph = create_graph(kernel, **attributes)
    assert replace_transposed_convolutions(graph) is graph
