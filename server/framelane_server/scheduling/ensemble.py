"""Runs an ensemble: each step is a job on the decoded frame, for the scheduler of its model."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from framelane_server.common.errors import FramelaneError, get_status_name
from framelane_server.common.request import InferenceRequest
from framelane_server.frames.crops import has_rotation, set_regions
from framelane_server.frames.preprocess import SAMPLE_DTYPE
from framelane_server.scheduling.composite import (
    CompositeScheduler,
    JobHost,
    ParentJob,
    allocate_job_id,
)
from framelane_server.scheduling.crop_selection import DetectionBatch
from framelane_server.scheduling.job_parts import join_results
from framelane_server.scheduling.jobs import FrameJob, JobResult
from framelane_server.scheduling.outputs import MAX_INLINE_RASTER_BYTES
from framelane_server.tasks.base import LOGITS, RASTER, ROW_COUNT, split_rows
from framelane_server.tasks.ensemble import EnsembleRow, EnsembleTask, Step, StepOutputs, encode_row
from framelane_server.tasks.rotated_detections import rotate_detections
from framelane_server.telemetry import metrics

_SAMPLE_BYTES = SAMPLE_DTYPE.itemsize

SkippedDetections = Mapping[str, Collection[int]]  # Detection indices, by a child step's name.


class GatedFrameJob(FrameJob, kw_only=True):
    """A job of one region, whose submitter selects among the first step's detections.

    If that step succeeds, `gate` receives its outputs and a function that starts its children.
    It must call that function exactly once, at any time, even if the job has been cancelled.
    """

    gate: Callable[[dict[str, Any], Callable[[SkippedDetections], None]], None]


class _Run:
    """The progress of one image or region."""

    __slots__ = ("parent", "requests", "row", "skipped")

    def __init__(self, parent: ParentJob, requests: Sequence[InferenceRequest]) -> None:
        self.parent, self.requests = parent, requests
        self.row = EnsembleRow({})
        self.skipped: SkippedDetections = {}


class _StepJob:
    __slots__ = ("outputs", "parents", "run", "samples", "start_time")

    def __init__(self, run: _Run, samples: bytes, parents: bytes) -> None:
        self.run, self.samples, self.parents = run, samples, parents
        self.start_time = time.monotonic()
        self.outputs: dict[str, Any] = {}


class _StepNode:
    def __init__(self, ensemble_name: str, step: Step, index: int, parent: Step | None) -> None:
        self.step, self.index = step, index
        self.is_detector = step.task.name == "detection"
        self.children: list[_StepNode] = []
        labels, selected = parent.task.labels if parent else (), step.config.parent_labels
        self.label_mask = np.array([not selected or label in selected for label in labels], bool)
        self.series_labels = series_labels = ensemble_name, step.name
        self.seconds = metrics.STEP_SECONDS.labels(*series_labels)
        self.successful_rows = metrics.STEP_ROWS.labels(*series_labels, "OK")
        self.truncations = metrics.STEP_TRUNCATIONS.labels(*series_labels)


class EnsembleScheduler(CompositeScheduler):
    def __init__(self, host: JobHost, name: str, task: EnsembleTask) -> None:
        super().__init__(host)
        self._task = task
        nodes: dict[str, _StepNode] = {}
        self._roots: list[_StepNode] = []
        for index, step in enumerate(task.steps):
            parent = nodes.get(step.config.parent or "")
            nodes[step.name] = node = _StepNode(name, step, index, parent.step if parent else None)
            (parent.children if parent else self._roots).append(node)
        # One callback for each step, so that it receives the results of a batch together.
        self._callbacks = [functools.partial(self._receive_results, n) for n in nodes.values()]
        self._step_jobs: dict[int, _StepJob] = {}
        self._resumed: list[_StepJob] = []
        self._last_request: InferenceRequest | None = None
        self._last_step_requests: Sequence[InferenceRequest] = ()

    def _prepare_job(self, parent: ParentJob) -> None:
        if parent.request is not self._last_request:
            self._last_step_requests = self._task.create_step_requests(parent.request)
            self._last_request = parent.request
        row_count = parent.job.sample_count
        parent.state = [_Run(parent, self._last_step_requests) for _ in range(row_count)]

    def _start_jobs(self, parents: list[ParentJob]) -> None:
        runs = [run for parent in parents for run in parent.state]
        records = b"".join([parent.job.samples for parent in parents])  # For the first step.
        for node in self._roots:
            if node.index:
                samples = np.frombuffer(bytearray(records), SAMPLE_DTYPE)
                set_regions(samples, samples["region"], node.step.task.preprocess)
                records = samples.tobytes()
            for index, run in enumerate(runs):
                start = index * _SAMPLE_BYTES
                self._submit_step(node, run, records[start : start + _SAMPLE_BYTES], b"")

    def _submit_step(self, node: _StepNode, run: _Run, samples: bytes, parents: bytes) -> None:
        if run.parent.error is None:
            self._step_jobs[job_id := allocate_job_id()] = _StepJob(run, samples, parents)
            request, callback = run.requests[node.index], self._callbacks[node.index]
            self._submit_child(run.parent, job_id, request, samples, callback)

    def _receive_results(self, node: _StepNode, results: list[tuple[int, JobResult]]) -> None:
        name, now, row_count = node.step.name, time.monotonic(), 0
        finished = [(job_id, self._step_jobs.pop(job_id), result) for job_id, result in results]
        detections = []
        for _, job, result in finished:
            parent, count = job.run.parent, len(job.samples) // _SAMPLE_BYTES
            if isinstance(result, FramelaneError):
                metrics.STEP_ROWS.labels(*node.series_labels, get_status_name(result)).inc(count)
                self._fail_job(parent, type(result)(f"step {name}: {result}"))
                continue
            row_count += count
            node.seconds.observe(now - job.start_time)
            job.outputs = result
            job.run.row.steps[name] = StepOutputs(result, job.parents)
            if node.is_detector and has_rotation(job.samples):
                self._run_function(
                    parent, functools.partial(_rotate_rows, job, name), in_thread=RASTER in result
                )
            if not node.index and isinstance(parent.job, GatedFrameJob):
                parent.pending_count += 1
                parent.job.gate(result, functools.partial(self._resume_job, job))
            else:
                detections.append(job)
        node.successful_rows.inc(row_count)
        self._submit_crops(node, detections)
        for job_id, job, _ in finished:
            self._finish_child(job.run.parent, job_id)

    def _resume_job(self, job: _StepJob, skipped: SkippedDetections) -> None:
        job.run.skipped = skipped
        self._resumed.append(job)
        self._schedule_flush()

    def _flush_work(self) -> None:
        resumed, self._resumed = self._resumed, []
        self._submit_crops(self._roots[0], resumed)
        for job in resumed:
            self._release_job(job.run.parent)
        super()._flush_work()

    def _submit_crops(self, node: _StepNode, jobs: list[_StepJob]) -> None:
        """Starts the children of `node` on the detections of `jobs`."""
        if not (jobs and node.children):
            return
        batch = DetectionBatch([job.outputs for job in jobs], [job.samples for job in jobs])
        runs = [job.run for job in jobs]
        for child in node.children:
            name = child.step.name
            skipped = {i: run.skipped[name] for i, run in enumerate(runs) if name in run.skipped}
            crops = batch.select_crops(child.step, child.label_mask, skipped)
            for run, (samples, parents, is_truncated) in zip(runs, crops, strict=True):
                if is_truncated:
                    run.row.crops_truncated = True
                    child.truncations.inc()
                if samples:
                    self._submit_step(child, run, samples, parents)

    def _create_result(self, parent: ParentJob) -> JobResult:
        rows = [run.row for run in parent.state]
        result: dict[str, Any] = {}
        if parent.request.include_logits:
            name = self._roots[0].step.name
            result[LOGITS] = b"".join([row.steps[name].outputs[LOGITS] for row in rows])
        return result | {RASTER: list(map(encode_row, rows)), ROW_COUNT: len(rows)}


def _rotate_rows(job: _StepJob, step_name: str) -> None:
    """Maps the step's result to the image. Its children are cropped from the original outputs."""
    samples = np.frombuffer(job.samples, SAMPLE_DTYPE)
    rows, free_bytes = [], MAX_INLINE_RASTER_BYTES
    for row, sample in zip(split_rows(job.outputs), samples, strict=True):
        rows.append(rotate_detections(row, sample, free_bytes))
        free_bytes -= sum(map(len, rows[-1].get(RASTER, ())))
    job.run.row.steps[step_name].outputs = join_results(rows)
