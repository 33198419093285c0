"""The runner's errors, and its protection from the kernel race on Hopper."""

from dataclasses import replace

import numpy as np
import pytest
from onnx import helper

from framelane_server.common.errors import InvalidInputError, ModelError
from framelane_server.model import BuildSettings, ShapeRange
from tests.support.model_directories import make_model, run_graph
from tests.support.tensor_models import create_tensor_model

pytestmark = pytest.mark.gpu

PACKAGE = "framelane_server.backends.tensorrt"
IMAGES = np.random.default_rng(0).normal(0, 1, (2, 8, 16, 16)).astype("f4")


def create_convolution_model(batch_dimension, **settings):
    weight = np.random.default_rng(1).normal(0, 0.1, (8, 8, 3, 3)).astype("f4")
    nodes = [
        helper.make_node("Conv", ["x", "weight"], ["hidden"]),
        helper.make_node("Relu", ["hidden"], ["active"]),
        helper.make_node("Conv", ["active", "weight"], ["y"]),
    ]
    tensors = (
        {"x": ("f4", [batch_dimension, 8, 16, 16])},
        {"y": ("f4", [batch_dimension, 8, 12, 12])},
    )
    return create_tensor_model(make_model(nodes, *tensors, {"weight": weight}), **settings)


@pytest.fixture
def create_runner(tmp_path):
    """Build in this process, so that injected faults reach the build."""
    from framelane_server.backends.tensorrt.allocator import GpuAllocator
    from framelane_server.backends.tensorrt.build_process import _build_missing_engines
    from framelane_server.backends.tensorrt.engine import EngineCache, EngineSet
    from framelane_server.backends.tensorrt.engine_spec import EngineSpec, choose_engine_specs
    from framelane_server.backends.tensorrt.runner import EngineRunner
    from framelane_server.cuda.device import bind_device

    def create_runner(model):
        is_plan = isinstance(model.network, bytes)
        specs = [EngineSpec("fp32", ())] if is_plan else choose_engine_specs(model, "fp32")
        cache, allocator = EngineCache(model, tmp_path), GpuAllocator(None)
        _build_missing_engines(model, specs, cache, lambda _: None)
        engines = [cache.load_engine(model, spec, allocator) for spec in specs]
        return EngineRunner(EngineSet(model, "fp32", engines))

    bind_device(0)
    return create_runner


@pytest.fixture
def require_kernel_race(create_runner):
    from framelane_server.backends.tensorrt.library import has_confirmed_kernel_race
    from framelane_server.cuda.device import get_capability_major

    if not has_confirmed_kernel_race(get_capability_major()):
        pytest.skip("needs TensorRT for RTX on Hopper")


def run_request(runner, *arrays):
    from framelane_server.backends.tensorrt.runner import InputBinding
    from framelane_server.cuda.device import create_event

    request = [InputBinding(array.shape, array.ctypes.data, on_gpu=False) for array in arrays]
    outputs = runner.run([request], create_event())
    runner.stream.synchronize()
    return outputs["y"].get()


def assert_convolution_output(runner):
    expected = run_graph(create_convolution_model(2).network, IMAGES)
    np.testing.assert_allclose(run_request(runner, IMAGES), expected, atol=0.02, strict=True)


@pytest.mark.usefixtures("require_kernel_race")
def test_a_users_plan_runs_in_a_graph_or_is_rejected(create_runner, monkeypatch, tmp_path):
    from framelane_server.backends.tensorrt.allocator import GpuAllocator
    from framelane_server.backends.tensorrt.builder import EngineBuilder
    from framelane_server.common.cache import FileCache

    def build_plan(batch_dimension, batch_sizes):
        model = create_convolution_model(batch_dimension)
        profile = {"x": ShapeRange(*[(size, 8, 16, 16) for size in batch_sizes])}
        with monkeypatch.context() as patch:  # A user's builder adds no protection.
            patch.setattr(f"{PACKAGE}.builder.may_have_kernel_race", lambda _: False)
            builder = EngineBuilder(model, "fp32", FileCache(tmp_path))
        return replace(model, network=builder.build_plan((profile,), GpuAllocator(None), float))

    static_model = build_plan(2, (2, 2, 2))
    runner = create_runner(static_model)
    assert runner.profile_contexts[0].graph
    assert_convolution_output(runner)
    for model in (
        build_plan("N", (1, 2, 4)),
        replace(static_model, build=BuildSettings(nvtx=True)),
    ):
        with pytest.raises(ModelError, match=r"without a CUDA graph.*serve its ONNX file"):
            create_runner(model)


@pytest.mark.usefixtures("require_kernel_race")
def test_an_engine_whose_capture_fails_is_rebuilt_with_protection(create_runner, monkeypatch):
    def can_capture(context, _stream):
        return context.get_tensor_shape("x")[0] == 1

    monkeypatch.setattr(f"{PACKAGE}.runner.can_capture", can_capture)
    runner = create_runner(create_convolution_model("N", max_batch_size=2, batch_sizes=(1,)))
    captured, rebuilt = runner.profile_contexts
    assert captured.graph
    assert not captured.profile.engine.has_unshared_outputs
    assert not rebuilt.graph
    assert {spec.name for spec in rebuilt.profile.engine.signature.outputs} == {"hidden", "y"}
    assert_convolution_output(runner)


def test_only_invalid_shapes_are_the_callers_error(create_runner, monkeypatch):
    inputs = {"a": ("f4", ["N", 4]), "b": ("f4", ["M", 4])}
    graph = make_model(
        [helper.make_node("Add", ["a", "b"], ["y"])], inputs, {"y": ("f4", ["K", 4])}
    )
    profile = dict.fromkeys(inputs, ShapeRange((1, 4), (2, 4), (8, 4)))
    runner = create_runner(create_tensor_model(graph, build=BuildSettings(profiles=(profile,))))
    ones = np.ones((9, 4), "f4")
    with pytest.raises(InvalidInputError, match="the engine is built for"):
        run_request(runner, ones, ones)
    with pytest.raises(InvalidInputError, match=r"input shapes \[\[3, 4\], \[5, 4\]\]"):
        run_request(runner, ones[:3], ones[:5])
    np.testing.assert_array_equal(run_request(runner, ones[:3], ones[:3]), 2 * ones[:3])
    monkeypatch.setattr(runner, "_execute_context", lambda _: False)
    with pytest.raises(ModelError, match="TensorRT cannot run the model"):
        run_request(runner, ones[:3], ones[:3])


def test_a_model_runs_without_memory_pools(create_runner, monkeypatch):
    monkeypatch.setattr(f"{PACKAGE}.allocator.supports_memory_pools", lambda _: False)
    assert_convolution_output(create_runner(create_convolution_model(2)))


def test_the_gpu_has_a_uuid():
    from framelane_server.cuda.device import bind_device, get_uuid

    bind_device(0)
    assert int(get_uuid(), 16) > 0
