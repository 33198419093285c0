"""Typed messages between two channels, and the values that they can carry."""

import contextlib
import os
import socket
from typing import Any

import numpy as np
import pytest

from framelane_server.common.errors import InternalError, ModelError, UnavailableError
from framelane_server.ipc import control_messages as messages
from framelane_server.ipc.channel import Channel
from framelane_server.ipc.codec import Message
from framelane_server.loaders.sources import ModelSource
from tests.unit.processes.test_device import run_in_event_loop


class Echo(Message[Any]):
    value: Any


class SpecificModelError(ModelError):
    pass


@contextlib.asynccontextmanager
async def open_channel(handlers):
    """Yields a channel whose remote end has `handlers`."""
    local, remote = map(Channel, ({}, handlers), socket.socketpair())
    try:
        yield local
    finally:
        await local.close()
        await remote.close()


@run_in_event_loop
async def test_each_message_reaches_the_handler_of_its_type_and_returns_its_result_type():
    states = [messages.ModelState("a", 1, "READY")]
    handlers = {messages.ListModelStates: lambda: states, messages.OpenIpcHandle: tuple}
    async with open_channel(handlers) as channel:
        (state,) = await channel.call(messages.ListModelStates())
        assert (type(state), state) == (messages.ModelState, states[0])
        assert await channel.call(messages.OpenIpcHandle(b"\1\2")) == (1, 2)


@pytest.mark.parametrize(
    ("error", "expected_type", "expected_message"),
    [
        (UnavailableError("retry"), UnavailableError, "retry"),
        (SpecificModelError("bad graph"), ModelError, "bad graph"),
        (ModelError(os.fsdecode(b"\xff.onnx")), ModelError, os.fsdecode(b"\xff.onnx")),
        (RuntimeError("private"), InternalError, str(InternalError())),
    ],
    ids=["common", "subclass", "not-utf-8", "unexpected"],
)
@run_in_event_loop
async def test_an_error_crosses_as_its_code_and_message(error, expected_type, expected_message):
    async def raise_error():
        raise error

    async with open_channel({messages.Start: raise_error}) as channel:
        with pytest.raises(expected_type) as error_info:
            await channel.call(messages.Start())
    assert (error_info.type, str(error_info.value)) == (expected_type, expected_message)


@pytest.mark.parametrize(
    "source", [ModelSource("m", os.fsdecode(b"/models/\xff")), ModelSource("m", "m", 10**30)]
)
@run_in_event_loop
async def test_any_file_name_and_version_number_is_preserved(source):
    received = []
    handlers = {messages.LoadVersion: lambda source: received.append(source) or b""}
    async with open_channel(handlers) as channel:
        await channel.call(messages.LoadVersion(source))
    assert received == [source]


@pytest.mark.parametrize(
    "array",
    [
        np.arange(6, dtype=np.float16).reshape(2, 3).T,
        np.array(True),
        np.zeros((0, 4), np.int64),
        np.arange(1 << 20, dtype=np.float32),  # Exceeds the socket's buffer.
    ],
)
@run_in_event_loop
async def test_an_array_keeps_its_dtype_shape_and_values(array):
    async with open_channel({Echo: lambda value: value}) as channel:
        np.testing.assert_array_equal(await channel.call(Echo(array)), array, strict=True)


@run_in_event_loop
async def test_a_call_on_a_closed_channel_is_unavailable():
    async with open_channel({Echo: lambda value: value}) as channel:
        await channel.close()
        with pytest.raises(UnavailableError):
            await channel.call(Echo(1))
