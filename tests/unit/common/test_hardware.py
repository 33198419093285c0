"""GPU selection, and the CPU quota."""

import os
from unittest import mock

import pytest

from framelane_server.common import hardware

PCI_DEVICE_PATH = "sys/bus/pci/devices/0000:01:00.0"


def write_file_tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.fixture(autouse=True)
def driver(monkeypatch):
    driver = mock.Mock()
    monkeypatch.setattr(hardware, "_initialise_driver", lambda: driver)
    return driver


@pytest.fixture(autouse=True)
def _isolate_host(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))


@pytest.mark.parametrize(
    ("device", "expected_gpus"),
    [
        ("cpu", (None,)),
        ("cpu,cpu", (None, None)),
        ("cuda", (0,)),
        ("cuda:3", (3,)),
        ("cuda:2,0,0", (2, 0, 0)),
    ],
)
@pytest.mark.parametrize("files", [{}, {"dev/nvidia0": ""}])
def test_an_explicit_device_overrides_detection(tmp_path, files, device, expected_gpus):
    gpus, reason = hardware.select_gpus(device, write_file_tree(tmp_path, files))
    assert (gpus, reason) == (expected_gpus, f"--device is {device}")


@pytest.mark.parametrize(
    "files",
    [
        pytest.param({"dev/nvidia5": ""}, id="container"),
        pytest.param({"usr/lib/wsl/lib/libcuda.so.1": ""}, id="wsl"),
        pytest.param(
            {f"{PCI_DEVICE_PATH}/vendor": "0x10de\n", f"{PCI_DEVICE_PATH}/class": "0x030200\n"},
            id="no driver",
        ),
    ],
)
def test_auto_selects_an_nvidia_gpu(tmp_path, files):
    gpus, reason = hardware.select_gpus("auto", write_file_tree(tmp_path, files))
    assert (gpus, reason) == ((0,), "this machine has an NVIDIA GPU")


@pytest.mark.parametrize(
    "files",
    [
        pytest.param({}, id="nothing"),
        pytest.param({"dev/nvidiactl": "", "dev/nvidia-uvm": ""}, id="driver alone"),
        pytest.param(
            {f"{PCI_DEVICE_PATH}/vendor": "0x8086\n", f"{PCI_DEVICE_PATH}/class": "0x030000\n"},
            id="other gpu",
        ),
        pytest.param(
            {f"{PCI_DEVICE_PATH}/vendor": "0x10de\n", f"{PCI_DEVICE_PATH}/class": "0x040300\n"},
            id="audio",
        ),
        pytest.param({f"{PCI_DEVICE_PATH}/uevent": ""}, id="unreadable"),
    ],
)
def test_auto_selects_the_cpu_without_an_nvidia_gpu(tmp_path, files):
    gpus, reason = hardware.select_gpus("auto", write_file_tree(tmp_path, files))
    assert (gpus, reason) == ((None,), "this machine has no NVIDIA GPU")


def test_auto_selects_every_gpu_that_the_driver_reports(tmp_path, driver):
    driver.cuDeviceGetCount = lambda count: setattr(count._obj, "value", 2)
    root = write_file_tree(tmp_path, {f"dev/nvidia{n}": "" for n in range(4)})
    assert hardware.select_gpus("auto", root) == ((0, 1), "this machine has 2 NVIDIA GPUs")


@pytest.mark.parametrize(("visible", "gpu"), [("", None), ("-1", None), ("2", 0)])
def test_auto_follows_cuda_visible_devices(tmp_path, monkeypatch, visible, gpu):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert hardware.select_gpus("auto", write_file_tree(tmp_path, {"dev/nvidia0": ""}))[0] == (gpu,)


@pytest.mark.parametrize(
    ("files", "core_count"),
    [
        ({}, 16),
        ({"cpu.max": "max 100000\n"}, 16),
        ({"cpu.max": "400000 100000\n"}, 4),
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu.max": "10000 100000\n"}, 1),
        ({"cpu.max": "6400000 100000\n"}, 16),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 16),
        ({"cpu/cpu.cfs_quota_us": "100000\n", "cpu/cpu.cfs_period_us": "50000\n"}, 2),
    ],
)
def test_usable_cores_follow_the_cgroup_quota(tmp_path, files, core_count):
    assert hardware.count_usable_cores(write_file_tree(tmp_path, files)) == core_count


@pytest.mark.parametrize(
    ("core_count", "frontend_count"), [(1, 1), (2, 1), (8, 4), (16, 12), (128, 16)]
)
def test_default_frontend_count(monkeypatch, core_count, frontend_count):
    monkeypatch.setattr(hardware, "count_usable_cores", lambda: core_count)
    assert hardware.get_default_frontend_count(gpu_count=1) == frontend_count
    assert hardware.get_default_frontend_count(gpu_count=0) == 0
