"""`framelane doctor`: reports this machine's versions and limits, and tests serving on it."""

from __future__ import annotations

import contextlib
import platform
import tempfile
from collections.abc import Callable
from pathlib import Path

from framelane.flags import Parser, printable
from framelane_server.commands.device_options import add_device_options
from framelane_server.common import hardware, memory_limits
from framelane_server.common.config import MIB, Config
from framelane_server.common.errors import FramelaneError, StartupError

_PACKAGES = ("framelane", "grpcio", "pillow", "av", "openvino")


def create_parser() -> Parser:
    description = (
        "Print this machine's versions and limits. Then serve a small model, and check its "
        "engine and the decoders. Exits with 1 if a check fails."
    )
    parser = Parser(prog="framelane doctor", description=description)
    add_device_options(parser, None)
    return parser


def main(argv: list[str]) -> int:
    options = create_parser().parse_args(argv)
    from framelane_server.commands.self_test import SelfTest

    gpus, reason = hardware.select_gpus(options.device)
    _run_check("Software", _describe_software)
    _run_check("Limits", lambda: _describe_limits(gpus))
    outcomes = [_run_check("Cache", lambda: _check_cache(options.cache_dir))]
    for gpu in dict.fromkeys(gpus):
        if gpu is None:
            _run_check("Device", lambda: f"the CPU, because {reason}")
        elif not _run_check(f"GPU {gpu}", lambda: _check_gpu(gpu)):  # noqa: B023
            outcomes.append(False)
            continue
        with contextlib.closing(SelfTest(gpu)) as test:
            outcomes.append(_run_check("Engine", test.start_server))
            if outcomes[-1]:
                outcomes += [_run_check(name, check) for name, check in test.checks.items()]
    return int(not all(outcomes))


def _run_check(name: str, check: Callable[[], str]) -> bool:
    """Prints what `check` returns or raises. Returns whether it passed."""
    try:
        status, text = "ok", check()
    except Exception as error:
        status, text = "FAILED", str(error) if isinstance(error, FramelaneError) else repr(error)
    print(f"{status:<7}{name + ':':<18}{printable(text)}", flush=True)
    return status == "ok"


def _describe_software() -> str:
    from importlib.metadata import version

    packages = ", ".join(f"{name} {version(name)}" for name in _PACKAGES)
    return f"{packages}, Python {platform.python_version()}, {platform.platform()}"


def _describe_limits(gpus: tuple[int | None, ...]) -> str:
    memory_mib = hardware.get_memory_bytes() // MIB
    frontend_count = hardware.get_default_frontend_count(0 if gpus[0] is None else len(gpus))
    config = Config(gpu=gpus[0], gpus=gpus, frontends=frontend_count)
    config = memory_limits.derive_limits(config, (), memory_mib)
    return (
        f"{hardware.count_usable_cores()} cores and {memory_mib} MiB of memory, so "
        f"--frontends {config.frontends} --max-request-mib {config.max_request_mib} "
        f"--max-pixels {config.max_pixels}, with a worst case of "
        f"{memory_limits.estimate_worst_case_mib(config)} MiB"
    )


def _check_cache(directory: Path) -> str:
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise StartupError(
            f"cannot write to {directory} ({error.strerror}): choose another with --cache-dir"
        ) from error
    return f"{directory} is writable"


def _check_gpu(index: int) -> str:
    from framelane_server.backends.factory import check_gpu

    check_gpu(index)
    import cupy
    import pynvml

    from framelane_server.backends.tensorrt.library import TRT_VERSION
    from framelane_server.cuda.device import bind_device, describe_device, runtime

    bind_device(index)
    free_bytes, total_bytes = runtime.memGetInfo()
    try:
        pynvml.nvmlInit()
        driver = pynvml.nvmlSystemGetDriverVersion()
    except pynvml.NVMLError:
        driver = "unknown (for GPU metrics, add `utility` to NVIDIA_DRIVER_CAPABILITIES)"
    major, minor = divmod(runtime.driverGetVersion() // 10, 100)
    return (
        f"{describe_device()}, {free_bytes // MIB} of {total_bytes // MIB} MiB free, "
        f"driver {driver}, CUDA {major}.{minor}, CuPy {cupy.__version__}, {TRT_VERSION}"
    )
