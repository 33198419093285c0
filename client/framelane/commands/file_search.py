"""Expands the FILE arguments lazily: files, directories, and lists of files on standard input."""

from __future__ import annotations

import io
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import cast

from framelane.commands.common import Reporter, UsageError

# A file's path, and its path relative to the directory argument or else its name.
type InputFile = tuple[str, str]

_STANDARD_INPUT = "-"
_MAX_PATH_BYTES = 2**16
_IMAGE_EXTENSION = re.compile(
    r"\.(a?png|avifs?|bmp|gif|hei[cf]s?|hif|j2[ck]|jfif|jp[2cefx]|jpe?g|jxl|mpo"
    r"|p[abgnp]m|tiff?|webp)\Z",
    re.IGNORECASE,
)


class FileSearch:
    def __init__(
        self,
        arguments: Sequence[str],
        reporter: Reporter | None,
        excluded_directories: Iterable[str | None] = (),
    ) -> None:
        self._arguments = arguments
        self._log_error = reporter.log_error if reporter else lambda _: None
        self._excluded_paths = {os.path.realpath(path) for path in excluded_directories if path}
        self._skipped_count = 0
        self._first_skipped_path = ""

    def __iter__(self) -> Iterator[InputFile]:
        for argument in self._arguments:
            if argument == _STANDARD_INPUT:
                for path in _read_paths(cast(io.BufferedReader, sys.stdin.buffer)):
                    yield path, os.path.basename(path)  # noqa: PTH119 - a Path is slow to create
            elif os.path.isdir(argument):  # noqa: PTH112 - Path.is_dir can raise, and reads "" as "."
                yield from self._search_directory(argument)
            else:
                yield argument, Path(argument).name

    def count_files(self) -> int | None:
        """Search again, silently. Return None if the list can be read only once."""
        if _STANDARD_INPUT in self._arguments:
            return None
        return sum(1 for _ in FileSearch(self._arguments, None, self._excluded_paths))

    def describe_skipped_files(self) -> str | None:
        if self._skipped_count == 1:
            return f"skipped 1 file without an image extension: {self._first_skipped_path}"
        if self._skipped_count:
            return (
                f"skipped {self._skipped_count} files without an image extension, "
                f"such as {self._first_skipped_path}"
            )
        return None

    def _search_directory(self, directory: str) -> Iterator[InputFile]:
        errors: list[OSError] = []
        has_images = False
        for parent, subdirectories, names in os.walk(directory, onerror=errors.append):
            subdirectories[:] = sorted(
                name
                for name in subdirectories
                if not name.startswith(".")
                and os.path.realpath(Path(parent, name)) not in self._excluded_paths
            )
            # Strings, because creating a Path for each file would cost more than reading it.
            prefix = _get_path_prefix(Path(parent))
            relative_prefix = _get_path_prefix(Path(parent).relative_to(directory))
            for name in sorted(names):
                if name.startswith("."):
                    continue
                if _IMAGE_EXTENSION.search(name):
                    has_images = True
                    yield prefix + name, relative_prefix + name
                else:
                    self._skipped_count += 1
                    self._first_skipped_path = self._first_skipped_path or prefix + name
        for error in errors:
            self._log_error(f"cannot read {error.filename}: {error.strerror}")
        if not has_images and not errors:
            self._log_error(f"{directory}: no image files in this directory")


def _read_paths(file: io.BufferedReader) -> Iterator[str]:
    """Paths are separated by NUL, as `find -print0` writes them, or else by line breaks."""
    separator, remainder = b"", b""
    while data := file.read(_MAX_PATH_BYTES):
        separator = separator or (b"\0" if b"\0" in data else b"\n")
        *lines, remainder = (remainder + data).split(separator)
        if len(remainder) > _MAX_PATH_BYTES:
            raise UsageError("standard input must be a list of paths, one on each line")
        yield from _decode_paths(lines, separator)
    yield from _decode_paths([remainder], separator)


def _decode_paths(lines: Iterable[bytes], separator: bytes) -> Iterator[str]:
    if separator == b"\n":
        lines = (line.removesuffix(b"\r") for line in lines)
    return map(os.fsdecode, filter(None, lines))


def _get_path_prefix(directory: Path) -> str:
    """Return `directory` with a trailing separator, or "" for the current directory."""
    return str(directory / "_")[:-1]
