"""Graceful shutdown of real processes, and its effect on calls in flight."""

import queue
import shutil
import signal
import subprocess
import sys

import psutil
import pytest
from grpc import StatusCode

from framelane_proto.v1 import vision_pb2 as pb
from tests.support.fake_device import create_tagged_frame
from tests.support.fault_injection import (
    count_pending_frames,
    get_readiness,
    get_tag_or_status,
    send_tagged_frame,
)
from tests.support.harness import has_exited, wait_until


@pytest.mark.parametrize(("frontends", "signal_number"), [(0, signal.SIGINT), (2, signal.SIGTERM)])
def test_a_signal_lets_accepted_calls_finish(start_faulty, faults, frontends, signal_number):
    server = start_faulty("--frontends", frontends)
    calls = faults.occupy_lanes(server, 1, 2, 3)
    children = server.get_children()
    for process in (server.process, *children):  # As a service manager does.
        process.send_signal(signal_number)
    server.wait_for_log("Stopping")
    assert [server.get_http(path)[0] for path in ("/livez", "/readyz")] == [200, 503]
    faults.disable_fault("hold")
    assert [get_tag_or_status(call) for call in calls] == [1, 2, 3]
    assert server.process.wait(60) == 0
    assert all(map(has_exited, children))


def test_a_draining_server_is_not_ready_and_still_serves(start_faulty):
    server = start_faulty("--frontends", 1, "--drain-seconds", 600)
    server.process.terminate()
    server.wait_for_log("Stopping")
    assert get_readiness(server) == {False}
    assert get_tag_or_status(send_tagged_frame(server, 8)) == 8
    server.process.send_signal(signal.SIGINT)
    assert server.process.wait(60) == 0


def test_sigterm_completes_a_streams_frames_and_then_closes_it(start_faulty, faults):
    server = start_faulty("--frontends", 1)
    faults.enable_fault("hold")
    requests = queue.SimpleQueue()
    requests.put(pb.StreamRequest(id=1, image=create_tagged_frame(1)))
    responses = server.create_vision_stub().InferStream(iter(requests.get, None), timeout=15)
    wait_until(lambda: count_pending_frames(server))
    server.process.terminate()
    server.wait_for_log("Stopping")
    faults.disable_fault("hold")
    assert next(responses).result.predictions
    assert responses.code() == StatusCode.UNAVAILABLE
    assert server.process.wait(15) == 0
    requests.put(None)


def test_a_device_that_crashes_during_shutdown_fails_its_calls(start_faulty, faults):
    server = start_faulty("--frontends", 1)
    calls = faults.occupy_lanes(server, 1, 2)
    server.process.terminate()
    server.wait_for_log("Stopping")
    server.get_children("device")[0].kill()
    assert [get_tag_or_status(call) for call in calls] == [StatusCode.UNAVAILABLE] * 2
    assert server.process.wait(60) == 0


@pytest.mark.parametrize("frontends", [0, 1])
def test_sigterm_during_a_reload(start_faulty, faults, echo, frontends):
    model_directory = shutil.copytree(echo, faults.directory / "echo")
    server = start_faulty("--frontends", frontends, model=model_directory)
    faults.enable_fault("block_loads")
    with (model_directory / "model.toml").open("a") as file:
        file.write("# Changed.\n")
    server.process.send_signal(signal.SIGHUP)
    wait_until(lambda: server.log.count("Loading echo") == 2)
    (call,) = faults.occupy_lanes(server, 1)
    server.process.terminate()
    server.wait_for_log("Stopping")
    faults.disable_fault("hold")
    assert get_tag_or_status(call) == 1
    assert server.process.wait(60) == 0


def test_a_stopped_subprocess_exits_with_its_parent():
    imports = "import os, signal, sys; from framelane_server.common import subprocesses"
    child = f"{imports}; subprocesses.exit_with_parent()"
    child += "; print(os.getpid(), flush=True); os.kill(os.getpid(), signal.SIGSTOP)"
    parent = f"{imports}; subprocesses.start_subprocess([sys.executable, '-c', {child!r}]).wait()"
    with subprocess.Popen([sys.executable, "-c", parent], stdout=subprocess.PIPE) as process:
        stopped = psutil.Process(int(process.stdout.readline()))
        wait_until(lambda: stopped.status() == psutil.STATUS_STOPPED)
        process.kill()
    wait_until(lambda: has_exited(stopped))
