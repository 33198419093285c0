import os
from pathlib import Path

import pytest
from PIL import Image

from framelane import Client
from tests.support.fault_injection import FaultInjector
from tests.support.harness import Server, create_server_factory
from tests.support.model_directories import write_echo_model, write_tiny_resnet

HAS_GPU = any(Path("/dev").glob("nvidia[0-9]*"))


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="no NVIDIA GPU"))


@pytest.fixture(autouse=True)
def _restore_pillow_limit(monkeypatch):
    """A `FileDecoder` sets this global."""
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", Image.MAX_IMAGE_PIXELS)


@pytest.fixture(scope="session")
def data():
    directory = Path(__file__).parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("../shared/data does not exist")
    return directory


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return write_tiny_resnet(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture(scope="session")
def server(tiny):
    """A single-process server of `tiny` on the CPU."""
    with Server(tiny, "--allow-shared-memory") as running_server:
        yield running_server


@pytest.fixture(scope="session")
def echo(tmp_path_factory):
    """A model whose logits are its 48x32 input, as (height, width, RGB) from 0 to 255."""
    directory = tmp_path_factory.mktemp("models") / "echo"
    return write_echo_model(
        directory, width=48, height=32, layout="interleaved", extra_toml="batch_sizes = [16]"
    )


@pytest.fixture(scope="session")
def echo_server(echo, device):
    """A server of `echo` on each device, with two front ends and a small ring."""
    arguments = "--frontends", 2, "--ring-mib", 16, "--allow-shared-memory"
    with Server(echo, *arguments, device=device) as running_server:
        yield running_server


@pytest.fixture(scope="session")
def echo_client(echo_server):
    with Client(echo_server.address) as client:
        yield client


@pytest.fixture(scope="session")
def resnet50():
    """The default model, or the local copy at RESNET50_FOLDER."""
    return os.environ.get("RESNET50_FOLDER", "hf://microsoft/resnet-50")


@pytest.fixture
def faults(tmp_path):
    return FaultInjector(tmp_path)


@pytest.fixture
def start_faulty(echo, faults):
    """A function that starts a server controlled by `faults`, with one lane by default."""
    with create_server_factory() as start_server:

        def start_faulty_server(*arguments, model=echo, device="cpu"):
            lane_flags = () if "--lanes" in arguments else ("--lanes", 1)
            server = start_server(model, *lane_flags, *arguments, device=device, env=faults.env)
            server.wait_for_log("Ready")
            return server

        yield start_faulty_server
