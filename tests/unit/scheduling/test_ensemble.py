"""An ensemble's scheduler over real batching and a real decode stage, with lanes that can block."""

import asyncio
import itertools
import math
import random
from dataclasses import replace

import numpy as np
import pytest

from framelane_server.common.errors import DeadlineExceededError, RequestAbortedError
from framelane_server.common.request import InferenceRequest
from framelane_server.frames.device_frame import DeviceFrame, FramePool
from framelane_server.frames.layout import FrameLayout, PixelFormat
from framelane_server.frames.preprocess import pack_samples
from framelane_server.loaders.ensemble import create_ensemble_info
from framelane_server.scheduling.decoding import DecodeLanes, DecodeStage
from framelane_server.scheduling.dynamic_batching import DynamicBatchScheduler
from framelane_server.scheduling.ensemble import EnsembleScheduler
from framelane_server.scheduling.jobs import BatchResult, Job, StageSeconds
from framelane_server.tasks.base import RASTER, ROW_COUNT
from framelane_server.tasks.ensemble import Step, decode_row
from framelane_server.tasks.ensemble_config import StepConfig
from tests.support.model_directories import write_embedding_model
from tests.support.model_loading import load_model_from_path
from tests.support.tiled_models import write_small_box_detector
from tests.unit.processes.test_device import run_in_event_loop
from tests.unit.scheduling.test_frame_pool import run_ready_callbacks

FRAME_BYTES, POOL_FRAMES, CROP_COUNT, BATCH_SIZE = 1024, 4, 5, 8


@pytest.fixture(scope="module")
def ensemble(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    directories = write_small_box_detector(root / "detector"), write_embedding_model(root / "child")
    configs = (
        StepConfig(name="a", model="detector"),
        StepConfig(name="b", model="child", parent="a"),
    )
    infos = [replace(load_model_from_path(path).info, name=path.name) for path in directories]
    return create_ensemble_info("ensemble", 1, 0, list(map(Step, configs, infos)))


class FakeLane:
    max_batch_size, max_pixel_bytes = BATCH_SIZE, 2 * FRAME_BYTES

    def __init__(self, frame_pool, run_job):
        self.frame_pool, self._run_job = frame_pool, run_job
        self.unblock_event, self.batches = asyncio.Event(), []
        self.unblock_event.set()

    async def run_batch(self, batch, block=None):
        await self.unblock_event.wait()
        await asyncio.sleep(0)
        self.batches.append(
            [request.priority for request, job in batch for _ in range(job.sample_count)]
        )
        results = [self._run_job(job, index, block) for index, (_, job) in enumerate(batch)]
        return BatchResult(results, StageSeconds())


class FakeHost:
    """The decoder stores each job's id at its frame's address, and a crop returns what is there."""

    def __init__(self, ensemble):
        self._ensemble, self._ids, self._memory, self.results = ensemble, itertools.count(), {}, {}
        self.pool = FramePool(None, 0, POOL_FRAMES * FRAME_BYTES)
        self.lanes = [FakeLane(self.pool, f) for f in (self._decode, self._detect, self._embed)]
        self._stage = DecodeStage(DecodeLanes(*[self.lanes[:1]] * 3), 0)
        self._schedulers = {
            step.model.key: DynamicBatchScheduler(step.model, [lane])
            for step, lane in zip(ensemble.task.steps, self.lanes[1:], strict=True)
        }
        self._tasks = [
            asyncio.create_task(s.run()) for s in (self._stage, *self._schedulers.values())
        ]
        self.scheduler = EnsembleScheduler(self, ensemble.name, ensemble.task)

    def _decode(self, job, index, block):
        block.add_reference()
        self._memory[address := block.address + index * FRAME_BYTES] = job.id
        return DeviceFrame(None, address, block)

    def _detect(self, *_):
        classes, boxes = np.zeros(CROP_COUNT, np.int32), np.float32([[0, 0, 8, 8]] * CROP_COUNT)
        return {"CLASSES": classes.tobytes(), "SCORES": classes.tobytes(), "BOXES": boxes.tobytes()}

    def _embed(self, job, *_):
        values = np.full(job.sample_count, self._memory[job.frame.address], np.float32)
        return {"EMBEDDING": values.tobytes(), ROW_COUNT: job.sample_count}

    def submit_jobs(self, request, jobs, on_results):
        self._schedulers[request.model_key].submit_jobs(request, jobs, on_results)

    def cancel_jobs(self, key, job_ids):
        self._schedulers[key].cancel_jobs(job_ids)

    def get_decode_stage(self):
        return self._stage

    def submit_frame(self, **options):
        layout, job_id = FrameLayout.create_packed(PixelFormat.GREY, 32, 32, 1), next(self._ids)
        job = Job(
            job_id, 0, FRAME_BYTES, samples=pack_samples(self._ensemble.preprocess, layout, ())
        )
        self.scheduler.submit_jobs(
            InferenceRequest(job_id, top_k=9, **options), [job], self._record_results
        )
        return job_id

    def _record_results(self, results):
        for job_id, result in results:
            assert job_id not in self.results
            if isinstance(result, dict):
                data = decode_row(result[RASTER][0]).steps["b"].outputs["EMBEDDING"]
                assert np.frombuffer(data, np.float32).tolist() == [job_id] * CROP_COUNT
            self.results[job_id] = type(result)

    async def drain_jobs(self):
        """Unblock the lanes, wait for every job, and check that the pool is entirely free."""
        for lane in self.lanes:
            lane.unblock_event.set()
        tasks = asyncio.create_task(self.scheduler.drain_jobs()), *self._tasks
        done, _ = await asyncio.wait(tasks, timeout=10, return_when=asyncio.FIRST_COMPLETED)
        assert [task.result() for task in done] == [None]
        assert self.pool.try_reserve_block(POOL_FRAMES * FRAME_BYTES)

    async def block_crops(self):
        """Occupy the child's lane with one frame's crops."""
        self.lanes[2].unblock_event.clear()
        self.submit_frame()
        await run_ready_callbacks()


@run_in_event_loop
async def test_crops_of_all_requests_fill_batches_in_order_of_priority(ensemble):
    host = FakeHost(ensemble)
    await host.block_crops()
    for priority in (3, 3, 1):
        host.submit_frame(priority=priority)
        await run_ready_callbacks()
    await host.drain_jobs()
    assert host.lanes[2].batches == [[2] * 5, [1] * 5 + [3] * 3, [3] * 7]
    assert list(host.results.values()) == [dict] * 4


@run_in_event_loop
async def test_a_cancelled_request_frees_its_frame_and_its_queued_crops_at_once(ensemble):
    host = FakeHost(ensemble)
    await host.block_crops()
    job_id = host.submit_frame()
    await run_ready_callbacks()
    assert not host.pool.try_reserve_block(3 * FRAME_BYTES)
    host.scheduler.cancel_jobs([0, job_id])  # The first job's crops are running.
    await run_ready_callbacks()
    assert host.results == {job_id: RequestAbortedError}
    host.pool.try_reserve_block(3 * FRAME_BYTES).release_reference()
    await host.drain_jobs()
    assert len(host.lanes[2].batches) == 1


@run_in_event_loop
async def test_queued_crops_expire_at_their_requests_deadline(ensemble, monkeypatch):
    host = FakeHost(ensemble)
    await host.block_crops()
    host.submit_frame(deadline=1e12)
    await run_ready_callbacks()
    monkeypatch.setattr("time.monotonic", lambda: 2e12)
    await host.drain_jobs()
    assert host.results == {0: dict, 1: DeadlineExceededError}
    assert len(host.lanes[2].batches) == 1


@run_in_event_loop
async def test_a_small_pool_neither_deadlocks_nor_mixes_up_frames(ensemble):
    host, rng = FakeHost(ensemble), random.Random(0)
    for _ in range(1000):
        deadline = 0 if rng.random() < 0.05 else math.inf
        job_id = host.submit_frame(priority=rng.randint(1, 3), deadline=deadline)
        if rng.random() < 0.3:
            host.scheduler.cancel_jobs([rng.randint(job_id - 10, job_id)])
        event = rng.choice(host.lanes).unblock_event
        event.clear() if rng.random() < 0.2 else event.set()
        for _ in range(rng.randrange(12)):
            await asyncio.sleep(0)
    await host.drain_jobs()
    assert len(host.results) == 1000
    assert set(host.results.values()) == {dict, RequestAbortedError, DeadlineExceededError}
