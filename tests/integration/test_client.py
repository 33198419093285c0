"""Both clients against a real server."""

import asyncio
import io
import itertools
import pickle
import queue
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from multiprocessing.shared_memory import SharedMemory

import cv2
import grpc
import numpy as np
import psutil
import pytest
from PIL import ExifTags, Image

from framelane import (
    AsyncClient,
    Client,
    File,
    FramelaneError,
    MemoryRange,
    Pixels,
    Region,
    SharedPixels,
)
from framelane.batching import IMAGES_PER_REQUEST
from framelane.pipelining import REQUESTS_PER_CONNECTION
from framelane.streaming import MAX_FRAMES_IN_FLIGHT
from framelane.waiting import PREFETCH_COUNT
from tests.support.clients import CLIENT_CLASSES, SAMPLE_IMAGES, create_image_identifier, encode_png


@pytest.fixture(scope="module", params=CLIENT_CLASSES)
def client_class(request):
    return request.param


@pytest.fixture(scope="module")
def client(server, client_class):
    with client_class(server.address) as client:
        yield client


@pytest.fixture(scope="module")
def identify_images(server):
    return create_image_identifier(server.address)


@pytest.fixture
def closed_address():
    """A bound port that is not listening, so connections to it are refused."""
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{bound_socket.getsockname()[1]}"


def iterate_reused_buffer(count):
    """Yield `count` sample images in one reused buffer."""
    buffer = np.empty_like(SAMPLE_IMAGES[0])
    for index in range(count):
        buffer[:] = SAMPLE_IMAGES[index % 7]
        yield buffer


def test_models(client):
    assert [(model.name, model.class_count) for model in client.models()] == [("tiny", 10)]


def test_classes_are_the_highest_logits(client):
    (result,) = client.infer([SAMPLE_IMAGES[0]], "tiny", top_k=3, logits=True)
    softmax = np.exp(result.logits) / np.exp(result.logits).sum()
    top_indices = np.argsort(-softmax)[:3]
    assert result.error is None
    assert result.logits.dtype == np.float32
    assert [(c.index, c.label) for c in result.classes] == [(i, f"class {i}") for i in top_indices]
    assert [c.score for c in result.classes] == pytest.approx(softmax[top_indices], abs=1e-5)
    assert f"class {top_indices[0]}" in repr(result)


def test_defaults_are_five_classes_and_no_logits(client):
    (result,) = client.infer([SAMPLE_IMAGES[0]])
    assert (len(result.classes), result.logits) == (5, None)


def test_every_input_type_gives_the_same_result(client, identify_images, tmp_path):
    pixels, path = SAMPLE_IMAGES[2], tmp_path / "image.png"
    path.write_bytes(encode_png(pixels))
    images = [
        *(encode_png(pixels), bytearray(encode_png(pixels)), memoryview(encode_png(pixels))),
        *(path, str(path), File(path), pixels, np.asfortranarray(pixels)),
        Image.fromarray(pixels),
        Pixels(pixels[..., ::-1], "bgr"),
        Pixels(cv2.cvtColor(pixels, cv2.COLOR_RGB2BGRA), "bgra"),
    ]
    assert identify_images(client.infer(images, logits=True)) == [2] * len(images)


def test_each_region_gets_a_prediction(client, identify_images):
    strip, regions = np.hstack(SAMPLE_IMAGES[:3]), [Region(128, 0, 64, 64), Region(0, 0, 64, 64)]
    images = [File(encode_png(strip), regions), Pixels(strip, regions=regions)]
    results = client.infer(images, logits=True)
    assert [identify_images(result.predictions) for result in results] == [[2, 0], [2, 0]]
    assert identify_images(results) == [2, 2]


def test_an_invalid_image_fails_only_its_own_result(client, identify_images, tmp_path):
    invalid_images = [tmp_path / "missing.jpg", b"not an image", np.zeros((4, 4)), b"", tmp_path]
    images = [image for pair in zip(invalid_images, SAMPLE_IMAGES, strict=False) for image in pair]
    results = client.infer(images, logits=True)
    assert identify_images(results[1::2]) == [0, 1, 2, 3, 4]
    assert all(r.error and (r.classes, r.logits) == ([], None) for r in results[::2])
    assert "missing.jpg" in results[0].error


def test_local_results_need_no_server(closed_address):
    with Client(closed_address) as client:
        assert client.infer([]) == []
        assert ["NoneType" in result.error for result in client.infer([None] * 40)] == [True] * 40


@pytest.mark.parametrize(
    "image", ["a.jpg", b"abc", SAMPLE_IMAGES[0], File(b"a"), Pixels(SAMPLE_IMAGES[0])]
)
def test_a_single_image_instead_of_a_list_is_rejected(client, image):
    for method in (client.infer, client.map, client.stream):
        with pytest.raises(TypeError, match=r"pass \[image\]"):
            list(method(image))


def test_each_thread_gets_its_own_results_in_order(client, identify_images):
    orders = np.random.default_rng(1).integers(0, 7, (4, 300))
    with ThreadPoolExecutor(4) as pool:
        results_by_thread = pool.map(
            lambda order: client.infer(SAMPLE_IMAGES[order], logits=True), orders
        )
    assert [identify_images(results) for results in results_by_thread] == orders.tolist()


def test_a_generator_may_reuse_its_buffer(client, identify_images):
    results = client.infer(iterate_reused_buffer(21), logits=True)
    assert identify_images(results) == list(range(7)) * 3


def test_map_read_ahead_is_bounded(client):
    read_counter = itertools.count()
    with closing(client.map(SAMPLE_IMAGES[0] for _ in read_counter)) as results:
        assert next(results).error is None
    request_count = 4 * REQUESTS_PER_CONNECTION + 2 * PREFETCH_COUNT  # The later ones are double.
    assert next(read_counter) <= request_count * IMAGES_PER_REQUEST


def test_connections_are_separate_sockets(server):
    def get_sockets():
        port = int(server.address.rpartition(":")[2])
        return {c.laddr for c in psutil.Process().net_connections() if c.raddr[1:] == (port,)}

    before = get_sockets()
    with Client(server.address, connections=3) as client:
        client.infer([SAMPLE_IMAGES[0]] * 100)
        assert len(get_sockets() - before) == 3


@pytest.mark.parametrize(
    "call",
    [
        lambda client: client.infer([SAMPLE_IMAGES[0]], "absent"),
        lambda client: client.infer([SAMPLE_IMAGES[0]] * 100, "absent"),
        lambda client: list(client.stream(itertools.repeat(SAMPLE_IMAGES[0]), "absent")),
    ],
)
def test_a_failed_call_raises_with_its_code(client, call):
    with pytest.raises(FramelaneError, match="absent") as caught:
        call(client)
    assert pickle.loads(pickle.dumps(caught.value)).code == grpc.StatusCode.NOT_FOUND


@pytest.mark.parametrize("count", [1, 100])
def test_timeout(client_class, count):
    with (
        socket.create_server(("127.0.0.1", 0)) as unresponsive_server,
        client_class(f"127.0.0.1:{unresponsive_server.getsockname()[1]}") as client,
        pytest.raises(FramelaneError, match="timeout") as caught,
    ):
        client.infer([SAMPLE_IMAGES[0]] * count, timeout=0.05)
    assert caught.value.code == grpc.StatusCode.DEADLINE_EXCEEDED


def test_a_connection_error_explains_how_to_start_a_server(client_class, closed_address):
    # It stays empty, so only the call's failure can end the stream.
    frame_queue = queue.SimpleQueue()
    with client_class(closed_address) as client:
        for call in (
            client.models,
            lambda: client.infer([b"x"]),
            lambda: list(client.stream(iter(frame_queue.get, None))),
        ):
            with pytest.raises(FramelaneError, match="framelane serve") as caught:
                call()
            assert caught.value.code == grpc.StatusCode.UNAVAILABLE
    frame_queue.put(None)


def test_frames_in_shared_memory(client, identify_images):
    file, padded = encode_png(SAMPLE_IMAGES[1]), np.hstack(SAMPLE_IMAGES[3:5]).tobytes()
    contents = file + padded
    with closing(SharedMemory(create=True, size=100 + len(contents))) as memory:
        try:
            memory.buf[100 : 100 + len(contents)] = contents
            client.register_system_memory("client", f"/{memory.name}", len(contents), offset=100)
        finally:
            memory.unlink()
        images = [
            File(MemoryRange("client", 0, len(file))),
            SharedPixels("rgb", 64, 64, [(MemoryRange("client", len(file), len(padded)), 128 * 3)]),
        ]
        assert identify_images(client.infer(images, logits=True)) == [1, 3]
        client.unregister_memory("client")
    assert all("client" in result.error for result in client.infer(images))


def test_a_cpu_server_rejects_cuda_memory(client):
    with pytest.raises(FramelaneError, match=r"CUDA|GPU"):
        client.register_cuda_memory("gpu", bytes(64), 1024)


def test_a_stream_preserves_order_with_a_reused_buffer(client, identify_images):
    count = 2 * MAX_FRAMES_IN_FLIGHT
    results = list(client.stream(iterate_reused_buffer(count), logits=True))
    assert [(r.id, r.dropped) for r in results] == [(i, False) for i in range(count)]
    assert identify_images(results) == [i % 7 for i in range(count)]


def test_a_stream_preserves_ids_and_continues_after_invalid_frames(client, identify_images):
    frames = [("a", None), (0.5, SAMPLE_IMAGES[0]), (-1, b"junk"), SAMPLE_IMAGES[1]]
    results = list(client.stream(frames, logits=True))
    assert [result.id for result in results] == ["a", 0.5, -1, 3]
    assert [result.error is None for result in results] == [False, True, False, True]
    assert identify_images(results) == [None, 0, None, 1]


def test_an_empty_stream(client):
    assert list(client.stream([])) == []


def test_a_result_does_not_wait_for_the_next_frame(client):
    frame_queue = queue.SimpleQueue()
    results = client.stream(iter(frame_queue.get, None))
    for frame, is_valid in [
        (encode_png(SAMPLE_IMAGES[0]), True),
        (12, False),
        (encode_png(SAMPLE_IMAGES[1]), True),
    ]:
        frame_queue.put(frame)
        assert (next(results).error is None) == is_valid
    frame_queue.put(None)
    assert list(results) == []


def test_stale_frames_are_reported_and_the_last_one_runs(client):
    large_image = encode_png(np.zeros((2000, 2000, 3), np.uint8))
    results = list(client.stream([large_image] * 100, drop_stale=True))
    assert [result.id for result in results] == list(range(100))
    assert all(result.dropped == (result.error is not None) for result in results)
    assert any(result.dropped for result in results)
    assert not results[-1].dropped


@pytest.mark.parametrize("method", ["map", "stream"])
def test_the_iterables_exception_follows_its_results(client, method):
    def generate_frames():
        yield from SAMPLE_IMAGES[:3]
        raise OSError("unplugged")

    results = getattr(client, method)(generate_frames())
    assert [result.error for result in itertools.islice(results, 3)] == [None] * 3
    with pytest.raises(OSError, match="unplugged"):
        next(results)


@pytest.mark.parametrize("frame", [SAMPLE_IMAGES[0], None])
def test_leaving_the_loop_closes_an_infinite_generator(client, frame):
    read_counter, released = itertools.count(), threading.Event()

    def generate_frames():
        try:
            yield from (frame for _ in read_counter)
        finally:
            released.set()

    for _ in client.stream(generate_frames()):
        break
    assert released.wait(60)
    assert next(read_counter) <= MAX_FRAMES_IN_FLIGHT


@pytest.mark.parametrize(
    ("mode", "file_format", "orientation"),
    [
        *(("RGB", "PNG", orientation) for orientation in range(1, 9)),
        *((mode, "PNG", 6) for mode in ("1", "L", "LA", "P", "RGBA", "I;16")),
        *(("CMYK", "JPEG", 8), ("RGB", "TIFF", 6), ("RGB", "WEBP", 3)),
    ],
)
def test_a_pillow_image_gives_the_same_result_as_its_file(client, mode, file_format, orientation):
    pixels, file, exif = np.hstack(SAMPLE_IMAGES[:2]), io.BytesIO(), Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    image = Image.fromarray(pixels[..., 0].astype("u2") * 257 if mode == "I;16" else pixels)
    extra = {"transparency": bytes(range(200))} if mode == "P" else {}
    image.convert(mode).save(file, file_format, exif=exif, **extra)
    with Image.open(file) as opened:
        from_file, from_image = client.infer([file.getvalue(), opened], logits=True)
    np.testing.assert_allclose(from_image.logits, from_file.logits, atol=1e-4)


def test_an_invalid_pillow_image_fails_only_its_own_result(client):
    truncated = Image.open(io.BytesIO(encode_png(SAMPLE_IMAGES[0])[:200]))
    results = client.infer([truncated, Image.new("F", (8, 8)), Image.new("RGB", (8, 8))])
    assert "cannot load" in results[0].error
    assert "white_level" in results[1].error
    assert results[2].error is None


def test_a_closed_client_raises(server, client_class):
    with client_class(server.address) as client:
        client.close()
        for call in (client.models, lambda: client.infer([SAMPLE_IMAGES[0]] * 40)):
            with pytest.raises(FramelaneError, match="closed"):
                call()


def test_a_thread_can_infer_after_the_main_thread_exits(server):
    code = f"""if True:
        import threading, framelane, numpy
        client = framelane.Client({server.address!r})
        def run_inference():
            threading.main_thread().join()
            print(len(client.infer(numpy.zeros((40, 8, 8, 3), "u1"))))
        threading.Thread(target=run_inference).start()
    """
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "40\n"


@pytest.mark.parametrize("method", ["map", "stream"])
def test_an_async_iterable_may_reuse_its_buffer(server, identify_images, method):
    async def generate_frames():
        for frame in iterate_reused_buffer(42):
            await asyncio.sleep(0)
            yield frame

    async def main():
        async with AsyncClient(server.address) as client:
            return [
                result async for result in getattr(client, method)(generate_frames(), logits=True)
            ]

    assert identify_images(asyncio.run(main())) == list(range(7)) * 6


@pytest.mark.parametrize("method", ["map", "stream"])
def test_cancelling_a_task_cancels_its_wait_for_a_frame(server, method):
    async def main():
        waiting, released = asyncio.Event(), asyncio.Event()

        async def generate_frames():
            try:
                waiting.set()
                yield await asyncio.Future()
            finally:
                released.set()

        async def read_result():
            return await anext(getattr(client, method)(generate_frames()))

        async with AsyncClient(server.address) as client, asyncio.timeout(60):
            task = asyncio.create_task(read_result())
            await waiting.wait()
            task.cancel()
            return await released.wait()

    assert asyncio.run(main())


def test_each_task_gets_its_own_result(server, identify_images):
    async def main():
        async with AsyncClient(server.address) as client:
            calls = (client.infer([SAMPLE_IMAGES[i % 7]], logits=True) for i in range(140))
            return [result for (result,) in await asyncio.gather(*calls)]

    assert identify_images(asyncio.run(main())) == list(range(7)) * 20
