"""`framelane profile`: times each stage and each layer of a model, on a real lane."""

from __future__ import annotations

import argparse
import io
import itertools
import re
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from framelane.flags import Parser, create_integer_parser, printable
from framelane_server.backends.preprocess import Arrays, preprocess_images
from framelane_server.backends.text_encoder import load_text_embeddings
from framelane_server.backends.verification_inputs import (
    generate_synthetic_images,
    generate_synthetic_tensors,
    get_optimal_shapes,
    iterate_images,
    list_visible_files,
)
from framelane_server.commands.standalone import (
    StandaloneSession,
    create_model_parser,
    exit_on_error,
    open_session,
    parse_single_source,
)
from framelane_server.common.config import MIB, Config
from framelane_server.common.errors import (
    FramelaneError,
    GpuDecodeError,
    InvalidInputError,
    ModelError,
    StartupError,
)
from framelane_server.common.memory import align_size
from framelane_server.common.request import InferenceRequest
from framelane_server.common.tensors import TensorSpec, format_tensor_specs
from framelane_server.frames.file_decoder import FileDecoder
from framelane_server.frames.jpeg import parse_jpeg_header
from framelane_server.frames.preprocess import pack_samples
from framelane_server.frontend.rasters import estimate_raster_bytes
from framelane_server.ipc.ring import Ring, RingWriter
from framelane_server.loaders.model_config import find_nearest_name
from framelane_server.model import ImageModelInfo, Model
from framelane_server.scheduling.jobs import Job, Lane, TensorRef
from framelane_server.tasks.zero_shot import attach_embeddings

_WARM_UP_RUNS = 2

# A job that is not in the ring yet, and the offset and bytes of each of its buffers.
StagedJob = tuple[Job, Sequence[tuple[int, bytes | memoryview]]]


def main(argv: list[str]) -> int:
    parser = create_parser()
    # argparse does not consume the images that follow a flag.
    options, remaining = parser.parse_known_args(argv)
    if unknown_flags := [argument for argument in remaining if argument.startswith("-")]:
        parser.error(f"unrecognized arguments: {' '.join(unknown_flags)}")
    options.images += map(Path, remaining)
    if options.output and not options.dump:
        parser.error("--output requires --dump")
    with exit_on_error(parser):
        source = parse_single_source(options.model)
        if options.dump:
            options.output = _resolve_dump_path(options.output, options.dump)
        with open_session(options) as session:
            _profile_model(session, session.load_model(source), options)
    return 0


def create_parser() -> Parser:
    parser = create_model_parser("profile", "Time each stage and each layer of a model.")
    parser.add_argument(
        "images",
        nargs="*",
        type=Path,
        metavar="IMAGES",
        help="image files or directories, repeated to fill the batch (default: synthetic JPEGs)",
    )
    group = parser.add_argument_group("workload")
    group.add_argument(
        "--input",
        action="append",
        default=[],
        metavar="NAME=FILE.npy",
        help="values for one input of a tensor model; repeat the flag for several inputs "
        "(default: synthetic values, at the first profile's optimal shape)",
    )
    group.add_argument(
        "--batch-size",
        type=create_integer_parser(1, 1 << 16),
        metavar="N",
        help="images or rows in a batch "
        "(default: the rows in --input, the first profile's optimal size, or 1)",
    )
    group.add_argument(
        "--runs",
        type=create_integer_parser(1, 1_000_000),
        default=20,
        metavar="N",
        help="number of batches over which each stage's median time is taken (default: 20)",
    )
    group = parser.add_argument_group("tensor dump")
    group.add_argument(
        "--dump",
        metavar="TENSOR",
        help="save this tensor of the ONNX graph, or this node's first output, in the precision "
        "that the model is served in (default: none)",
    )
    group.add_argument(
        "--output", type=Path, metavar="FILE", help="new file for --dump (default: TENSOR.npy)"
    )
    return parser


def _resolve_dump_path(output: Path | None, tensor_name: str) -> Path:
    path = output or Path(re.sub(r"[^\w.-]+", "_", tensor_name).strip("._-")[-200:] + ".npy")
    if path.exists():
        raise StartupError(f"{path} already exists; specify a new file with --output")
    if not path.parent.is_dir():
        raise StartupError(f"--output: {path.parent} is not a directory")
    return path


def _resolve_tensor_name(model: Model, name: str) -> str:
    """Returns the graph tensor for `name`, which is the name of a tensor or of a node."""
    if isinstance(model.network, bytes):
        raise ModelError("--dump: a plan has no intermediate tensors; profile its ONNX file")
    graph = (model.quantised_network or model.network).graph
    tensors = {node.name: node.output[0] for node in graph.node if node.name}
    tensors |= {output: output for node in graph.node for output in node.output if output}
    tensors |= {value.name: value.name for value in graph.input}
    if name not in tensors:
        nearest_name = find_nearest_name(name, tensors)
        raise ModelError(f"--dump: there is no tensor {name}; the nearest is {nearest_name}")
    return tensors[name]


def _profile_model(session: StandaloneSession, model: Model, options: argparse.Namespace) -> None:
    info = model.info
    dump_name = _resolve_tensor_name(model, options.dump) if options.dump else None
    batch: ImageBatch | TensorBatch
    if isinstance(info, ImageModelInfo):
        if options.input:
            raise InvalidInputError(f"{info.name} is an image model: pass IMAGES, not --input")
        batch = ImageBatch(session.config, info, options.images, options.batch_size or 1)
        text_cache = load_text_embeddings(model, session.config.gpu)
        if text_cache and (embeddings := text_cache.find_labels(())):
            batch.request = attach_embeddings(batch.request, embeddings)
    elif options.images:
        raise InvalidInputError(f"{info.name} is a tensor model: use --input NAME=FILE.npy")
    else:
        batch = TensorBatch(model, options.input, options.batch_size)
    lanes = session.backend.create_lanes(replace(model, lanes=1))
    stage_timings = session.loop.run(_time_stages(lanes[0], session.ring, batch, options.runs))
    session.backend.close_lanes(lanes)
    arrays = batch.get_network_inputs()
    inputs = dict(zip((spec.name for spec in info.inputs), arrays, strict=True))
    layers = session.backend.profile_layers(
        model, arrays, None if dump_name in inputs else dump_name
    )
    array = inputs.get(dump_name, layers.dumped_tensor) if dump_name else None
    if array is not None:
        with options.output.open("xb") as file:
            np.save(file, array)
    print(printable(f"{info.name}: {batch}, the median of {options.runs} runs"))
    _print_table("Stage", stage_timings)
    _print_table("Layer", layers.layer_timings)
    if array is not None:
        description = f"{dump_name}, {array.dtype}{list(array.shape)}"
        print("\n" + printable(f"Saved {description}, as {options.output}"))


def _print_table(title: str, rows: Sequence[tuple[str, float]]) -> None:
    """Prints names last, because a fused layer's can have hundreds of characters."""
    total = sum(seconds for _, seconds in rows)
    print(f"\n{'ms':>10}  {'Share':>6}  {title}")
    for name, seconds in (*rows, ("Total", total)):
        print(f"{1000 * seconds:10.3f}  {seconds / (total or 1):6.1%}  {printable(name)}")


class ImageBatch:
    STAGES = (
        "Front end: read headers, decode with Pillow, copy to the ring",
        "Copy to the device, and decode there",
        "Resize and normalise",
        "Network and post-processing",
    )

    def __init__(
        self, config: Config, info: ImageModelInfo, paths: Sequence[Path], batch_size: int
    ) -> None:
        top_k, min_score = info.task.resolve_options(0, None)
        self.request = info.task.resolve_request(InferenceRequest(top_k=top_k, min_score=min_score))
        self.gpu_decode_indices = set(range(batch_size) if config.gpu is not None else ())
        self._info, self._decoder = info, FileDecoder(config.max_pixels)
        files = self._read_files(paths) if paths else _generate_jpegs()
        self._files = list(itertools.islice(itertools.cycle(files), batch_size))
        self._noun = "image" if paths else "synthetic JPEG"

    def __str__(self) -> str:
        return f"a batch of {len(self._files)} {self._noun}{'s' * (len(self._files) > 1)}"

    def stage_jobs(self) -> Iterator[StagedJob]:
        preprocess = self._info.preprocess
        for index, file in enumerate(self._files):
            jpeg = parse_jpeg_header(file) if index in self.gpu_decode_indices else None
            if jpeg and jpeg.is_progressive:  # A lane cannot decode it; the decode stage does.
                jpeg = None
            layout, data = (
                (jpeg.layout, file) if jpeg else self._decoder.decode(file, preprocess=preprocess)
            )
            samples = pack_samples(preprocess, layout, ())
            job = Job(index, size=len(data), samples=samples, jpeg=jpeg)
            if self._info.task.raster_spec:
                job.raster_size, _ = estimate_raster_bytes(self._info.task, samples)
            yield job, [(0, data)]

    def get_network_inputs(self) -> Arrays:
        info = self._info
        images = (self._decoder.decode(file, preprocess=info.preprocess) for file in self._files)
        return preprocess_images(info, list(images))

    def _read_files(self, paths: Sequence[Path]) -> Iterator[memoryview]:
        for path in paths:
            file_paths = list_visible_files(path) if path.is_dir() else [path]
            file = None
            for file, _ in iterate_images(file_paths, self._decoder, self._info.preprocess):
                yield file
            if file is None:
                raise InvalidInputError(f"there is no readable image at {path}")


class TensorBatch:
    STAGES = ("Front end: copy to the ring", "Gather the inputs", "", "Network")

    def __init__(self, model: Model, input_flags: Sequence[str], size: int | None) -> None:
        self._info = info = model.info
        self.request = InferenceRequest(output_names=tuple(spec.name for spec in info.outputs))
        loaded = dict(_read_input(info.inputs, text) for text in input_flags)
        batched_specs = [spec for spec in info.inputs if spec.shape[:1] == (-1,)]
        if size not in (None, 1) and not batched_specs:
            raise InvalidInputError(f"--batch-size is {size}, but {info.name} has a fixed batch")
        row_counts = {len(loaded[spec.name]) for spec in batched_specs if spec.name in loaded}
        if size and (others := row_counts - {size}):
            raise InvalidInputError(f"--batch-size is {size}, but --input has {max(others)} rows")
        size = size or max(row_counts, default=None)
        shapes = [
            (size, *shape[1:]) if size and spec in batched_specs else shape
            for spec, shape in zip(info.inputs, get_optimal_shapes(model)[0], strict=True)
        ]
        synthetic = zip(info.inputs, generate_synthetic_tensors(info, shapes)[0], strict=True)
        self._arrays = [loaded.get(spec.name, array) for spec, array in synthetic]

    def __str__(self) -> str:
        pairs = zip(self._info.inputs, self._arrays, strict=True)
        return format_tensor_specs(*(spec._replace(shape=array.shape) for spec, array in pairs))

    def stage_jobs(self) -> Iterator[StagedJob]:
        arrays = self._arrays
        *offsets, size = itertools.accumulate((align_size(a.nbytes) for a in arrays), initial=0)
        tensors = tuple(map(TensorRef, (array.shape for array in arrays), offsets))
        row_count = len(arrays[0]) if self._info.max_batch_size else 1
        job = Job(0, size=size, tensors=tensors, row_count=row_count)
        buffers = (array.reshape(-1).view(np.uint8).data for array in arrays)
        yield job, list(zip(offsets, buffers, strict=True))

    def get_network_inputs(self) -> Arrays:
        return self._arrays


async def _time_stages(
    lane: Lane, ring: Ring, batch: ImageBatch | TensorBatch, run_count: int
) -> list[tuple[str, float]]:
    """Returns each stage's median duration, with no other batch in flight."""
    writer = RingWriter(ring, 0)
    timings: list[tuple[float, ...]] = []
    while len(timings) < _WARM_UP_RUNS + run_count:
        start_time = time.perf_counter()
        staged_jobs = list(batch.stage_jobs())
        jobs = [job for job, _ in staged_jobs]
        block, byte_count = None, _check_limits(lane, writer, jobs)
        for job, buffers in staged_jobs:
            job.offset = await writer.allocate(job.range_size)
            for offset, data in buffers:
                writer.memory[job.offset + offset : job.offset + offset + len(data)] = data
        submit_time = time.perf_counter()
        if lane.frame_pool and byte_count <= lane.max_pixel_bytes:
            block = await lane.frame_pool.reserve_block(byte_count)
        results, stage_seconds = await lane.run_batch([(batch.request, job) for job in jobs], block)
        if block:
            block.release_reference()
        overhead = max(0.0, time.perf_counter() - submit_time - sum(stage_seconds))
        timings.append((submit_time - start_time, *stage_seconds, overhead))
        for job, result in zip(jobs, results, strict=True):
            writer.free(job.offset, job.range_size)
            if isinstance(result, GpuDecodeError) and isinstance(batch, ImageBatch):
                batch.gpu_decode_indices.remove(job.id)
                timings.clear()
            elif isinstance(result, FramelaneError):
                raise result
    medians = map(statistics.median, zip(*timings[_WARM_UP_RUNS:], strict=True))
    stages = zip((*batch.STAGES, "Dispatch, wait and split the results"), medians, strict=True)
    return [(name, seconds) for name, seconds in stages if seconds]


def _check_limits(lane: Lane, writer: RingWriter, jobs: Sequence[Job]) -> int:
    """Returns the device memory that `jobs` need, in bytes, if `lane` can run them as one batch."""
    if (row_count := sum(job.sample_count for job in jobs)) > lane.max_batch_size:
        raise InvalidInputError(
            f"the batch size is {row_count}; the model's largest is {lane.max_batch_size}, "
            "which framelane build --max-batch-size changes"
        )
    max_bytes = lane.max_pixel_bytes if len(jobs) > 1 else writer.max_frame_bytes
    if (byte_count := sum(job.pixel_bytes for job in jobs)) > max_bytes:
        raise InvalidInputError(
            f"the batch needs {byte_count // MIB} MiB; a lane's limit is {max_bytes // MIB} MiB, "
            "so use a smaller --batch-size"
        )
    ring_bytes = sum(align_size(job.range_size) for job in jobs)
    if ring_bytes > (max_bytes := writer.partition_bytes if len(jobs) > 1 else max_bytes):
        raise InvalidInputError(
            f"the batch and its results take {ring_bytes // MIB} MiB; the limit is "
            f"{max_bytes // MIB} MiB, so use a smaller --batch-size"
        )
    return byte_count


def _generate_jpegs() -> Iterator[memoryview]:
    for layout, pixels in generate_synthetic_images():
        file = io.BytesIO()
        Image.frombytes("RGB", layout.oriented_size, pixels).save(file, "JPEG", quality=90)
        yield memoryview(file.getvalue())


def _read_input(specs: Sequence[TensorSpec], text: str) -> tuple[str, NDArray[Any]]:
    name, _, path = text.partition("=")
    spec = next((spec for spec in specs if spec.name == name), None)
    if spec is None or not path:
        raise InvalidInputError(
            f"--input {text}: expected NAME=FILE.npy, for one of {format_tensor_specs(*specs)}"
        )
    with Path(path).expanduser().open("rb") as file:
        try:
            array = np.asarray(np.lib.format.read_array(file), order="C")
        except ValueError as error:
            raise InvalidInputError(f"{path} is not a .npy file of numbers: {error}") from error
    spec.validate_input(str(array.dtype), array.shape)  # Unlike `name`, it has the byte order.
    return name, array
