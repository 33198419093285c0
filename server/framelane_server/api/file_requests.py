"""Splits native requests that have only whole image files, without protobuf.

That is the usual form, and parsing it takes longer than all of admission. Any other form, valid or
not, is left to protobuf.
"""

from __future__ import annotations

from framelane_proto.v1 import vision_pb2 as pb
from framelane_server.api.parsing import MessageBytes, decode_varint, encode_tag, read_field
from framelane_server.frames.layout import FrameSource

_MAX_FIELDS = 256
_MAX_OPTION_BYTES = 1024
_ENCODED_TAG = encode_tag(pb.Image.ENCODED_FIELD_NUMBER)[0]
_IMAGES_TAG = encode_tag(pb.InferRequest.IMAGES_FIELD_NUMBER)[0]
_FRAMES_TAG = encode_tag(pb.StreamRequest.FRAMES_FIELD_NUMBER)[0]
# `StreamRequest` and `StreamFrame` have the same numbers for these.
_IMAGE_TAG = encode_tag(pb.StreamFrame.IMAGE_FIELD_NUMBER)[0]
_ID_TAG = pb.StreamFrame.ID_FIELD_NUMBER << 3

type StreamFile = tuple[int, memoryview]  # A frame's id and file.


def split_infer_request(data: MessageBytes) -> tuple[bytes, list[FrameSource]] | None:
    """Returns an `InferRequest` without its images, and their files."""
    view, size = memoryview(data), len(data)
    options, offset = b"", 0
    sources: list[FrameSource] = []
    for _ in range(_MAX_FIELDS):
        if offset >= size:
            return (options, sources) if offset == size else None
        tag, start, end = read_field(data, offset)
        if tag != _IMAGES_TAG:
            if len(options) + end - offset > _MAX_OPTION_BYTES:
                return None
            options += view[offset:end]
        elif file := _find_file(view, start, end):
            sources.append(FrameSource((file,)))
        else:
            return None
        offset = end
    return None


def split_stream_request(data: MessageBytes) -> tuple[bytes, list[StreamFile]] | None:
    """Returns a `StreamRequest` without its frames, and their files."""
    return _split_frames(memoryview(data), 0, len(data), True)


def _split_frames(
    view: memoryview, offset: int, message_end: int, is_request: bool
) -> tuple[bytes, list[StreamFile]] | None:
    options, frame_id, file = b"", 0, None
    frames: list[StreamFile] = []
    for _ in range(_MAX_FIELDS if is_request else 3):
        if offset >= message_end:
            if offset > message_end or not (frames or file):
                return None
            return options, frames if frames or not file else [(frame_id, file)]
        tag, start, end = read_field(view, offset)
        if tag == _IMAGE_TAG:
            if file or not (file := _find_file(view, start, end)):
                return None
        elif tag == _ID_TAG:
            if (frame_id := decode_varint(view, start)[0]) >> 64:
                return None
        elif not is_request:
            return None
        elif tag == _FRAMES_TAG:
            if not (frame := _split_frames(view, start, end, False)):
                return None
            frames += frame[1]
        elif len(options) + end - offset > _MAX_OPTION_BYTES:
            return None
        else:
            options += view[offset:end]
        offset = end
    return None


def _find_file(view: memoryview, start: int, end: int) -> memoryview | None:
    """Returns the file of an `Image` that has no other field."""
    if start == end:
        return None
    tag, start, file_end = read_field(view, start)
    return view[start:end] if tag == _ENCODED_TAG and file_end == end else None
