"""Weighted metrics of one test set.

`counts` is [draw, patient]: how often each patient is counted. It is one row of ones for the test set itself, and a
row for each resample in a bootstrap. Every metric is returned as [draw], with NaN where it is undefined.
"""

from itertools import combinations

import numpy as np
import pandas as pd
from scipy.special import expit, logit

MetricValues = dict[str, np.ndarray]
_BOUNDS = {
    "calibration_slope": (-np.inf, np.inf),
    "calibration_intercept": (-np.inf, np.inf),
    "scaled_brier": (-np.inf, 1),
    "minutes": (0, np.inf),
}
_MAX_NEWTON_STEPS = 30
_NEWTON_TOLERANCE = 1e-3
_MIN_INFORMATION = 1e-9


def get_metric_bounds(metric: str) -> tuple[float, float]:
    return _BOUNDS.get(metric, (0, 1))


def is_ranking_metric(metric: str) -> bool:
    return metric.partition("_")[0] in ("auroc", "auprc")


def is_case(patients: pd.DataFrame) -> np.ndarray:
    return ~patients["label"].isin(["none", "censored"]).to_numpy()


def list_years(predictions: pd.DataFrame) -> list[int]:
    """Return the years for which these predictions give a risk."""
    risks = predictions.filter(regex="^risk_year_").dropna(axis="columns", how="all")
    return [int(name.removeprefix("risk_year_")) for name in risks.columns]


def _divide(numerator: np.ndarray, denominator: np.ndarray, default: float = np.nan) -> np.ndarray:
    return np.divide(numerator, denominator, out=np.full(numerator.shape, default, float), where=denominator > 0)


def _sum_by_score(case: np.ndarray, score: np.ndarray, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the weight of cases and of controls at each distinct score, from the highest down."""
    order = np.argsort(-score)
    starts = np.flatnonzero(np.diff(score[order], prepend=np.inf))
    weight = weight[:, order]
    cases, controls = (np.add.reduceat(weight * mask[order], starts, axis=1) for mask in (case, ~case))
    return cases, controls


def compute_auroc(case: np.ndarray, score: np.ndarray, weight: np.ndarray) -> np.ndarray:
    cases, controls = _sum_by_score(case, score, weight)
    return _divide((controls * (cases.cumsum(1) - cases / 2)).sum(1), cases.sum(1) * controls.sum(1))


def compute_auprc(case: np.ndarray, score: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Average precision, with no interpolation."""
    cases, controls = _sum_by_score(case, score, weight)
    return _divide((cases * _divide(cases.cumsum(1), (cases + controls).cumsum(1), 0)).sum(1), cases.sum(1))


def compute_brier(case: np.ndarray, probability: np.ndarray, weight: np.ndarray) -> np.ndarray:
    return _divide(weight @ (probability - case) ** 2, weight.sum(1))


def _fit_logistic(case: np.ndarray, design: np.ndarray, offset: np.ndarray | float, weight: np.ndarray) -> np.ndarray:
    """[draws, columns] coefficients by Newton's method; NaN where the likelihood has no unique maximum."""
    column_count = design.shape[1]
    products = (design[:, :, None] * design[:, None, :]).reshape(len(design), -1)
    coefficients = np.zeros((1, column_count))
    if len(weight) > 1:  # each resample's solution is within two steps of that of their mean weights
        coefficients = np.nan_to_num(_fit_logistic(case, design, offset, weight.mean(0, keepdims=True)))
    for _ in range(_MAX_NEWTON_STEPS):
        fitted = expit(coefficients @ design.T + offset)
        information = ((weight * (fitted * (1 - fitted))) @ products).reshape(-1, column_count, column_count)
        step = (np.linalg.pinv(information) @ ((weight * (case - fitted)) @ design)[..., None])[..., 0]
        step_size = np.abs(step).max(1, keepdims=True)
        coefficients = coefficients + step / np.maximum(step_size / 2, 1)
        if step_size.max() < _NEWTON_TOLERANCE:
            break
    has_converged = (step_size[:, 0] < _NEWTON_TOLERANCE) & (np.linalg.eigvalsh(information)[:, 0] > _MIN_INFORMATION)
    return np.where(has_converged[:, None], coefficients, np.nan)


def compute_calibration(case: np.ndarray, probability: np.ndarray, weight: np.ndarray) -> MetricValues:
    """The slope of the outcome on the predicted log odds, and the intercept with that slope held at 1."""
    log_odds = logit(np.clip(probability, 1e-7, 1 - 1e-7))
    one = np.ones((len(case), 1))
    return {
        "calibration_slope": _fit_logistic(case, np.column_stack([one, log_odds - log_odds.mean()]), 0, weight)[:, 1],
        "calibration_intercept": _fit_logistic(case, one, log_odds, weight)[:, 0],
    }


def compute_binary_scores(
    case: np.ndarray, probability: np.ndarray, weight: np.ndarray, threshold: float
) -> MetricValues:
    positive = probability >= threshold
    true_positives, false_positives = weight @ (positive & case), weight @ (positive & ~case)
    cases, controls = weight @ case, weight @ ~case
    brier = compute_brier(case, probability, weight)
    return {
        "precision": _divide(true_positives, true_positives + false_positives, 0),
        "recall": _divide(true_positives, cases),
        "f1": _divide(2 * true_positives, true_positives + false_positives + cases, 0),
        "auroc": compute_auroc(case, probability, weight),
        "balanced_accuracy": (_divide(true_positives, cases) + 1 - _divide(false_positives, controls)) / 2,
        "auprc": compute_auprc(case, probability, weight),
        "brier": brier,
        "scaled_brier": 1 - _divide(brier * (cases + controls) ** 2, cases * controls),
    }


def compute_operating_scores(test: pd.DataFrame, counts: np.ndarray) -> MetricValues:
    case, positive = is_case(test), (test["probability"] >= test["threshold"]).to_numpy()
    cells = np.column_stack([positive & case, positive & ~case, ~positive & case, ~positive & ~case])
    true_positives, false_positives, false_negatives, true_negatives = (
        counts @ (cells * test["weight"].to_numpy(float)[:, None])
    ).T
    positives, negatives = true_positives + false_positives, false_negatives + true_negatives
    return {
        "flagged": _divide(positives, positives + negatives),
        "sensitivity": _divide(true_positives, true_positives + false_negatives),
        "specificity": _divide(true_negatives, true_negatives + false_positives),
        "ppv": _divide(true_positives, positives),
        "npv": _divide(true_negatives, negatives),
    }


def _compute_pairwise_auroc(masks: list[np.ndarray], risks: list[np.ndarray], weight: np.ndarray) -> np.ndarray:
    """Hand and Till's measure: the mean, over the pairs of outcomes that have cases, of one against the other."""
    aurocs = []
    for first, second in combinations(range(len(masks)), 2):
        if masks[first].any() and masks[second].any():
            rows = masks[first] | masks[second]
            fraction = _divide(risks[first][rows], risks[first][rows] + risks[second][rows], 0.5)
            aurocs.append(compute_auroc(masks[first][rows], fraction, weight[:, rows]))
    values = np.reshape(aurocs, (-1, len(weight)))
    return _divide(np.nansum(values, 0), np.isfinite(values).sum(0))


def compute_all_scores(outcomes: tuple[str, ...], test: pd.DataFrame, counts: np.ndarray) -> MetricValues:
    """Return every metric of the results files, from one model's predictions on one split and their `threshold`."""
    case, probability = is_case(test), test["probability"].to_numpy(float)
    weight = counts * test["weight"].to_numpy(float)
    scores = compute_binary_scores(case, probability, weight, test["threshold"].iloc[0])
    scores |= compute_calibration(case, probability, weight)
    masks = [(test["label"] == name).to_numpy() for name in outcomes]
    risks = [test[f"p_{name}"].to_numpy(float) for name in outcomes]
    for name, mask, risk in zip(outcomes, masks, risks, strict=True):
        scores[f"auroc_{name}"] = compute_auroc(mask, risk, weight)
    if len(outcomes) > 1:
        scores["auroc_which"] = _compute_pairwise_auroc(masks, risks, weight)
    for year in list_years(test):
        is_case_by_year, yearly_risk = (
            test[f"case_year_{year}"].to_numpy(bool),
            test[f"risk_year_{year}"].to_numpy(float),
        )
        weight = counts * test[f"weight_year_{year}"].to_numpy(float)
        scores[f"auroc_year_{year}"] = compute_auroc(is_case_by_year, yearly_risk, weight)
        scores[f"brier_year_{year}"] = compute_brier(is_case_by_year, yearly_risk, weight)
    return scores
