"""Which packets reach a decoder. tests/integration/video checks the frames that they give."""

import pytest

from framelane_server.video.packets import NO_FRAME
from framelane_server.video.timeline import Timeline
from tests.support.video_clips import create_pictures, read_packets, write_clip


def list_decoded_packets(path, **fields):
    """Return the packets for the decoder, and how many more had been read at each one."""
    options, messages = read_packets(path)
    options.MergeFrom(type(options)(**fields))
    timeline, packets, delays = Timeline("h264", options), [], []
    for count, message in enumerate(messages, 1):
        packets += timeline.add_packet(message)
        delays.append(count - len(packets))
    return packets + timeline.flush_packets(), delays


@pytest.mark.parametrize(
    ("b_frames", "fields", "decoded_count", "selected_count"),
    [
        (0, {}, 24, 24),
        (0, {"keyframes_only": True}, 3, 3),
        (0, {"max_fps": 1.5}, 1 + 5, 2),  # Frame 0, and then 16 to 20.
        (1, {"max_fps": 15}, 12, 12),  # No odd frame, since no selected frame refers to one.
    ],
)
def test_only_needed_packets_are_decoded(tmp_path, b_frames, fields, decoded_count, selected_count):
    path = write_clip(tmp_path / "a.mp4", create_pictures(24, 64, 48), b_frames=b_frames)
    packets, _ = list_decoded_packets(path, **fields)
    assert len(packets) == decoded_count
    assert sum(packet.frame_id != NO_FRAME for packet in packets) == selected_count


def test_a_stream_without_b_frames_is_not_delayed(tmp_path):
    _, delays = list_decoded_packets(write_clip(tmp_path / "a.ts", create_pictures(10, 64, 48)))
    assert delays == [0] * 10
