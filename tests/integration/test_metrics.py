"""Metrics, as Prometheus and perf_analyzer read them."""

import contextlib
import logging
import os
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil
import pytest

from framelane_proto.inference import inference_pb2, inference_pb2_grpc
from framelane_proto.v1 import vision_pb2 as pb
from framelane_server.api.metrics_server import MAX_CONNECTIONS
from framelane_server.scheduling.jobs import StageSeconds
from framelane_server.telemetry.aggregator import MetricAggregator
from framelane_server.telemetry.metrics import BatchMeter, get_request_meter
from framelane_server.telemetry.statistics import Duration
from framelane_server.telemetry.store import MetricStore
from tests.support import fake_nvml
from tests.support.fake_device import create_tagged_frame
from tests.support.harness import Server, wait_until

REQUEST = pb.InferRequest(
    images=[create_tagged_frame(1), create_tagged_frame(2), create_tagged_frame(3)]
)


@pytest.fixture(scope="module")
def nvml_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("nvml")


@pytest.fixture(scope="module")
def metrics_server(tiny, nvml_directory):
    arguments = "--frontends", 2, "--triton-metrics", "--allow-model-control"
    with Server(tiny, *arguments, env=fake_nvml.create_environment(nvml_directory)) as running:
        yield running


def read_counters(server):
    """Returns every sample that must never decrease."""
    samples = re.findall(r"^(\S+) (\S+)$", server.get_http("/metrics")[1], re.M)
    counter = re.compile(r"_(total|count|sum|bucket|us|success|failure)\b")
    return {name: float(n) for name, n in samples if counter.search(name) and "pending" not in name}


def parse_like_perf_analyzer(text, name):
    matches = re.findall(rf'\n{name}\{{gpu_uuid="([^"]+)"\}} (\d+\.?\d*)', text)
    return {gpu: float(value) for gpu, value in matches}


def create_inference_stub(server):
    return inference_pb2_grpc.GRPCInferenceServiceStub(server.open_channel())


def test_a_request_is_counted_once_at_each_stage(metrics_server):
    before = read_counters(metrics_server)
    for _ in range(6):
        metrics_server.create_vision_stub().Infer(REQUEST)
    increases = {
        name: value - before.get(name, 0) for name, value in read_counters(metrics_server).items()
    }
    model, version = '{model="tiny"}', '{model="tiny",version="1"}'
    assert increases['framelane_requests_total{method="Infer",model="tiny",status="OK"}'] == 6
    assert increases['framelane_frames_total{model="tiny",status="OK"}'] == 18
    assert increases["framelane_request_seconds_count" + model] == 6
    assert increases["nv_inference_request_success" + version] == 6
    assert (
        increases["framelane_batch_size_sum" + model]
        == increases["nv_inference_count" + version]
        == 18
    )
    batches = increases["nv_inference_exec_count" + version]
    for stage in ("queue", "decode", "preprocess", "inference"):
        assert increases[f"framelane_{stage}_seconds_count{model}"] == batches >= 6
    durations = [
        increases[f"nv_inference_{stage}_duration_us{version}"]
        for stage in ("queue", "compute_input", "compute_infer")
    ]
    assert min(durations) > 0
    assert sum(durations) < increases["nv_inference_request_duration_us" + version]
    assert metrics_server.get_metric("framelane_lanes") == 2
    assert (
        metrics_server.get_metric("framelane_busy_lanes")
        == metrics_server.get_metric("framelane_queued_frames")
        == 0
    )


def test_clients_cannot_create_label_values(metrics_server):
    stub = create_inference_stub(metrics_server)
    for method, request in [
        (metrics_server.create_vision_stub().Infer, pb.InferRequest(model="unknown_name")),
        (
            stub.ModelInfer,
            inference_pb2.ModelInferRequest(model_name="unknown_name", id="unknown_name"),
        ),
        (stub.ModelInfer, inference_pb2.ModelInferRequest(model_name="tiny", model_version="4242")),
        (
            stub.RepositoryModelLoad,
            inference_pb2.RepositoryModelLoadRequest(model_name="unknown_name"),
        ),
        (metrics_server.open_channel().unary_unary("/framelane.v1.Vision/unknown_name"), b""),
    ]:
        with pytest.raises(grpc.RpcError):
            method(request)
    assert not re.search('unknown_name|"4242"', metrics_server.get_http("/metrics")[1])
    assert metrics_server.get_metric("framelane_requests_total", status="NOT_FOUND") >= 3


def test_a_scrape_is_complete_while_every_worker_hangs(metrics_server):
    metrics_server.create_vision_stub().Infer(REQUEST)
    before = read_counters(metrics_server)
    with contextlib.ExitStack() as stack:
        for child in metrics_server.get_children():
            child.suspend()
            stack.callback(child.resume)
        assert read_counters(metrics_server) == before


@pytest.mark.parametrize("role", ["frontend", "device"])
def test_counters_persist_after_a_worker_is_killed(metrics_server, role):
    success_series = 'framelane_frames_total{model="tiny",status="OK"}'
    initial_count = read_counters(metrics_server).get(success_series, 0)
    for _ in range(4):
        metrics_server.create_vision_stub().Infer(REQUEST)
    # No scrape occurs between the last request and the kill.
    workers = metrics_server.get_children(role)
    for worker in workers:
        worker.kill()
    latest = read_counters(metrics_server)

    def is_replaced():
        nonlocal latest
        previous, latest = latest, read_counters(metrics_server)
        assert all(latest[name] >= value for name, value in previous.items())
        restarts = latest[f'framelane_restarts_total{{role="{role}"}}']
        return restarts == len(workers) and metrics_server.get_http("/readyz")[0] == 200

    wait_until(is_replaced)
    assert latest[success_series] == initial_count + 12
    metrics_server.create_vision_stub().Infer(REQUEST, wait_for_ready=True)
    assert read_counters(metrics_server)[success_series] == initial_count + 15
    assert metrics_server.get_metric("framelane_lanes") == 2


def test_slow_clients_block_no_probe_and_use_few_threads(metrics_server):
    host, port = metrics_server.http_address.split(":")
    supervisor = psutil.Process(metrics_server.process.pid)
    threads = supervisor.num_threads()
    with contextlib.ExitStack() as stack:
        for index in range(3 * MAX_CONNECTIONS):
            connection = stack.enter_context(socket.create_connection((host, port)))
            connection.sendall((b"", b"GET /metr", b"GET /metrics HTTP/1.1\r\n\r\n")[index % 3])
        assert metrics_server.get_http("/livez")[0] == metrics_server.get_http("/metrics")[0] == 200
        assert supervisor.num_threads() < threads + 1.5 * MAX_CONNECTIONS


def test_an_oversized_request_closes_the_connection(metrics_server):
    address, header = tuple(metrics_server.http_address.split(":")), b"X: %s\r\n" % (b"y" * 60_000)
    with socket.create_connection(address) as connection, contextlib.suppress(ConnectionError):
        connection.sendall(b"GET /livez HTTP/1.1\r\n" + header * 50 + b"\r\n")
        assert connection.recv(1) == b""
    assert metrics_server.get_http("/livez")[0] == 200


def test_perf_analyzer_can_parse_the_gpu_metrics(metrics_server):
    text = metrics_server.get_http("/metrics")[1]
    for name, value in {
        "nv_gpu_utilization": 0.87,
        "nv_gpu_power_usage": 312.5,
        "nv_gpu_memory_used_bytes": fake_nvml.MEMORY_USED,
        "nv_gpu_memory_total_bytes": fake_nvml.MEMORY_TOTAL,
    }.items():
        assert parse_like_perf_analyzer(text, name) == {fake_nvml.UUID: value}
    assert "nv_energy_consumption" not in text
    assert metrics_server.get_metric("framelane_gpu_busy_ratio", gpu_uuid=fake_nvml.UUID) == 0.87


def test_a_scrape_completes_while_nvml_hangs(metrics_server, nvml_directory):
    (nvml_directory / "hang").touch()
    try:
        text = metrics_server.get_http("/metrics")[1]
    finally:
        (nvml_directory / "hang").unlink()
    assert "framelane_ready 1" in text
    assert fake_nvml.UUID not in text
    assert fake_nvml.UUID in metrics_server.get_http("/metrics")[1]


def test_triton_metrics_are_disabled_by_default(server):
    assert not re.search("^nv_|gpu_uuid", server.get_http("/metrics")[1], re.M)


@pytest.mark.gpu
def test_gpu_metrics_are_those_of_the_visible_gpu(echo):
    query = "nvidia-smi", "--query-gpu=uuid,memory.total", "--format=csv,noheader,nounits"
    uuid, mib = subprocess.check_output(query, text=True).splitlines()[-1].split(", ")
    env = {"CUDA_VISIBLE_DEVICES": uuid}
    with Server(echo, "--triton-metrics", "--frontends", 1, device="cuda", env=env) as server:

        def measure_utilisation():
            server.create_vision_stub().Infer(
                pb.InferRequest(images=[create_tagged_frame(1, 64)] * 256)
            )
            return server.get_metric("framelane_gpu_busy_ratio", gpu_uuid=uuid)

        assert 0 < wait_until(measure_utilisation) <= 1
        total = server.get_metric("framelane_gpu_memory_total_bytes", gpu_uuid=uuid)
        assert total == pytest.approx(int(mib) << 20, rel=0.001)
        assert 100 << 20 < server.get_metric("framelane_gpu_memory_used_bytes") < total
        text = server.get_http("/metrics")[1]
        assert parse_like_perf_analyzer(text, "nv_gpu_memory_total_bytes") == {uuid: total}
        assert parse_like_perf_analyzer(text, "nv_gpu_power_usage")[uuid] > 1


def test_statistics_attribute_each_request_to_the_batch_that_completed_it():
    meter = BatchMeter("charged", 7, lane_count=1)
    meter.record_batch(5, 8.0, [2.0, 1.0], StageSeconds(0.25, 0.25, 1.0))
    get_request_meter("charged", 7).record_response(4.0, 2)
    get_request_meter("charged", 7).record_rejection("RESOURCE_EXHAUSTED", 9)
    meter.close()
    statistics = MetricAggregator().get_statistics()["charged", 7]
    assert (statistics.inference_count, statistics.execution_count) == (5, 1)
    assert statistics.queue == Duration(2, 3 * 10**9)
    assert statistics.compute_input == Duration(2, 10**9)
    assert statistics.compute_infer == Duration(2, 2 * 10**9)
    assert statistics.batches[5].compute_infer == Duration(1, 10**9)
    assert (statistics.success, statistics.fail.event_count) == (Duration(1, 4 * 10**9), 1)
    assert statistics.failures["REJECTED"] == 1


def test_concurrent_threads_lose_no_increments():
    meter, interval = get_request_meter("threaded", 1), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda _: [meter.record_response(0, 1) for _ in range(10_000)], range(4)))
    finally:
        sys.setswitchinterval(interval)
    assert MetricAggregator().read_totals()["framelane_frames", "threaded", "OK"] == [40_000]


def test_a_removed_process_leaks_no_file_descriptor():
    aggregator, process = MetricAggregator(), psutil.Process(os.getpid())
    before = process.num_fds()
    for _ in range(50):
        aggregator.remove_process(aggregator.add_process())
    assert process.num_fds() < before + 25


def test_the_store_reuses_the_slot_of_a_removed_entry_once_no_view_remains():
    writer = MetricStore()
    reader, stale_view = MetricStore(writer.fd), writer.get_values(("version", "1000"), 2)
    allocated_blocks = []
    for version in map(str, range(1001, 2000)):
        writer.retain(lambda _: False)
        writer.get_values(("version", version), 2)[0] += 1
        stale_view[1] += 1
        assert reader.read_values() == {("version", version): [1, 0]}
        allocated_blocks.append(os.fstat(writer.fd).st_blocks)
    assert allocated_blocks[0] == allocated_blocks[-1]
    os.close(writer.fd)


def test_a_full_store_keeps_its_values_and_raises_no_error(caplog):
    store = MetricStore()
    store.get_values(("kept",), 1)[0] += 1
    with caplog.at_level(logging.WARNING):
        store.get_values(("large",), 8 << 20)[0] += 1
    assert "store is full" in caplog.text
    assert MetricStore(store.fd).read_values() == {("kept",): [1]}
    os.close(store.fd)
