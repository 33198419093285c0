"""Channel equalisation, weight rounding, and the CPU back end's unsigned activations."""

import copy

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from framelane_server.backends.cpu.network import OpenVinoNetwork, convert_to_unsigned_activations
from framelane_server.graphs.int8_weights import (
    ChannelStatistics,
    equalise_channels,
    requantise_weights,
)
from tests.support.model_directories import compute_graph_outputs, make_model, run_graph

RNG = np.random.default_rng(0)
IMAGES = RNG.normal(0, 1, (2, 4, 8, 8)).astype("f4")
TENSOR_TYPE = "f4", ["N", 4, None, None]


def create_node(op_type, inputs, output, **attributes):
    return helper.make_node(op_type, inputs.split(), [output], output, **attributes)


def sample_normal(*shape):
    return RNG.normal(0, 1, shape).astype("f4")


def measure_channels(values):
    return ChannelStatistics(
        np.stack([values.max(axis=(0, 2, 3))] * 2), values.mean(axis=(0, 2, 3))
    )


def create_unequalised_model(*extra_nodes, activation="Relu", outputs=()):
    """One channel of `pooled` has 30 times the range of the others. Two layers share a bias."""
    nodes = [
        create_node("Conv", "x first bias", "convolved", group=2),
        create_node(activation, "convolved", "activated"),
        create_node("MaxPool", "activated", "pooled", kernel_shape=[2, 2]),
        create_node("Conv", "pooled dense bias", "y"),
        create_node("Conv", "pooled depthwise", "z", group=4),
        *extra_nodes,
    ]
    weights = {
        "first": sample_normal(4, 2, 3, 3) * np.float32([30, 1, 1, 1]).reshape(4, 1, 1, 1),
        "dense": sample_normal(4, 4, 1, 1),
        "depthwise": sample_normal(4, 1, 3, 3),
        "bias": sample_normal(4),
    }
    return make_model(
        nodes, {"x": TENSOR_TYPE}, dict.fromkeys(["y", "z", *outputs], TENSOR_TYPE), weights
    )


def measure_pooled(model):
    probe_model = copy.deepcopy(model)
    probe_model.graph.output.add(name="pooled")
    return measure_channels(compute_graph_outputs(probe_model, IMAGES)[-1])


def test_equalisation_narrows_channel_ranges_and_preserves_outputs():
    model = create_unequalised_model()
    expected, before = compute_graph_outputs(model, IMAGES), measure_pooled(model)
    reported = equalise_channels(model.graph, {"x": measure_channels(IMAGES), "pooled": before})[
        "pooled"
    ]
    onnx.checker.check_model(model, full_check=True)
    for output, expected_output in zip(compute_graph_outputs(model, IMAGES), expected, strict=True):
        np.testing.assert_allclose(output, expected_output, atol=1e-3)
    after = measure_pooled(model)
    np.testing.assert_allclose(np.vstack(reported), np.vstack(after), rtol=1e-4)
    assert before.maxima.max() / before.maxima.min() > 15
    assert after.maxima.max() / after.maxima.min() < 3


@pytest.mark.parametrize(
    "model",
    [
        create_unequalised_model(activation="Tanh"),
        create_unequalised_model(outputs=["convolved"]),
        create_unequalised_model(outputs=["pooled"]),
        *(
            create_unequalised_model(create_node("Neg", name, "w"), outputs=["w"])
            for name in ("convolved", "activated", "pooled")
        ),
    ],
)
def test_channels_with_other_consumers_are_not_equalised(model):
    equalised = copy.deepcopy(model)
    equalise_channels(equalised.graph, {"pooled": measure_pooled(model)})
    assert equalised == model


@pytest.mark.parametrize("other_half", [[30, 1, 1, 20], [30, 1, 1, 0.01], [0, 0, 0, 0]])
def test_channels_with_unstable_ranges_are_not_equalised(other_half):
    model = create_unequalised_model()
    equalised, maxima = copy.deepcopy(model), np.float32([[30, 1, 1, 5], other_half])
    equalise_channels(equalised.graph, {"pooled": ChannelStatistics(maxima, np.ones(4, "f4"))})
    assert equalised == model


@pytest.mark.parametrize(("groups", "kernel_size"), [(1, 1), (1, 5), (2, 3), (4, 3)])
def test_requantisation_preserves_kernel_sums_and_the_mean_output(groups, kernel_size):
    weight, scale = (
        sample_normal(4, 4 // groups, kernel_size, kernel_size),
        np.float32([0.1, 0.2, 0.3, 0.4]),
    )
    scaled = weight / scale.reshape(4, 1, 1, 1)
    layer, tensors = (
        create_node("Conv", "x w", "y", group=groups),
        ({"x": TENSOR_TYPE}, {"y": TENSOR_TYPE}),
    )
    original = make_model([layer], *tensors, {"w": weight})
    nodes = [create_node("DequantizeLinear", "int8 scale", "w", axis=0), layer]
    quantised = make_model(nodes, *tensors, {"int8": scaled.round().astype("i1"), "scale": scale})
    constant_image = np.float32([1, 2, 3, 4]).reshape(1, 4, 1, 1) * np.ones((8, 8), "f4")

    def measure_error():
        (output,) = (
            OpenVinoNetwork("quantised", quantised).create_infer_request().run([constant_image])
        )
        return np.abs(output - run_graph(original, constant_image)).max()

    assert measure_error() > 0.05
    requantise_weights(quantised.graph, original.graph, {"x": measure_channels(constant_image)})
    assert measure_error() < 1e-4
    int8_weight = numpy_helper.to_array(quantised.graph.initializer[0])
    assert np.abs(int8_weight).max() <= np.abs(scaled.round()).max()
    assert np.abs(int8_weight - scaled).max() < 1
    # A value that would exceed the maximum magnitude is clipped.
    assert np.quantile(np.abs((int8_weight - scaled).sum(axis=(2, 3))), 0.75) <= 0.5


@pytest.mark.parametrize(
    ("op_types", "zero_point", "step_count"),
    [
        (["Relu"], 0, 255),
        (["Relu", "Flatten"], 0, 255),
        (["Relu"], 1, 126),
        (["Relu", "Neg"], 0, 128),
        (["Flatten"], 0, 255),
    ],
)
def test_only_non_negative_activations_become_unsigned_and_keep_their_range(
    op_types, zero_point, step_count
):
    nodes = [
        create_node(op_type, f"t{index}", f"t{index + 1}") for index, op_type in enumerate(op_types)
    ]
    nodes += [
        create_node("QuantizeLinear", f"t{len(op_types)} scale zero_point", "int8"),
        create_node("DequantizeLinear", "int8 scale zero_point", "y"),
    ]
    constants = {"scale": np.float32(0.5), "zero_point": np.int8(zero_point)}
    signed = make_model(nodes, {"t0": ("f4", [1, 4000])}, {"y": ("f4", [1, 4000])}, constants)
    ramp = np.linspace(-100, 100, 4000, dtype="f4")[None]
    before, after = (
        OpenVinoNetwork("pair", graph).create_infer_request().run([ramp])[0].copy()
        for graph in (signed, convert_to_unsigned_activations(signed))
    )
    assert len(np.unique(after)) == step_count + 1
    assert [after.min(), after.max()] == pytest.approx([before.min(), before.max()])
