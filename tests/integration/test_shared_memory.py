"""Frames in a client's memory: POSIX shared memory and CUDA IPC."""

import contextlib
import os
import subprocess
import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pytest
from grpc import StatusCode

from framelane import Client, File, FramelaneError, MemoryRange, SharedPixels
from framelane_proto.inference.inference_pb2_grpc import GRPCInferenceServiceStub
from tests.support.harness import Server
from tests.support.inference_calls import (
    build_grpc_request,
    build_input,
    build_shared_memory_parameters,
)
from tests.support.reference import (
    assert_echoes,
    convert_yuv_to_rgb,
    create_test_image,
    decode_image,
    encode_image,
)

RGB = create_test_image(320, 200)


@pytest.fixture
def shm_path():
    path = Path("/dev/shm", f"framelane-test-{uuid.uuid4()}")
    yield path
    path.unlink(missing_ok=True)


def create_shared_frame(name, offset=0):
    return SharedPixels("rgb", 320, 200, [MemoryRange(name, offset, RGB.nbytes)])


def get_error(call, *arguments):
    with pytest.raises(FramelaneError) as error_info:
        call(*arguments)
    return error_info.value.code, str(error_info.value)


def test_shared_memory_is_disabled_by_default(tiny, shm_path):
    shm_path.write_bytes(RGB.tobytes())
    with Server(tiny) as server, Client(server.address) as client:
        code, message = get_error(client.register_system_memory, "a", shm_path.name, RGB.nbytes)
        assert code == StatusCode.PERMISSION_DENIED
        assert "--allow-shared-memory" in message
        assert "--allow-shared-memory" in client.infer([create_shared_frame("a")])[0].error


def test_frames_and_files_by_offset_and_pitch_on_every_connection(echo_server, shm_path):
    jpeg = encode_image(RGB, subsampling=0)
    shm_path.write_bytes(b"skipped" + RGB.tobytes() + jpeg)
    corner = MemoryRange(shm_path.name, 960 * 10 + 60, 960 * 49 + 300)
    frames = [
        create_shared_frame(shm_path.name),
        SharedPixels("rgb", 100, 50, [(corner, 960)]),
        File(MemoryRange(shm_path.name, RGB.nbytes, len(jpeg))),
    ]
    with Client(echo_server.address, connections=12) as client:
        client.register_system_memory(
            shm_path.name, f"/{shm_path.name}", RGB.nbytes + len(jpeg), offset=7
        )
        shm_path.unlink()  # As with a mapping, the memory outlives its name.
        for _ in range(12):
            full, cropped, file = client.infer(frames, logits=True)
            assert_echoes(full, RGB)
            assert_echoes(cropped, RGB[10:60, 20:120])
            assert_echoes(file, decode_image(jpeg), mean=1, max_error=4)
        client.unregister_memory(shm_path.name)
        assert "no memory is registered" in client.infer(frames[:1])[0].error


def test_every_range_is_checked(echo_client, shm_path):
    shm_path.write_bytes(RGB.tobytes())
    register = echo_client.register_system_memory
    for size, offset in ((RGB.nbytes + 1, 0), (2, RGB.nbytes - 1), (0, 0), (2**64 - 1, 2)):
        assert (
            get_error(register, shm_path.name, shm_path.name, size, offset)[0]
            == StatusCode.INVALID_ARGUMENT
        )
    register(shm_path.name, shm_path.name, RGB.nbytes)
    assert get_error(register, shm_path.name, shm_path.name, 1)[0] == StatusCode.ALREADY_EXISTS

    *invalid, valid = echo_client.infer(
        [
            create_shared_frame(shm_path.name, 1),
            create_shared_frame(shm_path.name, 2**64 - 1),
            create_shared_frame(shm_path.name),
        ],
        logits=True,
    )

    assert all("do not fit" in result.error for result in invalid)
    assert_echoes(valid, RGB)
    echo_client.unregister_memory(shm_path.name)
    assert get_error(echo_client.unregister_memory, shm_path.name)[0] == StatusCode.NOT_FOUND


def test_only_shared_memory_can_be_registered(echo_server, echo_client, shm_path, tmp_path):
    links = Path(f"/proc/{echo_server.process.pid}/fd").iterdir()
    ring = next(link for link in links if "framelane-ring" in str(link.readlink()))
    (tmp_path / "file").write_bytes(b"private")
    shm_path.symlink_to(ring)
    for key in (
        shm_path.name,
        str(ring),
        f"../..{ring}",
        f"../..{tmp_path}/file",
        "..",
        "",
        "é" * 255,
    ):
        assert (
            get_error(echo_client.register_system_memory, "x", key, 1)[0]
            == StatusCode.INVALID_ARGUMENT
        )
    shm_path.unlink()
    os.mkfifo(shm_path)
    assert (
        "not shared memory"
        in get_error(echo_client.register_system_memory, "x", shm_path.name, 1)[1]
    )


def test_memory_that_is_truncated_or_modified_affects_only_its_own_frames(echo_client, shm_path):
    jpeg = encode_image(RGB).ljust(RGB.nbytes, b"\0")
    shm_path.write_bytes(jpeg)
    echo_client.register_system_memory(shm_path.name, shm_path.name, RGB.nbytes)
    frames = [
        create_shared_frame(shm_path.name),
        File(MemoryRange(shm_path.name, 0, len(jpeg))),
        RGB,
    ]
    os.truncate(shm_path, 100)
    assert all("has been truncated" in result.error for result in echo_client.infer(frames)[:2])

    stop_event = threading.Event()

    def rewrite_memory():
        with shm_path.open("r+b", buffering=0) as file:
            while not stop_event.is_set():
                for content in (jpeg, jpeg[:160] + RGB.tobytes()[160:]):
                    os.pwrite(file.fileno(), content, 0)
                file.truncate(700)

    with ThreadPoolExecutor() as pool:
        pool.submit(rewrite_memory)
        try:
            for _ in range(100):
                *shared_results, inline_result = echo_client.infer(frames, logits=True)
                assert not any("internal" in (result.error or "") for result in shared_results)
                assert_echoes(inline_result, RGB)
        finally:
            stop_event.set()
    echo_client.unregister_memory(shm_path.name)


def test_memory_in_use_cannot_be_unregistered(echo_client, shm_path):
    progressive_jpeg = encode_image(create_test_image(3000, 2000), progressive=True)
    shm_path.write_bytes(progressive_jpeg)
    frames, codes = [File(MemoryRange(shm_path.name, 0, len(progressive_jpeg)))] * 16, set()
    with ThreadPoolExecutor() as pool:
        while StatusCode.FAILED_PRECONDITION not in codes:
            echo_client.register_system_memory(shm_path.name, shm_path.name, len(progressive_jpeg))
            infer_future = pool.submit(echo_client.infer, frames)
            echo_client.infer([RGB])
            try:
                echo_client.unregister_memory(shm_path.name)
            except FramelaneError as error:
                codes.add(error.code)
                assert not any(result.error for result in infer_future.result())
                echo_client.unregister_memory(shm_path.name)
            infer_future.result()


def test_an_invalid_cuda_handle_is_rejected(echo_client):
    for handle in (b"short", bytes(range(64))):
        assert (
            get_error(echo_client.register_cuda_memory, "x", handle, 1)[0]
            == StatusCode.INVALID_ARGUMENT
        )


# Copies its standard input to the GPU, prints the handle, and waits to be killed.
CUDA_OWNER_SCRIPT = """
import signal, sys, cupy, numpy
cupy.cuda.set_allocator(None)
array = cupy.asarray(numpy.frombuffer(sys.stdin.buffer.read(), "u1"))
cupy.cuda.Device().synchronize()
print(cupy.cuda.runtime.ipcGetMemHandle(array.data.ptr).hex(), flush=True)
signal.pause()
"""


@contextlib.contextmanager
def allocate_gpu_memory(content):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", CUDA_OWNER_SCRIPT], **pipes) as owner:
        try:
            with owner.stdin:
                owner.stdin.write(content)
            yield bytes.fromhex(owner.stdout.readline().decode())
        finally:
            owner.kill()


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_cuda_memory_is_read_in_place_and_outlives_its_owner(echo_client):
    y, uv = RGB[..., 0], RGB[:100, :160, 1:]
    content = RGB.tobytes() + y.tobytes() + uv.tobytes()
    planes = (
        MemoryRange("gpu", RGB.nbytes, y.size),
        MemoryRange("gpu", RGB.nbytes + y.size, uv.size),
    )
    frames = [
        create_shared_frame("gpu"),
        SharedPixels("nv12", 320, 200, planes),
        create_shared_frame("gpu", len(content)),
    ]
    frames.append(File(MemoryRange("gpu", 0, 100)))

    def check_results():
        packed, nv12, outside, file = echo_client.infer(frames, logits=True)
        assert_echoes(packed, RGB)
        assert_echoes(nv12, convert_yuv_to_rgb(y, *np.moveaxis(uv, 2, 0)))
        assert "do not fit" in outside.error
        assert "cannot be in GPU memory" in file.error

    with allocate_gpu_memory(content) as handle:
        code, _ = get_error(echo_client.register_cuda_memory, "gpu", handle, 2**30)
        assert code == StatusCode.INVALID_ARGUMENT
        echo_client.register_cuda_memory("gpu", handle, len(content))
        check_results()
    check_results()
    echo_client.unregister_memory("gpu")
    assert_echoes(echo_client.infer([RGB], logits=True)[0], RGB)


def test_an_image_models_input_tensor_may_be_in_system_or_gpu_memory(
    echo_server, echo_client, device, shm_path
):
    rows = np.random.default_rng(0).random((20, 32, 48, 3), "f4")  # More than a batch.
    content = bytes(8) + rows.tobytes()
    stub = GRPCInferenceServiceStub(echo_server.open_channel())

    def infer_logits(offset=8):
        parameters = build_shared_memory_parameters(rows.nbytes, offset, "rows")
        inputs = [build_input("image", "FP32", rows.shape, parameters=parameters)]
        request = build_grpc_request({"model_name": "echo", "inputs": inputs, "raw": []})
        return stub.ModelInfer(request).raw_output_contents[0]

    shm_path.write_bytes(content)
    echo_client.register_system_memory("rows", shm_path.name, len(content))
    assert infer_logits() == rows.tobytes()
    with pytest.raises(grpc.RpcError, match="do not fit"):
        infer_logits(12)
    echo_client.unregister_memory("rows")
    if device == "cuda":
        with allocate_gpu_memory(content) as handle:
            echo_client.register_cuda_memory("rows", handle, len(content))
            assert infer_logits() == rows.tobytes()
            with pytest.raises(grpc.RpcError, match="a multiple of 4 bytes"):
                infer_logits(2)
            echo_client.unregister_memory("rows")
