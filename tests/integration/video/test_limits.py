import queue

import grpc
import pytest

from framelane import Client, FramelaneError
from framelane.video_urls import redact_url
from framelane_proto.v1 import vision_pb2 as pb
from tests.support.harness import Server, wait_until
from tests.support.video_clips import create_pictures, read_packets, send_packets, write_clip


@pytest.fixture(scope="module")
def limited_server(echo, device):
    limits = "--max-video-streams", 2, "--max-video-pixels", 640 * 360
    limits += "--max-video-mib", 36 if device == "cuda" else 12
    with Server(echo, *limits, "--video-decoder", "nvdec", device=device) as server:
        yield server


@pytest.fixture
def stub(limited_server):
    yield limited_server.create_vision_stub()
    wait_until(lambda: not limited_server.get_metric("framelane_video_streams"))
    assert limited_server.get_metric("framelane_video_memory_bytes") == 0


def open_stream(stub, options, packets):
    """Return a call that has had a result, and that stays open."""
    requests = queue.SimpleQueue()
    requests.put(pb.VideoRequest(options=options, packets=packets))
    call = stub.InferVideo(iter(requests.get, None))
    call.add_done_callback(lambda _: requests.put(None))
    next(call)
    return call


def assert_rejected(stub, options, packets, code, text):
    with pytest.raises(grpc.RpcError) as raised:
        send_packets(stub, options, packets)
    assert (raised.value.code().name, text in raised.value.details()) == (code, True), raised.value


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.ts", "h264"), ("a.ts", "hevc"), ("a.webm", "vp9"), ("a.mp4", "av1"), ("a.avi", "mjpeg")],
)
def test_the_pixel_limit_applies_to_the_bitstream(stub, tmp_path, name, codec):
    (options, small), (_, large) = (
        read_packets(write_clip(tmp_path / name, create_pictures(1, *size), codec, full_range=True))
        for size in ((256, 192), (1280, 720))
    )
    assert len(send_packets(stub, options, small)) == 1
    for packets in large, small + large:
        assert_rejected(stub, options, packets, "INVALID_ARGUMENT", "--max-video-pixels")


def test_stalled_streams_delay_no_other_and_count_against_the_limit(limited_server, stub, tmp_path):
    options, packets = read_packets(write_clip(tmp_path / "a.mp4", create_pictures(24)))
    calls = [open_stream(stub, options, packets)]
    assert len(send_packets(stub, options, packets)) == 24
    wait_until(lambda: limited_server.get_metric("framelane_video_streams") == 1)
    calls.append(open_stream(stub, options, packets))
    assert_rejected(stub, options, packets, "RESOURCE_EXHAUSTED", "--max-video-streams")
    for call in calls:
        call.cancel()


def test_the_memory_limit(stub, tmp_path):
    options, packets = read_packets(write_clip(tmp_path / "a.mp4", create_pictures(9, 640, 360)))
    call = open_stream(stub, options, packets)  # There is memory for only one of this size.
    assert_rejected(stub, options, packets, "RESOURCE_EXHAUSTED", "--max-video-mib")
    call.cancel()


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"codec": 99}, "codec, 99"),
        ({"codec_data": b"\1\2"}, "codec_data is not valid for h264"),
        ({"time_base_denominator": 0}, "time base must be positive"),
        ({"max_fps": float("nan")}, "max_fps must be"),
        ({"display_matrix": [1, 1, 0, -1, 1, 0, 0, 0, 1]}, "must be a quarter turn"),
        ({"first_frame_index": 2**64 - 1}, "first_frame_index"),
    ],
)
def test_invalid_options(stub, fields, text):
    valid_fields = {"codec": "VIDEO_CODEC_H264", "time_base_numerator": 1}
    options = pb.VideoOptions(**valid_fields | {"time_base_denominator": 30} | fields)
    assert_rejected(stub, options, [], "INVALID_ARGUMENT", text)


def test_the_client_names_a_source_that_it_cannot_read(tmp_path):
    (tmp_path / "text.mp4").write_text("not a video")
    with Client() as client:  # It fails before it connects.
        for name, reason in ("absent.mp4", "No such file"), ("text.mp4", "Invalid data"):
            with pytest.raises(FramelaneError, match=f"cannot read .*{name}: {reason}"):
                next(client.infer_video(tmp_path / name))


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("rtsp://admin:p@ss/w?rd@camera:554/live", "rtsp://camera:554/live"),
        ("rtsp://admin:12/34@camera/live", "rtsp://camera/live"),
        ("http://camera/video?channel=2&pwd=a@b", "http://camera/video?channel=2&***"),
        ("rtsp://[::1]/user=admin_password=secret_channel=1", "rtsp://[::1]/user=***"),
        ("clips/a@b.mp4", "clips/a@b.mp4"),
    ],
)
def test_credentials_are_removed_from_a_url(url, expected):
    assert redact_url(url) == expected
