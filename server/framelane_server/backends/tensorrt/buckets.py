"""Runs a batch of images on the engines of a model that has several input sizes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framelane_server.backends.tensorrt.engine import EngineSet
from framelane_server.backends.tensorrt.engine_spec import describe_batch
from framelane_server.backends.tensorrt.runner import EngineRunner, ProfileContext
from framelane_server.backends.verification import CaseOutputs, run_in_batches
from framelane_server.backends.verification_inputs import DecodedImage
from framelane_server.cuda.device import copy_memory_async
from framelane_server.cuda.kernels import ResizeKernel
from framelane_server.frames.preprocess import (
    SAMPLE_DTYPE,
    Preprocess,
    Size,
    compute_bounding_size,
    pack_samples,
)
from framelane_server.model import ImageModelInfo


class BucketRunner:
    """Resizes a batch for the smallest engine that contains it, and runs that engine.

    A batch that no engine contains, such as one with wide and tall regions, runs in several parts.
    Either way the outputs end up in the output buffers of `runner`, in the order of the samples.
    """

    def __init__(self, engines: EngineSet, runner: EngineRunner, resize: ResizeKernel) -> None:
        assert isinstance(engines.info, ImageModelInfo)
        self._preprocess, self._runner, self._resize = engines.info.preprocess, runner, resize
        allocate = engines.allocator.allocate_buffer
        # Each output's address, the bytes in one of its rows, and a buffer that collects the parts.
        self._outputs = [
            (array.data.ptr, array.itemsize * math.prod(array.shape[1:]), allocate(array.nbytes))
            for array in runner.get_outputs(runner.profile_contexts[-1]).values()
        ]

    def launch(self, samples: NDArray[np.void], samples_address: int, inputs_read: Any) -> None:
        """`samples_address` has a copy of `samples`. The last resize records `inputs_read`."""
        runner, stream = self._runner, self._runner.stream
        images, masks = (buffer.ptr for buffer in runner.input_buffers)
        buckets, end = self._preprocess.find_buckets(samples.tobytes()), 0
        while (start := end) < len(buckets):
            context, count = self._find_longest_part(buckets[start:])
            end, address = start + count, samples_address + start * SAMPLE_DTYPE.itemsize
            self._resize.launch(stream, address, count, images, masks, context.profile.bucket)
            if end == len(buckets):
                inputs_read.record(stream)
            runner.launch(context)
            if count == len(buckets):
                return
            for output, row_bytes, parts in self._outputs:
                copy_memory_async(parts.ptr + start * row_bytes, output, count * row_bytes, stream)
        for output, row_bytes, parts in self._outputs:
            copy_memory_async(output, parts.ptr, end * row_bytes, stream)

    def _find_longest_part(self, buckets: list[Size]) -> tuple[ProfileContext, int]:
        """Returns the context that contains the most leading rows, and their count."""
        return next(
            (context, count)
            for count in range(len(buckets), 0, -1)
            for size in [compute_bounding_size(buckets[:count])]
            for context in self._runner.profile_contexts
            if context.profile.contains_batch(count, size)
        )


def run_on_each_bucket(
    runner: EngineRunner,
    preprocess: Preprocess,
    run_batch: Callable[[Sequence[DecodedImage]], CaseOutputs],
    images: Sequence[DecodedImage],
) -> dict[str, CaseOutputs]:
    """Returns each engine's outputs for `images`, for verification. `run_batch` uses `runner`.

    An image that an engine's bucket does not contain gets the outputs of its own bucket.
    """
    records = b"".join(pack_samples(preprocess, layout, ()) for layout, _ in images)
    buckets, contexts = preprocess.find_buckets(records), runner.profile_contexts
    default_outputs = dict(enumerate(run_in_batches(run_batch, images, 1)))
    results: dict[str, CaseOutputs] = {}
    for context in contexts:
        profile, runner.profile_contexts = context.profile, [context]
        indices = [i for i, bucket in enumerate(buckets) if profile.contains_batch(1, bucket)]
        rows = run_in_batches(run_batch, [images[i] for i in indices], profile.max_batch_size)
        outputs = default_outputs | dict(zip(itertools.cycle(indices), rows))
        results[describe_batch(profile.max_batch_size, profile.bucket)] = list(outputs.values())
    runner.profile_contexts = contexts
    return results
