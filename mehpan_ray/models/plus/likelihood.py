"""An ordinal logistic likelihood. With two levels it is logistic regression; with more, earlier onsets rank higher."""

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit, log_expit

from mehpan_ray.models.plus.kernels.effects import (
    GRADIENT,
    LOWER_BOUND,
    NEGATIVE_HESSIAN,
    SCORE,
    STATE_COLUMN_COUNT,
    UPPER_BOUND,
    WEIGHT,
    update_derivatives,
)

_BRACKET_MARGIN = 60.0  # in logits, beyond the range of the scores


def compute_onset_levels(is_case: np.ndarray, days: np.ndarray, band_count: int) -> np.ndarray:
    """Return 0 for controls, and up to `band_count` for the earliest cases. If `days` is constant, cases get 1."""
    quantiles = np.arange(1, band_count + 1) / band_count
    edges = np.unique(np.quantile(days[is_case], quantiles)) if is_case.any() else np.zeros(0)
    return np.where(is_case, len(edges) - np.searchsorted(edges, days), 0)


class Likelihood:
    """Each training patient's score and log likelihood derivatives, as views of `state`, which the kernels update."""

    def __init__(self, level: np.ndarray, weight: np.ndarray) -> None:
        self.level = level
        # Normalized so that the weights sum to the effective sample size.
        self.weight = weight * (weight.sum() / (weight @ weight)) if len(weight) else weight
        self.state = np.zeros((len(level), STATE_COLUMN_COUNT), np.float32)
        self.state[:, WEIGHT] = self.weight
        self.gradient = self.state[:, GRADIENT]
        self.negative_hessian = self.state[:, NEGATIVE_HESSIAN]
        self.score = self.state[:, SCORE]
        self.fit_cutpoints()

    def fit_cutpoints(self) -> None:
        """Match the expected weight above each level to the observed weight, with a pseudocount of one patient."""
        score = self.score.astype(np.float64)

        def compute_residual(cutpoint: float, level: int) -> float:
            return self.weight @ (expit(score - cutpoint) - (self.level > level)) + expit(-cutpoint) - 0.5

        bracket = score.min(initial=0) - _BRACKET_MARGIN, score.max(initial=0) + _BRACKET_MARGIN
        cutpoints = [
            brentq(compute_residual, *bracket, args=(level,), xtol=1e-4) for level in range(self.level.max(initial=1))
        ]
        bounds = np.array([-np.inf, *cutpoints, np.inf])
        self.state[:, LOWER_BOUND] = bounds[self.level]
        self.state[:, UPPER_BOUND] = bounds[self.level + 1]
        self.intercept = -cutpoints[0]
        update_derivatives(self.state)

    def center_values(self, values: np.ndarray) -> np.ndarray:
        """Subtract the Hessian-weighted mean over patients, which the intercept absorbs."""
        return values - (values @ self.negative_hessian / self.negative_hessian.sum())[..., None]

    def shift_scores(self, change: np.ndarray) -> None:
        self.score += change
        update_derivatives(self.state)

    def compute_log_likelihood(self, change: np.ndarray | float = 0.0) -> float:
        """Return the log likelihood at `score + change`, up to a constant."""
        score = self.score.astype(np.float64) + change
        terms = log_expit(score - self.state[:, LOWER_BOUND]) + log_expit(self.state[:, UPPER_BOUND] - score)
        return float(self.weight @ terms)
