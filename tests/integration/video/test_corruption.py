import random
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import psutil
import pytest

from tests.support.harness import wait_until
from tests.support.video_clips import (
    HEIGHT,
    WIDTH,
    assert_echoes_picture,
    create_pictures,
    extract_pictures,
    mutate_packets,
    read_packets,
    send_packets,
    write_clip,
)

LOGITS = {"logits": True, "top_k": 1}


def get_failed_indices(frames):
    return [frame.frame_index for frame in frames if frame.result.HasField("error")]


@pytest.mark.parametrize(
    ("name", "codec"), [("a.mp4", "h264"), ("a.ts", "h264"), ("a.mp4", "hevc"), ("a.webm", "vp9")]
)
@pytest.mark.parametrize(("index", "failed_indices"), [(0, range(8)), (8, range(8, 16))])
def test_a_truncated_packet_fails_frames_until_the_next_keyframe(
    video_stub, tmp_path, name, codec, index, failed_indices
):
    parameters = "open-gop=0" if codec == "hevc" else ""
    path = write_clip(tmp_path / name, create_pictures(20), codec, parameters=parameters)
    options, packets = read_packets(path)
    packets[index].data = packets[index].data[: -300 if codec != "vp9" else 20]
    frames = send_packets(video_stub, options, packets, outputs=LOGITS)
    assert get_failed_indices(frames) == list(failed_indices)
    assert "corrupt" in frames[index].result.error.message
    for frame, (_, picture) in zip(frames, extract_pictures(path), strict=True):
        if frame.frame_index not in failed_indices:
            assert_echoes_picture(frame.result.predictions[0].logits, picture, frame.frame_index)


def test_a_corrupt_reference_fails_the_earlier_frames_that_use_it(video_stub, clip):
    options, packets = read_packets(clip)
    packets[1].corrupt = True  # Frame 4, which the B-frames 1 to 3 are predicted from.
    assert get_failed_indices(send_packets(video_stub, options, packets)) == list(range(1, 8))
    packets[1].corrupt, packets[3].corrupt = False, True  # Frame 1, which nothing refers to.
    assert get_failed_indices(send_packets(video_stub, options, packets)) == [1]


@pytest.mark.parametrize("codec", ["h264", "hevc"])
def test_no_frame_contains_another_streams_pixels(video_server, video_stub, tmp_path, codec):
    """A magenta stream leaves its surfaces in freed memory, and damaged grey streams follow it."""
    magenta = np.full((HEIGHT, WIDTH, 3), (255, 0, 255), np.uint8)
    distinctive = read_packets(write_clip(tmp_path / "a.ts", [magenta] * 16, codec))
    noise = np.random.default_rng(0).integers(100, 156, (10, HEIGHT, WIDTH, 1), np.uint8)
    grey_path = write_clip(tmp_path / "a.ts", list(noise.repeat(3, axis=3)), codec)
    successful_count = 0
    for index, fraction in (0, 0.3), (0, 0.7), (1, 0.5), (8, 0.5):
        assert not get_failed_indices(send_packets(video_stub, *distinctive))
        wait_until(lambda: not video_server.get_metric("framelane_video_streams"))
        options, packets = read_packets(grey_path)
        packets[index].data = packets[index].data[: int(fraction * len(packets[index].data))]
        frames = send_packets(video_stub, options, packets, outputs=LOGITS)
        assert len(frames) == 10
        for prediction in (p for frame in frames for p in frame.result.predictions):
            red, green, blue = np.frombuffer(prediction.logits, np.float32).reshape(-1, 3).T
            assert not (np.minimum(red, blue) - green > 200).any(), (index, fraction)
            successful_count += 1
    assert successful_count


@pytest.fixture
def memory_cap(video_server):
    """Lets the process that decodes allocate at most 512 MiB more."""
    process = (video_server.get_children("device") or [psutil.Process(video_server.process.pid)])[0]
    limits = process.rlimit(psutil.RLIMIT_DATA)
    process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + 2**29, limits[1]))
    yield
    process.rlimit(psutil.RLIMIT_DATA, limits)


@pytest.mark.usefixtures("memory_cap")
def test_mutated_packets_affect_no_other_stream(video_server, video_stub, clip, tmp_path):
    formats = {"a.ts": "h264", "b.ts": "hevc", "c.webm": "vp9", "d.mp4": "av1", "e.avi": "mjpeg"}
    clips = [
        read_packets(write_clip(tmp_path / name, create_pictures(12), codec, full_range=True))
        for name, codec in formats.items()
    ]
    options, packets = read_packets(clip)
    expected = send_packets(video_stub, options, packets, outputs=LOGITS)

    def send_mutated_stream(seed):
        options, packets = clips[seed % len(clips)]
        try:
            send_packets(video_stub, options, list(mutate_packets(packets, random.Random(seed))))
        except grpc.RpcError as error:
            return error.code()
        return grpc.StatusCode.OK

    with ThreadPoolExecutor(3) as executor:
        codes = executor.map(send_mutated_stream, range(30))
        for _ in range(3):
            assert send_packets(video_stub, options, packets, outputs=LOGITS) == expected
        assert set(codes) <= {grpc.StatusCode.OK, grpc.StatusCode.INVALID_ARGUMENT}
    wait_until(lambda: not video_server.get_metric("framelane_video_streams"))
    assert video_server.get_metric("framelane_video_memory_bytes") == 0
