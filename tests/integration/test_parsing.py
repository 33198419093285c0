"""`PayloadViews` parses a message as protobuf does, without copying its large fields."""

import pytest
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st

from framelane_proto.v1 import vision_pb2 as pb
from framelane_server.api.parsing import PayloadViews
from tests.support.fake_device import FakeDeviceServer, create_tagged_frame, get_result_tag

PLANES = [pb.Plane(data=b"\1" * size, pitch=7) for size in (200_000, 512, 511)]
IMAGES = [pb.Image(raw=pb.RawFrame(width=3, planes=PLANES)), pb.Image(encoded=b"\2" * 600)]
REQUEST = pb.InferRequest(model="m" * 512, images=IMAGES, priority=3).SerializeToString()


def parse_request(data):
    """Returns the message with its payloads restored, and whether each was a view of `data`."""
    payloads = PayloadViews(data, pb.InferRequest.DESCRIPTOR)
    request, view_flags = pb.InferRequest.FromString(payloads.stripped_message), []
    for image in request.images:
        for message, name in [(image, "encoded"), *((plane, "data") for plane in image.raw.planes)]:
            if message.HasField(name):
                view = payloads.get_view(getattr(message, name))
                view_flags.append(view.obj is data)
                setattr(message, name, bytes(view))
    return request, view_flags


def test_large_fields_are_views_of_the_message():
    assert parse_request(REQUEST) == (
        pb.InferRequest.FromString(REQUEST),
        [True, True, False, True],
    )


def test_a_message_of_many_small_fields_is_not_stripped():
    request = pb.InferRequest(images=[pb.Image(encoded=bytes([tag]) * 512) for tag in range(200)])
    assert parse_request(request.SerializeToString()) == (request, [False] * 200)


@settings(max_examples=500, deadline=None, derandomize=True, database=None)
@given(st.integers(-1700, 560), st.integers(0, 3), st.binary(max_size=6), st.booleans())
def test_any_message_parses_as_in_protobuf(offset, deleted_count, inserted, is_repeated):
    offset %= len(REQUEST) + 1
    data = REQUEST[:offset] + inserted + REQUEST[offset + deleted_count :] + REQUEST * is_repeated
    try:
        expected = pb.InferRequest.FromString(data)
    except DecodeError:
        with pytest.raises((DecodeError, IndexError)):
            parse_request(data)
    else:
        assert parse_request(data)[0] == expected


def test_a_streamed_frame_retains_no_padding(tiny):
    padding = b"\x7a\x80\x80\x40" + bytes(1 << 20)
    padded = pb.StreamRequest(image=create_tagged_frame(7, kib=4)).SerializeToString() + padding
    with FakeDeviceServer(tiny) as server:
        sources, infer = [], server.service.infer_frames
        server.service.infer_frames = lambda *args: sources.extend(args[3]) or infer(*args)
        server.unblock_lanes()
        stream = server._channel.stream_stream("/framelane.v1.Vision/InferStream")
        (response,) = map(pb.StreamResponse.FromString, stream(iter([padded])))
    assert get_result_tag(response.result) == 7
    assert len(sources[0].buffers[0].obj) == 4096
