"""How an API gives its paths to the HTTP server."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import NamedTuple

from aiohttp import web

from framelane_server.frontend.call import CallContext


class Route(NamedTuple):
    method: str  # The gRPC method whose limits and metrics apply.
    verb: str
    path: str
    handler: Callable[[web.Request, CallContext], Awaitable[web.Response]]
