"""Coordinate descent (Friedman et al., 2010) for LANES penalized logistic regressions on one CSC matrix.

Each regression is a SIMD lane: it has its own row weights and penalties, so all folds of a cross-validation take one
pass over the matrix. Arrays are float32 [row, lane] or [column, lane].
"""

from typing import Any, NamedTuple

import numpy as np

from mehpan_ray.kernels.simd import (
    LANES,
    add,
    compile_inline,
    compile_kernel,
    load,
    prefetch,
    sigmoid,
    softplus,
    store,
    zeros,
)

_MIN_VARIANCE = 1e-5
_INVERSE_MAX_RESPONSE = 1e-3  # bounds a working response, whose rounding error the row's logit inherits
_SWEEP_COUNT = 2
_PREFETCH_DISTANCE = np.uint64(48)  # in entries


class Problem(NamedTuple):
    matrix: tuple[np.ndarray, np.ndarray, np.ndarray]  # the values, row indices and column offsets
    target: np.ndarray  # [row]
    weight: np.ndarray
    l1_penalty: np.ndarray
    l2_penalty: np.ndarray


class Solution(NamedTuple):
    coefficients: np.ndarray
    intercept: np.ndarray  # [lane]
    logit: np.ndarray


@compile_kernel
def compute_objective(problem: Problem, solution: Solution) -> np.ndarray:
    _, target, weight, l1_penalty, l2_penalty = problem
    coefficients, _, logit = solution
    objective = np.zeros(LANES)
    losses = np.empty((1, LANES), np.float32)
    for row in range(len(target)):
        store(losses, 0, 0, load(weight, row, 0) * softplus((1 - 2 * target[row]) * load(logit, row, 0), 1.0))
        for lane in range(LANES):
            objective[lane] += losses[0, lane]
    for column in range(len(coefficients)):
        for lane in range(LANES):
            value = coefficients[column, lane]
            objective[lane] += l1_penalty[column, lane] * abs(value) + l2_penalty[column, lane] * value**2 / 2
    return objective


@compile_inline
def _linearize_loss(logit: Any, target: float) -> tuple[Any, Any]:
    """Return the curvature and the working response, which is the Newton step of the row's logit."""
    risk = sigmoid(logit)
    error = target - risk
    variance = risk * (1.0 - risk) + _MIN_VARIANCE + _INVERSE_MAX_RESPONSE * error * error
    return variance, error / variance


def allocate_state(row_count: int) -> np.ndarray:
    """Its rows are read at random, so each starts a cache line. Unlike Numba, NumPy requests huge pages."""
    buffer = np.empty(2 * (row_count + 1) * LANES, np.float32)
    start = -buffer.ctypes.data // buffer.itemsize % (2 * LANES)
    return buffer[start : start + 2 * row_count * LANES].reshape(row_count, 2 * LANES)


@compile_kernel
def update_coefficients(problem: Problem, solution: Solution, state: np.ndarray) -> np.ndarray:
    """Take one proximal Newton step in place, and return the decrease in each lane's quadratic model.

    Each update also moves the intercept to its optimum, which is equivalent to centering the column. `state` is
    scratch space from `allocate_state`.
    """
    (values, rows, offsets), target, weight, l1_penalty, l2_penalty = problem
    coefficients, intercept, logit = solution
    row_count, column_count = len(target), len(coefficients)
    curvature, response = state[:, :LANES], state[:, LANES:]  # `response` excludes `shift`
    total_curvature = np.full(LANES, 1e-12)
    shift = np.zeros(LANES)  # of the intercept
    for row in range(row_count):
        row_variance, row_response = _linearize_loss(load(logit, row, 0), target[row])
        store(curvature, row, 0, load(weight, row, 0) * row_variance)
        store(response, row, 0, row_response)
        for lane in range(LANES):
            total_curvature[lane] += curvature[row, lane]
            shift[lane] += curvature[row, lane] * response[row, lane]
    shift /= total_curvature
    decrease = shift**2 * total_curvature / 2
    last_entry = np.uint64(len(rows) - 1)
    has_moved = np.ones(column_count, np.bool_)
    scratch = np.empty((4, LANES), np.float32)
    for sweep in range(_SWEEP_COUNT):
        for index in range(column_count):
            column = column_count - 1 - index if sweep % 2 else index
            if not has_moved[column]:
                continue
            start, end = np.uint64(offsets[column]), np.uint64(offsets[column + 1])
            gradient, first_moment, second_moment = zeros(), zeros(), zeros()
            for entry in range(start, end):
                prefetch(state, rows[min(entry + _PREFETCH_DISTANCE, last_entry)], 0)
                weighted = load(curvature, rows[entry], 0) * values[entry]
                gradient += weighted * load(response, rows[entry], 0)
                first_moment += weighted
                second_moment += weighted * values[entry]
            store(scratch, 0, 0, gradient)
            store(scratch, 1, 0, first_moment)
            store(scratch, 2, 0, second_moment)
            for lane in range(LANES):
                mean = scratch[1, lane] / total_curvature[lane]
                variance = max(scratch[2, lane] - mean * scratch[1, lane], 1e-4 * scratch[2, lane]) + 1e-12
                previous = coefficients[column, lane]
                numerator = scratch[0, lane] - shift[lane] * scratch[1, lane] + variance * previous
                magnitude = max(abs(numerator) - l1_penalty[column, lane], 0) / (variance + l2_penalty[column, lane])
                coefficients[column, lane] = np.copysign(magnitude, numerator)
                step = coefficients[column, lane] - previous
                scratch[3, lane] = step
                shift[lane] -= step * mean
                decrease[lane] += step**2 * (variance + l2_penalty[column, lane]) / 2
            has_moved[column] = scratch[3].any()
            if has_moved[column]:
                negative_step = 0.0 - load(scratch, 3, 0)
                for entry in range(start, end):
                    add(response, rows[entry], 0, negative_step * values[entry])
    for lane in range(LANES):
        intercept[lane] += shift[lane]
        scratch[0, lane] = shift[lane]
    for row in range(row_count):
        _, initial_response = _linearize_loss(load(logit, row, 0), target[row])
        add(logit, row, 0, initial_response - load(response, row, 0) + load(scratch, 0, 0))
    return decrease
