"""A linear SVM with the squared hinge loss, by Newton's method over float16 batches of dense rows."""

import numpy as np
from scipy import linalg
from scipy.linalg import blas, lapack

_MAX_NEWTON_STEPS = 20
_MIN_CHANGED_FRACTION = 0.005  # of rows that enter or leave the margin in a step, for another step to follow
_INTERCEPT_PENALTY = 1e-2


def invert_cholesky_factor(matrix: np.ndarray) -> np.ndarray:
    """Return the inverse of the lower factor of `matrix`, of which only the lower triangle is read, as float32."""
    return np.asfortranarray(lapack.dtrtri(linalg.cholesky(matrix, lower=True), lower=True)[0], np.float32)


def multiply_triangular(lower: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return `rows @ lower.T`."""
    return blas.strmm(1.0, lower, rows.T, lower=True).T


def _append_intercept(batch: np.ndarray) -> np.ndarray:
    return np.concatenate([batch, np.ones((len(batch), 1), batch.dtype)], 1, dtype=np.float32)


def fit_squared_hinge(
    batches: list[np.ndarray], is_case: np.ndarray, cost: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Minimize |w|² / 2 + Σ cost * max(0, 1 - sign * (w·x + b))², and return w and each row's leave-one-out w·x.

    The rows inside the margin form a ridge regression, whose leave-one-out values follow from their leverages.
    """
    sign = np.where(is_case, 1.0, -1.0)
    row_indices = np.split(np.arange(len(sign)), np.cumsum([len(batch) for batch in batches[:-1]], dtype=int))
    hessian = np.diag([0.5] * batches[0].shape[1] + [_INTERCEPT_PENALTY])
    target = np.zeros(len(hessian))
    is_active = np.zeros(len(sign), bool)
    margin = np.zeros(len(sign))
    for _ in range(_MAX_NEWTON_STEPS):
        change = (sign * margin < 1).astype(int) - is_active
        if np.count_nonzero(change) < _MIN_CHANGED_FRACTION * len(sign):
            break
        is_active ^= change != 0
        for direction in (1, -1):
            increment = np.zeros(hessian.shape, np.float32, order="F")
            for batch, rows in zip(batches, row_indices, strict=True):
                is_changed = change[rows] == direction
                root_cost = np.sqrt(cost[rows[is_changed]], dtype=np.float32)
                scaled = _append_intercept(batch[is_changed]) * root_cost[:, None]
                target += direction * ((root_cost * sign[rows[is_changed]]).astype(np.float32) @ scaled)
                if len(scaled):
                    increment = blas.ssyrk(1.0, scaled.T, 1.0, increment, lower=True, overwrite_c=True)
            hessian += direction * increment
        # The jitter exceeds the rounding error of the float32 sums.
        regularized = hessian + 1e-6 * np.diag(hessian.diagonal())
        weights = linalg.cho_solve(linalg.cho_factor(regularized, lower=True), target).astype(np.float32)
        margin = np.concatenate([_append_intercept(batch) @ weights for batch in batches])
    whitening = invert_cholesky_factor(regularized)
    norms = [np.square(multiply_triangular(whitening, _append_intercept(batch))).sum(1) for batch in batches]
    leverage = np.minimum(is_active * cost * np.concatenate(norms), 1 - 1e-6)
    return weights[:-1].astype(np.float64), margin - weights[-1] - leverage / (1 - leverage) * (sign - margin)
