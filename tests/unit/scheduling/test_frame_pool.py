"""Models share one frame pool, and a decoded frame can outlive its batch."""

import asyncio
import io
import os

import numpy as np
import uvloop
from PIL import Image

from framelane_server.backends.factory import open_backend
from framelane_server.common.config import MIB, Config
from framelane_server.common.errors import RequestAbortedError
from framelane_server.common.memory import align_size
from framelane_server.common.request import InferenceRequest
from framelane_server.frames.device_frame import DeviceFrame, FramePool
from framelane_server.frames.jpeg import parse_jpeg_header
from framelane_server.frames.layout import FrameLayout, PixelFormat
from framelane_server.frames.preprocess import SAMPLE_DTYPE, pack_samples
from framelane_server.ipc.ring import Ring
from framelane_server.model import ModelInfo
from framelane_server.scheduling.dynamic_batching import DynamicBatchScheduler
from framelane_server.scheduling.jobs import BatchResult, FrameJob, Job, StageSeconds
from tests.support.model_directories import write_echo_model
from tests.support.model_loading import load_model_from_path

POOL_BYTES = 4096
SAMPLE = bytes(SAMPLE_DTYPE.itemsize)


class GatedLane:
    """Returns the address of each batch's block, once `finish_event` is set."""

    max_batch_size, max_pixel_bytes = 1, POOL_BYTES

    def __init__(self, frame_pool):
        self.frame_pool, self.finish_event = frame_pool, asyncio.Event()

    async def run_batch(self, batch, block=None):
        await self.finish_event.wait()
        return BatchResult([block and block.address], StageSeconds())


class SchedulerDriver:
    def __init__(self, lane, info=None):
        self.lane, self.results = lane, {}
        info = info or ModelInfo(name="pooled", inputs=(), outputs=())
        self.scheduler = DynamicBatchScheduler(info, [lane])
        self._task = asyncio.create_task(self.scheduler.run())

    async def submit_job(self, job, **options):
        """Returns once the scheduler has done all that it can without a device."""
        self.scheduler.submit_jobs(InferenceRequest(**options), [job], self.results.update)
        await run_ready_callbacks()


async def run_ready_callbacks():
    for _ in range(20):
        await asyncio.sleep(0)


def test_a_batch_waits_for_the_memory_of_another_model():
    async def run_test():
        pool = FramePool(None, 256, POOL_BYTES)
        first, second = SchedulerDriver(GatedLane(pool)), SchedulerDriver(GatedLane(pool))
        second.lane.finish_event.set()
        await first.submit_job(Job(1, size=POOL_BYTES, samples=SAMPLE))
        await second.submit_job(Job(2, size=1, samples=SAMPLE))
        assert second.results == {}
        first.lane.finish_event.set()
        await asyncio.gather(first.scheduler.drain_jobs(), second.scheduler.drain_jobs())
        assert (first.results, second.results) == ({1: 256}, {2: 256})
        assert pool.try_reserve_block(POOL_BYTES)

    uvloop.run(asyncio.wait_for(run_test(), 60))


def test_jobs_on_existing_frames_run_while_the_pool_is_full_and_then_free_it():
    async def run_test():
        pool = FramePool(None, 256, POOL_BYTES)
        driver = SchedulerDriver(GatedLane(pool))
        frame = DeviceFrame(None, 256, pool.try_reserve_block(POOL_BYTES))
        frame.block.add_reference()
        await driver.submit_job(Job(1, size=1, samples=SAMPLE))
        for job_id in (2, 3):
            await driver.submit_job(FrameJob(job_id, samples=SAMPLE, frame=frame))
        driver.scheduler.cancel_jobs([2, 3])
        await run_ready_callbacks()
        assert {n: type(result) for n, result in driver.results.items()} == {3: RequestAbortedError}
        driver.lane.finish_event.set()
        await driver.scheduler.drain_jobs()
        assert (list(driver.results), driver.results[2], driver.results[1]) == (
            [3, 2, 1],
            None,
            256,
        )

    uvloop.run(asyncio.wait_for(run_test(), 60))


def decode_on_gpu(pool, file):
    import cupy as cp

    from framelane_server.cuda.device import copy_memory_async
    from framelane_server.cuda.jpeg_decoder import JpegDecoder

    header, stream = parse_jpeg_header(memoryview(file)), cp.cuda.Stream(non_blocking=True)
    decoder, source = JpegDecoder(1, stream), np.frombuffer(file, np.uint8)
    block = pool.try_reserve_block(align_size(len(file)) + header.workspace_bytes)
    copy_memory_async(block.address, source.ctypes.data, len(file), stream)
    start = block.address + align_size(len(file))
    ((frame,),) = decoder.launch_decode([(header, block.address)], block, start)
    stream.synchronize()
    assert decoder.get_failed_indices() == []
    return frame


def test_two_models_read_regions_of_one_decoded_frame(device, tmp_path):

    Image.fromarray(np.random.default_rng(0).integers(0, 256, (32, 48, 3), np.uint8)).save(
        file := io.BytesIO(), "JPEG"
    )
    pixels = np.array(Image.open(file))
    ring = Ring.create(1, MIB, MIB)
    settings = {"width": 8, "height": 8, "layout": "interleaved", "extra_toml": "batch_sizes = [1]"}
    model = load_model_from_path(write_echo_model(tmp_path / "echo", **settings))

    async def run_test():
        backend = open_backend(Config(gpu=0 if device == "cuda" else None, lanes=1), ring)
        backend.attach_event_loop()
        lane_lists = [backend.create_lanes(model) for _ in range(2)]
        pool = lane_lists[0][0].frame_pool
        assert pool is lane_lists[1][0].frame_pool
        if device == "cuda":
            frame = decode_on_gpu(pool, file.getvalue())
        else:
            pool = FramePool(pixels, pixels.ctypes.data, pixels.nbytes)
            layout = FrameLayout.create_packed(PixelFormat.RGB, 48, 32, 1)
            frame = DeviceFrame(layout, pixels.ctypes.data, pool.try_reserve_block(pixels.nbytes))
        for lanes, (x, y) in zip(lane_lists, [(0, 0), (40, 24)], strict=True):
            driver = SchedulerDriver(lanes[0], model.info)
            samples = pack_samples(model.info.preprocess, frame.layout, ((x, y, 8, 8),))
            frame.block.add_reference()
            job = FrameJob(1, samples=samples, frame=frame)
            await driver.submit_job(job, top_k=1, include_logits=True)
            await driver.scheduler.drain_jobs()
            actual = np.frombuffer(driver.results[1]["LOGITS"], np.float32)
            np.testing.assert_array_equal(actual, pixels[y : y + 8, x : x + 8].ravel())
            backend.close_lanes(lanes)
        frame.block.release_reference()
        assert pool.try_reserve_block(1).address == frame.block.address

    try:
        uvloop.run(asyncio.wait_for(run_test(), 250))
    finally:
        os.close(ring.fd)
