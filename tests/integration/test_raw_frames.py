"""Raw frames through a real server, on each device."""

import grpc
import numpy as np
import pytest

from framelane import Pixels, Region
from framelane.results import Result
from framelane_proto.v1 import vision_pb2 as pb
from tests.support.reference import assert_echoes, convert_yuv_to_rgb, create_test_image

RGB = create_test_image(101, 67)


def create_yuv_planes(width, height):
    chroma = create_test_image((width + 1) // 2, (height + 1) // 2, seed=1) // 2 + 64
    return create_test_image(width, height)[..., 0], chroma[..., 0], chroma[..., 1]


def pad_rows(plane, pitch):
    rows = plane.reshape(len(plane), -1)
    return np.pad(rows, ((0, 0), (0, pitch - rows.shape[1])), constant_values=99).tobytes()


def infer_raw_frame(server, **frame):
    image = pb.Image(raw=pb.RawFrame(**frame))
    request = pb.InferRequest(images=[image], outputs=pb.Outputs(logits=True))
    return server.create_vision_stub().Infer(request).results[0]


def test_packed_formats(echo_client):
    rgba, grey = np.dstack([RGB, RGB[..., 0]]), RGB[..., [1, 1, 1]]
    frames = [
        (RGB, RGB),
        (Pixels(RGB[..., ::-1], "bgr"), RGB),
        (Pixels(rgba, "rgba"), RGB),
        (Pixels(rgba[..., [2, 1, 0, 3]], "bgra"), RGB),
        (Pixels(RGB[..., 1], "grey"), grey),
        (Pixels(RGB.astype("f4") / 255, white_level=1), RGB),
        (Pixels(RGB[..., 1].astype("f4"), "grey", white_level=255), grey),
        (Pixels(RGB, regions=[Region(7, 9, 50, 40)]), RGB[9:49, 7:57]),
    ]
    results = echo_client.infer([frame for frame, _ in frames], logits=True)
    for result, (_, rgb) in zip(results, frames, strict=True):
        assert_echoes(result, rgb)


@pytest.mark.parametrize("matrix", ["bt601", "bt709"])
@pytest.mark.parametrize("full_range", [False, True])
def test_yuv_planes_of_odd_size(echo_client, matrix, full_range):
    y, u, v = create_yuv_planes(101, 67)
    colour = {"matrix": matrix, "full_range": full_range}
    frames = Pixels((y, np.dstack([u, v])), "nv12", **colour), Pixels((y, u, v), "i420", **colour)
    for result in echo_client.infer(frames, logits=True):
        assert_echoes(result, convert_yuv_to_rgb(y, u, v, matrix, full_range))


@pytest.mark.parametrize(
    ("width", "pitch", "nv12_pitch", "i420_pitch"),
    [(100, 0, 100, 50), (101, 0, 102, 51), (101, 128, 128, 64)],
)
def test_yuv_in_one_buffer(echo_server, width, pitch, nv12_pitch, i420_pitch):
    y, u, v = create_yuv_planes(width, 67)
    luma = pad_rows(y, pitch or width)
    for name, data in (
        ("PIXEL_FORMAT_NV12", luma + pad_rows(np.dstack([u, v]), nv12_pitch)),
        ("PIXEL_FORMAT_I420", luma + pad_rows(u, i420_pitch) + pad_rows(v, i420_pitch)),
    ):
        planes = [pb.Plane(data=data, pitch=pitch)]
        result = infer_raw_frame(echo_server, format=name, width=width, height=67, planes=planes)
        assert_echoes(Result(result), convert_yuv_to_rgb(y, u, v))


@pytest.mark.parametrize("last_row_padding", [0, 17])
def test_a_pitch_with_or_without_padding_after_the_last_row(echo_server, last_row_padding):
    planes = [pb.Plane(data=pad_rows(RGB, 320)[: 320 * 66 + 303 + last_row_padding], pitch=320)]
    result = infer_raw_frame(
        echo_server, format="PIXEL_FORMAT_RGB", width=101, height=67, planes=planes
    )
    assert_echoes(Result(result), RGB)


def create_plane(size, pitch=0):
    return pb.Plane(data=bytes(size), pitch=pitch)


@pytest.mark.parametrize(
    ("frame", "reason"),
    [
        ({"planes": [create_plane(47)]}, "needs 48 bytes, not 47"),
        ({"planes": [create_plane(64)]}, "needs 48 bytes, not 64"),
        ({"planes": [create_plane(48, pitch=11)]}, "rows of 12 bytes, but pitch 11"),
        ({"planes": [create_plane(48, pitch=2**32 - 1)]}, "not 48"),
        ({"planes": []}, "has 1 plane, not 0"),
        ({"format": 0}, "unset or unknown"),
        ({"format": 77}, "unset or unknown"),
        ({"matrix": 5}, "colour matrix, 5, is unknown"),
        ({"width": 0}, "each side must be from 1"),
        ({"width": 20000, "height": 20000}, "the limit is 200000000"),
        (
            {"format": 9, "planes": [create_plane(16), create_plane(8)]},
            "1 buffer or 3 planes, not 2",
        ),
        (
            {"format": 8, "planes": [create_plane(16), create_plane(7)]},
            "plane 1 of a 4x4 NV12 frame",
        ),
        ({"format": 7, "planes": [create_plane(64)]}, "needs white_level"),
        ({"format": 7, "white_level": 1, "planes": [create_plane(68, pitch=17)]}, "multiples of 4"),
    ],
)
def test_a_bad_frame_is_rejected_with_its_values(echo_server, frame, reason):
    result = infer_raw_frame(
        echo_server, **{"format": 1, "width": 4, "height": 4, "planes": [create_plane(48)]} | frame
    )
    assert result.error.code == grpc.StatusCode.INVALID_ARGUMENT.value[0]
    assert reason in result.error.message


def test_a_frame_of_nan_fails_alone(echo_client):
    nan = Pixels(np.full((9, 9, 3), np.nan, "f4"), white_level=1)
    bad, good = echo_client.infer([nan, RGB], logits=True)
    assert "NaN" in bad.error
    assert_echoes(good, RGB)


def test_random_frame_descriptions_succeed_or_get_invalid_argument(echo_server):
    rng, images = np.random.default_rng(0), []
    for _ in range(3000):
        width, height = rng.integers(0, 5, 2)
        sizes = [width * height * n for n in (1, 3, 4, 12)] + [rng.integers(40)]
        planes = [
            create_plane(rng.choice(sizes), rng.choice([0, 0, 0, 4, 5, 2**31]))
            for _ in range(rng.choice([0, 1, 1, 1, 2, 3, 4]))
        ]
        white_level = rng.choice([1, 1, 1, 0, -1, np.nan, np.inf, 1e-40])
        raw = pb.RawFrame(
            format=rng.integers(11),
            width=width,
            height=height,
            planes=planes,
            white_level=white_level,
        )
        images.append(pb.Image(raw=raw))
    results = echo_server.create_vision_stub().Infer(pb.InferRequest(images=images)).results
    assert {result.error.code for result in results} == {
        0,
        grpc.StatusCode.INVALID_ARGUMENT.value[0],
    }
