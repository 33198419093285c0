"""Decides which web pages may call the server, and gives those of other origins CORS headers."""

from __future__ import annotations

import ipaddress
from urllib.parse import urlsplit

from aiohttp import hdrs, web

from framelane_server.common.config import Config
from framelane_server.common.errors import PermissionDeniedError, quote_text

_PREFLIGHT_SECONDS = 600


class OriginPolicy:
    def __init__(self, config: Config) -> None:
        self._origins = frozenset(config.cors_origin)
        self._host_names = {urlsplit(origin).hostname for origin in self._origins} | {config.host}
        # A page that rebinds its own name to this machine has neither the token nor a certificate.
        has_credentials = config.token_file or config.tls_cert
        self._checks_host = _is_loopback(config.host) and not has_credentials

    def check_request(self, request: web.Request) -> None:
        """Raises `PermissionDeniedError` if a page from another site may have sent `request`."""
        host, origin = request.headers.get(hdrs.HOST, ""), request.headers.get(hdrs.ORIGIN)
        if self._checks_host and host and not self._is_own_host(host):
            raise PermissionDeniedError(
                f"the Host {quote_text(host)} is not a name of this machine, as in DNS rebinding: "
                "use localhost, or allow the name with --cors-origin"
            )
        if origin is None or origin in self._origins or origin.partition("://")[2] == host:
            return
        # A proxy may rewrite Host. A page cannot set this header.
        if request.headers.get("Sec-Fetch-Site") != "same-origin":
            raise PermissionDeniedError(
                f"pages from {quote_text(origin)} may not call this server: see --cors-origin"
            )

    def is_preflight(self, request: web.Request) -> bool:
        return request.method == "OPTIONS" and request.headers.get(hdrs.ORIGIN) in self._origins

    def add_cors_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        if not self._origins:
            return
        headers = response.headers
        headers.add(hdrs.VARY, hdrs.ORIGIN)
        if (origin := request.headers.get(hdrs.ORIGIN)) in self._origins:
            headers[hdrs.ACCESS_CONTROL_ALLOW_ORIGIN] = origin
            headers[hdrs.ACCESS_CONTROL_EXPOSE_HEADERS] = "*"
            if request.method == "OPTIONS":  # The wildcard does not cover Authorization.
                headers[hdrs.ACCESS_CONTROL_ALLOW_HEADERS] = "*, Authorization"
                headers[hdrs.ACCESS_CONTROL_ALLOW_METHODS] = "GET, POST"
                headers[hdrs.ACCESS_CONTROL_MAX_AGE] = str(_PREFLIGHT_SECONDS)

    def _is_own_host(self, host: str) -> bool:
        """Whether no other site's DNS controls `host`. A site's name always has a dot."""
        try:
            name = urlsplit(f"//{host}").hostname or ""
            if "." in name and name not in self._host_names and not _is_localhost(name):
                ipaddress.ip_address(name)
        except ValueError:
            return False
        return True


def _is_localhost(name: str) -> bool:
    return name.removesuffix(".").rpartition(".")[2] == "localhost"


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return _is_localhost(host)
