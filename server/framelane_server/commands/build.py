"""`framelane build`: builds and verifies a model, and writes it as a model directory."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import logging
import re
import shlex
import tempfile
import time
from collections.abc import Iterator
from dataclasses import fields, replace
from pathlib import Path
from typing import get_args

from framelane.flags import Parser, create_integer_parser, printable
from framelane_server.commands.standalone import (
    StandaloneSession,
    create_model_parser,
    exit_on_error,
    open_session,
    parse_existing_directory,
    parse_single_source,
)
from framelane_server.common.errors import ModelError, StartupError
from framelane_server.loaders.sources import ModelSource
from framelane_server.model import BuildSettings, ImageModelInfo, Model, Precision, ShapeRange

log = logging.getLogger(__name__)

# The loader validates each setting's limits when it reads the model directory back.
_parse_setting = create_integer_parser(0, 1 << 30)
_SHAPE_PATTERN = r"[0-9]{1,9}(?:x[0-9]{1,9})*"
_SHAPE_RANGE = re.compile(rf"([^,]+)=({_SHAPE_PATTERN}(?::{_SHAPE_PATTERN}:{_SHAPE_PATTERN})?)")
_SHAPE_EXAMPLE = "x=1x3x32x32:1x3x224x224:4x3x640x640"
_DEFAULT_BATCH_SIZES = (1, 4, 8, 16, 32, 48, 64, 128, 256)  # A batch runs in the next size up.

_INTEGER_SETTINGS = {
    "--workspace-mib": "maximum temporary GPU memory for one layer",
    "--optimisation-level": "builder optimisation level, from 0 (fastest build) to 5",
    "--timing-iterations": "number of runs over which each tactic's time is averaged",
    "--aux-streams": "maximum auxiliary streams on which a context runs layers in parallel",
    "--persistent-cache-mib": "size of the GPU's L2 cache that may retain activations",
    "--memory-budget-mib": "maximum GPU memory that TensorRT may allocate for this model",
}
_BOOLEAN_SETTINGS = {
    "--timing-cache": ("reuse tactic timings from earlier builds", "on"),
    "--debug-sync": (
        "synchronise after each run, to report errors where they occur",
        "off",
    ),
    "--nvtx": ("annotate layers with NVTX ranges for Nsight Systems", "off"),
}


def main(argv: list[str]) -> int:
    parser = create_parser()
    options = parser.parse_args(argv)
    if options.calibration_images:
        if options.precision not in (None, "int8"):
            parser.error(f"--calibration-images requires --precision int8, got {options.precision}")
        if not options.output:
            parser.error("--calibration-images requires --output, the directory for the INT8 model")
        if not importlib.util.find_spec("onnxruntime"):
            parser.error("INT8 requires the extra `int8`: in a clone, pip install '.[int8]'")
        options.precision = "int8"
    with exit_on_error(parser):
        source = parse_single_source(options.model)
        output = options.output = _resolve_output_directory(options.output, source)
        with _stage_output(output) as directory, open_session(options) as session:
            model = _build_model(session, source, options, directory)
    has_4d_input = any(len(spec.shape) == 4 for spec in model.info.inputs)
    if output and has_4d_input and not isinstance(model.info, ImageModelInfo):
        print(printable(f"This is a tensor model. To accept images, edit {output / 'model.toml'}"))
    serve_arguments = [str(output or options.model)]
    if options.cache_dir != parser.get_default("cache_dir"):
        serve_arguments += ["--cache-dir", str(options.cache_dir)]
    print(printable(f"Serve it with: framelane serve {shlex.join(serve_arguments)}"))
    return 0


def create_parser() -> Parser:
    parser = create_model_parser("build", "Build and verify a model, and cache its engines.")
    group = parser.add_argument_group("output")
    group.add_argument(
        "--output",
        type=Path,
        metavar="DIR",
        help="new or empty directory for the model and its settings; without it, settings from "
        "flags are not saved (default: ./NAME for an .onnx file, otherwise none)",
    )
    group = parser.add_argument_group("model settings, which override model.toml")
    group.add_argument(
        "--precision",
        choices=get_args(Precision),
        help="auto is FP16 on a GPU if that passes verification, otherwise FP32; int8 requires "
        "--calibration-images (default: the model's, or auto)",
    )
    group.add_argument(
        "--calibration-images",
        type=parse_existing_directory,
        metavar="DIR",
        help="quantise to INT8, calibrated on up to 512 of these images; requires --output and "
        "the int8 extra (default: none)",
    )
    group.add_argument(
        "--batch-sizes",
        type=_parse_batch_sizes,
        metavar="N,...",
        help="batch sizes to build an engine for (default: the model's, or from its input size)",
    )
    group.add_argument(
        "--max-batch-size",
        type=_parse_setting,
        metavar="N",
        help="maximum batch size; an image model keeps its smaller sizes, and a tensor model's "
        "first dimension becomes the batch (default: the model's)",
    )
    group.add_argument(
        "--shapes",
        dest="profiles",
        type=_parse_profile,
        action="append",
        metavar="INPUT=MIN:OPT:MAX[,...]",
        help=f"optimisation profile for a tensor model, as in {_SHAPE_EXAMPLE}; a single shape is "
        "a fixed size; repeat the flag for several profiles (default: the model's, or estimated)",
    )
    group = parser.add_argument_group("TensorRT settings, which override model.toml")
    for flag, description in _INTEGER_SETTINGS.items():
        help_text = f"{description} (default: the model's, or TensorRT's)"
        group.add_argument(flag, type=_parse_setting, metavar="N", help=help_text)
    for flag, (description, default) in _BOOLEAN_SETTINGS.items():
        help_text = f"{description} (default: the model's, or {default})"
        dest = group.add_argument(flag, action="store_const", const=True, help=help_text).dest
        group.add_argument(
            f"--no-{flag[2:]}", action="store_const", const=False, dest=dest, help=f"disable {flag}"
        )
    return parser


def _parse_batch_sizes(text: str) -> tuple[int, ...]:
    parse_size = create_integer_parser(1, 1 << 30)
    return tuple(sorted({parse_size(size.strip()) for size in text.split(",")}))


def _parse_profile(text: str) -> dict[str, ShapeRange]:
    profile = {}
    for part in text.split(","):
        if not (match := _SHAPE_RANGE.fullmatch(part.strip())):
            message = f"{part!r} is not INPUT=MIN:OPT:MAX, as in {_SHAPE_EXAMPLE}"
            raise argparse.ArgumentTypeError(message)
        shapes = [tuple(map(int, shape.split("x"))) for shape in match[2].split(":")]
        profile[match[1]] = ShapeRange(*(shapes * 3)[:3])
    return profile


def _apply_flags(model: Model, options: argparse.Namespace) -> Model:
    """Return `model` with the settings in `options`, or the same object if there are none."""
    names = (field.name for field in fields(BuildSettings))
    settings = {name: value for name in names if (value := getattr(options, name)) is not None}
    if "profiles" in settings:
        settings["profiles"] = tuple(settings["profiles"])
    if settings:
        model = replace(model, build=replace(model.build, **settings))
    if options.precision:
        if isinstance(model.network, bytes):
            raise ModelError(f"--precision {options.precision} cannot change a prebuilt plan")
        quantised = model.quantised_network if options.precision == "int8" else None
        model = replace(model, precision=options.precision, quantised_network=quantised)
    if options.batch_sizes or options.max_batch_size is not None:
        model = _apply_batch_sizes(model, options.batch_sizes, options.max_batch_size)
    return model


def _apply_batch_sizes(model: Model, sizes: tuple[int, ...] | None, max_size: int | None) -> Model:
    if sizes and max_size not in (None, sizes[-1]):
        raise ModelError(f"--batch-sizes must end at --max-batch-size {max_size}, got {sizes[-1]}")
    max_size = sizes[-1] if sizes else max_size or 0
    if not isinstance(model.info, ImageModelInfo):
        return replace(model, info=replace(model.info, max_batch_size=max_size), batch_sizes=sizes)
    if not max_size:
        raise ModelError("--max-batch-size must be at least 1 for an image model, got 0")
    # A plan's batch dimension may be fixed at any size, so the default sizes do not apply to it.
    default_sizes = () if isinstance(model.network, bytes) else _DEFAULT_BATCH_SIZES
    smaller_sizes = (size for size in model.batch_sizes or default_sizes if size < max_size)
    return replace(model, batch_sizes=sizes or (*smaller_sizes, max_size))


def _resolve_output_directory(requested: Path | None, source: ModelSource) -> Path | None:
    if requested is not None:
        if requested.exists() and (not requested.is_dir() or any(requested.iterdir())):
            raise StartupError(f"{requested} already exists; --output must be new or empty")
        return requested
    is_onnx_file = source.network_path.suffix.lower() == ".onnx" and source.network_path.is_file()
    return Path(source.name) if is_onnx_file and not Path(source.name).exists() else None


@contextlib.contextmanager
def _stage_output(output: Path | None) -> Iterator[Path]:
    """Yield an empty directory that becomes `output` on success, so no partial model is served."""
    # An existing `output` may be a mount point, and rename() cannot cross file systems.
    parent = output and (output if output.exists() else output.parent)
    try:
        if parent:
            parent.mkdir(parents=True, exist_ok=True)
        temporary_directory = tempfile.TemporaryDirectory(dir=parent, prefix=".partial-")
    except OSError as error:
        raise StartupError(
            f"cannot write to {output or 'a temporary directory'}: {error.strerror}; "
            "choose another directory with --output"
        ) from error
    with temporary_directory:
        (directory := Path(temporary_directory.name, "model")).mkdir()
        yield directory
        if output and parent == output:
            for path in sorted(directory.iterdir(), key=lambda path: path.suffix == ".toml"):
                path.rename(output / path.name)
        elif output:
            directory.rename(output)


def _build_model(
    session: StandaloneSession, source: ModelSource, options: argparse.Namespace, directory: Path
) -> Model:
    start_time = time.monotonic()
    log.info("Loading %s", source.name)
    original_model = session.load_model(source)
    model = _apply_flags(original_model, options)
    if not options.output and model is not original_model:
        log.warning("Without --output, the settings from these flags are not saved")
    if options.output or model is not original_model:
        # Before any calibration, so that an invalid flag is reported immediately.
        model = _write_and_reload(session, model, directory)
    del original_model
    if options.calibration_images:
        from framelane_server.quantisation import quantise_model

        quantised = quantise_model(model, options.calibration_images, session.config.max_pixels)
        model = _write_and_reload(session, replace(model, quantised_network=quantised), directory)
    lanes = session.backend.create_lanes(model)
    seconds, max_size = time.monotonic() - start_time, lanes[0].max_batch_size
    log.info("Built %s in %.1f s, for batches of up to %d", source.name, seconds, max_size)
    session.backend.close_lanes(lanes)
    return model


def _write_and_reload(session: StandaloneSession, model: Model, directory: Path) -> Model:
    """Return the model as the server will load it: validated, and with the same cache key."""
    from framelane_server.loaders.model_directory import write_model_directory

    for stale_file in directory.iterdir():
        stale_file.unlink()
    write_model_directory(model, directory)
    try:
        return session.load_model(ModelSource(model.info.name, str(directory)))
    except ModelError as error:
        reason = str(error).removeprefix(f"{directory}: ").removeprefix("model.toml: ")
        raise ModelError(f"invalid flags for {model.info.name}: {reason}") from error
