"""The server's error types and their gRPC status codes. Messages are written for the user."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from grpc import StatusCode


class FramelaneError(Exception):
    """An error whose message is safe to return to a client."""


class StartupError(FramelaneError):
    """The server cannot start. The message names the fix."""


class ModelError(StartupError):
    """A model cannot be loaded or built."""


class InvalidInputError(FramelaneError, ValueError):
    """A frame or request is malformed, or exceeds a limit."""


class NotFoundError(FramelaneError):
    """A request names a model or shared memory region that does not exist."""


class AlreadyExistsError(FramelaneError):
    """The name is already registered."""


class InUseError(FramelaneError):
    """Unfinished jobs still reference the shared memory region."""


class PermissionDeniedError(FramelaneError):
    """The operator has not enabled the feature."""


class OverloadedError(FramelaneError):
    """The queue is full."""


class RequestAbortedError(FramelaneError):
    """The frame was cancelled or dropped before it ran."""


class DeadlineExceededError(FramelaneError):
    """The deadline expired before the frame ran."""


class UnauthenticatedError(FramelaneError):
    """The call has no valid token."""


class UnsupportedError(FramelaneError):
    """The protocol defines the feature, and this server does not implement it."""


class UnavailableError(FramelaneError):
    """The server is loading or stopping."""


class DeviceLostError(UnavailableError):
    """The device has failed, and this process can no longer use it."""


class InternalError(FramelaneError):
    """An unexpected error in the server, whose details are only logged."""

    def __init__(self, message: str = "internal error; see the server's log") -> None:
        super().__init__(message)


class GpuDecodeError(FramelaneError):
    """The GPU could not decode a JPEG. The front end retries with Pillow, so no client sees it."""


class NotPinnedError(FramelaneError):
    """The device cannot read a job's `shared_range`. The front end retries through the ring."""


_STATUS_NAME_BY_ERROR: dict[type, str] = {
    InvalidInputError: "INVALID_ARGUMENT",
    NotFoundError: "NOT_FOUND",
    AlreadyExistsError: "ALREADY_EXISTS",
    InUseError: "FAILED_PRECONDITION",
    PermissionDeniedError: "PERMISSION_DENIED",
    OverloadedError: "RESOURCE_EXHAUSTED",
    RequestAbortedError: "ABORTED",
    DeadlineExceededError: "DEADLINE_EXCEEDED",
    UnauthenticatedError: "UNAUTHENTICATED",
    UnsupportedError: "UNIMPLEMENTED",
    UnavailableError: "UNAVAILABLE",
    FramelaneError: "INTERNAL",
}


def get_status_name(error: FramelaneError) -> str:
    """Returns the name of the error's gRPC status code. Every API uses this one mapping."""
    return next(filter(None, map(_STATUS_NAME_BY_ERROR.get, type(error).__mro__)))


def get_status_code(error: FramelaneError) -> StatusCode:
    import grpc  # The supervisor imports this module, and must start without gRPC.

    return grpc.StatusCode[get_status_name(error)]


def quote_text(text: str) -> str:
    """Truncates and escapes a client's `text`, for an error message or a log line."""
    return ascii(text[:100])


def sanitise_error(error: Exception) -> FramelaneError:
    """Returns a `FramelaneError` unchanged. Logs any other error and returns `InternalError`."""
    if isinstance(error, FramelaneError):
        return error
    logging.getLogger(__name__).error("Unexpected error", exc_info=error)
    return InternalError()


def drop_traceback(error: FramelaneError) -> None:
    """Breaks the reference cycle between `error` and its traceback's frames.

    The frames reference the request, which would stay in memory until the next garbage collection.
    """
    error.__traceback__ = error.__cause__ = error.__context__ = None
