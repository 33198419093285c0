"""Injects faults into a server that has this directory on its PYTHONPATH, with no product hook.

SIGUSR1 makes a device process perform a real illegal memory access, on its GPU if it has one. On
the CPU, FAULTS can name a directory. SIGUSR1 then only fails the device's health check, and the
directory's files enable these faults:

    hold           batches block before they read the ring
    fail_start     no device process can start
    block_loads    model loads block
    gpu-*          memory on a simulated GPU, whose IPC handle is the file's name

Each batch appends its process id to `started`, and each frame its first byte to `executed_tags`.
"""

import asyncio
import ctypes
import os
import signal
import sys
import time
from pathlib import Path

is_device_lost = False


def fail_device(*_):
    global is_device_lost
    is_device_lost = True
    if cupy := sys.modules.get("cupy"):
        source = 'extern "C" __global__ void illegal_write() { *(volatile int *)8 = 1; }'
        cupy.RawKernel(source, "illegal_write")((1,), (1,), ())
    elif "FAULTS" not in os.environ:
        ctypes.string_at(8)


def append_line(path, value):
    with path.open("a") as file:
        print(value, file=file)


def patch_cpu_backend(directory):
    from framelane_server.backends.cpu.backend import CpuBackend
    from framelane_server.backends.thread_lane import CpuLane
    from framelane_server.common.errors import DeviceLostError, InvalidInputError, StartupError
    from framelane_server.common.memory import DeviceMemory
    from framelane_server.scheduling.jobs import BatchResult, FrameJob, StageSeconds

    base_address, mapped_paths = os.getpid() << 32, []  # Each process has distinct addresses.

    async def run_batch(lane, batch, block=None, run_batch=CpuLane.run_batch):
        jobs = [job for _, job in batch]
        append_line(directory / "started", os.getpid())
        while (directory / "hold").exists():  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        if isinstance(jobs[0], FrameJob):
            return await run_batch(lane, batch)
        if not jobs[0].size:
            return BatchResult([InvalidInputError(f"ran in {os.getpid()}")], StageSeconds())
        for job in jobs:
            append_line(directory / "executed_tags", lane._ring[job.offset])
        return await run_batch(lane, batch)

    def attach_event_loop(_):
        if (directory / "fail_start").exists():
            raise StartupError("there is no GPU")

    def check_device(_):
        if is_device_lost:
            raise DeviceLostError("the GPU has failed")

    def create_lanes(backend, model, create_lanes=CpuBackend.create_lanes):
        while (directory / "block_loads").exists():
            time.sleep(0.01)
        return create_lanes(backend, model)

    def open_ipc(_, handle):
        path = directory / handle.decode()
        if not path.exists():
            raise InvalidInputError("cannot open the CUDA IPC handle")
        mapped_paths.append(path)
        return DeviceMemory(base_address + (len(mapped_paths) - 1 << 24), path.stat().st_size)

    def open_at_address(address):
        index, offset = divmod(address - base_address, 1 << 24)
        file = mapped_paths[index].open("r+b")
        file.seek(offset)
        return file

    def read_memory(_, memory):
        with open_at_address(memory.address) as file:
            return file.read(memory.size)

    def write_memory(_, address, data):
        with open_at_address(address) as file:
            file.write(data)

    CpuLane.run_batch = run_batch
    for method in (
        attach_event_loop,
        check_device,
        create_lanes,
        open_ipc,
        read_memory,
        write_memory,
    ):
        setattr(CpuBackend, method.__name__, method)


if any(argument.startswith("device-") for argument in sys.orig_argv) or "serve" in sys.orig_argv:
    signal.signal(signal.SIGUSR1, fail_device)
    if "FAULTS" in os.environ:
        patch_cpu_backend(Path(os.environ["FAULTS"]))
