"""The `grpc.health.v1.Health` service, which reports readiness."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Collection

from grpc_health.v1 import health_pb2 as pb

from framelane_server.common.errors import NotFoundError, UnavailableError, quote_text
from framelane_server.frontend.call import CallContext
from framelane_server.frontend.control import ControlClient


class HealthService:
    def __init__(self, control: ControlClient, service_names: Collection[str]) -> None:
        self._control = control
        self._service_names = {"", *service_names}
        self._changed_event = asyncio.Event()
        self._is_stopping = False
        control.add_change_listener(self._notify_watchers)

    def stop(self) -> None:
        self._is_stopping = True
        self._notify_watchers()

    async def Check(self, request: pb.HealthCheckRequest, _: CallContext) -> pb.HealthCheckResponse:
        if request.service not in self._service_names:
            raise NotFoundError(f"no service is named {quote_text(request.service)}")
        return self._get_status(request.service)

    async def List(self, _request: pb.HealthListRequest, _: CallContext) -> pb.HealthListResponse:
        statuses = {name: self._get_status(name) for name in self._service_names}
        return pb.HealthListResponse(statuses=statuses)

    async def Watch(
        self, request: pb.HealthCheckRequest, _: CallContext
    ) -> AsyncGenerator[pb.HealthCheckResponse]:
        sent_status = None
        while True:
            changed_event = self._changed_event
            if (status := self._get_status(request.service)) != sent_status:
                yield (sent_status := status)
            if self._is_stopping:
                raise UnavailableError("the server is stopping")
            await changed_event.wait()

    def _get_status(self, service_name: str) -> pb.HealthCheckResponse:
        if service_name not in self._service_names:
            return pb.HealthCheckResponse(status="SERVICE_UNKNOWN")
        return pb.HealthCheckResponse(status="SERVING" if self._control.is_ready else "NOT_SERVING")

    def _notify_watchers(self) -> None:
        self._changed_event.set()
        self._changed_event = asyncio.Event()
