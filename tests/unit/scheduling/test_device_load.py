"""Models that share a saturated GPU start their partial batches in turn."""

import asyncio
import itertools

import pytest
import uvloop

from framelane_server.common.request import InferenceRequest
from framelane_server.model import ModelInfo
from framelane_server.scheduling import device_load
from framelane_server.scheduling.dynamic_batching import DynamicBatchScheduler
from framelane_server.scheduling.jobs import BatchResult, Job, StageSeconds

_job_ids = itertools.count()


class RecordingLane:
    max_batch_size, max_pixel_bytes, frame_pool, batch_sizes = 8, 1 << 20, None, (1, 2, 4, 8)

    def __init__(self, device, name):
        self._device, self._name, self.device_load = device, name, device.load

    async def run_batch(self, batch, block=None):
        self._device.started.append((self._name, len(batch)))
        self._device.running.append(future := asyncio.Future())
        await future
        return BatchResult([{}] * len(batch), StageSeconds())


class Device:
    def __init__(self):
        self.load, self.started, self.running, self.tasks = device_load.DeviceLoad(), [], [], []
        self.schedulers = {}
        for name in "abc":
            info = ModelInfo(name=name, inputs=(), outputs=(), max_batch_size=8)
            lanes = [RecordingLane(self, name) for _ in range(5)]
            self.schedulers[name] = DynamicBatchScheduler(info, lanes)
            self.tasks.append(asyncio.create_task(self.schedulers[name].run()))

    async def submit_jobs(self, name, count, **options):
        jobs = [Job(next(_job_ids), row_count=1) for _ in range(count)]
        self.schedulers[name].submit_jobs(InferenceRequest(**options), jobs, list)
        await run_ready_callbacks()
        return [job.id for job in jobs]

    async def complete_batch(self):
        self.running.pop(0).set_result(None)
        await run_ready_callbacks()


async def run_ready_callbacks():
    for _ in range(20):
        await asyncio.sleep(0)


@pytest.fixture
def run_saturated(monkeypatch):
    """Runs a test on a device where `a` has two full batches, just after a partial one started."""

    def run(test, interval_seconds=3600):
        async def main():
            device = Device()
            await device.submit_jobs("a", 1)
            await device.complete_batch()
            await device.submit_jobs("a", 16)
            device.started.clear()
            await test(device)

        monkeypatch.setattr(device_load, "_MAX_START_INTERVAL_SECONDS", interval_seconds)
        uvloop.run(asyncio.wait_for(main(), 60))

    return run


def test_partial_batches_grow_and_start_in_order(run_saturated):
    async def check(device):
        for name, count in ("c", 2), ("b", 1), ("c", 5):
            await device.submit_jobs(name, count)
        assert device.started == []
        await device.complete_batch()
        assert device.started == [("c", 7), ("b", 1)]

    run_saturated(check)


def test_full_and_high_priority_batches_do_not_wait(run_saturated):
    async def check(device):
        await device.submit_jobs("b", 9)
        await device.submit_jobs("c", 1, priority=1)
        assert device.started == [("b", 8), ("c", 1)]

    run_saturated(check)


def test_a_cancelled_waiter_does_not_block_the_next(run_saturated):
    async def check(device):
        job_ids = await device.submit_jobs("b", 1)
        await device.submit_jobs("c", 1)
        device.schedulers["b"].cancel_jobs(job_ids)
        await device.complete_batch()
        assert device.started == [("c", 1)]

    run_saturated(check)


def test_a_busy_device_trims_a_batch_instead_of_padding_it(run_saturated):
    async def check(device):
        await device.submit_jobs("b", 5)
        await device.complete_batch()
        assert device.started == [("b", 4), ("b", 1)]

    run_saturated(check)


def test_every_waiter_starts_while_the_device_stays_saturated(run_saturated):
    async def check(device):
        for name in "bc":
            await device.submit_jobs(name, 1)
        while len(device.started) < 2:  # noqa: ASYNC110
            await asyncio.sleep(0.005)
        assert device.started == [("b", 1), ("c", 1)]

    run_saturated(check, 0.02)
