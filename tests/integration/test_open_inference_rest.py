"""The Open Inference REST API. tests/compat compares it with Triton, using Triton's clients."""

import base64
import contextlib
import copy
import gzip
import http.client
import json
import socket
import ssl
import subprocess
import sys
import time
import zlib

import numpy as np
import pytest
import trustme
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.compat import cases
from tests.compat.repository import write_colours_model, write_repository
from tests.support.harness import Server, wait_until
from tests.support.inference_calls import (
    build_image_case,
    build_input,
    build_output,
    build_rest_request,
    create_solid_png,
    send_http_request,
)

GREEN = create_solid_png((10, 200, 30))
COLOURS, SUMS = "/v2/models/colours/infer", "/v2/models/sums/infer"
MIB = 1 << 20


@pytest.fixture(scope="module")
def rest_server(tmp_path_factory):
    root = write_repository(tmp_path_factory.mktemp("repository"))
    limits = "--max-request-mib", 20, "--max-queued-mib", 30, "--max-connection-seconds", 0.2
    with Server(root, "--http-port", 0, "--allow-shared-memory", *limits) as server:
        yield server


@pytest.fixture(scope="module")
def address(rest_server):
    return rest_server.rest_address


def get_output_data(response):
    assert response.status == 200, response.body
    return {output["name"]: output["data"] for output in response.json["outputs"]}


def open_socket(address):
    host, port = address.rsplit(":", 1)
    return socket.create_connection((host, int(port)), timeout=60)


def test_an_image_file_may_be_the_entire_body(address):
    curl_headers = {"Content-Type": "application/x-www-form-urlencoded"}
    response = send_http_request(address, COLOURS, GREEN, curl_headers)
    assert get_output_data(response) == {"CLASSES": [1, 2, 0], "SCORES": [200, 30, 10]}
    assert get_output_data(send_http_request(address, f"{COLOURS}?top_k=1", GREEN)) == {
        "CLASSES": [1],
        "SCORES": [200],
    }
    response = send_http_request(address, f"{COLOURS}?classification=1", GREEN)
    assert get_output_data(response) == {"SCORES": ["200.000000:1:green"]}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_images_in_json_are_base64(address, encoding):
    image = build_input("IMAGE", "BYTES", [2, 1], data=[[base64.encodebytes(GREEN).decode()]] * 2)
    text = json.dumps({"id": "request-1", "inputs": [image]}, indent=2).replace("\n", "\r\n")
    response = send_http_request(address, COLOURS, f"\r\n{text}\r\n".encode(encoding))
    assert get_output_data(response)["CLASSES"] == [1, 2, 0] * 2
    assert response.json["id"] == "request-1"


def test_binary_data_and_compression_work_in_both_directions(address):
    outputs = [build_output("CLASSES", binary_data=True), build_output("SCORES")]
    path, body, headers = build_rest_request(build_image_case("colours", [GREEN], outputs=outputs))
    headers |= {"Content-Encoding": "gzip", "Accept-Encoding": "gzip"}
    response = send_http_request(address, path, gzip.compress(body), headers)
    response = response._replace(body=gzip.decompress(response.body))
    classes, scores = response.json["outputs"]
    assert (classes["parameters"], scores["data"]) == ({"binary_data_size": 12}, [200, 30, 10])
    assert np.frombuffer(response.body[response.json_length :], "i4").tolist() == [1, 2, 0]


@pytest.mark.parametrize(
    ("encoding", "compress"),
    [
        ("identity", bytes),
        ("GZIP", gzip.compress),
        ("gzip", lambda data: gzip.compress(data[: MIB // 4]) + gzip.compress(data[MIB // 4 :])),
        ("deflate", zlib.compress),
        ("deflate", lambda data: zlib.compress(data, wbits=-15)),
    ],
    ids=["identity", "gzip", "two gzip members", "deflate", "raw deflate"],
)
def test_large_compressed_bodies_are_exact_in_both_directions(address, encoding, compress):
    x = np.random.default_rng(0).integers(1, 4, (MIB // 4, 3)).astype("f4")
    headers = {"Content-Encoding": encoding, "Accept-Encoding": "gzip"}
    headers["Inference-Header-Content-Length"] = 0
    response = send_http_request(address, "/v2/models/negate/infer", compress(x.tobytes()), headers)
    assert response.status == 200, response.body
    assert gzip.decompress(response.body)[response.json_length :] == (-x).tobytes()


def test_large_json_is_exact(address):
    x = np.random.default_rng(0).normal(size=(20_000, 3)).astype("f4")
    body = {"inputs": [build_input("X", "FP32", x.shape, data=x.tolist())]}
    assert (
        get_output_data(send_http_request(address, "/v2/models/negate/infer", body))["Y"]
        == (-x).ravel().tolist()
    )


def test_other_responses_match_tritons_format(address):
    assert send_http_request(address, "/v2/health/ready").json == {"ready": True}
    assert send_http_request(address, "/v2/models/sums/versions/3/ready").status == 400
    assert send_http_request(address, "/v2/models/sums").json["inputs"][0] == build_input(
        "A", "FP32", [-1, 4]
    )
    config = send_http_request(address, "/v2/models/sums/versions/1/config").json
    assert (config["input"][1]["data_type"], config["input"][1]["dims"]) == ("TYPE_INT32", [4])
    index = send_http_request(address, "/v2/repository/index", b"").json
    assert {"name": "sums", "version": "2", "state": "READY"} in index
    assert (
        send_http_request(address, "/v2/models/stats").json["model_stats"][-1]["inference_count"]
        == 0
    )
    assert send_http_request(address, "/v2/systemsharedmemory/status").json == []


OVERSIZED_GZIP_REQUEST = COLOURS, gzip.compress(bytes(200 * MIB), 1), {"Content-Encoding": "gzip"}
HANDLE = {"raw_handle": {"b64": base64.b64encode(bytes(64)).decode()}, "byte_size": 8}


@pytest.mark.parametrize(
    ("arguments", "status", "expected_text"),
    [
        (["/v2/other"], 404, "Not Found"),
        ([COLOURS], 405, "Method Not Allowed"),
        (["/v2/models/other/infer", GREEN], 404, "there are: "),
        (["/v2/models/..%2Fsums"], 404, "no model is named '../sums'"),
        (["/v2/repository/models/sums/unload", b""], 403, "--allow-model-control"),
        (["/v2/cudasharedmemory/region/frames/register", HANDLE], 400, "GPU"),
        (["/v2/logging"], 501, "--log-level"),
        ([COLOURS, b""], 400, "empty"),
        ([COLOURS, b"some text"], 400, "not an image"),
        ([f"{COLOURS}?top_k=many", GREEN], 400, "must be an integer"),
        ([f"{COLOURS}?topk=1", GREEN], 400, "unknown query parameter 'topk'"),
        ([f"{SUMS}?topk=1", cases.build_json_case()[1]], 400, "classification, min_score"),
        (["/v2/models/stats?version=1"], 400, "this path accepts none"),
        ([f"{COLOURS}?top_k=1&top_k=2", GREEN], 400, "top_k is repeated"),
        ([f"{COLOURS}?classification=0", GREEN], 400, "at least 1"),
        (
            [f"{SUMS}?priority=1", cases.build_json_case(parameters={"priority": 2})[1]],
            400,
            "in both",
        ),
        (
            [f"{SUMS}?classification=1", cases.build_json_case(outputs=[build_output("SUM")])[1]],
            400,
            "combined",
        ),
        ([COLOURS, GREEN, {"Content-Encoding": "br"}], 400, "gzip or deflate, not 'br'"),
        ([COLOURS, gzip.compress(GREEN)[:-4], {"Content-Encoding": "gzip"}], 400, "truncated"),
        ([f"{COLOURS}?timeout=1", GREEN], 504, "deadline"),
        ([COLOURS, {"inputs": [build_input("IMAGE", "BYTES", [1, 1], data=["é"])]}], 400, "Base64"),
        ([COLOURS, b"--a", {"Content-Type": "multipart/form-data"}], 400, "--data-binary"),
        ([SUMS, GREEN], 400, "must be JSON"),
        ([SUMS, b"[" * 100_000], 400, "not valid JSON"),
        ([SUMS, b"[" + b"0," * 2**23], 400, "as binary data"),
        (cases.REST_INFERENCES["integer out of range"], 400, "not an array of INT32"),
        (cases.REST_INFERENCES["floats for integers"], 400, "not an array of INT32"),
        (cases.REST_INFERENCES["broken gzip"], 400, "Content-Encoding"),
        (cases.REST_INFERENCES["binary left over"], 400, "belong to no input"),
        ([COLOURS, b"", {"Content-Length": 21 * MIB}], 413, "--max-request-mib"),
        (OVERSIZED_GZIP_REQUEST, 413, "--max-request-mib"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_rejection_is_json_with_the_reason(address, arguments, status, expected_text):
    response = send_http_request(address, *arguments)
    assert response.status == status
    assert expected_text in response.json["error"]


def test_bodies_in_transit_are_bounded_and_released(address):
    head = f"POST {COLOURS} HTTP/1.1\r\nHost: test\r\nContent-Length: {20 * MIB}\r\n\r\n".encode()
    large = GREEN.ljust(12 * MIB, b"\0")
    with open_socket(address) as stalled:
        stalled.sendall(head + bytes(19 * MIB))
        wait_until(lambda: send_http_request(address, COLOURS, large).status == 429)
        assert send_http_request(address, COLOURS, GREEN).status == 200
    wait_until(lambda: send_http_request(address, COLOURS, large).status == 200)


def test_a_non_http_request_is_rejected_without_a_traceback(rest_server):
    with open_socket(rest_server.rest_address) as connection:
        connection.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        assert b" 400 " in connection.recv(100)
    assert "Traceback" not in rest_server.log


def test_an_old_connection_is_closed_after_its_response(address):
    with contextlib.closing(http.client.HTTPConnection(address)) as client:
        for is_expired in (False, True):
            time.sleep(0.3 * is_expired)
            client.request("GET", "/v2")
            with client.getresponse() as response:
                assert (response.status, response.will_close) == (200, is_expired)
                response.read()


STRINGS = st.sampled_from(
    "BYTES UINT8 FP16 BF16 BOOL IMAGE A SUM SCORES data name shape parameters contents "  # noqa: SIM905
    "classification binary_data binary_data_size shared_memory_region priority timeout top_k "
    "min_score \ud800".split()
)
NUMBERS = st.sampled_from([-1, 0, 1, 2, 2**31, 2**63, 2**64, 10**400]) | st.floats()
JSON = st.recursive(
    st.none() | st.booleans() | NUMBERS | STRINGS,
    lambda child: st.lists(child, max_size=3) | st.dictionaries(STRINGS, child, max_size=3),
    max_leaves=5,
)
IMAGE = build_input(
    "IMAGE", "BYTES", [1, 1], data=[base64.b64encode(GREEN).decode()], parameters={}
)
VALID_REQUESTS = [
    cases.build_json_case(
        id="a", outputs=[build_output("SUM", classification=1)], parameters={"priority": 1}
    ),
    (COLOURS, {"inputs": [IMAGE], "outputs": [build_output("SCORES")], "parameters": {"top_k": 1}}),
    ("/v2/cudasharedmemory/region/frames/register", HANDLE | {"device_id": 0}),
    ("/v2/repository/index", {"ready": True}),
]


def iterate_entries(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from iterate_entries(value[key])


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(st.sampled_from(VALID_REQUESTS), st.data())
def test_no_json_causes_an_internal_error(address, valid_request, data):
    path, body = copy.deepcopy(valid_request)
    parent, key = data.draw(st.sampled_from(list(iterate_entries(body))))
    if isinstance(parent, dict):
        key = data.draw(st.just(key) | STRINGS)
    parent[key] = data.draw(JSON)
    response = send_http_request(address, path, body)
    assert response.status in (200, 400, 404, 504), response.body


def test_a_body_that_is_too_large_is_not_counted_as_an_internal_error(rest_server):
    assert (
        send_http_request(
            rest_server.rest_address, COLOURS, b"", {"Content-Length": 21 * MIB}
        ).status
        == 413
    )
    assert not rest_server.get_metric("framelane_requests_total", status="INTERNAL")


def test_tls_and_tokens_protect_everything_except_the_probes(tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    pem = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem
    pem.write_to_path(tmp_path / "server.pem")
    (tmp_path / "tokens").write_text("secret\n")
    flags = ["--tls-cert", tmp_path / "server.pem", "--tls-key", tmp_path / "server.pem"]
    flags += ["--tls-client-ca", tmp_path / "ca.pem", "--token-file", tmp_path / "tokens"]
    with Server(write_colours_model(tmp_path / "colours"), "--http-port", 0, *flags) as server:
        address, tls = server.rest_address, ssl.create_default_context(cafile=tmp_path / "ca.pem")
        for context in (None, tls):
            with pytest.raises((OSError, http.client.HTTPException)):
                send_http_request(address, "/v2/health/live", tls=context)
        authority.issue_cert("client").configure_cert(tls)
        assert send_http_request(address, "/v2/health/ready", tls=tls).status == 200
        for token, status in (("", 401), ("Bearer other", 401), ("Bearer secret", 200)):
            headers = {"Authorization": token}
            assert send_http_request(address, COLOURS, GREEN, headers, tls).status == status
            assert (
                send_http_request(address, "/v2/models/colours", None, headers, tls).status
                == status
            )


def test_a_request_that_was_accepted_completes_after_sigterm(tmp_path):
    with Server(
        write_colours_model(tmp_path / "colours"), "--http-port", 0, "--frontends", 1
    ) as server:
        with open_socket(address := server.rest_address) as connection:
            head = f"POST {COLOURS} HTTP/1.1\r\nHost: test\r\nContent-Length: {len(GREEN)}\r\n"
            connection.sendall(f"{head}Expect: 100-continue\r\n\r\n".encode())
            assert b" 100 " in connection.recv(100)
            server.process.terminate()

            def is_port_closed():
                with contextlib.suppress(ConnectionError):
                    open_socket(address).close()
                    return False
                return True

            wait_until(is_port_closed)
            connection.sendall(GREEN)
            assert b" 200 " in connection.recv(100)
        assert server.process.wait(40) == 0


def test_a_request_on_an_open_connection_completes_while_the_server_stops(tmp_path):
    def send_request_head(connection):
        head = f"POST {COLOURS} HTTP/1.1\r\nHost: test\r\nContent-Length: {len(GREEN)}\r\n"
        connection.sendall(f"{head}Expect: 100-continue\r\n\r\n".encode())
        assert b" 100 " in connection.recv(100)

    with Server(write_colours_model(tmp_path / "colours"), "--http-port", 0) as server:
        with open_socket(server.rest_address) as late, open_socket(server.rest_address) as early:
            send_request_head(early)
            server.process.terminate()
            server.wait_for_log("Stopping")
            time.sleep(0.2)
            send_request_head(late)
            for connection in early, late:
                connection.sendall(GREEN)
                assert b" 200 " in connection.recv(100)
                time.sleep(0.2)
        assert server.process.wait(40) == 0


def test_the_front_end_imports_rest_only_if_it_is_used():
    code = "import sys, framelane_server.processes.frontend; sys.exit('aiohttp' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
