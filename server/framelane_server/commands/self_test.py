"""The checks of `framelane doctor` that serve a small model, in a separate process."""

from __future__ import annotations

import contextlib
import functools
import io
import itertools
import os
import re
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import av
import numpy as np
import onnx
from numpy.typing import NDArray
from PIL import Image

import framelane
from framelane_server.common.errors import StartupError
from framelane_server.common.subprocesses import build_module_command, start_subprocess

_SIDE = 64
_MODEL_TOML = """format = 1
task = "embedding"
batch_sizes = [1, 8]

[preprocess]
fit = "stretch"
mean = 128
std = 64
"""
_VIDEO_FLAGS = "--video-decoder", "nvdec"  # The CPU ignores them.
_START_TIMEOUT_SECONDS, _CALL_TIMEOUT_SECONDS = 600, 60
_IMAGE_COUNT, _CALL_COUNT, _CALLER_COUNT = 8, 512, 16
_MIN_COSINE = 0.999  # Between two results for one image.
_REPORT_HINT = "please report this with the output of `framelane doctor`"


class SelfTest:
    def __init__(self, gpu: int | None) -> None:
        self._gpu, self._stack = gpu, contextlib.ExitStack()
        self._directory = Path(self._stack.enter_context(tempfile.TemporaryDirectory()))
        self.close = self._stack.close
        self.checks: dict[str, Callable[[], str]] = {
            "Concurrent calls": self._check_concurrent_calls,
            "Baseline JPEG": functools.partial(self._check_jpeg, is_progressive=False),
            "Progressive JPEG": functools.partial(self._check_jpeg, is_progressive=True),
            "H.264 video": self._check_video,
        }
        grids = np.random.default_rng(0).integers(0, 256, (_IMAGE_COUNT, 6, 8, 3), np.uint8)
        self._images = [Image.fromarray(grid).resize((320, 240)) for grid in grids]

    def start_server(self) -> str:
        """Loading verifies the engine against a reference. The cache is empty, so it is built."""
        _write_model(model := self._directory / "doctor")
        device = "cpu" if self._gpu is None else f"cuda:{self._gpu}"
        flags = "--device", device, "--port", 0, "--metrics-port", 0, "--frontends", 0
        command = build_module_command("framelane", "serve", model, *flags, *_VIDEO_FLAGS)
        env = {k: v for k, v in os.environ.items() if not k.startswith("FRAMELANE_")}
        env["FRAMELANE_CACHE_DIR"] = str(self._directory / "cache")
        with (self._directory / "log").open("w") as file:
            process = start_subprocess(command, env, stdout=file, stderr=subprocess.STDOUT)
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        start_time = time.monotonic()
        while "Ready" not in (log := self._read_log()):
            if (status := process.poll()) is not None:
                raise StartupError(f"the server exited with {status}: {self._list_problems()}")
            if time.monotonic() - start_time > _START_TIMEOUT_SECONDS:
                raise StartupError(f"no engine after {_START_TIMEOUT_SECONDS} s: {_REPORT_HINT}")
            time.sleep(0.1)
        ((self._address, self._metrics_address),) = re.findall(r"on (\S+) .* and (\S+) \(HTTP", log)
        self._client = self._stack.enter_context(framelane.Client(self._address))
        seconds, problems = time.monotonic() - start_time, self._list_problems()
        return f"built, verified and served in {seconds:.1f} s" + (problems and f"; {problems}")

    def _check_concurrent_calls(self) -> str:
        """Some TensorRT releases return wrong results only while several batches share the GPU."""
        expected = [self._embed_image(image) for image in self._images]

        def run_calls(first_index: int) -> int:
            indices = np.arange(first_index, first_index + _CALL_COUNT // _CALLER_COUNT)
            with framelane.Client(self._address, connections=1) as client:
                return sum(
                    not _are_similar(self._embed_image(self._images[i], client), expected[i])
                    for i in indices % _IMAGE_COUNT
                )

        with ThreadPoolExecutor(_CALLER_COUNT) as pool:
            if wrong_count := sum(pool.map(run_calls, range(_CALLER_COUNT))):
                raise StartupError(
                    f"{wrong_count} of {_CALL_COUNT} results changed under load: "
                    f"serve with --lanes 1, and {_REPORT_HINT}"
                )
        return f"{_CALL_COUNT} results equal those of an idle server"

    def _check_jpeg(self, is_progressive: bool) -> str:
        self._images[0].save(file := io.BytesIO(), "JPEG", progressive=is_progressive)
        count_before = self._fetch_metric("decoded_frames", "gpu")
        actual = self._embed_image(file.getvalue())
        if not np.array_equal(actual, self._embed_image(Image.open(file))):
            raise StartupError(f"its pixels differ from Pillow's: send PNG, and {_REPORT_HINT}")
        if self._gpu is None:
            return "decoded on the CPU"
        if self._fetch_metric("decoded_frames", "gpu") == count_before:
            raise StartupError(f"the GPU rejected it, so the CPU decoded it: {_REPORT_HINT}")
        return "decoded on the GPU, with Pillow's result"

    def _check_video(self) -> str:
        _write_video(path := self._directory / "clip.mp4", self._images)
        with av.open(path) as video:
            pictures = [frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]
        results = list(self._client.infer_video(path, timeout=_CALL_TIMEOUT_SECONDS))
        for result, picture in zip(results, pictures, strict=True):
            if result.error or not _are_similar(result.embedding, self._embed_image(picture)):
                raise StartupError(
                    f"frame {result.frame_index} differs from FFmpeg's ({result.error}): "
                    f"serve with --video-decoder ffmpeg, and {_REPORT_HINT}"
                )
        if self._gpu is None:
            return "decoded on the CPU"
        if not self._fetch_metric("decoded_video_frames", "nvdec"):
            raise StartupError(
                "NVDEC is unavailable, so the CPU decoded it: install the driver's libnvcuvid, or "
                f"add `video` to a container's NVIDIA_DRIVER_CAPABILITIES. {self._list_problems()}"
            )
        return "decoded by NVDEC, with FFmpeg's result"

    def _embed_image(self, image: Any, client: framelane.Client | None = None) -> NDArray[Any]:
        (result,) = (client or self._client).infer([image], timeout=_CALL_TIMEOUT_SECONDS)
        if result.embedding is None:
            raise StartupError(f"{result.error}; {self._list_problems()}: {_REPORT_HINT}")
        return result.embedding

    def _fetch_metric(self, name: str, decoder: str) -> float:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{self._metrics_address}/metrics") as response:
            pattern = rf'framelane_{name}_total{{decoder="{decoder}"}} (\S+)'
            return sum(map(float, re.findall(pattern, response.read().decode())))

    def _read_log(self) -> str:
        return (self._directory / "log").read_text(errors="replace")

    def _list_problems(self) -> str:
        """Returns the server's last warnings and errors."""
        lines = [line for line in self._read_log().splitlines() if " INFO " not in line]
        return "; ".join(re.sub(r".*? (WARNING|ERROR) +", "", line) for line in lines[-3:])


def _are_similar(actual: Any, expected: Any) -> bool:
    return bool(actual @ expected > _MIN_COSINE * np.linalg.norm(actual) * np.linalg.norm(expected))


def _write_model(directory: Path) -> None:
    """Writes a seeded network of three convolutions, whose output depends on every pixel."""
    helper, rng, nodes, weights, source = onnx.helper, np.random.default_rng(0), [], [], "image"
    for index, (in_count, out_count) in enumerate(itertools.pairwise((3, 16, 32, 32))):
        weight = rng.normal(0, (9 * in_count / 2) ** -0.5, (out_count, in_count, 3, 3))
        weights.append(onnx.numpy_helper.from_array(weight.astype("f4"), f"weight{index}"))
        inputs, source = [source, f"weight{index}"], f"relu{index}"
        nodes.append(
            helper.make_node("Conv", inputs, [f"conv{index}"], strides=[2, 2], pads=[1] * 4)
        )
        nodes.append(helper.make_node("Relu", [f"conv{index}"], [source]))
    nodes.append(helper.make_node("Flatten", [source], ["embedding"]))
    describe, float32 = helper.make_tensor_value_info, onnx.TensorProto.FLOAT
    image = describe("image", float32, ["N", 3, _SIDE, _SIDE])
    embedding = describe("embedding", float32, ["N", out_count * (_SIDE // 8) ** 2])
    graph = helper.make_graph(nodes, "doctor", [image], [embedding], weights)
    directory.mkdir()
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    onnx.save(model, directory / "model.onnx")
    (directory / "model.toml").write_text(_MODEL_TOML)


def _write_video(path: Path, images: list[Image.Image]) -> None:
    with av.open(path, "w") as video:
        stream = video.add_stream("libx264", 10, width=images[0].width, height=images[0].height)
        for image in images:
            video.mux(stream.encode(av.VideoFrame.from_ndarray(np.asarray(image), "rgb24")))
        video.mux(stream.encode())
