"""Keeps downloads, exports and engine builds off the threads that load cached models."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

_is_deferring: ContextVar[bool] = ContextVar("is_deferring", default=False)


class SlowLoadDeferred(BaseException):
    """Unwinds a load, so that it retains no memory while it is queued. Not an error."""


@contextlib.contextmanager
def defer_slow_steps() -> Iterator[None]:
    """Makes `begin_slow_step` raise `SlowLoadDeferred` in this thread."""
    token = _is_deferring.set(True)
    try:
        yield
    finally:
        _is_deferring.reset(token)


def begin_slow_step() -> None:
    """Marks a step that can take minutes. Call it on the loading thread, before any lock."""
    if _is_deferring.get():
        raise SlowLoadDeferred
