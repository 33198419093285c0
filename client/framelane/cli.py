"""The `framelane` command. Only the selected subcommand is imported, so that `--help` is fast."""

from __future__ import annotations

import errno
import io
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

import framelane
from framelane.flags import Parser

# Each subcommand's summary. Its module is `commands.<name>` in the server or client package.
SERVER_COMMANDS = {
    "serve": "run the server",
    "build": "build and verify a model's engines",
    "profile": "time each stage and layer of a model",
    "doctor": "check that this machine can serve, and name the fix for what fails",
}
CLIENT_COMMANDS = {
    "infer": "send image files to a server and print the results",
    "bench": "measure a running server's throughput and latency",
    "models": "list a server's models",
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    command = arguments[0] if arguments else ""
    try:
        if command in SERVER_COMMANDS:
            return _run_server_command(command, arguments[1:])
        if command in CLIENT_COMMANDS:
            exit_status = _run_client_command(command, arguments[1:])
        else:
            exit_status = _run_without_command(arguments)
        sys.stdout.flush()
        return exit_status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.ENOSPC):
            raise
        # Python flushes stdout again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if error.errno == errno.EPIPE:
            return 141  # The status that a shell reports for SIGPIPE.
        print(f"framelane: cannot write the output: {error.strerror}", file=sys.stderr)
        return 1


def create_parser() -> Parser:
    parser = Parser(
        prog="framelane",
        description="An inference server for vision models, and its client.",
        epilog="See `framelane COMMAND --help` for each command's options.",
    )
    # FRAMELANE_VERSION would set a boolean flag, and argparse's "version" action would need the
    # slow import of importlib.metadata on every run.
    parser.add_argument("--version", action="count", help="show the version and exit")
    subparsers = parser.add_subparsers(metavar="COMMAND")
    for command, summary in (SERVER_COMMANDS | CLIENT_COMMANDS).items():
        subparsers.add_parser(command, help=summary)
    return parser


def _run_without_command(arguments: list[str]) -> int:
    """Print the help, the version or a usage error."""
    parser = create_parser()
    if not parser.parse_args(arguments).version:
        parser.error("a command is required, such as serve or infer; see --help")
    from importlib.metadata import version

    print("framelane", version("framelane"))
    return 0


def _run_client_command(command: str, arguments: list[str]) -> int:
    module = import_module(f"framelane.commands.{command}")
    options = module.create_parser().parse_args(arguments)

    # gRPC's own log lines would duplicate the one-line error message.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")

    from framelane.commands.common import CommandError, Reporter, UsageError

    reporter = Reporter(command)
    try:
        module.run_command(options, reporter)
    except UsageError as error:
        reporter.log_message(str(error))
        return 2
    except (CommandError, framelane.FramelaneError) as error:  # Imports gRPC only when needed.
        reporter.log_error(str(error))
    return int(reporter.has_errors)


def _run_server_command(command: str, arguments: list[str]) -> int:
    try:
        module = import_module(f"framelane_server.commands.{command}")
        # Inside the `try`: the server imports most dependencies after parsing its arguments.
        return int(module.main(arguments))
    except ModuleNotFoundError as error:
        if error.name is None or error.name.startswith("framelane"):
            raise
        print(
            f"framelane {command}: {error.name} is not installed; install framelane with the "
            "extra `server` (CPU), `gpu` (CUDA 12) or `gpu-cu13`: "
            "in a clone, pip install '.[server]'",
            file=sys.stderr,
        )
        return 1
