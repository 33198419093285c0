"""Runs a backend without a server, for `build` and `profile`."""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from framelane.flags import Parser, printable
from framelane_server.commands.device_options import add_device_options
from framelane_server.common.config import MIB, Config
from framelane_server.common.errors import FramelaneError, ModelError
from framelane_server.common.hardware import select_gpus
from framelane_server.ipc.ring import Ring
from framelane_server.loaders.sources import ModelSource, parse_model_argument, parse_source

if TYPE_CHECKING:
    from framelane_server.backends.base import Backend
    from framelane_server.model import Model

log = logging.getLogger(__name__)


class StandaloneSession(NamedTuple):
    """The backend's methods block the main thread, so Ctrl-C can interrupt them."""

    config: Config
    ring: Ring
    backend: Backend
    loop: asyncio.Runner  # Runs the lanes' coroutines.

    def load_model(self, source: ModelSource) -> Model:
        from framelane_server.backends.output_checks import resolve_outputs
        from framelane_server.loaders.loader import load_model

        model = load_model(source, self.config.cache_dir, self.backend.read_plan_signature)
        return resolve_outputs(model, self.config.cache_dir)


def create_model_parser(command: str, description: str) -> Parser:
    parser = Parser(prog=f"framelane {command}", description=description)
    parser.add_argument(
        "model", metavar="[NAME=]MODEL", help="a model directory, an .onnx file or hf://owner/name"
    )
    add_device_options(parser, parse_existing_directory)
    return parser


def parse_existing_directory(text: str) -> Path:
    if not Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a directory")
    return Path(text)


def parse_single_source(text: str) -> ModelSource:
    if not isinstance(parse_model_argument(text), ModelSource):
        raise ModelError(f"{text} is a directory of models; specify one of them")
    return parse_source(text)


@contextlib.contextmanager
def exit_on_error(parser: Parser) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except (FramelaneError, OSError) as error:
        parser.exit(1, f"{parser.prog}: {printable(str(error))}\n")


@contextlib.contextmanager
def open_session(options: argparse.Namespace) -> Iterator[StandaloneSession]:
    # These imports take a second, so --help and usage errors must not run them.
    import uvloop

    from framelane_server.backends.factory import open_backend
    from framelane_server.processes import runtime

    (gpu, *_), reason = select_gpus(options.device)
    config = Config(gpu=gpu, cache_dir=options.cache_dir, verify_images=options.verify_images)
    runtime.configure_process(config)
    log.info("Using %s, because %s", "the CPU" if gpu is None else f"GPU {gpu}", reason)
    ring = Ring.create(1, config.ring_mib * MIB, config.max_request_mib * MIB)
    backend = open_backend(config, ring)

    async def attach_event_loop() -> None:
        backend.attach_event_loop()

    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as loop:
        loop.run(attach_event_loop())
        yield StandaloneSession(config, ring, backend, loop)
