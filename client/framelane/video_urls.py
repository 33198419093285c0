"""Recognises video sources by name, and removes the credentials from a URL."""

from __future__ import annotations

import os
import re
from typing import IO

type Source = str | os.PathLike[str] | IO[bytes]

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+://)(.*)", re.DOTALL)
_VIDEO_EXTENSION = re.compile(
    r"\.(avi|f4v|flv|h?26[45]|hevc|ivf|m2ts|m4v|mjpe?g|mkv|mov|mp4|mts|ts|webm|3gp)\Z",
    re.IGNORECASE,
)
_HOST = re.compile(r"(\[[^]/@]*\]|[^:/?#@]*)(:\d+)?([/?#]|\Z)")
# Some cameras take credentials in the path, as in /user=admin_password=secret_channel=1.
_SECRET_IN_PATH = re.compile(r"(user|pass|pwd|token|key|secret|auth|login)(\w*=).*", re.I | re.S)
_PUBLIC_PARAMETER = re.compile(r"(camera|channel|profile|stream|subtype)=\d+", re.IGNORECASE)


def is_url(source: object) -> bool:
    return isinstance(source, str) and bool(_URL.match(source))


def is_video_name(name: str) -> bool:
    return is_url(name) or bool(_VIDEO_EXTENSION.search(name))


def redact_url(name: str) -> str:
    """Return `name` without a user, a password or query values. A path is returned unchanged."""
    if not (match := _URL.match(name)):
        return name
    scheme, rest = match.groups()
    if not _HOST.match(rest):
        rest = rest.rpartition("@")[2]
    path, separator, query = rest.partition("?")
    path = _SECRET_IN_PATH.sub(r"\1\2***", path).rpartition("@")[2]
    parameters = (p if _PUBLIC_PARAMETER.fullmatch(p) else "***" for p in query.split("&"))
    return scheme + path + (separator and "?" + "&".join(parameters))


def redact_urls(text: str) -> str:
    """Apply `redact_url` to each URL in a message."""
    return re.sub(r"[A-Za-z][A-Za-z0-9+.-]{1,15}://\S*", lambda match: redact_url(match[0]), text)
