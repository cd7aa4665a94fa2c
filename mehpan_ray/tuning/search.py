"""One model's search. Trial k is suggested and pruned from trials 0 to k - lag alone, in any order of completion."""

import random
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, Literal

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState

from mehpan_ray.jobs import Job, JobResult
from mehpan_ray.tuning.job_results import derive_seed
from mehpan_ray.tuning.space import ModelSpace, Range, count_grid_points, find_choice_index, is_ordinal

STARTUP_TRIAL_COUNT = 6  # sampled at random before TPE starts
_Point = tuple[Any, ...]  # the searched parameters, as Optuna receives them


class _FixedSpaceSampler(optuna.samplers.TPESampler):
    """TPE with one trial's seed and a given search space, which it would otherwise infer by scanning every trial."""

    def __init__(self, distributions: dict[str, BaseDistribution], seed: int) -> None:
        super().__init__(seed=seed, n_startup_trials=STARTUP_TRIAL_COUNT)
        self.distributions = dict(sorted(distributions.items()))

    def infer_relative_search_space(self, study: object, trial: object) -> dict[str, BaseDistribution]:
        return self.distributions


class Search:
    def __init__(
        self, space: ModelSpace, part: str, store: Mapping[str, JobResult], *, trials: int, seed: int, lag: int
    ) -> None:
        self.space = space
        self.part = part
        self.store = store
        self.seed = seed
        self.lag = lag
        jobs = [result.job for result in store.values() if (result.job.model, result.job.part) == (space.model, part)]
        jobs = [job for job in jobs if job.trial is not None]
        self._tried_points = {tuple(self._encode_parameters(job.parameters).values()) for job in jobs}
        # A search never drops a stored trial, and an earlier release may have stored one point twice.
        self.min_trial_count = max((job.trial + 1 for job in jobs if job.trial is not None), default=0)
        max_trial_count = count_grid_points(space.searched) + len(jobs) - len(self._tried_points)
        self.trial_count = max(int(min(trials, max_trial_count)), self.min_trial_count)
        self.asked_keys: list[str] = []
        self._pending_trials: list[tuple[optuna.Trial, str]] = []  # asked and not yet told, with their job keys
        self._told_results: list[JobResult] = []  # of complete trials only
        self._distributions = {name: build_distribution(values) for name, values in space.searched.items()}
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._study = optuna.create_study()

    @property
    def results(self) -> list[JobResult]:
        return [self.store[key] for key in self.asked_keys if key in self.store]

    @property
    def is_finished(self) -> bool:
        return not self.can_ask() and len(self.results) == len(self.asked_keys) == self.trial_count

    @property
    def best_result(self) -> JobResult | None:
        return _find_best_result([result for result in self.results if result.state == "complete"])

    def can_ask(self) -> bool:
        """Replay any stored trials that come next, and return whether `ask` can create a new trial now."""
        while (index := len(self.asked_keys)) < self.trial_count:
            if index >= self.lag and self.asked_keys[index - self.lag] not in self.store:
                break
            stored_result = self.store.get(self._build_next_job().key)
            if stored_result is None:
                return True
            self._ask_study(stored_result.job.parameters)
        return False

    def ask(self) -> Job:
        job = self._build_next_job()
        initial_point = tuple(self._encode_parameters({}).values())
        is_initial = not self.asked_keys and initial_point not in self._tried_points
        parameters = self._ask_study(self.space.initial_parameters if is_initial else None)
        best_result = _find_best_result(self._told_results)
        best_fold_losses = best_result.fold_scores if best_result and self.space.spec.can_prune else []
        return replace(job, parameters=parameters, best_fold_losses=best_fold_losses)

    def find_range_edges(self) -> dict[str, Literal["low", "high"]]:
        """Return the best trial's parameters that lie at an end of their range, if the search tried other values."""
        if not (best_result := self.best_result):
            return {}
        edges = self.space.find_range_edges(self.space.initial_parameters | best_result.job.parameters)
        points = [result.job.parameters for result in self.results]
        return {name: end for name, end in edges.items() if len({point.get(name) for point in points}) > 1}

    def compute_importance(self) -> dict[str, float]:
        """Return each searched parameter's importance for the first inner fold's score, pruned trials included."""
        scored_results = [result for result in self.results if result.fold_scores]
        if len(self._distributions) < 2 or len(scored_results) < STARTUP_TRIAL_COUNT:
            return {}
        study = optuna.create_study()
        study.add_trials(
            optuna.trial.create_trial(
                params=self._encode_parameters(result.job.parameters),
                distributions=self._distributions,
                value=result.fold_scores[0],
            )
            for result in scored_results
        )
        # Optuna's default evaluator, PED-ANOVA, needs far more than 20 trials to identify the important parameter.
        evaluator = optuna.importance.MeanDecreaseImpurityImportanceEvaluator(seed=0)
        importances = optuna.importance.get_param_importances(study, evaluator=evaluator)
        return {name: float(importance) for name, importance in importances.items()}

    def _build_next_job(self) -> Job:
        index = len(self.asked_keys)
        seed = derive_seed(self.seed, self.space.model, self.part, index)
        return Job(model=self.space.model, part=self.part, trial=index, seed=seed, parameters={})

    def _ask_study(self, fixed_parameters: dict[str, Any] | None) -> dict[str, Any]:
        job = self._build_next_job()
        if len(self._pending_trials) == self.lag:
            self._tell_study(*self._pending_trials.pop(0))
        if fixed_parameters is None:
            self._study.sampler = _FixedSpaceSampler(self._distributions, job.seed)
        else:
            self._study.enqueue_trial(self._encode_parameters(fixed_parameters))
        trial = self._study.ask(self._distributions)
        if fixed_parameters is None and self._get_point(trial) in self._tried_points:
            point = self._find_untried_point(self._get_point(trial), job.seed)
            self._study.tell(trial, state=TrialState.FAIL)  # TPE ignores a failed trial
            self._study.enqueue_trial(dict(zip(self._distributions, point, strict=True)))
            trial = self._study.ask(self._distributions)
        self._tried_points.add(self._get_point(trial))
        self._pending_trials.append((trial, job.key))
        self.asked_keys.append(job.key)
        encoded = trial.params
        return self.space.constants | {
            name: encoded[name] if isinstance(values, Range) else values[encoded[name]]
            for name, values in self.space.searched.items()
        }

    def _get_point(self, trial: optuna.Trial) -> _Point:
        parameters = trial.params
        return tuple(parameters[name] for name in self._distributions)

    def _find_untried_point(self, start: _Point, seed: int) -> _Point:
        """Return one of the untried points that are the fewest steps from `start`, by breadth-first search."""
        rng = random.Random(seed)
        queue, visited = deque([start]), {start}
        while (point := queue.popleft()) in self._tried_points:
            neighbors = [other for other in self._list_neighbors(point, rng) if other not in visited]
            queue.extend(rng.sample(neighbors, len(neighbors)))
            visited.update(neighbors)
        return point

    def _list_neighbors(self, point: _Point, rng: random.Random) -> Iterator[_Point]:
        for axis, distribution in enumerate(self._distributions.values()):
            values: Sequence[Any]
            if isinstance(distribution, IntDistribution):
                values = [x for x in (point[axis] - 1, point[axis] + 1) if distribution.low <= x <= distribution.high]
            elif isinstance(distribution, FloatDistribution):
                values = [rng.uniform(distribution.low, distribution.high)]
            else:
                assert isinstance(distribution, CategoricalDistribution)
                values = distribution.choices
            yield from ((*point[:axis], value, *point[axis + 1 :]) for value in values)

    def _encode_parameters(self, parameters: dict[str, Any]) -> dict[str, float]:
        """Optuna receives a choice as its index. A stored trial that lacks a parameter used its default."""
        parameters = self.space.initial_parameters | parameters
        return {
            name: parameters[name] if isinstance(values, Range) else find_choice_index(values, parameters[name])
            for name, values in self.space.searched.items()
        }

    def _tell_study(self, trial: optuna.Trial, key: str) -> None:
        """Most trials are pruned, so TPE receives their scores too. It ranks failures last."""
        result = self.store[key]
        if result.state == "complete":
            self._told_results.append(result)
            self._study.tell(trial, result.score)
        elif result.state == "pruned":
            # Inner folds differ in difficulty, so correct for those that the trial did not reach.
            losses = result.job.best_fold_losses
            self._study.tell(trial, result.score - fmean(losses[: len(result.fold_scores)]) + fmean(losses))
        else:
            self._study.tell(trial, state=TrialState.PRUNED)


def _find_best_result(results: list[JobResult]) -> JobResult | None:
    return min(results, key=lambda result: result.score, default=None)


def build_distribution(values: Range | list[Any]) -> BaseDistribution:
    if not isinstance(values, Range):
        # TPE can use the order of numeric choices.
        return (
            IntDistribution(0, len(values) - 1) if is_ordinal(values) else CategoricalDistribution(range(len(values)))
        )
    if values.is_integer:
        return IntDistribution(int(values.low), int(values.high), log=values.log)
    return FloatDistribution(values.low, values.high, log=values.log)
