"""Schedules a zero-shot model's jobs, each once its request's labels have been embedded."""

from __future__ import annotations

import asyncio
import copy
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from framelane_server.common.concurrency import BackgroundTasks
from framelane_server.common.errors import (
    DeadlineExceededError,
    FramelaneError,
    OverloadedError,
    RequestAbortedError,
    sanitise_error,
)
from framelane_server.common.request import InferenceRequest
from framelane_server.model import ModelInfo
from framelane_server.scheduling.decoding import DecodeStage, PredecodingScheduler
from framelane_server.scheduling.jobs import FrameJob, Job, JobResult, Lane, ResultsCallback
from framelane_server.scheduling.text_embeddings import Steps, TextEmbeddingCache, run_step
from framelane_server.tasks.zero_shot import LabelEmbeddings, attach_embeddings

# In all the lists that are cached, being embedded or held by jobs. Each takes a few kilobytes.
MAX_LIVE_TEXTS = 65_536

_WaitingJobs = dict[int, tuple[InferenceRequest, Job, ResultsCallback]]  # By job id.


class ZeroShotScheduler(PredecodingScheduler):
    """The text tower has one thread, which serves the waiting requests round-robin.

    A job with no samples asks for the embeddings of its request's `candidate_labels` as texts.
    """

    def __init__(
        self,
        info: ModelInfo,
        lanes: Sequence[Lane],
        delay_seconds: float,
        get_decode_stage: Callable[[], DecodeStage],
        cache: TextEmbeddingCache,
    ) -> None:
        super().__init__(info, lanes, delay_seconds, get_decode_stage)
        self._cache, self._text_thread = cache, ThreadPoolExecutor(1, "text")
        self._text_tasks = BackgroundTasks()
        self._jobs_by_labels: dict[tuple[str, ...], _WaitingJobs] = {}
        self._groups_by_job_id: dict[int, _WaitingJobs] = {}
        self._live_embeddings = weakref.WeakSet[LabelEmbeddings]()
        self._pending_text_count = 0

    def submit_jobs(
        self, request: InferenceRequest, jobs: Sequence[Job], on_results: ResultsCallback
    ) -> None:
        labels = request.candidate_labels
        if jobs and not jobs[0].samples:
            group = self._add_waiting_jobs({}, request, jobs, on_results)
            self._text_tasks.start(self._embed_texts(request, group))
        elif embeddings := self._cache.find_labels(labels):
            super().submit_jobs(attach_embeddings(request, embeddings), jobs, on_results)
        elif not labels:
            super().submit_jobs(request, jobs, on_results)
        else:
            if labels not in self._jobs_by_labels:
                self._jobs_by_labels[labels] = {}
                self._text_tasks.start(self._embed_labels(labels))
            self._add_waiting_jobs(self._jobs_by_labels[labels], request, jobs, on_results)

    def cancel_jobs(self, job_ids: Sequence[int]) -> None:
        super().cancel_jobs(job_ids)
        for job_id in job_ids:
            if job_id in self._groups_by_job_id:
                self._complete_job(job_id, RequestAbortedError("the call was cancelled"))

    async def drain_jobs(self) -> None:
        await self._text_tasks.join()
        self._text_thread.shutdown(wait=False)
        await super().drain_jobs()

    def _add_waiting_jobs(
        self,
        group: _WaitingJobs,
        request: InferenceRequest,
        jobs: Sequence[Job],
        on_results: ResultsCallback,
    ) -> _WaitingJobs:
        for job in jobs:
            group[job.id], self._groups_by_job_id[job.id] = (request, job, on_results), group
        return group

    def _complete_job(self, job_id: int, result: JobResult) -> None:
        _, job, on_results = self._groups_by_job_id.pop(job_id).pop(job_id)
        if isinstance(job, FrameJob):
            job.frame.block.release_reference()
        on_results([(job_id, result)])

    def _complete_group(self, group: _WaitingJobs, result: JobResult) -> None:
        while group:  # A callback can cancel other jobs.
            self._complete_job(next(iter(group)), result)

    async def _embed_texts(self, request: InferenceRequest, group: _WaitingJobs) -> None:
        texts = request.candidate_labels
        steps = self._cache.embed_texts(texts, normalise=request.normalise is not False)
        result = await self._run_steps(steps, len(texts), group)
        if isinstance(result, FramelaneError):
            self._complete_group(group, result)
        else:
            self._complete_group(group, {"EMBEDDING": result.tobytes()})

    async def _embed_labels(self, labels: tuple[str, ...]) -> None:
        group = self._jobs_by_labels[labels]
        result = await self._run_steps(self._cache.embed_labels(labels), len(labels), group)
        del self._jobs_by_labels[labels]
        if isinstance(result, FramelaneError):
            self._complete_group(group, result)
            return
        self._live_embeddings.add(result)
        self._cache.add_labels(labels, result)
        for job_id, (request, job, on_results) in group.items():
            del self._groups_by_job_id[job_id]
            super().submit_jobs(attach_embeddings(request, result), [job], on_results)

    async def _run_steps[T](
        self, steps: Steps[T], text_count: int, group: _WaitingJobs
    ) -> T | FramelaneError:
        """Stops early once no job of `group` can use the result."""
        live_count = sum([each.label_count for each in self._live_embeddings])
        if live_count + self._pending_text_count + text_count > MAX_LIVE_TEXTS:
            return OverloadedError(
                f"the model's requests hold more than {MAX_LIVE_TEXTS} labels or texts; retry later"
            )
        loop = asyncio.get_running_loop()
        self._pending_text_count += text_count
        try:
            while any(request.deadline > time.monotonic() for request, _, _ in group.values()):
                result = await loop.run_in_executor(self._text_thread, run_step, steps)
                if result is not None:
                    return result
        except Exception as error:
            return copy.copy(sanitise_error(error))  # Without its traceback.
        finally:
            self._pending_text_count -= text_count
        return DeadlineExceededError("the deadline passed before the texts were embedded")
