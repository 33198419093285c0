"""Creates the backend for a device, after checking the driver and libraries that a GPU needs."""

from __future__ import annotations

import ctypes
import importlib.util
import platform

from framelane_server.backends.base import Backend
from framelane_server.common.config import Config
from framelane_server.common.errors import StartupError
from framelane_server.common.hardware import configure_cuda_environment
from framelane_server.ipc.ring import Ring

_CPU_HINT = "or serve from the CPU with --device cpu"
_MIN_CAPABILITY = (7, 5)  # TensorRT's minimum.
_MIN_DRIVER_CUDA_VERSION = (12, 2)  # Driver 535, which TensorRT 11 requires.
_CAPABILITY_IDS = (75, 76)  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR.


def check_gpu(index: int) -> None:
    """Raise a `StartupError` that names the fix if GPU `index` is unusable."""
    configure_cuda_environment()
    driver_major = _check_driver(index)
    if driver_major < 13 and platform.machine() != "x86_64":
        raise StartupError(
            f"TensorRT 11 has no CUDA 12 build for {platform.machine()}: "
            f"install driver 580 or newer, {_CPU_HINT}"
        )
    extra = "gpu-cu13" if driver_major >= 13 else "gpu"
    hint = f"install framelane's `{extra}` extra (`make serve` does that), {_CPU_HINT}"
    for name, modules in (("CuPy", ["cupy"]), ("TensorRT", ["tensorrt", "tensorrt_rtx"])):
        if not any(map(importlib.util.find_spec, modules)):
            raise StartupError(f"there is an NVIDIA GPU, but {name} is not installed: {hint}")
    try:
        import cupy
        from cuda.pathfinder import load_nvidia_dynamic_lib

        from framelane_server.backends.tensorrt import library  # noqa: F401

        cupy.cuda.runtime.getDeviceCount()
        nvrtc_path = load_nvidia_dynamic_lib("nvrtc").abs_path
    except (ImportError, OSError, RuntimeError) as error:
        raise StartupError(
            f"the GPU libraries do not load with this CUDA {driver_major} driver: "
            f"in a new environment, {hint}. The cause: {error}"
        ) from error
    _check_nvrtc(nvrtc_path, cupy.cuda.driver.get_build_version() // 1000, hint)


def _check_nvrtc(path: str, cupy_major: int, hint: str) -> None:
    """cuda-pathfinder loads the newest NVRTC, but CuPy needs that of its own CUDA major version."""
    major, minor = ctypes.c_int(), ctypes.c_int()
    ctypes.CDLL(path).nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    if major.value != cupy_major:
        raise StartupError(
            f"CuPy is built for CUDA {cupy_major}, but {path} is NVRTC {major.value}."
            f"{minor.value}, which a package such as PyTorch may have installed: "
            f"in a new environment, {hint}"
        )


def _check_driver(index: int) -> int:
    """Return the driver's major CUDA version. Uses ctypes, so it runs without the GPU extras."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise StartupError(
            "NVIDIA's driver (libcuda.so.1) cannot be loaded: install it, give the container a GPU "
            f"(docker run --gpus all), {_CPU_HINT}"
        ) from error

    def query_driver(function: str, *arguments: int) -> int:
        value = ctypes.c_int()
        getattr(driver, function)(ctypes.byref(value), *arguments)
        return value.value

    if status := driver.cuInit(0):
        raise StartupError(
            f"NVIDIA's driver finds no usable GPU (CUDA error {status}): "
            f"check nvidia-smi and CUDA_VISIBLE_DEVICES, {_CPU_HINT}"
        )
    major, minor = divmod(query_driver("cuDriverGetVersion") // 10, 100)
    if (major, minor) < _MIN_DRIVER_CUDA_VERSION:
        raise StartupError(
            f"the driver supports only CUDA {major}.{minor}: install 535 or newer, {_CPU_HINT}"
        )
    if index >= (count := query_driver("cuDeviceGetCount")):
        raise StartupError(f"there is no GPU {index}: use --device cuda:0 to cuda:{count - 1}")
    device = query_driver("cuDeviceGet", index)
    capability = tuple(query_driver("cuDeviceGetAttribute", a, device) for a in _CAPABILITY_IDS)
    if capability < _MIN_CAPABILITY:
        raise StartupError(
            f"GPU {index} has compute capability {capability[0]}.{capability[1]}, and TensorRT "
            f"needs 7.5: use a newer GPU, {_CPU_HINT}"
        )
    return major


def open_backend(config: Config, ring: Ring) -> Backend:
    """Import and create only the backend that `config` selects."""
    if config.gpu is None:
        from framelane_server.backends.cpu.backend import CpuBackend

        return CpuBackend(config, ring)

    check_gpu(config.gpu)
    from framelane_server.backends.tensorrt.backend import CudaBackend

    return CudaBackend(config, ring)
