"""The front-end role: the gRPC and REST servers, which submit jobs to the devices."""

from __future__ import annotations

import asyncio
import gc
import socket
from collections.abc import Awaitable, Callable

from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from framelane_proto.inference import inference_pb2
from framelane_proto.v1 import vision_pb2
from framelane_server.api.dispatch import add_service
from framelane_server.api.grpc_server import GrpcServer, run_self_test
from framelane_server.api.health import HealthService
from framelane_server.api.interceptor import RequestInterceptor
from framelane_server.api.open_inference import OpenInferenceService
from framelane_server.api.receiver import MessageReceiver
from framelane_server.api.video import VideoService
from framelane_server.api.vision import VisionService
from framelane_server.common.config import MIB, Config
from framelane_server.frontend.control import ControlClient
from framelane_server.frontend.service import InferenceService
from framelane_server.ipc.connections import ConnectionReceiver
from framelane_server.ipc.control_messages import FrontendWorkerSpec
from framelane_server.telemetry import calls

_GRACE_SECONDS = 20
# Calls create no reference cycles, yet a few dozen in flight would exceed the default threshold.
_GC_THRESHOLD = 50_000
_MAX_SPIN_SECONDS = 0.003
_MIN_SPIN_FRONTENDS = 2
_BUSY_REQUEST_COUNT, _BUSY_POLL_SECONDS = 8, 0.001

_VISION = vision_pb2.DESCRIPTOR.services_by_name["Vision"]
_INFERENCE = inference_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"]
_HEALTH = health_pb2.DESCRIPTOR.services_by_name["Health"]
_REFLECTION = reflection_pb2.DESCRIPTOR.services_by_name["ServerReflection"]


class FrontendRole:
    def __init__(self, spec: FrontendWorkerSpec, control: ControlClient) -> None:
        self._spec, self._control = spec, control
        # Spinning needs a spare core, and in a device's process it would withhold the GIL.
        self._may_spin = (
            spec.config.gpu is not None and spec.config.frontends >= _MIN_SPIN_FRONTENDS
        )
        self._service = service = InferenceService(spec.config, control)
        self._interceptor = RequestInterceptor(spec.config, service.admission, service.stalls)
        self._receiver = MessageReceiver(spec.config, service.admission, service.stalls)
        control.add_change_listener(self._receiver.reset_memory_baseline)
        names = [each.full_name for each in (_VISION, _INFERENCE, _HEALTH, _REFLECTION)]
        self._health = HealthService(control, names)
        self._server = GrpcServer(_get_grpc_options(spec.config), self._get_poll_delay)
        vision = VisionService(service)
        for descriptor, servicer in (
            (_VISION, vision),
            (_VISION, VideoService(service, control, vision.create_request)),
            (_INFERENCE, OpenInferenceService(service)),
            (_HEALTH, self._health),
            (_REFLECTION, reflection.aio.ReflectionServicer(names)),
        ):
            add_service(self._server, descriptor, servicer, self._interceptor, self._receiver)
        self._connection_receiver: ConnectionReceiver | None = None
        self._stop_functions: list[Callable[[float], Awaitable[None]]] = [self._server.stop]

    async def start(self) -> None:
        calls.start_tracing(self._spec.config.otlp_endpoint)
        gc.set_threshold(_GC_THRESHOLD)
        await run_self_test()
        self._server.set_credentials(self._interceptor.credentials.create_grpc_credentials())
        await self._server.start()
        if self._spec.http_bind:
            from framelane_server.api.http.server import HttpServer

            http_server = HttpServer(self._service, self._interceptor, self._spec.address)
            await http_server.start(*self._spec.http_bind)
            self._stop_functions.append(http_server.stop)

    def receive_connections(self, distributor: socket.socket) -> None:
        self._connection_receiver = ConnectionReceiver(distributor, self._server.adopt_connection)

    async def monitor_servers(self) -> None:
        await self._server.wait_until_stopped()

    async def stop(self) -> None:
        if self._connection_receiver:
            self._connection_receiver.close()
        self._receiver.stop_streams()
        self._health.stop()
        await asyncio.gather(*(stop(_GRACE_SECONDS) for stop in self._stop_functions))
        await asyncio.to_thread(calls.stop_tracing)

    def _get_poll_delay(self, idle_seconds: float) -> float | None:
        """Avoids wake-ups: a busy front end polls on a timer, and one with a lone call spins."""
        request_count = self._service.admission.request_count
        if request_count >= _BUSY_REQUEST_COUNT:
            return _BUSY_POLL_SECONDS
        if not self._may_spin or idle_seconds > _MAX_SPIN_SECONDS:
            return None
        is_lone = max(request_count, self._interceptor.open_call_count) == 1
        return 0 if is_lone and not self._control.count_other_frontends_jobs() else None


def _get_grpc_options(config: Config) -> list[tuple[str, int]]:
    options = [
        ("grpc.per_message_decompression", 0),  # See api/decompression.py.
        ("grpc.max_receive_message_length", config.max_request_mib * MIB),
        # gRPC cancels new calls when this many have not been accepted. CANCELLED is the wrong
        # status, so this is only a fallback memory limit.
        ("grpc.server.max_pending_requests", config.max_pending_calls),
        ("grpc.server.max_pending_requests_hard_limit", config.max_pending_calls),
        # One connection cannot reach that limit: its client queues the excess instead.
        ("grpc.max_concurrent_streams", config.max_pending_calls),
        # This would count finished calls until they are freed, and reset compliant clients' calls.
        ("grpc.http.overload_protection", 0),
        ("grpc.http2.min_ping_interval_without_data_ms", 5000),
        # The streams of an unreachable client would otherwise keep their slots for two hours.
        ("grpc.keepalive_time_ms", 120_000),
    ]
    if config.receive_window_kib:
        # gRPC's default window buffers 4 MiB or more of a call before its admission.
        # This is also the connection's window: with 128 KiB, one-image calls take 40% more CPU.
        options += [
            ("grpc.http2.bdp_probe", 0),
            ("grpc.http2.lookahead_bytes", config.receive_window_kib << 10),
            ("grpc.http2.max_frame_size", 4 * MIB),
        ]
    if config.max_connection_seconds:
        # gRPC's default grace period is infinite, so open calls always finish.
        age_ms = min(round(1000 * config.max_connection_seconds), 2**31 - 2)
        options.append(("grpc.max_connection_age_ms", max(1, age_ms)))
    return options
