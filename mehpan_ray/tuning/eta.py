"""Estimates of the duration of jobs and of the rest of a sweep: the cost model, scaled by the finished jobs."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from statistics import fmean
from typing import NamedTuple

from mehpan_ray.jobs import JobResult
from mehpan_ray.tuning.resources import Slots
from mehpan_ray.tuning.schedule import Schedule

RATE_SAMPLE_SIZE = 50  # the number of recent jobs from which a rate is computed
_DEADLINE_SAFETY_FACTOR = 1.15


class _JobGroup(NamedTuple):
    """None matches any value."""

    on_gpu: bool
    model: str | None = None
    is_fit: bool | None = None


class _RemainingJobs(NamedTuple):
    model: str
    job_count: int
    seconds_per_job: float


class EtaEstimator:
    def __init__(self, schedule: Schedule, slots: Slots) -> None:
        self.schedule = schedule
        self.slots = slots
        self.gpu_backlog_seconds = 0.0  # updated by `estimate_remaining_seconds`, like the rates
        self._rates: dict[_JobGroup, float] = {}
        self._costs: dict[str, float] = {}  # by job key

    def get_rate(self, model: str, *, on_gpu: bool, is_fit: bool | None = None) -> float:
        """Return the seconds per unit of cost: of similar finished jobs, or else of the GPUs' probes."""
        for group in (_JobGroup(on_gpu, model, is_fit), _JobGroup(on_gpu, model)):
            if group in self._rates:
                return self._rates[group]
        if gpus := [gpu for gpu in self.slots.gpus if gpu.get_job_limit(model)]:
            # Until jobs are measured, assume that those on a full GPU divide its throughput equally.
            return fmean(
                gpu.rates[model].gpu * gpu.get_job_limit(model) if on_gpu else gpu.rates[model].core for gpu in gpus
            )
        return self._rates.get(_JobGroup(on_gpu), 1.0)

    def estimate_remaining_seconds(self, *, continues_searches: bool = True) -> float | None:
        """Return None until a job has finished."""
        self._update_rates()
        remaining = list(self._list_remaining_jobs(continues_searches))
        max_job_seconds = max((jobs.seconds_per_job for jobs in remaining if jobs.job_count), default=0)
        work_seconds: dict[str, float] = defaultdict(float)  # by model
        for jobs in remaining:
            work_seconds[jobs.model] += jobs.job_count * jobs.seconds_per_job
        now = time.monotonic()
        max_elapsed_seconds = 0.0
        for job, start_time in self.schedule.running_jobs.values():
            elapsed_seconds = min(now - start_time, 0.9 * max_job_seconds)
            work_seconds[job.model] -= elapsed_seconds
            max_elapsed_seconds = max(max_elapsed_seconds, elapsed_seconds)

        core_seconds = gpu_seconds = 0.0
        for model, seconds in work_seconds.items():
            if gpu_slot_count := self.slots.count_gpu_slots(model):
                gpu_seconds += seconds / gpu_slot_count
            else:
                core_seconds += seconds / max(self.slots.core_count, 1)
        self.gpu_backlog_seconds = max(gpu_seconds, 0)
        tail_seconds = max_job_seconds - max_elapsed_seconds  # the last fits do not fill every slot
        return max(max(core_seconds, gpu_seconds) + tail_seconds / 2, tail_seconds) if self._rates else None

    def enforce_deadline(self, deadline: float) -> float | None:
        """End the searches once the fits need the time until `deadline`, and return the sweep's remaining seconds."""
        remaining_seconds = self.estimate_remaining_seconds()
        if deadline == math.inf:
            return remaining_seconds
        min_seconds = self.estimate_remaining_seconds(continues_searches=False) or 0
        available_seconds = deadline - time.monotonic()
        if _DEADLINE_SAFETY_FACTOR * min_seconds >= available_seconds:
            self.schedule.end_searches()
        return remaining_seconds and min(remaining_seconds, max(available_seconds, min_seconds))

    def _list_remaining_jobs(self, continues_searches: bool) -> Iterator[_RemainingJobs]:
        schedule = self.schedule
        for (model, part), search in schedule.searches.items():
            if model in schedule.abort_causes:
                continue
            on_gpu = self.slots.count_gpu_slots(model) > 0
            parameters = schedule.get_best_parameters(model, part)
            inner_folds = schedule.splits.searches[part]
            trial_cost = schedule.estimate_fit_cost(model, parameters, inner_folds[0]) * len(inner_folds)
            prior_seconds = self.get_rate(model, on_gpu=on_gpu, is_fit=False) * trial_cost
            results = search.results
            measured_seconds = [result.seconds for result in results if _ran_on_gpu(result) == on_gpu]
            trial_count = search.trial_count if continues_searches else len(search.asked_keys)
            yield _RemainingJobs(model, trial_count - len(results), fmean([prior_seconds, *measured_seconds]))

            rate = self.get_rate(model, on_gpu=on_gpu, is_fit=True)
            fit_parts = [
                name for name in schedule.list_fit_parts(model, part) if not schedule.get_fit_result(model, name)
            ]
            for _, group in groupby(fit_parts, key=lambda name: name in schedule.splits.fits):
                names = list(group)
                fit_cost = schedule.estimate_fit_cost(model, parameters, schedule.splits.get_fold(names[0]))
                yield _RemainingJobs(model, len(names), rate * fit_cost)

    def _update_rates(self) -> None:
        models = {model for model, space in self.schedule.space.models.items() if space.is_runnable}
        groups: dict[_JobGroup, list[JobResult]] = defaultdict(list)
        for result in self.schedule.store.values():
            if result.state == "complete" and result.job.model in models:
                on_gpu = _ran_on_gpu(result)
                groups[_JobGroup(on_gpu)].append(result)
                groups[_JobGroup(on_gpu, result.job.model)].append(result)
                groups[_JobGroup(on_gpu, result.job.model, result.job.trial is None)].append(result)
        self._rates = {group: self._compute_rate(results[-RATE_SAMPLE_SIZE:]) for group, results in groups.items()}

    def _compute_rate(self, results: list[JobResult]) -> float:
        for job in (result.job for result in results):
            if job.key not in self._costs:
                self._costs[job.key] = self.schedule.estimate_job_cost(job)
        total_cost = sum(self._costs[result.job.key] for result in results)
        return sum(result.seconds for result in results) / max(total_cost, 1e-9)


def _ran_on_gpu(result: JobResult) -> bool:
    return result.device.startswith("cuda")
