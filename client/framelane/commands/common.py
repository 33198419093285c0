"""Helpers that the client's subcommands share: error reporting, clients and options."""

from __future__ import annotations

import sys
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import framelane
from framelane.flags import printable

if TYPE_CHECKING:
    from framelane.base_client import Options


class CommandError(Exception):
    """A failure that ends the command with a one-line message."""


class UsageError(Exception):
    """An invalid option, detected after parsing."""


class Reporter:
    """Writes one-line messages to stderr, and records whether any of them was an error."""

    def __init__(self, command: str) -> None:
        self._command = command
        self.has_errors = False
        self.write_line: Callable[[str], object] = lambda line: print(line, file=sys.stderr)

    def log_message(self, message: str) -> None:
        sys.stdout.flush()
        self.write_line(f"framelane {self._command}: {printable(message)}")

    def log_error(self, message: str) -> None:
        self.has_errors = True
        self.log_message(message)


def create_client(options: Namespace, **kwargs: Any) -> tuple[framelane.Client, dict[str, Any]]:
    """Return a client and its security arguments: a piped token file can be read only once."""
    try:
        security = _read_security_arguments(options)
        return framelane.Client(options.server, **security, **kwargs), security
    except ValueError as error:
        raise UsageError(str(error)) from None
    except OSError as error:
        raise UsageError(f"cannot read {error.filename}: {error.strerror}") from None


def _read_security_arguments(options: Namespace) -> dict[str, Any]:
    """Return the client's keyword arguments for TLS and the token."""
    tls = framelane.TLS(
        ca=options.ca_cert,
        cert=options.client_cert,
        key=options.client_key,
        server_name=options.server_name,
    )
    return {
        "tls": tls if options.tls or tls != framelane.TLS() else False,
        "token": None if options.token_file is None else _read_first_token(options.token_file),
        "plain_text_token": options.plain_text_token,
    }


def _read_first_token(path: str) -> str:
    try:
        lines = Path(path).read_bytes().decode("utf-8-sig").splitlines()
    except OSError as error:
        # The message omits `path`, which may be the token itself.
        raise ValueError(f"cannot read the --token-file: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ValueError("the --token-file is not UTF-8 text") from None
    for line in lines:
        if line.strip() and not line.lstrip().startswith("#"):
            return line
    raise ValueError("the --token-file contains no token")


def build_request_options(options: Namespace) -> Options:
    return {
        "top_k": options.top_k,
        "min_score": options.min_score,
        "candidate_labels": options.candidate_labels,
        "tile_size": options.tile_size,
        "tile_overlap": options.tile_overlap,
        "normalise": options.normalise,
        "version": options.model_version,
        "priority": options.priority,
    }
