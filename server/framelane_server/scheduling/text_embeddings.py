"""A zero-shot model's bounded caches: of each text's embedding, and of each list of labels."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Generator, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from framelane_server.tasks.zero_shot import LabelEmbeddings, ZeroShotConfig

MAX_CACHED_TEXTS = 16_384
MAX_CACHED_LABELS = 16_384  # In all the cached lists together.
_BATCH_SIZE = 8

# It yields after each run of the text tower, so that its caller can interleave others, or stop.
type Steps[T] = Generator[None, None, T]


class TextEncoder(Protocol):
    def embed_texts(self, texts: Sequence[str]) -> NDArray[np.float32]:
        """Returns a new array with a row for each text, or raises `InvalidInputError`."""

    def copy_to_device(self, matrix: NDArray[np.float32]) -> Any:
        """Returns an array that the task's post-processing can read."""


class TextEmbeddingCache:
    """The steps block, and only one thread at a time may run any of them.

    Likewise, only one thread at a time may find or add labels, which never blocks.
    """

    def __init__(self, encoder: TextEncoder, config: ZeroShotConfig) -> None:
        self._encoder, self._template = encoder, config.template
        self._texts: OrderedDict[str, NDArray[np.float32]] = OrderedDict()
        self._label_lists: OrderedDict[tuple[str, ...], LabelEmbeddings] = OrderedDict()
        self._label_count = 0
        labels = config.candidate_labels
        self._default = run_steps(self.embed_labels(labels)) if labels else None

    def find_labels(self, labels: tuple[str, ...]) -> LabelEmbeddings | None:
        """With no `labels`, returns the model's own, if it has any."""
        if not labels:
            return self._default
        if embeddings := self._label_lists.get(labels):
            self._label_lists.move_to_end(labels)
        return embeddings

    def add_labels(self, labels: tuple[str, ...], embeddings: LabelEmbeddings) -> None:
        """`labels` must not be cached already."""
        self._label_lists[labels] = embeddings
        self._label_count += len(labels)
        while self._label_count > MAX_CACHED_LABELS:
            self._label_count -= len(self._label_lists.popitem(last=False)[0])

    def embed_labels(self, labels: Sequence[str]) -> Steps[LabelEmbeddings]:
        texts = [self._template.replace("{}", label) for label in labels]
        matrix = yield from self.embed_texts(texts, normalise=True)
        return LabelEmbeddings(len(labels), self._encoder.copy_to_device(matrix))

    def embed_texts(self, texts: Sequence[str], normalise: bool) -> Steps[NDArray[np.float32]]:
        rows: dict[str, NDArray[np.float32]] = {}
        missing: list[str] = []
        for text in dict.fromkeys(texts):
            if text in self._texts:
                self._texts.move_to_end(text)
                rows[text] = self._texts[text]
            elif len(missing := [*missing, text]) == _BATCH_SIZE:
                rows |= self._encode_texts(missing)
                missing = []
                yield
        if missing:
            rows |= self._encode_texts(missing)
        matrix = np.stack([rows[text] for text in texts])
        if normalise:
            norms = np.linalg.norm(matrix.astype(np.float64), axis=1, keepdims=True)
            matrix /= np.maximum(norms, 1e-12)
        return matrix

    def _encode_texts(self, texts: Sequence[str]) -> dict[str, NDArray[np.float32]]:
        # A view would retain its entire batch in the cache.
        rows = dict(zip(texts, map(np.copy, self._encoder.embed_texts(texts)), strict=True))
        self._texts |= rows
        while len(self._texts) > MAX_CACHED_TEXTS:
            self._texts.popitem(last=False)
        return rows


def run_step[T](steps: Steps[T]) -> T | None:
    """Returns the result after the last step, and otherwise None."""
    try:
        next(steps)
    except StopIteration as stop:
        result: T = stop.value
        return result
    return None


def run_steps[T](steps: Steps[T]) -> T:
    while (result := run_step(steps)) is None:
        pass
    return result
