"""The splitters agree with protobuf on every message that they accept."""

import random

import pytest
from google.protobuf.message import DecodeError

from framelane_proto.v1 import vision_pb2 as pb
from framelane_server.api.file_requests import split_infer_request, split_stream_request

IMAGES = [pb.Image(encoded=bytes([size % 256]) * size) for size in (1, 5, 200)]
FRAMES = [pb.StreamFrame(id=2**64 - 1, image=IMAGES[0]), pb.StreamFrame(image=IMAGES[1])]


def rebuild_infer_request(data):
    if split := split_infer_request(data):
        message = pb.InferRequest.FromString(split[0])
        message.images.extend(pb.Image(encoded=bytes(each.buffers[0])) for each in split[1])
        return message
    return None


def rebuild_stream_request(data):
    if split := split_stream_request(data):
        message = pb.StreamRequest.FromString(split[0])
        for frame_id, file in split[1]:
            message.frames.add(id=frame_id, image=pb.Image(encoded=bytes(file)))
        return message
    return None


def parse_stream_request(data):
    """Returns the message with its frames in `frames`."""
    message = pb.StreamRequest.FromString(data)
    if not message.frames:
        message.frames.add(id=message.id, image=message.image)
    message.ClearField("id")
    message.ClearField("image")
    return message


@pytest.mark.parametrize(
    ("message", "rebuild", "parse"),
    [
        (
            pb.InferRequest(model="m", images=IMAGES, outputs=pb.Outputs(top_k=2), version=3),
            rebuild_infer_request,
            pb.InferRequest.FromString,
        ),
        (
            pb.StreamRequest(id=300, image=IMAGES[1], model="m", drop_stale=True),
            rebuild_stream_request,
            parse_stream_request,
        ),
        (pb.StreamRequest(frames=FRAMES, track=True), rebuild_stream_request, parse_stream_request),
    ],
)
def test_a_split_message_equals_the_parsed_one(message, rebuild, parse):
    valid, rng, split_count = message.SerializeToString(), random.Random(0), 0
    assert rebuild(valid) == parse(valid)
    for _ in range(5000):
        data = bytearray(valid * rng.randint(1, 2))
        for _ in range(rng.randint(0, 2)):
            data[rng.randrange(min(len(data), 40))] = rng.choice([0, 8, 10, 18, 66, 255, 5])
        data = bytes(data[: rng.choice([None, None, rng.randrange(len(data))])])
        try:
            actual = rebuild(data)
        except (DecodeError, IndexError):
            continue
        if actual is not None:
            split_count += 1
            assert actual == parse(data)
    assert split_count > 500


def test_other_images_are_left_to_protobuf():
    with_region = pb.Image(encoded=b"file", regions=[pb.Region(width=1)])
    for image in (with_region, pb.Image(), pb.Image(encoded=b""), pb.Image(raw=pb.RawFrame())):
        assert not split_infer_request(pb.InferRequest(images=[image]).SerializeToString())
        assert not split_stream_request(pb.StreamRequest(image=image).SerializeToString())
