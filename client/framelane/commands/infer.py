"""`framelane infer`: sends image files and videos to a server and writes the results."""

from __future__ import annotations

import io
import itertools
import os
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Never

from framelane import DEFAULT_CONNECTIONS
from framelane.commands.client_pool import ClientPool
from framelane.commands.common import Reporter, UsageError, build_request_options, create_client
from framelane.commands.file_search import FileSearch, InputFile
from framelane.commands.formats import JsonLinesWriter, ResultWriter
from framelane.commands.options import (
    add_connection_options,
    add_request_options,
    add_retry_options,
)
from framelane.commands.video_infer import VideoRunner, add_video_options, split_video_arguments
from framelane.flags import Parser, create_integer_parser
from framelane.video_urls import redact_url

if TYPE_CHECKING:
    from tqdm import tqdm

    from framelane.client import Client
    from framelane.commands.parquet_format import ParquetWriter

_FORMATS = ("table", "jsonl", "csv", "parquet")
# A job with this many files is large: it is listed lazily, and gains from more processes.
_LARGE_JOB_FILE_COUNT = 4096
_MAX_DEFAULT_PROCESSES = 4
_CORES_PER_PROCESS = 4


def create_parser() -> Parser:
    parser = Parser(
        prog="framelane infer",
        description="Send images or videos to a server and print the results.",
    )
    add_request_options(parser, accepts_videos=True)
    add_video_options(parser)
    add_option = parser.add_argument_group("output").add_argument
    add_option(
        "--format",
        choices=_FORMATS,
        help="output format: an aligned table, JSON Lines, CSV or Parquet; parquet requires "
        "--output and the parquet extra (default: the extension of --output, or else table, "
        "or jsonl for video)",
    )
    add_option(
        "--output",
        metavar="PATH",
        help="new file for the results; for parquet, a directory, from which the same command "
        "resumes (default: standard output)",
    )
    add_option(
        "--draw",
        metavar="DIR",
        help="also save each image to this directory as a JPEG, and each video as an MP4, "
        "annotated with its results; "
        "existing files are never overwritten (default: none)",
    )
    add_retry_options(parser)
    add_connection_options(parser, DEFAULT_CONNECTIONS).add_argument(
        "--processes",
        type=create_integer_parser(1, 256),
        metavar="N",
        help=f"number of processes that send files (default: 1 for fewer than "
        f"{_LARGE_JOB_FILE_COUNT} files, or else one for every {_CORES_PER_PROCESS} cores, "
        f"up to {_MAX_DEFAULT_PROCESSES})",
    )
    return parser


def run_command(options: Namespace, reporter: Reporter) -> None:
    image_arguments, videos = split_video_arguments(options.files)
    if not videos and (options.track or options.max_fps or options.keyframes_only):
        raise UsageError(
            "--track, --max-fps and --keyframes-only need a video file or a camera URL"
        )
    output_format = _select_format(options, "jsonl" if videos else "table")
    search = FileSearch(image_arguments, reporter, [options.draw, options.output])
    remaining_files = iter(search)
    first_files = list(itertools.islice(remaining_files, _LARGE_JOB_FILE_COUNT))
    is_large_job = len(first_files) == _LARGE_JOB_FILE_COUNT
    files: Iterator[InputFile] = itertools.chain(first_files, remaining_files)
    with ExitStack() as stack:
        pool = None
        if (process_count := _select_process_count(options, is_large_job)) > 1:
            pool = stack.enter_context(closing(ClientPool(process_count)))
        settings = {"connections": options.connections, "retry_seconds": options.retry_seconds}
        client, security = create_client(options, **settings)
        stack.enter_context(client)
        image_writer = None
        if options.draw is not None:
            from framelane.commands.drawing import AnnotatedImageWriter

            image_writer = AnnotatedImageWriter(options.draw, reporter)
            stack.callback(image_writer.close)
        progress_bar = None
        if sys.stderr.isatty():
            file_count = search.count_files() if is_large_job else len(first_files)
            progress_bar = _start_progress_bar(file_count, reporter, stack)

        writer: ResultWriter
        if output_format == "parquet":
            writer = _open_parquet_writer(options, client, reporter, bool(videos))
            files = _skip_stored_files(files, writer, progress_bar)
        else:
            write_text = _open_text_output(options.output, output_format, progress_bar, stack)
            writer = _create_text_writer(output_format, write_text, first_files, videos)
        stack.callback(writer.close)

        files, files_to_send = itertools.tee(files)
        paths = (path for path, _ in files_to_send)
        request_options = build_request_options(options)
        if pool:
            client_arguments = {"address": options.server, **settings, **security}
            results = pool.map_files(
                client_arguments, paths, options.model, options.timeout, request_options
            )
        else:
            results = client.map(paths, options.model, timeout=options.timeout, **request_options)
        for result, (path, relative_path) in zip(results, files, strict=True):
            if result.error is not None:
                reporter.log_error(f"{path}: {result.error}")
            elif image_writer:
                image_writer.add_image(path, relative_path, result)
            writer.write_result(path, result)
            if progress_bar is not None:
                progress_bar.update()
        if message := search.describe_skipped_files():
            reporter.log_message(message)
        if videos:
            VideoRunner(client, videos, options, reporter).run_jobs(writer, progress_bar)


def _select_format(options: Namespace, default: str) -> str:
    extension = Path(options.output or "").suffix.lower().removeprefix(".")
    output_format: str = options.format or (extension if extension in _FORMATS else default)
    if output_format == "parquet" and not options.output:
        raise UsageError("--format parquet requires --output DIRECTORY")
    return output_format


def _select_process_count(options: Namespace, is_large_job: bool) -> int:
    if any(
        argument.startswith(("/dev/fd/", "/dev/stdin", "/proc/self/")) for argument in options.files
    ):
        return 1  # Other processes do not have this one's file descriptors.
    default_count = min((os.cpu_count() or 1) // _CORES_PER_PROCESS, _MAX_DEFAULT_PROCESSES)
    return int(options.processes or (default_count if is_large_job else 1))


def _start_progress_bar(
    file_count: int | None, reporter: Reporter, stack: ExitStack
) -> tqdm[Never]:
    from tqdm import tqdm

    progress_bar = stack.enter_context(
        tqdm(total=file_count, unit=" images", leave=False, dynamic_ncols=True)
    )
    reporter.write_line = lambda line: progress_bar.write(line, sys.stderr)
    return progress_bar


def _open_text_output(
    path: str | None, output_format: str, progress_bar: tqdm[Never] | None, stack: ExitStack
) -> Callable[[str], object]:
    """Return a function that writes text without corrupting the progress bar."""
    if path is not None:
        try:
            file = Path(path).open("x", encoding="utf-8", errors="backslashreplace")  # noqa: SIM115
        except OSError as error:
            raise UsageError(f"cannot create {path}: {error.strerror}") from None
        return stack.enter_context(file).write
    if output_format == "csv" and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    if progress_bar is not None and sys.stdout.isatty():
        return lambda text: progress_bar.write(text, end="")
    return sys.stdout.write


def _create_text_writer(
    output_format: str,
    write_text: Callable[[str], object],
    first_files: list[InputFile],
    videos: list[str],
) -> ResultWriter:
    from framelane.commands.csv_format import CsvWriter
    from framelane.commands.table_format import TableWriter

    if output_format == "table":
        names = [*(path for path, _ in first_files), *map(redact_url, videos)]
        return TableWriter(write_text, names, has_frames=bool(videos))
    writer_type = CsvWriter if output_format == "csv" else JsonLinesWriter
    return writer_type(write_text, has_frames=bool(videos))


class _PandasBlocker:
    """PyArrow imports pandas, if installed, only to check types. That takes half a second."""

    def find_spec(self, name: str, *_: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)


def _open_parquet_writer(
    options: Namespace, client: Client, reporter: Reporter, has_frames: bool
) -> ParquetWriter:
    sys.meta_path.insert(0, _PandasBlocker())
    try:
        from framelane.commands.parquet_format import ParquetWriter
    except ModuleNotFoundError as error:
        raise UsageError(
            f"--format parquet requires {error.name}: in a clone, pip install '.[parquet]'"
        ) from None
    settings = {"model": options.model, **build_request_options(options)}
    del settings["priority"], settings["version"]  # Each row has its `model_version`.
    if not options.model and len(models := client.models(timeout=options.timeout)) == 1:
        settings["model"] = models[0].name
    if has_frames:
        settings |= {key: vars(options)[key] for key in ("track", "max_fps", "keyframes_only")}
    writer = ParquetWriter(options.output, settings, has_frames=has_frames)
    if writer.stored_row_count:
        reporter.log_message(f"resuming: {options.output} has {writer.stored_row_count} rows")
    return writer


def _skip_stored_files(
    files: Iterable[InputFile], writer: ParquetWriter, progress_bar: tqdm[Never] | None
) -> Iterator[InputFile]:
    for file in files:
        if not writer.claim_stored_row(file[0]):
            yield file
        elif progress_bar is not None:
            progress_bar.update()
