"""Decodes JPEG XL with libjxl."""

from __future__ import annotations

import numpy as np

from framelane_server.frames.decoders.context import DecodeContext, DecoderOutput
from framelane_server.frames.decoders.depth import check_sample_type, convert_samples

_CHANNEL_BYTES = 12  # libjxl works on 4-byte samples, and may retain frames for blending.


def decode_jpegxl(data: memoryview, context: DecodeContext) -> DecoderOutput:
    import imagecodecs

    header = imagecodecs.jpegxl_info(data, planar=False, keeporientation=True)
    check_sample_type(header["dtype"])
    extra_channels = header["extrachannels"]
    shape = header["shape"][1:] if header["frames"] > 1 else header["shape"]
    height, width = shape[:2]
    context.reserve_memory(width, height, _CHANNEL_BYTES * (3 + len(extra_channels)))
    samples = np.atleast_3d(imagecodecs.jpegxl_decode(data, 0, planar=False, keeporientation=True))
    mode = "L" if samples.shape[2] - len(extra_channels) == 1 else "RGB"
    if extra_channels and extra_channels[0] == imagecodecs.JPEGXL.CHANNEL.ALPHA:
        mode += "A"
    max_value = (1 << header["bitspersample"]) - 1
    image = convert_samples(samples, max_value, context.white_level, mode)
    return DecoderOutput(image, int(header["orientation"]))
