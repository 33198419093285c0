"""A repeated `ModelInfer` call gets the response that its first call would."""

import grpc
import pytest

from framelane_proto.inference import inference_pb2 as pb
from tests.support.harness import Server
from tests.support.inference_calls import (
    build_grpc_request,
    build_image_case,
    build_output,
    create_inference_stub,
    create_solid_png,
    get_rpc_error,
    pack_bytes_elements,
)
from tests.support.model_directories import write_detection_model, write_tiny_resnet

FILES = [create_solid_png(colour, (40, 30)) for colour in ("red", "white", "blue", "green")]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    directory = tmp_path_factory.mktemp("templates")
    write_tiny_resnet(directory / "tiny")
    write_tiny_resnet(directory / "changing")
    write_detection_model(directory / "detector", "yolov8")
    return directory


@pytest.fixture(scope="module")
def stub(root):
    with Server(root, "--allow-model-control") as server:
        yield create_inference_stub(server)


def build_request(model, files, **fields):
    return build_grpc_request(build_image_case(model, files, **fields))


def infer_without_template(stub, request):
    """A request whose options exceed a kilobyte never has a template."""
    padded = pb.ModelInferRequest.FromString(request.SerializeToString())
    padded.parameters["padding"].string_param = "." * 2000
    return stub.ModelInfer(padded)


@pytest.mark.parametrize(
    ("model", "fields"),
    [
        ("tiny", {}),
        ("tiny", {"model_version": "1", "parameters": {"top_k": 3, "priority": 1}}),
        ("tiny", {"outputs": [build_output("SCORES")]}),
        ("tiny", {"outputs": [build_output("LOGITS"), build_output("CLASSES")]}),
        ("tiny", {"outputs": [build_output("SCORES", classification=2)]}),
        ("detector", {}),
        ("detector", {"parameters": {"min_score": 0.9}}),
    ],
)
def test_repeated_calls_get_their_own_ids_and_results(stub, model, fields):
    for request_id, start in [("first", 0), ("", 1), ("dritte-ü", 2), ("x" * 200, 0)]:
        request = build_request(model, FILES[start : start + 2], id=request_id, **fields)
        response = stub.ModelInfer(request)
        assert response == infer_without_template(stub, request)
        assert response.id == request_id


@pytest.mark.parametrize(
    "contents",
    [
        pack_bytes_elements(FILES[0], b"not an image"),
        pack_bytes_elements(FILES[0]),
        pack_bytes_elements(*FILES[:3]),
        b"",
    ],
)
def test_a_repeated_call_with_invalid_files_gets_the_same_error(stub, contents):
    request = build_request("tiny", FILES[:2])
    stub.ModelInfer(request)
    request.raw_input_contents[0] = contents
    status, details = get_rpc_error(stub.ModelInfer, request)
    assert status == grpc.StatusCode.INVALID_ARGUMENT
    assert (status, details) == get_rpc_error(lambda r: infer_without_template(stub, r), request)


def test_a_repeated_call_follows_a_reloaded_or_unloaded_model(stub, root):
    request = build_request("changing", FILES[:1])
    initial_response = stub.ModelInfer(request)
    write_tiny_resnet(root / "changing", seed=1)
    stub.RepositoryModelLoad(pb.RepositoryModelLoadRequest(model_name="changing"))
    for _ in range(2):
        assert initial_response != stub.ModelInfer(request) == infer_without_template(stub, request)
    stub.RepositoryModelUnload(pb.RepositoryModelUnloadRequest(model_name="changing"))
    assert get_rpc_error(stub.ModelInfer, request)[0] == grpc.StatusCode.NOT_FOUND
