"""The order of jobs. Searches advance evenly, and fits fill the remaining slots, longest first."""

import math
import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from mehpan_ray.data.cohort.splits import FINAL, Splits
from mehpan_ray.data.packed import Fold
from mehpan_ray.jobs import Arrays, Job, JobResult
from mehpan_ray.tuning.job_results import JobResultStore, derive_seed
from mehpan_ray.tuning.job_runner import get_folds
from mehpan_ray.tuning.recommendation import Comparison, compare_models, select_by_majority
from mehpan_ray.tuning.search import Search
from mehpan_ray.tuning.space import Space

MAX_ATTEMPTS = 4  # of a job whose worker process exits
MIN_FAILURES_TO_ABORT = 4
WORKER_EXIT_CAUSE = f"its worker process exited {MAX_ATTEMPTS} times (probably out of memory)"


class RunningJob(NamedTuple):
    job: Job
    start_time: float  # `time.monotonic()`


class _QueuedJob(NamedTuple):
    job: Job
    priority: tuple[float, float]  # by its kind, then by its cost


@dataclass(kw_only=True, eq=False)
class Schedule:
    space: Space
    splits: Splits
    store: JobResultStore
    seed: int
    lag: int
    cost_model: Callable[[str, dict[str, Any], Fold], float]  # (model, parameters, fold) -> one fit's cost
    compared_models: Sequence[str] = ()  # those that are fitted on the comparison folds, from the simplest
    is_case: np.ndarray = field(default_factory=lambda: np.empty(0, bool))  # [patients]; scores those folds

    def __post_init__(self) -> None:
        self.running_jobs: dict[str, RunningJob] = {}
        self.abort_causes: dict[str, str] = {}  # by model
        self.fit_jobs: dict[tuple[str, str], Job] = {}  # by model and part, once their search has finished
        self._queue: list[_QueuedJob] = []
        self._worker_failure_counts: Counter[str] = Counter()
        for result in list(self.store.values()):
            # A failed fit is retried. A failed trial is not, because later trials were suggested from it.
            if result.job.trial is None and result.state == "failed":
                self.store.delete_result(result)
        self._unfinished_searches = list(self.searches.values())
        self._enqueue_fits()

    @cached_property
    def searches(self) -> dict[tuple[str, str], Search]:
        return {
            (model, part): Search(space, part, self.store, trials=self.space.trials, seed=self.seed, lag=self.lag)
            for model, space in self.space.models.items()
            for part in self.splits.searches
        }

    @property
    def is_finished(self) -> bool:
        return not (self._unfinished_searches or self._queue or self.running_jobs)

    def start_next_job(self, models: Collection[str]) -> Job | None:
        """Mark the next job of any of `models` as running, and return it."""
        searches = [search for search in self._unfinished_searches if search.space.model in models and search.can_ask()]
        entries = [entry for entry in self._queue if entry.job.model in models]
        entry = max(entries, key=lambda entry: entry.priority, default=None)
        if searches and not (entry and entry.job.trial is not None):
            job = min(searches, key=lambda search: (len(search.asked_keys), -self._costs[search.space.model])).ask()
        elif entry:
            self._queue.remove(entry)
            job = replace(entry.job, ranks_codes=self._should_rank_codes(entry.job))
        else:
            return None
        self.running_jobs[job.key] = RunningJob(job, time.monotonic())
        return job

    def finish_job(self, result: JobResult, arrays: Arrays) -> None:
        if self.running_jobs.pop(result.job.key, None) is None:
            return
        self.store.add(result, arrays)
        if result.state == "failed":
            self._abort_if_all_failed(result.job)
        self._enqueue_fits()

    def requeue_job(self, job: Job) -> None:
        if self.running_jobs.pop(job.key, None):
            self._queue.append(_QueuedJob(job, priority=(math.inf, 0)))

    def handle_worker_failure(self, job: Job, cause: str = WORKER_EXIT_CAUSE) -> None:
        self._worker_failure_counts[job.key] += 1
        if self._worker_failure_counts[job.key] < MAX_ATTEMPTS:
            self.requeue_job(job)
        else:
            self.finish_job(JobResult(job=job, state="failed", cause=cause), {})

    def end_searches(self) -> None:
        """Start no further trials, except the first of each search."""
        for search in self._unfinished_searches:
            search.trial_count = max(len(search.asked_keys), search.min_trial_count, 1)
        self._enqueue_fits()

    def get_best_parameters(self, model: str, part: str) -> dict[str, Any]:
        """Return the parameters that the search `part` would give its fits if it ended now."""
        search = self.searches[model, part]
        if best_result := search.best_result:
            return best_result.job.parameters
        if search.trial_count:
            return search.space.initial_parameters
        # A stored fit that lacks a parameter used its default.
        defaults = search.space.defaults
        stored_parameters = (result.job.parameters for result in self.store.list_results(model))
        return next((values for values in stored_parameters if values.items() <= defaults.items()), defaults)

    def get_fit_result(self, model: str, part: str) -> JobResult | None:
        """Return the fit's result if it is complete."""
        job = self.fit_jobs.get((model, part))
        result = self.store.get(job.key) if job else None
        return result if result and result.state == "complete" else None

    def get_final_search(self, model: str) -> Search:
        return self.searches[model, self.splits.search_of[FINAL]]

    def get_search_score(self, model: str) -> float:
        """Without a search, return the final fit's score, whose validation patients are in the pool too."""
        result = self.get_final_search(model).best_result or self.get_fit_result(model, FINAL)
        return result.score if result else math.inf

    def list_fit_parts(self, model: str, search_part: str) -> list[str]:
        """Return the fits and comparison folds that take their parameters from the search `search_part`."""
        parts = [part for part, source in self.splits.search_of.items() if source == search_part]
        return [*parts, *self.splits.comparisons.get(search_part, ())] if model in self.compared_models else parts

    def compare_models(self, models: Collection[str]) -> dict[str, Comparison]:
        """Return each search's comparison of `models`, if there is one. A fold without a result scores as chance."""

        def read_probability(model: str, part: str, fold: Fold) -> np.ndarray:
            result = self.get_fit_result(model, part)
            return self.store.read_arrays(result)["probability"] if result else np.zeros(len(fold.test))

        def is_pretrained(model: str, search_part: str) -> bool:
            return self.space.models[model].spec.is_pretrained(self.get_best_parameters(model, search_part))

        candidates = [model for model in self.compared_models if model in models]
        return {
            search_part: compare_models(
                {model: [read_probability(model, *item) for item in folds.items()] for model in candidates},
                list(folds.values()),
                self.is_case,
                [model for model in candidates if is_pretrained(model, search_part)],
            )
            for search_part, folds in self.splits.comparisons.items()
            if candidates
        }

    def recommend_model(self, models: Collection[str]) -> str | None:
        """Without comparison folds, the search's score decides."""
        if comparisons := self.compare_models(models):
            return select_by_majority(list(comparisons.values()))
        return min(
            models,
            key=lambda model: (self.space.models[model].spec.is_control, self.get_search_score(model)),
            default=None,
        )

    def estimate_fit_cost(self, model: str, parameters: dict[str, Any], fold: Fold) -> float:
        return self.cost_model(model, parameters, fold) if self.space.models[model].is_runnable else 0.0

    def estimate_job_cost(self, job: Job) -> float:
        folds = get_folds(self.splits, job)
        return self.estimate_fit_cost(job.model, job.parameters, folds[0]) * len(folds)

    @cached_property
    def _costs(self) -> dict[str, float]:
        """Each model's cost with its initial parameters."""
        fold = self.splits.fits[self.splits.tested_names[0]]
        return {
            model: self.estimate_fit_cost(model, space.initial_parameters, fold)
            for model, space in self.space.models.items()
        }

    def _should_rank_codes(self, job: Job) -> bool:
        """Only the recommended model's ranking is reported, but a later sweep may lack a plugin model's code."""
        if job.part != FINAL or job.trial is not None:
            return False
        return job.model in self.space.plugins or job.model == self.recommend_model(self.space.models)

    def _enqueue_fits(self) -> None:
        for search in [search for search in self._unfinished_searches if search.is_finished]:
            model = search.space.model
            if model in self.abort_causes:
                continue
            self._unfinished_searches.remove(search)
            if search.trial_count and not search.best_result:
                self._abort_model(search.results)
                continue
            parameters = self.get_best_parameters(model, search.part)
            for part in self.list_fit_parts(model, search.part):
                job = Job(model=model, part=part, trial=None, seed=derive_seed(self.seed, part), parameters=parameters)
                self.fit_jobs[model, part] = job
                if job.key not in self.store:
                    self._queue.append(_QueuedJob(job, self._compute_priority(job)))

    def _compute_priority(self, job: Job) -> tuple[float, float]:
        """Comparison folds decide which final fit ranks the codes. That can take longer than any fit, so it is next."""
        is_comparison = job.part not in self.splits.fits
        is_candidate_final = job.part == FINAL and job.model in self.compared_models
        return 2 * is_comparison + is_candidate_final, self.estimate_job_cost(job)

    def _abort_if_all_failed(self, job: Job) -> None:
        results = self.store.list_results(job.model)
        outcomes = {(result.state, result.cause) for result in results}
        if len(results) < MIN_FAILURES_TO_ABORT or outcomes != {("failed", results[0].cause)}:
            return
        # Trials with invalid parameters can all fail before trial 0, which has the defaults, finishes.
        if job.trial is None or any(result.job.trial == 0 for result in results):
            self._abort_model(results)

    def _abort_model(self, failures: list[JobResult]) -> None:
        """Delete `failures`, so that the next sweep retries them."""
        model = failures[0].job.model
        self.abort_causes[model] = Counter(result.cause for result in failures).most_common(1)[0][0]
        for result in failures:
            self.store.delete_result(result)
        self._unfinished_searches = [search for search in self._unfinished_searches if search.space.model != model]
        self._queue = [entry for entry in self._queue if entry.job.model != model]
        self.running_jobs = {key: entry for key, entry in self.running_jobs.items() if entry.job.model != model}
