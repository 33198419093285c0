"""Selects the detections that a child step runs on, for many images at once."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from framelane_server.frames.crops import compute_box_regions, rotate_samples, set_regions
from framelane_server.frames.preprocess import SAMPLE_DTYPE
from framelane_server.tasks.ensemble import PARENT_INDEX, Step


class Crops(NamedTuple):
    """The crops of one image."""

    samples: bytes
    parents: bytes  # A `PARENT_INDEX` for each.
    is_truncated: bool


class DetectionBatch:
    """The detections of several jobs, in flat arrays. An "image" is an index into those jobs."""

    def __init__(self, results: Sequence[Mapping[str, Any]], samples: Sequence[bytes]) -> None:
        """`samples` has the records of each job, and `results` its outputs."""
        self._results = results
        self._samples = np.frombuffer(b"".join(samples), SAMPLE_DTYPE)
        row_counts = np.array([len(each) // SAMPLE_DTYPE.itemsize for each in samples])
        slot_counts = np.array([len(result["CLASSES"]) // 4 for result in results])
        classes = np.frombuffer(b"".join([result["CLASSES"] for result in results]), np.int32)
        self._slots = np.flatnonzero(classes >= 0)  # The other slots pad their rows.
        self._classes, self._is_oriented = classes[self._slots], "ORIENTED_BOXES" in results[0]
        self._boxes = self._read_output(
            *("ORIENTED_BOXES", 5) if self._is_oriented else ("BOXES", 4)
        )
        slot_ends = slot_counts.cumsum()
        self._images = images = slot_ends.searchsorted(self._slots, "right")
        offsets = self._slots - (slot_ends - slot_counts)[images]
        rows, indices = np.divmod(offsets, (slot_counts // row_counts)[images])
        self._parents = np.stack([rows, indices], axis=1, dtype=np.int32)
        self._sample_indices = (row_counts.cumsum() - row_counts)[images] + rows

    def select_crops(
        self, step: Step, label_mask: NDArray[np.bool_], skipped: Mapping[int, Collection[int]]
    ) -> list[Crops]:
        """`label_mask` selects classes. `skipped` has detection indices to omit, by image."""
        config, images = step.config, self._images
        mask = label_mask[self._classes]
        if config.min_size:
            boxes = self._boxes
            sizes = boxes[:, 2:4] if self._is_oriented else boxes[:, 2:] - boxes[:, :2]
            mask &= sizes.min(axis=1) >= config.min_size
        if skipped:
            starts = images.searchsorted(list(skipped)).tolist()
            mask[
                [at + i for at, each in zip(starts, skipped.values(), strict=True) for i in each]
            ] = False
        selected = np.flatnonzero(mask)
        counts = np.bincount(images[selected], minlength=len(self._results))
        if (is_truncated := counts > config.max_crops).any():
            scores = self._read_output("SCORES", 1)[selected, 0]
            ranked = selected[np.lexsort((-scores, images[selected]))]
            ranks = np.arange(len(ranked)) - np.repeat(counts.cumsum() - counts, counts)
            selected = np.sort(ranked[ranks < config.max_crops])
            counts = np.minimum(counts, config.max_crops)
        samples = self._samples.take(self._sample_indices[selected])
        compute_regions = rotate_samples if self._is_oriented else compute_box_regions
        regions = compute_regions(samples, self._boxes[selected], config.padding)
        set_regions(samples, regions, step.task.preprocess)
        records, parents = samples.tobytes(), self._parents[selected].tobytes()
        size, index_size, end, crops = SAMPLE_DTYPE.itemsize, PARENT_INDEX.size, 0, []
        for count, flag in zip(counts.tolist(), is_truncated.tolist(), strict=True):
            start, end = end, end + count
            indices = parents[start * index_size : end * index_size]
            crops.append(Crops(records[start * size : end * size], indices, flag))
        return crops

    def _read_output(self, name: str, width: int) -> NDArray[np.float32]:
        data = b"".join([result[name] for result in self._results])
        return np.frombuffer(data, np.float32).reshape(-1, width)[self._slots]
