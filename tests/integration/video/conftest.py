import pytest

from framelane import Client
from tests.support.harness import Server
from tests.support.video_clips import create_pictures, write_clip


@pytest.fixture(scope="session")
def video_server(echo, device):
    arguments = "--video-decoder", "nvdec", "--max-video-pixels", 1920 * 1080
    with Server(echo, *arguments, "--frontends", int(device == "cuda"), device=device) as server:
        yield server


@pytest.fixture(scope="session")
def video_client(video_server):
    with Client(video_server.address) as client:
        yield client


@pytest.fixture(scope="session")
def video_stub(video_server):
    return video_server.create_vision_stub()


@pytest.fixture(scope="session")
def clip(tmp_path_factory):
    """24 frames of H.264 at 30 a second, with B-frames, and a keyframe every 8."""
    return write_clip(
        tmp_path_factory.mktemp("video") / "clip.mp4", create_pictures(24), b_frames=3
    )
