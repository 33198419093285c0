"""The state of a call, and of each request that it has had admitted."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from framelane_server.common.errors import (
    DeadlineExceededError,
    FramelaneError,
    RequestAbortedError,
)
from framelane_server.common.request import InferenceRequest
from framelane_server.frontend.control import ControlClient
from framelane_server.frontend.quotas import ConnectionUsage
from framelane_server.ipc.shared_memory import RegisteredMemory
from framelane_server.model import ImageModelInfo, ModelInfo
from framelane_server.scheduling.jobs import JobResult
from framelane_server.telemetry import logs

if TYPE_CHECKING:
    from framelane_server.frontend.admission import Reservation


@dataclass(slots=True, eq=False)
class CallContext:
    """A call's properties other than its messages, for every API."""

    method: str = ""
    deadline: float = math.inf  # By `time.monotonic`.
    peer: str = ""  # Empty where the API does not distinguish connections.
    usage: ConnectionUsage = field(default_factory=ConnectionUsage)
    is_streaming: bool = False
    message_bytes: int = 0  # Of a unary call's request, which is retained until the response.
    is_authenticated: bool = True  # False for a probe that lacks the token.
    model_name: str = ""  # Set once the call has named a model that is served.
    id: int = 0  # `InferenceRequest.call_id`, set with `model_name`.
    slot_pool: str = ""  # Set once `RequestInterceptor` has given the call a slot.
    unsent_bytes: int = 0  # Of responses that the client has not read.

    @property
    def request_id(self) -> str:
        """The id under which the current task's request is logged."""
        return logs.request_id.get()

    @request_id.setter
    def request_id(self, text: str) -> None:
        logs.request_id.set(text)


class RequestState:
    """An admitted request. It outlives a cancelled call, until none of its frames is in use.

    Until then it retains its model, and any registered memory that it has looked up.
    """

    __slots__ = (
        "_control",
        "_is_cancelled",
        "_memories",
        "_on_complete",
        "_waiter",
        "_waiter_count",
        "frame_count",
        "has_rasters",
        "job_ids",
        "model",
        "rejection",
        "request",
        "reservation",
        "results",
        "started_count",
    )

    def __init__(
        self,
        control: ControlClient,
        model: ModelInfo,
        request: InferenceRequest,
        frame_count: int,
        reservation: Reservation,
        on_complete: Callable[[RequestState], None],
    ) -> None:
        self.model, self.request, self.frame_count = model, request, frame_count
        self.has_rasters = isinstance(model, ImageModelInfo) and model.task.raster_spec is not None
        self.results: dict[int, JobResult] = {}
        self.started_count = 0  # The submitter will call `set_result` for this many frames.
        self.job_ids: list[int] = []
        self.reservation = reservation
        self.rejection: FramelaneError | None = None  # Why admission refused a frame's rasters.
        self._control, self._on_complete = control, on_complete
        self._is_cancelled = False
        self._memories: dict[str, RegisteredMemory] = {}
        self._waiter: asyncio.Future[None]
        self._waiter_count = 0
        control.retain(model)

    def get_memory(self, name: str) -> RegisteredMemory:
        """The first lookup of each `name` must be on the event loop."""
        if name not in self._memories:
            self._memories[name] = self._control.get_memory(name)
            self._control.retain(self._memories[name])
        return self._memories[name]

    def check_active(self) -> None:
        if self.rejection:
            raise type(self.rejection)(str(self.rejection))
        if self._is_cancelled:
            raise RequestAbortedError("the call was cancelled")
        if time.monotonic() > self.request.deadline:
            raise DeadlineExceededError("the deadline passed before the request ran")

    def create_waiter(self, count: int) -> asyncio.Future[None]:
        """Returns a future for when there are `count` results, which must be more than now."""
        self._waiter, self._waiter_count = asyncio.Future(), count
        return self._waiter

    def set_result(self, index: int, result: JobResult) -> None:
        self.results[index] = result
        if (count := len(self.results)) == self.frame_count:
            self._control.release(self.model)
            for memory in self._memories.values():
                self._control.release(memory)
            self._on_complete(self)
        if count == self._waiter_count and not self._waiter.done():
            self._waiter.set_result(None)

    def cancel(self) -> None:
        self._is_cancelled = True
        if self.job_ids and len(self.results) < self.frame_count:
            self._control.cancel_jobs(self.request.model_key, self.job_ids)
        for index in range(self.started_count, self.frame_count):
            self.set_result(index, RequestAbortedError("the call was cancelled"))
