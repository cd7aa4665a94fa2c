"""Sensitivity, specificity and predictive values at an operating point, from a run's stored predictions."""

import numpy as np
import pandas as pd

from mehpan_ray.evaluation.intervals import compute_estimates, compute_metric_samples
from mehpan_ray.evaluation.metrics import compute_operating_scores, is_case
from mehpan_ray.evaluation.privacy import MIN_CELL_SIZE
from mehpan_ray.evaluation.results import Results
from mehpan_ray.evaluation.thresholds import get_split_thresholds
from mehpan_ray.operating_point import OperatingPoint

OPERATING_METRICS = "flagged", "sensitivity", "specificity", "ppv", "npv"
_COLUMNS = ["model", "threshold", "is_masked"]
_COLUMNS += [metric + suffix for metric in OPERATING_METRICS for suffix in ("", "_low", "_high")]


def tabulate_operating_metrics(results: Results, point: OperatingPoint | None) -> pd.DataFrame:
    """Return a row for each model all of whose splits have a threshold at `point`."""
    thresholds = get_split_thresholds(results, point)
    predictions = results.predictions[["model", "split", "patient_id", "label", "weight", "probability"]]
    rows = []
    for model, tests in predictions.groupby("model", sort=False):
        by_split = pd.Series({split: thresholds.get((model, split), np.nan) for split in tests["split"].unique()})
        if by_split.notna().all():
            metrics = _estimate_metrics(tests.assign(threshold=tests["split"].map(by_split)), results.run["test_ratio"])
            rows.append({"model": model, "threshold": by_split.mean(), "is_masked": not metrics, **metrics})
    table = pd.DataFrame(rows, columns=_COLUMNS)
    table.attrs = {"marks": results.marks, "operating_point": point and point.to_json()}
    return table


def _estimate_metrics(tests: pd.DataFrame, test_ratio: float | None) -> dict[str, float]:
    """Return nothing if a cell of the confusion matrix is small even over all splits: the metrics would imply it."""
    uncensored = tests[tests["weight"] > 0]
    cells = uncensored.groupby([is_case(uncensored), uncensored["probability"] >= uncensored["threshold"]])
    if cells["patient_id"].nunique().min() < MIN_CELL_SIZE:
        return {}
    estimates = compute_estimates(compute_metric_samples(tests, compute_operating_scores, test_ratio))
    suffixes = {"mean": "", "low": "_low", "high": "_high"}
    return {
        metric + suffix: estimates.loc[metric, column]
        for metric in OPERATING_METRICS
        for column, suffix in suffixes.items()
    }
