"""Frame validation and serialisation."""

import subprocess
import sys

import cv2
import numpy as np
import pytest

from framelane import File, MemoryRange, Pixels, Region, SharedPixels
from framelane.batching import BYTES_PER_REQUEST, IMAGES_PER_REQUEST, iterate_batches
from framelane.encoding import MAX_IMAGE_BYTES, encode_image_field
from framelane_proto.v1 import vision_pb2 as pb


def create_noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def round_trip_image(image):
    (batch,) = iterate_batches([image], b"")
    (message,) = pb.InferRequest.FromString(batch.serialize_request()).images
    return message


@pytest.mark.parametrize(
    ("name", "forbidden_modules"),
    [
        ("Pixels", ["grpc", "google.protobuf"]),
        ("Client", ["framelane_server", "framelane_proto.inference"]),
    ],
)
def test_a_public_name_imports_only_its_dependencies(name, forbidden_modules):
    code = f"import sys; from framelane import {name}; "
    code += f"print(set({forbidden_modules}) & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize(
    ("frame", "wire_format", "shapes"),
    [
        (Pixels(create_noise(4, 6, 3)), "RGB", [(4, 6, 3)]),
        (Pixels(create_noise(4, 6, 3), "bgr"), "BGR", [(4, 6, 3)]),
        (Pixels(create_noise(4, 6, 4), "rgba"), "RGBA", [(4, 6, 4)]),
        (Pixels(create_noise(4, 9, 4)[:, :6], "bgra"), "BGRA", [(4, 6, 4)]),
        (Pixels(create_noise(4, 6), "grey"), "GREY", [(4, 6)]),
        (Pixels(np.ones((4, 6, 3), "f4"), white_level=1), "RGB_FLOAT32", [(4, 6, 3)]),
        (Pixels(np.ones((4, 6), "f4"), "grey", white_level=255), "GREY_FLOAT32", [(4, 6)]),
        (Pixels(create_noise(6, 9)[:, :6], "nv12"), "NV12", [(4, 6), (2, 3, 2)]),
        (Pixels((create_noise(5, 7), create_noise(3, 4, 2)), "nv12"), "NV12", [(5, 7), (3, 4, 2)]),
        (
            Pixels((create_noise(5, 7), create_noise(3, 16)[:, :8]), "nv12"),
            "NV12",
            [(5, 7), (3, 4, 2)],
        ),
        (Pixels(create_noise(9, 4), "i420"), "I420", [(6, 4), (3, 2), (3, 2)]),
        (
            Pixels([create_noise(1, 3), create_noise(1, 2), create_noise(1, 2)], "i420"),
            "I420",
            [(1, 3), (1, 2), (1, 2)],
        ),
    ],
)
def test_planes_are_views_and_are_serialised(frame, wire_format, shapes):
    planes = frame.get_planes()
    arrays = [frame.data] if isinstance(frame.data, np.ndarray) else frame.data
    assert [plane.shape for plane in planes] == shapes
    assert all(any(np.shares_memory(plane, array) for array in arrays) for plane in planes)
    raw = round_trip_image(frame).raw
    assert pb.PixelFormat.Name(raw.format) == f"PIXEL_FORMAT_{wire_format}"
    assert (raw.height, raw.width, raw.white_level) == (*shapes[0][:2], frame.white_level or 0)
    assert [plane.data for plane in raw.planes] == [plane.tobytes() for plane in planes]


def test_i420_in_one_array_is_read_as_opencv_writes_it():
    red = np.full((6, 4, 3), (255, 0, 0), np.uint8)
    planes = Pixels(cv2.cvtColor(red, cv2.COLOR_RGB2YUV_I420), "i420").get_planes()
    assert [np.unique(plane).tolist() for plane in planes] == [[82], [90], [240]]


@pytest.mark.parametrize(
    ("image", "expected_message"),
    [
        (create_noise(4, 6), "(height, width, 3), all nonzero, got (4, 6)"),
        (create_noise(0, 6, 3), "got (0, 6, 3)"),
        (Pixels(create_noise(4), "grey"), "got (4,)"),
        (Pixels(create_noise(4, 6, 3), "rgba"), "(height, width, 4)"),
        (
            Pixels(create_noise(4, 6, 3), "yuv"),
            "one of rgb, bgr, rgba, bgra, grey, nv12, i420, got 'yuv'",
        ),
        (Pixels(create_noise(6, 6), "nv12", matrix="bt2020"), "one of bt601, bt709, got 'bt2020'"),
        (Pixels([[1]], "grey"), "must be an array, got list"),
        (np.ones((4, 6, 3)), "uint8 or float32, got float64"),
        (np.ones((4, 6, 3), "f4"), "white_level=1"),
        (Pixels(np.ones((4, 6, 3), ">f4"), white_level=1), "got >f4"),
        (Pixels(np.ones((4, 6, 3), "f4"), "bgr"), "must be uint8, got float32"),
        (Pixels(np.ones((4, 6, 3), "f4"), "bgr", white_level=1), "rgb or grey pixels, got bgr"),
        (Pixels(np.ones((4, 6, 3), "f4"), white_level=0), "positive and finite, got 0"),
        (Pixels(create_noise(4, 6, 3), white_level=255), "requires float32 pixels, got uint8"),
        (Pixels(create_noise(7, 6), "nv12"), "got (7, 6)"),
        (Pixels(create_noise(6, 5), "i420"), "got (6, 5)"),
        (Pixels((create_noise(4, 6),), "nv12"), "2 planes, got 1"),
        (Pixels((create_noise(4, 6, 1), create_noise(2, 6)), "nv12"), "got (4, 6, 1)"),
        (
            Pixels((create_noise(5, 7), create_noise(2, 6)), "nv12"),
            "(3, 4, 2) or (3, 8), got (2, 6)",
        ),
        (
            Pixels((create_noise(4, 6), create_noise(2, 3), create_noise(2, 2)), "i420"),
            "got (2, 3) and (2, 2)",
        ),
        (
            File(b"x", [Region(-1, 0, 2, 2)]),
            "non-negative 32-bit integers (x, y, width, height), got Region(x=-1",
        ),
        (File(b"x", Region(0, 0, 2, 2)), "four non-negative 32-bit integers"),
        (SharedPixels("rgb", 2, 2, [b"x"]), "(MemoryRange, pitch) pair, got bytes"),
        (MemoryRange("m", 0, 1), "put it in a File"),
        (None, "got NoneType"),
        ("missing-\udcff.jpg", "cannot read missing-\\udcff.jpg: No such file"),
    ],
)
def test_a_malformed_image_gets_an_error_message(image, expected_message):
    assert expected_message in encode_image_field(image, 1).error.message


def test_a_file_too_large_for_a_request_is_not_read(tmp_path):
    with (tmp_path / "huge.tif").open("wb") as file:
        file.truncate(2**36)
    message = encode_image_field(tmp_path / "huge.tif", 1).error.message
    assert f"{2**36} bytes" in message
    assert str(MAX_IMAGE_BYTES) in message


@pytest.mark.parametrize("size", [0, 1, 125, 126, 127, 128, 2**14 - 1, 2**14, 2**21])
def test_files_of_any_length_are_framed(size):
    data = create_noise(size).tobytes()
    assert round_trip_image(File(data, [Region(1, 2, 3, 4)])) == pb.Image(
        encoded=data, regions=[pb.Region(x=1, y=2, width=3, height=4)]
    )


def test_shared_planes_keep_their_pitch_and_colour():
    luma, chroma = MemoryRange("m", 0, 64), MemoryRange("m", 64, 12)
    frame = SharedPixels("nv12", 6, 4, [(luma, 16), chroma], matrix="bt709", full_range=True)
    assert round_trip_image(frame).raw == pb.RawFrame(
        format=pb.PIXEL_FORMAT_NV12,
        width=6,
        height=4,
        planes=[
            pb.Plane(memory=pb.MemoryRange(name="m", size=64), pitch=16),
            pb.Plane(memory=pb.MemoryRange(name="m", offset=64, size=12)),
        ],
        matrix=pb.COLOUR_MATRIX_BT709,
        full_range=True,
    )


def test_requests_are_bounded_and_a_large_image_is_sent_alone():
    images = [b"x"] * (IMAGES_PER_REQUEST + 2) + [bytes(BYTES_PER_REQUEST), b"x"]
    assert [len(batch) for batch in iterate_batches(images, b"")] == [IMAGES_PER_REQUEST, 2, 1, 1]
