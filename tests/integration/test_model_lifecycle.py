"""Start-up, load errors, 64-bit versions and the metrics of unloaded models, in a real server."""

import os
import re
import shutil
import signal

import pytest
from grpc import StatusCode

from framelane import Client
from framelane_proto.inference import inference_pb2
from framelane_proto.v1 import vision_pb2 as pb
from framelane_server.loaders.sources import MAX_VERSION
from tests.integration.test_model_repository import (
    DARK_IMAGES,
    RepositoryClient,
    write_constant_model,
)
from tests.support.fake_device import create_tagged_frame
from tests.support.fault_injection import get_readiness, get_tag_or_status
from tests.support.harness import Server, create_server_factory, wait_until
from tests.support.inference_calls import send_http_request


def write_broken_model(directory):
    (write_constant_model(directory, 0) / "model.onnx").write_bytes(b"\x08")


def write_blocked_model(directory):
    """Loading blocks until the returned function writes its model.toml, which is a pipe."""
    path = write_constant_model(directory, 0) / "model.toml"
    text = path.read_text()
    path.unlink()
    os.mkfifo(path)
    return lambda: path.write_text(text)


def start_call(server, model, version=0):
    request = pb.InferRequest(model=model, version=version, images=[create_tagged_frame(1)])
    request.outputs.logits = True
    return server.create_vision_stub().Infer.future(request, timeout=60, wait_for_ready=True)


def list_load_errors(server, name):
    errors = server.create_vision_stub().ListModels(pb.ListModelsRequest()).load_errors
    return {error.version: error.message for error in errors if error.name == name}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    root = tmp_path_factory.mktemp("repository")
    write_constant_model(root / "steady", 1)
    write_broken_model(root / "broken")
    flags = "--allow-model-control", "--triton-metrics", "--frontends", 1, "--http-port", 0
    with Server(root, *flags) as server, Client(server.address, retry_seconds=0) as client:
        yield RepositoryClient(root, server, client)


def test_a_model_serves_while_another_is_still_loading(tmp_path):
    write_constant_model(tmp_path / "fast", 1)
    write_broken_model(tmp_path / "broken")
    finish_loading = write_blocked_model(tmp_path / "slow")
    with create_server_factory() as start:
        server = start(tmp_path, "--frontends", 1)
        server.wait_for_log("Serving version 1 of fast")
        assert start_call(server, "fast").code() == StatusCode.OK
        wait_until(lambda: "failed to load" in start_call(server, "broken").details())
        listing = server.create_vision_stub().ListModels.future(pb.ListModelsRequest())
        stub = RepositoryClient(tmp_path, server, None).stub
        inference = stub.ModelInfer.future(inference_pb2.ModelInferRequest(model_name="slow"))
        for call in (start_call(server, "slow"), start_call(server, ""), listing, inference):
            assert call.code() == StatusCode.UNAVAILABLE
            assert "slow" in call.details()
        for name, expected in (("fast", True), ("slow", False), ("broken", False)):
            assert stub.ModelReady(inference_pb2.ModelReadyRequest(name=name)).ready == expected
        assert get_readiness(server) == {False}

        finish_loading()
        server.wait_for_log("Ready")
        assert get_readiness(server) == {True}
        assert start_call(server, "slow").code() == StatusCode.OK
        assert start_call(server, "").code() == StatusCode.INVALID_ARGUMENT


def test_a_stop_during_start_up_finishes_the_calls_of_a_loaded_model(echo, faults):
    write_blocked_model(faults.directory / "blocked")
    with create_server_factory() as start:
        server = start(echo, faults.directory / "blocked", env=faults.env)
        server.wait_for_log("Serving version 1 of echo")
        faults.enable_fault("hold")
        call = start_call(server, "echo")
        wait_until(lambda: faults.read_integers("started"))
        server.process.terminate()
        server.wait_for_log("Stopping")
        faults.disable_fault("hold")
        assert get_tag_or_status(call) == 1
        assert server.process.wait(60) == 0


def test_a_failed_model_is_reported_with_its_load_error(repository):
    server, stub = repository.server, repository.server.create_vision_stub()
    (message,) = list_load_errors(server, "broken").values()
    assert "model.onnx" in message
    assert str(repository.root) not in message
    for call in (
        start_call(server, "broken"),
        start_call(server, "broken", version=1),
        stub.InferTensors.future(pb.TensorRequest(model="broken")),
        stub.InferStream(iter([pb.StreamRequest(model="broken", image=create_tagged_frame(1))])),
        repository.stub.ModelInfer.future(inference_pb2.ModelInferRequest(model_name="broken")),
        repository.stub.ModelMetadata.future(inference_pb2.ModelMetadataRequest(name="broken")),
    ):
        assert call.code() == StatusCode.NOT_FOUND
        assert call.details() == f"version 1 of broken failed to load: {message}"
    response = send_http_request(server.rest_address, "/v2/models/broken")
    assert (response.status, b"broken failed to load" in response[2]) == (404, True)
    assert start_call(server, "absent").details().startswith("no model is named 'absent'")


def test_a_failed_version_is_reported_until_it_loads(repository):
    server, directory = repository.server, repository.root / "net"
    write_constant_model(directory / "1", 1)
    write_broken_model(directory / "2")
    repository.request_rescan()
    assert wait_until(lambda: list_load_errors(server, "net")).keys() == {2}
    assert start_call(server, "net").result().version == 1
    assert start_call(server, "net", 2).details().startswith("version 2 of net failed to load")
    assert start_call(server, "net", 3).details() == "net has no version 3, only 1"
    write_constant_model(directory / "2", 2)
    repository.load_model("net")
    assert list_load_errors(server, "net") == {}
    assert repository.infer_logit("net", version=2) == 2


@pytest.mark.parametrize("version", [202701091630, MAX_VERSION])
def test_a_timestamp_is_a_valid_version(repository, version):
    server, name = repository.server, f"at{version}"
    write_constant_model(repository.root / name / str(version), 7)
    write_constant_model(repository.root / name / str(2**64), 8)
    repository.request_rescan()
    (message,) = wait_until(lambda: list_load_errors(server, name)).values()
    assert message == f"the version {2**64} is above the maximum, {MAX_VERSION}"

    for requested in (0, version):
        (result,) = repository.client.infer(DARK_IMAGES, name, version=requested, logits=True)
        assert (result.version, round(result.logits[0])) == (version, 7)
    assert [result.version for result in repository.client.stream(DARK_IMAGES, name)] == [version]
    models = server.create_vision_stub().ListModels(pb.ListModelsRequest()).models
    assert [model.versions for model in models if model.name == name] == [[version]]
    assert (
        server.get_metric("nv_inference_request_success_total", model=name, version=str(version))
        == 3
    )
    request = inference_pb2.ModelStatisticsRequest(name=name, version=str(version))
    (statistics,) = repository.stub.ModelStatistics(request).model_stats
    assert (statistics.version, statistics.inference_count) == (str(version), 3)


def test_unloaded_versions_and_deleted_models_are_removed_from_the_metrics(repository):
    server, directory = repository.server, repository.root / "rolling"

    def list_versions():
        return set(re.findall(r'model="rolling",version="(\d+)"', server.get_http("/metrics")[1]))

    repository.infer_logit("steady")
    steady_count = server.get_metric("nv_inference_count_total", model="steady")
    write_constant_model(directory / "1", 1)
    repository.load_model("rolling")
    repository.infer_logit("rolling")
    server.get_children("device")[0].kill()  # The supervisor keeps an exited process's counts.
    server.wait_for_log("The new device process 0 is serving")
    for version in (2, 3):
        (directory / str(version - 1)).rename(directory / str(version))
        repository.load_model("rolling")
        repository.infer_logit("rolling")
        wait_until(lambda: list_versions() == {str(version)})  # noqa: B023
    write_constant_model(directory / "3", 2)  # New files for a version keep its counts.
    repository.load_model("rolling")
    assert repository.infer_logit("rolling") == 2
    assert server.get_metric("nv_inference_count_total", model="rolling") == 2
    assert server.get_metric("framelane_frames_total", model="rolling") == 4

    shutil.rmtree(directory)
    server.process.send_signal(signal.SIGHUP)
    wait_until(lambda: "rolling" not in server.get_http("/metrics")[1])
    assert server.get_metric("nv_inference_count_total", model="steady") == steady_count > 0
