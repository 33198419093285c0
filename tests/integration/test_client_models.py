"""Model listings and versions, from a gRPC server that is newer than the client."""

import json
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from framelane import LoadError
from framelane_proto.v1 import vision_pb2 as pb
from framelane_proto.v1 import vision_pb2_grpc
from tests.support.clients import CLIENT_CLASSES, run_cli

VERSION = 202701091630


class NewerService(vision_pb2_grpc.VisionServicer):
    def ListModels(self, request, context):
        mask = pb.Tensor(name="mask", dtype="uint8", shape=[-1, 8, 8])
        return pb.ListModelsResponse(
            models=[pb.Model(name="segmenter", task=99, versions=[VERSION], outputs=[mask])],
            load_errors=[
                pb.LoadError(name="broken", message="model.onnx is\nmissing"),
                pb.LoadError(name="segmenter", version=VERSION + 1, message="out of memory"),
            ],
        )

    def Infer(self, request, context):
        prediction = pb.Prediction(classes=[pb.Class(label=str(request.version))])
        return pb.InferResponse(results=[{"predictions": [prediction]}], version=request.version)


@pytest.fixture(scope="module")
def address():
    with ThreadPoolExecutor(2) as executor:
        server = grpc.server(executor)
        vision_pb2_grpc.add_VisionServicer_to_server(NewerService(), server)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        yield f"127.0.0.1:{port}"
        server.stop(None).wait()


@pytest.mark.parametrize("client_class", CLIENT_CLASSES)
def test_models_lists_an_unknown_task_and_separate_load_errors(address, client_class):
    with client_class(address) as client:
        models = client.models()
    assert [(m.name, m.task, m.versions) for m in models] == [("segmenter", "unknown", (VERSION,))]
    assert models.load_errors == [
        LoadError("broken", None, "model.onnx is\nmissing"),
        LoadError("segmenter", VERSION + 1, "out of memory"),
    ]


def test_the_command_prints_each_load_error_on_one_line(address):
    process = run_cli("models", "--server", address)
    assert process.returncode == 0
    _, row = process.stdout.splitlines()
    assert row.split(maxsplit=3) == ["segmenter", "unknown", str(VERSION), "mask uint8[-1, 8, 8]"]
    assert process.stderr.splitlines() == [
        r"framelane models: broken failed to load: model.onnx is\nmissing",
        f"framelane models: segmenter version {VERSION + 1} failed to load: out of memory",
    ]


def test_the_command_sends_a_64_bit_version(address, tmp_path):
    (path := tmp_path / "image.png").write_bytes(b"image")
    options = "--server", address, "--model-version", str(VERSION), "--format", "jsonl"
    record = json.loads(run_cli("infer", path, *options).stdout)
    assert record["classes"][0]["label"] == str(VERSION)
