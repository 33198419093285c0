"""The server's operational behaviour: processes, ports, probes, signals and settings."""

import contextlib
import os
import shlex
import shutil
import signal
import socket
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pytest
from grpc import StatusCode

from framelane_proto.inference import inference_pb2, inference_pb2_grpc
from framelane_proto.v1 import vision_pb2 as pb
from tests.support.fake_device import create_tagged_frame
from tests.support.harness import Server, create_server_factory, has_exited, wait_until

parametrize_frontends = pytest.mark.parametrize("frontends", [0, 1])
REQUEST = pb.InferRequest(
    images=[create_tagged_frame(1, 8), create_tagged_frame(200, 8)], outputs=pb.Outputs(logits=True)
)


@pytest.fixture
def start_server():
    with create_server_factory() as factory:
        yield factory


@pytest.fixture(scope="module")
def multiprocess_server(tiny):
    with Server(tiny, "--frontends", 2) as server:
        yield server


@pytest.fixture
def blocked_model(echo, tmp_path):
    """A model whose load blocks until its model.toml, a FIFO, is written."""
    directory = shutil.copytree(
        echo, tmp_path / "blocked", ignore=shutil.ignore_patterns("model.toml")
    )
    os.mkfifo(directory / "model.toml")
    return directory


def get_logits(response):
    return np.array([np.frombuffer(r.predictions[0].logits, "<f4") for r in response.results])


def parse_port(address):
    return int(address.rpartition(":")[2])


def test_single_and_multiprocess_servers_return_the_same_results(server, multiprocess_server):
    assert (len(server.get_children()), len(multiprocess_server.get_children())) == (0, 3)
    expected = get_logits(server.create_vision_stub().Infer(REQUEST))
    assert not np.allclose(*expected, atol=1e-2)
    for call in [multiprocess_server.create_vision_stub().Infer.future(REQUEST) for _ in range(16)]:
        np.testing.assert_allclose(get_logits(call.result()), expected, atol=1e-4)


def test_metrics_are_summed_over_processes(multiprocess_server):
    def get_counts():
        return np.array(
            [
                multiprocess_server.get_metric(
                    "framelane_requests_total", method="Infer", status="OK"
                ),
                multiprocess_server.get_metric(
                    "framelane_requests_total", method="Infer", status="NOT_FOUND"
                ),
                multiprocess_server.get_metric("framelane_frames_total", model="tiny", status="OK"),
                multiprocess_server.get_metric("framelane_frames_total", status="INVALID_ARGUMENT"),
                multiprocess_server.get_metric("framelane_request_seconds_bucket", le="+Inf"),
                multiprocess_server.get_metric("framelane_batch_size_sum"),
            ]
        )

    initial_counts = get_counts()
    for _ in range(24):  # The kernel assigns connections to the front ends at random.
        stub = multiprocess_server.create_vision_stub()
        stub.Infer(pb.InferRequest(images=[*REQUEST.images, pb.Image()]))
        assert stub.Infer.future(pb.InferRequest(model="other")).code() == StatusCode.NOT_FOUND
    assert (get_counts() - initial_counts).tolist() == [24, 24, 48, 24, 24, 48]
    assert (
        multiprocess_server.get_metric("framelane_queued_frames")
        == multiprocess_server.get_metric("framelane_busy_lanes")
        == 0
    )


def test_a_probe_that_resets_its_connection_is_not_logged(multiprocess_server):
    for _ in range(3):
        with socket.create_connection(
            ("127.0.0.1", parse_port(multiprocess_server.http_address))
        ) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            probe.sendall(b"GET /metrics HTTP/1.0\r\n")
    assert [multiprocess_server.get_http(path)[0] for path in ("/metrics", "/readyz?a=1", "/")] == [
        200,
        200,
        404,
    ]
    assert "Traceback" not in multiprocess_server.log


@parametrize_frontends
def test_a_loading_server_is_live_but_not_ready(start_server, echo, blocked_model, frontends):
    server = start_server(blocked_model, "--frontends", frontends)
    server.wait_for_log("Loading")
    probe = inference_pb2_grpc.GRPCInferenceServiceStub(server.open_channel())
    assert probe.ServerLive(inference_pb2.ServerLiveRequest(), wait_for_ready=True).live
    assert not probe.ServerReady(inference_pb2.ServerReadyRequest()).ready
    assert not probe.ModelReady(inference_pb2.ModelReadyRequest(name="blocked")).ready
    assert [server.get_http(path)[0] for path in ("/livez", "/readyz", "/metrics")] == [
        200,
        503,
        200,
    ]
    early_call = server.create_vision_stub().Infer.future(REQUEST)
    assert early_call.code() == StatusCode.UNAVAILABLE
    assert "still loading" in early_call.details()

    (blocked_model / "model.toml").write_text((echo / "model.toml").read_text())
    wait_until(lambda: server.get_http("/readyz")[0] == 200)
    assert get_logits(server.create_vision_stub().Infer(REQUEST))[:, 0].tolist() == [1, 200]


@pytest.mark.parametrize("flag", ["--port", "--metrics-port", "--http-port"])
@pytest.mark.parametrize("port_owner", ["listener", "grpc", "framelane"])
def test_a_port_in_use_stops_the_server_before_it_loads(
    start_server, tiny, blocked_model, port_owner, flag
):
    with contextlib.ExitStack() as stack:
        if port_owner == "listener":
            port = stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
        elif port_owner == "grpc":
            other_server = grpc.server(stack.enter_context(ThreadPoolExecutor(1)))
            port = other_server.add_insecure_port("127.0.0.1:0")
            other_server.start()
            stack.callback(lambda: other_server.stop(0).wait())
        else:
            loading_server = start_server(blocked_model, "--frontends", 1)
            port = parse_port(loading_server.address)
            for child in wait_until(lambda: loading_server.get_children()[1:]):
                child.suspend()  # So that no front end is listening yet.
                stack.callback(child.resume)
        server = start_server(tiny, flag, port)
        assert (
            f"port {port}: address already in use; choose another {flag} "
            in server.wait_for_startup_error()
        )
        assert "Loading" not in server.log


def test_a_restart_on_the_same_ports_works_immediately(start_server, tiny):
    ports = ()
    for signal_number in (signal.SIGTERM, signal.SIGKILL, signal.SIGTERM):
        server = start_server(tiny, *ports)
        server.wait_for_log("Ready")
        assert len(server.create_vision_stub().Infer(REQUEST).results) == 2
        assert server.get_http("/readyz")[0] == 200
        ports = (
            "--port",
            parse_port(server.address),
            "--metrics-port",
            parse_port(server.http_address),
        )
        server.process.send_signal(signal_number)
        server.process.wait(60)


@pytest.mark.parametrize("host", ["localhost", "::1"])
def test_listens_on_localhost_and_ipv6(tiny, host):
    try:
        socket.create_server((host, 0), family=socket.getaddrinfo(host, 0)[0][0]).close()
    except OSError:
        pytest.skip(f"{host} is not available")
    with Server(tiny, "--host", host) as server:
        assert server.address.startswith("[::1]:" if host == "::1" else ("127.0.0.1:", "[::1]:"))
        assert len(server.create_vision_stub().Infer(REQUEST).results) == 2
        assert server.get_http("/readyz")[0] == 200


@parametrize_frontends
def test_a_missing_model_logs_one_error_line(start_server, tiny, tmp_path, frontends):
    server = start_server(tiny, tmp_path / "absent", "--frontends", frontends)
    assert "absent: no such directory" in server.wait_for_startup_error()


@pytest.mark.parametrize(("frontends", "signal_number"), [(0, signal.SIGTERM), (1, signal.SIGINT)])
def test_a_signal_stops_a_loading_server(start_server, blocked_model, frontends, signal_number):
    server = start_server(blocked_model, "--frontends", frontends)
    server.wait_for_log("Loading")
    children = server.get_children()
    server.process.send_signal(signal_number)
    assert server.process.wait(60) == 0
    assert all(map(has_exited, children))


@pytest.mark.parametrize("stage", ["Loading blocked", "Ready"])
def test_no_child_survives_the_parent(start_server, tiny, blocked_model, stage):
    server = start_server(tiny if stage == "Ready" else blocked_model, "--frontends", 1)
    server.wait_for_log(stage)
    children = server.get_children()
    assert len(children) == 2
    children[0].suspend()  # A hung child is killed too.
    server.process.kill()
    wait_until(lambda: all(map(has_exited, children)))


def test_two_models_and_settings_from_the_environment(tiny, echo, server):
    env = {"FRAMELANE_FRONTENDS": "1", "FRAMELANE_MAX_PIXELS": "9000", "FRAMELANE_LANES": "7"}
    env["FRAMELANE_PORT"] = "tcp://127.0.0.1:8001"
    with Server(f"first={tiny}", echo, "--lanes", 3, env=env) as two_model_server:
        assert len(two_model_server.get_children()) == 2
        assert two_model_server.log.count("3 lanes") == 2
        stub = two_model_server.create_vision_stub()
        models = stub.ListModels(pb.ListModelsRequest()).models
        assert sorted((m.name, m.width, m.height) for m in models) == [
            ("echo", 48, 32),
            ("first", 64, 64),
        ]
        calls = [
            stub.Infer.future(pb.InferRequest(model=name, images=images, outputs=REQUEST.outputs))
            for name, images in [
                ("first", REQUEST.images),
                ("echo", REQUEST.images),
                ("echo", [create_tagged_frame(1, 9)]),
                ("", REQUEST.images),
            ]
        ]
        expected = get_logits(server.create_vision_stub().Infer(REQUEST))
        np.testing.assert_allclose(get_logits(calls[0].result()), expected, atol=1e-4)
        assert get_logits(calls[1].result())[:, 0].tolist() == [1, 200]
        assert "the limit is 9000" in calls[2].result().results[0].error.message
        assert calls[3].details().startswith("name one of the server's models: ")


def test_cuda_without_a_gpu_names_the_fix(start_server, tiny):
    server = start_server(tiny, "--frontends", 1, device="cuda", env={"CUDA_VISIBLE_DEVICES": ""})
    assert "--device cpu" in server.wait_for_startup_error()


def test_a_setting_that_every_front_end_rejects_logs_one_error_line(start_server, tiny, tmp_path):
    server = start_server(tiny, "--frontends", 2, "--token-file", tmp_path / "absent")
    assert "absent" in server.wait_for_startup_error()


def build_mount_wrapper(*mount_arguments):
    """Returns a command prefix that mounts a file system in a private mount namespace."""
    script = f'{shlex.join(["mount", *mount_arguments])} && exec "$@"'
    wrapper = ["unshare", "-rm", "sh", "-c", script, "-"]
    if not shutil.which("unshare") or subprocess.run([*wrapper, "true"], check=False).returncode:
        pytest.skip("mount namespaces are not allowed here")
    return wrapper


def test_a_containers_small_dev_shm_is_not_used(echo):
    wrapper = build_mount_wrapper("-t", "tmpfs", "-o", "size=64m", "tmpfs", "/dev/shm")
    with Server(echo, "--frontends", 1, wrapper=wrapper) as server:
        images = [create_tagged_frame(tag, 30 * 1024) for tag in (1, 2, 3)]
        response = server.create_vision_stub().Infer(
            pb.InferRequest(images=images, outputs=REQUEST.outputs)
        )
        assert get_logits(response)[:, 0].tolist() == [1, 2, 3]
        shm = Path(f"/proc/{server.process.pid}/root/dev/shm")
        assert shutil.disk_usage(shm) == (64 << 20, 0, 64 << 20)


@pytest.mark.parametrize(
    ("options", "reason"), [("ro", "read-only file system"), ("nr_inodes=1", "no space left")]
)
def test_a_cache_that_cannot_be_written_is_named(start_server, echo, tmp_path, options, reason):
    cache = tmp_path / "cache"
    cache.mkdir()
    wrapper = build_mount_wrapper("-t", "tmpfs", "-o", options, "tmpfs", str(cache))
    # The CPU caches only verification results, so it serves without a cache.
    start_server(echo, "--frontends", 1, "--cache-dir", cache, wrapper=wrapper).wait_for_log(
        "Ready"
    )
    script = "import sys, pathlib, framelane_server.common.cache as cache\n"
    script += "cache.FileCache(pathlib.Path(sys.argv[1])).write_entry('key', b'plan')"
    command = [*wrapper, sys.executable, "-c", script, cache / "engines"]
    stderr = subprocess.run(command, capture_output=True, text=True).stderr
    assert f"cannot write to the cache {cache}/engines: {reason}" in stderr


@pytest.mark.gpu
def test_a_cache_that_cannot_hold_engines_is_named(start_server, echo):
    server = start_server(echo, "--frontends", 1, "--cache-dir", echo / "model.toml", device="cuda")
    assert "cannot write to the cache" in server.wait_for_startup_error()
