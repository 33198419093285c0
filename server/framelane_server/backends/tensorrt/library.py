"""Loads the TensorRT library, and hides the differences between TensorRT and TensorRT for RTX."""

from __future__ import annotations

import contextlib
import importlib.util
import logging
import re
import threading
from collections.abc import Iterator
from typing import Any

from framelane_server.common.cache import FileCache
from framelane_server.common.errors import ModelError
from framelane_server.model import BuildSettings

log = logging.getLogger(__name__)

IS_RTX = importlib.util.find_spec("tensorrt") is None
trt: Any = importlib.import_module("tensorrt_rtx" if IS_RTX else "tensorrt")
TRT_VERSION = f"{'TensorRT for RTX' if IS_RTX else 'TensorRT'} {trt.__version__}"
# TensorRT selects kernels by timing them on the GPU, which a concurrent build would disturb.
TIMES_KERNELS = not IS_RTX
MAX_PARALLEL_BUILDS = 1 if TIMES_KERNELS else 4
# TensorRT for RTX 1.6 returned wrong values from the layers after those of Depth Anything's neck.
AVOIDS_TRANSPOSED_CONVOLUTIONS = IS_RTX
INT8_ERROR_HINT = (
    f"; {TRT_VERSION} has no INT8 convolutions: use TensorRT (the gpu or gpu-cu13 extra), "
    "--device cpu or another precision"
    if IS_RTX
    else ""
)
_HOPPER_CAPABILITY_MAJOR = 9
_SOURCE_LOCATION = re.compile(r" ?In \S+ at \S+:\d+|\[\w+\.cpp::\S+\] ")


class _TrtLogger(trt.ILogger):  # type: ignore[misc]
    _errors = threading.local()  # So that no caller receives another's error.

    def log(self, severity: object, message: str) -> None:
        if severity in (trt.ILogger.INTERNAL_ERROR, trt.ILogger.ERROR):
            self._errors.last = message
        if severity not in (trt.ILogger.INFO, trt.ILogger.VERBOSE):
            log.debug("TensorRT: %s", message)

    def pop_last_error(self) -> str:
        """Return and clear this thread's latest error message."""
        error = vars(self._errors).pop("last", "")
        return " ".join(_SOURCE_LOCATION.sub("", error).split()) or "no error was logged"


TRT_LOGGER = _TrtLogger()
trt.init_libnvinfer_plugins(TRT_LOGGER, "")


def check_settings(settings: BuildSettings) -> None:
    for name in ("timing_iterations", "timing_cache", "persistent_cache_mib"):
        if IS_RTX and getattr(settings, name) is not None:
            raise ModelError(f"{TRT_VERSION} has no {name}: remove the setting, or use TensorRT")


def may_have_kernel_race(capability_major: int) -> bool:
    """Return whether a kernel can overwrite memory that its predecessor is still reading.

    From Hopper on, a kernel may start before its predecessor ends (programmatic dependent launch).
    TensorRT for RTX 1.6 uses that, and returns wrong outputs for ResNet-50: always in FP32, and in
    FP16 for about one in 400 single images that share the GPU.
    """
    return IS_RTX and capability_major >= _HOPPER_CAPABILITY_MAJOR


def has_confirmed_kernel_race(capability_major: int) -> bool:
    """The race has been observed only on Hopper. On later GPUs, protection is a precaution."""
    return IS_RTX and capability_major == _HOPPER_CAPABILITY_MAJOR


def configure_builder(config: Any, target_current_gpu: bool, is_static: bool) -> None:
    if IS_RTX:
        if is_static:  # Graph capture needs this flag. An engine with dynamic shapes crashes on it.
            config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)
        if target_current_gpu:
            config.num_compute_capabilities = 1
            config.set_compute_capability(trt.ComputeCapability.CURRENT, 0)


@contextlib.contextmanager
def use_timing_cache(config: Any, cache: FileCache | None, key: str) -> Iterator[None]:
    """Give a build the kernel timings in `cache`, and store those that it adds."""
    if IS_RTX:
        yield
    elif cache is None:
        config.set_flag(trt.BuilderFlag.DISABLE_TIMING_CACHE)
        yield
    else:
        timings = config.create_timing_cache(cache.read_entry(key) or b"")
        config.set_timing_cache(timings, False)
        yield
        with cache.lock_entry(key):  # A build on another GPU of this type may have added timings.
            timings.combine(config.create_timing_cache(cache.read_entry(key) or b""), False)
            cache.write_entry(key, bytes(timings.serialize()))


def get_plan_errors(runtime: Any, plan: bytes | memoryview) -> list[str]:
    """Return the reasons why `plan` does not load, which the log of TensorRT for RTX omits."""
    if IS_RTX and len(plan) >= runtime.engine_header_size:
        _, error_mask = runtime.get_engine_validity(plan[: runtime.engine_header_size])
        errors = trt.EngineInvalidityDiagnostics.__members__.items()
        return [name.lower().replace("_", " ") for name, bit in errors if error_mask & int(bit)]
    return []


def can_capture(context: Any, stream: int) -> bool:
    """Return False if a capture is known to fail. TensorRT has no query for that."""
    return bool(context.is_stream_capturable(stream)) if IS_RTX else True


class ContextFactory:
    """Creates an engine's execution contexts, whose activation memory the caller provides.

    TensorRT for RTX compiles kernels for its first context, unless `runtime_cache` has them from
    an earlier `serialise_runtime_cache`. By default it also compiles for each new shape in the
    background, and swaps in unverified kernels. So it compiles eagerly with `specialise`, for an
    engine that runs a few known shapes, and otherwise never.
    """

    def __init__(self, engine: Any, runtime_cache: bytes, specialise: bool) -> None:
        self._engine = engine
        self._config = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        if IS_RTX:
            config = engine.create_runtime_config()
            config.set_execution_context_allocation_strategy(self._config)
            strategies = trt.DynamicShapesKernelSpecializationStrategy
            config.dynamic_shapes_kernel_specialization_strategy = (
                strategies.EAGER if specialise else strategies.NONE
            )
            self._runtime_cache = config.create_runtime_cache()
            if runtime_cache:
                self._runtime_cache.deserialize(runtime_cache)
            config.set_runtime_cache(self._runtime_cache)
            self._config = config

    def create_context(self) -> Any:
        return self._engine.create_execution_context(self._config)

    def serialise_runtime_cache(self) -> bytes:
        return bytes(self._runtime_cache.serialize()) if IS_RTX else b""
