"""Sends the same requests to Triton and framelane.

docs/guides/move-from-triton.md describes the differences.
"""

import contextlib

import grpc
import pytest
from google.protobuf.json_format import MessageToDict

from framelane_proto.inference import inference_pb2 as pb
from framelane_proto.inference.inference_pb2_grpc import GRPCInferenceServiceStub
from tests.compat import cases, tools
from tests.compat.repository import write_repository
from tests.support.harness import wait_until
from tests.support.inference_calls import (
    build_grpc_request,
    build_rest_request,
    create_shared_memory_file,
    send_http_request,
)

# Each value is (Triton's status, framelane's status).
GRPC_DIFFERENCES = {
    "output larger than its memory": ("INTERNAL", "INVALID_ARGUMENT"),
    "register an unknown key": ("INTERNAL", "INVALID_ARGUMENT"),
    "load an unknown model": ("INTERNAL", "NOT_FOUND"),
    "register within a page": ("INVALID_ARGUMENT", "OK"),
    "shortest timeout": ("OK", "DEADLINE_EXCEEDED"),
    "TraceSetting": ("OK", "UNIMPLEMENTED"),
    "LogSettings": ("OK", "UNIMPLEMENTED"),
}
STREAM_DIFFERENCES = {"shortest timeout": ("OK", "error")}
REST_DIFFERENCES = {
    "output larger than its memory": (500, 400),
    "register an unknown key": (500, 400),
    "load an unknown model": (500, 404),
    "register within a page": (400, 200),
    "shortest timeout": (200, 504),
    "TraceSetting": (200, 501),
    "LogSettings": (200, 501),
    "every datatype": (400, 200),
    "integer out of range": (200, 400),
    **dict.fromkeys(
        [
            *(f"negative {name}" for name in ("classification", "size", "priority", "offset")),
            *(
                f"{w} as text"
                for w in ("classification", "priority", "timeout", "shape", "outputs")
            ),
            *(f"{name} JSON" for name in ("text in", "null in", "too little", "too much", "not")),
            *("floats for integers", "data that is no list", "id as a number"),
            *("no inputs field", "not an object"),
        ],
        (500, 400),
    ),
}

# The text of these fields is specific to each server.
SERVER_SPECIFIC_FIELDS = {"platform", "reason"}
CONFIG_FIELDS = {"name", "max_batch_size", "input", "output", "data_type", "format", "dims"}
CONFIG_FIELDS |= {"label_filename", "parameters", "author", "string_value"}


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    repository = write_repository(tmp_path_factory.mktemp("repository"), python_backend=True)
    with tools.run_triton(repository, tmp_path_factory.mktemp("triton")) as server:
        yield server


class ProtocolClient:
    """A client of one server, with a registered shared memory region."""

    def __init__(self, server, stub, memory):
        self.address, self.stub, self.memory = server.rest_address, stub, memory
        self.key = f"/{memory.name}"

    def call_grpc(self, method, request):
        try:
            return "OK", convert_to_dict(getattr(self.stub, method)(request, timeout=60))
        except grpc.RpcError as error:
            assert error.details()  # noqa: PT017
            return error.code().name, None

    def call_rest(self, *request):
        response = send_http_request(self.address, *request)
        if response.status != 200:
            assert response.json
            return response.status, None
        if not response.body:
            return 200, {}
        fields, binary = response.json, response.body[response.json_length :]
        for output in fields["outputs"] if "model_name" in fields else ():
            size = output.get("parameters", {}).get("binary_data_size", 0)
            output["binary"], binary = binary[:size], binary[size:]
        return 200, sort_outputs(fields)


@contextlib.contextmanager
def connect_client(server):
    with (
        create_shared_memory_file(cases.A.tobytes().ljust(cases.MEMORY_BYTES, b"\0")) as memory,
        grpc.insecure_channel(server.address) as channel,
    ):
        stub = GRPCInferenceServiceStub(channel)
        fields = cases.build_register_call("memory", f"/{memory.name}")[1]
        stub.SystemSharedMemoryRegister(pb.SystemSharedMemoryRegisterRequest(**fields))
        yield ProtocolClient(server, stub, memory)
        stub.SystemSharedMemoryUnregister(pb.SystemSharedMemoryUnregisterRequest())


def convert_to_dict(message):
    fields = MessageToDict(message, preserving_proto_field_name=True)
    for output, data in zip(
        fields.get("outputs", ()), fields.pop("raw_output_contents", ()), strict=False
    ):
        output["binary"] = data
    return sort_outputs(fields)


def sort_outputs(fields):
    """Sort the outputs by name, because their order depends on Triton's back end."""
    if "model_name" in fields:
        fields["outputs"].sort(key=lambda output: output["name"])
    return fields


def filter_keys(value, predicate):
    if isinstance(value, list):
        return [filter_keys(item, predicate) for item in value]
    if isinstance(value, dict):
        return {key: filter_keys(item, predicate) for key, item in value.items() if predicate(key)}
    return value


def normalise_response(method, fields, key):
    if fields is None:
        return None
    if method == "ModelConfig":
        return filter_keys(fields.get("config", fields), CONFIG_FIELDS.__contains__)
    if method == "ModelStatistics":
        stats = fields["model_stats"]
        return [(s["name"], s["version"], sorted(s["inference_stats"])) for s in stats]
    if method == "ServerMetadata":
        return sorted(fields)
    return repr(filter_keys(fields, lambda name: name not in SERVER_SPECIFIC_FIELDS)).replace(
        key, "KEY"
    )


def assert_same_responses(run_cases, triton, framelane_server, differences):
    """`run_cases` maps each case to (status, fields). If the statuses match, the fields must."""
    with connect_client(triton) as reference, connect_client(framelane_server) as client:
        expected, actual = dict(run_cases(reference)), dict(run_cases(client))
        assert reference.memory.read_bytes() == client.memory.read_bytes()
    statuses = {case: (expected[case][0], actual[case][0]) for case in expected}
    mismatches = {case: pair for case, pair in statuses.items() if pair[0] != pair[1]}
    assert mismatches == {case: pair for case, pair in differences.items() if case in expected}
    for case in expected.keys() - mismatches.keys():
        assert (case, actual[case]) == (case, expected[case])
    assert len({status for status, _ in statuses.values()}) > 1


def test_grpc_inferences(triton, framelane_server):
    def run_cases(client):
        for name, case in (cases.INFERENCES | cases.GRPC_INFERENCES).items():
            yield name, client.call_grpc("ModelInfer", build_grpc_request(case))

    assert_same_responses(run_cases, triton, framelane_server, GRPC_DIFFERENCES)


def test_a_stream_of_inferences(triton, framelane_server):
    def run_cases(client):
        all_cases = cases.INFERENCES | cases.GRPC_INFERENCES
        requests = [build_grpc_request(case | {"id": name}) for name, case in all_cases.items()]
        responses = {
            response.infer_response.id: ("error", None)
            if response.error_message
            else ("OK", convert_to_dict(response.infer_response))
            for response in client.stub.ModelStreamInfer(iter(requests), timeout=60)
        }
        return {name: responses.get(name, ("error", None)) for name in all_cases}

    assert_same_responses(run_cases, triton, framelane_server, STREAM_DIFFERENCES)


def test_rest_inferences(triton, framelane_server):
    def run_cases(client):
        requests = {name: build_rest_request(case) for name, case in cases.INFERENCES.items()}
        for name, request in (requests | cases.REST_INFERENCES).items():
            yield name, client.call_rest(*request)

    assert_same_responses(run_cases, triton, framelane_server, REST_DIFFERENCES)


@pytest.mark.parametrize("transport", ["grpc", "rest"])
def test_control_calls(triton, framelane_server, transport):
    def run_cases(client):
        for name, (method, fields, path, body) in cases.build_control_calls(client.key).items():
            if method == "RepositoryIndex":  # Triton unloads in the background.
                index = pb.RepositoryIndexRequest()
                wait_until(lambda: "UNLOADING" not in str(client.stub.RepositoryIndex(index)))  # noqa: B023
            if transport == "grpc":
                status, fields = client.call_grpc(method, getattr(pb, f"{method}Request")(**fields))
            else:
                status, fields = client.call_rest(path, body)
                if method.endswith(("Live", "Ready")):
                    fields = None  # Triton's probes have no body.
            yield name, (status, normalise_response(method, fields, client.key))

    assert_same_responses(
        run_cases,
        triton,
        framelane_server,
        GRPC_DIFFERENCES if transport == "grpc" else REST_DIFFERENCES,
    )
