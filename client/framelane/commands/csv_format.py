"""CSV output. Values that have no fixed columns, such as masks, are JSON in one cell."""

from __future__ import annotations

import csv
import io
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from framelane.commands.formats import FRAME_COLUMNS, TextWriter
from framelane.flags import printable
from framelane.results import Box, OrientedBox, Result
from framelane.serialization import Record

type _Row = dict[str, Any]

_CLASS_COLUMNS = ("score", "index", "label")
_DETECTION_COLUMNS = (*_CLASS_COLUMNS, *Box._fields)
_ENSEMBLE_COLUMNS = ("step", "id", "parent_id", *_DETECTION_COLUMNS, "details", "crops_truncated")
_NON_DETAIL_KEYS = (*_CLASS_COLUMNS, "box", "track_id", "steps")
_CONTROL_CHARACTER = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_FORMULA_START = re.compile(r"\s*[-=+@\uff0d\uff1d\uff0b\uff20]")


class CsvWriter(TextWriter):
    """The first row with a result defines the columns, so rows before it are buffered."""

    def __init__(self, write_text: Callable[[str], object], *, has_frames: bool = False) -> None:
        super().__init__(write_text, has_frames=has_frames)
        self._columns: list[str] = []
        self._buffered_rows: list[_Row] = []

    def write_result(self, path: str, result: Result) -> None:
        if result.error is not None:
            return
        # With this prefix, the path still names the same file.
        source: _Row = {"file": _escape_cell(path, "./")}
        record = result.to_dict()
        if self._has_frames:
            source |= {name: record.get(name) for name in FRAME_COLUMNS}
        rows = [source | row for row in _create_rows(record)]
        self._buffered_rows += rows or [source]
        if rows and not self._columns:
            self._write_header(rows[0])
        if self._columns:
            self._write_buffered_rows()

    def close(self) -> None:
        if self._buffered_rows:
            self._write_header([*self._buffered_rows[0], *_DETECTION_COLUMNS])
            self._write_buffered_rows()

    def _write_header(self, columns: Iterable[str]) -> None:
        self._columns = [name for name in columns if name != "track_id"]
        if self._has_frames and "left" in self._columns:
            self._columns.append("track_id")  # The first frames have no confirmed tracks.
        self._write_text(_format_csv([self._columns]))

    def _write_buffered_rows(self) -> None:
        rows, self._buffered_rows = self._buffered_rows, []
        self._write_text(_format_csv(map(row.get, self._columns) for row in rows))


def _create_rows(record: Record) -> list[_Row]:
    if "steps" in record:
        defaults = dict.fromkeys(_ENSEMBLE_COLUMNS) | {
            "crops_truncated": int("crops_truncated" in record)
        }
        rows = _iterate_step_rows(record["steps"], None, itertools.count())
        return [defaults | row for row in rows]
    if "classes" in record:
        return list(map(_create_class_row, record["classes"]))
    if "embedding" in record:
        return [{f"e{index}": value for index, value in enumerate(record["embedding"])}]
    if "depth" in record:
        return [_create_tensor_row("depth", record["depth"])]
    if "tensors" in record:
        return [_create_tensor_row(name, tensor) for name, tensor in record["tensors"].items()]
    return list(map(_create_detection_row, record.get("detections", ())))


def _create_class_row(entry: Record) -> _Row:
    row = {"score": entry["score"], "index": entry["index"]}
    row["label"] = _escape_cell(entry["label"], "'")
    if "box" in entry:
        row.update(zip(Box._fields, entry["box"], strict=True))
    if "track_id" in entry:
        row["track_id"] = entry["track_id"]
    return row


def _create_detection_row(detection: Record) -> _Row:
    row = _create_class_row(detection)
    if "oriented_box" in detection:
        row.update(zip(OrientedBox._fields, detection["oriented_box"], strict=True))
    return row | {
        key: _format_json(detection[key]) for key in ("mask", "keypoints") if key in detection
    }


def _create_tensor_row(name: str, tensor: Record) -> _Row:
    return {"name": _escape_cell(name, "'"), "tensor": _format_json(tensor)}


def _iterate_step_rows(steps: Record, parent_id: int | None, ids: Iterator[int]) -> Iterator[_Row]:
    """Yield a row for each class, each detection, and each step that has neither."""
    for name, record in steps.items():
        step: _Row = {"step": _escape_cell(name, "'"), "parent_id": parent_id}
        entries = record.get("classes") or record.get("detections")
        if not entries:
            yield step | {"id": next(ids), "details": _format_json(record)}
        for entry in entries or ():
            row = step | {"id": next(ids)} | _create_class_row(entry)
            details = {k: v for k, v in entry.items() if k not in _NON_DETAIL_KEYS}
            yield row | {"details": _format_json(details) if details else None}
            yield from _iterate_step_rows(entry.get("steps", {}), row["id"], ids)


def _format_json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


def _escape_cell(text: str, prefix: str) -> str:
    """Escape control characters, and prepend `prefix` if a spreadsheet would see a formula."""
    text = _CONTROL_CHARACTER.sub(lambda match: printable(match[0]), text)
    return prefix + text if _FORMULA_START.match(text) else text


def _format_csv(rows: Iterable[Iterable[object]]) -> str:
    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n").writerows(rows)
    return text.getvalue()
