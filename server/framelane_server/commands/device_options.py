"""The options that the server's commands share."""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable
from pathlib import Path

from framelane.flags import Parser
from framelane_server.common.config import MAX_DEVICES, get_default_cache_dir


def add_device_options(parser: Parser, parse_directory: Callable[[str], Path] | None) -> None:
    """Without `parse_directory`, the command has no --verify-images."""
    group = parser.add_argument_group("device and cache")
    group.add_argument(
        "--device",
        type=_parse_device,
        default="auto",
        help="auto, cpu, cuda (GPU 0) or cuda:N[,N...]; auto selects every visible GPU, or the CPU "
        "if there is none; build and profile use only the first device (default: auto)",
    )
    group.add_argument(
        "--cache-dir",
        type=Path,
        default=get_default_cache_dir(),
        metavar="DIR",
        help="directory for built engines and exported models; entries are never evicted "
        "(default: $XDG_CACHE_HOME/framelane, or ~/.cache/framelane)",
    )
    if parse_directory is None:
        return
    group.add_argument(
        "--verify-images",
        type=parse_directory,
        metavar="DIR",
        help="verify image models on the first 32 images here (default: synthetic images)",
    )


def _parse_device(text: str) -> str:
    if not re.fullmatch(r"auto|cpu(,cpu)*|cuda(:[0-9]{1,3}(,[0-9]{1,3})*)?", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not auto, cpu, cuda or cuda:N[,N...]")
    if text.count(",") >= MAX_DEVICES:
        raise argparse.ArgumentTypeError(f"{text!r} exceeds the limit of {MAX_DEVICES} devices")
    return text
