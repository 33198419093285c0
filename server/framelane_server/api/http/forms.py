"""Reads the files of an upload: a multipart form, or a body that is one file."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import NamedTuple

import multipart  # type: ignore[import-untyped]

from framelane_server.common.config import MIB
from framelane_server.common.errors import InvalidInputError, quote_text

_BYTES_PER_ITERATION, _FILES_PER_ITERATION = 4 * MIB, 128


class UploadedFile(NamedTuple):
    name: str | None  # None if the file is the whole body.
    data: memoryview


async def parse_upload(
    content_type: str, body: bytearray, check_file_count: Callable[[int], None]
) -> list[UploadedFile]:
    """Moves a form's files to the start of `body`, so that they need no other memory."""
    media_type, options = multipart.parse_options_header(content_type)
    if media_type != "multipart/form-data":
        return [UploadedFile(None, memoryview(body))]
    files: list[UploadedFile] = []
    view, name, start, end = memoryview(body), "", 0, 0
    try:
        with multipart.PushMultipartParser(options.get("boundary", "")) as parser:
            for offset in range(0, len(body), _BYTES_PER_ITERATION):
                if offset:
                    await asyncio.sleep(0)
                for event in parser.parse(bytes(view[offset : offset + _BYTES_PER_ITERATION])):
                    if isinstance(event, multipart.MultipartSegment):
                        check_file_count(len(files) + 1)
                        name, start = _get_file_name(event), end
                    elif event is None:
                        files.append(UploadedFile(name, view[start:end]))
                        if len(files) % _FILES_PER_ITERATION == 0:
                            await asyncio.sleep(0)
                    else:
                        view[end : end + len(event)] = event
                        end += len(event)
    except multipart.MultipartError as error:
        raise InvalidInputError(f"the body is not a valid form: {quote_text(str(error))}") from None
    if not files:
        raise InvalidInputError("the form has no files")
    return files


def _get_file_name(segment: multipart.MultipartSegment) -> str:
    if segment.filename is None:
        raise InvalidInputError(
            f"the form field {quote_text(segment.name or '')} is not a file: options are query "
            "parameters, and curl sends a file with -F image=@FILE"
        )
    return str(segment.filename)
