"""The client's exception, and the classification of gRPC errors."""

from __future__ import annotations

from typing import Self

import grpc

from framelane_proto.v1 import vision_pb2 as pb

# The server is stopping, restarting or overloaded. A stopping server cancels the calls that it has
# not accepted yet.
_RETRYABLE_STATUSES = (
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.RESOURCE_EXHAUSTED,
    grpc.StatusCode.CANCELLED,
)
_RETRYABLE_CODES = frozenset(code.value[0] for code in _RETRYABLE_STATUSES)


class FramelaneError(Exception):
    """An entire call failed. The error of a single image is in its result instead."""

    def __init__(self, message: str, code: grpc.StatusCode) -> None:
        super().__init__(message)
        self.code = code

    def __reduce__(self) -> tuple[type[Self], tuple[str, grpc.StatusCode]]:
        return type(self), (str(self), self.code)


def is_retryable(error: grpc.RpcError) -> bool:
    return error.code() in _RETRYABLE_STATUSES and not is_too_large(error.details() or "")


def has_retryable_error(result: pb.Result) -> bool:
    return result.HasField("error") and result.error.code in _RETRYABLE_CODES


def is_too_large(details: str) -> bool:
    """Detect an oversized message, which gRPC reports as RESOURCE_EXHAUSTED, like overload."""
    return "larger than max" in details


def is_connection_error(error: grpc.RpcError) -> bool:
    """Distinguish gRPC's own UNAVAILABLE from that of a server that is loading or stopping."""
    details = (error.details() or "").lower()
    patterns = "all backends failing", "failed to connect", "errors resolving"
    return error.code() is grpc.StatusCode.UNAVAILABLE and any(
        pattern in details for pattern in patterns
    )


def convert_rpc_error(error: grpc.RpcError, address: str, uses_tls: bool) -> FramelaneError:
    code = error.code()
    details = error.details() or code.name
    if is_connection_error(error):
        return FramelaneError(_describe_connection_error(details, address, uses_tls), code)
    if code is grpc.StatusCode.DEADLINE_EXCEEDED:
        return create_timeout_error(address)
    return FramelaneError(f"{address}: {details}", code)


def create_timeout_error(address: str) -> FramelaneError:
    message = f"{address} did not respond within the timeout"
    return FramelaneError(message, grpc.StatusCode.DEADLINE_EXCEEDED)


def _describe_connection_error(details: str, address: str, uses_tls: bool) -> str:
    lowercase_details = details.lower()
    cause = details.removesuffix(": OK").rpartition(": ")[2].strip(" .")
    if "errors resolving" in lowercase_details:
        return f"cannot resolve the host of {address}; specify the server's address as HOST:PORT"
    if "http1" in lowercase_details or "parsing http/2" in lowercase_details:
        return f"{address} does not serve gRPC; specify the gRPC port, not an HTTP port"
    if "wrong_version_number" in lowercase_details:
        return f"{address} does not use TLS"
    if (
        "certificate_verify_failed" in lowercase_details
        or "verification check failed" in lowercase_details
    ):
        return (
            f"the certificate of {address} is not trusted ({cause}); "
            "specify the CA certificate that signed it, and its server name"
        )
    patterns = "handshake failed", "closed", "reset", "broken pipe", "ssl"
    if any(pattern in lowercase_details for pattern in patterns):
        hint = "require a client certificate, or not use TLS" if uses_tls else "require TLS"
        return f"{address} closed the connection ({cause}); it may {hint}"
    return (
        f"cannot connect to {address} ({cause}); "
        "start one with `framelane serve`, or `make serve` in a clone"
    )
