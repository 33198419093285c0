"""Helpers for testing both clients and the `framelane` command."""

import asyncio
import inspect
import re
import subprocess
import sys
import threading
from pathlib import Path

import cv2
import numpy as np

from framelane import AsyncClient, Client
from tests.support.harness import Server
from tests.support.model_directories import (
    create_arithmetic_graph,
    write_detection_model,
    write_embedding_model,
    write_tensor_model,
    write_tiny_resnet,
)

SAMPLE_IMAGES = np.random.default_rng(0).integers(0, 256, (7, 4, 4, 3), np.uint8)
SAMPLE_IMAGES = SAMPLE_IMAGES.repeat(16, axis=1).repeat(16, axis=2)


COMMAND = [sys.executable, "-m", "framelane"]
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
SPECIAL_CHARACTER_LABELS = ["=1+1", 'a "b", c', "\x1b[2Jé"]


def run_cli(*arguments, **options):
    return subprocess.run([*COMMAND, *arguments], **PIPES | options)


def create_multitask_server(directory):
    """Return a Server with a small model for each task, under the names that the docs use."""
    detector = write_detection_model(directory / "detr", "yolov8", detection="min_score = 0.5")
    (detector / "labels.txt").write_text("\n".join(SPECIAL_CHARACTER_LABELS))
    return Server(
        detector,
        write_tiny_resnet(directory / "resnet50"),
        write_embedding_model(directory / "dinov2"),
        write_tensor_model(directory / "adder", create_arithmetic_graph(), "max_batch_size = 8"),
        "--allow-shared-memory",
    )


def find_example(page, text):
    """Return the only Python block of the documentation page that contains `text`."""
    markdown = (Path(__file__).parents[2] / page).read_text(encoding="utf-8")
    (code,) = (c for c in re.findall(r"(?s)```python\n(.*?)```", markdown) if text in c)
    return code


def encode_png(image):
    return cv2.imencode(".png", image[..., ::-1])[1].tobytes()


def create_image_identifier(address):
    """Return a function that maps each result to its index in SAMPLE_IMAGES, or to None."""
    with Client(address) as client:
        expected_logits = np.stack(
            [client.infer([image], logits=True)[0].logits for image in SAMPLE_IMAGES]
        )

    def find_index(result):
        if result.logits is None:
            return None
        matches = np.flatnonzero(np.abs(expected_logits - result.logits).max(axis=1) < 1e-4)
        return int(matches[0]) if len(matches) == 1 else None

    return lambda results: [find_index(result) for result in results]


class BlockingAsyncClient:
    """Wraps an AsyncClient and its event loop in Client's interface, so one test covers both."""

    def __init__(self, *arguments, **kwargs):
        self._client = AsyncClient(*arguments, **kwargs)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
        self._wait_for_result(self._loop.shutdown_default_executor())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def __getattr__(self, name):
        def call_method(*arguments, **kwargs):
            value = getattr(self._client, name)(*arguments, **kwargs)
            return (
                self._iterate_results(value)
                if inspect.isasyncgen(value)
                else self._wait_for_result(value)
            )

        return call_method

    def _wait_for_result(self, awaitable):
        async def await_result():
            return await awaitable

        return asyncio.run_coroutine_threadsafe(await_result(), self._loop).result()

    def _iterate_results(self, results):
        try:
            while result := self._wait_for_result(anext(results, None)):
                yield result
        finally:
            self._wait_for_result(results.aclose())


CLIENT_CLASSES = [Client, BlockingAsyncClient]
