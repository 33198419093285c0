"""Serves the HTTP APIs over HTTP/1.1, with the gRPC server's credentials, limits and metrics."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import time
from collections.abc import Awaitable, Callable
from typing import cast

from aiohttp import web

from framelane_server.api.http.bodies import create_error_response
from framelane_server.api.http.connections import Connection, ConnectionLimiter
from framelane_server.api.http.origins import OriginPolicy
from framelane_server.api.http.page import add_page_routes
from framelane_server.api.http.routes import Route
from framelane_server.api.http.vision import VisionRoutes
from framelane_server.api.interceptor import INFERENCE_METHODS, RequestInterceptor
from framelane_server.api.open_inference.rest import OpenInferenceRoutes
from framelane_server.common.errors import FramelaneError, PermissionDeniedError, drop_traceback
from framelane_server.frontend.call import CallContext
from framelane_server.frontend.service import InferenceService

_TLS_HANDSHAKE_TIMEOUT_SECONDS = 10
_CANCEL_TIMEOUT_SECONDS = 0.5  # For the calls that outlast the grace period.


class HttpServer:
    def __init__(
        self, service: InferenceService, interceptor: RequestInterceptor, grpc_address: str
    ) -> None:
        self._service, self._interceptor = service, interceptor
        vision = VisionRoutes(service, int(grpc_address.rpartition(":")[2]))
        self._routes = [*vision.routes, *OpenInferenceRoutes(service).routes]
        self._origins = OriginPolicy(service.config)
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_stopping = False
        self._limiter = ConnectionLimiter(service.config, service.admission)

    async def start(self, host: str, port: int) -> None:
        app = web.Application(middlewares=[self._run_handler])
        for route in self._routes:
            handler = functools.partial(self._handle_request, route)
            app.router.add_route(route.verb, route.path, handler)
        add_page_routes(app.router)
        self._runner = web.AppRunner(
            app, handler_cancellation=True, shutdown_timeout=_CANCEL_TIMEOUT_SECONDS
        )
        await self._runner.setup()
        ssl_context = self._interceptor.credentials.create_ssl_context()
        self._listener = await asyncio.get_running_loop().create_server(
            functools.partial(Connection, cast(web.Server, self._runner.server), self._limiter),
            host,
            port,
            ssl=ssl_context,
            ssl_handshake_timeout=_TLS_HANDSHAKE_TIMEOUT_SECONDS if ssl_context else None,
            reuse_port=True,
            backlog=4096,
        )

    async def stop(self, grace_seconds: float) -> None:
        # aiohttp's shutdown stops reading, so a body in transit would never complete.
        self._is_stopping = True
        self._listener.close()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(grace_seconds):
                while self._tasks:  # Each open connection may send one more request.
                    await asyncio.wait(self._tasks)
        await self._runner.cleanup()

    @web.middleware
    async def _run_handler(
        self, request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
    ) -> web.StreamResponse:
        """Tracks every request, including one with no route, and returns its error as JSON."""
        cast(Connection, request.protocol).start_request(request)
        response: web.StreamResponse
        try:
            self._origins.check_request(request)
            is_preflight = self._origins.is_preflight(request)
            response = web.Response(status=204) if is_preflight else await handler(request)
        except PermissionDeniedError as error:
            response = create_error_response(error)
        except web.HTTPException as error:
            headers = {"Allow": error.headers["Allow"]} if "Allow" in error.headers else None
            content = {"error": error.reason}
            response = web.json_response(content, status=error.status, headers=headers)
        self._origins.add_cors_headers(request, response)
        return response

    async def _handle_request(self, route: Route, request: web.Request) -> web.Response:
        # This task then sends the response, so its duration depends on the client.
        task = cast(asyncio.Task[None], asyncio.current_task())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        connection, context = cast(Connection, request.protocol), CallContext(method=route.method)
        connection.method = route.method
        try:
            with self._interceptor.intercept_call(context, request.headers):
                response = await route.handler(request, context)
        except FramelaneError as error:
            response = create_error_response(error)
            drop_traceback(error)
        age_seconds = time.monotonic() - connection.open_time
        if self._is_stopping or 0 < self._service.config.max_connection_seconds < age_seconds:
            response.force_close()
        if route.method in INFERENCE_METHODS:
            byte_count = response.content_length or 0
            task.add_done_callback(self._interceptor.track_unsent_response(context, byte_count))
        return response
