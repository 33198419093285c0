"""Runs the real roles and gRPC in a thread of the test process, with lanes that it controls."""

import asyncio
import contextlib
import gc
import os
import threading
from unittest import mock

import grpc
import numpy as np
import uvloop

from framelane_proto.v1 import vision_pb2 as pb
from framelane_proto.v1 import vision_pb2_grpc
from framelane_server.common.config import MIB, Config
from framelane_server.common.errors import FramelaneError
from framelane_server.common.request import merge_requests
from framelane_server.frames.layout import FrameSource
from framelane_server.loaders.sources import parse_source
from framelane_server.processes import device, supervisor
from framelane_server.processes.supervisor import format_socket_address, reserve_port
from framelane_server.scheduling.jobs import BatchResult, StageSeconds
from framelane_server.scheduling.outputs import split_task_outputs
from tests.support.harness import wait_until

MAX_BATCH_SIZE = 4
FAILING_TAG = 255  # A batch that contains this tag fails.


def create_tagged_frame(tag, kib=1):
    """Returns a grey frame in which every byte is `tag`."""
    plane = pb.Plane(data=bytes([tag]) * (1024 * kib))
    raw = pb.RawFrame(format=pb.PIXEL_FORMAT_GREY, width=1024, height=kib, planes=[plane])
    return pb.Image(raw=raw)


def get_result_tag(result):
    """Returns the tag that a fake lane read from the ring for `result`."""
    assert not result.HasField("error"), result.error
    return int(result.predictions[0].classes[0].score)


@contextlib.contextmanager
def assert_freed_without_gc():
    """Checks that the requests made in the body are freed without the garbage collector."""

    def list_live_objects():
        return [o for o in gc.get_objects() if issubclass(type(o), (FrameSource, FramelaneError))]

    gc.collect()
    gc.disable()
    try:
        initial_count = len(list_live_objects())
        yield
        wait_until(lambda: len(list_live_objects()) <= initial_count, 10)
    finally:
        gc.enable()


class FakeLane:
    """Reads the ring only after `unblock_lanes`. A frame's scores are its mean byte."""

    max_batch_size = MAX_BATCH_SIZE
    max_pixel_bytes = MIB
    frame_pool = None

    def __init__(self, server, ring, info):
        self._server, self._ring, self._info = server, ring, info

    async def run_batch(self, batch, block=None):
        requests, jobs = zip(*batch, strict=True)
        self._server.started_batch_count += 1
        await self._server.unblock_event.wait()
        tags = [self._ring[job.offset : job.offset + job.size].mean() for job in jobs]
        self._server.batches.append(tags)
        if FAILING_TAG in tags:
            raise RuntimeError("a private detail")
        rows = np.repeat(np.float32(tags), [job.sample_count for job in jobs])[:, None]
        specs = self._info.task.get_output_specs(merge_requests(requests))
        arrays = {name: rows.repeat(shape[1], axis=1) for name, _, shape in specs}
        arrays["CLASSES"] = np.zeros(arrays["SCORES"].shape, np.int32)
        return BatchResult(split_task_outputs(self._info, batch, arrays), StageSeconds())


class FakeDeviceServer:
    """One front end and a fake back end. On exit, it checks that nothing has leaked."""

    def __init__(self, model, lanes=1, **settings):
        self._config = Config(lanes=lanes, **settings)
        self._models = [parse_source(str(model))]
        self.unblock_event = asyncio.Event()
        self.started_batch_count = 0
        self.batches = []
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)

    def __enter__(self):
        self._thread.start()
        self._socket = reserve_port("127.0.0.1", 0, "--port")
        address = format_socket_address(self._socket)
        with mock.patch.object(device, "open_backend", return_value=self):
            self._run(self._start_server())
        # Without probing, HTTP/2's windows stay small, and so does the data that they buffer.
        self.address = address
        self._channel = grpc.insecure_channel(address, [("grpc.http2.bdp_probe", 0)])
        self.vision = vision_pb2_grpc.VisionStub(self._channel)
        return self

    def __exit__(self, error_type, *_):
        try:
            self.unblock_lanes()
            if not error_type:
                wait_until(self._is_idle, 20)
        finally:
            self._channel.close()
            self._run(self._stop_server())
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()
            self._socket.close()
            os.close(self._ring.fd)

    def attach_event_loop(self):
        pass

    def check_device(self):
        pass

    def read_plan_signature(self, plan):
        raise NotImplementedError

    def close_lanes(self, lanes):
        lanes.clear()

    def create_lanes(self, model):
        ring = np.frombuffer(self._ring.map_memory(), np.uint8)
        return [FakeLane(self, ring, model.info) for _ in range(self._config.lanes)]

    def unblock_lanes(self):
        self._loop.call_soon_threadsafe(self.unblock_event.set)

    @contextlib.contextmanager
    def pause_event_loop(self):
        """Blocks the server's event loop, while gRPC's threads continue."""
        resume = threading.Event()
        self._loop.call_soon_threadsafe(resume.wait)
        try:
            yield
        finally:
            resume.set()

    def infer(self, *tags, kib=1, timeout=60, **fields):
        """Starts a call, and returns its future."""
        request = pb.InferRequest(images=[create_tagged_frame(tag, kib) for tag in tags], **fields)
        return self.vision.Infer.future(request, timeout=timeout)

    def occupy_lane(self, tag=0, kib=1):
        """Returns a call once its batch has started."""
        initial_count = self.started_batch_count
        call = self.infer(tag, kib=kib)
        wait_until(lambda: self.started_batch_count > initial_count)
        return call

    def wait_for_frames(self, *, queued=None, admitted=None):
        """Waits for a number of frames in the scheduler's queue, or admitted by the front end."""
        wait_until(
            lambda: (
                queued in (None, self.host.queued_job_count)
                and admitted in (None, self.admitted_frame_count)
            )
        )

    @property
    def admitted_frame_count(self):
        return self.service.admission.frame_count

    @property
    def ring_waiter_count(self):
        return len(self.control_client.ring._partition._waiters) + sum(
            len(quotas.ring_bytes._waiters) for quotas in self.service._submitter._quotas.values()
        )

    def _is_idle(self):
        admission, client, ring = self.service.admission, self.control_client, self._ring
        return (
            admission.frame_count == admission.byte_count == len(client._reference_counts) == 0
            and not any(route.jobs for route in client._router.active_routes.values())
            and client.ring._partition._free_ranges == [(0, ring.partition_bytes)]
            and [end - start for start, end in client.ring._overflow._free_ranges]
            == [ring.overflow_bytes]
        )

    def _run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(60)

    async def _start_server(self):
        self.supervisor = supervisor.Supervisor(self._config, self._models, self._socket)
        self._workers = self.supervisor.process_manager.workers
        self._ring = self._workers[0].spec.ring
        self._supervisor_task = asyncio.create_task(self.supervisor.run())
        started = asyncio.create_task(self.supervisor.started_event.wait())
        done, _ = await asyncio.wait(
            [self._supervisor_task, started], return_when="FIRST_COMPLETED"
        )
        done.pop().result()
        self.host, self.control_client = self._workers[0].role.host, self._workers[1].role
        self.service = self.control_client.lifecycle._service

    async def _stop_server(self):
        self.supervisor.stop(0)
        await self._supervisor_task
        await self.host.close()
        for route in self.control_client._router.active_routes.values():
            await route.channel.close()
        for worker in self._workers:
            await worker.channel.close()
            worker._sockets.descriptor_socket.close()
            worker._remote_sockets.descriptor_socket.close()
            await worker.role.supervisor_channel.closed_event.wait()
        remaining_tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in remaining_tasks:
            task.cancel()
        await asyncio.gather(*remaining_tasks, return_exceptions=True)
        await self._loop.shutdown_default_executor()
