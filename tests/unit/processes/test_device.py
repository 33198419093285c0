"""A device's model host, with a back end that fails and blocks on demand."""

import asyncio
import functools
import gc
import itertools
import threading
import time
import weakref

import pytest
import uvloop

from framelane_server.common.config import MIB, Config
from framelane_server.common.errors import (
    DeadlineExceededError,
    DeviceLostError,
    InternalError,
    InvalidInputError,
    ModelError,
    RequestAbortedError,
    UnavailableError,
)
from framelane_server.common.request import InferenceRequest
from framelane_server.loaders.slow_loads import begin_slow_step
from framelane_server.loaders.sources import ModelSource
from framelane_server.processes.device import ModelHost
from framelane_server.scheduling.jobs import BatchResult, Job, StageSeconds, TensorRef
from tests.support.model_directories import create_arithmetic_graph, write_tensor_model


def run_in_event_loop(test):
    @functools.wraps(test)
    def run_test(**fixtures):
        uvloop.run(asyncio.wait_for(test(**fixtures), 60))

    return run_test


async def wait_until_async(condition):
    while not condition():  # noqa: ASYNC110
        await asyncio.sleep(0.005)


class FakeLane:
    max_batch_size, max_pixel_bytes, frame_pool = 4, MIB, None

    def __init__(self, device):
        self._device = device

    async def run_batch(self, batch, block=None):
        jobs = [job for _, job in batch]
        self._device.batches.append([job.id for job in jobs])
        await self._device.unblock_event.wait()
        for job in jobs:
            if job.id in self._device.errors:
                raise self._device.errors[job.id]
        return BatchResult(["done"] * len(jobs), StageSeconds())


class HostDriver:
    """A `ModelHost` and its fake back end. Each model has one lane."""

    def __init__(self, directory, **settings):
        self._directory, self._ids = directory, itertools.count()
        self.batches, self.results, self.errors = [], {}, {}
        self.unblock_event = asyncio.Event()
        self.lanes = weakref.WeakSet()
        self.on_build = lambda: None
        self.host = ModelHost(Config(**settings), self)

    async def __aenter__(self):
        self.monitor_task = asyncio.create_task(self.host.monitor_batches())
        return self

    async def __aexit__(self, *_):
        if not self.monitor_task.done():
            self.unblock_event.set()
            await self.host.close()
            self.monitor_task.cancel()

    def read_plan_signature(self, plan):
        raise AssertionError

    def create_lanes(self, model):
        self.lanes.add(lane := FakeLane(self))
        self.on_build()
        return [lane]

    def close_lanes(self, lanes):
        lanes.clear()

    async def load_model(self, name="m", extra_toml="max_batch_size = 4"):
        directory = write_tensor_model(
            self._directory / name, create_arithmetic_graph(), extra_toml
        )
        return await self.host.load_model(ModelSource(name, str(directory)))

    def submit_jobs(self, count=1, name="m", row_count=1, **fields):
        request = InferenceRequest(model_key=f"{name}/1/0", **fields)
        inputs = {"size": 64, "tensors": (TensorRef((row_count, 4), 0),), "row_count": row_count}
        job_ids = list(itertools.islice(self._ids, count))
        self.host.submit_jobs(
            request, [Job(job_id, **inputs) for job_id in job_ids], self._record_results
        )
        return job_ids

    async def occupy_lane(self, **fields):
        (job_id,) = self.submit_jobs(**fields)
        await wait_until_async(lambda: [job_id] in self.batches)

    async def wait_for_results(self, job_ids):
        await wait_until_async(lambda: self.results.keys() >= set(job_ids))
        results = [self.results[job_id] for job_id in job_ids]
        return [result if result == "done" else type(result) for result in results]

    def _record_results(self, results):
        assert self.results.keys().isdisjoint(dict(results))
        self.results.update(results)


@run_in_event_loop
async def test_expired_and_cancelled_jobs_reach_no_lane(tmp_path):
    async with HostDriver(tmp_path) as device:
        info = await device.load_model()
        await device.occupy_lane()
        job_ids = device.submit_jobs(deadline=time.monotonic() + 0.02) + device.submit_jobs(2)
        device.host.cancel_jobs(info.key, [0, job_ids[1]])
        await asyncio.sleep(0.03)
        device.unblock_event.set()
        assert await device.wait_for_results([0, *job_ids]) == [
            "done",
            DeadlineExceededError,
            RequestAbortedError,
            "done",
        ]
        assert device.batches == [[0], job_ids[2:]]


@run_in_event_loop
async def test_a_model_with_no_batch_dimension_runs_each_job_alone(tmp_path):
    async with HostDriver(tmp_path) as device:
        await device.load_model(extra_toml="max_batch_size = 0")
        device.unblock_event.set()
        await device.wait_for_results(device.submit_jobs(3))
        assert device.batches == [[0], [1], [2]]


@run_in_event_loop
async def test_a_queue_delay_defers_a_batch_until_it_is_full_or_the_delay_expires(tmp_path):
    async with HostDriver(tmp_path) as device:
        await device.load_model("long_delay", "max_batch_size = 4\nqueue_delay_ms = 50000")
        await device.load_model("short_delay", "max_batch_size = 4\nqueue_delay_ms = 50")
        device.unblock_event.set()
        delayed_ids = device.submit_jobs(2, "long_delay")
        start_time = time.monotonic()
        await device.wait_for_results(device.submit_jobs(1, "short_delay"))
        assert time.monotonic() - start_time > 0.045
        await device.wait_for_results(
            delayed_ids + device.submit_jobs(1, "long_delay", row_count=2)
        )
        assert device.batches == [[2], [0, 1, 3]]


@run_in_event_loop
async def test_only_the_jobs_that_fail_a_batch_fail(tmp_path, caplog):
    async with HostDriver(tmp_path) as device:
        await device.load_model()
        device.errors = {0: RuntimeError("private"), 1: InvalidInputError(), 2: RuntimeError()}
        device.unblock_event.set()
        results = await device.wait_for_results(device.submit_jobs(5))
        assert results == [InternalError, InvalidInputError, InternalError, "done", "done"]
        assert "private" not in str(device.results[0])
        assert caplog.text.count("A batch of 4 for m failed:") == 1


@run_in_event_loop
async def test_unloading_completes_queued_jobs_and_then_frees_the_lanes(tmp_path):
    async with HostDriver(tmp_path) as device:
        info = await device.load_model()
        await device.occupy_lane()
        job_ids = device.submit_jobs(6)
        unload_task = asyncio.create_task(device.host.unload_model(info.key))
        await asyncio.sleep(0.05)
        assert not unload_task.done()
        device.unblock_event.set()
        await unload_task
        assert not device.lanes
        assert await device.wait_for_results(job_ids + device.submit_jobs()) == ["done"] * 6 + [
            UnavailableError
        ]


@run_in_event_loop
async def test_a_failed_load_frees_its_lanes_without_gc(tmp_path):
    def fail_build():
        raise ModelError("out of memory")

    async with HostDriver(tmp_path) as device:
        device.on_build = fail_build
        gc.disable()
        try:
            with pytest.raises(ModelError, match="out of memory"):
                await device.load_model()
            assert not device.lanes
        finally:
            gc.enable()


@run_in_event_loop
async def test_models_build_concurrently_while_another_serves(tmp_path):
    async with HostDriver(tmp_path) as device:
        await device.load_model()
        device.unblock_event.set()
        barrier = threading.Barrier(3, timeout=30)
        device.on_build = barrier.wait
        loads = asyncio.gather(device.load_model("a"), device.load_model("b"))
        await wait_until_async(lambda: barrier.n_waiting == 2)
        assert await device.wait_for_results(device.submit_jobs()) == ["done"]
        barrier.wait()
        assert [info.name for info in await loads] == ["a", "b"]


@run_in_event_loop
async def test_slow_loads_neither_delay_a_cached_model_nor_hold_memory_in_the_queue(tmp_path):
    def build_engines():
        attempts.append(None)
        begin_slow_step()
        builds.append(None)
        finish_event.wait(30)

    attempts, builds, finish_event = [], [], threading.Event()
    async with HostDriver(tmp_path) as device:
        device.on_build = build_engines
        loads = asyncio.gather(*(device.load_model(f"slow{index}") for index in range(9)))
        await wait_until_async(
            lambda: (len(attempts), len(builds), len(device.lanes)) == (9 + 4, 4, 4)
        )
        device.on_build = lambda: None
        assert (await device.load_model("cached")).name == "cached"
        assert not loads.done()
        finish_event.set()
        assert len(await loads) == 9


@run_in_event_loop
async def test_the_watchdog_detects_a_hung_batch_but_ignores_a_suspended_process(tmp_path):
    async with HostDriver(tmp_path, watchdog_seconds=0.3) as device:
        await device.load_model()
        await device.occupy_lane()
        time.sleep(0.5)  # noqa: ASYNC251
        await asyncio.sleep(0.05)
        assert not device.monitor_task.done()
        with pytest.raises(DeviceLostError, match=r"a batch of m has run for more than 0\.3 s"):
            await device.monitor_task
        assert not device.results


@run_in_event_loop
async def test_the_watchdog_timeout_scales_with_a_jobs_batch_count(tmp_path):
    async with HostDriver(tmp_path, watchdog_seconds=0.05) as device:
        await device.load_model()
        await device.occupy_lane(row_count=4000)
        await asyncio.sleep(0.3)
        assert not device.monitor_task.done()


@run_in_event_loop
async def test_a_lost_device_is_reported(tmp_path):
    async with HostDriver(tmp_path) as device:
        await device.load_model()
        device.errors[0] = DeviceLostError("device lost")
        device.unblock_event.set()
        device.submit_jobs(2)
        with pytest.raises(DeviceLostError, match="device lost"):
            await device.monitor_task
        assert not device.results
