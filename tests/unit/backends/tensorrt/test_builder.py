"""Failures of the driver, the builder and the allocator, injected with no GPU."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from queue import Queue
from unittest.mock import Mock

import psutil
import pytest

from framelane_server.backends import factory
from framelane_server.backends.tensorrt.engine_spec import create_static_profile
from framelane_server.common.cache import FileCache
from framelane_server.common.errors import ModelError, StartupError
from framelane_server.loaders.loader import load_model
from framelane_server.loaders.sources import parse_source
from tests.support.tensor_models import create_dynamic_convolution_model, create_two_branch_model

pytest.importorskip("cupy")
pytest.importorskip("tensorrt_rtx")

from framelane_server.backends.tensorrt import build_process
from framelane_server.backends.tensorrt.allocator import GpuAllocationError, GpuAllocator
from framelane_server.backends.tensorrt.builder import EngineBuilder
from framelane_server.backends.tensorrt.engine import UNSHARED_NETWORK_NAME
from framelane_server.backends.tensorrt.library import TRT_LOGGER, configure_builder, trt
from framelane_server.cuda import device

PACKAGE = "framelane_server.backends.tensorrt"


def test_driver_525_is_rejected(monkeypatch):
    def get_version(pointer):
        pointer._obj.value = 12000

    driver = Mock(cuInit=lambda _: 0, cuDriverGetVersion=get_version)
    monkeypatch.setattr(ctypes, "CDLL", lambda _: driver)
    with pytest.raises(StartupError, match=r"only CUDA 12\.0: install 535 or newer"):
        factory.check_gpu(0)


def test_nvrtc_must_have_the_major_version_of_cupy(monkeypatch):
    import cupy

    monkeypatch.setattr(factory, "_check_driver", lambda _: 13)
    monkeypatch.setattr(cupy.cuda.runtime, "getDeviceCount", lambda: 1)
    factory.check_gpu(0)
    monkeypatch.setattr(cupy.cuda.driver, "get_build_version", lambda: 11080)
    with pytest.raises(StartupError, match=r"built for CUDA 11, but .*libnvrtc.* is NVRTC 1[23]\."):
        factory.check_gpu(0)


def test_a_harmless_rejected_allocation_does_not_hide_the_builders_error(tmp_path):
    model, allocator = create_dynamic_convolution_model(kernel=9), GpuAllocator(1)
    builder = EngineBuilder(model, "fp32", FileCache(tmp_path), target_current_gpu=False)
    profiles = (create_static_profile(model.info.inputs, 2),)  # Smaller than the kernel.
    assert allocator.allocate(2 << 20, 0, 0) == 0
    with pytest.raises(ModelError, match=r"(?s)Error Code .*memory_budget_mib is 1") as raised:
        builder.build_plan(profiles, allocator, float)
    assert not isinstance(raised.value, GpuAllocationError)


def test_a_rejected_allocation_is_the_cause_if_the_builder_reports_out_of_memory():
    allocator = GpuAllocator(1)
    assert allocator.allocate(2 << 20, 0, 0) == 0
    TRT_LOGGER.log(trt.ILogger.ERROR, "Error Code 2: OutOfMemory (Requested size was 2097152)")
    assert isinstance(
        allocator.create_error("build", allocations_optional=True), GpuAllocationError
    )


def test_a_gpu_without_memory_pools_allocates_synchronously_except_in_a_capture(monkeypatch):
    monkeypatch.setattr(device, "supports_memory_pools", lambda _: False)
    monkeypatch.setattr(f"{PACKAGE}.allocator.supports_memory_pools", lambda _: False)
    functions = {"getDevice": int, "malloc": lambda _: 4096, "free": Mock()}
    functions["streamIsCapturing"] = lambda stream: stream == 2
    for name in ("mallocAsync", "freeAsync", "deviceGetDefaultMemPool", "memPoolTrimTo"):
        functions[name] = Mock(side_effect=AssertionError(name))
    for name, function in functions.items():
        monkeypatch.setattr(device.runtime, name, function)
    monkeypatch.setattr(device, "cp", Mock())
    allocator = GpuAllocator(None)
    assert [allocator.allocate_async(100, 0, 0, stream) for stream in (1, 2)] == [4096, 0]
    assert allocator.used_bytes == 100
    assert allocator.deallocate_async(4096, 1)
    functions["free"].assert_called_once_with(4096)
    device.release_free_memory()


def test_a_build_that_makes_no_progress_is_killed(monkeypatch):
    monkeypatch.setattr(build_process, "_PROGRESS_TIMEOUT_SECONDS", 0)
    children = set(psutil.Process().children())
    model = create_two_branch_model()
    with pytest.raises(ModelError, match=f"build of {model.info.name} made no progress for 0 s"):
        build_process.build_engines(model, [], None)
    assert set(psutil.Process().children()) <= children


def test_an_error_in_the_build_subprocess_reaches_the_parent(monkeypatch):
    monkeypatch.setattr(device.runtime, "getDevice", lambda: 999)
    with pytest.raises(ModelError, match="build failed: CUDARuntimeError"):
        build_process.build_engines(create_two_branch_model(), [], None)


@pytest.mark.parametrize(
    ("times_kernels", "uuids", "serialised"),
    [(True, "aa", True), (True, "ab", False), (False, "aa", False)],
)
def test_only_builds_that_time_kernels_on_one_gpu_are_serialised(
    monkeypatch, tmp_path, times_kernels, uuids, serialised
):
    monkeypatch.setattr(build_process, "TIMES_KERNELS", times_kernels)
    monkeypatch.setattr(build_process, "get_uuid", iter(uuids).__next__)
    messages = Queue()

    def run_build():
        with build_process._lock_gpu(FileCache(tmp_path), messages.put):
            return "built"

    with ThreadPoolExecutor(1) as pool, build_process._lock_gpu(FileCache(tmp_path), Mock()):
        second_build = pool.submit(run_build)
        if serialised:
            assert messages.get(timeout=60) == build_process._WAITING_FOR_LOCK
            with pytest.raises(TimeoutError):
                second_build.result(0.2)
        else:
            second_build.result(60)
    assert second_build.result() == "built"


def test_an_engine_is_marked_as_protected_only_if_built_for_no_graph(monkeypatch, tiny, tmp_path):
    def configure_for_any_gpu(config, _target_current_gpu, is_static):
        configure_builder(config, False, is_static)

    monkeypatch.setattr(f"{PACKAGE}.builder.configure_builder", configure_for_any_gpu)
    monkeypatch.setattr(f"{PACKAGE}.builder.describe_device", lambda: "H100")
    monkeypatch.setattr(f"{PACKAGE}.builder.get_capability_major", lambda: 9)
    model = load_model(parse_source(str(tiny)))
    builder = EngineBuilder(model, "fp32", FileCache(tmp_path))
    for capturable in (True, False):
        profiles = (create_static_profile(model.info.inputs, 1),)
        plan = builder.build_plan(profiles, GpuAllocator(None), float, capturable)
        assert (UNSHARED_NETWORK_NAME.encode() in plan) != capturable
