"""Logistic regression whose penalties are chosen by cross-validation.

A ridge path and a lasso path run side by side, each on 7 folds and on all rows. The penalty of codes is weakened until
the out-of-fold loss rises, and then that of measurements is varied. The result averages the visited models in
proportion to their out-of-fold likelihood, which is less noisy than the best one when cases are few.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import logit, softmax

from mehpan_ray.features.blocks import FeatureGroup
from mehpan_ray.kernels.simd import LANES
from mehpan_ray.training.calibration import compute_log_loss
from mehpan_ray.training.cross_fitting import TrainingData, assign_folds
from mehpan_ray.training.logistic import LogisticModel
from mehpan_ray.training.logistic_kernels import (
    Problem,
    Solution,
    allocate_state,
    compute_objective,
    update_coefficients,
)

FOLD_COUNT = 7
_LANE_COUNT = 2 * (FOLD_COUNT + 1)  # a multiple of LANES on every processor
_RIDGE, _LASSO = 0, 1
_RIDGE_PATH = 256 / 2.0 ** np.arange(8)
_LASSO_PATH = 0.6 / 1.6 ** np.arange(8)  # times the standard deviation of the intercept's gradient
_CENTRAL_STEP = 2  # an index into the paths; measurements have its penalty while that of codes is chosen
_MEASUREMENT_STEPS = 0, 4, 7
_WEAK_RIDGE = 3.0  # of static features, which are few and dense
_MAX_LOSS_EXCESS = 1.0  # in nats over all rows; a path ends when its loss exceeds its minimum by this
# The negative log prior of each step. With few cases, cross-validation alone is worse than a constant penalty.
_PRIOR_LOSSES = np.log(_RIDGE_PATH / _RIDGE_PATH[_CENTRAL_STEP]) ** 2 / (2 * 0.35**2), np.full(len(_LASSO_PATH), 5.0)
_MIN_MODEL_WEIGHT = 0.02
_TOLERANCE = 5e-3  # of a Newton step's decrease in the loss, relative to `TrainingData.information`
_SMALL_DATA_TOLERANCE = 1.5e-6  # relative to its square: steps are cheap with few cases
_MAX_NEWTON_STEPS = 30
_MAX_STEP_HALVINGS = 20
_EXCLUDING_PENALTY = 1e12


class _PathPoint(NamedTuple):
    family: int
    step: int
    loss: float  # the sum over rows, plus the prior loss
    model: LogisticModel
    out_of_fold_logit: np.ndarray


class _Solver:
    """Holds the warm start. Its lanes are [family, fold], where the last fold of a family has all rows."""

    def __init__(self, data: TrainingData, c: float | None, seed: int, offset: np.ndarray | float) -> None:
        self.data = data
        self.matrix = data.features.tocsc()
        self.folds = assign_folds(data.is_case, FOLD_COUNT, seed)
        is_trained = self.folds[:, None] != np.arange(_LANE_COUNT) % (FOLD_COUNT + 1)
        self.weight = is_trained * data.weight[:, None].astype(np.float32)
        self.tolerance = min(_TOLERANCE * data.information, _SMALL_DATA_TOLERANCE * data.information**2)
        self.paths = np.array([_RIDGE_PATH, _LASSO_PATH * data.information**0.5])
        if c is not None:
            self.paths[:] = 1 / c
        self.state = allocate_state(len(self.folds))
        self.coefficients = np.zeros((self.matrix.shape[1], _LANE_COUNT), np.float32)
        self.intercept = np.full(_LANE_COUNT, logit(data.base_rate) - np.mean(offset), np.float32)
        self.logit = np.full(self.weight.shape, self.intercept + np.reshape(offset, (-1, 1)), np.float32)

    def solve(self, steps: dict[int, tuple[int, int]]) -> list[_PathPoint]:
        """`steps` has, by family, the path indices for codes and measurements. Other families select no column."""
        l1, l2 = np.zeros((2, len(FeatureGroup), 2), np.float32)
        for family in (_RIDGE, _LASSO):
            if family in steps:
                l2[FeatureGroup.STATIC, family] = _WEAK_RIDGE
                (l1 if family == _LASSO else l2)[[FeatureGroup.CODES, FeatureGroup.MEASUREMENTS], family] = self.paths[
                    family, list(steps[family])
                ]
            else:
                l1[:, family] = _EXCLUDING_PENALTY
        l1, l2 = (penalty.repeat(FOLD_COUNT + 1, 1)[self.data.groups] for penalty in (l1, l2))
        matrix = self.matrix.data, self.matrix.indices, self.matrix.indptr
        target = self.data.is_case.astype(np.float32)
        is_solved = np.isin(np.arange(_LANE_COUNT) // (FOLD_COUNT + 1), list(steps))
        for start in range(0, _LANE_COUNT, LANES):
            lanes = slice(start, start + LANES)
            if is_solved[lanes].any():
                problem = Problem(matrix, target, self.weight[:, lanes], l1[:, lanes], l2[:, lanes])
                solution = Solution(self.coefficients[:, lanes], self.intercept[lanes], self.logit[:, lanes])
                self._run_newton_steps(problem, solution, is_solved[lanes])
        return [self._get_point(family, step) for family, (step, _) in steps.items()]

    def _run_newton_steps(self, problem: Problem, solution: Solution, is_solved: np.ndarray) -> None:
        objective = compute_objective(problem, solution)
        for _ in range(_MAX_NEWTON_STEPS):
            previous_solution, previous_objective = [array.copy() for array in solution], objective
            decrease = update_coefficients(problem, solution, self.state)
            for _ in range(_MAX_STEP_HALVINGS):
                objective = compute_objective(problem, solution)
                has_overshot = is_solved & (objective > previous_objective + self.tolerance)
                if not has_overshot.any():
                    break
                for array, previous in zip(solution, previous_solution, strict=True):
                    array[..., has_overshot] = (array + previous)[..., has_overshot] / 2
            if decrease[is_solved].max() < self.tolerance:
                break

    def _get_point(self, family: int, step: int) -> _PathPoint:
        first_lane = family * (FOLD_COUNT + 1)
        held_out = self.logit[np.arange(len(self.folds)), first_lane + self.folds].astype(np.float64)
        loss = (
            compute_log_loss(held_out, self.data.is_case, self.data.weight) * len(held_out)
            + _PRIOR_LOSSES[family][step]
        )
        lane = first_lane + FOLD_COUNT
        model = LogisticModel(self.coefficients[:, lane].astype(np.float64), self.intercept[[lane]].astype(np.float64))
        return _PathPoint(family, step, loss, model, held_out)


def fit_logistic_path(
    data: TrainingData,
    *,
    c: float | None = None,
    lasso: bool | None = None,
    seed: int = 0,
    offset: np.ndarray | float = 0.0,
) -> tuple[LogisticModel, np.ndarray]:
    """Return the model, and out-of-fold logits. `c`, the inverse of the penalty, and `lasso` are chosen if None.

    `offset` is a fixed addend of each row's logit. The logits include it, and the model does not.
    """
    if data.is_case.all() or not data.is_case.any():
        intercept = logit(data.base_rate)
        return LogisticModel(np.zeros(data.features.shape[1]), np.array([intercept])), np.full(
            len(data.is_case), intercept
        ) + offset
    solver = _Solver(data, c, seed, offset)
    families = [_RIDGE, _LASSO] if lasso is None else [int(lasso)]
    if c is not None:
        return _average_points(solver.solve(dict.fromkeys(families, (_CENTRAL_STEP, _CENTRAL_STEP))))
    points: list[_PathPoint] = []
    best: dict[int, _PathPoint] = {}
    for step in range(len(_RIDGE_PATH)):
        for point in solver.solve(dict.fromkeys(families, (step, _CENTRAL_STEP))):
            points.append(point)
            best[point.family] = min(point, best.get(point.family, point), key=lambda point: point.loss)
            if point.loss > best[point.family].loss + _MAX_LOSS_EXCESS:
                families.remove(point.family)
        if not families:
            break
    if (data.groups == FeatureGroup.MEASUREMENTS).any():
        for step in _MEASUREMENT_STEPS:
            points += solver.solve({key: (best[key].step, step) for key in best})
    return _average_points(points)


def _average_points(points: list[_PathPoint]) -> tuple[LogisticModel, np.ndarray]:
    weights = softmax([-point.loss for point in points])
    weights[weights < _MIN_MODEL_WEIGHT * weights.max()] = 0  # so that a clearly better lasso stays sparse

    def average_arrays(arrays: list[np.ndarray]) -> np.ndarray:
        return np.average(arrays, 0, weights)

    coefficients = average_arrays([point.model.coefficients for point in points])
    model = LogisticModel(coefficients, average_arrays([point.model.intercept for point in points]))
    return model, average_arrays([point.out_of_fold_logit for point in points])
