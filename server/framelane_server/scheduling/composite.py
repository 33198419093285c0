"""The base of the schedulers that run a job as child jobs on one decoded frame."""

from __future__ import annotations

import abc
import asyncio
import copy
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from framelane_server.common.errors import FramelaneError, RequestAbortedError, sanitise_error
from framelane_server.common.request import InferenceRequest
from framelane_server.frames.device_frame import DeviceFrame
from framelane_server.scheduling.decoding import DecodeStage
from framelane_server.scheduling.jobs import FrameJob, Job, JobResult, ResultsCallback

# For jobs that the device process creates. Those of the front ends have positive ids.
allocate_job_id = itertools.count(-1, -1).__next__


class JobHost(Protocol):
    """The models of one device."""

    def submit_jobs(
        self, request: InferenceRequest, jobs: Sequence[Job], on_results: ResultsCallback
    ) -> None: ...

    def cancel_jobs(self, key: str, job_ids: Sequence[int]) -> None: ...

    def get_decode_stage(self) -> DecodeStage: ...


class ParentJob:
    """It completes when `pending_count` returns to 0, so never while a child reads its frame."""

    __slots__ = (
        "child_keys",
        "error",
        "frame",
        "job",
        "on_results",
        "pending_count",
        "request",
        "state",
    )

    def __init__(self, request: InferenceRequest, job: Job, on_results: ResultsCallback) -> None:
        self.request, self.job, self.on_results = request, job, on_results
        self.frame = job.frame if isinstance(job, FrameJob) else None
        self.pending_count = 1  # The decode or a child job, or work that the scheduler has queued.
        self.child_keys: dict[int, str] = {}  # Model keys, by the id of each pending child job.
        self.error: FramelaneError | None = None
        self.state: Any = None  # For the subclass.


class CompositeScheduler(abc.ABC):
    """A `Scheduler`. A parent holds no lane and its children need no pool memory: no deadlock."""

    def __init__(self, host: JobHost) -> None:
        self._host = host
        self._parents: dict[int, ParentJob] = {}
        self._decoded: list[ParentJob] = []
        self._completed: dict[ResultsCallback, list[tuple[int, JobResult]]] = defaultdict(list)
        self._is_flush_scheduled = False
        self._flushed_event = asyncio.Event()
        self._loop = asyncio.get_running_loop()

    def submit_jobs(
        self, request: InferenceRequest, jobs: Sequence[Job], on_results: ResultsCallback
    ) -> None:
        undecoded = []
        for job in jobs:
            parent = self._parents[job.id] = ParentJob(request, job, on_results)
            try:
                self._prepare_job(parent)
            except FramelaneError as error:
                parent.error = type(error)(str(error))
            if parent.frame or parent.error:
                self._decoded.append(parent)
                self._schedule_flush()
            else:
                undecoded.append(job)
        if undecoded:
            self._host.get_decode_stage().submit_jobs(request, undecoded, self._receive_frames)

    def cancel_jobs(self, job_ids: Sequence[int]) -> None:
        parents = list(filter(None, map(self._parents.get, job_ids)))
        for parent in parents:
            self._fail_job(parent, RequestAbortedError("the call was cancelled"))
        if undecoded_ids := [parent.job.id for parent in parents if parent.frame is None]:
            self._host.get_decode_stage().cancel_jobs(undecoded_ids)

    async def drain_jobs(self) -> None:
        while self._parents or self._completed:
            self._flushed_event.clear()
            await self._flushed_event.wait()

    @abc.abstractmethod
    def _prepare_job(self, parent: ParentJob) -> None:
        """Sets `parent.state` before the decode, or raises a `FramelaneError`."""

    @abc.abstractmethod
    def _start_jobs(self, parents: list[ParentJob]) -> None:
        """Submits the first children of the jobs that were decoded since the last call."""

    @abc.abstractmethod
    def _create_result(self, parent: ParentJob) -> JobResult: ...

    def _submit_child(
        self,
        parent: ParentJob,
        job_id: int,
        request: InferenceRequest,
        samples: bytes,
        on_results: ResultsCallback,
    ) -> None:
        """`on_results`, which can run before this returns, must call `_finish_child`."""
        frame = parent.frame
        assert frame is not None
        frame.block.add_reference()
        parent.pending_count += 1
        parent.child_keys[job_id] = request.model_key
        job = FrameJob(job_id, 0, 0, parent.job.ends_request, samples, frame=frame)
        self._host.submit_jobs(request, [job], on_results)

    def _finish_child(self, parent: ParentJob, job_id: int) -> None:
        del parent.child_keys[job_id]
        self._release_job(parent)

    def _run_function(
        self, parent: ParentJob, function: Callable[[], None], *, in_thread: bool
    ) -> None:
        """The job completes only after `function`, and fails if that raises."""

        def run_function() -> FramelaneError | None:
            try:
                function()
            except Exception as error:
                return copy.copy(sanitise_error(error))  # The traceback references the results.
            return None

        def finish_function(error: FramelaneError | None) -> None:
            if error:
                self._fail_job(parent, error)
            self._release_job(parent)

        parent.pending_count += 1
        if in_thread:
            future = self._loop.run_in_executor(None, run_function)
            future.add_done_callback(lambda _: finish_function(future.result()))
        else:
            finish_function(run_function())

    def _fail_job(self, parent: ParentJob, error: FramelaneError) -> None:
        """Cancels the job's queued children. The first error is its result."""
        if parent.error is None:
            parent.error = error
            for job_id, model_key in list(parent.child_keys.items()):
                self._host.cancel_jobs(model_key, [job_id])

    def _release_job(self, parent: ParentJob) -> None:
        parent.pending_count -= 1
        if parent.pending_count:
            return
        del self._parents[parent.job.id]
        if parent.frame:
            parent.frame.block.release_reference()
        result = parent.error or self._create_result(parent)
        parent.state = None  # It may refer back to `parent`.
        self._completed[parent.on_results].append((parent.job.id, result))
        self._schedule_flush()

    def _receive_frames(self, frames: list[tuple[int, DeviceFrame | FramelaneError]]) -> None:
        for job_id, frame in frames:
            parent = self._parents[job_id]
            if isinstance(frame, FramelaneError):
                parent.error = parent.error or frame
            else:
                parent.frame = frame
            self._decoded.append(parent)
        self._schedule_flush()

    def _schedule_flush(self) -> None:
        """The work of one loop iteration shares its NumPy calls and its messages."""
        if not self._is_flush_scheduled:
            self._is_flush_scheduled = True
            self._loop.call_soon(self._flush_work)

    def _flush_work(self) -> None:
        self._is_flush_scheduled = False
        decoded, self._decoded = self._decoded, []
        if decoded:
            self._start_jobs([parent for parent in decoded if parent.error is None])
        for parent in decoded:
            self._release_job(parent)
        completed, self._completed = self._completed, defaultdict(list)
        for on_results, results in completed.items():
            on_results(results)
        self._flushed_event.set()
