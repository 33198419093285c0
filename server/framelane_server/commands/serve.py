"""`framelane serve`: parses the server's options and starts the supervisor."""

from __future__ import annotations

import argparse
import logging
import os
import re
import signal
from pathlib import Path
from typing import Any, get_args

from framelane.flags import Parser, create_float_parser, create_integer_parser
from framelane_server.commands.device_options import add_device_options
from framelane_server.common import memory_limits
from framelane_server.common.config import MAX_FRONTENDS, MIB, Config, LogFormat, VideoDecoder
from framelane_server.common.errors import FramelaneError
from framelane_server.common.hardware import (
    get_default_frontend_count,
    get_memory_bytes,
    select_gpus,
)
from framelane_server.loaders.sources import parse_model_argument

DEFAULT_MODEL = "resnet50=hf://microsoft/resnet-50"

log = logging.getLogger(__name__)

_LOG_LEVELS = ("debug", "info", "warning", "error")
_parse_seconds = create_float_parser(0, 10**7)
_parse_port = create_integer_parser(0, 65535)


def main(argv: list[str]) -> int:
    parser = create_parser()
    arguments = vars(parser.parse_args(argv))
    memory_mib = get_memory_bytes() // MIB
    try:
        allow_empty = bool(arguments["poll_seconds"] or arguments["allow_model_control"])
        model_arguments = arguments.pop("models") or [DEFAULT_MODEL]
        models = [parse_model_argument(text, allow_empty) for text in model_arguments]
        config, reason = _config(arguments, memory_mib)
    except FramelaneError as error:
        parser.error(str(error))
    # Until the supervisor installs its handlers, there is nothing to drain or reload.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    from framelane_server.processes import runtime, supervisor

    runtime.configure_process(config)
    devices = ("the CPU" if gpu is None else f"GPU {gpu}" for gpu in config.gpus)
    log.info("Using %s, because %s", " and ".join(devices), reason)
    memory_limits.log_limits(config, memory_mib)
    runtime.run(supervisor.serve(config, models))


def _config(arguments: dict[str, object], memory_mib: int) -> tuple[Config, str]:
    """Resolve the defaults. Return the config and the reason for its choice of devices."""
    gpus, reason = select_gpus(str(arguments.pop("device")))
    if arguments["watchdog_seconds"] is None:  # A batch on a few CPU cores can take minutes.
        arguments["watchdog_seconds"] = 600.0 if gpus[0] is None else Config().watchdog_seconds
    explicit = {name: value for name, value in arguments.items() if value is not None}
    frontend_count = get_default_frontend_count(0 if gpus[0] is None else len(gpus))
    settings = {"frontends": frontend_count, **explicit}
    config = Config(gpu=gpus[0], gpus=gpus, **settings)  # type: ignore[arg-type]
    return memory_limits.derive_limits(config, explicit, memory_mib), reason


def _parse_origins(text: str) -> list[str]:
    """Return each origin as a browser sends it: in lower case, and without a default port."""
    origins = [origin.strip().lower().removesuffix("/") for origin in text.split(",")]
    for origin in origins:
        if not re.fullmatch(r"[a-z][a-z0-9+.-]*://[a-z0-9_.:\[\]-]+", origin):
            raise argparse.ArgumentTypeError(f"expected SCHEME://HOST[:PORT], got {origin!r}")
    return [re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin) for origin in origins]


def create_parser() -> Parser:
    parser = Parser(prog="framelane serve", description="Serve models over gRPC and REST.")
    parser.add_argument(
        "models",
        nargs="*",
        metavar="[NAME=]MODEL",
        help="a model directory, a directory of models, an .onnx file or hf://owner/name "
        f"(default: {DEFAULT_MODEL})",
    )
    add_device_options(parser, Path)
    defaults = Config()

    def add_option(usage: str, parse: Any, description: str, default_text: str = "") -> None:
        """Add to the current `group`. `default_text` describes a default that `_config` sets."""
        flag, metavar = usage.split()
        default = None if default_text else getattr(defaults, flag[2:].replace("-", "_"))
        help_text = f"{description} (default: {default_text or default})"
        group.add_argument(flag, type=parse, default=default, metavar=metavar, help=help_text)

    def add_limit(flag: str, maximum: int, description: str) -> None:
        """Add a limit whose default `derive_limits` may lower."""
        default = getattr(defaults, flag[2:].replace("-", "_"))
        parse = create_integer_parser(1, maximum)
        add_option(f"{flag} N", parse, description, f"{default}, or less to fit the memory limit")

    def add_switch(flag: str, description: str) -> None:
        group.add_argument(flag, action="store_true", help=f"{description} (default: off)")

    group = parser.add_argument_group("network")
    add_option("--host ADDRESS", str, "address to listen on; 0.0.0.0 for all interfaces")
    add_option("--port PORT", _parse_port, "gRPC port; 0 selects a free port")
    add_option("--metrics-port PORT", _parse_port, "port for /metrics, /livez and /readyz")
    add_option("--http-port PORT", _parse_port, "port for the HTTP APIs and the web page", "off")
    add_option(
        "--max-connection-seconds SECONDS",
        _parse_seconds,
        "age at which a client is asked to reconnect, so new replicas get traffic; 0 for no limit",
    )

    group = parser.add_argument_group("processes")
    add_option(
        "--frontends N",
        create_integer_parser(0, MAX_FRONTENDS),
        "number of front-end processes; 0 handles calls in the supervisor",
        "0 on the CPU; with a GPU, all usable cores but four, or half if that is more; "
        "at most 16 per GPU, as memory allows",
    )
    add_option(
        "--lanes N",
        create_integer_parser(1, 64),
        "batches in flight per device, for each model that does not set its own number",
        "2 on the CPU; on a GPU, 5 for image models and 3 for tensor models",
    )
    add_option(
        "--watchdog-seconds SECONDS",
        _parse_seconds,
        "timeout after which a hung batch or process counts as failed; 0 disables it",
        "30 with a GPU, 600 on the CPU",
    )
    add_option("--drain-seconds SECONDS", _parse_seconds, "how long to accept calls after SIGTERM")

    group = parser.add_argument_group("model repository")
    add_option("--poll-seconds SECONDS", _parse_seconds, "rescan interval; 0 for only on SIGHUP")
    add_switch("--allow-model-control", "allow every client to load and unload models")

    group = parser.add_argument_group("security")
    add_option("--tls-cert FILE", Path, "PEM certificate chain; enables TLS", "no TLS")
    add_option("--tls-key FILE", Path, "PEM private key for --tls-cert, unencrypted", "none")
    add_option("--tls-client-ca FILE", Path, "PEM CA certificates; enables mutual TLS", "none")
    add_option("--token-file FILE", Path, "accepted bearer tokens, one per line", "no token needed")
    group.add_argument(
        "--cors-origin",
        action="extend",
        type=_parse_origins,
        metavar="ORIGIN",
        help="let pages from ORIGIN, such as https://example.com, call --http-port; "
        "repeat it or use commas (default: none)",
    )
    add_switch("--public-metrics", "serve /metrics over plain HTTP, without authentication")
    add_switch(
        "--allow-shared-memory",
        "allow every client to register, read and write this host's shared memory and GPU memory",
    )

    group = parser.add_argument_group("admission limits, per front end")
    add_option(
        "--max-calls N",
        create_integer_parser(1, 1 << 20),
        "maximum concurrent unary calls; streams have a separate limit of the same size",
    )
    add_limit("--max-pending-calls", 1 << 30, "maximum calls per method queued inside gRPC")
    add_option(
        "--max-queue-seconds SECONDS",
        _parse_seconds,
        "reject new requests when a queue has 1024 frames and its oldest has waited this long",
    )
    add_option(
        "--max-queued-frames N",
        create_integer_parser(1, 1 << 20),
        "maximum number of admitted images, regions or rows",
    )
    add_limit("--max-queued-mib", 1 << 20, "maximum total size of admitted requests and responses")
    add_limit("--max-request-mib", 2047, "maximum decompressed size of a message or REST body")
    add_limit("--max-pixels", 1_000_000_000, "maximum number of pixels in an image")
    add_option(
        "--receive-window-kib N",
        create_integer_parser(0, 1 << 20),
        "data that a call may send before admission; 0 lets gRPC size it, for high-latency links",
    )

    group = parser.add_argument_group("video, per device")
    group.add_argument(
        "--video-decoder",
        choices=get_args(VideoDecoder),
        default=defaults.video_decoder,
        help=f"the decoder that a GPU tries first (default: {defaults.video_decoder})",
    )
    add_option("--max-video-streams N", create_integer_parser(1, 1 << 16), "maximum open streams")
    add_option(
        "--max-video-pixels N", create_integer_parser(1, 1 << 27), "maximum pixels in a video frame"
    )
    add_option(
        "--max-video-mib N",
        create_integer_parser(1, 1 << 30),
        "maximum memory of all decoders and decoded frames",
        "half of the GPU's or host's memory, whichever is less; on the CPU, a quarter",
    )

    group = parser.add_argument_group("memory")
    add_option(
        "--ring-mib N",
        create_integer_parser(1, 1 << 16),
        "size of the shared-memory ring, divided among the front ends",
        "512 and 64 for each front end past eight, or less to fit the memory limit",
    )
    add_option(
        "--frontend-memory-mib N",
        create_integer_parser(0, 1 << 30),
        "host memory from which each front end's default limits are derived; 0 divides all of it",
    )
    add_option(
        "--device-memory-mib N",
        create_integer_parser(0, 1 << 30),
        "host memory that the default limits reserve for each device's models and builds",
        "5376 with a GPU, 2048 on the CPU",
    )

    group = parser.add_argument_group("monitoring")
    for flag, choices, default, description in (
        ("--log-level", _LOG_LEVELS, defaults.log_level, "minimum log level; debug logs each call"),
        ("--log-format", get_args(LogFormat), defaults.log_format, "format of the log on stderr"),
    ):
        help_text = f"{description} (default: {default})"
        group.add_argument(flag, choices=choices, default=default, help=help_text)
    add_switch("--triton-metrics", "also export Triton's nv_inference_* and nv_gpu_* metrics")
    add_option("--otlp-endpoint URL", str, "OTLP/gRPC collector that receives trace spans", "none")
    return parser
