"""Detects the host's GPUs, and the CPU and memory quotas of this process."""

from __future__ import annotations

import contextlib
import ctypes
import math
import os
from pathlib import Path

from framelane_server.common.config import MAX_FRONTENDS

_NVIDIA_VENDOR, _DISPLAY_CLASS = "0x10de", "0x03"
_MAX_FRONTENDS_PER_GPU = 16
_NON_FRONTEND_CORES = 4  # For the device process and gRPC's threads.


def select_gpus(device: str, root: Path = Path("/")) -> tuple[tuple[int | None, ...], str]:
    """Returns each device process's GPU index (None for the CPU), and the reason for the choice.

    `auto` selects every visible NVIDIA GPU, usable or not, so that the GPU back end reports what
    is missing. A silent fallback to the CPU would serve at a hundredth of the speed.
    """
    if device != "auto":
        names = (device.partition(":")[2] or device).split(",")
        gpus = (None if name == "cpu" else 0 if name == "cuda" else int(name) for name in names)
        return tuple(gpus), f"--device is {device}"
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return (None,), "CUDA_VISIBLE_DEVICES hides every GPU"
    if _has_nvidia_gpu(root):
        count = _count_gpus(root)
        description = f"{count} NVIDIA GPUs" if count > 1 else "an NVIDIA GPU"
        return tuple(range(count)), f"this machine has {description}"
    return (None,), "this machine has no NVIDIA GPU"


def _count_gpus(root: Path) -> int:
    """Returns at least 1. Only the driver knows the visible GPUs, and it initialises slowly."""
    count = ctypes.c_int(1)
    if len(list(root.glob("dev/nvidia[0-9]*"))) != 1:
        with contextlib.suppress(OSError):
            _initialise_driver().cuDeviceGetCount(ctypes.byref(count))
    return max(1, count.value)


def initialise_gpu_context(index: int) -> None:
    """Creates a GPU's context without the GIL, so that imports can run meanwhile.

    Errors are ignored, because the back end encounters the same error and reports it.
    """
    with contextlib.suppress(OSError):
        driver, device, context = _initialise_driver(), ctypes.c_int(), ctypes.c_void_p()
        if not driver.cuDeviceGet(ctypes.byref(device), index):
            driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)


def configure_cuda_environment() -> None:
    """Sets the variables that CUDA reads once, when it initialises."""
    # Lanes that share one of CUDA's default of 8 hardware queues wait for each other, even those
    # of different models.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")


def _initialise_driver() -> ctypes.CDLL:
    configure_cuda_environment()
    driver = ctypes.CDLL("libcuda.so.1")
    driver.cuInit(0)
    return driver


def _has_nvidia_gpu(root: Path) -> bool:
    return (
        any(root.glob("dev/nvidia[0-9]*"))
        or (root / "usr/lib/wsl/lib/libcuda.so.1").exists()
        or any(map(_is_nvidia_gpu, root.glob("sys/bus/pci/devices/*")))
    )


def _is_nvidia_gpu(pci_device: Path) -> bool:
    vendor, pci_class = (_read_text_if_present(pci_device / name) for name in ("vendor", "class"))
    return vendor.startswith(_NVIDIA_VENDOR) and pci_class.startswith(_DISPLAY_CLASS)


def count_usable_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Counts the cores that this process may run on, within its container's quota."""
    core_count = len(os.sched_getaffinity(0))
    for file_names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError):
            quota, period = " ".join((cgroup / name).read_text() for name in file_names).split()
            if quota.isdigit():
                return min(core_count, math.ceil(int(quota) / int(period)))
    return core_count


def get_memory_bytes(root: Path = Path("/")) -> int:
    """Returns the physical memory, or the lowest limit in this process's cgroup hierarchy."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for line in _read_text_if_present(root / "proc/self/cgroup").splitlines():
        _, controllers, cgroup_path = line.split(":", 2)
        if not controllers:
            mount, file_name = "sys/fs/cgroup", "memory.max"
        elif "memory" in controllers.split(","):
            mount, file_name = "sys/fs/cgroup/memory", "memory.limit_in_bytes"
        else:
            continue
        # In a container, the mount's root is the cgroup itself, and the full path may not exist.
        cgroup = Path(cgroup_path.lstrip("/"))
        for directory in (cgroup, *cgroup.parents):
            limit = _read_text_if_present(root / mount / directory / file_name).strip()
            if limit.isdigit():
                limits.append(int(limit))
    return min(limits)


def _read_text_if_present(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


def get_default_frontend_count(gpu_count: int) -> int:
    """Returns 0 for the CPU back end, which one process saturates. A GPU needs several.

    A GPU always has at least one front end, so that its device process can be restarted.
    """
    core_count = count_usable_cores()
    frontend_count = max(1, core_count // 2, core_count - _NON_FRONTEND_CORES)
    return min(frontend_count, _MAX_FRONTENDS_PER_GPU * gpu_count, MAX_FRONTENDS)
