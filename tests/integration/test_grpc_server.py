"""`GrpcServer` receives messages intact, frees them, and detects an incompatible grpcio."""

import asyncio
import contextlib
import functools
import hashlib
import itertools
import random
import re
import socket
import sys

import grpc
import psutil
import pytest

from framelane_server.api import grpc_server
from framelane_server.common.config import MIB
from framelane_server.common.errors import StartupError
from framelane_server.common.memory import release_free_memory
from framelane_server.processes.supervisor import format_socket_address
from tests.support.harness import Server

PATH = "/Test/Method"
SELF_TEST_ERROR = f"grpcio {grpc.__version__} failed the self-test"


def run_in_event_loop(test):
    @functools.wraps(test)
    def run_test(*arguments, **fixtures):
        asyncio.run(test(*arguments, **fixtures))

    return run_test


def get_resident_mib():
    release_free_memory()
    return psutil.Process().memory_info().rss / MIB


@contextlib.asynccontextmanager
async def serve_handler(handler, options=(), get_poll_delay=None):
    options = [("grpc.max_receive_message_length", -1), *options]
    server = grpc_server.GrpcServer(options, get_poll_delay)
    server.add_method(PATH, handler, 2)
    server.set_credentials(None)
    await server.start()
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setblocking(False)
    try:
        async with grpc.aio.insecure_channel(format_socket_address(listener)) as channel:
            channel.get_state(try_to_connect=True)
            connection, _ = await asyncio.get_running_loop().sock_accept(listener)
            server.adopt_connection(connection.detach())
            yield channel
    finally:
        listener.close()
        await server.stop(1)


async def measure_growth_mib(handler, message_bytes, call_count):
    async with serve_handler(handler) as channel:
        await channel.unary_unary(PATH)(bytes(message_bytes))
        initial_mib = get_resident_mib()
        for _ in range(call_count):
            await channel.unary_unary(PATH)(bytes(message_bytes))
        return get_resident_mib() - initial_mib


@pytest.mark.parametrize("compression", [None, grpc.Compression.Gzip])
@pytest.mark.parametrize("frame_bytes", [16_384, 65_530, 4 * MIB])
@run_in_event_loop
async def test_messages_of_every_size_arrive_intact(compression, frame_bytes):
    sizes = [0, 1, 100_000, *range(MIB // 4 - 1, MIB // 4 + 24), 4 * MIB, 9 * MIB + 7]
    messages = [random.Random(size).randbytes(size // 2).ljust(size) for size in sizes]
    message_types = []

    async def send_digests(call):
        while (message := await call.read_message()) is not None:
            message_types.append(type(message))
            await call.write_message(hashlib.sha256(message).digest())
        call.send_status()

    async with serve_handler(send_digests, [("grpc.http2.max_frame_size", frame_bytes)]) as channel:
        call = channel.stream_stream(PATH)(iter(messages), compression=compression)
        digests = [digest async for digest in call]
    assert digests == [hashlib.sha256(message).digest() for message in messages]
    assert (message_types[0], message_types[-1]) == (bytes, memoryview)


@pytest.mark.parametrize("delays", [[None], [0], [0.001], [0, None, 0.001]])
@run_in_event_loop
async def test_concurrent_calls_complete_under_every_polling_policy(delays):
    async def echo_message(call):
        call.send_status(message=bytes(await call.read_message()))

    remaining_delays = itertools.cycle(delays)
    messages = [random.Random(index).randbytes(index**3) for index in range(80)]
    async with serve_handler(echo_message, (), lambda _: next(remaining_delays)) as channel:
        assert await asyncio.gather(*map(channel.unary_unary(PATH), messages)) == messages


@run_in_event_loop
async def test_a_call_that_is_cancelled_before_it_is_watched_is_cancelled():
    started_event, cancelled_event = asyncio.Event(), asyncio.Event()

    async def wait_forever(call):
        await call.read_message()
        started_event.set()
        try:
            await asyncio.Future()
        finally:
            cancelled_event.set()

    async with serve_handler(wait_forever) as channel, asyncio.timeout(30):
        call = channel.unary_unary(PATH)(b"")
        await started_event.wait()
        call.cancel()
        await cancelled_event.wait()


@run_in_event_loop
async def test_the_event_loop_runs_while_a_huge_message_is_copied(monkeypatch):
    iteration, bytes_by_iteration, memcpy = 0, {}, grpc_server._memcpy

    def copy_and_count(destination, source, length):
        bytes_by_iteration[iteration] = bytes_by_iteration.get(iteration, 0) + length
        memcpy(destination, source, length)

    async def count_iterations(call):
        nonlocal iteration
        read_task = asyncio.create_task(call.read_message())
        while not read_task.done():
            iteration += 1
            await asyncio.sleep(0)
        call.send_status(message=b"")

    monkeypatch.setattr(grpc_server, "_memcpy", copy_and_count)
    async with serve_handler(count_iterations) as channel:
        await channel.unary_unary(PATH)(bytes(40 * MIB))
    assert sum(bytes_by_iteration.values()) == 40 * MIB
    assert max(bytes_by_iteration.values()) <= 8 * MIB


@run_in_event_loop
async def test_a_message_that_is_read_is_freed():
    async def read_request(call):
        await call.read_message()
        call.send_status(message=b"")

    assert await measure_growth_mib(read_request, 3 * MIB, 50) < 50


@run_in_event_loop
async def test_a_message_that_arrives_after_its_read_is_cancelled_is_freed():
    async def cancel_read(call):
        read_task = asyncio.create_task(call.read_message())
        await asyncio.sleep(0)
        read_task.cancel()
        await asyncio.sleep(0.02)
        call.send_status(message=b"")

    assert await measure_growth_mib(cancel_read, 3 * MIB, 50) < 50


@run_in_event_loop
async def test_a_message_whose_read_is_cancelled_during_the_copy_is_freed(monkeypatch):
    read_tasks, memcpy = [], grpc_server._memcpy

    def cancel_and_copy(*arguments):
        read_tasks[-1].cancel()
        memcpy(*arguments)

    async def read_request(call):
        read_tasks.append(asyncio.create_task(call.read_message()))
        await asyncio.wait(read_tasks)
        call.send_status(message=b"" if read_tasks.pop().cancelled() else None)

    monkeypatch.setattr(grpc_server, "_memcpy", cancel_and_copy)
    assert await measure_growth_mib(read_request, 6 * MIB, 25) < 50


@run_in_event_loop
async def test_an_unknown_method_and_an_exception_each_get_their_status(caplog):
    async def raise_error(_call):
        raise RuntimeError("a private detail")

    async with serve_handler(raise_error) as channel:
        unknown, failed = (channel.unary_unary(path)(b"") for path in ("/Test/Absent", PATH))
        assert await unknown.code() == grpc.StatusCode.UNIMPLEMENTED
        assert await failed.code() == grpc.StatusCode.INTERNAL
        assert "private" not in await failed.details()
    assert "a private detail" in caplog.text


@pytest.mark.parametrize(
    ("name", "replacement", "cause"),
    [
        ("cygrpc.ReceiveMessageOperation", object, "expected struct sizes"),
        ("cygrpc.SendMessageOperation", None, "INTERNAL"),
        ("_memcpy", lambda *_: None, "corrupted"),
        ("_ByteBuffer.compression", 0, "a compressed call returned"),
    ],
)
@run_in_event_loop
async def test_the_self_test_detects_a_changed_private_api(monkeypatch, name, replacement, cause):
    await grpc_server.run_self_test()
    monkeypatch.setattr(f"{grpc_server.__name__}.{name}", replacement)
    with pytest.raises(StartupError, match=f"{re.escape(SELF_TEST_ERROR)}.*{cause}"):
        await grpc_server.run_self_test()


def test_a_failed_self_test_stops_the_server(tiny):
    launcher = """
import runpy, sys
from framelane_server.api import grpc_server
grpc_server._memcpy = lambda *_: None
sys.argv = sys.argv[3:]
runpy.run_module("framelane", run_name="__main__")
"""
    wrapper = sys.executable, "-c", launcher
    with contextlib.closing(Server(tiny, "--frontends", 0, wrapper=wrapper)) as server:
        assert SELF_TEST_ERROR in server.wait_for_startup_error()
