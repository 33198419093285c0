"""Loads, reloads and restarts of ensembles, and the failures of their requests."""

import signal

import grpc
import pytest

from benchmarks.ensemble_soak import CROPS_PER_FRAME, create_load_config, run_soak
from framelane import Client, FramelaneError
from framelane_proto.inference import inference_pb2
from tests.support.clients import run_cli
from tests.support.ensembles import create_block_image, write_ensemble
from tests.support.fault_injection import wait_for_replacement
from tests.support.harness import FAULTS_ENV, Server, wait_until
from tests.support.inference_calls import create_inference_stub
from tests.support.model_directories import (
    create_arithmetic_graph,
    write_echo_model,
    write_embedding_model,
    write_tensor_model,
)
from tests.support.tiled_models import write_small_box_detector

IMAGE = create_block_image(0)
DETECT = {"name": "objects", "model": "detector"}
EMBED = {"name": "pixels", "model": "embedder", "parent": "objects"}
INVALID_ENSEMBLES = {
    "unknown model 'detectr'; there are: ": [DETECT | {"model": "detectr"}],
    "a step needs version 7 of detector, which is not served": [DETECT | {"version": 7}],
    "a step needs broken, which is not served: contains neither": [DETECT | {"model": "broken"}],
    "the steps form a cycle: a -> b -> a": [
        DETECT,
        DETECT | {"name": "a", "parent": "b"},
        DETECT | {"name": "b", "parent": "a"},
    ],
    "the ensembles form a cycle: invalid4 -> invalid5 -> invalid4": [
        DETECT | {"model": "invalid5"}
    ],
    "the ensembles form a cycle: invalid": [DETECT | {"model": "invalid4"}],
    'the step pixels has the unknown parent "object"': [DETECT, EMBED | {"parent": "object"}],
    '"class 3" in parent_labels, which is not a label of detector; the nearest is "class': [
        DETECT,
        EMBED | {"parent_labels": ["class 0", "class 3"]},
    ],
    "the step pixels must be a detector, and the task of objects (embedder) is embedding": [
        DETECT | {"model": "embedder"},
        EMBED,
    ],
    "the step objects names adder, which takes no images": [DETECT | {"model": "adder"}],
    "the step pixels, with embedder: min_score is for detectors": [
        DETECT,
        EMBED | {"min_score": 0.5},
    ],
    "the step pixels, with embedder: tile_size is for detection": [
        DETECT,
        EMBED | {"tile_size": 9},
    ],
    "steps[0].padding needs a parent": [DETECT | {"padding": 0.1}],
    "steps[1].max_crop is not a setting; the nearest is max_crops": [
        DETECT,
        EMBED | {"max_crop": 1},
    ],
    'steps[1].name must be unique, not "objects"': [DETECT, DETECT],
    "the first step, pixels, cannot have a parent": [EMBED, DETECT],
    "steps must be from 1 to 64 [[steps]] tables": [],
    "detector and white must have the same preprocess.background": [
        DETECT,
        EMBED | {"model": "white"},
    ],
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    write_small_box_detector(root / "detector" / "1")
    write_embedding_model(root / "embedder")
    write_tensor_model(root / "adder", create_arithmetic_graph())
    write_echo_model(root / "white", width=4, height=4, background=255)
    (root / "broken").mkdir()
    write_ensemble(root / "chain", DETECT, EMBED | {"parent_labels": ["class 1"]})
    write_ensemble(root / "outer", {"name": "inner", "model": "chain"})
    write_ensemble(root / "huge", DETECT, EMBED | {"max_crops": 10_000})
    for index, steps in enumerate(INVALID_ENSEMBLES.values()):
        write_ensemble(root / f"invalid{index}", *steps)
    return root


@pytest.fixture(scope="module")
def ensemble_server(root):
    arguments = "--allow-model-control", "--frontends", 1, "--max-queued-mib", 16
    with Server(root, *arguments, env=FAULTS_ENV) as server:
        yield server


@pytest.fixture(scope="module")
def client(ensemble_server):
    with Client(ensemble_server.address) as client:
        yield client


def test_an_invalid_ensemble_fails_at_load_and_names_the_cause(client):
    errors = {error.name: error.message for error in client.models().load_errors}
    for index, expected in enumerate(INVALID_ENSEMBLES):
        assert expected in errors[f"invalid{index}"]
    assert len(errors) == len(INVALID_ENSEMBLES) + 1


def test_the_maximum_number_of_crops_is_charged_to_admission(client):
    assert client.infer([IMAGE] * 4, "huge")[3].error is None
    with pytest.raises(FramelaneError, match=r"the limit is 16 MiB \(--max-queued-mib\)"):
        client.infer([IMAGE] * 6, "huge")


def test_an_ensemble_follows_its_steps_and_keeps_the_last_ones_that_fit(
    client, ensemble_server, root
):
    stub = create_inference_stub(ensemble_server)

    def load_detector(version, labels):
        directory = write_small_box_detector(root / "detector" / str(version))
        (directory / "labels.txt").write_text("\n".join(labels))
        stub.RepositoryModelLoad(inference_pb2.RepositoryModelLoadRequest(model_name="detector"))

    def get_labels(model):
        """Return each label, and whether the child step ran on it."""
        return {(d.label, bool(d.steps)) for d in client.infer([IMAGE], model)[0].detections}

    def count_detector_lanes():
        return ensemble_server.get_metric("framelane_lanes", model="detector")

    assert get_labels("outer") == {("class 0", False), ("class 1", True)}
    load_detector(2, ["class 1", "cat"])
    assert get_labels("outer") == get_labels("chain") == {("class 1", True), ("cat", False)}
    wait_until(lambda: count_detector_lanes() == 2)

    load_detector(3, ["dog", "cat"])
    assert get_labels("detector") == {("dog", False), ("cat", False)}
    assert get_labels("outer") == {("class 1", True), ("cat", False)}
    (error,) = (error for error in client.models().load_errors if error.name == "chain")
    assert "not a label of detector" in error.message
    assert count_detector_lanes() == 4

    # A new device process loads the steps' models first, including the one that is not served.
    ensemble_server.get_children("device")[0].send_signal(signal.SIGKILL)
    wait_for_replacement(ensemble_server, "device process 0")
    assert get_labels("outer") == {("class 1", True), ("cat", False)}

    for name in ("detector", "huge", "chain"):
        stub.RepositoryModelUnload(inference_pb2.RepositoryModelUnloadRequest(model_name=name))
    assert get_labels("outer") == {("class 1", True), ("cat", False)}
    stub.RepositoryModelUnload(inference_pb2.RepositoryModelUnloadRequest(model_name="outer"))
    wait_until(lambda: count_detector_lanes() == 0)
    with pytest.raises(grpc.RpcError, match="a step needs detector, which is not served"):
        stub.RepositoryModelLoad(inference_pb2.RepositoryModelLoadRequest(model_name="chain"))


def test_only_serve_runs_an_ensemble(root):
    process = run_cli("build", root / "chain", "--device", "cpu")
    assert process.returncode == 1
    assert "an ensemble has no network: only framelane serve runs it" in process.stderr


def test_no_result_is_lost_or_mixed_up_by_cancellations_bad_files_and_reloads(tmp_path, device):
    frame_size, in_flight = ((64, 48), 4) if device == "cpu" else ((1280, 720), 16)
    config = create_load_config(1, in_flight)
    outcomes, reload_count, _ = run_soak(
        tmp_path, device, 10_000, frame_size, config, ["--frontends", 0]
    )
    assert outcomes.keys() - {"CANCELLED"} == {"OK", "BAD FILE"}
    assert outcomes["OK"] * CROPS_PER_FRAME > 5000
    assert reload_count >= 3
