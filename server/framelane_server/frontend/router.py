"""Routes a front end's jobs to the devices, and their results back to the callers."""

from __future__ import annotations

import asyncio
import functools
import socket
from collections import defaultdict
from collections.abc import Callable, Sequence

from framelane_server.common.concurrency import report_failure
from framelane_server.common.errors import UnavailableError
from framelane_server.common.request import InferenceRequest
from framelane_server.frontend.rasters import read_rasters
from framelane_server.frontend.video_route import VideoRoute
from framelane_server.ipc.channel import Channel, Handlers
from framelane_server.ipc.inference_messages import CancelJobs, CompleteJobs, SubmitJobs
from framelane_server.ipc.ring import Ring, RingWriter
from framelane_server.ipc.video_messages import VideoOutput
from framelane_server.scheduling.jobs import Job, JobResult

ResultCallback = Callable[[JobResult], None]
_JobsById = dict[int, tuple[InferenceRequest, Job, ResultCallback]]

_DEVICE_UNAVAILABLE = "the device has failed, and is being restarted; retry"


class Router:
    def __init__(self, ring: Ring, partition_index: int) -> None:
        self.ring = RingWriter(ring, partition_index)
        self.active_routes: dict[int, _DeviceRoute] = {}  # Devices that accept jobs, by worker id.
        self._routes: dict[int, _DeviceRoute] = {}  # Also failed ones, which may read the ring.
        self._job_counts, self._partition_index = ring.map_job_counts(), partition_index
        self._unsent_jobs: dict[int | None, _JobsById] = defaultdict(dict)
        self._loop = asyncio.get_running_loop()

    def submit_job(
        self,
        request: InferenceRequest,
        job: Job,
        on_result: ResultCallback,
        worker_id: int | None = None,
    ) -> None:
        """Takes ownership of `job` and its ring space. `worker_id` pins it to one device.

        The jobs of one loop iteration are sent in one message.
        """
        if not self._unsent_jobs:
            self._loop.call_soon(self.flush_jobs)
        self._unsent_jobs[worker_id][job.id] = request, job, on_result

    def flush_jobs(self) -> None:
        try:
            for worker_id, jobs in self._unsent_jobs.items():
                if route := self._select_route(worker_id):
                    route.send_jobs(jobs)
                else:
                    self._loop.call_soon(_fail_jobs, self.ring, jobs)
        except Exception as error:
            report_failure("Sending jobs to a device", error)
        self._unsent_jobs.clear()

    def cancel_jobs(self, model_key: str, job_ids: Sequence[int]) -> None:
        """Cancels the jobs that have not started. Each still receives a result."""
        self.flush_jobs()
        for route in self.active_routes.values():
            if routed_ids := [job_id for job_id in job_ids if job_id in route.jobs]:
                route.channel.notify(CancelJobs(model_key, routed_ids))

    def count_other_frontends_jobs(self) -> int:
        routes, index = self.active_routes.values(), self._partition_index
        return sum([sum(route.job_counts) - route.job_counts[index] for route in routes])

    def get_channel(self, worker_id: int) -> Channel:
        if worker_id not in self.active_routes:
            raise UnavailableError(_DEVICE_UNAVAILABLE)
        return self.active_routes[worker_id].channel

    def add_device(self, worker_id: int, index: int, connection: socket.socket) -> None:
        route = _DeviceRoute(self.ring, self._job_counts[index], self._partition_index, connection)
        self.active_routes[worker_id] = self._routes[worker_id] = route

    async def remove_device(self, worker_id: int) -> None:
        """Fails the jobs of a device process that has exited."""
        if route := self._routes.pop(worker_id, None):
            await route.close()

    def _select_route(self, worker_id: int | None) -> _DeviceRoute | None:
        """Returns the route to `worker_id`, or to the least loaded device if that is None."""
        routes = self.active_routes
        if worker_id is not None:
            return routes.get(worker_id)
        if len(routes) == 1:
            return next(iter(routes.values()))
        return min(routes.values(), key=lambda route: sum(route.job_counts), default=None)


class _DeviceRoute:
    """The channel to one device process, and the jobs in flight on it."""

    def __init__(
        self, ring: RingWriter, job_counts: memoryview, index: int, connection: socket.socket
    ) -> None:
        self._ring, self.job_counts, self._partition_index = ring, job_counts, index
        self.jobs: _JobsById = {}
        self.video = VideoRoute(lambda message: self.channel.notify(message))
        handlers: Handlers = {
            CompleteJobs: self._complete_jobs,
            VideoOutput: self.video.dispatch_output,
        }
        self.channel = Channel(handlers, connection)

    def send_jobs(self, jobs: _JobsById) -> None:
        self.jobs |= jobs
        self.job_counts[self._partition_index] = len(self.jobs)
        groups: list[tuple[InferenceRequest, list[Job]]] = []
        for request, job, _ in jobs.values():
            if groups and groups[-1][0] is request:
                groups[-1][1].append(job)
            else:
                groups.append((request, [job]))
        self.channel.notify(SubmitJobs(groups))

    async def close(self) -> None:
        await self.channel.close()
        self.job_counts[self._partition_index] = 0
        _fail_jobs(self._ring, self.jobs)
        self.video.fail_streams(UnavailableError(_DEVICE_UNAVAILABLE))

    def _complete_jobs(self, results: list[tuple[int, JobResult]]) -> None:
        self.job_counts[self._partition_index] = len(self.jobs) - len(results)
        for job_id, result in results:
            _, job, on_result = self.jobs.pop(job_id)
            _complete_job(self._ring, job, on_result, result)


def _fail_jobs(ring: RingWriter, jobs: _JobsById) -> None:
    for _, job, on_result in jobs.values():
        _complete_job(ring, job, on_result, UnavailableError(_DEVICE_UNAVAILABLE))


def _complete_job(ring: RingWriter, job: Job, on_result: ResultCallback, result: JobResult) -> None:
    size = 0 if job.shared_range else job.size
    if job.raster_size:
        size = job.range_size
        read_rasters(ring.memory, job, result)
    if size <= ring.partition_bytes:
        if size:
            ring.free(job.offset, size)
        on_result(result)
    else:
        _free_overflow(ring, job.offset, size, functools.partial(on_result, result))


def _free_overflow(ring: RingWriter, offset: int, size: int, on_freed: Callable[[], None]) -> None:
    def free_range(_: object) -> None:
        ring.free(offset, size)
        on_freed()

    # Releasing an overflow frame's pages takes 0.2 ms for each MiB.
    future = asyncio.get_running_loop().run_in_executor(None, ring.release_pages, offset, size)
    future.add_done_callback(free_range)
