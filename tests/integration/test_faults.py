"""Crashes and hangs of real worker processes, as clients observe them."""

import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from grpc import StatusCode

from framelane import Client, FramelaneError, MemoryRange, SharedPixels
from framelane_proto.inference import inference_pb2, inference_pb2_grpc
from framelane_server.processes.manager import MAX_CONSECUTIVE_FAILURES
from tests.support.fault_injection import (
    count_pending_frames,
    get_readiness,
    get_tag_or_status,
    send_tagged_frame,
    wait_for_replacement,
)
from tests.support.harness import FAULTS_ENV, Server, has_exited, wait_until
from tests.support.reference import create_test_image, encode_image


def test_a_crashed_front_ends_ring_space_is_retained_until_its_batch_completes(
    start_faulty, faults
):
    server = start_faulty("--frontends", 1)
    assert get_tag_or_status(send_tagged_frame(server, 9)) == 9
    calls = faults.occupy_lanes(server, 1, 2)
    (crashed,) = server.get_children("frontend")
    crashed.kill()
    assert [get_tag_or_status(call) for call in calls] == [StatusCode.UNAVAILABLE] * 2
    wait_until(lambda: count_pending_frames(server) == 1)  # Its queued frame is dropped.
    wait_until(lambda: set(server.get_children("frontend")) - {crashed})
    time.sleep(1)
    assert get_tag_or_status(send_tagged_frame(server, 3)) == StatusCode.UNAVAILABLE
    assert server.get_http("/readyz")[0] == 503

    faults.disable_fault("hold")
    wait_for_replacement(server, "front end 0")
    assert [get_tag_or_status(send_tagged_frame(server, tag)) for tag in (4, 5)] == [4, 5]
    assert faults.read_integers("executed_tags") == [9, 1, 4, 5]
    assert "front end 0 exited with status -9; restarting it" in server.log
    assert server.get_metric("framelane_frames_total", status="OK") == 3
    assert server.get_metric("framelane_restarts_total", role="frontend") == 1


def test_a_hung_front_end_is_replaced_while_the_other_serves(start_faulty):
    server = start_faulty("--frontends", 2, "--watchdog-seconds", 3)
    hung, other = server.get_children("frontend")
    hung.suspend()
    server.wait_for_log("front end 0: it has hung")
    assert has_exited(hung)
    assert get_tag_or_status(send_tagged_frame(server, 7)) == 7
    wait_for_replacement(server, "front end 0")
    assert server.get_children("frontend")[1] == other
    assert [get_tag_or_status(send_tagged_frame(server, tag)) for tag in range(12)] == list(
        range(12)
    )


def test_a_failed_device_fails_its_calls_and_is_restarted(start_faulty, faults):
    server = start_faulty("--frontends", 2, "--watchdog-seconds", 3)
    causes = [
        (signal.SIGKILL, "device process 0 exited with status -9"),
        (signal.SIGUSR1, "the GPU has failed"),
        (signal.SIGSTOP, "it has hung"),
        (0, "has run for more than 3 s"),
    ]
    for restart_count, (signal_number, reason) in enumerate(causes, 1):
        (device,) = server.get_children("device")
        faults.enable_fault("block_loads")
        calls = faults.occupy_lanes(server, 1, 2)
        os.kill(device.pid, signal_number)
        assert [get_tag_or_status(call) for call in calls] == [StatusCode.UNAVAILABLE] * 2
        assert has_exited(device)
        assert reason in server.log
        assert get_readiness(server) == {False}
        assert server.get_http("/livez")[0] == 200
        assert get_tag_or_status(send_tagged_frame(server, 3)) == StatusCode.UNAVAILABLE
        faults.disable_fault("hold")
        faults.disable_fault("block_loads")
        wait_for_replacement(server, "device process 0", restart_count)
        assert (
            get_tag_or_status(send_tagged_frame(server, 100 + restart_count)) == 100 + restart_count
        )
    assert faults.read_integers("executed_tags") == [101, 102, 103, 104]
    assert server.get_metric("framelane_batch_size_count") == 4
    assert server.get_metric("framelane_restarts_total", role="device") == 4


def test_an_idle_device_that_is_lost_is_detected(echo, faults, device):
    env = faults.env if device == "cpu" else FAULTS_ENV
    with Server(echo, "--frontends", 1, device=device, env=env) as server:
        server.get_children("device")[0].send_signal(signal.SIGUSR1)
        wait_until(lambda: server.get_http("/readyz")[0] == 503)
        wait_for_replacement(server, "device process 0")
        assert "the GPU has failed" in server.log
        assert get_tag_or_status(send_tagged_frame(server, 5)) == 5


def test_a_device_that_fails_repeatedly_stops_the_server(start_faulty, faults):
    server = start_faulty("--frontends", 1)
    faults.enable_fault("fail_start")
    children = server.get_children()
    children[0].kill()
    assert server.process.wait(120) == 1
    assert (
        f"there is no GPU; it has failed {MAX_CONSECUTIVE_FAILURES} consecutive times" in server.log
    )
    assert all(map(has_exited, children))


@pytest.mark.parametrize(
    ("signal_number", "reason"), [(signal.SIGUSR1, "GPU has failed"), (0, "has run")]
)
def test_a_single_process_server_exits_when_its_device_fails(
    start_faulty, faults, signal_number, reason
):
    server = start_faulty("--watchdog-seconds", 3)
    calls = faults.occupy_lanes(server, 1, 2)
    os.kill(server.process.pid, signal_number)
    assert [get_tag_or_status(call) for call in calls] == [StatusCode.UNAVAILABLE] * 2
    assert reason in server.wait_for_startup_error()


def test_a_supervisor_whose_loop_hangs_exits():
    code = """
import asyncio, time
from framelane_server.common.concurrency import run_until_first_completes
from framelane_server.processes import runtime
async def block_loop():
    time.sleep(60)
runtime.run(run_until_first_completes(runtime.exit_if_loop_hangs(0.2), block_loop()))
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=50)
    assert (result.returncode, b"has hung" in result.stderr) == (1, True)


@pytest.mark.parametrize("frontends", [0, 2])
def test_jobs_go_to_the_least_loaded_device_and_survive_another_devices_crash(
    start_faulty, faults, frontends
):
    server = start_faulty("--frontends", frontends, device="cpu,cpu")
    calls = faults.occupy_lanes(server, 1, 2, 3, 4)
    assert sorted(faults.read_integers("started")) == [
        process.pid for process in server.get_children("device")
    ]
    faults.enable_fault("block_loads")
    os.kill(faults.read_integers("started")[0], signal.SIGKILL)
    assert [get_tag_or_status(call) for call in calls[::2]] == [StatusCode.UNAVAILABLE] * 2
    faults.disable_fault("hold")
    assert [get_tag_or_status(call) for call in (*calls[1::2], send_tagged_frame(server, 5))] == [
        2,
        4,
        5,
    ]
    assert get_readiness(server) == {True}

    faults.disable_fault("block_loads")
    server.wait_for_log("The new device process . is serving")
    calls = faults.occupy_lanes(server, 6, 7)
    assert set(faults.read_integers("started")[-2:]) == {
        process.pid for process in server.get_children("device")
    }
    faults.disable_fault("hold")
    assert [get_tag_or_status(call) for call in calls] == [6, 7]


@pytest.mark.gpu
def test_two_processes_share_a_gpu(echo):
    with Server(echo, "--frontends", 2, device="cuda:0,0") as server:
        calls = [send_tagged_frame(server, tag) for tag in range(64)]
        assert [get_tag_or_status(call) for call in calls] == list(range(64))
        server.get_children("device")[0].kill()
        server.wait_for_log("restarting it")
        assert get_tag_or_status(send_tagged_frame(server, 7)) == 7
        wait_for_replacement(server, "device process 0")


def create_shared_frame(name):
    return SharedPixels("grey", 8, 8, [MemoryRange(name, 0, 64)])


def test_registered_memory_survives_restarts_or_is_reported_lost(start_faulty, faults):
    server = start_faulty("--frontends", 1, "--allow-shared-memory", device="cpu,cpu")
    shm_path = Path(f"/dev/shm/framelane-test-{server.process.pid}")
    with Client(server.address, retry_seconds=0) as client:
        shm_path.write_bytes(bytes([42]) * 64)
        client.register_system_memory("system", shm_path.name, 64)
        shm_path.unlink()
        for name in ("gpu-kept", "gpu-freed"):
            (faults.directory / name).write_bytes(bytes(64))
            client.register_cuda_memory(name, name.encode(), 64)
        owner = server.get_children("device")[0]
        assert client.infer([create_shared_frame("gpu-kept")])[0].error.endswith(
            f"ran in {owner.pid}"
        )
    faults.disable_fault("gpu-freed")
    owner.kill()
    server.get_children("frontend")[0].kill()
    wait_until(lambda: server.log.count("The new") == 2)

    with Client(server.address, retry_seconds=0) as client:
        frames = [create_shared_frame(name) for name in ("system", "gpu-kept", "gpu-freed")]
        system, kept, freed = client.infer(frames, logits=True)
        assert system.logits.mean() == 42
        assert kept.error.endswith(f"ran in {server.get_children('device')[0].pid}")
        assert "lost when the device restarted; register it again" in freed.error
        client.register_cuda_memory("gpu-freed", b"gpu-kept", 64)


def test_a_crashed_front_ends_memory_stays_mapped_until_its_batch_completes(start_faulty, faults):
    server = start_faulty("--frontends", 2, "--allow-shared-memory")
    (faults.directory / "gpu-a").write_bytes(bytes(64))
    crashed, other = server.get_children("frontend")
    clients = {}
    with ThreadPoolExecutor() as pool:
        while len(clients) < 2:  # One for each front end, whichever the kernel selects.
            client = Client(server.address, connections=1, retry_seconds=0)
            previous_peers = get_peer_addresses(crashed)
            client.models()
            frontend = crashed if get_peer_addresses(crashed) - previous_peers else other
            if clients.setdefault(frontend, client) != client:
                client.close()
        clients[other].register_cuda_memory("a", b"gpu-a", 64)
        faults.enable_fault("hold")
        pool.submit(clients[crashed].infer, [create_shared_frame("a")])
        wait_until(lambda: faults.read_integers("started"))
        with pytest.raises(FramelaneError, match="still using"):
            clients[other].unregister_memory("a")
        crashed.kill()
        server.wait_for_log("restarting it")
        unregister_future = pool.submit(clients[other].unregister_memory, "a")
        time.sleep(0.5)
        was_blocked = not unregister_future.done()
        faults.disable_fault("hold")
        unregister_future.result(60)
    for client in clients.values():
        client.close()
    assert was_blocked


def get_peer_addresses(process):
    return {connection.raddr for connection in process.net_connections()}


def test_outputs_reach_gpu_memory_before_and_after_a_restart(start_faulty, faults):
    server = start_faulty("--frontends", 1, "--allow-shared-memory")
    triton = inference_pb2_grpc.GRPCInferenceServiceStub(server.open_channel())
    memory = faults.directory / "gpu-out"
    memory.write_bytes(bytes(64))
    triton.CudaSharedMemoryRegister(
        inference_pb2.CudaSharedMemoryRegisterRequest(
            name="out", raw_handle=b"gpu-out", byte_size=64
        )
    )
    request = inference_pb2.ModelInferRequest(model_name="echo")
    image = request.inputs.add(name="IMAGE", datatype="BYTES", shape=[1, 1])
    image.contents.bytes_contents.append(encode_image(create_test_image(48, 32)))
    (expected, *_) = triton.ModelInfer(request).raw_output_contents
    parameters = request.outputs.add(name="CLASSES").parameters
    parameters["shared_memory_region"].string_param = "out"
    parameters["shared_memory_byte_size"].int64_param = 20
    triton.ModelInfer(request)
    server.get_children("device")[0].kill()
    wait_for_replacement(server, "device process 0")
    parameters["shared_memory_offset"].int64_param = 24
    triton.ModelInfer(request)
    assert any(expected)
    assert memory.read_bytes() == expected + bytes(4) + expected + bytes(20)

    status = inference_pb2.CudaSharedMemoryStatusRequest()
    triton.SystemSharedMemoryUnregister(inference_pb2.SystemSharedMemoryUnregisterRequest())
    assert triton.CudaSharedMemoryStatus(status).regions["out"].byte_size == 64
    triton.CudaSharedMemoryUnregister(inference_pb2.CudaSharedMemoryUnregisterRequest())
    assert not triton.CudaSharedMemoryStatus(status).regions


def test_a_model_that_changed_while_its_device_was_down_is_only_unavailable(
    start_faulty, faults, echo
):
    model_directory = shutil.copytree(echo, faults.directory / "echo")
    server = start_faulty("--frontends", 1, model=model_directory)
    faults.enable_fault("block_loads")
    with (model_directory / "model.toml").open("a") as file:
        file.write("# Changed.\n")
    server.get_children("device")[0].kill()
    server.wait_for_log("The new device process 0 is serving")
    assert get_readiness(server) == {False}
    assert get_tag_or_status(send_tagged_frame(server, 1)) == StatusCode.UNAVAILABLE
    faults.disable_fault("block_loads")
    wait_for_replacement(server, "device process 0")
    assert get_tag_or_status(send_tagged_frame(server, 2)) == 2


def test_a_load_that_hangs_after_a_restart_times_out(start_faulty, faults):
    server = start_faulty("--frontends", 1, "--watchdog-seconds", 1)
    faults.enable_fault("block_loads")
    server.get_children("device")[0].kill()
    server.wait_for_log(r"its models did not load within 20 s .*restarting it")
    faults.disable_fault("block_loads")
    server.wait_for_log("The new device process 0 is serving")
    assert wait_until(
        lambda: not send_tagged_frame(server, 1).result().results[0].HasField("error")
    )
