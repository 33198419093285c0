import base64
import json
import re
from pathlib import Path

import numpy as np
import pytest

from tests.compat.tools import get_installed_path, run_program
from tests.support.inference_calls import create_solid_png

DIRECTORY = Path(__file__).parent
GREEN_PNG = create_solid_png((10, 200, 30))


@pytest.fixture(scope="module")
def image_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("images") / "green.png"
    path.write_bytes(GREEN_PNG)
    return path


@pytest.mark.parametrize(
    ("program", "protocol"),
    [
        ("stream", "grpc"),
        *(
            (program, protocol)
            for program in "metadata infer aio statistics load_and_unload system_memory".split()  # noqa: SIM905
            for protocol in ("grpc", "http")
        ),
    ],
)
def test_tritonclient(framelane_server, image_path, program, protocol):
    address = framelane_server.address if protocol == "grpc" else framelane_server.rest_address
    python = get_installed_path("tritonclient/bin/python")
    assert (
        run_program(
            python, DIRECTORY / "triton_programs.py", program, protocol, address, image_path
        )
        == "passed\n"
    )


@pytest.mark.parametrize("protocol", ["grpc", "rest"])
def test_kserve(framelane_server, image_path, protocol):
    address = framelane_server.address if protocol == "grpc" else framelane_server.rest_address
    python = get_installed_path("kserve/bin/python")
    assert (
        run_program(python, DIRECTORY / "kserve_program.py", protocol, address, image_path)
        == "passed\n"
    )


def test_the_docs_curl_command(framelane_server, image_path):
    page = (DIRECTORY.parents[1] / "docs/guides/move-from-triton.md").read_text()
    (command,) = re.findall("^curl .*", page, re.M)
    substitutions = {
        "photo.jpg": image_path,
        "localhost:8000": framelane_server.rest_address,
        "resnet50": "colours",
    }
    for example, actual in substitutions.items():
        command = command.replace(example, str(actual))
    (scores,) = json.loads(run_program("sh", "-c", command))["outputs"]
    assert scores["data"] == ["200.000000:1:green", "30.000000:2:blue", "10.000000:0:red"]


def run_grpcurl(server, *arguments, data=None):
    options = ("-d", json.dumps(data)) if data else ()
    return run_program(
        get_installed_path("conda/bin/grpcurl"), "-plaintext", *options, server.address, *arguments
    )


def test_grpcurl_finds_every_method(framelane_server):
    services = set(run_grpcurl(framelane_server, "list").split())
    assert {"framelane.v1.Vision", "grpc.health.v1.Health"} < services
    description = run_grpcurl(framelane_server, "describe", "inference.GRPCInferenceService")
    assert len(re.findall(r"^ *rpc ", description, re.MULTILINE)) == 20
    assert json.loads(run_grpcurl(framelane_server, "grpc.health.v1.Health/Check")) == {
        "status": "SERVING"
    }


def test_grpcurl_sends_an_image_to_either_api(framelane_server):
    file = base64.b64encode(GREEN_PNG).decode()
    image = {"name": "IMAGE", "datatype": "BYTES", "shape": [1, 1]}
    data = {"model_name": "colours", "inputs": [image | {"contents": {"bytes_contents": [file]}}]}
    response = json.loads(
        run_grpcurl(framelane_server, "inference.GRPCInferenceService/ModelInfer", data=data)
    )
    classes = np.frombuffer(base64.b64decode(response["raw_output_contents"][0]), "i4")
    assert classes.tolist() == [1, 2, 0]

    data = {"model": "colours", "images": [{"encoded": file}]}
    response = json.loads(run_grpcurl(framelane_server, "framelane.v1.Vision/Infer", data=data))
    assert response["results"][0]["predictions"][0]["classes"][0]["label"] == "green"
