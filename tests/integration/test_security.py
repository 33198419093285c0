"""TLS and tokens on the gRPC and metrics ports, and the absence of outbound connections."""

import codecs
import contextlib
import http.client
import socket
import ssl
import threading

import grpc
import psutil
import pytest
import trustme
from cryptography.hazmat.primitives import serialization
from google.protobuf.message_factory import GetMessageClass
from grpc import StatusCode
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection_pb2

from framelane_proto.inference import inference_pb2
from framelane_proto.v1 import vision_pb2 as pb
from framelane_server.api import credentials
from framelane_server.api.metrics_server import MAX_CONNECTIONS
from framelane_server.common.config import Config
from framelane_server.common.errors import StartupError
from tests.support.harness import Server, wait_until
from tests.support.reference import create_test_image, encode_image

METHODS = [
    method
    for module in (pb, inference_pb2, health_pb2, reflection_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
]
LIST_MODELS = pb.DESCRIPTOR.services_by_name["Vision"].methods_by_name["ListModels"]


class ServerCredentials:
    """A new CA and the server's credential files, with a byte-order mark and CRLF."""

    def __init__(self, directory, token="first-secret"):
        self.authority, self.token = trustme.CA(), token
        server = self.authority.issue_cert("127.0.0.1")
        contents = {
            "tls_cert": server.cert_chain_pems[0].bytes(),
            "tls_key": server.private_key_pem.bytes(),
            "tls_client_ca": self.authority.cert_pem.bytes(),
            "token_file": f"# For the cameras\nanother\n\n {token}\n".encode(),
        }
        self.paths = {name: directory / name for name in contents}
        for name, data in contents.items():
            self.paths[name].write_bytes(codecs.BOM_UTF8 + data.replace(b"\n", b"\r\n"))

    def open_channel(self, address, client_ca):
        """`client_ca` issues the client's certificate. With None, the client has none."""
        cert = client_ca and client_ca.issue_cert("client")
        pair = (cert.private_key_pem.bytes(), cert.cert_chain_pems[0].bytes()) if cert else ()
        tls = grpc.ssl_channel_credentials(self.authority.cert_pem.bytes(), *pair)
        return grpc.secure_channel(address, tls, [("grpc.use_local_subchannel_pool", 1)])

    def get_flags(self, *names):
        return [f"--{name.replace('_', '-')}={self.paths[name]}" for name in names or self.paths]

    def create_ssl_context(self, client_ca):
        context = ssl.create_default_context()
        self.authority.configure_trust(context)
        if client_ca:
            client_ca.issue_cert("client").configure_cert(context)
        return context


def fetch_http_status(server, path, tls=None, token=None):
    """Returns the metrics port's HTTP status, or None if it closes the connection."""
    connection = (
        http.client.HTTPSConnection(server.http_address, context=tls)
        if tls
        else http.client.HTTPConnection(server.http_address)
    )
    with contextlib.closing(connection), contextlib.suppress(OSError):
        connection.request(
            "GET", path, headers={"Authorization": f"Bearer {token}"} if token else {}
        )
        with connection.getresponse() as response:
            assert (b"framelane_ready" in response.read()) == (
                (path, response.status) == ("/metrics", 200)
            )
            assert ("WWW-Authenticate" in response.headers) == (response.status == 401)
            return response.status


def fetch_grpc_status(channel, method, authorisation=None):
    path = f"/{method.containing_service.full_name}/{method.name}"
    metadata = [("authorization", authorisation)] if authorisation is not None else []
    request = GetMessageClass(method.input_type)().SerializeToString()
    call = channel.stream_stream(path)(iter([request]), metadata=metadata, timeout=20)
    try:
        next(call, None) if method.name == "Watch" else list(call)
    except grpc.RpcError as error:
        return error.code()
    call.cancel()
    return StatusCode.OK


@pytest.fixture(scope="module")
def secure_server(tiny, tmp_path_factory):
    secrets = ServerCredentials(tmp_path_factory.mktemp("secrets"))
    with Server(tiny, *secrets.get_flags(), "--log-level", "debug") as server:
        server.secrets = secrets
        yield server
        assert "-secret" not in server.log
        assert "Handshake failed" not in server.log


def test_every_call_but_the_probes_needs_a_token(secure_server):
    secrets = secure_server.secrets
    with secrets.open_channel(secure_server.address, secrets.authority) as channel:
        public_methods = {
            each.name
            for each in METHODS
            if fetch_grpc_status(channel, each) != StatusCode.UNAUTHENTICATED
        }
        assert public_methods == {"ServerLive", "ServerReady", "Check", "Watch"}
        for method in METHODS:
            assert (
                fetch_grpc_status(channel, method, f"Bearer {secrets.token}")
                != StatusCode.UNAUTHENTICATED
            )
        assert fetch_grpc_status(channel, LIST_MODELS, "bearer another") == StatusCode.OK
        for invalid_value in ("", "Bearer", "Bearer ", "another", "Basic another", "Bearer anothe"):
            assert (
                fetch_grpc_status(channel, LIST_MODELS, invalid_value) == StatusCode.UNAUTHENTICATED
            )
        assert (
            fetch_grpc_status(channel, LIST_MODELS, "Bearer # For the cameras")
            == StatusCode.UNAUTHENTICATED
        )
    assert secure_server.get_http("/readyz")[0] == 200


def test_a_client_needs_tls_and_a_certificate_from_the_authority(secure_server):
    assert (
        fetch_grpc_status(secure_server.open_channel(), LIST_MODELS, "Bearer another")
        == StatusCode.UNAVAILABLE
    )
    for client_ca in (None, trustme.CA()):
        with secure_server.secrets.open_channel(secure_server.address, client_ca) as channel:
            assert (
                fetch_grpc_status(channel, LIST_MODELS, "Bearer another") == StatusCode.UNAVAILABLE
            )


def test_a_scrape_needs_every_credential_and_a_probe_needs_none(secure_server):
    secrets = secure_server.secrets
    tls = secrets.create_ssl_context(secrets.authority)
    assert fetch_http_status(secure_server, "/metrics", tls, secrets.token) == 200
    for invalid_value in (None, "anothe", "é"):
        assert fetch_http_status(secure_server, "/metrics", tls, invalid_value) == 401
    assert fetch_http_status(secure_server, "/metrics", None, secrets.token) == 403
    for client_ca in (None, trustme.CA()):
        assert (
            fetch_http_status(
                secure_server, "/metrics", secrets.create_ssl_context(client_ca), secrets.token
            )
            is None
        )
    for probe in ("/livez", "/readyz"):
        assert [
            fetch_http_status(secure_server, probe),
            fetch_http_status(secure_server, probe, tls),
        ] == [
            200,
            200,
        ]


def test_stalled_handshakes_block_no_probe_or_scrape(secure_server):
    secrets, (host, port) = secure_server.secrets, secure_server.http_address.split(":")
    supervisor = psutil.Process(secure_server.process.pid)
    thread_count = supervisor.num_threads()
    with contextlib.ExitStack() as connections:
        for _ in range(2 * MAX_CONNECTIONS):
            connections.enter_context(socket.create_connection((host, port))).sendall(b"\x16\x03")
        assert fetch_http_status(secure_server, "/livez") == 200
        assert (
            fetch_http_status(
                secure_server, "/metrics", secrets.create_ssl_context(secrets.authority), "another"
            )
            == 200
        )
        assert supervisor.num_threads() < thread_count + 1.5 * MAX_CONNECTIONS


@pytest.mark.parametrize(
    ("files", "flags", "plaintext", "with_token", "with_tls"),
    [
        (["token_file"], [], 401, 200, None),
        (["tls_cert", "tls_key"], [], 403, 403, 200),
        ([], ["--public-metrics"], 200, 200, None),
    ],
    ids=["tokens", "tls", "public"],
)
def test_a_scrape_needs_only_the_configured_credentials(
    tiny, tmp_path, files, flags, plaintext, with_token, with_tls
):
    secrets = ServerCredentials(tmp_path)
    with Server(tiny, *secrets.get_flags(*files), *flags) as server:
        assert fetch_http_status(server, "/metrics") == plaintext
        assert fetch_http_status(server, "/metrics", token=secrets.token) == with_token
        assert fetch_http_status(server, "/metrics", secrets.create_ssl_context(None)) == with_tls
        with secrets.open_channel(server.address, None) as channel:
            is_open = fetch_grpc_status(channel, LIST_MODELS) == StatusCode.OK
        assert is_open == (with_tls == 200)


def test_replaced_files_take_effect_and_partially_replaced_ones_do_not(secure_server):
    def can_call(secrets):
        with secrets.open_channel(secure_server.address, secrets.authority) as channel:
            return (
                fetch_grpc_status(channel, LIST_MODELS, f"Bearer {secrets.token}") == StatusCode.OK
            )

    old = secure_server.secrets
    old.paths["tls_key"].write_bytes(trustme.CA().private_key_pem.bytes())
    while "The previous files stay in use" not in secure_server.log:
        assert can_call(old)

    with old.open_channel(secure_server.address, old.authority) as connected:
        assert fetch_grpc_status(connected, LIST_MODELS, f"Bearer {old.token}") == StatusCode.OK
        new = secure_server.secrets = ServerCredentials(
            old.paths["tls_key"].parent, "second-secret"
        )
        wait_until(lambda: can_call(new))
        assert (
            fetch_grpc_status(connected, LIST_MODELS, f"Bearer {old.token}")
            == StatusCode.UNAUTHENTICATED
        )
        assert fetch_grpc_status(connected, LIST_MODELS, f"Bearer {new.token}") == StatusCode.OK
    tls = new.create_ssl_context(new.authority)
    wait_until(lambda: fetch_http_status(secure_server, "/metrics", tls, new.token) == 200)
    assert fetch_http_status(secure_server, "/metrics", tls, old.token) == 401
    assert (
        fetch_http_status(
            secure_server, "/metrics", new.create_ssl_context(old.authority), new.token
        )
        is None
    )
    old.token = new.token
    assert not can_call(old)


def test_emptying_the_token_file_revokes_every_token(tmp_path, monkeypatch):
    monkeypatch.setattr(credentials, "_RELOAD_INTERVAL_SECONDS", -1)
    path = tmp_path / "tokens"
    path.write_text("one")
    server_credentials = credentials.Credentials(Config(token_file=path))
    for text, allowed in (("one", True), ("", False), ("one", True)):
        path.write_text(text)
        assert server_credentials.is_authorised("Bearer one") == allowed


def test_the_context_for_rest_reloads_its_files(tmp_path, monkeypatch):
    monkeypatch.setattr(credentials, "_RELOAD_INTERVAL_SECONDS", -1)
    old = ServerCredentials(tmp_path)
    context = credentials.Credentials(Config(**old.paths)).create_ssl_context()
    new = ServerCredentials(tmp_path)

    def serve_connection(connection):
        with (
            contextlib.suppress(ssl.SSLError),
            context.wrap_socket(connection, server_side=True) as tls,
        ):
            tls.sendall(b"in")

    def is_accepted(client_ca):
        client_context = new.create_ssl_context(client_ca)
        client_socket, server_socket = socket.socketpair()
        thread = threading.Thread(target=serve_connection, args=(server_socket,))
        thread.start()
        try:
            with client_context.wrap_socket(client_socket, server_hostname="127.0.0.1") as tls:
                return tls.recv(2) == b"in"
        except OSError:
            return False
        finally:
            thread.join()

    assert (is_accepted(new.authority), is_accepted(old.authority)) == (True, False)


def encrypt_key(key):
    return serialization.load_pem_private_key(key, None).private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.PKCS8,
        serialization.BestAvailableEncryption(b"passphrase"),
    )


KEY = trustme.CA().private_key_pem.bytes()


@pytest.mark.parametrize(
    ("name", "contents", "pattern"),
    [
        ("tls_key", "unset", "TLS needs both --tls-cert and --tls-key"),
        ("tls_cert", "absent", "cannot read --tls-cert .*: No such file"),
        ("tls_cert", KEY, "--tls-cert contains no certificate"),
        ("tls_key", b"0\x82", "--tls-key contains no private key"),
        ("tls_key", KEY, "--tls-key does not match --tls-cert"),
        ("tls_key", encrypt_key(KEY), "--tls-key is encrypted"),
        ("tls_client_ca", b"", "--tls-client-ca contains no certificate"),
        ("token_file", b"# None yet\n", "--token-file contains no token"),
        ("token_file", b"one\nBearer secret-token\n", "line 2 of --token-file is not a token"),
        ("token_file", "secret-token".encode("utf-16"), "is in UTF-16"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_error_for_an_invalid_file_names_its_flag(tmp_path, name, contents, pattern):
    paths = ServerCredentials(tmp_path).paths
    paths[name].unlink()
    if contents == "unset":
        del paths[name]
    elif contents != "absent":
        paths[name].write_bytes(contents)
    with pytest.raises(StartupError, match=pattern) as raised:
        credentials.Credentials(Config(**paths))
    assert "secret-token" not in str(raised.value)


_AUDIT_HOOK_SOURCE = """
import sys

def log_event(event, arguments):
    if event in ("socket.connect", "socket.sendto", "socket.gethostbyname", "urllib.Request"):
        print("Outbound:", event, arguments, file=sys.stderr, flush=True)

sys.addaudithook(log_event)
print("Watching", file=sys.stderr, flush=True)
"""


def test_the_server_opens_no_connection_for_any_input(tiny, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(_AUDIT_HOOK_SOURCE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        # A connection from native code to a proxy or a model hub would also reach the listener.
        env = dict.fromkeys(("http_proxy", "https_proxy", "grpc_proxy", "HF_ENDPOINT"), url)
        flags = "--frontends", 1, "--allow-model-control", "--allow-shared-memory"
        with Server(tiny, *flags, env=env) as server:
            svg = f'<svg xmlns="http://www.w3.org/2000/svg"><image href="{url}"/></svg>'
            files = encode_image(create_test_image(64, 48)), url.encode(), svg.encode()
            images = [pb.Image(encoded=file) for file in files]
            results = server.create_vision_stub().Infer(pb.InferRequest(images=images)).results
            assert [result.HasField("error") for result in results] == [False, True, True]
            load = server.open_channel().unary_unary(
                "/inference.GRPCInferenceService/RepositoryModelLoad"
            )
            for name in (url, "hf://owner/name", "../tiny", str(tiny)):
                request = inference_pb2.RepositoryModelLoadRequest(model_name=name)
                assert load.future(request.SerializeToString()).code() == StatusCode.NOT_FOUND

            processes = [psutil.Process(server.process.pid), *server.get_children()]
            sockets = [each for process in processes for each in process.net_connections("inet")]
            listening = {each.laddr.port for each in sockets if each.status == psutil.CONN_LISTEN}
            assert {each.laddr.port for each in sockets} == listening
            assert server.log.count("Watching") >= len(processes)
            assert "Outbound" not in server.log
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
