"""The part of `framelane infer` that processes video files and cameras."""

from __future__ import annotations

import logging
import os
import queue
import sys
import threading
from argparse import Namespace
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Never

from framelane.commands.common import Reporter, UsageError, build_request_options
from framelane.commands.formats import ResultWriter
from framelane.commands.options import MAX_SECONDS
from framelane.flags import Parser, create_float_parser
from framelane.video_urls import is_url, is_video_name

if TYPE_CHECKING:
    from tqdm import tqdm

    from framelane.base_client import VideoOptions
    from framelane.client import Client
    from framelane.video import VideoResult, VideoStream

_MAX_CONCURRENT_FILES = 16  # Cameras never end, so they all run at once.
_MAX_QUEUED_GROUPS = 64


def add_video_options(parser: Parser) -> None:
    add_option = parser.add_argument_group("video").add_argument
    add_option(
        "--track",
        action="store_true",
        help="give each detection a track_id, and count the tracks by label (default: off)",
    )
    add_option(
        "--max-fps",
        type=create_float_parser(0.000001, 1_000_000),
        metavar="X",
        help="run the model on at most this many frames per second of video (default: all)",
    )
    add_option(
        "--keyframes-only",
        action="store_true",
        help="decode only keyframes, and run the model on them (default: off)",
    )
    add_option(
        "--reconnect-seconds",
        type=create_float_parser(0, MAX_SECONDS),
        metavar="SECONDS",
        help="how long to reconnect to a camera that has dropped (default: no limit)",
    )


def split_video_arguments(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return the arguments that name images, and those that name videos."""
    groups: tuple[list[str], list[str]] = [], []
    for argument in arguments:
        groups[is_video_name(argument) and not os.path.isdir(argument)].append(argument)  # noqa: PTH112
    return groups


class _Job:
    """One source, and the statistics of its results."""

    def __init__(self, stream: VideoStream) -> None:
        self.stream, self.name = stream, stream.source.name
        self.next_frame_index = self.result_count = self.dropped_count = self.failed_count = 0
        self.first_error = ""
        self.labels_by_track: defaultdict[int, Counter[str]] = defaultdict(Counter)

    def count_result(self, result: VideoResult) -> None:
        self.result_count += 1
        self.next_frame_index = result.frame_index + 1
        if result.dropped:
            self.dropped_count += 1
        elif result.error is not None:
            self.failed_count += 1
            self.first_error = self.first_error or f"frame {result.frame_index}: {result.error}"
        for prediction in result.message.predictions:
            for detection in prediction.detections:
                if detection.HasField("track_id"):
                    self.labels_by_track[detection.track_id][detection.label] += 1

    def report_statistics(self, reporter: Reporter, has_tracks: bool) -> None:
        if self.failed_count:
            counts = f"{self.failed_count} of {self.result_count} frames failed"
            reporter.log_error(f"{self.name}: {counts}, such as {self.first_error}")
        if self.dropped_count:
            counts = f"{self.dropped_count} of {self.result_count} frames"
            reporter.log_message(f"{self.name}: dropped {counts} while the model was busy")
        if has_tracks and self.result_count:
            # A track's label is the one that most of its detections have.
            labels = Counter(each.most_common(1)[0][0] for each in self.labels_by_track.values())
            counts = ", ".join(f"{label} {count}" for label, count in labels.most_common())
            reporter.log_message(f"{self.name}: distinct tracks: {counts or 'none'}")


class _ReporterHandler(logging.Handler):
    def __init__(self, reporter: Reporter) -> None:
        super().__init__()
        self._reporter = reporter

    def emit(self, record: logging.LogRecord) -> None:
        self._reporter.log_message(record.getMessage())


class VideoRunner:
    """Threads run the sources, and the calling thread writes their results."""

    def __init__(
        self, client: Client, sources: Sequence[str], options: Namespace, reporter: Reporter
    ) -> None:
        self._options, self._reporter = options, reporter
        video_options: VideoOptions = {
            **build_request_options(options),
            "drop_stale": None,
            "track": options.track,
            "max_fps": options.max_fps,
            "keyframes_only": options.keyframes_only,
            "reconnect_seconds": options.reconnect_seconds,
            "timeout": options.timeout,
        }
        try:
            self._jobs = [
                _Job(client._create_video_stream(source, options.model, video_options))
                for source in sources
            ]
        except ImportError:
            raise UsageError("video requires PyAV: in a clone, pip install '.[video]'") from None
        # A job's results, and finally its exception or None.
        self._events: queue.Queue[tuple[_Job, list[VideoResult] | Exception | None]] = queue.Queue(
            _MAX_QUEUED_GROUPS
        )
        self._running_jobs: set[_Job] = set()

    def run_jobs(self, writer: ResultWriter, progress_bar: tqdm[Never] | None) -> None:
        waiting_files = deque(job for job in self._jobs if not is_url(job.name))
        logger, handler = logging.getLogger("framelane"), _ReporterHandler(self._reporter)
        logger.addHandler(handler)
        if progress_bar is not None:
            progress_bar.unit, progress_bar.total = " frames", None
            progress_bar.reset()
        try:
            for job in self._jobs:
                if is_url(job.name):
                    self._start_job(job)
            max_count = len(self._running_jobs) + _MAX_CONCURRENT_FILES
            while self._running_jobs or waiting_files:
                while waiting_files and len(self._running_jobs) < max_count:
                    self._start_job(waiting_files.popleft())
                job, event = self._events.get()
                if isinstance(event, list):
                    self._write_results(job, event, writer, progress_bar)
                else:
                    self._finish_job(job, event)
        finally:
            self._stop_jobs()
            logger.removeHandler(handler)

    def _start_job(self, job: _Job) -> None:
        self._running_jobs.add(job)
        threading.Thread(target=self._run_job, args=(job,), daemon=True).start()

    def _run_job(self, job: _Job) -> None:
        error = None
        try:
            with ExitStack() as stack:
                video_writer = None
                if self._options.draw is not None:
                    from framelane.commands.video_drawing import AnnotatedVideoWriter

                    video_writer = AnnotatedVideoWriter(self._options.draw, job.name)
                    job.stream.on_item = stack.enter_context(closing(video_writer)).add_item
                for results in stack.enter_context(closing(job.stream)).iterate_result_groups():
                    self._events.put((job, results))
                    if video_writer:
                        for result in results:
                            video_writer.add_result(result)
        except Exception as raised:
            error = raised
        self._events.put((job, error))

    def _write_results(
        self,
        job: _Job,
        results: list[VideoResult],
        writer: ResultWriter,
        progress_bar: tqdm[Never] | None,
    ) -> None:
        previous_index = job.next_frame_index
        for result in results:
            job.count_result(result)
            writer.write_result(job.name, result)
        if job.stream.source.is_live:
            sys.stdout.flush()
        if progress_bar is not None:
            if not previous_index:
                counts = [each.stream.source.frame_count for each in self._jobs]
                progress_bar.total = sum(counts) if all(counts) else None
            progress_bar.update(job.next_frame_index - previous_index)

    def _finish_job(self, job: _Job, error: Exception | None) -> None:
        from framelane.errors import FramelaneError

        self._running_jobs.remove(job)
        job.report_statistics(self._reporter, self._options.track)
        if isinstance(error, FramelaneError):
            message = str(error)
            self._reporter.log_error(message if job.name in message else f"{job.name}: {message}")
        elif isinstance(error, OSError):
            self._reporter.log_error(f"cannot draw {job.name}: {error.strerror}")
        elif error:
            raise error

    def _stop_jobs(self) -> None:
        """After an interrupt, this completes the annotated videos and reports the counts."""
        for job in self._running_jobs:
            job.stream.close()
        while self._running_jobs:
            job, event = self._events.get()
            if not isinstance(event, list):
                self._finish_job(job, None)
