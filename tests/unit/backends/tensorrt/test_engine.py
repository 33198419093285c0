"""Profiles, build settings, memory accounting and users' plans, on a GPU with no server."""

import gc
from dataclasses import replace

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from framelane_server.common.errors import ModelError
from framelane_server.loaders.loader import load_model
from framelane_server.loaders.sources import parse_source
from framelane_server.model import BuildSettings, ShapeRange
from tests.support.reference import create_test_image
from tests.support.tensor_models import (
    create_dynamic_convolution_model,
    create_tensor_model,
    create_two_branch_model,
)

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def cache_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def load_runner(cache_dir):
    from framelane_server.backends.tensorrt.loader import load_verified_engines
    from framelane_server.backends.tensorrt.runner import EngineRunner
    from framelane_server.cuda.device import bind_device

    def load_runner(model):
        bind_device(0)
        engines = load_verified_engines(model, cache_dir)
        return engines, EngineRunner(engines)

    return load_runner


def assert_matches_reference(runner, model, *arrays):
    from framelane_server.backends.tensorrt.loader import run_host_arrays

    feeds = {spec.name: array for spec, array in zip(model.info.inputs, arrays, strict=True)}
    expected = ReferenceEvaluator(model.network).run(None, feeds)
    outputs = run_host_arrays(runner, arrays)
    for spec, array in zip(model.info.outputs, expected, strict=True):
        np.testing.assert_allclose(outputs[spec.name], array, atol=0.02, strict=True)


def create_random_array(*shape):
    return np.random.default_rng(shape).normal(0, 1, shape).astype("f4")


def test_each_shape_runs_in_a_profile_that_contains_it(load_runner):
    small = {"x": ShapeRange((1, 3, 8, 8), (2, 3, 16, 16), (4, 3, 32, 32))}
    large = {"x": ShapeRange((1, 3, 33, 8), (1, 3, 64, 64), (1, 3, 96, 128))}
    model = create_dynamic_convolution_model(3, build=BuildSettings(profiles=(small, large)))
    _, runner = load_runner(model)
    for shape, index in ((4, 3, 8, 31), 0), ((1, 3, 96, 128), 1), ((1, 3, 32, 9), 0):
        assert runner.find_context([shape]).profile.profile_index == index
        assert_matches_reference(runner, model, create_random_array(*shape))
    with pytest.raises(ModelError, match=r"to \[1, 3, 96, 128\]; got \[2, 3, 40, 40\]"):
        assert_matches_reference(runner, model, create_random_array(2, 3, 40, 40))


def test_default_profiles_accept_many_small_inputs_and_a_few_large(load_runner):
    model = create_dynamic_convolution_model(3)
    _, runner = load_runner(model)
    assert_matches_reference(runner, model, create_random_array(20, 3, 32, 40))
    assert_matches_reference(runner, model, create_random_array(1, 3, 300, 700))


def test_the_output_allocator_grows_to_the_largest_output(load_runner):
    model = create_dynamic_convolution_model(3)
    _, runner = load_runner(model)
    assert all(context.graph is None for context in runner.profile_contexts)
    runner._outputs.buffers.clear()
    sizes = []
    for side in (8, 200, 20):
        assert_matches_reference(runner, model, create_random_array(1, 3, side, side))
        sizes.append(runner._outputs.buffers["y"].mem.size)
    assert sizes[0] < sizes[1] == sizes[2]


@pytest.mark.parametrize(
    ("settings", "captured"),
    [
        (BuildSettings(aux_streams=2, optimisation_level=1), True),
        (BuildSettings(debug_sync=True, nvtx=True, workspace_mib=16), False),
    ],
)
def test_build_settings_do_not_change_the_outputs(load_runner, settings, captured):
    model = create_two_branch_model(
        max_batch_size=6, batch_sizes=(2,), precision="fp16", build=settings
    )
    engines, runner = load_runner(model)
    assert [profile.max_batch_size for profile in engines.profiles] == [2, 6]
    assert all((context.graph is not None) == captured for context in runner.profile_contexts)
    for row_count in (6, 1, 3):
        assert_matches_reference(
            runner, model, create_random_array(row_count, 256), np.arange(row_count)[:, None] << 20
        )


def test_memory_is_counted_bounded_and_released(load_runner):
    engines, runner = load_runner(create_two_branch_model())
    allocator = engines.allocator
    assert allocator.used_bytes > 4 * 256 * 256 * 4
    del engines, runner
    gc.collect()
    assert allocator.used_bytes == 0
    with pytest.raises(ModelError, match="memory_budget_mib is 1"):
        load_runner(create_two_branch_model(build=BuildSettings(memory_budget_mib=1)))
    with pytest.raises(ModelError, match=r"workspace_mib is 999999, and the .* allows \d+"):
        load_runner(create_two_branch_model(build=BuildSettings(workspace_mib=999999)))


def test_layers_are_timed_and_a_fused_tensor_is_dumped(load_runner, cache_dir):
    from framelane_server.backends.tensorrt.profiler import profile_layers

    model, inputs = create_two_branch_model(), [create_random_array(3, 256), np.ones((3, 1), "i8")]
    timings, dumped = profile_layers(model, load_runner(model)[0], inputs, "left0", cache_dir)
    assert timings
    assert all(name and 0 <= seconds < 0.01 for name, seconds in timings)
    feeds = dict(zip(("x", "counts"), inputs, strict=True))
    (expected,) = ReferenceEvaluator(model.network).run(["left0"], feeds)
    np.testing.assert_allclose(dumped, expected, atol=0.02)


def test_a_users_plan_is_served_unverified_unless_incompatible(tiny, tmp_path, caplog):
    import cupy as cp

    from framelane_server.backends.tensorrt.allocator import GpuAllocator
    from framelane_server.backends.tensorrt.builder import EngineBuilder
    from framelane_server.common.cache import FileCache
    from framelane_server.cuda.device import bind_device
    from framelane_server.graphs.fp16 import convert_to_fp16
    from framelane_server.pipeline import Pipeline
    from tests.support.model_directories import write_image_model

    bind_device(0)
    model = load_model(parse_source(str(tiny)))
    fp16_model = replace(model, network=convert_to_fp16(model.network))
    ranges = {model.info.inputs[0].name: ShapeRange(*[(n, 3, 64, 64) for n in (1, 4, 6)])}
    plan = EngineBuilder(fp16_model, "fp32", FileCache(tmp_path)).build_plan(
        (ranges,), GpuAllocator(None), float
    )
    settings = 'batch_sizes = [5]\noutputs = ["logits"]\nclassification.activation = "softmax"'
    directory = write_image_model(
        tmp_path / "user_plan",
        fp16_model.network,
        mean=128,
        std=64,
        extra_toml=settings,
    )
    frames = [cp.asarray(create_test_image(80, 70, seed)) for seed in range(9)]

    def compute_logits():
        with Pipeline(directory, lanes=1, cache_dir=tmp_path) as pipeline:
            return pipeline.submit(frames, logits=True).on_host().logits

    expected = compute_logits()
    (directory / "model.onnx").unlink()
    (directory / "model.plan").write_bytes(plan)
    np.testing.assert_allclose(compute_logits(), expected, atol=0.02)
    assert "user_plan is a TensorRT plan, which is served unverified" in caplog.text

    for incompatible_plan in (plan[:8] + bytes(24) + plan[32:], plan[:5000], b"text"):
        (directory / "model.plan").write_bytes(incompatible_plan)
        with pytest.raises(ModelError, match=r"cannot load the plan: .+ here they are TensorRT"):
            compute_logits()


def test_input_tensors_are_read_in_place_until_the_inputs_read_event(tmp_path):
    import cupy as cp
    from onnx import save

    from framelane_server.pipeline import Pipeline

    model, host_input = create_dynamic_convolution_model(3), create_random_array(2, 3, 40, 50)
    save(model.network, tmp_path / "dynamic.onnx")
    with Pipeline(tmp_path / "dynamic.onnx", lanes=1, cache_dir=tmp_path) as pipeline:
        x = cp.asarray(host_input)
        batch = pipeline.submit_tensors({"x": x})
        assert (
            pipeline._lanes[0].runner.profile_contexts[0].context.get_tensor_address("x")
            == x.data.ptr
        )
        cp.cuda.get_current_stream().wait_event(batch.inputs_read)
        x.fill(0)
        (expected,) = ReferenceEvaluator(model.network).run(None, {"x": host_input})
        np.testing.assert_allclose(batch.on_host()["y"], expected, atol=0.02)
        with pytest.raises(ValueError, match="the input x is float32, not 'float16'"):
            pipeline.submit_tensors({"x": x.astype("f2")})


def test_resnet_50_as_an_fp32_tensor_model_is_correct_on_every_run(load_runner, resnet50):
    from framelane_server.backends.tensorrt.loader import run_host_arrays

    onnxruntime = pytest.importorskip("onnxruntime")
    graph = load_model(parse_source(resnet50)).network
    model, images = create_tensor_model(graph), create_random_array(3, 3, 224, 224)
    session = onnxruntime.InferenceSession(graph.SerializeToString())
    (expected,) = session.run(None, {model.info.inputs[0].name: images})
    _, runner = load_runner(model)
    for iteration in range(100):
        row_count = 1 + iteration % 3
        (logits,) = run_host_arrays(runner, [images[:row_count]]).values()
        np.testing.assert_allclose(logits, expected[:row_count], atol=0.1)
