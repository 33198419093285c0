"""Ceilings: the maximum throughput of each stage in isolation, in images per second.

Each is measured once, by calling the stage's library directly, without the server.
"""

import asyncio
import contextlib
import functools
import importlib
import io
import os
import socket
import time
from dataclasses import dataclass, replace

import grpc
import numpy as np
import uvloop
from PIL import Image

from benchmarks.apis import Rest, Stream, Unary
from benchmarks.compare.timing import measure_rate, measure_threaded_rate
from benchmarks.load import PROCESS_CONTEXT, LoadGenerator
from framelane_server.common.config import Config
from framelane_server.frames.jpeg import parse_jpeg_header
from framelane_server.loaders.loader import load_model
from framelane_server.loaders.sources import parse_source
from framelane_server.processes.runtime import configure_process

_DURATION_FRACTION = 0.4  # Of a row's duration: a ceiling has no server that must stabilise.


def cache_measurement(measure):
    """Cache `measure(session, *args)` in the session. `args` must be hashable."""

    @functools.wraps(measure)
    def wrapper(session, *args):
        if (key := (measure, *args)) not in session.cached_ceilings:
            session.cached_ceilings[key] = measure(session, *args)
        return session.cached_ceilings[key]

    return wrapper


def call_cuda_function(session, name, *args):
    """Call the function `name` of `benchmarks.compare.cuda` in the session's worker process."""
    return session.run_in_worker(_import_and_call, name, *args)


def _import_and_call(name, *args):
    importlib.import_module("framelane_server.cuda")  # Sets environment variables that CUDA reads.
    return getattr(importlib.import_module("benchmarks.compare.cuda"), name)(*args)


def _get_duration(session):
    return _DURATION_FRACTION * session.options.seconds


def preload_engine(session, model):
    """Load the engine for `measure_engine_rate`. This can overlap with a server's start-up."""
    if session.options.device == "cuda":
        with session.extend_timeout():
            call_cuda_function(session, "preload_pipeline", model)


@cache_measurement
def measure_engine_rate(session, model, device, files=()):
    if device == "cpu":
        return session.run_in_worker(_measure_openvino_rate, model, (), _get_duration(session))
    preload_engine(session, model)
    return call_cuda_function(session, "measure_engine_rate", model, _get_duration(session), files)


def measure_openvino_with_pillow(session, model, files):
    return session.run_in_worker(_measure_openvino_rate, model, files, session.options.seconds)


@cache_measurement
def measure_decoder_rates(session, files, device):
    """Return the rate of `files` that each decoder allows, when it decodes only its own subset."""
    gpu_files = [file for file in files if device == "cuda" and parse_jpeg_header(memoryview(file))]
    cpu_files = [file for file in files if file not in gpu_files]
    seconds, rates = _get_duration(session), {}
    if gpu_files:
        groups = {}  # Baseline and progressive files have different decoders.
        for file in gpu_files:
            groups.setdefault(parse_jpeg_header(memoryview(file)).is_progressive, []).append(file)
        rates["decoder"] = len(files) / sum(
            len(group) / call_cuda_function(session, "measure_decoder_rate", group, seconds)
            for group in groups.values()
        )
    if cpu_files:
        with PROCESS_CONTEXT.Pool(core_count := len(session.cores)) as pool:
            arguments = [(cpu_files, seconds)] * core_count
            rate = sum(pool.starmap(_measure_pillow_rate, arguments, chunksize=1))
        rates["Pillow"] = rate * len(files) / len(cpu_files)
    return rates


@cache_measurement
def measure_copy_bandwidth(session):
    """Return the host-to-device bandwidth in bytes per second."""
    return call_cuda_function(session, "measure_copy_bandwidth", _get_duration(session) / 3)


def _measure_pillow_rate(files, seconds):
    return measure_rate(lambda: sum(bool(_decode_file(file)) for file in files), seconds)


def _decode_file(file):
    image = Image.open(io.BytesIO(file))
    image.load()
    return image if image.mode == "RGB" else image.convert("RGB")


def _measure_openvino_rate(location, files, seconds):
    """Run in FP32 with one stream per core. If there are `files`, include Pillow preprocessing."""
    from framelane_server.backends.cpu.network import openvino

    model, core = load_model(parse_source(location)), openvino.Core()
    preprocess = model.info.preprocess
    network = core.read_model(model.network.SerializeToString())
    network.reshape({spec.name: [1, *spec.shape[1:]] for spec in model.info.inputs})
    hints = {"PERFORMANCE_HINT": "THROUGHPUT", "INFERENCE_PRECISION_HINT": "f32"}
    compiled_model = core.compile_model(network, "CPU", hints)

    def preprocess_file(file):
        image = _decode_file(file)
        width, height, left, top = preprocess.compute_placement(*image.size)
        image = image.resize((width, height), Image.Resampling[preprocess.interpolation.upper()])
        image = image.crop((-left, -top, preprocess.width - left, preprocess.height - top))
        values = np.asarray(image, np.float32) - preprocess.get_means()
        values = values * preprocess.compute_gains()
        return values.transpose(2, 0, 1) if preprocess.layout == "planar" else values

    def iterate_steps():
        request = compiled_model.create_infer_request()
        inputs = [np.ones((1, *spec.shape[1:]), spec.dtype) for spec in model.info.inputs]
        while True:
            for file in files or [None]:
                if file:
                    inputs[0][0] = preprocess_file(file)
                request.infer(inputs, share_inputs=True)
                yield 1

    next(iterate_steps())  # OpenVINO can deadlock if two threads make the first call concurrently.
    thread_count = len(os.sched_getaffinity(0))
    return measure_threaded_rate([iterate_steps().__next__ for _ in range(thread_count)], seconds)


@dataclass(frozen=True)
class _UnverifiedApi:
    """Wraps `api` for a server that returns no results."""

    api: Unary

    def build_request(self, images, model):
        return self.api.build_request(images, model)

    def open_connection(self, address):
        return self.api.open_connection(address)

    def check_response(self, response, expected):
        return ["OK"] * len(expected)


def measure_transfer_rate(session, images, config, receiver_count, cores, tls_identity=None):
    """Send the load to `receiver_count` processes on `cores` that only discard each request."""
    with socket.socket() as reserved_socket, contextlib.ExitStack() as stack:
        reserved_socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        reserved_socket.bind(("127.0.0.1", 0))
        port = reserved_socket.getsockname()[1]
        listen_barrier = PROCESS_CONTEXT.Barrier(receiver_count + 1)
        for _ in range(receiver_count):
            arguments = config.api, port, cores, tls_identity, listen_barrier
            process = PROCESS_CONTEXT.Process(target=_run_receiver, args=arguments, daemon=True)
            process.start()
            stack.callback(process.kill)
        listen_barrier.wait()
        config = replace(config, api=_UnverifiedApi(config.api))
        with LoadGenerator(f"127.0.0.1:{port}", images, config, [True] * len(images)) as load:
            pin_load_to_other_cores(session, load, cores)
            start_time = time.monotonic() + _get_duration(session) / 3
            time.sleep(_get_duration(session) * 4 / 3)
            end_time = time.monotonic()
    return load.statistics.compute_steady_rate(start_time, end_time)


def pin_load_to_other_cores(session, load, server_cores):
    """Pin the load generator's threads to the cores that the server does not use, if any."""
    if other_cores := set(session.cores) - set(server_cores):
        for process in load.processes:
            for thread_id in os.listdir(f"/proc/{process.pid}/task"):  # noqa: PTH208
                with contextlib.suppress(ProcessLookupError):
                    os.sched_setaffinity(int(thread_id), other_cores)


def _run_receiver(api, port, cores, tls_identity, listen_barrier):
    os.sched_setaffinity(0, cores)
    configure_process(Config(log_level="error"))  # Applies a front end's allocator settings.

    async def handle_unary(_request, _context):
        return b"."

    async def handle_stream(requests, _context):
        async for _ in requests:
            yield b"."

    async def start_grpc_server():
        server = grpc.aio.server(options=[("grpc.max_receive_message_length", -1)])
        service, method = api.path[1:].split("/")
        handler = grpc.unary_unary_rpc_method_handler(handle_unary)
        if isinstance(api, Stream):
            handler = grpc.stream_stream_rpc_method_handler(handle_stream)
        handlers = grpc.method_handlers_generic_handler(service, {method: handler})
        server.add_generic_rpc_handlers([handlers])
        if tls_identity:
            server.add_secure_port(f"127.0.0.1:{port}", grpc.ssl_server_credentials([tls_identity]))
        else:
            server.add_insecure_port(f"127.0.0.1:{port}")
        await server.start()
        return server

    async def start_http_server():
        from aiohttp import web

        async def discard_request(request):
            await request.release()
            return web.Response()

        await (runner := web.ServerRunner(web.Server(discard_request, access_log=None))).setup()
        await web.TCPSite(runner, "127.0.0.1", port, reuse_port=True).start()
        return runner

    async def serve_forever():
        _server = await (start_http_server() if isinstance(api, Rest) else start_grpc_server())
        listen_barrier.wait()
        await asyncio.Future()

    uvloop.run(serve_forever())
