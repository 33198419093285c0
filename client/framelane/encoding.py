"""Serialises images as fields of a request.

Protobuf copies a payload into its message and twice more to serialise it. So protobuf writes only
the small fields here. Payloads are framed manually and copied once, when a request's parts are
joined. The fields of a message may come in any order, so the result is an ordinary message.
"""

from __future__ import annotations

import os
from collections.abc import Iterable

import grpc
import numpy as np
import PIL.Image

from framelane.frames import File, Image, MemoryRange, Pixels, RawFrame, SharedPixels
from framelane.images import convert_image
from framelane.regions import Rectangle, resolve_regions
from framelane_proto.v1 import vision_pb2 as pb

type Parts = list[bytes | memoryview]

# The server accepts messages of up to 1 GiB. 64 KiB is reserved for the other fields.
MAX_IMAGE_BYTES = 2**30 - 2**16

_BUFFER_TYPES = (bytes, bytearray, memoryview)
_PATH_TYPES = (str, os.PathLike)


def reject_single_image(images: object) -> None:
    """Raise TypeError for a single image instead of a list: paths, bytes and arrays iterate too."""
    is_single_array = isinstance(images, np.ndarray) and images.ndim in (2, 3)
    if is_single_array or isinstance(
        images, (*_BUFFER_TYPES, *_PATH_TYPES, PIL.Image.Image, File, RawFrame)
    ):
        raise TypeError(f"expected a list of images, got one {type(images).__name__}: pass [image]")


def encode_image_field(image: Image, field_number: int) -> Parts | pb.Result:
    """Return `image` serialised as field `field_number`, or its result if it must not be sent.

    That result is an error, or has no predictions if `regions` is empty. The parts may be views
    of the caller's buffers.
    """
    try:
        parts = _encode_image(image)
        if not parts:
            return pb.Result()
        size = count_bytes(parts)
        _check_size(size)
    except (TypeError, ValueError) as error:
        return create_error_result(str(error), "INVALID_ARGUMENT")
    return [_encode_field_prefix(field_number, size), *parts]


def create_error_result(reason: str, status: str) -> pb.Result:
    # A file name may be invalid Unicode, which a protobuf string does not allow.
    reason = reason.encode(errors="backslashreplace").decode()
    return pb.Result(error=pb.Error(code=grpc.StatusCode[status].value[0], message=reason))


def count_bytes(parts: Parts) -> int:
    return sum(map(len, parts))


def encode_field(field_number: int, parts: Parts) -> Parts:
    return [_encode_field_prefix(field_number, count_bytes(parts)), *parts]


def _encode_field_prefix(field_number: int, size: int) -> bytes:
    """Return the tag and length of a length-delimited field. `field_number` must be below 16."""
    prefix = [field_number << 3 | 2]
    while size > 0x7F:
        prefix.append(size & 0x7F | 0x80)
        size >>= 7
    prefix.append(size)
    return bytes(prefix)


def _encode_image(image: Image) -> Parts:
    if isinstance(image, (str, bytes)):
        return _encode_file(image)
    if isinstance(image, PIL.Image.Image):
        image = convert_image(image)
    elif isinstance(image, np.ndarray):
        image = Pixels(image)
    if isinstance(image, (File, Pixels, SharedPixels)):
        return _encode_frame(image)
    if isinstance(image, MemoryRange):
        raise TypeError("a MemoryRange is not an image: put it in a File or SharedPixels")
    return _encode_file(image)


def _encode_frame(frame: File | Pixels | SharedPixels) -> Parts:
    """Return no parts if `regions` is empty, which the protocol would read as the whole image."""
    if isinstance(frame, File):
        parts = _encode_file(frame.source)
    else:
        raw_frame = (
            _encode_pixels(frame) if isinstance(frame, Pixels) else _encode_shared_pixels(frame)
        )
        parts = encode_field(pb.Image.RAW_FIELD_NUMBER, raw_frame)
    if frame.regions is None:
        return parts
    regions = resolve_regions(frame.regions)
    return [*parts, _encode_regions(regions)] if regions else []


def _encode_file(source: object) -> Parts:
    data: bytes | memoryview
    if isinstance(source, bytes):
        data = source
    elif isinstance(source, _PATH_TYPES):
        data = _read_file(source)
    elif isinstance(source, _BUFFER_TYPES):
        data = memoryview(source).cast("B")
    elif isinstance(source, MemoryRange):
        return [pb.Image(encoded_in_memory=_build_memory_range(source)).SerializeToString()]
    else:
        raise TypeError(
            "an image must be bytes, a path, a Pillow image, a NumPy array, File, Pixels or "
            "SharedPixels, and a File's source must be bytes, a path or a MemoryRange; "
            f"got {type(source).__name__}"
        )
    return [_encode_field_prefix(pb.Image.ENCODED_FIELD_NUMBER, len(data)), data]


def _read_file(path: str | os.PathLike[str]) -> bytes:
    """Read a regular file in four system calls; the built-in `open` and `read` make eight."""
    try:
        descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
        try:
            size = os.fstat(descriptor).st_size
            _check_size(size)
            data = os.read(descriptor, size + 1)
            if len(data) != size:  # A pipe, or a file that is changing.
                with open(descriptor, "rb", closefd=False) as file:
                    data += file.read(MAX_IMAGE_BYTES)
            return data
        finally:
            os.close(descriptor)
    except OSError as error:
        raise ValueError(f"cannot read {os.fspath(path)}: {error.strerror}") from None


def _check_size(size: int) -> None:
    if size > MAX_IMAGE_BYTES:
        raise ValueError(f"the image has {size} bytes; the limit is {MAX_IMAGE_BYTES}")


def _encode_pixels(frame: Pixels) -> Parts:
    planes = frame.get_planes()
    height, width = planes[0].shape[:2]
    parts = _encode_raw_frame(frame, width, height)
    for plane in planes:
        data = np.ascontiguousarray(plane).data.cast("B")
        plane_parts = encode_field(pb.Plane.DATA_FIELD_NUMBER, [data])
        parts += encode_field(pb.RawFrame.PLANES_FIELD_NUMBER, plane_parts)
    return parts


def _encode_shared_pixels(frame: SharedPixels) -> Parts:
    return _encode_raw_frame(
        frame, frame.width, frame.height, map(_build_shared_plane, frame.planes)
    )


def _build_shared_plane(plane: MemoryRange | tuple[MemoryRange, int]) -> pb.Plane:
    match plane:
        case MemoryRange():
            return pb.Plane(memory=_build_memory_range(plane))
        case (MemoryRange() as memory, pitch):
            return pb.Plane(memory=_build_memory_range(memory), pitch=pitch)
    raise TypeError(
        f"a plane must be a MemoryRange or a (MemoryRange, pitch) pair, got {type(plane).__name__}"
    )


def _encode_raw_frame(
    frame: RawFrame, width: int, height: int, planes: Iterable[pb.Plane] = ()
) -> Parts:
    message = pb.RawFrame(
        format=pb.PixelFormat.ValueType(frame.wire_format),
        width=width,
        height=height,
        planes=list(planes),
        matrix=pb.ColourMatrix.ValueType(frame.wire_matrix),
        full_range=frame.full_range,
        white_level=frame.white_level or 0,
    )
    return [message.SerializeToString()]


def _build_memory_range(memory: MemoryRange) -> pb.MemoryRange:
    return pb.MemoryRange(name=memory.name, offset=memory.offset, size=memory.size)


def _encode_regions(regions: list[Rectangle]) -> bytes:
    messages = [pb.Region(x=x, y=y, width=w, height=h, clip=clip) for x, y, w, h, clip in regions]
    return pb.Image(regions=messages).SerializeToString()
