import contextlib
import itertools
import queue
import signal
import socket
import threading

import pytest

from framelane import Client
from framelane_proto.v1 import vision_pb2 as pb
from tests.support.fault_injection import wait_for_replacement
from tests.support.harness import Server, create_server_factory, wait_until
from tests.support.model_directories import write_echo_model
from tests.support.video_clips import (
    assert_echoes_picture,
    create_pictures,
    extract_pictures,
    read_packets,
    write_clip,
)
from tests.support.video_tracking import draw_squares, get_track_ids, write_square_detector


class PausingFile:
    """Blocks its reader at `pause_offset` until `resume_event` is set."""

    def __init__(self, path, fraction):
        self._data, self._offset = path.read_bytes(), 0
        self._pause_offset, self.resume_event = fraction * len(self._data), threading.Event()

    def read(self, size):
        if self._offset >= self._pause_offset:
            assert self.resume_event.wait(60)
        data = self._data[self._offset : self._offset + min(size, 512)]
        self._offset += len(data)
        return data


def test_a_file_resumes_on_another_server_after_a_drain(echo, tmp_path):
    pictures = create_pictures(120, 128, 96)
    path = write_clip(tmp_path / "a.mkv", pictures, b_frames=3, parameters="open-gop=1")
    file, results = PausingFile(path, 0.5), []
    with create_server_factory() as start_server:
        servers = [start_server(echo), start_server(echo)]
        for server in servers:
            server.wait_for_log("Ready")
        with Client("ipv4:" + ",".join(server.address for server in servers)) as client:
            for result in client.infer_video(file, logits=True):
                results.append(result)
                if len(results) == 21:
                    (used,) = (s for s in servers if s.get_metric("framelane_video_streams"))
                    used.process.send_signal(signal.SIGTERM)
                    assert used.process.wait(30) == 0
                    file.resume_event.set()
    assert [result.frame_index for result in results] == list(range(120))
    for result, (timestamp, picture) in zip(results, extract_pictures(path), strict=True):
        assert result.timestamp == pytest.approx(timestamp)
        assert_echoes_picture(result.logits, picture, result.frame_index)


def test_a_device_restart_repeats_no_frame_and_reuses_no_track_id(tmp_path):
    pictures = [draw_squares((0, n, 4, 48)) for n in range(200)]
    file, results = PausingFile(write_clip(tmp_path / "a.mkv", pictures, b_frames=2), 0.5), []
    server = Server(write_square_detector(tmp_path / "squares"), "--frontends", 1)
    with server, Client(server.address) as client:
        for result in client.infer_video(file, track=True, max_fps=10):
            results.append(result)
            if len(results) == 5:
                server.get_children("device")[0].kill()
                wait_for_replacement(server, "device process 0")
                file.resume_event.set()
    assert [result.frame_index for result in results] == list(range(0, 200, 3))
    track_ids = [get_track_ids(result)[0] for result in results]
    assert [track_id for track_id, _ in itertools.groupby(track_ids)] == [1, 2]


def test_a_live_stream_drops_stale_frames_and_follows_a_new_version(start_faulty, faults, tmp_path):
    settings = {"width": 48, "height": 32, "layout": "interleaved"}
    write_echo_model(tmp_path / "models/echo/1", **settings)
    server = start_faulty(model=tmp_path / "models")
    options, packets = read_packets(write_clip(tmp_path / "a.mp4", create_pictures(61, 64, 48)))
    options.drop_stale, requests = True, queue.SimpleQueue()
    faults.enable_fault("hold")
    requests.put(pb.VideoRequest(options=options))
    call = server.create_vision_stub().InferVideo(iter(requests.get, None), timeout=60)
    decoded_frames = "framelane_decoded_video_frames_total"
    for count, packet in enumerate(packets[:60], 1):  # More than the stream has buffers for.
        requests.put(pb.VideoRequest(packets=[packet]))
        wait_until(lambda: server.get_metric(decoded_frames) == count)  # noqa: B023
    faults.disable_fault("hold")
    responses = (frame for response in call for frame in response.frames)
    frames = list(itertools.islice(responses, 60))
    assert [frame.frame_index for frame in frames] == list(range(60))
    dropped_count = sum(frame.dropped for frame in frames)
    assert dropped_count > 10
    assert not frames[0].dropped
    assert not frames[-1].dropped
    assert server.get_metric("framelane_video_frames_total", outcome="dropped") == dropped_count

    write_echo_model(tmp_path / "models/echo/2", **settings)
    server.process.send_signal(signal.SIGHUP)
    wait_until(lambda: server.get_metric("framelane_lanes") == 1 and "version 2 of" in server.log)
    requests.put(pb.VideoRequest(packets=packets[60:61]))
    requests.put(None)
    assert [(frame.version, len(frame.result.predictions)) for frame in responses] == [(2, 1)]


def test_a_camera_is_reconnected(server, tmp_path, caplog):
    data = write_clip(tmp_path / "a.ts", create_pictures(16)).read_bytes()

    def serve_twice(listener):
        with listener:
            for _ in range(2):
                with listener.accept()[0] as connection:
                    connection.sendall(data)

    listener = socket.create_server(("127.0.0.1", 0))
    url = f"tcp://admin:hunter2@127.0.0.1:{listener.getsockname()[1]}"
    threading.Thread(target=serve_twice, args=(listener,), daemon=True).start()
    with Client(server.address) as client, contextlib.closing(client.infer_video(url)) as call:
        results = list(itertools.islice(call, 32))
    assert [result.frame_index for result in results] == list(range(32))
    assert [r.timestamp for r in results] == sorted({r.timestamp for r in results})
    assert "reconnecting" in caplog.text
    assert "hunter2" not in caplog.text
