"""The files that need no token: the page at `/`, and the API's description."""

from __future__ import annotations

import functools
from importlib.resources import files

import msgspec
from aiohttp import web

from framelane_server.api.http.openapi import create_openapi_document

_FILES = {
    "/": ("index.html", "text/html"),
    "/static/page.css": ("page.css", "text/css"),
    **{
        f"/static/{name}.js": (f"{name}.js", "text/javascript")
        for name in ("page", "drawing", "snippets")
    },
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data: blob:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def add_page_routes(router: web.UrlDispatcher) -> None:
    for path, (name, content_type) in _FILES.items():
        body = (files(__package__) / "static" / name).read_bytes()
        router.add_get(path, functools.partial(_send_file, body, content_type))
    document = msgspec.json.encode(create_openapi_document())
    router.add_get("/openapi.json", functools.partial(_send_file, document, "application/json"))


async def _send_file(body: bytes, content_type: str, _: web.Request) -> web.Response:
    return web.Response(body=body, content_type=content_type, charset="utf-8", headers=_HEADERS)
