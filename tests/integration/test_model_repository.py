"""Versions, rescans and model control, through a real server."""

import shutil
import signal

import grpc
import numpy as np
import pytest

from framelane import Client, FramelaneError
from framelane_proto.inference import inference_pb2 as pb
from framelane_proto.inference import inference_pb2_grpc
from tests.support.background_load import BackgroundLoad
from tests.support.harness import Server, create_server_factory, wait_until
from tests.support.model_directories import write_echo_model

DARK_IMAGES = [np.full((2, 2, 3), 10, np.uint8)]


def write_constant_model(directory, mark):
    """Writes a model whose logits for `DARK_IMAGES` are all `mark`."""
    return write_echo_model(
        directory, width=2, height=2, mean=10 - mark, extra_toml="batch_sizes = [4]\nlanes = 2"
    )


def matches_version(result):
    return set(result.logits.round()) == {result.version}


class RepositoryClient:
    def __init__(self, root, server, client):
        self.root, self.server, self.client = root, server, client
        self.stub = inference_pb2_grpc.GRPCInferenceServiceStub(server.open_channel())

    def get_state(self, name, version):
        models = self.stub.RepositoryIndex(pb.RepositoryIndexRequest()).models
        states = {(model.name, model.version): (model.state, model.reason) for model in models}
        return states.get((name, str(version)), ("", ""))

    def load_model(self, name):
        self.stub.RepositoryModelLoad(pb.RepositoryModelLoadRequest(model_name=name))

    def unload_model(self, name):
        self.stub.RepositoryModelUnload(pb.RepositoryModelUnloadRequest(model_name=name))

    def infer_logit(self, name, **options):
        (result,) = self.client.infer(DARK_IMAGES, name, logits=True, **options)
        return round(result.logits[0])

    def create_load(self, name, **options):
        return BackgroundLoad(
            self.server.address, DARK_IMAGES, name, matches_version, logits=True, **options
        )

    def request_rescan(self):
        self.server.process.send_signal(signal.SIGHUP)


@pytest.fixture(scope="module")
def repository(tmp_path_factory, device):
    root = tmp_path_factory.mktemp("repository")
    write_constant_model(root / "steady", 1)
    (root / "script/1").mkdir(parents=True)
    (root / "script/1/model.py").touch()
    (root / "script/config.pbtxt").write_text('backend: "python"')
    options = "--allow-model-control", "--frontends", 2
    with (
        Server(root, *options, device=device) as server,
        Client(server.address, retry_seconds=0) as client,
    ):
        yield RepositoryClient(root, server, client)


def test_a_model_that_cannot_load_is_reported_while_the_others_serve(repository):
    state, reason = repository.get_state("script", 1)
    assert state == "UNAVAILABLE"
    assert "python" in reason.lower()
    assert str(repository.root) not in reason
    assert repository.infer_logit("steady") == 1


def test_versions_swap_under_load_and_a_broken_version_is_not_served(repository):
    directory = repository.root / "net"
    write_constant_model(directory / "1", 1)
    repository.load_model("net")
    with (
        repository.create_load("net") as load,
        repository.create_load("steady", threads=1) as steady_load,
    ):
        wait_until(lambda: load.versions)
        write_constant_model(directory / "2", 2)
        repository.request_rescan()
        wait_until(lambda: 2 in load.versions)

        (write_constant_model(directory / "3", 3) / "model.onnx").write_bytes(b"\x08")
        with pytest.raises(grpc.RpcError, match=r"cannot load net: model\.onnx"):
            repository.load_model("net")
        assert repository.get_state("net", 2) == ("READY", "")
        assert repository.server.get_http("/readyz")[0] == 200
        assert repository.server.get_metric("framelane_model_loads_total", model="net") == 3

        write_constant_model(directory / "3", 3)
        repository.load_model("net")
        wait_until(lambda: 3 in load.versions)
    assert set(load.counts) == set(steady_load.counts) == {"correct"}
    assert load.versions == {1, 2, 3}
    assert repository.server.get_metric("framelane_lanes", model="net") == 2


def test_an_unloaded_model_resets_its_gauges_and_stays_unloaded(repository):
    write_constant_model(repository.root / "spare", 5)
    repository.load_model("spare")
    assert repository.infer_logit("spare") == 5
    repository.unload_model("spare")
    write_constant_model(repository.root / "later", 6)
    repository.request_rescan()
    wait_until(lambda: repository.get_state("later", 1)[0] == "READY")
    assert repository.get_state("spare", 1) == ("UNAVAILABLE", "unloaded")
    with pytest.raises(FramelaneError, match="spare"):
        repository.infer_logit("spare")
    for gauge in ("framelane_lanes", "framelane_busy_lanes", "framelane_queued_frames"):
        assert repository.server.get_metric(gauge, model="spare") == 0


def test_several_versions_are_served_and_load_on_one_starves_no_other(repository):
    directory = write_constant_model(repository.root / "all", 0)
    (directory / "model.onnx").unlink()
    config_path = directory / "model.toml"
    config_path.write_text(f'versions = "all"\n{config_path.read_text()}')
    for version in (1, 2):
        write_constant_model(directory / str(version), version)
    repository.load_model("all")
    with repository.create_load("all", threads=8, version=1) as load:
        wait_until(lambda: load.versions)
        assert {repository.infer_logit("all") for _ in range(20)} == {2}
    assert (set(load.counts), load.versions) == ({"correct"}, {1})


def test_polling_detects_changes_and_a_restarted_device_serves_no_stale_model(tmp_path):
    write_constant_model(tmp_path / "kept", 1)
    write_constant_model(tmp_path / "net/1", 1)
    arguments = tmp_path, "--poll-seconds", 0.1, "--frontends", 1
    with Server(*arguments) as server, Client(server.address) as client:
        repository = RepositoryClient(tmp_path, server, client)
        shutil.copytree(write_constant_model(tmp_path / ".staged", 2), tmp_path / "net/2")
        wait_until(lambda: repository.infer_logit("net") == 2)

        (tmp_path / "net/2/model.onnx").write_bytes(b"\x08")
        server.wait_for_log("Cannot load version 2 of net")
        assert repository.infer_logit("net") == 2
        server.get_children("device")[0].kill()
        server.wait_for_log("must be reloaded")
        assert (repository.infer_logit("net"), repository.infer_logit("kept")) == (1, 1)


def test_an_empty_directory_is_served_only_with_polling_or_model_control(tmp_path):
    with create_server_factory() as start:
        assert "contains neither" in start(tmp_path).wait_for_startup_error()
        servers = start(tmp_path, "--poll-seconds", 0.1), start(tmp_path, "--allow-model-control")
        for server in servers:
            server.wait_for_log("Ready")
        write_constant_model(tmp_path / "late", 3)
        with Client(servers[0].address) as polled, Client(servers[1].address) as controlled:
            assert controlled.models() == []
            repository = RepositoryClient(tmp_path, servers[1], controlled)
            repository.load_model("late")
            assert repository.infer_logit("late") == 3
            assert [result.version for result in controlled.stream(DARK_IMAGES)] == [1]
            assert [model.name for model in wait_until(polled.models)] == ["late"]
