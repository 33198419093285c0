"""Builds engines in a subprocess, whose entry point this module also is.

A build takes minutes and gigabytes of memory, often holds the GIL, and can crash. The subprocess
isolates the serving process from all of that.
"""

from __future__ import annotations

import contextlib
import functools
import json
import logging
import os
import socket
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any

from framelane_server.backends.tensorrt.allocator import GpuAllocator
from framelane_server.backends.tensorrt.engine import Engine, EngineCache, EngineSet
from framelane_server.backends.tensorrt.engine_spec import EngineSpec
from framelane_server.backends.tensorrt.library import MAX_PARALLEL_BUILDS, TIMES_KERNELS
from framelane_server.backends.tensorrt.runner import EngineRunner, KernelRaceError
from framelane_server.common.cache import FileCache
from framelane_server.common.errors import FramelaneError, ModelError
from framelane_server.common.subprocesses import (
    build_module_command,
    exit_with_parent,
    start_subprocess,
)
from framelane_server.cuda.device import bind_device, create_thread_pool, get_uuid, runtime
from framelane_server.model import Model

log = logging.getLogger(__name__)

_PROGRESS_TIMEOUT_SECONDS = 1800.0  # Between two messages from the subprocess.

# The subprocess sends these states, log lines, progress by spec index, and last None or an error.
_WAITING_FOR_LOCK = b"waiting"  # Suspends the timeout: the lock's holder has one of its own.
_RUNNING = b"running"
_Send = Callable[[object], None]


def build_engines(model: Model, specs: Sequence[EngineSpec], cache: EngineCache) -> None:
    """Build the engines of `specs` that are missing from `cache`, for the current GPU."""
    from tqdm import tqdm

    tqdm.set_lock(threading.RLock())  # Its default lock needs /dev/shm.
    parent_socket, child_socket = socket.socketpair()
    with child_socket:
        process = start_subprocess(
            build_module_command(__name__, child_socket.fileno()),
            # All processes on a GPU share its limited hardware queues.
            os.environ | {"CUDA_DEVICE_MAX_CONNECTIONS": "2"},
            pass_fds=[child_socket.fileno()],
        )
    progress_by_index: dict[int, float] = {}
    layout = "{desc} {percentage:3.0f}%|{bar}| {elapsed}"
    bar = tqdm(desc=model.info.name, total=len(specs), bar_format=layout, leave=False, disable=None)
    with process, Connection(parent_socket.detach()) as child, bar:
        try:
            _receive_message(child, model)  # A large send would block until the subprocess reads.
            child.send((model, specs, cache, runtime.getDevice()))
            while (message := _receive_message(child, model)) is not None:
                if isinstance(message, FramelaneError):
                    raise message
                if message == _WAITING_FOR_LOCK:
                    child.poll(None)
                elif isinstance(message, str):
                    with tqdm.external_write_mode(sys.stderr):
                        log.info("%s", message)
                elif isinstance(message, dict):
                    progress_by_index.update(message)
                    bar.update(max(0, sum(progress_by_index.values()) - bar.n))
        except (EOFError, ConnectionError):
            raise ModelError(f"TensorRT's build exited with status {process.wait()}") from None
        finally:
            process.kill()


def _receive_message(child: Connection[Any, Any], model: Model) -> Any:
    if not child.poll(_PROGRESS_TIMEOUT_SECONDS):
        raise ModelError(
            f"TensorRT's build of {model.info.name} made no progress for "
            f"{_PROGRESS_TIMEOUT_SECONDS:g} s, and was killed"
        )
    return child.recv()


@contextlib.contextmanager
def _acquire_lock(file_cache: FileCache, key: str, send: _Send) -> Iterator[None]:
    send(_WAITING_FOR_LOCK)
    with file_cache.lock_entry(key):
        send(_RUNNING)
        yield


def _lock_gpu(file_cache: FileCache, send: _Send) -> contextlib.AbstractContextManager[None]:
    """Serialise the builds that time kernels on the current GPU, across models and processes."""
    if not TIMES_KERNELS:
        return contextlib.nullcontext()
    return _acquire_lock(file_cache, json.dumps(["kernel timing", get_uuid()]), send)


def _build_missing_engines(
    model: Model, specs: Sequence[EngineSpec], cache: EngineCache, send: _Send
) -> None:
    from framelane_server.backends.tensorrt.builder import EngineBuilder

    name, budget_mib = model.info.name, model.build.memory_budget_mib
    get_builder = functools.cache(functools.partial(EngineBuilder, model, cache=cache.file_cache))
    builder_lock = threading.Lock()

    def build_engine(index: int, spec: EngineSpec, capturable: bool) -> None:
        allocator, plan = GpuAllocator(budget_mib), model.network
        if not isinstance(plan, bytes):
            with builder_lock:  # So that only one thread rewrites the graph.
                builder = get_builder(spec.precision, bucket=spec.bucket)
            send(f"Building {name} in {spec}")
            with _lock_gpu(cache.file_cache, send):
                plan = builder.build_plan(
                    spec.profiles, allocator, lambda done: send({index: done / 2}), capturable
                )
        engine = Engine(plan, b"", allocator, spec.specialise)
        EngineRunner(EngineSet(model, spec.precision, [engine]))  # Compiles its kernels.
        if plan is not model.network:
            cache.store_artifact(spec, "plan", plan)
        cache.store_artifact(spec, "kernels", engine.context_factory.serialise_runtime_cache())

    def build_if_missing(index: int, spec: EngineSpec) -> None:
        if cache.load_engine(model, spec, GpuAllocator(budget_mib)) is None:
            try:
                build_engine(index, spec, capturable=True)
            except KernelRaceError:
                if isinstance(model.network, bytes):
                    raise
                send(f"{name} cannot be captured in a CUDA graph, and is rebuilt")
                build_engine(index, spec, capturable=False)
        send({index: 1.0})

    # If another process is building the same model, wait for it and reuse its engines.
    with _acquire_lock(cache.file_cache, cache.create_key("build lock"), send):
        pool = create_thread_pool(MAX_PARALLEL_BUILDS, "build")
        list(pool.map(build_if_missing, range(len(specs)), specs))


def _main(parent: Connection[Any, Any]) -> None:
    send_lock = threading.Lock()

    def send_message(message: object) -> None:
        with send_lock:
            parent.send(message)

    send_message(_RUNNING)
    model, specs, cache, device = parent.recv()
    os.nice(5)
    try:
        bind_device(device)
        _build_missing_engines(model, specs, cache, send_message)
        send_message(None)
    except FramelaneError as error:
        send_message(error)
    except Exception as error:
        send_message(ModelError(f"TensorRT's build failed: {error!r}"))
    os._exit(0)  # A normal exit would wait for the builds that are still running.


if __name__ == "__main__":
    exit_with_parent()
    _main(Connection(int(sys.argv[1])))
