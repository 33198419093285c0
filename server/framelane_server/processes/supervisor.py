"""The control plane: reserves the ports, runs the workers and the repository, and stops them."""

from __future__ import annotations

import asyncio
import dataclasses
import functools
import logging
import os
import signal
import socket
from collections.abc import Sequence

from framelane_server.common.concurrency import run_until_first_completes
from framelane_server.common.config import MIB, Config
from framelane_server.common.errors import StartupError, UnavailableError
from framelane_server.ipc import control_messages as messages
from framelane_server.ipc.channel import Handlers
from framelane_server.ipc.control_messages import DeviceWorkerSpec, FrontendWorkerSpec, WorkerSpec
from framelane_server.ipc.ring import Ring
from framelane_server.loaders.sources import ModelCollection, ModelSource
from framelane_server.processes import runtime
from framelane_server.processes.manager import ProcessManager, WorkerHandle
from framelane_server.processes.memory_registry import MemoryRegistry
from framelane_server.telemetry.aggregator import MetricAggregator

log = logging.getLogger(__name__)

_STOP_TIMEOUT_SECONDS = 25  # Kubernetes kills a pod after 30 s by default.
# A multiple of --watchdog-seconds. Engines evicted from the cache take minutes to rebuild.
_RESTORE_TIMEOUT_FACTOR = 20


async def serve(config: Config, models: Sequence[ModelSource | ModelCollection]) -> None:
    """Serves until SIGTERM or SIGINT, and raises if any part of the server fails permanently."""
    # The ports are reserved before any slow step, so that a conflict is reported immediately.
    grpc_socket = create_listener(config.host, config.port, "--port", adds_ipv6=True)
    metrics_socket = create_listener(config.host, config.metrics_port, "--metrics-port")
    rest_socket = None
    if config.http_port is not None:
        rest_socket = reserve_port(config.host, config.http_port, "--http-port")
    log.info(
        "Listening on %s (gRPC)%s and %s (HTTP)",
        format_socket_address(grpc_socket),
        f" with {format_socket_address(rest_socket)} (REST)" if rest_socket else "",
        format_socket_address(metrics_socket),
    )
    supervisor = Supervisor(config, models, grpc_socket, rest_socket)

    async def monitor_event_loop() -> None:
        await supervisor.started_event.wait()
        await runtime.exit_if_loop_hangs(config.watchdog_seconds)

    try:
        from framelane_server.api.metrics_server import start_metrics_server

        loop, aggregator = asyncio.get_running_loop(), supervisor.metric_aggregator
        loop.add_signal_handler(signal.SIGTERM, supervisor.stop, config.drain_seconds)
        loop.add_signal_handler(signal.SIGINT, supervisor.stop, 0)
        loop.add_signal_handler(signal.SIGHUP, supervisor.repository.request_rescan)
        start_metrics_server(metrics_socket, supervisor.is_ready, config, aggregator)
        await run_until_first_completes(supervisor.run(), monitor_event_loop())
    finally:
        supervisor.process_manager.kill_workers()


class Supervisor:
    def __init__(
        self,
        config: Config,
        models: Sequence[ModelSource | ModelCollection],
        grpc_socket: socket.socket,
        rest_socket: socket.socket | None = None,
    ) -> None:
        self.metric_aggregator = aggregator = MetricAggregator()
        self.started_event = asyncio.Event()
        self._stop_event, self._drain_deadline_event = asyncio.Event(), asyncio.Event()
        self._restore_timeout = _RESTORE_TIMEOUT_FACTOR * config.watchdog_seconds
        handlers: Handlers = {}
        specs = _create_worker_specs(config, grpc_socket, rest_socket)
        self.process_manager = ProcessManager(specs, handlers, aggregator, grpc_socket)
        # The workers are already starting, so these imports do not delay them.
        from framelane_server.processes.device_pool import DevicePool
        from framelane_server.repository.repository import ModelRepository

        self._pool = DevicePool(self.process_manager, len(config.gpus), aggregator)
        self.repository = ModelRepository(config, models, self._pool)
        self._registry = MemoryRegistry(self.process_manager, config.gpus)
        handlers |= {
            messages.RegisterMemory: self._registry.register_memory,
            messages.UnregisterMemory: self._registry.unregister_memory,
            messages.UnregisterAllMemory: self._registry.unregister_all_memory,
            messages.ListModelStates: self.repository.list_model_states,
            messages.LoadModel: self.repository.load_model,
            messages.UnloadModel: self.repository.unload_model,
            messages.GetStatistics: aggregator.get_statistics,
        }

    def is_ready(self) -> bool:
        """Thread-safe."""
        can_serve = self.process_manager.is_serving and self._pool.has_models
        return can_serve and self.started_event.is_set() and not self._stop_event.is_set()

    def stop(self, drain_seconds: float) -> None:
        self._stop_event.set()
        asyncio.get_running_loop().call_later(drain_seconds, self._drain_deadline_event.set)

    async def run(self) -> None:
        try:
            await run_until_first_completes(
                self._serve_until_stopped(),
                self.process_manager.run(self._restore_device),
                self.repository.reload_lost_models(),
            )
        finally:
            self._stop_event.set()
            self.repository.close()

    async def _serve_until_stopped(self) -> None:
        await run_until_first_completes(self._stop_event.wait(), self._start_serving())
        if not (self.started_event.is_set() or self._pool.has_models):  # No call can be running.
            return
        await self._stop_event.wait()
        drain_task = asyncio.create_task(self._drain_frontends())
        await self._drain_deadline_event.wait()
        try:
            async with asyncio.timeout(_STOP_TIMEOUT_SECONDS):
                await drain_task
                await self.process_manager.stop_frontends()
        except TimeoutError:
            raise UnavailableError(f"shutdown timed out after {_STOP_TIMEOUT_SECONDS} s") from None

    async def _start_serving(self) -> None:
        await self.repository.start()
        await self.process_manager.wait_for_startup()
        self.started_event.set()
        log.info("Ready")

    async def _drain_frontends(self) -> None:
        await self.process_manager.broadcast_state(messages.Drain())
        log.info("Stopping")

    async def _restore_device(self, device: WorkerHandle) -> None:
        load_model = functools.partial(self._pool.load_on_device, device)
        try:
            async with asyncio.timeout(self._restore_timeout or None):
                await self._registry.restore_mappings(device)
                await self.repository.restore_models(load_model)
        except TimeoutError:
            raise UnavailableError(
                f"its models did not load within {self._restore_timeout:g} s "
                f"({_RESTORE_TIMEOUT_FACTOR} times --watchdog-seconds)"
            ) from None


def _create_worker_specs(
    config: Config, grpc_socket: socket.socket, rest_socket: socket.socket | None
) -> list[WorkerSpec]:
    """Returns the devices' specifications, followed by the front ends'."""
    frontend_count = max(1, config.frontends)
    max_frame_bytes = max(config.max_request_mib * MIB, 3 * config.max_pixels)
    ring = Ring.create(frontend_count, config.ring_mib * MIB, max_frame_bytes)
    address = format_socket_address(grpc_socket)
    http_bind = rest_socket.getsockname()[:2] if rest_socket else None
    device_configs = [dataclasses.replace(config, gpu=gpu) for gpu in config.gpus]
    return [
        *(DeviceWorkerSpec(each, ring, index) for index, each in enumerate(device_configs)),
        *(FrontendWorkerSpec(config, ring, i, address, http_bind) for i in range(frontend_count)),
    ]


def create_listener(host: str, port: int, flag: str, adds_ipv6: bool = False) -> socket.socket:
    """Listens on `port`. An error names `flag` as the way to change it.

    With `adds_ipv6`, 0.0.0.0 includes the IPv6 interfaces, as it does for every gRPC server.
    """
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if adds_ipv6 and address[0] == "0.0.0.0" and socket.has_dualstack_ipv6():
            family, address = socket.AF_INET6, ("::", port)
        is_dual_stack = family == socket.AF_INET6 and socket.has_dualstack_ipv6()
        return socket.create_server(address, family=family, dualstack_ipv6=is_dual_stack)
    except (socket.gaierror, UnicodeError) as error:
        raise StartupError(f"cannot resolve --host {host!r}: {error}") from error
    except OSError as error:
        reason = os.strerror(error.errno or 0).lower()
        raise StartupError(
            f"cannot listen on {host} port {port}: {reason}; choose another {flag} or --host"
        ) from error


def reserve_port(host: str, port: int, flag: str) -> socket.socket:
    """Binds a port that the front ends can share, and that excludes any other server.

    With SO_REUSEPORT alone, it would join another server's port and receive part of its traffic.
    `create_listener` fails if another server listens on or has reserved the port.
    """
    with create_listener(host, port, flag) as probe:
        family, address = probe.family, probe.getsockname()
    reservation = socket.socket(family)
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    try:
        reservation.bind(address)
    except OSError:  # A server without SO_REUSEPORT has left connections in TIME_WAIT.
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(address)
    return reservation


def format_socket_address(bound_socket: socket.socket) -> str:
    host, port = bound_socket.getsockname()[:2]
    return f"[{host}]:{port}" if bound_socket.family == socket.AF_INET6 else f"{host}:{port}"
