"""Patches pynvml to report one GPU, for a server that runs on the CPU."""

import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

UUID = "GPU-00000000-1111-2222-3333-444444444444"
MEMORY_USED, MEMORY_TOTAL = 1_234_567_890, 85_520_809_984


def create_sitecustomize_environment(directory, code):
    """Returns an environment in which each Python process starts by running `code`."""
    (directory / "sitecustomize.py").write_text(code)
    return {"PYTHONPATH": os.pathsep.join([str(directory), *filter(None, sys.path)])}


def create_environment(directory):
    """Returns a `Server` environment. NVML hangs while `directory` contains a file named `hang`."""
    return create_sitecustomize_environment(
        directory, f"import tests.support.fake_nvml as f; f.install_fake({str(directory)!r})"
    )


def install_fake(directory):
    if "serve" not in sys.orig_argv:
        return
    import pynvml

    from framelane_server.telemetry.nvml import GPU_IN_USE_KEY
    from framelane_server.telemetry.store import get_process_store

    def get_handle(uuid):
        while Path(directory, "hang").exists():
            time.sleep(0.05)
        assert uuid == UUID

    def raise_unsupported(_gpu):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    mock.patch.multiple(
        pynvml,
        nvmlInit=lambda: None,
        nvmlDeviceGetHandleByUUID=get_handle,
        nvmlDeviceGetUtilizationRates=lambda _gpu: SimpleNamespace(gpu=87),
        nvmlDeviceGetMemoryInfo=lambda *_: SimpleNamespace(used=MEMORY_USED, total=MEMORY_TOTAL),
        nvmlDeviceGetPowerUsage=lambda _gpu: 312_500,
        nvmlDeviceGetDecoderUtilization=lambda _gpu: (42, 200_000),
        nvmlDeviceGetEnforcedPowerLimit=lambda _gpu: 700_000,
        nvmlDeviceGetTotalEnergyConsumption=raise_unsupported,
    ).start()
    get_process_store().get_values((GPU_IN_USE_KEY, UUID), 1)
