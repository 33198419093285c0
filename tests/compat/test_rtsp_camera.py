"""`framelane infer` reconnects to a real RTSP server that is killed and restarted."""

import contextlib
import itertools
import json
import signal
import socket
import subprocess
import threading
import time

import av

from tests.compat.tools import get_installed_path, is_listening
from tests.support.clients import COMMAND, PIPES
from tests.support.harness import Server, wait_until
from tests.support.video_clips import write_clip
from tests.support.video_tracking import draw_squares, write_square_detector

USER, PASSWORD = "camera", "hunter2"


def publish_clip(path, url):
    """Send the clip in real time and in a loop, until the server stops."""
    options = {"rtsp_transport": "tcp"}
    with (
        contextlib.suppress(av.FFmpegError),
        av.open(path) as clip,
        av.open(url, "w", "rtsp", container_options=options) as output,
    ):
        source = clip.streams.video[0]
        stream = output.add_stream_from_template(source)
        packets = [(bytes(p), p.is_keyframe) for p in clip.demux(source) if p.size]
        for index, (data, is_keyframe) in enumerate(itertools.cycle(packets)):
            packet = av.Packet(data)
            packet.stream, packet.time_base = stream, source.time_base
            packet.pts = packet.dts = index * source.time_base.denominator // 30
            packet.is_keyframe = is_keyframe
            output.mux(packet)
            time.sleep(1 / 30)


@contextlib.contextmanager
def run_camera(directory, port, clip):
    permissions = [{"action": "publish"}, {"action": "read"}]
    settings = dict.fromkeys(("rtmp", "hls", "webrtc", "srt"), False) | {
        "rtspAddress": f"127.0.0.1:{port}",
        "rtspTransports": ["tcp"],
        "authInternalUsers": [{"user": USER, "pass": PASSWORD, "permissions": permissions}],
        "paths": {"live": {}},
    }
    (directory / "mediamtx.yml").write_text(json.dumps(settings))
    url, log = f"rtsp://{USER}:{PASSWORD}@127.0.0.1:{port}/live", directory / "mediamtx.log"
    command = get_installed_path("conda/bin/mediamtx"), directory / "mediamtx.yml"
    publisher = threading.Thread(target=publish_clip, args=(str(clip), url))
    with log.open("w") as file, subprocess.Popen(command, stdout=file, cwd=directory) as process:
        try:
            wait_until(lambda: is_listening(port))
            publisher.start()
            wait_until(lambda: "is publishing" in log.read_text())
            yield url
        finally:
            process.kill()
    publisher.join()


def test_a_restarted_camera_is_reconnected(tmp_path):
    get_installed_path(".")
    clip = write_clip(tmp_path / "clip.mp4", [draw_squares((0, 64, 48, 48))] * 8)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    with (
        Server(write_square_detector(tmp_path / "squares")) as server,
        contextlib.ExitStack() as stack,
    ):
        with run_camera(tmp_path, port, clip) as url:
            flags = "--server", server.address, "--track", "--draw", tmp_path / "out"
            process = stack.enter_context(
                subprocess.Popen([*COMMAND, "infer", url, *flags], **PIPES)
            )
            stack.callback(process.kill)
            lines = map(json.loads, process.stdout)
            frames = list(itertools.islice(lines, 10))
        with run_camera(tmp_path, port, clip):
            while (
                sum("detections" in f and f["detections"][0]["track_id"] == 2 for f in frames) < 10
            ):
                frames.append(next(lines))
            process.send_signal(signal.SIGINT)
            errors = process.communicate()[1]
    assert [frame["frame_index"] for frame in frames] == list(range(len(frames)))
    assert [f["timestamp"] for f in frames] == sorted({f["timestamp"] for f in frames})
    assert "reconnecting" in errors
    assert "distinct tracks: class 0 2" in errors
    (drawn_path,) = (tmp_path / "out").iterdir()
    assert PASSWORD not in errors + json.dumps(frames) + drawn_path.name
    with av.open(drawn_path) as drawn:
        assert drawn.streams.video[0].frames >= len(frames) - 10
