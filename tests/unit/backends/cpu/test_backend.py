"""Behaviour that is specific to the CPU back end."""

import asyncio
import os
import subprocess
import sys
import weakref
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from onnx import helper

from framelane_server.backends.factory import open_backend
from framelane_server.backends.onnx_runtime import OnnxRuntimeNetwork
from framelane_server.common.config import MIB, Config
from framelane_server.common.errors import InvalidInputError, ModelError
from framelane_server.common.request import InferenceRequest
from framelane_server.ipc.ring import Ring
from framelane_server.model import BuildSettings
from framelane_server.scheduling.jobs import Job, TensorRef
from tests.support.model_directories import create_nonzero_graph, make_model, write_image_model
from tests.support.model_loading import load_model_from_path
from tests.support.tensor_models import create_tensor_model


@pytest.fixture
def ring():
    created = Ring.create(1, MIB, MIB)
    yield created
    os.close(created.fd)


@pytest.fixture
def backend(ring):
    return open_backend(Config(), ring)


def run_batch(backend, ring, model, *inputs):
    """Runs one batch, with a job for each of `inputs`, and returns the results."""
    jobs, names = [], tuple(spec.name for spec in model.info.outputs)
    for index, array in enumerate(inputs):
        os.pwrite(ring.fd, array.tobytes(), offset := 256 * index)
        job = Job(index, offset, array.nbytes, tensors=(TensorRef(array.shape, 0),), row_count=1)
        jobs.append((InferenceRequest(output_names=names), job))
    lanes = backend.create_lanes(model)
    results, _ = asyncio.run(lanes[0].run_batch(jobs))
    backend.close_lanes(lanes)
    return results


def test_values_that_make_the_network_fail_are_the_callers_error(backend, ring):
    nodes = [
        helper.make_node("ReduceMax", ["x"], ["maximum"], keepdims=0),
        helper.make_node("Mul", ["maximum", "second"], ["shape"]),
        helper.make_node("Reshape", ["x", "shape"], ["y"]),  # Valid only if the maximum is 2.
    ]
    tensors = {"x": ("int64", ["N", 2])}, {"y": ("int64", ["N", "width"])}
    graph = make_model(nodes, *tensors, {"second": np.array([0, 1])})
    rows = np.array([[[1, 2]], [[3, 1]], [[2, 0]]])
    model = create_tensor_model(graph, 4)
    with pytest.raises(
        InvalidInputError, match="cannot be reshaped to the requested shape"
    ) as raised:
        run_batch(backend, ring, model, *rows)
    assert ".h:" not in str(raised.value)
    first, last = run_batch(backend, ring, model, *rows[::2])
    assert (first["y"].tolist(), last["y"].tolist()) == ([[1, 2]], [[2, 0]])


def test_a_runtime_that_fails_on_every_input_is_not_the_callers_error(backend, ring, monkeypatch):
    model = create_tensor_model(create_nonzero_graph())
    lanes = backend.create_lanes(model)
    monkeypatch.setattr(backend, "create_lanes", lambda _: lanes)
    monkeypatch.setattr(OnnxRuntimeNetwork, "run", Mock(side_effect=ModelError("broken")))
    with pytest.raises(ModelError, match="broken"):
        run_batch(backend, ring, model, np.ones(2, "f4"))


@pytest.mark.parametrize(("values", "indices"), [([], []), ([0, 0], []), ([0, 5, 7], [1, 2])])
def test_data_dependent_output_shapes_allow_empty_tensors(backend, ring, values, indices):
    (result,) = run_batch(
        backend, ring, create_tensor_model(create_nonzero_graph()), np.array(values, "f4")
    )
    assert result["indices"].tolist() == [indices]


def test_closing_frees_the_lanes_immediately_and_they_do_not_retain_the_graph(backend):
    model = create_tensor_model(create_nonzero_graph())
    reference_counts = [*map(sys.getrefcount, (model, model.network))]
    lanes = backend.create_lanes(model)
    assert [*map(sys.getrefcount, (model, model.network))] == reference_counts
    references = [*map(weakref.ref, lanes)]
    backend.close_lanes(lanes)
    assert lanes == []
    assert [reference() for reference in references] == [None, None]


def test_unsupported_settings_plans_and_operators_are_reported(backend, caplog):
    settings = {"precision": "fp16", "build": BuildSettings(workspace_mib=0, timing_cache=False)}
    backend.close_lanes(
        backend.create_lanes(create_tensor_model(create_nonzero_graph(), **settings))
    )
    assert "ignores TensorRT's workspace_mib, timing_cache" in caplog.text
    assert "does not support FP16; using FP32 instead" in caplog.text
    with pytest.raises(ModelError, match="plan runs only on an NVIDIA GPU"):
        backend.read_plan_signature(b"plan")
    graph = create_nonzero_graph()
    graph.graph.node[0].op_type = "UnknownOp"
    with pytest.raises(
        ModelError, match=r"^ONNX Runtime .*UnknownOp.*; OpenVINO cannot run plain: .*UnknownOp"
    ):
        backend.create_lanes(create_tensor_model(graph))


@pytest.mark.parametrize(("axes", "max_batch_size"), [([1], 8), ([0, 1], 1)])
def test_images_that_would_affect_each_other_run_alone(
    backend, tmp_path, caplog, axes, max_batch_size
):
    nodes = [
        helper.make_node("Flatten", ["image"], ["flat"]),
        helper.make_node("ReduceL2", ["flat"], ["length"], axes=axes),
        helper.make_node("Div", ["flat", "length"], ["y"]),
    ]
    graph = make_model(nodes, {"image": ("f4", ["N", 3, 2, 2])}, {"y": ("f4", ["N", 12])})
    lanes = backend.create_lanes(
        load_model_from_path(write_image_model(tmp_path, graph, task="embedding"))
    )
    assert [lane.max_batch_size for lane in lanes] == [max_batch_size] * 2
    assert ("runs one image at a time" in caplog.text) == (max_batch_size == 1)
    backend.close_lanes(lanes)


def test_concurrent_first_runs_do_not_deadlock():
    script = """
import threading
import numpy as np
from framelane_server.backends.cpu.network import OpenVinoNetwork
from tests.support.model_directories import create_nonzero_graph
network, barrier = OpenVinoNetwork("net", create_nonzero_graph()), threading.Barrier(8)
def run_request(request):
    barrier.wait()
    request.run([np.ones(2, "f4")])
requests = [network.create_infer_request() for _ in range(8)]
threads = [threading.Thread(target=run_request, args=[request]) for request in requests]
for step in (threading.Thread.start, threading.Thread.join):
    list(map(step, threads))
"""
    process = subprocess.run(
        [sys.executable, "-c", script],
        cwd=Path(__file__).parents[4],
        timeout=60,
        capture_output=True,
    )
    assert (process.returncode, process.stderr) == (0, b"")
