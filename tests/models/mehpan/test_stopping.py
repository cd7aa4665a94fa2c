"""The stopping rule against hand-worked curves, and the paper's networks' final epoch."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import sem

from mehpan_ray.models.fit import fit_model
from mehpan_ray.models.mehpan.numba_trainer import NumbaTrainer
from mehpan_ray.training.stopping import StoppingRule


@pytest.mark.parametrize(
    ("curve", "patience", "step_count", "expected"),
    [
        ([0.45, 0.40], 1, 500, False),
        ([0.45, 0.40, 0.395], 1, 500, True),  # 0.005 is below a tenth of the gain of 0.105
        ([0.45, 0.40, 0.395], 2, 500, False),
        ([0.45, 0.40, 0.395], 1, 100, False),  # in the warm-up
        ([0.45, 0.40, 0.42], 1, 100, True),
        ([0.6, 0.599], 1, 500, False),  # worse than the base rate, so any improvement counts
    ],
)
def test_should_stop_compares_improvement_with_gain(curve, patience, step_count, expected):
    assert StoppingRule(patience=patience, min_improvement=0.1).should_stop(curve, 0.5, step_count) == expected


def test_is_within_noise_uses_the_paired_standard_error():
    rng = np.random.default_rng(0)
    is_case = rng.random(1000) < 0.5
    best_logit, logit = np.zeros(1000), rng.normal(size=1000)
    differences = np.log1p(np.exp(np.where(is_case, -logit, logit))) - np.log(2)
    z_score = differences.mean() / sem(differences)
    for factor in (0.99, 1.01):
        rule = StoppingRule(patience=1, standard_error_count=factor * z_score)
        assert rule.is_within_noise(logit, best_logit, is_case, np.ones(1000)) == (factor > 1)


def test_only_the_final_epoch_outside_a_search_trains_on_validation(cohort, fold, monkeypatch):
    epoch_rows = []
    train_epoch = NumbaTrainer.train_epoch

    def record_epoch(trainer, rows, generator):
        epoch_rows.append(set(rows))
        train_epoch(trainer, rows, generator)

    monkeypatch.setattr(NumbaTrainer, "train_epoch", record_epoch)
    monkeypatch.setattr(StoppingRule, "should_stop", lambda _, curve, *arguments: len(curve) == 2)
    monkeypatch.setattr(StoppingRule, "is_within_noise", lambda *arguments: True)
    trial, split = (
        fit_model("c_mehpan_last", {}, cohort.histories, cohort.outcomes, replace(fold, scores_trial=flag), seed=0)
        for flag in (True, False)
    )
    train, validation = (set(rows[fold.weight[rows] > 0]) for rows in (fold.train, fold.validation))
    assert epoch_rows == [train] * 4 + [train | validation]
    assert (split.score, split.predictor.calibration) == (trial.score, trial.predictor.calibration)
    trial_risk, split_risk = (
        fit.predictor.predict(cohort.histories, fold.test)["probability"] for fit in (trial, split)
    )
    assert not np.allclose(trial_risk, split_risk)
