"""TLS settings and bearer tokens."""

from __future__ import annotations

import ipaddress
import re
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import grpc


@dataclass(frozen=True, slots=True, kw_only=True)
class TLS:
    """Paths of PEM files. Without `ca`, the public CAs are trusted.

    `cert` and `key` identify the client, for mutual TLS. `server_name` is the name in the server's
    certificate, if that differs from the host in the address.
    """

    ca: str | PathLike[str] | None = None
    cert: str | PathLike[str] | None = None
    key: str | PathLike[str] | None = None
    server_name: str | None = None

    def create_credentials(self) -> grpc.ChannelCredentials:
        if (self.cert is None) != (self.key is None):
            raise ValueError("mutual TLS requires both the client's certificate and its key")
        return grpc.ssl_channel_credentials(
            _read_pem(self.ca, "CERTIFICATE"),
            _read_pem(self.key, "PRIVATE KEY"),
            _read_pem(self.cert, "CERTIFICATE"),
        )


def _read_pem(path: str | PathLike[str] | None, label: str) -> bytes | None:
    if path is None:
        return None
    if "-----BEGIN" in str(path):  # The OSError from opening it would include the key.
        raise ValueError(f"expected the path of the {label.lower()}, got its contents")
    data = Path(path).read_bytes()
    if f"{label}-----".encode() not in data or b"ENCRYPTED" in data:
        raise ValueError(f"{path} does not contain an unencrypted PEM {label.lower()}")
    return data


def create_bearer_metadata(token: str) -> tuple[str, str]:
    """Return the `authorization` metadata entry for `token`."""
    token = token.strip().removeprefix("\ufeff")
    if not re.fullmatch(r"[!-~]+", token):  # gRPC's own error would include the token.
        raise ValueError("the token must be printable ASCII without spaces")
    return "authorization", f"Bearer {token}"


def is_local(target: str) -> bool:
    """Return whether the gRPC `target` is guaranteed to be on this host."""
    if target.startswith(("unix:", "unix-abstract:")):
        return True
    if target.startswith(("ipv4:", "ipv6:")):
        return all(map(is_local, target[len("ipv4:") :].split(",")))
    host = re.sub(r":\d+\Z", "", target.removeprefix("dns:///")).strip("[]")
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.lower() == "localhost"
    return address.is_loopback or address.is_unspecified
