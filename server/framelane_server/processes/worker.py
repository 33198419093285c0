"""Constructs a worker's role. This module is also the entry point of worker subprocesses."""

from __future__ import annotations

import asyncio
import gc
import pickle
import signal
import socket
import sys
import threading

from framelane_server.common.errors import FramelaneError
from framelane_server.common.hardware import initialise_gpu_context
from framelane_server.common.memory import use_single_malloc_arena
from framelane_server.common.subprocesses import exit_with_parent
from framelane_server.ipc.channel import Channel
from framelane_server.ipc.codec import Message
from framelane_server.ipc.control_messages import DeviceWorkerSpec, WorkerSockets, WorkerSpec
from framelane_server.processes import runtime
from framelane_server.telemetry.store import get_process_store


def create_role(spec: WorkerSpec, worker_id: int, sockets: WorkerSockets) -> object:
    """Imports and constructs the role, which handles the supervisor's messages from then on."""
    if isinstance(spec, DeviceWorkerSpec):
        from framelane_server.processes.device import DeviceRole

        return DeviceRole(spec, sockets)
    from framelane_server.frontend.control import ControlClient
    from framelane_server.processes.frontend import FrontendRole

    return ControlClient(spec, worker_id, sockets, FrontendRole)


async def _run_role(spec: WorkerSpec, worker_id: int, sockets: WorkerSockets) -> None:
    try:
        _role = create_role(spec, worker_id, sockets)
    except FramelaneError as error:
        # It is the reply to every call, so that the supervisor logs it once for all workers.
        handlers = dict.fromkeys(Message.__subclasses__(), lambda *_, error=error: error)
        _role = Channel(handlers, sockets.channel_socket)
    gc.freeze()
    gc.enable()
    await asyncio.Future()


def _main() -> None:
    exit_with_parent()
    # A service manager may signal every process, but the supervisor decides the shutdown order.
    # SIGTTOU: progress bars and logs go to a terminal on which this is a background process.
    for signal_number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGTTOU):
        signal.signal(signal_number, signal.SIG_IGN)

    gc.disable()  # Imports create no garbage, and their objects never need to be scanned.
    worker_id, store_fd, *socket_fds = map(int, sys.argv[2:])  # The first is a name for `ps`.
    spec: WorkerSpec = pickle.load(sys.stdin.buffer)
    if not isinstance(spec, DeviceWorkerSpec):
        use_single_malloc_arena()
    elif spec.config.gpu is not None:
        threading.Thread(target=initialise_gpu_context, args=[spec.config.gpu], daemon=True).start()
    get_process_store(store_fd)
    runtime.configure_process(spec.config)
    sockets = WorkerSockets(*(socket.socket(fileno=fd) for fd in socket_fds))
    runtime.run(_run_role(spec, worker_id, sockets))


if __name__ == "__main__":
    _main()
