"""Encodes small videos, extracts FFmpeg's pictures from them, and sends their packets."""

import struct
from fractions import Fraction

import av
import numpy as np
from PIL import Image

from framelane.video_source import VideoSource
from framelane_proto.v1 import vision_pb2 as pb

WIDTH, HEIGHT = 256, 192  # NVDEC has a minimum size.
KEYFRAME_INTERVAL = 8
_ENCODERS = {
    "h264": ("libx264", "x264-params", "scenecut=0:b-adapt=0"),
    "hevc": ("libx265", "x265-params", "scenecut=0:b-adapt=0:log-level=none:pools=none"),
    "vp9": ("libvpx-vp9", "cpu-used", "5"),
    "av1": ("libsvtav1", "svtav1-params", "lp=1"),
    "mjpeg": ("mjpeg", "qmax", "4"),
}


def create_pictures(count, width=WIDTH, height=HEIGHT, seed=0):
    """Return RGB pictures of a smooth pattern that moves, so that no two are alike."""
    cells = np.random.default_rng(seed).integers(30, 226, (6, 8, 3), np.uint8)
    pattern = np.asarray(Image.fromarray(cells).resize((width, height), Image.Resampling.BICUBIC))
    return [np.roll(pattern, (5 * index, 9 * index), (0, 1)) for index in range(count)]


def write_clip(
    path,
    pictures,
    codec="h264",
    *,
    pixel_format="yuv420p",
    b_frames=0,
    parameters="",
    matrix=2,
    full_range=False,
    display_matrix=None,
    timestamps=None,
    rate=30,
):
    """`matrix` is an H.273 code, and `timestamps` are in frame intervals."""
    encoder, option_name, option = _ENCODERS[codec]
    options = {option_name: ":".join(filter(None, (option, parameters)))}
    if codec in ("h264", "hevc"):
        options |= {"crf": "20", "preset": "veryfast", "bf": str(b_frames)}
    with av.open(str(path), "w") as container:
        stream = container.add_stream(encoder, rate, options)
        context = stream.codec_context
        context.height, context.width, _ = pictures[0].shape
        context.pix_fmt = pixel_format
        context.gop_size, context.thread_count = KEYFRAME_INTERVAL, 1
        context.colorspace, context.color_range = matrix, 1 + full_range
        if display_matrix:
            a, b, c, d = (value << 16 for value in display_matrix)
            stream.set_display_matrix([a, b, 0, c, d, 0, 0, 0, 1 << 30])
        for index, picture in enumerate(pictures):
            frame = av.VideoFrame.from_ndarray(picture).reformat(
                format=pixel_format, dst_color_range=context.color_range
            )
            frame.pts = timestamps[index] if timestamps else index
            frame.time_base = Fraction(1, rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def extract_pictures(path, indices=None):
    """Yield each frame's timestamp and upright RGB picture, as the ffmpeg program extracts it."""
    with av.open(str(path)) as container:
        stream = container.streams.video[0]
        stream.codec_context.thread_count = 1
        matrix = stream.codec_context.coded_side_data.get("display_matrix")
        a, b, _, c, d, *_ = struct.unpack("9i", matrix) if matrix else (1, 0, 0, 0, 1)
        for index, frame in enumerate(container.decode(stream)):
            if indices is not None and index not in indices:
                continue
            picture = frame.to_ndarray(format="rgb24", threads=1)
            # The matrix maps the stored pixel (x, y) to (a x + c y, b x + d y).
            picture = picture.swapaxes(0, 1) if b else picture
            yield frame.time, picture[:: np.sign(b or d), :: np.sign(c or a)]


def read_packets(path):
    """Return the file's `VideoOptions` and a list of its packets."""
    options, *packets = filter(None, VideoSource(path).iterate_items())
    return options, packets


def send_packets(stub, options, packets, **fields):
    """Return the `VideoResult` messages of one call. `fields` override `options`."""
    header = pb.VideoOptions()
    header.CopyFrom(options)
    header.MergeFrom(pb.VideoOptions(**fields))
    requests = [pb.VideoRequest(options=header), *(pb.VideoRequest(packets=[p]) for p in packets)]
    return [frame for each in stub.InferVideo(iter(requests), timeout=60) for frame in each.frames]


def assert_echoes_picture(logits, picture, label=None, is_10_bit=False):
    """Compare the `echo` model's logits, an array or bytes, with an RGB picture."""
    image = Image.fromarray(np.ascontiguousarray(picture))
    expected = np.asarray(image.resize((48, 32), Image.Resampling.BILINEAR), np.float32).ravel()
    actual = np.frombuffer(logits, np.float32)
    assert np.corrcoef(actual, expected)[0, 1] > 0.99, label
    # A wrong matrix or range exceeds this. FFmpeg's conversion of 10 bits is 1.7 levels too dark.
    assert np.abs(actual - expected).mean() < (2.5 if is_10_bit else 1.6), label


def mutate_packets(packets, rng):
    for packet in packets:
        mutated = pb.VideoPacket.FromString(packet.SerializeToString())
        data = bytearray(packet.data)
        match rng.randrange(10):
            case 0:
                del data[rng.randrange(len(data)) :]
            case 1 | 2:
                for _ in range(3):  # Headers are near the start.
                    data[int(rng.random() ** 3 * len(data))] = rng.randrange(256)
            case 3:
                mutated.keyframe, mutated.pts = rng.random() < 0.5, rng.randrange(-(2**63), 2**63)
        mutated.data = bytes(data)
        yield mutated
