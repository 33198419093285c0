"""Starts and restarts the workers, and connects each front end to each device."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import logging
import math
import os
import pickle
import socket
import subprocess
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence

from framelane_server.common.concurrency import run_until_first_completes
from framelane_server.common.errors import FramelaneError, StartupError, UnavailableError
from framelane_server.common.memory import create_memfd
from framelane_server.common.subprocesses import build_module_command, start_subprocess
from framelane_server.ipc import control_messages as messages
from framelane_server.ipc.channel import Channel, Handlers
from framelane_server.ipc.codec import Message
from framelane_server.ipc.connections import ConnectionDistributor, ReceiveConnections
from framelane_server.ipc.control_messages import DeviceWorkerSpec, WorkerSockets, WorkerSpec
from framelane_server.processes.worker import create_role
from framelane_server.telemetry import metrics
from framelane_server.telemetry.aggregator import MetricAggregator

log = logging.getLogger(__name__)

MAX_CONSECUTIVE_FAILURES = 5
_FAILURE_RESET_SECONDS = 60  # A worker that has served for this long resets the failure count.
_PING_INTERVAL_SECONDS = 0.5
# The minimum ping timeout at start-up: imports and the first load can hold the GIL for a long time,
# and no client waits for them.
_START_TIMEOUT_SECONDS = 120
_EXIT_TIMEOUT_SECONDS = 20  # The driver is slow to free a GPU's memory.

_worker_ids = itertools.count()

type RestoreFunction = Callable[[WorkerHandle], Awaitable[None]]


class WorkerHandle:
    """The supervisor's handle on a device or a front end, whose messages go to `handlers`."""

    def __init__(self, spec: WorkerSpec, handlers: Handlers) -> None:
        self.spec = spec
        self.worker_id = next(_worker_ids)
        self.is_serving = False
        self.reaped_event = asyncio.Event()  # It has exited, and none of its jobs remain.
        self._sockets, self._remote_sockets = WorkerSockets.create_pair()
        self.channel = Channel(handlers, self._sockets.channel_socket)

    def attach_peer(self, peer: WorkerHandle, connection: socket.socket) -> None:
        self.send_socket(connection, messages.AttachPeer(peer.worker_id, peer.spec.index))

    def send_socket(self, connection: socket.socket, message: Message[None]) -> None:
        """Passes `connection` to the worker's handler of `message`, and closes it here."""
        with connection, contextlib.suppress(ConnectionError):  # `monitor_health` reports an exit.
            self._sockets.send_socket(connection)
            self.channel.notify(message)

    async def wait_for_reply[ResultT](self, reply: Awaitable[ResultT]) -> ResultT | None:
        """Returns the worker's reply, or None once the worker has been reaped."""
        try:
            return await reply
        except (UnavailableError, StartupError):  # It has exited, or failed to start.
            await self.reaped_event.wait()
            return None

    async def monitor_health(self) -> None:
        """Raises when the worker's process exits or hangs, or its device fails."""
        timeout = self.spec.config.watchdog_seconds or math.inf
        while True:
            reply, waited = self.channel.call(messages.Ping()), 0.0
            try:
                # Counting intervals excludes any time in which this process was suspended too.
                while not (await asyncio.wait([reply], timeout=_PING_INTERVAL_SECONDS))[0]:
                    waited += _PING_INTERVAL_SECONDS
                    if waited >= max(timeout, 0 if self.is_serving else _START_TIMEOUT_SECONDS):
                        raise UnavailableError(f"it has hung for {waited:g} s (--watchdog-seconds)")
            finally:
                reply.cancel()
            reply.result()
            await asyncio.sleep(_PING_INTERVAL_SECONDS)


class InProcessWorker(WorkerHandle):
    """A worker on the supervisor's event loop, for `--frontends 0`. It cannot be restarted."""

    def __init__(self, spec: WorkerSpec, handlers: Handlers) -> None:
        super().__init__(spec, handlers)
        self.role = create_role(spec, self.worker_id, self._remote_sockets)


class SubprocessWorker(WorkerHandle):
    def __init__(self, spec: WorkerSpec, handlers: Handlers, aggregator: MetricAggregator) -> None:
        super().__init__(spec, handlers)
        self._aggregator = aggregator
        self._store_fd = aggregator.add_process()
        fds = self._store_fd, *(remote.fileno() for remote in self._remote_sockets)
        arguments = f"{spec.kind}-{spec.index}", self.worker_id, *fds
        # Writing the specification to a pipe could block until the subprocess reads it.
        with os.fdopen(create_memfd("framelane-worker-spec"), "w+b") as file:
            pickle.dump(spec, file)
            file.seek(0)
            self.process = start_subprocess(
                build_module_command(create_role.__module__, *arguments),
                stdin=file,
                pass_fds=(spec.ring.fd, *fds),
                process_group=0,  # Ctrl-C reaches only the supervisor, which orders the shutdown.
            )
        for remote in self._remote_sockets:
            remote.close()

    async def kill(self) -> int:
        """Returns the exit status, once the process can no longer access any memory."""
        self.process.kill()
        try:
            return await asyncio.to_thread(self.process.wait, _EXIT_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            raise UnavailableError(
                f"{self.spec.name} did not exit within {_EXIT_TIMEOUT_SECONDS} s of SIGKILL"
            ) from None

    async def close(self) -> None:
        await self.channel.close()
        self._sockets.descriptor_socket.close()
        self._aggregator.remove_process(self._store_fd)


class ProcessManager:
    def __init__(
        self,
        specs: Sequence[WorkerSpec],
        handlers: Handlers,
        aggregator: MetricAggregator,
        grpc_socket: socket.socket,
    ) -> None:
        """Starts the workers. `handlers` receive the front ends' messages."""
        self._handlers, self._aggregator = handlers, aggregator
        self._distributor = ConnectionDistributor(grpc_socket)
        self.active_devices: list[WorkerHandle] = []  # Those that accept jobs.
        self.started_devices: set[WorkerHandle] = set()  # Also restoring, or failed and not reaped.
        self._frontends: list[WorkerHandle] = []  # Includes exited ones whose jobs still run.
        self._changed_event = asyncio.Event()
        self._state_messages: dict[type, Message[None]] = {}
        self._has_started = self._is_stopping = False
        config = specs[0].config
        self.workers = [
            SubprocessWorker(spec, handlers, aggregator)
            if config.frontends or (isinstance(spec, DeviceWorkerSpec) and len(config.gpus) > 1)
            else InProcessWorker(spec, handlers)
            for spec in specs
        ]

    @property
    def is_serving(self) -> bool:
        """Thread-safe."""
        return bool(self.active_devices) and any(worker.is_serving for worker in self._frontends[:])

    @property
    def subprocess_workers(self) -> list[SubprocessWorker]:
        return [worker for worker in self.workers if isinstance(worker, SubprocessWorker)]

    async def run(self, restore: RestoreFunction) -> None:
        """Supervises the workers, and raises when one has failed permanently.

        `restore` prepares a new device process, which accepts jobs as soon as it returns.
        """
        with contextlib.closing(self._distributor):
            await run_until_first_completes(
                self._accept_until_stopping(),
                *(self._supervise_worker(index, restore) for index in range(len(self.workers))),
            )

    async def wait_until(self, condition: Callable[[], object]) -> None:
        while not condition():
            self._changed_event.clear()
            await self._changed_event.wait()

    async def wait_for_startup(self) -> None:
        """Waits for every worker. Until this returns, a failure stops the server with no retry."""
        await self.wait_until(
            lambda: len(self._frontends) + len(self.active_devices) == len(self.workers)
        )
        await self.wait_until(lambda: all(worker.is_serving for worker in self._frontends))
        self._has_started = True
        for device in self.active_devices:
            device.is_serving = True

    async def call_frontends[ResultT](self, message: Message[ResultT]) -> list[ResultT | None]:
        """Returns each front end's result, or None for one that exits, after its last job."""
        return await _call_workers(self._frontends, message)

    async def broadcast_state(self, message: Message[None]) -> None:
        """Calls every front end. A later one receives the last message of each type at start-up."""
        self._state_messages[type(message)] = message
        await self.call_frontends(message)

    async def stop_frontends(self) -> None:
        self._is_stopping = True
        self._changed_event.set()
        await self.call_frontends(messages.Stop())

    def kill_workers(self) -> None:
        for worker in self.subprocess_workers:
            worker.process.kill()
        for worker in self.subprocess_workers:
            with contextlib.suppress(subprocess.TimeoutExpired):
                worker.process.wait(2)

    async def _accept_until_stopping(self) -> None:
        await run_until_first_completes(
            self._distributor.accept_connections(), self.wait_until(lambda: self._is_stopping)
        )
        await asyncio.Future()

    async def _supervise_worker(self, index: int, restore: RestoreFunction) -> None:
        failure_count = 0
        while True:
            worker, start_time = self.workers[index], time.monotonic()
            try:
                await run_until_first_completes(
                    self._run_worker(worker, restore), worker.monitor_health()
                )
            except FramelaneError as error:
                if worker.is_serving and time.monotonic() - start_time > _FAILURE_RESET_SECONDS:
                    failure_count = 0
                failure_count += 1
                await self._restart_worker(index, error, failure_count)

    async def _run_worker(self, worker: WorkerHandle, restore: RestoreFunction) -> None:
        if isinstance(worker.spec, DeviceWorkerSpec):
            await worker.channel.call(messages.Start())
            self.started_devices.add(worker)
            await restore(worker)
            self.active_devices.append(worker)
            for frontend in self._frontends:
                _connect_workers(frontend, worker)
            worker.is_serving = self._has_started
        else:
            await self.wait_until(lambda: not self._is_stopping)  # It would be killed mid-call.
            self._frontends.append(worker)
            for message in self._state_messages.values():
                worker.channel.notify(message)
            for device in self.active_devices:
                _connect_workers(worker, device)
            await worker.channel.call(messages.Start())
            worker.send_socket(self._distributor.add_frontend(), ReceiveConnections())
            worker.is_serving = True
        self._changed_event.set()
        if self._has_started:
            log.info("The new %s is serving", worker.spec.name)
        await worker.channel.call(messages.Monitor())
        await asyncio.Future()  # A front end has stopped on request.

    async def _restart_worker(self, index: int, error: FramelaneError, failure_count: int) -> None:
        worker = self.workers[index]
        spec, has_exited = worker.spec, worker.channel.closed_event.is_set()
        worker.is_serving = False
        if worker in self.active_devices:
            self.active_devices.remove(worker)
            for frontend in self._frontends:
                frontend.channel.notify(messages.DeactivateDevice(worker.worker_id))
        if not isinstance(worker, SubprocessWorker) or not (self._has_started or has_exited):
            raise error
        should_restart = (
            self._has_started and failure_count < MAX_CONSECUTIVE_FAILURES and not self._is_stopping
        )
        if should_restart:  # The replacement runs its imports while the failed worker is reaped.
            self.workers[index] = SubprocessWorker(spec, self._handlers, self._aggregator)
        status = await worker.kill()
        reason = spec.name + (f" exited with status {status}" if has_exited else f": {error}")
        if not (should_restart or self._is_stopping):
            suffix = f"; it has failed {failure_count} consecutive times" * (failure_count > 1)
            raise UnavailableError(reason + suffix)
        log.error("%s%s", reason, "; restarting it" if should_restart else "")
        await self._reap_worker(worker)
        if not should_restart:
            await asyncio.Future()
        metrics.RESTARTS.labels(spec.kind).inc()

    async def _reap_worker(self, worker: SubprocessWorker) -> None:
        await worker.close()
        detach = messages.DetachPeer(worker.worker_id)
        if isinstance(worker.spec, DeviceWorkerSpec):
            # Only now may the ring space of its jobs be reused.
            self.started_devices.discard(worker)
            for frontend in self._frontends:
                frontend.channel.notify(detach)
        else:
            await _call_workers(self.started_devices, detach)
            worker.spec.ring.clear_partition(worker.spec.index)
            self._frontends.remove(worker)
        worker.reaped_event.set()


def _connect_workers(frontend: WorkerHandle, device: WorkerHandle) -> None:
    if frontend.channel.closed_event.is_set():  # It has exited, and its last batches are running.
        return
    device_socket, frontend_socket = socket.socketpair()
    device.attach_peer(frontend, device_socket)
    frontend.attach_peer(device, frontend_socket)


async def _call_workers[ResultT](
    workers: Iterable[WorkerHandle], message: Message[ResultT]
) -> list[ResultT | None]:
    replies = [worker.wait_for_reply(worker.channel.call(message)) for worker in workers]
    return await asyncio.gather(*replies)
