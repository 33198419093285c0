"""The plain HTTP API under /v1, called with curl and with `requests`."""

import json
import subprocess
import sys

import pytest
import requests

from framelane import Client
from tests.support.harness import Server
from tests.support.reference import create_test_image, encode_image
from tests.support.task_repository import COLOUR_LABELS, write_task_repository

JPEG = encode_image(create_test_image(64, 48))
ORIGIN = "https://app.example"
INFER = "/v1/models/colours/infer"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = "--http-port", 0, "--max-request-mib", 8, "--max-queued-frames", 300
    models = write_task_repository(tmp_path_factory.mktemp("models"))
    with Server(models, *flags, "--cors-origin", f"{ORIGIN.upper()}:443/") as server:
        yield server


@pytest.fixture
def send(server):
    def send_request(path=INFER, verb="POST", **settings):
        settings.setdefault("data", JPEG if verb == "POST" and "files" not in settings else None)
        return requests.request(verb, f"http://{server.rest_address}{path}", timeout=60, **settings)

    return send_request


@pytest.mark.parametrize("model", ["colours", "objects", "embedder", "regions", "depth"])
def test_curl_gets_the_client_s_result(server, model, tmp_path):
    (path := tmp_path / "kätzchen 1.jpg").write_bytes(JPEG)
    with Client(server.address) as client:
        expected = client.infer([JPEG], model)[0].to_dict()
    assert next(iter(expected.values()))
    url = f"http://{server.rest_address}/v1/models/{model}/infer"
    for flags, record in (
        (["--data-binary", f"@{path}"], expected),
        (["-F", f"image=@{path}"], {"file": path.name, **expected}),
    ):
        output = subprocess.check_output(["curl", "--silent", "--fail", *flags, url])
        assert json.loads(output) == {"model": model, "version": 1, "results": [record]}


def test_each_file_of_a_form_has_its_own_result_or_error(send):
    large = encode_image(create_test_image(1500, 1000), "BMP")  # It spans two parser steps.
    contents = [JPEG, b"text", b"", large, JPEG]
    response = send(files=[("image", (f"{n}.jpg", data)) for n, data in enumerate(contents)])
    results = response.json()["results"]
    assert [result.pop("file") for result in results] == [f"{n}.jpg" for n in range(5)]
    assert [set(result) for result in results[1:3]] == [{"error"}] * 2
    assert "empty" in results[2]["error"]
    for index in (0, 3, 4):
        assert [results[index]] == send(data=contents[index]).json()["results"]


def test_the_error_of_an_only_file_is_the_request_s(send):
    response = send(data=JPEG[:100])
    assert response.status_code == 400
    assert response.json()["results"] == [{"error": response.json()["error"]}]


def test_options_are_query_parameters(send):
    (result,) = send(params={"top_k": 2, "logits": "true", "version": 1}).json()["results"]
    assert (len(result["classes"]), len(result["logits"])) == (2, 3)
    (result,) = send("/v1/models/objects/infer?min_score=0.9").json()["results"]
    (default,) = send("/v1/models/objects/infer").json()["results"]
    assert result["detections"] == [d for d in default["detections"] if d["score"] > 0.9]
    assert len(result["detections"]) < len(default["detections"])
    (result,) = send("/v1/models/embedder/infer?normalise=1").json()["results"]
    assert sum(value**2 for value in result["embedding"]) == pytest.approx(1)


@pytest.mark.parametrize(
    ("path", "settings", "status", "message"),
    [
        (f"{INFER}?topk=1", {}, 400, "did you mean top_k?"),
        (f"{INFER}?top_k=1&top_k=2", {}, 400, "top_k is repeated"),
        (f"{INFER}?top_k=-1", {}, 400, "top_k is '-1'"),
        (f"{INFER}?logits=maybe", {}, 400, "logits is 'maybe'"),
        (f"{INFER}?min_score=0.5", {}, 400, "min_score is for detectors"),
        (f"{INFER}?version=2", {}, 404, "version"),
        ("/v1/models/objects/infer?min_score=nan", {}, 400, "min_score"),
        ("/v1/models/absent/infer", {}, 404, "absent"),
        ("/v1/models/negate/infer", {}, 400, "takes no images"),
        ("/v1/models?x=1", {"verb": "GET"}, 400, "unknown query parameter"),
        (INFER, {"verb": "GET"}, 405, "Not Allowed"),
        (INFER, {"data": b""}, 400, "empty"),
        (INFER, {"data": bytes(9 << 20)}, 413, "--max-request-mib"),
        (INFER, {"files": {"image": JPEG}, "data": {"top_k": 1}}, 400, "query parameters"),
        (INFER, {"files": [("image", b"x")] * 301}, 400, "--max-queued-frames"),
        (INFER, {"headers": {"Content-Type": "multipart/form-data"}}, 400, "not a valid form"),
        (INFER, {"headers": {"Content-Type": "multipart/form-data; boundary=x"}}, 400, "form"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_invalid_request_names_its_cause(send, path, settings, status, message):
    response = send(path, **settings)
    assert (response.status_code, message in response.json()["error"]) == (status, True)


def test_the_list_has_tasks_labels_and_load_errors(server, send):
    listing = send("/v1/models", "GET").json()
    models = {model.pop("name"): model for model in listing["models"]}
    assert models["regions"] == {
        "task": "segmentation",
        "accepts_images": True,
        "versions": [1],
        "labels": COLOUR_LABELS,
    }
    assert not models["negate"]["accepts_images"]
    assert [error["name"] for error in listing["load_errors"]] == ["broken"]
    assert server.address.endswith(f":{listing['grpc_port']}")


@pytest.mark.parametrize("path", [INFER, "/v2/models/colours/infer"])
@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://other.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://127.0.0.1:1", "Sec-Fetch-Site": "same-site"}, 403),
        ({"Host": "rebound.example:80"}, 403),
        ({"Host": "rebound.example", "Origin": "http://rebound.example"}, 403),
        ({"Host": "localhost.example"}, 403),
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({"Host": "[::1]:1"}, 200),
        ({"Host": "upstream"}, 200),
        ({"Host": "app.example"}, 200),
        ({"Origin": "https://proxy.example", "Sec-Fetch-Site": "same-origin"}, 200),
    ],
    ids=str,
)
def test_another_site_cannot_use_the_server(send, path, headers, status):
    response = send(path, headers=headers)
    assert response.status_code == status
    assert "Access-Control-Allow-Origin" not in response.headers


def test_a_named_origin_gets_cors_headers_even_on_errors(send):
    for verb, data, status in (("OPTIONS", None, 204), ("POST", JPEG, 200), ("POST", b"", 400)):
        response = send(INFER, verb, data=data, headers={"Origin": ORIGIN})
        assert response.status_code == status
        assert response.headers["Access-Control-Allow-Origin"] == ORIGIN
    assert send(INFER, "OPTIONS", headers={"Origin": "https://other.example"}).status_code == 403


def test_an_origin_with_a_path_or_wildcard_is_rejected():
    command = [sys.executable, "-m", "framelane", "serve", "--cors-origin", "*"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, "SCHEME://HOST" in result.stderr) == (2, True)


def test_responses_match_the_openapi_document(server, send, tmp_path, monkeypatch):
    schemathesis = pytest.importorskip("schemathesis")
    monkeypatch.chdir(tmp_path)
    url = f"http://{server.rest_address}/openapi.json"
    schema = schemathesis.openapi.from_url(url)
    schema.validate()
    for model in ("colours", "objects", "embedder", "regions", "depth"):
        response = send(f"/v1/models/{model}/infer?logits=1", files={"a": JPEG, "b": b""})
        schema["/v1/models/{model}/infer"]["POST"].validate_response(response)
    # Generated bytes are no image, so a request that matches the document may still be rejected.
    flags = ["--exclude-checks=positive_data_acceptance", "--seed=0", "--max-examples=25"]
    flags.append("--phases=coverage,fuzzing")
    (tmp_path / "schemathesis.toml").write_text('[parameters]\n"path.model" = "objects"\n')
    command = [sys.executable, "-m", "schemathesis.cli", "run", url, *flags]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, "Tested: 2" in result.stdout) == (0, True), result.stdout
