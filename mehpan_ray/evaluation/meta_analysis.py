"""A random-effects summary of one metric over several groups."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import chdtrc, stdtrit

_UPPER_QUANTILE = 0.975


class RandomEffects(NamedTuple):
    mean: float
    low: float  # of the mean's 95% interval
    high: float
    prediction_low: float  # of the 95% interval for a new group's true value; NaN with fewer than three groups
    prediction_high: float
    between_variance: float  # tau squared
    heterogeneity_fraction: float  # I squared
    heterogeneity_p_value: float  # of Cochran's Q


def fit_random_effects(estimates: np.ndarray, standard_errors: np.ndarray) -> RandomEffects:
    """Use Paule and Mandel's between-group variance, and t intervals. There must be two or more estimates.

    With that variance, Hartung and Knapp's factor is at most 1, so this is their interval with the factor truncated.
    """
    degrees = len(estimates) - 1

    def compute_q(between_variance: float) -> float:
        weights = 1 / (standard_errors**2 + between_variance)
        return float(weights @ (estimates - np.average(estimates, weights=weights)) ** 2)

    q = compute_q(0)
    between_variance = brentq(lambda x: compute_q(x) - degrees, 0, 2 * estimates.var(ddof=1)) if q > degrees else 0.0
    weights = 1 / (standard_errors**2 + between_variance)
    mean, variance = float(np.average(estimates, weights=weights)), 1 / weights.sum()
    half_width = stdtrit(degrees, _UPPER_QUANTILE) * np.sqrt(variance)
    prediction_half_width = stdtrit(degrees - 1, _UPPER_QUANTILE) * np.sqrt(variance + between_variance)
    return RandomEffects(
        mean=mean,
        low=mean - half_width,
        high=mean + half_width,
        prediction_low=mean - prediction_half_width,
        prediction_high=mean + prediction_half_width,
        between_variance=between_variance,
        heterogeneity_fraction=1 - degrees / max(q, degrees),
        heterogeneity_p_value=float(chdtrc(degrees, q)),
    )
