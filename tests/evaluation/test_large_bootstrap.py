import numpy as np
import pandas as pd
from scipy.special import expit

from mehpan_ray.evaluation import intervals
from mehpan_ray.evaluation.metrics import compute_binary_scores, is_case


def compute_scores(test, counts):
    return compute_binary_scores(is_case(test), test["probability"].to_numpy(), counts, 0.15)


def test_subset_bootstrap_gives_full_bootstrap_intervals(monkeypatch):
    rng = np.random.default_rng(0)
    probability = expit(rng.normal(-3, 1, 4000))
    label = np.where(rng.random(4000) < probability, "stroke", "none")
    predictions = pd.DataFrame({"split": 0, "label": label, "probability": probability})
    expected = intervals.compute_estimates(intervals.compute_metric_samples(predictions, compute_scores, None))
    monkeypatch.setattr(intervals, "MAX_FULL_BOOTSTRAP_SIZE", 1000)
    monkeypatch.setattr(intervals, "_SUBSET_PATIENTS_PER_LABEL", 500)
    actual = intervals.compute_estimates(intervals.compute_metric_samples(predictions, compute_scores, None))
    assert actual["mean"].equals(expected["mean"])
    for limit in ("low", "high"):
        assert ((actual[limit] - expected[limit]).abs() < 0.1 * (expected["high"] - expected["low"])).all()
