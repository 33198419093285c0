"""One model's queued jobs, and the selection of each batch by priority, fairness and size."""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Iterable

from framelane_server.common.request import DEFAULT_PRIORITY, InferenceRequest
from framelane_server.common.tensors import Shape
from framelane_server.frames.preprocess import Preprocess
from framelane_server.scheduling.job_parts import split_job
from framelane_server.scheduling.jobs import FrameJob, Job, ResultsCallback

# After this many batches, the queue that has waited longest leads one, whatever its priority.
_MAX_CONSECUTIVE_PRIORITY_BATCHES = 7

# These are plain tuples, which take a tenth of the time to create.
# A job's priority, whether a full batch of such jobs exceeds a lane's limits, its row shapes, and
# whether it is a `FrameJob`.
_QueueKey = tuple[int, bool, tuple[Shape, ...], bool]
# With the job's sample count, its pixel bytes and its arrival time.
QueueEntry = tuple[InferenceRequest, Job, ResultsCallback, int, int, float]


class ScheduledBatch:
    __slots__ = (
        "byte_count",
        "entries",
        "expired_entries",
        "is_large",
        "max_size",
        "sample_count",
        "time",
    )

    def __init__(self, now: float, max_size: int) -> None:
        self.time, self.max_size = now, max_size
        self.sample_count = self.byte_count = 0
        self.is_large = False
        self.entries: list[QueueEntry] = []
        self.expired_entries: list[QueueEntry] = []


class JobQueue:
    """One queue for each key. Queues of equal priority, and their calls, are served round-robin."""

    def __init__(
        self, max_batch_size: int, max_bytes: int, preprocess: Preprocess | None = None
    ) -> None:
        """If `preprocess` has buckets, each bucket has its own queues."""
        self._find_bucket = (
            preprocess.find_input_size if preprocess and preprocess.buckets else None
        )
        self._max_batch_size, self._max_bytes = max_batch_size, max_bytes
        # Each queue has the job ids of each call. The queue that led a batch last is last.
        self._queues: dict[_QueueKey, OrderedDict[int, deque[int]]] = {}
        # Oldest first. A cancelled job leaves this at once, and its queue on reaching the head.
        self.queued_jobs: dict[int, QueueEntry] = {}
        self.sample_count = self._priority_batch_count = 0

    @property
    def has_full_batch(self) -> bool:
        return self.sample_count >= self._max_batch_size

    @property
    def can_wait(self) -> bool:
        """Whether the batch can still grow, and has no job that is large or of a high priority."""
        return not self.has_full_batch and all(
            priority >= DEFAULT_PRIORITY and not is_large for priority, is_large, *_ in self._queues
        )

    @property
    def oldest_arrival_time(self) -> float:
        return next(iter(self.queued_jobs.values()))[-1]

    def add_jobs(
        self, request: InferenceRequest, jobs: Iterable[Job], callback: ResultsCallback, now: float
    ) -> None:
        max_size, last_key = self._max_batch_size, None
        for job in jobs:
            sample_count, byte_count = job.sample_count, job.pixel_bytes
            is_large = byte_count * max_size > self._max_bytes * sample_count
            shapes = job.row_shapes if job.tensors and max_size > 1 else ()
            if self._find_bucket:
                shapes = (self._find_bucket(job.samples),)
            is_large |= sample_count > max_size and not _is_divisible(job)
            if (key := (request.priority, is_large, shapes, type(job) is FrameJob)) != last_key:
                if (queue := self._queues.get(key)) is None:
                    queue = self._queues[key] = OrderedDict()
                job_ids, last_key = queue.setdefault(request.call_id, deque()), key
            job_ids.append(job.id)
            self.queued_jobs[job.id] = request, job, callback, sample_count, byte_count, now
            self.sample_count += sample_count

    def cancel_job(self, job_id: int) -> QueueEntry | None:
        """Returns the job's entry if it was still queued."""
        if entry := self.queued_jobs.pop(job_id, None):
            self.sample_count -= entry[3]
            if not self.queued_jobs:
                self._queues.clear()
        return entry

    def pop_batch(
        self, now: float, allow_large: bool = True, frames_only: bool = False, max_size: int = 0
    ) -> ScheduledBatch:
        """Returns a batch, which is empty only if no queued job is allowed.

        With `frames_only`, only `FrameJob`s are, since they need no pool memory. A `max_size`
        other than 0 lowers the batch size.
        """
        batch = ScheduledBatch(now, max_size or self._max_batch_size)
        while not batch.entries and (keys := self._list_keys(allow_large, frames_only)):
            leader = self._select_leader(keys)
            batch.is_large = leader[1]
            self._fill_batch(batch, leader)
        if self._queues and 0 < batch.sample_count < batch.max_size:
            # Small jobs may join large ones, but no large job joins a batch of small ones.
            for key in sorted(self._list_keys(False, frames_only)):
                if key[2] == leader[2]:
                    self._fill_batch(batch, key)
        self.sample_count -= batch.sample_count
        return batch

    def _list_keys(self, allow_large: bool, frames_only: bool) -> list[_QueueKey]:
        return [key for key in self._queues if key[1] <= allow_large and key[3] >= frames_only]

    def _select_leader(self, keys: list[_QueueKey]) -> _QueueKey:
        leader = oldest = keys[0]
        if self._priority_batch_count < _MAX_CONSECUTIVE_PRIORITY_BATCHES:
            leader = min(keys, key=self._rank_queue)
        self._priority_batch_count = 0 if leader is oldest else self._priority_batch_count + 1
        self._queues[leader] = self._queues.pop(leader)
        return leader

    def _rank_queue(self, key: _QueueKey) -> tuple[int, bool]:
        """Among buckets, those with a full batch lead. A rare one would otherwise never fill."""
        queue, max_size = self._queues[key], self._max_batch_size
        if self._find_bucket is None or len(queue) >= max_size:
            return key[0], False
        return key[0], sum(map(len, queue.values())) < max_size

    def _fill_batch(self, batch: ScheduledBatch, key: _QueueKey) -> None:
        queue, queued_jobs, entries = self._queues[key], self.queued_jobs, batch.entries
        while queue:
            call_id, job_ids = queue.popitem(last=False)
            leads_batch = not entries
            while job_ids:
                if (entry := queued_jobs.get(job_id := job_ids.popleft())) is None:
                    continue
                request, job, _, sample_count, byte_count, _ = entry
                if request.deadline <= batch.time:
                    batch.expired_entries.append(entry)
                    self.sample_count -= sample_count
                elif (not entries and not _is_divisible(job)) or (
                    batch.sample_count + sample_count <= batch.max_size
                    and batch.byte_count + byte_count <= self._max_bytes
                ):
                    entries.append(entry)
                    batch.sample_count += sample_count
                    batch.byte_count += byte_count
                else:
                    if 0 < batch.max_size - batch.sample_count < sample_count and _is_divisible(
                        job
                    ):
                        queued_jobs[job_id] = _move_samples(entry, batch)
                    job_ids.appendleft(job_id)
                    queue[call_id] = job_ids
                    # A call moves to the back only after it has had a complete batch.
                    queue.move_to_end(call_id, last=leads_batch)
                    return
                del queued_jobs[job_id]
        del self._queues[key]


def _is_divisible(job: Job) -> bool:
    """Whether several batches can share the job: it needs no decode, and no range for its maps."""
    return type(job) is FrameJob and not job.raster_size


def _move_samples(entry: QueueEntry, batch: ScheduledBatch) -> QueueEntry:
    """Fills `batch` with the job's first samples, and returns the entry for the rest."""
    request, job, callback, sample_count, _, arrival_time = entry
    assert isinstance(job, FrameJob)
    count = batch.max_size - batch.sample_count
    first, rest = split_job(job, callback, count)
    batch.entries.append((request, *first, count, 0, arrival_time))
    batch.sample_count += count
    return request, *rest, sample_count - count, 0, arrival_time
