"""Tensor models, on each device."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from onnx import helper

from framelane import Client, FramelaneError
from tests.support.harness import Server
from tests.support.model_directories import (
    create_arithmetic_graph,
    create_dynamic_shape_graph,
    make_model,
    write_tensor_model,
)
from tests.support.tensor_models import create_counting_model

# A batch waits until it is full, so a test's requests always share one.
FULL_BATCH_TOML = "max_batch_size = 8\nbatch_sizes = [8]\nqueue_delay_ms = 60000\nlanes = 1"
TWO_PROFILES_TOML = """max_batch_size = 4
[[build.profiles]]
x = {least = [1, 3, 4, 4], usual = [2, 3, 16, 16], most = [4, 3, 32, 32]}
[[build.profiles]]
x = {least = [1, 3, 33, 4], usual = [1, 3, 100, 100], most = [2, 3, 200, 300]}
"""
DTYPES = ("bool", "uint8", "int32", "int64", "float16", "float32")


def create_reverse_graph():
    """Return a graph that reverses the rows of one input of each dtype."""
    nodes, tensors = [], {dtype: (dtype, [3, 2]) for dtype in DTYPES}
    for dtype in DTYPES:
        # TensorRT accepts uint8 only for a network's inputs and outputs.
        inner_dtype = "float32" if dtype == "uint8" else dtype
        inner_type, outer_type = (
            helper.np_dtype_to_tensor_dtype(np.dtype(name)) for name in (inner_dtype, dtype)
        )
        nodes += [
            helper.make_node("Cast", [dtype], [f"{dtype}/in"], to=inner_type),
            helper.make_node("Gather", [f"{dtype}/in", "order"], [f"{dtype}/out"]),
            helper.make_node("Cast", [f"{dtype}/out"], [f"reversed_{dtype}"], to=outer_type),
        ]
    outputs = {f"reversed_{name}": spec for name, spec in tensors.items()}
    return make_model(nodes, tensors, outputs, {"order": np.array([2, 1, 0])})


def create_tail_graph():
    """Return a graph that drops the first four values."""
    node = helper.make_node("Slice", ["x", "start", "end"], ["tail"])
    tensors = {"x": ("f4", ["length"])}, {"tail": ("f4", ["rest"])}
    return make_model([node], *tensors, {"start": np.array([4]), "end": np.array([1 << 30])})


@pytest.fixture(scope="module")
def tensor_server(device, tmp_path_factory):
    models = tmp_path_factory.mktemp("models")
    write_tensor_model(models / "batched", create_arithmetic_graph(), FULL_BATCH_TOML)
    write_tensor_model(models / "any-size", create_dynamic_shape_graph(), TWO_PROFILES_TOML)
    onnx.save(create_arithmetic_graph(batch=1), models / "single.onnx")
    onnx.save(create_counting_model().network, models / "counting.onnx")
    onnx.save(create_tail_graph(), models / "tail.onnx")
    onnx.save(create_reverse_graph(), models / "types.onnx")
    with Server(models, "--frontends", 0, "--lanes", 2, device=device) as server:
        yield server


@pytest.fixture(scope="module")
def client(tensor_server):
    with Client(tensor_server.address) as client:
        yield client


def map_concurrently(function, *arguments):
    with ThreadPoolExecutor(16) as threads:
        return list(threads.map(function, *arguments))


def create_arithmetic_inputs(row_count, seed):
    random = np.random.default_rng(seed)
    return {
        "a": random.random((row_count, 4), "f4"),
        "b": random.integers(-99, 99, (row_count, 4), "i4"),
    }


def assert_arithmetic(outputs, inputs, names=("sum", "largest")):
    expected = {"sum": inputs["a"] + inputs["b"].astype("f4"), "largest": inputs["b"].max(axis=1)}
    assert set(outputs) == set(names)
    for name in names:
        np.testing.assert_array_equal(outputs[name], expected[name], strict=True)


def test_requests_that_share_a_batch_get_their_own_rows_and_outputs(tensor_server, client):
    inputs = [create_arithmetic_inputs(row_count, row_count) for row_count in (1, 3, 4)]
    names = [("sum", "largest"), ("largest",), ("sum",)]
    responses = map_concurrently(
        lambda i, n: client.infer_tensors(i, "batched", outputs=n), inputs, names
    )
    for case in zip(responses, inputs, names, strict=True):
        assert_arithmetic(*case)
    assert tensor_server.get_metric("framelane_batch_size_count", model="batched") == 1


def test_a_graph_fixed_at_one_row_serves_many_callers(client):
    inputs = [create_arithmetic_inputs(1, seed) for seed in range(12)]
    responses = map_concurrently(lambda each: client.infer_tensors(each, "single"), inputs)
    for case in zip(responses, inputs, strict=True):
        assert_arithmetic(*case)
    with pytest.raises(FramelaneError, match=r"\[1, 4\], not \[2, 4\]"):
        client.infer_tensors(create_arithmetic_inputs(2, 0), "single")


def test_each_dtype_preserves_its_values(client):
    values = np.array([[0, 1], [200, 7], [0, 255]])
    inputs = {dtype: values.astype(dtype) for dtype in DTYPES}
    inputs["int32"][0, 0] = inputs["int64"][0, 0] = 2**31 - 1  # float32 cannot represent it.
    outputs = client.infer_tensors(inputs, "types")
    for dtype, array in inputs.items():
        np.testing.assert_array_equal(outputs[f"reversed_{dtype}"], array[::-1], strict=True)


def test_a_large_int64_is_preserved(client):
    inputs = {dtype: np.ones((3, 2), dtype) for dtype in DTYPES}
    inputs["int64"] += 2**40
    assert (client.infer_tensors(inputs, "types")["reversed_int64"] == 2**40 + 1).all()


def test_shapes_of_both_profiles_are_served_concurrently(client):
    shapes = [(1, 4, 4), (2, 9, 31), (4, 32, 32), (1, 33, 4), (2, 200, 300), (1, 120, 77)] * 4
    random = np.random.default_rng(0)
    inputs = [
        random.random((row_count, 3, height, width), "f4") for row_count, height, width in shapes
    ]
    responses = map_concurrently(lambda x: client.infer_tensors({"x": x}, "any-size"), inputs)
    for outputs, x in zip(responses, inputs, strict=True):
        np.testing.assert_array_equal(outputs["doubled"], 2 * x, strict=True)
        np.testing.assert_allclose(outputs["means"], x.mean(axis=(2, 3)), rtol=1e-3)


def test_an_output_may_have_a_data_dependent_length(client, tensor_server, device):
    if device == "cuda":
        assert re.search(
            "the Loop that makes counted can end early.* on the CPU", tensor_server.log
        )
    for start in (495, 0, 499, 300, 495):
        counted = client.infer_tensors({"x": np.float32(start)}, "counting")["counted"]
        np.testing.assert_array_equal(counted, np.arange(start + 1, 501, dtype="f4"), strict=True)


def test_an_output_may_be_empty(client):
    for length in (9, 4, 2, 30):
        x = np.arange(length, dtype="f4")
        tail = client.infer_tensors({"x": x}, "tail")["tail"]
        np.testing.assert_array_equal(tail, x[4:], strict=True)
