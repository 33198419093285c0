"""Each frame must give the result of the picture that FFmpeg extracts."""

import csv

import av
import pytest

from tests.support.video_clips import (
    assert_echoes_picture,
    create_pictures,
    extract_pictures,
    read_packets,
    send_packets,
    write_clip,
)

DECODED_FRAMES = "framelane_decoded_video_frames_total"


def assert_matches_ffmpeg(client, path, max_fps=None):
    results = list(client.infer_video(path, logits=True, top_k=1, max_fps=max_fps))
    indices = [result.frame_index for result in results]
    assert max_fps or indices == list(range(len(results)))
    with av.open(path) as container:
        is_10_bit = "10" in container.streams.video[0].codec_context.pix_fmt
    pictures = extract_pictures(path, indices if max_fps else None)
    for result, (timestamp, picture) in zip(results, pictures, strict=True):
        assert result.error is None, (path.name, result)
        assert timestamp is None or result.timestamp == pytest.approx(timestamp)
        assert_echoes_picture(result.logits, picture, (path.name, result.frame_index), is_10_bit)
    return results


def test_real_clips(video_client, data, device):
    with (data / "video/manifest.tsv").open() as manifest:
        for row in csv.DictReader(manifest, delimiter="\t"):
            path, frame_count = data / "video" / row["file"], int(row["frame_count"])
            if device == "cpu" and frame_count > 10:  # All their frames would take 20 s.
                assert (
                    assert_matches_ffmpeg(video_client, path, 1)[-1].frame_index > frame_count - 61
                )
            else:
                assert len(assert_matches_ffmpeg(video_client, path)) == frame_count


@pytest.mark.parametrize(
    ("name", "codec", "settings", "uses_nvdec"),
    [
        ("a.mp4", "h264", {"b_frames": 3, "matrix": 1}, True),
        ("a.ts", "h264", {"b_frames": 2, "parameters": "open-gop=1", "full_range": True}, True),
        ("a.mkv", "h264", {"b_frames": 3, "timestamps": [n * n for n in range(12)]}, True),
        ("a.h264", "h264", {"b_frames": 3}, True),
        ("a.mp4", "h264", {"pixel_format": "yuv444p", "matrix": 1}, False),
        ("a.mp4", "h264", {"parameters": "interlaced=1"}, False),
        ("a.mp4", "h264", {"matrix": 7}, False),
        ("a.mp4", "hevc", {"b_frames": 3, "matrix": 9}, True),
        ("a.hevc", "hevc", {"b_frames": 3, "pixel_format": "yuv420p10le", "matrix": 9}, True),
        ("a.webm", "vp9", {"matrix": 1, "full_range": True}, False),
        ("a.mp4", "av1", {"pixel_format": "yuv420p10le", "matrix": 1}, False),
        ("a.avi", "mjpeg", {"pixel_format": "yuvj422p", "full_range": True}, False),
    ],
)
def test_formats(video_server, video_client, device, tmp_path, name, codec, settings, uses_nvdec):
    path = write_clip(tmp_path / name, create_pictures(12, 250, 188), codec, **settings)
    previous_count = video_server.get_metric(DECODED_FRAMES, decoder="nvdec")
    assert len(assert_matches_ffmpeg(video_client, path)) == 12
    nvdec_count = video_server.get_metric(DECODED_FRAMES, decoder="nvdec") - previous_count
    assert nvdec_count == 12 * (uses_nvdec and device == "cuda")


def test_every_rotation_and_reflection(video_client, tmp_path):
    signs = [(a, d) for a in (1, -1) for d in (1, -1)]
    for matrix in [(a, 0, 0, d) for a, d in signs] + [(0, b, c, 0) for b, c in signs]:
        path = write_clip(tmp_path / "a.mp4", create_pictures(1), display_matrix=matrix)
        assert_matches_ffmpeg(video_client, path)


@pytest.mark.parametrize("codec", ["h264", "hevc"])
def test_the_resolution_can_change(video_client, tmp_path, codec):
    paths = [
        write_clip(tmp_path / f"{index}.ts", create_pictures(5, *size, index), codec, b_frames=2)
        for index, size in enumerate([(256, 192), (640, 360), (192, 256)])
    ]
    (tmp_path / "all.ts").write_bytes(b"".join(path.read_bytes() for path in paths))
    results = list(video_client.infer_video(tmp_path / "all.ts", logits=True))
    pictures = [picture for path in paths for _, picture in extract_pictures(path)]
    for result, picture in zip(results, pictures, strict=True):
        assert_echoes_picture(result.logits, picture, result.frame_index)
    assert [r.timestamp for r in results] == sorted({r.timestamp for r in results})


@pytest.mark.parametrize(("codec", "parameters"), [("h264", ""), ("hevc", "open-gop=1")])
def test_joining_between_keyframes(video_stub, tmp_path, codec, parameters):
    pictures = create_pictures(20)
    path = write_clip(tmp_path / "a.mp4", pictures, codec, b_frames=2, parameters=parameters)
    options, packets = read_packets(path)
    frames = send_packets(video_stub, options, packets[2:], outputs={"logits": True})
    assert [frame.frame_index for frame in frames] == list(range(12))
    for frame, (_, picture) in zip(frames, list(extract_pictures(path))[8:], strict=True):
        assert_echoes_picture(frame.result.predictions[0].logits, picture, frame.frame_index)


@pytest.mark.parametrize("codec", ["h264", "hevc"])
@pytest.mark.parametrize(
    ("options", "indices"),
    [
        ({"max_fps": 10}, range(0, 24, 3)),
        ({"max_fps": 1.5}, [0, 20]),
        ({"max_fps": 30}, range(24)),
        ({"keyframes_only": True}, [0, 8, 16]),
    ],
)
def test_skipped_frames(video_client, tmp_path, codec, options, indices):
    path = write_clip(tmp_path / "a.mkv", create_pictures(24), codec, b_frames=3)
    results = list(video_client.infer_video(path, logits=True, **options))
    assert [result.frame_index for result in results] == list(indices)
    pictures = [picture for _, picture in extract_pictures(path)]
    for result in results:
        assert_echoes_picture(result.logits, pictures[result.frame_index], result.frame_index)
