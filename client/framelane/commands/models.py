"""`framelane models`: lists a server's models."""

from __future__ import annotations

from argparse import Namespace
from typing import TYPE_CHECKING

from framelane.commands.common import Reporter, create_client
from framelane.commands.options import add_connection_options, add_retry_options
from framelane.flags import Parser, printable

if TYPE_CHECKING:
    from framelane.results import Model, TensorSpec


def create_parser() -> Parser:
    parser = Parser(
        prog="framelane models",
        description="List a server's models, with their tasks, versions, inputs and outputs.",
    )
    add_retry_options(parser)
    add_connection_options(parser, None)
    return parser


def run_command(options: Namespace, reporter: Reporter) -> None:
    client, _ = create_client(options, retry_seconds=options.retry_seconds)
    with client:
        models = client.models(timeout=options.timeout)
    rows = [["NAME", "TASK", "VERSIONS", "INPUT", "OUTPUT"]]
    rows += [list(map(printable, _format_row(model))) for model in models]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    for error in models.load_errors:
        version = "" if error.version is None else f" version {error.version}"
        reporter.log_message(f"{error.name}{version} failed to load: {error.message}")


def _format_row(model: Model) -> list[str]:
    cells = [model.name, model.task, ",".join(map(str, model.versions))]
    if model.task in ("tensors", "unknown"):
        inputs = (
            f"{model.width}x{model.height}" if model.width else _format_tensor_specs(model.inputs)
        )
        return [*cells, inputs, _format_tensor_specs(model.outputs)]
    output = {
        "embedding": f"{model.embedding_size} values",
        "depth": "depth map",
        "zero_shot": "candidate labels",
        "ensemble": ", ".join(f"{step.name} ({step.model})" for step in model.steps),
    }.get(model.task, f"{model.class_count} classes")
    return [*cells, f"{model.width}x{model.height}", output]


def _format_tensor_specs(specs: tuple[TensorSpec, ...]) -> str:
    return ", ".join(f"{spec.name} {spec.dtype}{list(spec.shape)}" for spec in specs)
