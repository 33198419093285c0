import asyncio
import json
import re

import numpy as np
import pytest

from framelane import AsyncClient, Client, FramelaneError
from tests.support.clients import run_cli
from tests.support.ensembles import write_ensemble
from tests.support.harness import Server
from tests.support.video_clips import extract_pictures, read_packets, send_packets, write_clip
from tests.support.video_tracking import (
    create_moving_squares,
    draw_squares,
    get_track_ids,
    write_square_detector,
)


@pytest.fixture(scope="module")
def server(tmp_path_factory, echo, device):
    directory = tmp_path_factory.mktemp("models")
    objects = {"name": "objects", "model": "squares"}
    kind = {"name": "kind", "model": "echo", "parent": "objects"}
    reused = kind | {"name": "reused", "reuse_seconds": 0.49}
    ensemble = write_ensemble(directory / "ensemble", objects, kind, reused)
    models = write_square_detector(directory / "squares"), echo, ensemble
    with Server(*models, "--video-decoder", "nvdec", "--frontends", 0, device=device) as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    with Client(server.address) as connected_client:
        yield connected_client


@pytest.fixture(scope="module")
def squares(tmp_path_factory):
    path = tmp_path_factory.mktemp("video") / "squares.mp4"
    return write_clip(path, create_moving_squares(40), b_frames=3)


def assert_tracks_are_stable(results):
    track_ids = [get_track_ids(result) for result in results]
    assert sorted(track_ids[-1].values()) == [1, 2, 3]
    assert all(ids[0] == track_ids[0][0] and ids[1] == track_ids[0][1] for ids in track_ids)
    blue_ids = [ids[2] for ids in track_ids if 2 in ids]
    assert blue_ids == [None] + [3] * (len(blue_ids) - 1)


@pytest.mark.parametrize("model", ["squares", "ensemble"])
@pytest.mark.parametrize("options", [{}, {"max_fps": 5}, {"keyframes_only": True}])
def test_each_object_keeps_its_track_id(client, squares, model, options):
    assert_tracks_are_stable(list(client.infer_video(squares, model, track=True, **options)))


def test_an_image_stream_is_tracked(client):
    results = list(client.stream(create_moving_squares(20), "ensemble", track=True))
    assert_tracks_are_stable(results)
    assert get_track_ids(results[-1].steps["objects"]) == get_track_ids(results[-1])


def test_the_async_client_accepts_a_file_object(server, squares):
    async def collect_results():
        async with AsyncClient(server.address) as client:
            with squares.open("rb") as file:
                return [result async for result in client.infer_video(file, "squares", track=True)]

    assert_tracks_are_stable(asyncio.run(collect_results()))


def test_frames_can_be_tiled(client, tmp_path):
    """Each square is in its own tile. Without tiles, the detector would merge them."""
    picture = draw_squares((0, 16, 16, 48), (0, 192, 16, 48))
    path = write_clip(tmp_path / "a.mp4", [picture])
    (result,) = client.infer_video(path, "squares", tile_size=128, tile_overlap=0)
    boxes = [detection.box for detection in result.detections]
    for expected in (16, 16, 64, 64), (192, 16, 240, 64):
        assert any(np.allclose(box, expected, atol=4) for box in boxes), boxes


def test_only_a_detector_can_track(client, squares):
    for call in (
        client.infer_video(squares, "echo", track=True),
        client.stream([draw_squares()], "echo", track=True),
    ):
        with pytest.raises(FramelaneError, match="track needs a detector"):
            next(call)


def test_a_step_is_reused_until_its_interval_passes_or_the_object_grows(server, client, tmp_path):
    pictures = [draw_squares((0, 64, 48, 48 if index < 20 else 72)) for index in range(40)]
    for index, picture in enumerate(pictures):
        picture[..., 1] = 3 * index  # The step's result identifies the frame that it ran on.
    path = write_clip(tmp_path / "a.mp4", pictures, b_frames=3)
    previous_count = server.get_metric("framelane_batch_size_sum", model="echo")
    results = list(client.infer_video(path, "ensemble", track=True))
    steps = [result.detections[0].steps for result in results]
    run_indices = [0] * 15 + [15] * 5 + [20] * 15 + [35] * 5
    assert [each["reused"].classes for each in steps] == [
        steps[index]["kind"].classes for index in run_indices
    ]
    assert server.get_metric("framelane_batch_size_sum", model="echo") - previous_count == 40 + 4


def test_tracks_continue_past_corrupt_frames(server, squares):
    options, packets = read_packets(squares)
    packets[9].corrupt = True
    stub = server.create_vision_stub()
    frames = send_packets(stub, options, packets, model="ensemble", track=True, first_track_id=7)
    assert sum(frame.result.HasField("error") for frame in frames) == 7
    detections = frames[-1].result.predictions[0].detections
    assert sorted(each.track_id for each in detections) == [7, 8, 9]
    assert all("reused" in each.steps for each in detections)


def test_the_command_line_counts_and_draws_tracks(server, squares, tmp_path):
    rotated = write_clip(
        tmp_path / "rotated.mp4", create_moving_squares(5), display_matrix=(0, 1, -1, 0)
    )
    url = "rtsp://admin:hunter2@127.0.0.1:1/stream?token=hunter2"
    flags = "--server", server.address, "--model", "squares", "--track", "--draw", tmp_path / "out"
    process = run_cli("infer", squares, rotated, url, *flags)
    assert process.returncode == 1
    assert "hunter2" not in process.stdout + process.stderr
    assert "cannot read rtsp://127.0.0.1:1/stream?***: Connection refused" in process.stderr
    assert re.search(r"squares.mp4: distinct tracks: (class \d 1(, |\n)){3}", process.stderr)
    lines = [json.loads(line) for line in process.stdout.splitlines()]
    for path in squares, rotated:
        frames = [line for line in lines if line["file"] == str(path)]
        pairs = zip(
            extract_pictures(path), extract_pictures(tmp_path / "out" / path.name), strict=True
        )
        for frame, ((timestamp, source), (drawn_timestamp, drawn)) in zip(
            frames, pairs, strict=True
        ):
            assert frame["timestamp"] == pytest.approx(timestamp) == drawn_timestamp
            is_changed = np.abs(drawn.astype(int) - source).max(axis=2) > 60
            assert 0.005 < is_changed.mean() < 0.3
        assert frames[-1]["detections"][0]["track_id"]
