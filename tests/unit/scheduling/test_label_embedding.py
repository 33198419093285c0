"""A zero-shot model's text tower: its checks at load, its caches and its scheduling."""

import asyncio
import threading

import numpy as np
import pytest

from framelane_server.backends import onnx_runtime
from framelane_server.backends.text_encoder import load_text_embeddings
from framelane_server.common.errors import ModelError, OverloadedError, RequestAbortedError
from framelane_server.common.request import InferenceRequest
from framelane_server.frames.preprocess import pack_tensor_sample
from framelane_server.loaders.loader import load_model
from framelane_server.loaders.model_directory import write_model_directory
from framelane_server.loaders.sources import parse_source
from framelane_server.scheduling import text_embeddings, zero_shot
from framelane_server.scheduling.jobs import BatchResult, Job, StageSeconds
from framelane_server.scheduling.text_embeddings import TextEmbeddingCache, run_steps
from framelane_server.tasks.zero_shot import ZeroShotConfig
from tests.support.zero_shot import compute_text_embedding, write_zero_shot_model

CONFIG = ZeroShotConfig(activation="softmax", logit_scale=1, template="{}")


def load_directory(directory):
    return load_model(parse_source(str(directory)))


class RecordingEncoder:
    def __init__(self):
        self.texts, self.started, self.unblocked = [], threading.Event(), threading.Event()
        self.unblocked.set()

    def embed_texts(self, texts):
        self.texts += texts
        self.started.set()
        assert self.unblocked.wait(60)
        return np.float32([[len(text), 1] for text in texts])

    def copy_to_device(self, matrix):
        return matrix


class LabelCountingLane:
    max_batch_size, max_pixel_bytes, frame_pool = 4, 1 << 20, None

    async def run_batch(self, batch, block=None):
        results = [{"labels": request.label_embeddings.label_count} for request, _ in batch]
        return BatchResult(results, StageSeconds())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"size": 12}, "export both towers with their projections"),
        ({"padding": False}, "has no padding token"),
        ({"labels": ["a " * 9]}, "in zero_shot.candidate_labels, the text .* has 13 tokens"),
        ({"labels": [""]}, "is blank"),
    ],
)
def test_model_whose_texts_cannot_be_embedded_fails_to_load(tmp_path, settings, message):
    directory = write_zero_shot_model(tmp_path / "model", **settings)
    with pytest.raises(ModelError, match=message):
        load_text_embeddings(load_directory(directory), None)


@pytest.mark.parametrize("name", ["text.onnx", "tokenizer.json"])
def test_missing_text_file_is_named(tmp_path, name):
    (write_zero_shot_model(tmp_path / "model") / name).unlink()
    with pytest.raises(ModelError, match=f"{name} is missing"):
        load_directory(tmp_path / "model")


def test_written_model_embeds_texts_without_onnx_runtime(tmp_path, monkeypatch):
    (tmp_path / "copy").mkdir()
    model = load_directory(write_zero_shot_model(tmp_path / "model", labels=["w1"]))
    write_model_directory(model, tmp_path / "copy")
    monkeypatch.setattr(onnx_runtime, "is_installed", lambda: False)
    cache = load_text_embeddings(load_directory(tmp_path / "copy"), None)
    expected = compute_text_embedding("a photo of w1")
    actual = cache.find_labels(()).matrix[0]
    np.testing.assert_allclose(actual, expected / np.linalg.norm(expected), atol=1e-6)


def test_caches_evict_the_least_recently_used(monkeypatch):
    monkeypatch.setattr(text_embeddings, "MAX_CACHED_TEXTS", 2)
    monkeypatch.setattr(text_embeddings, "MAX_CACHED_LABELS", 3)
    cache = TextEmbeddingCache(encoder := RecordingEncoder(), CONFIG)
    for texts in (["a", "b", "a"], ["a"], ["c"], ["a", "b"]):
        run_steps(cache.embed_texts(texts, normalise=False))
    assert encoder.texts == ["a", "b", "c", "b"]
    for labels in (("a",), ("b", "c"), ("d",)):
        cache.add_labels(labels, run_steps(cache.embed_labels(labels)))
        assert cache.find_labels(("a",))
    assert cache.find_labels(("b", "c")) is None


def test_new_labels_delay_only_their_own_jobs(tmp_path, monkeypatch):
    monkeypatch.setattr(zero_shot, "MAX_LIVE_TEXTS", 150)
    info = load_directory(write_zero_shot_model(tmp_path / "model")).info
    encoder, samples = RecordingEncoder(), pack_tensor_sample(info.preprocess, 0, None)
    many_labels = tuple(map(str, range(100)))

    async def run_jobs():
        cache, results = TextEmbeddingCache(encoder, CONFIG), asyncio.Queue()
        scheduler = zero_shot.ZeroShotScheduler(info, [LabelCountingLane()], 0, None, cache)
        task = asyncio.create_task(scheduler.run())

        def submit_job(job_id, labels):
            request, jobs = (
                InferenceRequest(candidate_labels=labels),
                [Job(job_id, samples=samples)],
            )
            scheduler.submit_jobs(request, jobs, lambda done: [*map(results.put_nowait, done)])

        submit_job(0, ("a", "b"))
        submit_job(1, ("a", "b"))
        assert [await results.get() for _ in range(2)] == [(0, {"labels": 2}), (1, {"labels": 2})]
        encoder.started.clear()
        encoder.unblocked.clear()
        submit_job(2, many_labels)
        assert await asyncio.to_thread(encoder.started.wait, 60)
        submit_job(3, ("a", "b"))
        assert await results.get() == (3, {"labels": 2})
        submit_job(4, many_labels[::-1])
        assert isinstance((await results.get())[1], OverloadedError)
        scheduler.cancel_jobs([2])
        assert isinstance(results.get_nowait()[1], RequestAbortedError)
        encoder.unblocked.set()
        await scheduler.drain_jobs()
        await task

    asyncio.run(run_jobs())
    # The cancelled job's labels stopped after the batch that was running.
    assert encoder.texts == ["a", "b", *many_labels[:8]]
