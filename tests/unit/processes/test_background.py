"""Background work that raises is logged, and either continues or stops its process."""

import subprocess
import sys

import pytest

from framelane_server.repository import repository, versions
from tests.support.fake_device_pool import (
    FakeDevicePool,
    prepare_fast_repository,
    write_marked_model,
)
from tests.unit.processes.test_device import run_in_event_loop, wait_until_async

PROGRAM = """
import asyncio, socket, threading
from framelane_server.common.concurrency import BackgroundTasks
from framelane_server.ipc.channel import Channel
from framelane_server.ipc.codec import Message
from framelane_server.processes import runtime

class Divide(Message[None]): pass
class DivideAsync(Message[None]): pass
class GetLock(Message[None]): pass

def divide():
    1 / 0
async def divide_async():
    1 / 0
async def get_lock():
    return threading.Lock()

async def main():
    handlers = {{Divide: divide, DivideAsync: divide_async, GetLock: get_lock}}
    local, remote = (Channel(handlers, connection) for connection in socket.socketpair())
    {statement}
    await asyncio.Future()

runtime.run(main())
"""


@pytest.mark.parametrize(
    ("statement", "exception"),
    [
        ("BackgroundTasks().start(divide_async())", "ZeroDivisionError"),
        ("threading.Thread(target=divide).start()", "ZeroDivisionError"),
        ("local.notify(Divide())", "ZeroDivisionError"),
        ("local.notify(DivideAsync())", "ZeroDivisionError"),
        ("await local.call(GetLock())", "cannot serialise"),
    ],
)
def test_an_exception_with_no_caller_stops_the_process(statement, exception):
    command = [sys.executable, "-c", PROGRAM.format(statement=statement)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=50)
    assert result.returncode == 1
    assert "failed, so its process stops" in result.stderr
    assert exception in result.stderr


@pytest.mark.parametrize(
    ("module", "function"), [(repository, "list_models"), (versions, "list_versions")]
)
@run_in_event_loop
async def test_polling_continues_after_an_unexpected_exception(
    tmp_path, monkeypatch, caplog, module, function
):
    root = prepare_fast_repository(tmp_path, monkeypatch)
    write_marked_model(root / "net/1", 1)
    async with FakeDevicePool(root) as pool:
        with monkeypatch.context() as patch:
            patch.setattr(module, function, lambda _: 1 / 0)
            await wait_until_async(lambda: "ZeroDivisionError" in caplog.text)
        write_marked_model(root / "net/2", 2)
        await pool.wait_until_serving({"net/2": 2})
