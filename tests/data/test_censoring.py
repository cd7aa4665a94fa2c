from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from scipy import stats
from statsmodels.duration.hazard_regression import PHReg

from benchmarks.leavers import FORMS, TRUE_RISK, draw_loss_days, find_leavers, replace_outcomes
from mehpan_ray.data.cohort.censoring import (
    MAX_WEIGHT,
    compute_effective_size,
    compute_kaplan_meier_weights,
    fit_censoring_model,
)
from mehpan_ray.data.cohort.splits import make_splits
from mehpan_ray.data.packed import Outcomes
from mehpan_ray.data.schema import NONE, Schema
from mehpan_ray.data.simulator.generate import simulate

SCHEMA = Schema(outcomes=("disease",), horizon_days=40)
CASE, CENSORED = 1, SCHEMA.censored_label
ALL_ROWS = np.arange(12_000)


def generate_outcomes(patient_count, seed):
    """Whole days and a short horizon, so that onsets and losses often fall on one day."""
    rng = np.random.default_rng(seed)
    onset_days, loss_days = rng.geometric(0.01, patient_count), rng.geometric(0.02, patient_count)
    days = np.minimum(np.minimum(onset_days, loss_days), SCHEMA.horizon_days)
    label = np.select([onset_days == days, days == SCHEMA.horizon_days], [CASE, NONE], CENSORED)
    return Outcomes(label=label, follow_up_days=days, schema=SCHEMA)


@cache
def simulate_cohort():
    return simulate(len(ALL_ROWS)).cohort()


def censor_cohort(is_leaver, form=FORMS[0]):
    cohort, rng = simulate_cohort(), np.random.default_rng(0)
    return replace_outcomes(cohort, draw_loss_days(is_leaver, cohort.schema.horizon_days, form, rng), rng)


@pytest.mark.parametrize("seed", range(5))
def test_kaplan_meier_weights_give_scipys_risk(seed):
    outcomes = generate_outcomes(300, seed)
    weight = compute_kaplan_meier_weights(outcomes, np.arange(300))
    survival = stats.ecdf(stats.CensoredData.right_censored(outcomes.follow_up_days, ~outcomes.is_case)).sf
    assert weight.sum() == pytest.approx(300)
    assert np.average(outcomes.is_case, weights=weight) == pytest.approx(1 - survival.probabilities[-1])
    assert not weight[outcomes.is_censored].any()


def test_kaplan_meier_weight_is_finite_past_the_last_fitted_day():
    outcomes = Outcomes(label=np.array([CENSORED, CENSORED, NONE]), follow_up_days=np.array([5, 10, 30]), schema=SCHEMA)
    assert compute_kaplan_meier_weights(outcomes, np.arange(2)).tolist() == [0, 0, 2]


@pytest.mark.parametrize("form", FORMS)
def test_weights_give_the_true_risk_of_leavers_and_stayers(form):
    is_leaver = find_leavers(simulate_cohort())
    cohort = censor_cohort(is_leaver, form)
    is_case, weight = cohort.outcomes.is_case, fit_censoring_model(cohort, ALL_ROWS).weights
    for group in (is_leaver, ~is_leaver):
        assert np.average(is_case[group], weights=weight[group]) == pytest.approx(TRUE_RISK, abs=0.025)
    one_curve = compute_kaplan_meier_weights(cohort.outcomes, ALL_ROWS)
    assert np.average(is_case[is_leaver], weights=one_curve[is_leaver]) > TRUE_RISK + 0.07
    assert weight.max() <= MAX_WEIGHT


def test_hazard_ratio_matches_statsmodels_cox_regression():
    is_female = simulate_cohort().sex == "female"
    cohort = censor_cohort(is_female)
    log_hazards = np.log(fit_censoring_model(cohort, ALL_ROWS).hazards)
    outcomes = cohort.outcomes
    expected = PHReg(outcomes.follow_up_days, is_female[:, None] * 1.0, outcomes.is_censored, ties="efron").fit()
    assert log_hazards[is_female].mean() - log_hazards[~is_female].mean() == pytest.approx(expected.params[0], abs=0.05)


def test_uninformative_censoring_keeps_the_kaplan_meier_weights():
    cohort = censor_cohort(np.random.default_rng(1).random(len(ALL_ROWS)) < 0.3)
    expected = compute_kaplan_meier_weights(cohort.outcomes, ALL_ROWS)
    np.testing.assert_array_equal(fit_censoring_model(cohort, ALL_ROWS).weights, expected)


def test_training_weights_ignore_the_test_patients_follow_up_and_covariates():
    cohort = censor_cohort(find_leavers(simulate_cohort()))
    splits = make_splits(cohort, splits=1)
    fold = splits.fits["split-0"]
    is_test = np.isin(ALL_ROWS, fold.test)
    outcomes = replace(cohort.outcomes, follow_up_days=np.where(is_test, 1, cohort.outcomes.follow_up_days))
    changed = make_splits(replace(cohort, outcomes=outcomes, age=np.where(is_test, 99, cohort.age)), splits=1)
    assert splits.has_informative_censoring
    np.testing.assert_array_equal(changed.fits["split-0"].weight[~is_test], fold.weight[~is_test])
    np.testing.assert_array_equal(changed.searches["pool"][0].weight, splits.searches["pool"][0].weight)


def test_temporal_test_weights_follow_the_later_rate_of_leaving():
    dates = simulate_cohort().index_date
    cohort = censor_cohort(dates >= np.sort(dates)[int(0.8 * len(dates))])
    fold = make_splits(cohort, splits=1, validation="temporal").fits["split-0"]
    is_case = cohort.outcomes.is_case[fold.test]
    assert np.average(is_case, weights=fold.weight[fold.test]) == pytest.approx(TRUE_RISK, abs=0.02)
    earlier_curve = compute_kaplan_meier_weights(cohort.outcomes, fold.train)
    assert np.average(is_case, weights=earlier_curve[fold.test]) > TRUE_RISK + 0.07


def test_effective_size_counts_equal_weights_and_discounts_unequal_ones():
    assert compute_effective_size(np.array([2.0, 2.0, 0.0])) == 2
    assert compute_effective_size(np.array([1.0, 3.0])) == pytest.approx(1.6)
