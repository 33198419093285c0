"""Measures one front end's CPU cost, with a device that returns immediately.

    python -m benchmarks.frontend PHOTOS [--only ROW ...] [--seconds 3]

It needs no GPU. The front end is a real process, and handles JPEGs as it does for a GPU. The CPU
columns are microseconds per image: in its event loop, which is the bottleneck, and in all threads.
The `huge` rows give the maximum health check latency while it serves one request of that many MiB.
"""

import argparse
import asyncio
import contextlib
import tempfile
import time
from pathlib import Path
from unittest import mock

import grpc
import numpy as np
import uvloop
from grpc_health.v1 import health_pb2, health_pb2_grpc

from benchmarks.apis import OpenInference, Rest, Stream, Unary
from benchmarks.load import PROCESS_CONTEXT, LoadConfig, LoadGenerator, read_photos
from framelane import Client, MemoryRange, Pixels, SharedPixels
from framelane_proto.v1 import vision_pb2 as pb
from framelane_server.common.concurrency import run_until_first_completes
from framelane_server.common.config import MIB, Config
from framelane_server.loaders.sources import parse_source
from framelane_server.processes import device, manager, supervisor
from framelane_server.processes.manager import InProcessWorker, SubprocessWorker
from framelane_server.processes.supervisor import format_socket_address, reserve_port
from framelane_server.scheduling.jobs import BatchResult, StageSeconds
from tests.support.model_directories import write_tiny_resnet

_WARM_UP_SECONDS = 0.7
_HUGE_TRIAL_COUNT = 5
_NV12_BYTES = 1920 * 1620
_SHARED_FRAME_COUNT = 32  # Together they exceed the CPU's cache.


class InstantDevice:
    """A fake back end, which is also each of its lanes."""

    max_batch_size, max_pixel_bytes, frame_pool = 64, 256 * MIB, None

    def attach_event_loop(self):
        pass

    def check_device(self):
        pass

    def read_plan_signature(self, plan):
        raise NotImplementedError

    def create_lanes(self, _model):
        return [self] * 4

    async def run_batch(self, batch, block=None):
        rows = (bytes(4 * request.top_k * job.sample_count) for request, job in batch)
        return BatchResult([{"CLASSES": row, "SCORES": row} for row in rows], StageSeconds())


def _serve(model, pipe):
    def create_worker(spec, handlers, aggregator):
        if spec.kind == "device":
            return InProcessWorker(spec, handlers)
        return SubprocessWorker(spec, handlers, aggregator)

    async def main():
        sockets = [reserve_port("127.0.0.1", 0, "--port") for _ in range(2)]
        # An eighth of the default ring, as each front end has on a machine of 16 cores.
        settings = {"gpu": 0, "gpus": (0,), "frontends": 1, "ring_mib": 64}
        config = Config(allow_shared_memory=True, **settings)
        server = supervisor.Supervisor(config, [parse_source(model)], *sockets)
        server_task = asyncio.create_task(server.run())
        await run_until_first_completes(server.started_event.wait(), asyncio.wait([server_task]))
        assert not server_task.done(), server_task.result()
        frontend_pid = server.process_manager.workers[1].process.pid
        pipe.send((*map(format_socket_address, sockets), frontend_pid))
        await server_task

    with (
        mock.patch.object(manager, "SubprocessWorker", create_worker),
        mock.patch.object(device, "open_backend", return_value=InstantDevice()),
    ):
        uvloop.run(main())


@contextlib.contextmanager
def start_frontend():
    """Yields the gRPC address, the REST address and the process id. The model is named `tiny`."""
    local_pipe, remote_pipe = PROCESS_CONTEXT.Pipe()
    with tempfile.TemporaryDirectory() as directory:
        model = str(write_tiny_resnet(Path(directory, "tiny")))
        process = PROCESS_CONTEXT.Process(target=_serve, args=(model, remote_pipe))
        process.start()
        remote_pipe.close()
        try:
            yield local_pipe.recv()
        finally:
            process.kill()


def get_cpu_seconds(pid):
    """Returns the CPU time of the process's main thread, and of all its threads."""
    main_thread = int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) / 1e9
    return np.array([main_thread, time.clock_gettime(~pid << 3 | 2)])  # From `clock_getcpuclockid`.


def create_workloads(files):
    """Returns each row's images, API, images per request and requests in flight."""
    rng = np.random.default_rng(0)
    rgb = [rng.integers(256, size=(1080, 1920, 3), dtype=np.uint8)]
    nv12 = [Pixels(rng.integers(256, size=(1620, 1920), dtype=np.uint8), "nv12")]
    ranges = (
        MemoryRange("frames", n * _NV12_BYTES, _NV12_BYTES) for n in range(_SHARED_FRAME_COUNT)
    )
    shared = [SharedPixels("nv12", 1920, 1080, [memory_range]) for memory_range in ranges]
    return {
        "1x1": (files, OpenInference(), 1, 1),
        "1x32": (files, OpenInference(), 1, 32),
        "1x256": (files, OpenInference(), 1, 256),
        "16x8": (files, OpenInference(), 16, 8),
        "native-1x32": (files, Unary(), 1, 32),
        "native-16x8": (files, Unary(), 16, 8),
        "rest-16x8": (files, Rest(), 16, 8),
        "stream": (files, Stream(), 1, 32),
        "rgb-224": ([rgb[0][:224, :224].copy()], Unary(), 16, 8),
        "rgb-1080p": (rgb, Unary(), 1, 8),
        "rgb-1080p-4x4": (rgb, Unary(), 4, 4),
        "nv12-1080p": (nv12, Unary(), 1, 8),
        "nv12-stream": (nv12, Stream(), 1, 8),
        "nv12-shared": (shared, Unary(), 16, 4),
    }


def measure_workload(address, rest_address, pid, seconds, images, api, image_count, in_flight):
    config = LoadConfig(
        "tiny", 1, min(4, in_flight), images_per_request=image_count, in_flight=in_flight, api=api
    )
    expected = api.fetch_expected_results(address, images, config.model)
    load_address = rest_address if isinstance(api, Rest) else address
    with LoadGenerator(load_address, images, config, expected) as load:
        time.sleep(_WARM_UP_SECONDS)
        start, start_count = time.monotonic(), load.completed_image_count
        start_cpu = get_cpu_seconds(pid)
        time.sleep(seconds)
        end, end_count, end_cpu = time.monotonic(), load.completed_image_count, get_cpu_seconds(pid)
    assert set(load.statistics.outcomes) == {"OK"}, load.statistics.format_outcomes()
    rate, latencies, _ = load.statistics.summarise_interval(start, end)
    loop_us, process_us = (end_cpu - start_cpu) / (end_count - start_count) * 1e6
    return f"{rate:10.0f}{1000 * np.median(latencies):11.2f}{loop_us:10.0f}{process_us:12.0f}"


def _send_huge_request(address, mib):
    plane = pb.Plane(data=bytes([1]) * (mib * MIB))
    raw = pb.RawFrame(format=pb.PIXEL_FORMAT_RGBA, width=8192, height=32 * mib, planes=[plane])
    with grpc.insecure_channel(address) as channel:
        infer = channel.unary_unary(Unary.path, None, pb.InferResponse.FromString)
        response = infer(pb.InferRequest(images=[pb.Image(raw=raw)]).SerializeToString())
    assert response.results[0].predictions, response


def measure_health_latency(address, mib):
    max_latencies = []
    with grpc.insecure_channel(address) as channel:
        check, request = health_pb2_grpc.HealthStub(channel).Check, health_pb2.HealthCheckRequest()
        check(request)
        for _ in range(_HUGE_TRIAL_COUNT):
            sender = PROCESS_CONTEXT.Process(target=_send_huge_request, args=(address, mib))
            sender.start()
            max_latencies.append(0.0)
            while sender.is_alive():
                start = time.monotonic()
                check(request)
                max_latencies[-1] = max(max_latencies[-1], time.monotonic() - start)
                time.sleep(0.001)
            assert sender.exitcode == 0
    return "".join(f"{1000 * seconds:8.1f}" for seconds in max_latencies) + " ms"


def register_shared_frames(address):
    """The server keeps the memory after its file is deleted."""
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as file, Client(address) as client:
        size = file.write(bytes([1]) * (_SHARED_FRAME_COUNT * _NV12_BYTES))
        file.flush()
        client.register_system_memory("frames", Path(file.name).name, size)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photos", help="a directory of JPEGs")
    parser.add_argument("--only", nargs="+", metavar="ROW")
    parser.add_argument("--seconds", type=float, default=3)
    options = parser.parse_args()
    workloads = create_workloads(read_photos(options.photos))
    print(f"{'':16}{'images/s':>10}{'median ms':>11}{'loop µs':>10}{'process µs':>12}")
    with start_frontend() as (address, rest_address, pid):
        for name in options.only or [*workloads, "huge-16", "huge-64", "huge-256"]:
            if name == "nv12-shared":
                register_shared_frames(address)
            if name.startswith("huge-"):
                columns = measure_health_latency(address, int(name.removeprefix("huge-")))
            else:
                columns = measure_workload(
                    address, rest_address, pid, options.seconds, *workloads[name]
                )
            print(f"{name:16}{columns}", flush=True)


if __name__ == "__main__":
    main()
