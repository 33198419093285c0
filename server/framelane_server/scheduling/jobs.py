"""Jobs and their results, and the interfaces of the schedulers and lanes that run them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import msgspec

from framelane_server.common.errors import FramelaneError, ModelError
from framelane_server.common.memory import align_size
from framelane_server.common.request import InferenceRequest
from framelane_server.common.tensors import Shape
from framelane_server.frames.device_frame import DeviceFrame, FrameBlock, FramePool
from framelane_server.frames.jpeg import JpegHeader
from framelane_server.frames.preprocess import SAMPLE_DTYPE
from framelane_server.scheduling.device_load import DeviceLoad
from framelane_server.tasks.base import NamedArrays

_SAMPLE_BYTES = SAMPLE_DTYPE.itemsize


class TensorRef(NamedTuple):
    """A tensor model's input: C-contiguous, and already validated against its spec."""

    shape: Shape
    start: int  # An offset from the job's, or an address if it is on the GPU.
    on_gpu: bool = False


class SharedRange(NamedTuple):
    """Where a job's bytes are in a caller's registered system memory."""

    memory_key: int  # `RegisteredMemory.key`.
    path: str
    position: int  # In the file.


class Job(msgspec.Struct, array_like=True, gc=False):
    """One frame, or one set of tensors. The device owns its ring range until it completes."""

    id: int  # Unique among all front ends.
    offset: int = 0  # In the ring.
    size: int = 0  # 0 if the input is already on the device.
    ends_request: bool = True  # No later job belongs to the same request.
    samples: bytes = b""  # For an image model: one `SAMPLE_DTYPE` record for each region.
    jpeg: JpegHeader | None = None  # Set if the bytes are a JPEG for the GPU to decode.
    tensors: tuple[TensorRef, ...] = ()  # For a tensor model, in the order of its inputs.
    row_count: int = 0  # Their batch size, or 1 if the model's `max_batch_size` is 0.
    raster_size: int = 0  # The bytes that follow the input in its ring range, for the job's maps.
    # Set if the bytes are not in the ring. The job fails with `NotPinnedError` unless the device
    # has pinned them, and the device then sets `offset`, relative to the ring as usual.
    shared_range: SharedRange | None = None

    @property
    def raster_offset(self) -> int:
        return self.offset + align_size(self.size)

    @property
    def range_size(self) -> int:
        return align_size(self.size) + self.raster_size if self.raster_size else self.size

    @property
    def sample_count(self) -> int:
        return self.row_count or len(self.samples) // _SAMPLE_BYTES

    @property
    def pixel_bytes(self) -> int:
        """The device memory that the job needs: its bytes, and the workspace to decode them."""
        return align_size(self.size) + (self.jpeg.workspace_bytes if self.jpeg else 0)

    @property
    def is_progressive(self) -> bool:
        return self.jpeg is not None and self.jpeg.is_progressive

    @property
    def row_shapes(self) -> tuple[Shape, ...]:
        """Jobs can share a batch only if these are equal."""
        return tuple(tensor.shape[1:] for tensor in self.tensors)


class FrameJob(Job, kw_only=True):
    """Regions of a frame that is already decoded. It never leaves the device process.

    It owns one reference to the frame's block, which the scheduler releases on completion.
    """

    frame: DeviceFrame


# An image model's outputs are bytes, which spares calls to NumPy for each job. Its `RASTER` is a
# list with each row's bytes. A tensor model's outputs are arrays.
JobResult = dict[str, Any] | FramelaneError
ResultsCallback = Callable[[list[tuple[int, JobResult]]], None]  # It receives job ids too.
Batch = Sequence[tuple[InferenceRequest, Job]]


class StageSeconds(NamedTuple):
    decode: float = 0.0  # With the copy to the device.
    preprocess: float = 0.0
    inference: float = 0.0  # With the task's post-processing.


class BatchResult(NamedTuple):
    job_results: Sequence[JobResult]
    stage_seconds: StageSeconds


class Scheduler(Protocol):
    """Runs one model's jobs. Every job completes exactly once."""

    def submit_jobs(
        self, request: InferenceRequest, jobs: Sequence[Job], on_results: ResultsCallback
    ) -> None: ...

    def cancel_jobs(self, job_ids: Sequence[int]) -> None:
        """Completes the jobs that are still queued. The others complete with their batch."""

    async def drain_jobs(self) -> None:
        """Returns once every job has completed, and stops the scheduler."""


class Lane(Protocol):
    """An execution context with its buffers, which runs one batch at a time."""

    max_batch_size: int
    max_pixel_bytes: int
    frame_pool: FramePool | None  # None if the lane needs no pool memory.

    async def run_batch(self, batch: Batch, block: FrameBlock | None = None) -> BatchResult:
        """Runs a batch within both limits, or a single job beyond them.

        `block` holds the `pixel_bytes` of all the jobs. Without it, the lane allocates them.
        Once this returns or raises, the lane has stopped reading the jobs' memory, unless it
        raises `DeviceLostError`.
        """


@runtime_checkable
class PaddingLane(Protocol):
    """A lane that pads each batch to one of a few sizes, on a GPU that it shares."""

    batch_sizes: Sequence[int]  # Ascending.
    device_load: DeviceLoad


class RangePinner(Protocol):
    """Lets a device read the jobs that have a `shared_range`."""

    def acquire_range(self, job: Job) -> bool:
        """Returns False if the front end must copy the job's bytes to the ring instead."""

    def release_range(self, job_id: int) -> None: ...


def split_tensors(batch: Batch, arrays: NamedArrays) -> list[JobResult]:
    """Divides a tensor model's outputs among its jobs. It copies them out of the lane's buffers."""
    if len(batch) == 1:
        return [{name: arrays[name].copy() for name in batch[0][0].output_names}]
    offsets = list(itertools.accumulate((job.row_count for _, job in batch), initial=0))
    for name, array in arrays.items():
        if array.shape[:1] != (offsets[-1],):
            raise ModelError(
                f"the output {name} has the shape {list(array.shape)} for a batch of "
                f"{offsets[-1]}, so the model's requests cannot be batched"
            )
    return [
        {name: arrays[name][start:end].copy() for name in request.output_names}
        for (request, _), (start, end) in zip(batch, itertools.pairwise(offsets), strict=True)
    ]
