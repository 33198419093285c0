"""TLS and bearer tokens, from files that may be replaced while the server runs."""

from __future__ import annotations

import codecs
import hashlib
import hmac
import logging
import os
import re
import ssl
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import grpc

from framelane_server.common.config import Config
from framelane_server.common.errors import StartupError, UnavailableError
from framelane_server.common.memory import create_memfd

log = logging.getLogger(__name__)

_RELOAD_INTERVAL_SECONDS = 1.0
_PATH_ERRORS = FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError


class _WatchedFiles[T]:
    """The parsed contents of files, reloaded on access at most once a second.

    While the files are invalid, the value is `fallback`, or else the last valid one.
    """

    def __init__(
        self, paths_by_flag: Mapping[str, Path], parse: Callable[..., T], fallback: T | None = None
    ) -> None:
        self._paths, self._parse, self._fallback = paths_by_flag, parse, fallback
        self._check_time = time.monotonic()
        try:
            self._contents = self._read_files()
        except OSError as error:
            raise StartupError(f"cannot read {', '.join(paths_by_flag)}: {error}") from error
        self._value = parse(*self._contents)
        self._last_error = ""
        # True while a system error, such as EMFILE or EIO, hides the files' current contents.
        self.is_unreadable = False

    @property
    def value(self) -> T:
        if time.monotonic() > self._check_time + _RELOAD_INTERVAL_SECONDS:
            self._check_time = time.monotonic()
            self._reload_files()
        return self._value

    def _reload_files(self) -> None:
        try:
            contents = self._read_files()
            if self._last_error or contents != self._contents:
                self._value, self._contents = self._parse(*contents), contents
                self._last_error = ""
                log.info("Reloaded %s", ", ".join(self._paths))
            self.is_unreadable = False
        except (StartupError, OSError) as error:
            self.is_unreadable = isinstance(error, OSError)
            if self._fallback is not None:
                self._value = self._fallback
            if self._last_error != str(error):
                self._last_error = str(error)
                has_fallback = self._fallback is not None
                effect = (
                    "No token is accepted" if has_fallback else "The previous files stay in use"
                )
                log.warning("%s until this is fixed: %s", effect, error)

    def _read_files(self) -> list[bytes]:
        contents = []
        for flag, path in self._paths.items():
            try:
                contents.append(path.read_bytes().removeprefix(codecs.BOM_UTF8))
            except _PATH_ERRORS as error:
                raise StartupError(f"cannot read {flag} {path}: {error.strerror}") from error
            if contents[-1].startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                raise StartupError(f"{flag} {path} is in UTF-16; save it as UTF-8")
        return contents


class _TlsConfig(NamedTuple):
    grpc_config: grpc.ServerCertificateConfiguration
    ssl_context: ssl.SSLContext


class _ReloadingContext(ssl.SSLContext):
    """Creates each connection from the context of the current files.

    The session cache and the ticket keys belong to the context that creates a connection, so no
    session from before a reload can be resumed. An SNI callback would switch contexts too late.
    """

    files: _WatchedFiles[_TlsConfig]

    def wrap_bio(self, *arguments: Any, **options: Any) -> ssl.SSLObject:
        return self.files.value.ssl_context.wrap_bio(*arguments, **options)

    def wrap_socket(self, *arguments: Any, **options: Any) -> ssl.SSLSocket:
        return self.files.value.ssl_context.wrap_socket(*arguments, **options)


class Credentials:
    """The constructor raises `StartupError` if a file is missing or invalid."""

    def __init__(self, config: Config) -> None:
        self._requires_client_cert = config.tls_client_ca is not None
        self._tls: _WatchedFiles[_TlsConfig] | None = None
        self._tokens: _WatchedFiles[tuple[bytes, ...]] | None = None
        if config.tls_cert and config.tls_key:
            paths = {"--tls-cert": config.tls_cert, "--tls-key": config.tls_key}
            if config.tls_client_ca:
                paths["--tls-client-ca"] = config.tls_client_ca
            self._tls = _WatchedFiles(paths, _parse_tls)
        elif config.tls_cert or config.tls_key or config.tls_client_ca:
            raise StartupError("TLS needs both --tls-cert and --tls-key")
        if config.token_file:
            self._tokens = _WatchedFiles({"--token-file": config.token_file}, _parse_tokens, ())

    def is_authorised(self, authorisation: str) -> bool:
        """Raises `UnavailableError` for a bearer token while the token file is unreadable."""
        if self._tokens is None:
            return True
        scheme, _, token = authorisation.partition(" ")
        if scheme.lower() != "bearer":
            return False
        digests = self._tokens.value
        if self._tokens.is_unreadable:
            raise UnavailableError("the server cannot read --token-file; retry later")
        # Comparing every digest, each of equal length, prevents a timing side channel.
        token_digest = hashlib.sha256(token.strip().encode(errors="replace")).digest()
        return sum(hmac.compare_digest(token_digest, digest) for digest in digests) > 0

    def create_grpc_credentials(self) -> grpc.ServerCredentials | None:
        if (tls := self._tls) is None:
            return None
        current = tls.value

        def fetch_config() -> Any:
            """Runs at each handshake. Returns None if the files are unchanged."""
            nonlocal current
            previous, current = current, tls.value
            return None if current is previous else current.grpc_config

        return grpc.dynamic_ssl_server_credentials(
            current.grpc_config, fetch_config, self._requires_client_cert
        )

    def create_ssl_context(self) -> ssl.SSLContext | None:
        if self._tls is None:
            return None
        context = _ReloadingContext(ssl.PROTOCOL_TLS_SERVER)
        context.files = self._tls
        return context


def _parse_tokens(text: bytes) -> tuple[bytes, ...]:
    digests = []
    for line_number, line in enumerate(map(bytes.strip, text.splitlines()), 1):
        if not line or line.startswith(b"#"):
            continue
        if not re.fullmatch(rb"[!-~]+", line):
            raise StartupError(
                f"line {line_number} of --token-file is not a token: it has a space or is not ASCII"
            )
        digests.append(hashlib.sha256(line).digest())
    if not digests:
        raise StartupError("--token-file contains no token")
    return tuple(digests)


def _parse_tls(chain: bytes, key: bytes, ca_certs: bytes | None = None) -> _TlsConfig:
    def reject_password() -> NoReturn:
        raise StartupError("--tls-key is encrypted; use a key without a passphrase")

    if b"-----BEGIN CERTIFICATE-----" not in chain:
        raise StartupError("--tls-cert contains no certificate in PEM format")
    if b"PRIVATE KEY-----" not in key:
        raise StartupError("--tls-key contains no private key in PEM format")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    # `ssl` loads only from paths, and the original files may have changed since they were read.
    with os.fdopen(create_memfd("tls"), "wb", buffering=0) as file:
        file.write(key + b"\n" + chain)
        try:
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}", password=reject_password)
        except ssl.SSLError as error:
            raise StartupError(
                f"--tls-key does not match --tls-cert, or one of them is corrupt: {error}"
            ) from error
    if ca_certs is not None:
        context.verify_mode = ssl.CERT_REQUIRED
        # Each resumption would issue a new ticket, and so outlast the client certificate's expiry.
        context.num_tickets = 0
        try:
            context.load_verify_locations(cadata=ca_certs.decode("ascii", "ignore") or "\n")
        except ssl.SSLError as error:
            raise StartupError("--tls-client-ca contains no certificate in PEM format") from error
    return _TlsConfig(grpc.ssl_server_certificate_configuration([(key, chain)], ca_certs), context)
