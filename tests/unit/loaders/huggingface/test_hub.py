"""The real hub client against a mock hub on the loopback interface."""

import functools
import hashlib
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub
import pytest

from framelane_server.common.errors import ModelError
from framelane_server.loaders.loader import load_model
from framelane_server.loaders.sources import parse_source
from tests.support.model_directories import write_published_vit, write_tiny_resnet

COMMIT = "c0ffee" + "0" * 34


class HubRequestHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_headers()

    def do_GET(self):
        self.wfile.write(self.send_headers())

    def send_headers(self):
        self.server.requests.append((self.command, self.path))
        _, _, repository, _, revision, filename = self.path.split("/", 5)
        path = self.server.directory / filename
        error, body = None, b""
        if repository != "tiny":
            error = "GatedRepo" if repository == "gated" else "RepoNotFound"
        elif revision not in ("main", "v1", COMMIT):
            error = "RevisionNotFound"
        elif not path.exists():
            error = "EntryNotFound"
        else:
            body = path.read_bytes()
        self.send_response(404 if error else 200)
        self.send_header("X-Error-Code", error or "")
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", len(body))
        self.end_headers()
        return body

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), HubRequestHandler) as server:
        server.directory = write_tiny_resnet(tmp_path / "repository")
        server.requests = []
        download = functools.partial(
            huggingface_hub.hf_hub_download,
            endpoint=f"http://127.0.0.1:{server.server_port}",
            token=False,
        )
        monkeypatch.setattr("framelane_server.loaders.huggingface.hub.hf_hub_download", download)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", False)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def load_location(text):
    return load_model(parse_source(text))


def list_downloads(hub):
    return [path.partition("/resolve/")[2] for method, path in hub.requests if method == "GET"]


@pytest.mark.parametrize("revision", ["main", "v1", COMMIT])
def test_three_files_come_from_one_commit_and_then_from_the_cache(hub, revision):
    model = load_location(f"hf://owner/tiny@{revision}")
    assert model.network == load_location(str(hub.directory)).network
    assert list_downloads(hub) == [
        f"{revision}/config.json",
        f"{COMMIT}/preprocessor_config.json",
        f"{COMMIT}/model.safetensors",
    ]
    assert huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY

    hub.requests.clear()
    assert load_location(f"hf://owner/tiny@{revision}").network == model.network
    assert hub.requests == []


@pytest.mark.parametrize("external", [False, True])
def test_a_published_graph_is_downloaded_instead_of_the_weights(hub, external):
    write_published_vit(hub.directory, "onnx/model.onnx", external=external)
    model = load_location("hf://owner/tiny")
    assert model.network == load_location(str(hub.directory)).network
    files = ["preprocessor_config.json", "onnx/model.onnx", *["onnx/model.onnx_data"] * external]
    assert list_downloads(hub) == ["main/config.json", *(f"{COMMIT}/{file}" for file in files)]

    hub.requests.clear()
    assert load_location("hf://owner/tiny").network == model.network
    assert hub.requests == []


def test_a_cached_export_sends_no_request(hub, tmp_path, monkeypatch):
    graph = (write_published_vit(hub.directory) / "model.onnx").read_bytes()
    (hub.directory / "model.onnx").unlink()
    monkeypatch.setattr(
        "framelane_server.loaders.huggingface.export.OnnxExport._run_exporter", lambda _: graph
    )
    source = parse_source("hf://owner/tiny")
    model = load_model(source, tmp_path)

    # With some mirrors, the client cannot cache the absence of a file.
    shutil.rmtree(tmp_path / "cache" / "models--owner--tiny" / ".no_exist")
    hub.requests.clear()
    assert load_model(source, tmp_path).network == model.network
    assert hub.requests == []


def test_an_unsupported_model_is_rejected_before_its_weights_are_fetched(hub):
    write_tiny_resnet(hub.directory, architectures=["SamForMasks"])
    with pytest.raises(ModelError, match=r"SamForMasks.*not an image classifier"):
        load_location("hf://owner/tiny")
    assert list_downloads(hub) == ["main/config.json"]


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("hf://owner/absent", "the hub has no such repository"),
        ("hf://owner/gated", "the repository is gated"),
        ("hf://owner/tiny@v2", "the repository has no revision 'v2'"),
        ("hf://owner/tiny", "model.safetensors is missing"),
        ("hf://owner/a--b", ".*a--b"),
    ],
)
def test_hub_errors_are_reported_in_one_line(hub, location, message):
    (hub.directory / "model.safetensors").unlink()
    with pytest.raises(ModelError, match=f"^{location}: {message}[^\n]*$"):
        load_location(location)


@pytest.mark.parametrize("setting", ["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"])
@pytest.mark.parametrize("seconds", [2_147_484, 10**12])
def test_a_timeout_above_the_system_limit_is_clamped(hub, monkeypatch, setting, seconds):
    monkeypatch.setattr(huggingface_hub.constants, setting, seconds)
    assert load_location("hf://owner/tiny").network == load_location(str(hub.directory)).network


def test_offline_with_an_empty_cache(hub, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ModelError, match="not in the cache and the hub cannot be reached"):
        load_location("hf://owner/tiny")
