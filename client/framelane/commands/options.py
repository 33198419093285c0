"""The option groups that the client's subcommands share."""

from __future__ import annotations

import argparse
import csv

from framelane import DEFAULT_ADDRESS, DEFAULT_RETRY_SECONDS, DEFAULT_TOP_K, MAX_TOP_K
from framelane.flags import Parser, create_float_parser, create_integer_parser

MAX_SECONDS = 366 * 24 * 3600
_MAX_UINT32 = 2**32 - 1
_MAX_UINT64 = 2**64 - 1


def add_request_options(parser: Parser, accepts_videos: bool = False) -> None:
    parser.add_argument(
        "files",
        nargs="+",
        metavar="FILE",
        help="an image file, a directory to search recursively for image files, or - to read a "
        "list of files from standard input" + "; or a video file or camera URL" * accepts_videos,
    )
    add_option = parser.add_argument_group("request").add_argument
    add_option(
        "--model",
        type=_parse_printable_text,
        metavar="NAME",
        help="model to run; required if the server has several (default: the server's only model)",
    )
    add_option(
        "--model-version",
        type=create_integer_parser(1, _MAX_UINT64),
        metavar="N",
        help="model version to run (default: the latest)",
    )
    add_option(
        "--top-k",
        type=create_integer_parser(1, _MAX_UINT32),
        metavar="N",
        help=f"number of classes (up to {MAX_TOP_K}) or maximum number of detections per image "
        f"(default: {DEFAULT_TOP_K} classes, or the detector's limit)",
    )
    add_option(
        "--min-score",
        type=create_float_parser(0, 1),
        metavar="X",
        help="return only detections with a score above this, from 0 to 1 "
        "(default: the model's min_score)",
    )
    add_option(
        "--candidate-labels",
        type=_parse_labels,
        metavar="LABEL,...",
        help="classes for a zero-shot model to score; put a label that contains a comma in "
        "double quotes (default: the model's candidate_labels)",
    )
    add_option(
        "--tile-size",
        type=create_integer_parser(0, _MAX_UINT32),
        metavar="PIXELS",
        help="also run the model on square tiles of this size, to find small objects; "
        "0 disables tiling (default: the model's tile_size)",
    )
    add_option(
        "--tile-overlap",
        type=create_float_parser(0, 1),
        metavar="X",
        help="fraction of a tile that overlaps its neighbour "
        "(default: the model's tile_overlap, or else 0.2)",
    )
    add_option(
        "--normalise",
        action="store_true",
        default=None,
        help="scale embeddings to unit length (default: the model's normalise)",
    )
    add_option(
        "--priority",
        type=create_integer_parser(1, _MAX_UINT32),
        metavar="N",
        help="request priority; 1 is the highest (default: 2)",
    )


def add_retry_options(parser: Parser) -> None:
    add_option = parser.add_argument_group("timeout and retries").add_argument
    add_option(
        "--timeout",
        type=create_float_parser(0.001, MAX_SECONDS),
        metavar="SECONDS",
        help="timeout for the entire command, including retries (default: none)",
    )
    add_option(
        "--retry-seconds",
        type=create_float_parser(0, MAX_SECONDS),
        default=DEFAULT_RETRY_SECONDS,
        metavar="SECONDS",
        help="how long to retry without progress while the server is restarting or overloaded; "
        f"0 disables retries (default: {DEFAULT_RETRY_SECONDS})",
    )


def add_connection_options(
    parser: Parser, default_connection_count: int | None
) -> argparse._ArgumentGroup:
    """Add the address, TLS and token options, and `--connections` if it has a default."""
    group = parser.add_argument_group("connection")
    add_option = group.add_argument
    add_option(
        "--server",
        type=_parse_printable_text,
        default=DEFAULT_ADDRESS,
        metavar="HOST:PORT",
        help=f"the server's gRPC address (default: {DEFAULT_ADDRESS})",
    )
    if default_connection_count:
        add_option(
            "--connections",
            type=create_integer_parser(1, 1024),
            default=default_connection_count,
            metavar="N",
            help="connections from each process to each address that HOST resolves to "
            f"(default: {default_connection_count})",
        )
    add_option(
        "--tls",
        action="store_true",
        help="use TLS; implied by --ca-cert, --client-cert, --client-key and --server-name "
        "(default: off)",
    )
    add_option(
        "--ca-cert",
        metavar="FILE",
        help="PEM file of the CA certificates to trust (default: the public CAs)",
    )
    add_option(
        "--client-cert", metavar="FILE", help="PEM certificate chain for mutual TLS (default: none)"
    )
    add_option(
        "--client-key", metavar="FILE", help="PEM private key for --client-cert (default: none)"
    )
    add_option(
        "--server-name",
        type=_parse_printable_text,
        metavar="NAME",
        help="host name to verify in the server's certificate (default: HOST)",
    )
    add_option(
        "--token-file",
        metavar="FILE",
        help="file of bearer tokens, one per line; the first is sent (default: no token)",
    )
    add_option(
        "--plain-text-token",
        action="store_true",
        help="allow sending the token to a remote host without TLS (default: off)",
    )
    return group


def _parse_labels(text: str) -> list[str]:
    (row,) = csv.reader([_parse_printable_text(text)], skipinitialspace=True)
    labels = [label.strip() for label in row]
    if not (labels and all(labels)):
        raise argparse.ArgumentTypeError(f"{text!r} has an empty label")
    return labels


def _parse_printable_text(text: str) -> str:
    if not text.isprintable():
        raise argparse.ArgumentTypeError(f"{text!r} is not printable text")
    return text
