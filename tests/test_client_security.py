"""TLS, mutual TLS and tokens, from both clients and the command."""

import socket

import grpc
import pytest
import trustme

from framelane import TLS, Client, FramelaneError
from framelane.security import is_local
from tests.support.clients import CLIENT_CLASSES, SAMPLE_IMAGES, encode_png, run_cli
from tests.support.harness import Server

TOKEN = "a-secret-token"


@pytest.fixture(scope="module")
def secrets_directory(tmp_path_factory):
    directory, authority = tmp_path_factory.mktemp("secrets"), trustme.CA()
    authority.cert_pem.write_to_path(directory / "ca")
    for role in ("server", "client"):
        certificate = authority.issue_cert(f"{role}.test")
        certificate.cert_chain_pems[0].write_to_path(directory / f"{role}.pem")
        certificate.private_key_pem.write_to_path(directory / f"{role}.key")
    (directory / "token").write_text(f"{TOKEN}\n")
    return directory


@pytest.fixture(scope="module")
def address(tiny, secrets_directory):
    arguments = [
        "--tls-cert",
        secrets_directory / "server.pem",
        "--tls-key",
        secrets_directory / "server.key",
    ]
    arguments += [
        "--tls-client-ca",
        secrets_directory / "ca",
        "--token-file",
        secrets_directory / "token",
    ]
    with Server(tiny, *arguments) as server:
        yield server.address


def create_tls(secrets_directory, **overrides):
    paths = {
        "ca": secrets_directory / "ca",
        "cert": secrets_directory / "client.pem",
        "key": secrets_directory / "client.key",
    }
    return TLS(**paths | {"server_name": "server.test"} | overrides)


@pytest.mark.parametrize("client_class", CLIENT_CLASSES)
def test_every_call_carries_the_certificate_and_token(address, secrets_directory, client_class):
    with client_class(address, tls=create_tls(secrets_directory), token=f"{TOKEN}\n") as client:
        results = [*client.infer([SAMPLE_IMAGES[0]] * 40), *client.stream(SAMPLE_IMAGES)]
        assert [result.error for result in results] == [None] * 47
        assert [model.name for model in client.models()] == ["tiny"]


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        (None, "may require TLS"),
        ({"ca": None}, "not trusted"),
        ({"server_name": None}, "not trusted"),
        ({"cert": None, "key": None}, "client certificate"),
    ],
)
def test_a_failed_handshake_names_its_cause(
    address, secrets_directory, overrides, expected_message
):
    tls = False if overrides is None else create_tls(secrets_directory, **overrides)
    with (
        Client(address, tls=tls, token=TOKEN) as client,
        pytest.raises(FramelaneError, match=expected_message),
    ):
        client.models(timeout=20)


def test_tls_to_a_plaintext_server_names_its_cause(server):
    with (
        Client(server.address, tls=True) as client,
        pytest.raises(FramelaneError, match="not use TLS"),
    ):
        client.models(timeout=20)


def test_an_invalid_token_is_rejected_and_not_shown(address, secrets_directory):
    with Client(address, tls=create_tls(secrets_directory), token="wrong-token") as client:
        with pytest.raises(FramelaneError) as caught:
            client.models()
        assert "wrong-token" not in f"{caught.value!r} {client!r}"
    assert caught.value.code == grpc.StatusCode.UNAUTHENTICATED


def test_the_command_reads_credentials_from_files(address, secrets_directory, tmp_path):
    (tmp_path / "token").write_bytes(f"\ufeff# Cameras\r\n{TOKEN}\r\n\r\n".encode())
    (tmp_path / "a.png").write_bytes(encode_png(SAMPLE_IMAGES[0]))
    flags = [
        "--server",
        address,
        "--ca-cert",
        secrets_directory / "ca",
        "--token-file",
        tmp_path / "token",
    ]
    flags += [
        "--client-cert",
        secrets_directory / "client.pem",
        "--client-key",
        secrets_directory / "client.key",
    ]
    untrusted = run_cli("models", *flags)
    assert (untrusted.returncode, untrusted.stderr.count("\n")) == (1, 1)
    load_flags = "--rate=10", "--seconds=0.2", "--warm-up-seconds=0", "--connections=1"
    process = run_cli(
        "bench", tmp_path / "a.png", *load_flags, *flags, "--server-name", "server.test"
    )
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize("token", ["", "two words", "é", "a\nb"])
def test_a_malformed_token_is_rejected_without_being_quoted(server, token):
    with pytest.raises(ValueError, match=r"^the token must be printable ASCII without spaces$"):
        Client(server.address, token=token)


def test_a_key_passed_instead_of_its_path_is_not_quoted(server, secrets_directory):
    with pytest.raises(
        ValueError, match=r"^expected the path of the private key, got its contents$"
    ):
        Client(
            server.address,
            tls=create_tls(secrets_directory, key=(secrets_directory / "client.key").read_text()),
        )


def test_a_token_is_sent_in_plain_text_only_to_localhost():
    """No call is made, so no name is resolved and no connection is opened."""
    with pytest.raises(ValueError, match="plain text") as caught:
        Client("server.test:8001", token=TOKEN)
    assert TOKEN not in str(caught.value)
    Client("server.test:8001", token=TOKEN, plain_text_token=True).close()
    local_targets = [
        "localhost",
        "127.0.0.9:1",
        "[::1]:1",
        "dns:///localhost:1",
        "ipv4:127.0.0.1:1,127.0.0.2:1",
    ]
    remote_targets = ["localhost.test:1", "127.0.0.1.test:1", "dns://127.0.0.1:53/localhost:1"]
    remote_targets += ["ipv4:127.0.0.1:1,192.0.2.1:1", "[2001:db8::1]:1", "dns:localhost.test"]
    assert [
        target for target in local_targets + remote_targets if is_local(target)
    ] == local_targets


def test_localhost_connections_bypass_the_proxy(server, monkeypatch):
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        monkeypatch.setenv("grpc_proxy", f"http://127.0.0.1:{closed_port.getsockname()[1]}")
        for name in ("no_proxy", "no_grpc_proxy"):
            monkeypatch.delenv(name, raising=False)
        with Client(server.address, token=TOKEN) as client:
            assert len(client.models()) == 1
