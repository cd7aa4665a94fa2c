"""Discrimination and calibration of one group of predictions, with standard errors from influence functions.

A patient may have several rows, one for each split that tested them. Their influences are summed before squaring.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit, logit, ndtr, xlogy

from mehpan_ray.evaluation.metrics import compute_calibration, is_case

_MIN_PROBABILITY = 1e-7


class Estimate(NamedTuple):
    value: float
    standard_error: float


class GroupMetrics(NamedTuple):
    """Each estimate is on the scale on which it is nearest to normal."""

    logit_auroc: Estimate
    log_observed_ratio: Estimate  # observed over expected cases
    slope: Estimate
    ratio_p_value: float  # of the hypothesis that the predicted risks are the true ones
    slope_p_value: float


class EstimateScale(NamedTuple):
    title: str
    transform: Callable[[Any], Any]  # from the estimate's scale to the displayed one
    decimal_count: int
    ideal_value: float | None = None

    def format_value(self, value: float) -> str:
        return f"{self.transform(value):z.{self.decimal_count}f}"

    def format_interval(self, low: float, high: float) -> str:
        return f"{self.format_value(low)} to {self.format_value(high)}"


ESTIMATE_SCALES = {  # by field of `GroupMetrics`
    "logit_auroc": EstimateScale("AUROC", expit, 3),
    "log_observed_ratio": EstimateScale("Observed / expected", np.exp, 2, 1),
    "slope": EstimateScale("Calibration slope", np.asarray, 2, 1),
}


def compute_auroc_influence(case: np.ndarray, score: np.ndarray, weight: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the weighted AUROC and each row's influence on it (DeLong). Without both classes the AUROC is 0.5."""
    _, ranks = np.unique(score, return_inverse=True)
    cases, controls = np.bincount(ranks, weight * case), np.bincount(ranks, weight * ~case)
    if not (cases.any() and controls.any()):
        return 0.5, np.zeros(len(case))
    controls_below = (controls.cumsum() - controls / 2) / controls.sum()
    cases_above = 1 - (cases.cumsum() - cases / 2) / cases.sum()
    auroc = float(cases @ controls_below / cases.sum())
    deviation = np.where(case, controls_below[ranks], cases_above[ranks]) - auroc
    return auroc, weight * deviation / np.where(case, cases.sum(), controls.sum())


def compute_group_metrics(predictions: pd.DataFrame) -> GroupMetrics:
    """`predictions` are rows of one model. Each patient counts once, and an undefined estimate is NaN."""
    patients, _ = pd.factorize(predictions["patient_id"])
    row_counts = np.bincount(patients)[patients]
    weight = predictions["weight"].to_numpy(float) / row_counts
    case = is_case(predictions)
    probability = predictions["probability"].to_numpy(float).clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)

    def sum_influences(influence: np.ndarray) -> float:
        return float(np.linalg.norm(np.bincount(patients, influence)))

    auroc, auroc_influence = compute_auroc_influence(case, probability, weight)
    observed, expected = weight @ case, weight @ probability
    slope, slope_influence = _compute_slope_influence(case, probability, weight)
    with np.errstate(divide="ignore", invalid="ignore"):
        slope_error = sum_influences(slope_influence)
        # The Poisson deviance keeps its distribution with few cases. `dispersion` allows for the weights.
        dispersion = (weight**2 * row_counts) @ (probability * (1 - probability)) / expected
        deviance = 2 * (xlogy(observed, observed / expected) - observed + expected) / dispersion
        return GroupMetrics(
            logit_auroc=Estimate(logit(auroc), np.divide(sum_influences(auroc_influence), auroc * (1 - auroc))),
            log_observed_ratio=Estimate(
                np.log(observed / expected), sum_influences(weight * (case / observed - probability / expected))
            ),
            slope=Estimate(slope, slope_error),
            ratio_p_value=float(2 * ndtr(-np.sqrt(abs(deviance)))),
            slope_p_value=float(2 * ndtr(-np.divide(abs(slope - 1), slope_error))),
        )


def _compute_slope_influence(case: np.ndarray, probability: np.ndarray, weight: np.ndarray) -> tuple[float, np.ndarray]:
    slope = float(compute_calibration(case, probability, weight[None])["calibration_slope"][0])
    if np.isnan(slope):
        return slope, np.full(len(case), np.nan)
    log_odds = logit(probability)
    scaled = slope * (log_odds - log_odds.mean()) + logit(np.average(case, weights=weight))
    intercept = compute_calibration(case, expit(scaled), weight[None])["calibration_intercept"][0]
    fitted = expit(scaled + intercept)
    information = weight * fitted * (1 - fitted)
    centered = log_odds - information @ log_odds / information.sum()
    return slope, weight * (case - fitted) * centered / (information @ centered**2)
