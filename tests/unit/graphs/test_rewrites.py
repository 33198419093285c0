"""The space-to-depth and FP16 rewrites preserve a graph's outputs."""

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, numpy_helper
from onnx.helper import make_node

from framelane_server.graphs.fp16 import convert_to_fp16
from framelane_server.graphs.space_to_depth import apply_space_to_depth
from framelane_server.loaders.loader import load_model
from framelane_server.loaders.sources import ModelSource
from tests.support.model_directories import make_model, run_graph, write_tiny_resnet

IMAGE = {"x": ("float32", ["N", 3, 8, 8])}
FEATURES = {"y": ("float32", [None] * 4)}


def generate_noise(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def convert_to_blocks(images, stride):
    count, channels, height, width = images.shape
    depth = -(-channels * stride * stride // 8) * 8
    blocks = np.zeros((count, height // stride, width // stride, depth), images.dtype)
    for c, y, x in np.ndindex(channels, height, width):
        channel = (y % stride * stride + x % stride) * channels + c
        blocks[:, y // stride, x // stride, channel] = images[:, c, y, x]
    return blocks


def create_convolution(shape=(3, 8, 8), kernel=(3, 3), **attributes):
    weights = {
        "w": generate_noise(6, shape[0] // attributes.get("group", 1), *kernel),
        "b": generate_noise(6),
    }
    node = make_node("Conv", ["x", "w", "b"], ["y"], **attributes)
    return make_model([node], {"x": ("float32", ["N", *shape])}, FEATURES, weights)


def assert_equivalent_rewrite(graph, images):
    rewritten, stride = apply_space_to_depth(graph)
    onnx.checker.check_model(rewritten, full_check=True)
    blocks = convert_to_blocks(images, stride)
    sizes = [dim.dim_value for dim in rewritten.graph.input[0].type.tensor_type.shape.dim]
    assert sizes == [0, *blocks.shape[1:]]
    np.testing.assert_allclose(
        run_graph(rewritten, blocks), run_graph(graph, images), atol=1e-4, strict=True
    )


def get_input_types(model, op_type):
    """Returns the type of each input of the first `op_type` node."""
    graph = onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True).graph
    types = {v.name: v.type.tensor_type.elem_type for v in (*graph.input, *graph.value_info)}
    types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    node = next(node for node in graph.node if node.op_type == op_type)
    return [onnx.helper.tensor_dtype_to_np_dtype(types[name]).name for name in node.input if name]


def convert_and_verify(graph, images, *other_inputs):
    """Converts `graph` to FP16, and asserts that the result is valid and has close outputs."""
    converted = convert_to_fp16(graph)
    onnx.checker.check_model(converted, full_check=True)
    assert [value.name for value in converted.graph.input] == [v.name for v in graph.graph.input]
    fp16_images = images.astype(np.float16) if images.dtype == np.float32 else images
    expected = run_graph(graph, images, *other_inputs)
    np.testing.assert_allclose(
        run_graph(converted, fp16_images, *other_inputs),
        expected,
        atol=0.01 * np.abs(expected).max(),
        strict=True,
    )
    return converted


@pytest.fixture
def resnet(tmp_path):
    return load_model(ModelSource("tiny", str(write_tiny_resnet(tmp_path)))).network


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(
    channels=st.integers(1, 4),
    stride=st.integers(2, 5),
    kernel=st.tuples(st.integers(1, 8), st.integers(1, 8)),
    extra_blocks=st.tuples(st.integers(0, 2), st.integers(0, 2)),
    pads=st.lists(st.integers(0, 6), min_size=4, max_size=4),
)
def test_space_to_depth_preserves_outputs(channels, stride, kernel, extra_blocks, pads):
    sides = [
        (-(-k // stride) + extra) * stride for k, extra in zip(kernel, extra_blocks, strict=True)
    ]
    graph = create_convolution((channels, *sides), kernel, strides=[stride] * 2, pads=pads)
    assert_equivalent_rewrite(graph, generate_noise(2, channels, *sides))


@pytest.mark.parametrize(
    ("auto_pad", "pads"),
    [("VALID", [0, 0, 0, 0]), ("SAME_UPPER", [0, 1, 1, 2]), ("SAME_LOWER", [1, 2, 0, 1])],
)
def test_space_to_depth_makes_automatic_padding_explicit(auto_pad, pads):
    automatic = create_convolution(kernel=(3, 5), strides=[2, 2], auto_pad=auto_pad)
    assert apply_space_to_depth(automatic) == apply_space_to_depth(
        create_convolution(kernel=(3, 5), strides=[2, 2], pads=pads)
    )


def test_the_resnet_stem_gets_a_four_by_four_kernel(resnet):
    rewritten, stride = apply_space_to_depth(resnet)
    transpose, conv = rewritten.graph.node[:2]
    assert (stride, transpose.op_type) == (2, "Transpose")
    attributes = {attribute.name: attribute.ints for attribute in conv.attribute}
    assert attributes == {"kernel_shape": [4, 4], "pads": [2, 2, 1, 1]}
    assert len(rewritten.graph.initializer) == len(resnet.graph.initializer)


def test_space_to_depth_finds_weights_in_nodes_and_keeps_them_for_other_consumers():
    nodes = [
        make_node(
            "Constant", [], ["constant"], value=numpy_helper.from_array(generate_noise(3, 3, 2, 2))
        ),
        make_node("Identity", ["constant"], ["w"]),
        make_node("Conv", ["x", "w"], ["first"], strides=[2, 2]),
        make_node("Conv", ["first", "w"], ["y"]),
    ]
    assert_equivalent_rewrite(make_model(nodes, IMAGE, FEATURES), generate_noise(1, 3, 8, 8))


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"strides": [2, 4]},
        {"strides": [2, 2], "group": 3},
        {"strides": [2, 2], "dilations": [2, 2]},
        {"strides": [2, 2], "shape": (3, 7, 8)},
        {"strides": [2, 2], "shape": (3, 8, 7)},
        {"strides": [2, 2], "shape": (3, "H", "W")},
    ],
    ids=str,
)
def test_space_to_depth_skips_unsupported_convolutions(arguments):
    assert apply_space_to_depth(create_convolution(**arguments)) is None


def test_space_to_depth_keeps_the_shape_that_other_nodes_read():
    nodes = [
        make_node("Shape", ["x"], ["shape"]),
        make_node("Conv", ["x", "w"], ["features"], strides=[2, 2]),
        make_node("Resize", ["features", "", "", "shape"], ["y"]),
    ]
    graph = make_model(nodes, IMAGE, FEATURES, {"w": generate_noise(3, 3, 2, 2)})
    assert_equivalent_rewrite(graph, generate_noise(2, 3, 8, 8))


def test_space_to_depth_skips_an_image_with_other_consumers():
    shared = create_convolution(strides=[2, 2])
    shared.graph.node.append(make_node("Relu", ["x"], ["positive"]))
    assert apply_space_to_depth(shared) is None
    assert (
        apply_space_to_depth(make_model([make_node("Relu", ["x"], ["y"])], IMAGE, FEATURES)) is None
    )


def test_both_rewrites_leave_one_cast_and_only_fp16_weights(resnet):
    rewritten, stride = apply_space_to_depth(resnet)
    converted = convert_and_verify(
        rewritten, convert_to_blocks(generate_noise(2, 3, 64, 64), stride)
    )
    assert converted.graph.input[0].type.tensor_type.elem_type == TensorProto.FLOAT16
    assert {tensor.data_type for tensor in converted.graph.initializer} == {TensorProto.FLOAT16}
    assert [node.output for node in converted.graph.node if node.op_type == "Cast"] == [["logits"]]


@pytest.mark.parametrize("rewrite", [convert_to_fp16, lambda graph: apply_space_to_depth(graph)[0]])
def test_rewrites_are_deterministic_and_do_not_modify_their_argument(resnet, rewrite):
    before = resnet.SerializeToString()
    assert rewrite(resnet).SerializeToString() == rewrite(resnet).SerializeToString()
    assert resnet.SerializeToString() == before


def test_fp16_conversion_is_idempotent(resnet):
    converted = convert_to_fp16(resnet)
    assert convert_to_fp16(converted) == converted


def test_resize_scales_stay_in_fp32_even_when_shared():
    nodes = [
        make_node("Resize", ["x", "", "scales"], ["small"]),
        make_node("Mul", ["small", "scales"], ["y"]),
    ]
    graph = make_model(nodes, IMAGE, FEATURES, {"scales": np.float32([1, 1, 0.5, 0.5])})
    converted = convert_and_verify(graph, generate_noise(1, 3, 8, 8))
    assert get_input_types(converted, "Resize") == ["float16", "float32"]
    assert get_input_types(converted, "Mul") == ["float16", "float16"]


def test_anchors_are_added_in_fp32_after_the_last_layer():
    nodes = [
        make_node("Conv", ["x", "w"], ["offsets"]),
        make_node("Sigmoid", ["offsets"], ["fractions"]),
        make_node("Add", ["fractions", "anchor"], ["y"]),
    ]
    weights = {"w": generate_noise(3, 3, 1, 1), "anchor": np.float32(1200)}
    graph = make_model(nodes, IMAGE, FEATURES, weights)
    converted = convert_and_verify(graph, generate_noise(1, 3, 8, 8))
    assert get_input_types(converted, "Sigmoid") == ["float16"]
    assert get_input_types(converted, "Add") == ["float32", "float32"]


def test_arithmetic_on_shapes_stays_in_fp32():
    nodes = [
        make_node("Shape", ["x"], ["shape"]),
        make_node("Cast", ["shape"], ["sizes"], to=TensorProto.FLOAT),
        make_node("Floor", ["sizes"], ["floored"]),
        make_node("Cast", ["floored"], ["target"], to=TensorProto.INT64),
        make_node("Reshape", ["x", "target"], ["y"]),
    ]
    images = generate_noise(2049, 3, 8, 8)  # FP16 cannot represent 2049.
    converted = convert_and_verify(make_model(nodes, IMAGE, FEATURES), images)
    assert get_input_types(converted, "Floor") == ["float32"]


def test_a_variance_does_not_overflow():
    nodes = [
        make_node("Pow", ["x", "two"], ["squares"]),
        make_node("ReduceMean", ["squares"], ["variance"], axes=[3]),
        make_node("Sqrt", ["variance"], ["deviation"]),
        make_node("Div", ["x", "deviation"], ["y"]),
    ]
    graph = make_model(nodes, IMAGE, FEATURES, {"two": np.array(2, np.float32)})
    converted = convert_and_verify(graph, 1000 * generate_noise(1, 3, 8, 8))
    assert get_input_types(converted, "Div") == ["float16", "float16"]


@pytest.mark.parametrize("factor", [1e6, 1e-12])
def test_a_constant_outside_the_fp16_range_keeps_its_node_in_fp32(factor):
    node = make_node("Mul", ["x", "factor"], ["y"])
    graph = make_model([node], IMAGE, FEATURES, {"factor": np.array(factor, np.float32)})
    assert get_input_types(convert_and_verify(graph, generate_noise(1, 3, 8, 8)), "Mul") == [
        "float32",
        "float32",
    ]


def test_uint8_images_and_masks_keep_their_types():
    nodes = [
        make_node("Cast", ["x"], ["pixels"], to=TensorProto.FLOAT),
        make_node("Conv", ["pixels", "w"], ["features"]),
        make_node("Mul", ["features", "mask"], ["y"]),
    ]
    inputs = {"x": ("uint8", ["N", 3, 8, 8]), "mask": ("float32", ["N", 8, 8])}
    graph = make_model(nodes, inputs, FEATURES, {"w": generate_noise(2, 3, 1, 1)})
    converted = convert_and_verify(
        graph, np.arange(192, dtype=np.uint8).reshape(1, 3, 8, 8), generate_noise(1, 8, 8)
    )
    assert converted.graph.input == graph.graph.input
    assert get_input_types(converted, "Conv") == ["float16", "float16"]


def test_subgraphs_read_fp32_tensors():
    def create_branch(op_type):
        node = make_node(op_type, ["x", "positive"], [op_type])
        return make_model([node], {}, {op_type: ("float32", None)}).graph

    nodes = [
        make_node("Relu", ["x"], ["positive"]),
        make_node(
            "If",
            ["condition"],
            ["y"],
            then_branch=create_branch("Add"),
            else_branch=create_branch("Sub"),
        ),
    ]
    converted = convert_and_verify(
        make_model(nodes, IMAGE, FEATURES, {"condition": np.array(True)}),
        generate_noise(1, 3, 8, 8),
    )
    assert get_input_types(converted, "Relu") == ["float16"]
