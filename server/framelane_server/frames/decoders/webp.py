"""Decodes WebP with libwebp: through imagecodecs if it is an opaque still, and otherwise Pillow."""

from __future__ import annotations

import contextlib
import io

from framelane.images import get_orientation
from framelane_server.frames.decoders.context import DecodeContext, DecoderOutput, load_image

_PIXEL_BYTES = 18  # Two canvases, a copy of one, and the image.
_MAX_CHUNKS = 100_000
_ANIMATION_FLAG = 2


def decode_webp(data: memoryview, context: DecodeContext) -> DecoderOutput:
    import imagecodecs
    from PIL.WebPImagePlugin import WebPImageFile

    file = bytes(_trim_webp(data))
    image = WebPImageFile(io.BytesIO(file))
    context.reserve_memory(*image.size, _PIXEL_BYTES)
    is_animated = file[12:16] == b"VP8X" and file[20] & _ANIMATION_FLAG
    if image.mode == "RGB" and not is_animated:
        # Pillow copies the pixels four times. It still decides on a file that fails here.
        with contextlib.suppress(imagecodecs.WebpError):
            pixels = imagecodecs.webp_decode(file, hasalpha=False)
            return DecoderOutput(pixels, get_orientation(image))
    return load_image(image)


def _trim_webp(data: memoryview) -> bytes | memoryview:
    """Removes an incomplete last chunk. libwebp rejects a file for one, even if it is metadata."""
    if 8 + int.from_bytes(data[4:8], "little") <= len(data):
        return data
    end = 12
    for _ in range(_MAX_CHUNKS):
        length = int.from_bytes(data[end + 4 : end + 8], "little")
        if end + 8 + length > len(data):
            break
        end += 8 + length + length % 2
    padding = bytes(max(0, end - len(data)))
    return b"".join([b"RIFF", (end - 8).to_bytes(4, "little"), data[8:end], padding])
