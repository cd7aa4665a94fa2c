"""Job placement: a GPU-capable job goes to whichever of a GPU and a core is expected to finish it first."""

import math
import time
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from mehpan_ray.jobs import Job
from mehpan_ray.tuning.eta import EtaEstimator
from mehpan_ray.tuning.resources import Gpu

GPU_STARTUP_SECONDS = 15  # expected; a job that a core finishes sooner does not wait for a GPU's server
GPU_STARTUP_TIMEOUT_SECONDS = 90  # after this, no job waits for it
_BACKLOG_FRACTION = 0.5  # of the GPUs' remaining time that a fit may take on a core; both are estimates


class Assignment(NamedTuple):
    job: Job
    gpu: Gpu | None = None  # None for a core
    is_exclusive: bool = False  # no other job may run on the GPU


class Placer:
    def __init__(self, estimator: EtaEstimator) -> None:
        self.estimator = estimator
        self.schedule = estimator.schedule
        self.slots = estimator.slots
        self._exclusive_jobs: list[Job] = []
        self._core_jobs: list[Job] = []

    def retry_gpu_job(self, assignment: Assignment) -> None:
        """Queue a job that failed on a GPU: first to run there alone, and if that fails too, on a core."""
        (self._core_jobs if assignment.is_exclusive else self._exclusive_jobs).append(assignment.job)

    def assign_job(self, running: Collection[Assignment]) -> Assignment | None:
        """Take a job from the schedule for a free slot, if there is one of each."""
        job_counts = Counter(assignment.gpu for assignment in running)
        core_job_count = job_counts.pop(None, 0)
        # The server of each busy GPU needs a core.
        has_free_core = core_job_count < max(1, self.slots.core_count - len(job_counts))
        exclusive_gpus = {assignment.gpu for assignment in running if assignment.is_exclusive}
        gpus = sorted(
            (gpu for gpu in self.slots.gpus if gpu.rates and gpu not in exclusive_gpus), key=lambda gpu: job_counts[gpu]
        )
        if self._exclusive_jobs and gpus:
            draining_gpu = gpus.pop(0)
            if not job_counts[draining_gpu]:
                return Assignment(self._exclusive_jobs.pop(0), draining_gpu, is_exclusive=True)
        for gpu in gpus:
            models = [
                model
                for model in gpu.rates
                if job_counts[gpu] < gpu.get_job_limit(model) and not (has_free_core and self._is_core_faster(model))
            ]
            if job := self.schedule.start_next_job(models):
                return Assignment(job, gpu)
        if has_free_core and (job := self._take_core_job()):
            return Assignment(job)
        return None

    def _is_core_faster(self, model: str) -> bool:
        return self.estimator.get_rate(model, on_gpu=False) < self.estimator.get_rate(model, on_gpu=True)

    def _take_core_job(self) -> Job | None:
        if self._core_jobs:
            return self._core_jobs.pop(0)
        startup_seconds = self._estimate_startup_seconds()
        if self._exclusive_jobs and not startup_seconds and not any(gpu.rates for gpu in self.slots.gpus):
            return self._exclusive_jobs.pop(0)
        gpu_models = [model for model in self.slots.gpu_models if startup_seconds or self.slots.count_gpu_slots(model)]
        core_models = [model for model in self.schedule.space.models if model not in gpu_models]
        if job := self.schedule.start_next_job(core_models):
            return job
        for model in gpu_models:
            if job := self.schedule.start_next_job([model]):
                if self._estimate_seconds(job, on_gpu=False) <= self._estimate_gpu_finish_seconds(job, startup_seconds):
                    return job
                self.schedule.requeue_job(job)
        return None

    def _estimate_startup_seconds(self) -> float:
        """Return the expected wait for a starting server, which grows once it is late, or 0 if none is expected."""
        ages = [time.monotonic() - gpu.start_time for gpu in self.slots.gpus if gpu.is_starting]
        return min((max(GPU_STARTUP_SECONDS, age) for age in ages if age < GPU_STARTUP_TIMEOUT_SECONDS), default=0)

    def _estimate_seconds(self, job: Job, *, on_gpu: bool) -> float:
        rate = self.estimator.get_rate(job.model, on_gpu=on_gpu, is_fit=job.trial is None)
        return self.schedule.estimate_job_cost(job) * rate

    def _estimate_gpu_finish_seconds(self, job: Job, startup_seconds: float) -> float:
        """Return how long `job` may take on a core before leaving it to the GPUs would end the sweep sooner."""
        if not self.slots.count_gpu_slots(job.model):
            return startup_seconds
        if self._is_core_faster(job.model):
            return math.inf
        run_seconds = self._estimate_seconds(job, on_gpu=True)
        backlog_seconds = _BACKLOG_FRACTION * self.estimator.gpu_backlog_seconds
        # Later trials wait for a trial, so it may take one turn of the GPUs' queue. Nothing waits for a fit.
        return run_seconds + (backlog_seconds if job.trial is None else min(run_seconds, backlog_seconds))
