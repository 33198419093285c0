"""Parquet output: a directory of part files, from which an interrupted job resumes.

A part is renamed only when it is complete, and the parts are the only record of
progress. So the directory is a valid data set at every moment, with one row for each finished file.
"""

from __future__ import annotations

import fcntl
import json
import os
import re
import sqlite3
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from framelane.commands.common import UsageError
from framelane.commands.formats import ResultWriter
from framelane.commands.parquet_schema import Row, create_row, get_column_types
from framelane.results import Result
from framelane.video import VideoResult
from framelane.video_urls import is_url

_PART_NAME = re.compile(r"part-(\d+)\.parquet")
_TEMPORARY_NAME = ".part.tmp"  # Readers of a data set ignore names that start with a dot.
_SETTINGS_KEY = b"framelane.settings"
_FRAME_TYPES = {"frame_index": pa.int64(), "timestamp": pa.float64()}
_MAX_PART_BYTES = 64 * 2**20
# The interval doubles, so a short job saves its progress early and a long one has few parts.
_INITIAL_PART_SECONDS = 1
_MAX_PART_SECONDS = 60
# Rows are Python objects until they are converted, a batch at a time.
_MAX_BATCH_ROWS = 256
_MAX_BATCH_BYTES = 4 * 2**20


class ParquetWriter(ResultWriter):
    """`settings` are the options that affect the results. A resumed job must have the same."""

    def __init__(
        self, output_directory: str, settings: Mapping[str, object], *, has_frames: bool = False
    ) -> None:
        self._frame_types = _FRAME_TYPES if has_frames else {}
        self._directory = Path(output_directory)
        self._settings = dict(settings)
        self._schema: pa.Schema | None = None
        self._stored_schema: pa.Schema | None = None
        self._rows: list[Row] = []
        self._row_bytes = 0
        self._batches: list[pa.RecordBatch] = []
        self._batch_bytes = 0
        self._next_part_index = 0
        self._part_seconds = _INITIAL_PART_SECONDS
        self._part_deadline: float | None = None
        self._pending_write: Future[None] | None = None
        self.stored_row_count = 0
        with ExitStack() as stack:
            self._lock_directory(stack)
            # A temporary database on disk, so that memory use is independent of the row count.
            self._stored_files = stack.enter_context(closing(sqlite3.connect("")))
            self._read_parts()
            self._executor = stack.enter_context(ThreadPoolExecutor(1))
            self._resources = stack.pop_all()

    def claim_stored_row(self, path: str, frame_index: int | None = None) -> bool:
        """Return whether `path` has a row from an earlier run. Each row matches only once."""
        query = "UPDATE files SET row_count = row_count - 1 WHERE name = ? AND row_count > 0"
        return bool(
            self.stored_row_count
            and self._stored_files.execute(
                query, [_create_key(_escape_path(path), frame_index)]
            ).rowcount
        )

    def write_result(self, path: str, result: Result) -> None:
        """A failed file gets no row, so the next run retries it."""
        if result.error is not None:
            return
        prediction = result.message.predictions[0]
        if self._schema is None:
            self._schema = self._create_schema(get_column_types(prediction))
        row = create_row(prediction)
        if isinstance(result, VideoResult):
            # A video file is processed again from its start, but a camera has new frames.
            if not is_url(path) and self.claim_stored_row(path, result.frame_index):
                return
            row["frame_index"], row["timestamp"] = result.frame_index, result.timestamp
        row["file"], row["model_version"] = _escape_path(path), result.version
        self._rows.append(row)
        self._row_bytes += prediction.ByteSize()
        if len(self._rows) >= _MAX_BATCH_ROWS or self._row_bytes >= _MAX_BATCH_BYTES:
            self._convert_rows()
        now = time.monotonic()
        self._part_deadline = self._part_deadline or now + self._part_seconds
        if now >= self._part_deadline or self._batch_bytes >= _MAX_PART_BYTES:
            self._start_part_write()

    def close(self) -> None:
        with self._resources:
            self._start_part_write()
            self._wait_for_part_write()

    def _lock_directory(self, stack: ExitStack) -> None:
        try:
            self._directory.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(self._directory, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            (self._directory / _TEMPORARY_NAME).touch()  # Fails now if it is read-only.
            (self._directory / _TEMPORARY_NAME).unlink()
        except BlockingIOError:
            raise UsageError(f"another process is writing to {self._directory}") from None
        except OSError as error:
            raise UsageError(
                f"cannot write to the directory {self._directory}: {error.strerror}"
            ) from None

    def _read_parts(self) -> None:
        self._stored_files.execute(
            "CREATE TABLE files (name TEXT PRIMARY KEY, row_count INTEGER) WITHOUT ROWID"
        )
        insert = (
            "INSERT INTO files VALUES (?, 1) ON CONFLICT DO UPDATE SET row_count = row_count + 1"
        )
        for path in sorted(self._directory.glob("[!._]*")):
            if not (match := _PART_NAME.fullmatch(path.name)):
                raise UsageError(
                    f"--output must be a new or empty directory, or the output of an earlier run, "
                    f"but {self._directory} contains {path.name}"
                )
            try:
                with pq.ParquetFile(path) as part:
                    self._check_settings(path, part.schema_arrow)
                    self._stored_schema = part.schema_arrow
                    rows = part.read(["file", "frame_index"]).to_pylist()
            except (OSError, pa.ArrowException) as error:
                raise UsageError(
                    f"cannot read {path}: {error}; delete it to process its files again"
                ) from None
            keys = ([_create_key(row["file"], row.get("frame_index"))] for row in rows)
            self._stored_files.executemany(insert, keys)
            self.stored_row_count += len(rows)
            self._next_part_index = max(self._next_part_index, int(match[1]) + 1)

    def _check_settings(self, path: Path, schema: pa.Schema) -> None:
        if _SETTINGS_KEY not in (schema.metadata or {}):
            raise UsageError(f"{path} was not written by framelane: choose another --output")
        stored_settings = json.loads(schema.metadata[_SETTINGS_KEY])
        for name in sorted(stored_settings | self._settings):
            stored_value, value = stored_settings.get(name), self._settings.get(name)
            if stored_value != value:
                raise UsageError(
                    f"{self._directory} has results for {name}={stored_value!r}, but this run has "
                    f"{name}={value!r}: repeat the earlier options, or choose another --output"
                )

    def _create_schema(self, column_types: dict[str, pa.DataType]) -> pa.Schema:
        schema = pa.schema(
            {
                "file": pa.string(),
                **self._frame_types,
                **column_types,
                "model_version": pa.uint64(),
            },
            {_SETTINGS_KEY: json.dumps(self._settings)},
        )
        if self._stored_schema and not schema.equals(self._stored_schema):
            raise UsageError(
                f"the model's outputs differ from the columns in {self._directory}: "
                "pass the earlier --model-version, or choose another --output"
            )
        return schema

    def _convert_rows(self) -> None:
        rows, self._rows, self._row_bytes = self._rows, [], 0
        if rows:
            batch = pa.RecordBatch.from_pylist(rows, self._schema)
            self._batches.append(batch)
            self._batch_bytes += batch.nbytes

    def _start_part_write(self) -> None:
        self._convert_rows()
        self._wait_for_part_write()
        batches, self._batches, self._batch_bytes = self._batches, [], 0
        if batches:
            path = self._directory / f"part-{self._next_part_index:06}.parquet"
            self._next_part_index += 1
            self._pending_write = self._executor.submit(_write_part, path, batches)
        self._part_seconds = min(2 * self._part_seconds, _MAX_PART_SECONDS)
        self._part_deadline = None

    def _wait_for_part_write(self) -> None:
        pending_write, self._pending_write = self._pending_write, None
        if pending_write:
            pending_write.result()


def _write_part(path: Path, batches: list[pa.RecordBatch]) -> None:
    temporary_path = path.with_name(_TEMPORARY_NAME)
    try:
        with temporary_path.open("wb") as file:
            pq.write_table(pa.Table.from_batches(batches), file)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.rename(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def _create_key(name: str, frame_index: int | None) -> str:
    return f"{frame_index}:{name}"


def _escape_path(path: str) -> str:
    """Parquet strings are UTF-8, so any other byte in a file name is written as `\\udcXX`."""
    return path if path.isascii() else path.encode(errors="backslashreplace").decode()
