from functools import partial

import numpy as np
import pandas as pd
import pytest

from benchmarks.coverage import Scenario, measure_coverage
from mehpan_ray.evaluation.intervals import compute_estimates, compute_metric_samples
from mehpan_ray.evaluation.metrics import compute_all_scores, compute_operating_scores


def test_intervals_cover_and_censoring_leaves_risks_calibrated():
    coverage, intercept = measure_coverage(Scenario(loss_hazard=0.4), 20)
    assert 0.9 <= coverage.mean() <= 0.99
    assert coverage.min() >= 0.75
    assert abs(intercept) < 0.1  # dropping the censored patients would give -0.2


def test_identical_stratified_splits_keep_the_binomial_error_of_the_case_count():
    """A constant risk gives every split the same scores, so all of the error is that of 150 cases in 5,000."""
    labels = np.repeat(["stroke", "none"], [30, 970])
    columns = {"probability": 0.03, "p_stroke": 0.03, "weight": 1.0, "threshold": 0.5}
    predictions = pd.concat(pd.DataFrame({"label": labels, "split": split, **columns}) for split in range(10))
    estimates = compute_estimates(
        compute_metric_samples(predictions, partial(compute_all_scores, ("stroke",)), 1000 / 2500)
    )
    half_widths, rate_error = estimates["high"] - estimates["mean"], np.sqrt(0.03 * 0.97 / 5000)
    assert half_widths["calibration_intercept"] == pytest.approx(1.96 * rate_error / (0.03 * 0.97), rel=0.05)
    assert half_widths["brier"] == pytest.approx(1.96 * rate_error * (1 - 2 * 0.03), rel=0.05)
    assert half_widths["auroc"] == pytest.approx(0, abs=1e-12)


@pytest.mark.parametrize(("split_count", "test_ratio"), [(1, None), (5, 0.4)])
def test_proportion_without_variation_at_a_bound_has_no_interval(split_count, test_ratio):
    """Every case is flagged, which 20 cases a split do not show for the next."""
    rng = np.random.default_rng(0)
    columns = {"label": np.repeat(["stroke", "none"], [20, 180]), "weight": 1.0, "threshold": 0.5}
    predictions = pd.concat(
        pd.DataFrame({"split": split, "probability": np.append(np.full(20, 0.9), rng.random(180)), **columns})
        for split in range(split_count)
    )
    estimates = compute_estimates(compute_metric_samples(predictions, compute_operating_scores, test_ratio))
    assert estimates.loc[["sensitivity", "npv"], "mean"].tolist() == [1, 1]
    assert estimates.loc[["sensitivity", "npv"], ["low", "high"]].isna().all(axis=None)
    assert estimates.loc["specificity", "low"] < 0.5 < estimates.loc["specificity", "high"]
