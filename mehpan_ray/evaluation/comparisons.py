"""The verdict's tests, as intervals that hold jointly over a family of comparisons.

Each is a stored 95% interval, which already allows for the overlap of splits, widened by Bonferroni's correction.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import ndtri, stdtrit

from mehpan_ray.evaluation.metrics import is_case

CHANCE_AUROC = 0.5
# Below the 5% that the verdict promises, because no interval covers the whole variation of training.
FAMILY_ERROR_RATE = 0.04


class Interval(NamedTuple):
    estimate: float
    low: float
    high: float

    def excludes(self, value: float) -> bool:
        return bool(self.low > value or self.high < value)


def widen_interval(interval: Interval, *, split_count: int, comparison_count: int) -> Interval:
    """`split_count - 1` is a lower limit of the interval's degrees of freedom, so the result is conservative."""
    quantiles = [1 - FAMILY_ERROR_RATE / comparison_count / 2, 0.975]
    widened, original = stdtrit(split_count - 1, quantiles) if split_count > 1 else ndtri(quantiles)
    estimate, low, high = interval
    return Interval(estimate, *(float(estimate + (limit - estimate) * widened / original) for limit in (low, high)))


def get_interval(summary: pd.DataFrame, model: str, metric: str) -> Interval:
    row = summary.set_index("model").loc[model]
    return Interval(*(float(row[metric + suffix]) for suffix in ("", "_low", "_high")))


def compare_aurocs(summary: pd.DataFrame, differences: pd.DataFrame, model: str) -> dict[str, Interval]:
    """Return the AUROC of `model` less that of each other model.

    The correction counts every model, one more than the comparisons: that is the margin that two models need.
    """
    rows = differences[(differences["model"] == model) & (differences["metric"] == "auroc")]
    split_counts = summary.set_index("model")["splits"]
    return {
        row.reference: widen_interval(
            Interval(row.difference, row.low, row.high),
            split_count=split_counts[[model, row.reference]].min(),
            comparison_count=len(summary),
        )
        for row in rows.itertuples()
    }


def list_models_above_chance(summary: pd.DataFrame, predictions: pd.DataFrame) -> list[str]:
    """With few splits a t interval has little power, so one test set's error under chance is used if it is smaller.

    That error is an upper limit for a mean over splits, however much they overlap.
    """
    errors, models = _compute_chance_errors(predictions), []
    for model, split_count in zip(summary["model"], summary["splits"], strict=True):
        auroc = get_interval(summary, model, "auroc")
        t_low = widen_interval(auroc, split_count=split_count, comparison_count=len(summary)).low
        normal_low = auroc.estimate + ndtri(FAMILY_ERROR_RATE / len(summary) / 2) * errors[model].mean()
        if t_low > CHANCE_AUROC or normal_low > CHANCE_AUROC:
            models.append(model)
    return models


def _compute_chance_errors(predictions: pd.DataFrame) -> pd.Series:
    """Return, by model and split, the standard error of the AUROC of a score that is independent of the outcome."""
    weights = pd.DataFrame({"sum": predictions["weight"], "squares": predictions["weight"] ** 2})
    totals = weights.groupby([predictions["model"], predictions["split"], is_case(predictions)]).sum()
    # The inverses of the effective numbers of cases and controls. A missing class makes the error NaN.
    inverses = (totals["squares"] / totals["sum"] ** 2).groupby(level=[0, 1])
    return np.sqrt((inverses.sum(min_count=2) + inverses.prod(min_count=2)) / 12)
