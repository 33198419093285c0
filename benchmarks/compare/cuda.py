"""GPU measurements that use no server. Only the session's worker process imports this module."""

import functools
import itertools
import time
from collections import Counter

import cupy as cp
import numpy as np

from benchmarks.apis import contains_prediction
from benchmarks.compare.timing import measure_threaded_rate
from framelane import Pixels
from framelane_server.backends.tensorrt.lane import ImageLane
from framelane_server.common.config import MIB
from framelane_server.common.memory import align_size
from framelane_server.cuda.device import allocate_pinned_array, bind_device, copy_memory_async
from framelane_server.cuda.jpeg_decoder import JpegDecoder
from framelane_server.cuda.jpeg_progressive_decoder import ProgressiveJpegDecoder
from framelane_server.frames.jpeg import parse_jpeg_header
from framelane_server.frames.preprocess import pack_samples
from framelane_server.pipeline import Pipeline

_MAX_BATCH_SIZE = 64
_DECODER_THREAD_COUNT = 5
_get_pipeline = functools.cache(Pipeline)
_exported_arrays = []  # Never freed, because a server may still have them mapped.


def preload_pipeline(model):
    _get_pipeline(model)


def measure_engine_rate(model, seconds, files=()):
    """Run only the network, at its maximum batch size, on a pipeline's streams and CUDA graphs.

    A model with buckets runs those of the JPEG `files`, in their proportions.
    """
    pipeline = _get_pipeline(model)
    runners = [lane.runner for lane in pipeline._lanes]
    batch_size = runners[0].max_batch_size
    # With all-zero inputs a GPU draws less power and sustains a higher clock rate.
    noise = cp.asarray(np.random.default_rng(0).integers(0, 256, (480, 640, 3), np.uint8))
    for _ in runners:
        pipeline.submit([noise] * batch_size).done.synchronize()

    def run_batch(runner, bucket):
        contexts = [c for c in runner.runner.profile_contexts if bucket in (None, c.profile.bucket)]
        runner.runner.launch(contexts[-1])
        runner.stream.synchronize()
        return contexts[-1].profile.max_batch_size

    preprocess, counts = runners[0].info.preprocess, Counter([None])
    if preprocess.buckets:
        layouts = (parse_jpeg_header(memoryview(file)).layout for file in files)
        samples = b"".join(pack_samples(preprocess, layout, ()) for layout in layouts)
        counts = Counter(preprocess.find_buckets(samples) or preprocess.buckets[:1])
    total_seconds = 0
    for bucket, count in counts.items():
        steps = [functools.partial(run_batch, runner, bucket) for runner in runners]
        total_seconds += count / _measure_gpu_rate(steps, seconds / len(counts))
    return counts.total() / total_seconds


def measure_decoder_rate(files, seconds):
    """Run only the JPEG kernels, from pinned memory, at the largest batch size that a lane uses."""
    bind_device(0)
    jpegs = [(file, parse_jpeg_header(memoryview(file))) for file in files]
    mean_bytes = sum(len(file) + header.workspace_bytes for file, header in jpegs) // len(jpegs)
    batch_size = max(1, min(_MAX_BATCH_SIZE, ImageLane.max_pixel_bytes // mean_bytes))
    jpeg_cycle = itertools.cycle(jpegs)

    def stage_batch():
        """Return the pinned files, their scans, and the offsets of the files, then workspaces."""
        batch = list(itertools.islice(jpeg_cycle, batch_size))
        sizes = [align_size(len(file)) for file, _ in batch] + [h.workspace_bytes for _, h in batch]
        offsets = np.cumsum([0, *sizes])
        pinned = allocate_pinned_array(offsets[batch_size], np.uint8)
        for (file, _), offset in zip(batch, offsets, strict=False):
            pinned.data[offset : offset + len(file)] = file
        return pinned, [header.scan for _, header in batch], offsets

    batches = [stage_batch() for _ in range(0, len(jpegs), batch_size)]

    def iterate_steps():
        stream = cp.cuda.Stream(non_blocking=True)
        decoder = (ProgressiveJpegDecoder if jpegs[0][1].is_progressive else JpegDecoder)(
            batch_size, stream
        )
        memory = cp.cuda.Memory(max(offsets[-1] for _, _, offsets in batches))
        for pinned, scans, offsets in itertools.cycle(batches):
            copy_memory_async(memory.ptr, pinned.ctypes.data, pinned.size, stream)
            decoder.launch(scans, *np.split(memory.ptr + offsets[:-1], 2))
            stream.synchronize()
            yield batch_size - len(decoder.get_failed_indices())

    step_functions = [iterate_steps().__next__ for _ in range(_DECODER_THREAD_COUNT)]
    return _measure_gpu_rate(step_functions, seconds)


def measure_copy_bandwidth(seconds):
    """Return the bytes per second copied from pinned host memory to the GPU."""
    bind_device(0)
    source, target = allocate_pinned_array(64 * MIB, np.uint8), cp.cuda.Memory(64 * MIB)
    stream = cp.cuda.Stream(non_blocking=True)

    def copy_buffer():
        copy_memory_async(target.ptr, source.ctypes.data, source.size, stream)
        stream.synchronize()
        return source.size

    return _measure_gpu_rate([copy_buffer], seconds)


def export_ipc_handle(data):
    """Copy `data` to the GPU, and return its CUDA IPC handle."""
    with cp.cuda.using_allocator(None):
        _exported_arrays.append(cp.asarray(np.frombuffer(data, np.uint8)))
    cp.cuda.Device().synchronize()
    return cp.cuda.runtime.ipcGetMemHandle(_exported_arrays[-1].data.ptr)


def measure_pipeline(model, frames, seconds):
    """Return a pipeline's NV12 frames per second, its incorrect result count and its CPU cores."""
    pipeline = _get_pipeline(model)
    # Each frame is a separate copy, so that the batch exceeds the GPU's cache.
    gpu_frames = [
        Pixels(cp.asarray(frame.data), "nv12", full_range=True)
        for frame in itertools.islice(itertools.cycle(frames), _MAX_BATCH_SIZE)
    ]
    unbatched_outputs = [pipeline.submit([frame]).on_host() for frame in gpu_frames]
    top_classes = [(outputs.classes[0, 0], outputs.scores[0, 0]) for outputs in unbatched_outputs]
    batches, start_time, cpu_start = [], time.monotonic(), time.process_time()
    while time.monotonic() < start_time + seconds:
        batches.append(pipeline.submit(gpu_frames))
    cp.cuda.Device().synchronize()
    elapsed, cpu_seconds = time.monotonic() - start_time, time.process_time() - cpu_start
    incorrect_count = sum(
        not contains_prediction(zip(classes, scores, strict=True), top)
        for outputs in (batch.on_host() for batch in batches)
        for top, classes, scores in zip(top_classes, outputs.classes, outputs.scores, strict=True)
    )
    rate = (len(batches) * _MAX_BATCH_SIZE - incorrect_count) / elapsed
    return rate, incorrect_count, cpu_seconds / elapsed


def _measure_gpu_rate(step_functions, seconds):
    return measure_threaded_rate(step_functions, seconds, functools.partial(bind_device, 0))
