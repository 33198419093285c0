"""Log formats and OpenTelemetry spans, as a log parser and a collector receive them."""

import json
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from framelane_proto.inference import inference_pb2, inference_pb2_grpc
from framelane_proto.v1 import vision_pb2 as pb
from tests.support import fake_nvml
from tests.support.fake_device import create_tagged_frame
from tests.support.harness import Server

COLLECTOR_PACKAGE = "opentelemetry.proto.collector.trace.v1."
trace_service_pb2 = pytest.importorskip(COLLECTOR_PACKAGE + "trace_service_pb2")
trace_service_pb2_grpc = pytest.importorskip(COLLECTOR_PACKAGE + "trace_service_pb2_grpc")

TRACE_ID, PARENT_SPAN_ID = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
UNSAFE_TEXT = 'a"b\n2030-01-01 ERROR forged \x1b[2J\u2028 %s {}'


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.received = []

    def Export(self, request, _context):
        self.received += request.resource_spans
        return trace_service_pb2.ExportTraceServiceResponse()

    @property
    def spans(self):
        return [
            span for resource in self.received for s in resource.scope_spans for span in s.spans
        ]


@pytest.fixture
def collector():
    with ThreadPoolExecutor(1) as pool:
        collector, server = Collector(), grpc.server(pool)
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, server)
        collector.url = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start()
        yield collector
        server.stop(0).wait()


def call_with_id(server, request_id, **options):
    request = inference_pb2.ModelInferRequest(model_name="tiny", id=request_id)
    with pytest.raises(grpc.RpcError):
        inference_pb2_grpc.GRPCInferenceServiceStub(server.open_channel()).ModelInfer(
            request, **options
        )


def test_json_logs_and_spans_identify_a_request_and_contain_no_secret(tiny, collector, tmp_path):
    (tmp_path / "tokens").write_text("the-right-secret-token\n")
    arguments = "--log-format", "json", "--log-level", "debug", "--otlp-endpoint", collector.url
    server = Server(tiny, "--frontends", 1, "--token-file", tmp_path / "tokens", *arguments)
    with server:
        authorisation = [("authorization", "Bearer the-right-secret-token")]
        parent = [("traceparent", f"00-{TRACE_ID}-{PARENT_SPAN_ID}-01")]
        call_with_id(server, UNSAFE_TEXT, metadata=authorisation + parent)
        call_with_id(server, "", metadata=[("authorization", "Bearer a-wrong-secret-token")])
        server.create_vision_stub().Infer(
            pb.InferRequest(images=[create_tagged_frame(ord("Z"))]), metadata=authorisation
        )
        unsampled = [("traceparent", f"00-{TRACE_ID}-{PARENT_SPAN_ID}-00")]
        server.create_vision_stub().ListModels(
            pb.ListModelsRequest(), metadata=authorisation + unsampled
        )
        server.process.terminate()
        assert server.process.wait(40) == 0
        log = server.log

    records = [json.loads(line) for line in log.splitlines()]
    (record,) = (record for record in records if record.get("request_id") == UNSAFE_TEXT)
    assert (record["method"], record["model"]) == ("ModelInfer", "tiny")
    assert (record["status"], record["trace_id"]) == ("INVALID_ARGUMENT", TRACE_ID)
    assert "UNAUTHENTICATED" in {record.get("status") for record in records}

    (span,) = (span for span in collector.spans if span.trace_id.hex() == TRACE_ID)
    assert (span.name, span.parent_span_id.hex()) == ("ModelInfer", PARENT_SPAN_ID)
    attributes = {pair.key: pair.value.string_value for pair in span.attributes}
    assert attributes["framelane.request_id"] == UNSAFE_TEXT
    assert span.start_time_unix_nano < span.end_time_unix_nano
    assert "Infer" in {span.name for span in collector.spans}
    assert 'string_value: "framelane"' in str(collector.received[0].resource)
    assert not re.search("secret-token|ZZZZ", log + str(collector.received))


def test_client_text_cannot_forge_a_text_log_record():
    script = (
        "import logging, sys; from framelane_server.telemetry import logs;"
        "logs.configure_logging('info');"
        "logs.request_id.set(sys.argv[1] * 9); logging.error('Cannot load %s', sys.argv[1])"
    )
    process = subprocess.run(
        [sys.executable, "-c", script, UNSAFE_TEXT], capture_output=True, text=True
    )
    first, second = process.stderr.splitlines()
    assert first.endswith('Cannot load a"b')
    assert second.startswith("  2030-01-01 ERROR forged \\x1b[2J\\u2028 %s {} (request 'a\"b\\n")
    assert len(second) < 300


def test_an_unreachable_collector_delays_neither_calls_nor_shutdown(tiny):
    with socket.socket() as unconnected:
        unconnected.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unconnected.getsockname()[1]}"
        with Server(tiny, "--otlp-endpoint", url) as server:
            request = pb.InferRequest(images=[create_tagged_frame(1)])
            assert server.create_vision_stub().Infer(request).results[0].predictions
    assert server.process.returncode == 0


@pytest.mark.parametrize(
    ("url", "blocked_module", "message"),
    [
        ("http://127.0.0.1:1", "opentelemetry", "needs the `tracing` extra"),
        ("http://127.0.0.1:1/v1/traces", "nothing", "must be the gRPC port of a collector"),
    ],
)
def test_an_invalid_tracing_configuration_stops_the_server(
    tiny, tmp_path, url, blocked_module, message
):
    env = fake_nvml.create_sitecustomize_environment(
        tmp_path, f"import sys; sys.modules[{blocked_module!r}] = None"
    )
    server = Server(tiny, "--otlp-endpoint", url, env=env)
    try:
        assert server.process.wait(60) == 1
    finally:
        log = server.close()
    assert message in log
    assert "Traceback" not in log
