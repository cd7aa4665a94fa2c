"""What the models learn, and how `fit_model` stops and reports a fit. test_contract.py has the common contract."""

import time
from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from mehpan_ray.data.packed import Fold, Outcomes
from mehpan_ray.data.simulator.generate import simulate
from mehpan_ray.models.fit import fit_model
from mehpan_ray.models.registry import get_model_spec
from mehpan_ray.training.fit_inputs import DivergenceError
from tests.shipped_models import CODE_MODEL_SPECS

FAST_PARAMETERS = {"max_epochs": 4, "forest_trees": 30, "boost_rate": 0.3}
# The blend's outcome classifiers depend on neither its network nor its rules.
BLEND_OUTCOME_PARAMETERS = {"max_epochs": 1, "max_rules": 0}
# About 0.02 below each model's AUROC after 1,300 training patients.
MIN_AUROC = {
    "r_mehpan": 0.63,
    "c_mehpan_sum": 0.66,
    "c_mehpan_weighted": 0.66,
    "c_mehpan_last": 0.66,
    "mehpan_plus": 0.735,
    "svm": 0.725,
    "random_forest": 0.68,
    "logistic": 0.705,
    "lightgbm": 0.705,
    "record_length": 0.66,
}


def fit_quickly(model, histories, outcomes, fold, parameters=None, **options):
    values = {name: value for name, value in FAST_PARAMETERS.items() if name in get_model_spec(model).parameters}
    return fit_model(model, values | (parameters or {}), histories, outcomes, fold, seed=3, **options)


def build_fold(train_count, validation_count, patient_count):
    train, validation, test = np.split(np.arange(patient_count), [train_count, train_count + validation_count])
    return Fold(train=train, validation=validation, test=test, weight=np.ones(patient_count, np.float32))


@pytest.fixture(scope="module")
def medium_cohort():
    return simulate(4000).cohort()


@pytest.fixture(scope="module")
def large_cohort():
    return simulate(14_000).cohort()


@pytest.mark.parametrize("model", CODE_MODEL_SPECS)
def test_model_reaches_expected_auroc(model, medium_cohort):
    fold = build_fold(1300, 300, 4000)
    predictor = fit_quickly(model, medium_cohort.histories, medium_cohort.outcomes, fold).predictor
    probability = predictor.predict(medium_cohort.histories, fold.test)["probability"]
    assert roc_auc_score(medium_cohort.outcomes.is_case[fold.test], probability) > MIN_AUROC[model]


@pytest.mark.parametrize("model", CODE_MODEL_SPECS)
def test_outcome_without_cases_gets_low_probability(model, cohort, fold):
    outcomes = replace(cohort.outcomes, label=cohort.outcomes.is_case.astype(np.int8))
    fold = replace(fold, train=fold.train[:250])
    scores = fit_quickly(model, cohort.histories, outcomes, fold).predictor.predict(cohort.histories, fold.test)
    observed, absent = (scores[f"p_{name}"] for name in outcomes.schema.outcomes)
    assert absent.mean() < 0.1 * observed.mean()
    np.testing.assert_allclose(observed + absent, scores["probability"])


@pytest.mark.parametrize(("model", "parameters"), [("logistic", {}), ("mehpan_plus", BLEND_OUTCOME_PARAMETERS)])
def test_three_outcomes_are_distinguished_and_calibrated(model, parameters, medium_cohort):
    """A case's outcome is determined by which of two frequent drugs it has. A fourth outcome has no case."""
    histories = medium_cohort.histories
    events = histories["medications"]
    has_code = np.zeros((len(histories), len(events.vocabulary)), bool)
    has_code[np.repeat(np.arange(len(histories)), events.lengths), events.code] = True
    first_code, second_code = np.argsort(np.abs(has_code.mean(0) - 0.35))[:2]
    is_case = medium_cohort.outcomes.is_case
    label = is_case * np.select([has_code[:, first_code], has_code[:, second_code]], [4, 1], 3)
    outcomes = Outcomes(
        label=label.astype(np.int8),
        follow_up_days=medium_cohort.outcomes.follow_up_days,
        schema=replace(medium_cohort.schema, outcomes=("a", "absent", "b", "c")),
    )
    fold = build_fold(1800, 200, 4000)
    cases = fold.test[is_case[fold.test]]
    scores = fit_quickly(model, histories, outcomes, fold, parameters).predictor.predict(histories, cases)
    for value, name in enumerate(outcomes.schema.outcomes, 1):
        fraction = scores[f"p_{name}"] / scores["probability"]
        assert fraction.mean() == pytest.approx(np.mean(label[cases] == value), abs=0.04)
        if name != "absent":
            assert roc_auc_score(label[cases] == value, fraction) > 0.85


@pytest.mark.parametrize(
    ("model", "parameters"), [("c_mehpan_weighted", {"max_epochs": 12}), ("mehpan_plus", BLEND_OUTCOME_PARAMETERS)]
)
def test_simulated_outcomes_are_distinguished(model, parameters, large_cohort):
    histories, outcomes = large_cohort.histories, large_cohort.outcomes
    fold = build_fold(10_000, 1000, 14_000)
    cases = fold.test[outcomes.is_case[fold.test]]
    scores = fit_quickly(model, histories, outcomes, fold, parameters).predictor.predict(histories, cases)
    fraction = scores[f"p_{outcomes.schema.outcomes[0]}"] / scores["probability"]
    assert roc_auc_score(outcomes.label[cases] == 1, fraction) > 0.68


def test_blend_reports_loss_of_each_epoch(cohort, fold, monkeypatch):
    monkeypatch.setattr("mehpan_ray.models.plus.fit._MIN_LOG_BAYES_FACTOR", -np.inf)  # so that the network has weight
    fold = replace(fold, scores_trial=True)
    result = fit_quickly("mehpan_plus", cohort.histories, cohort.outcomes, fold)
    assert len(set(result.curve)) == result.epochs == 4
    assert result.score in result.curve
    assert result.patients_seen == 4 * np.count_nonzero(fold.weight[fold.train])
    # A fit that ends after one epoch has the same first network, so blending it gives the curve's first point.
    first = fit_quickly("mehpan_plus", cohort.histories, cohort.outcomes, fold, {"max_epochs": 1}).predictor
    scorer = replace(first.scorer, blend_weights=result.predictor.scorer.blend_weights)
    rows = fold.validation
    logit = scorer.compute_scores(cohort.histories, first.vocabulary, rows, 1).logit
    expected = log_loss(cohort.outcomes.is_case[rows], 1 / (1 + np.exp(-logit)), sample_weight=fold.weight[rows])
    assert result.curve[0] == pytest.approx(expected, abs=1e-6)


def test_train_seconds_covers_whole_fit(cohort, fold):
    spec = get_model_spec("record_length")

    def fit_slowly(inputs):
        time.sleep(0.05)
        return spec.fit(inputs)._replace(seconds=1e6)

    start_time = time.perf_counter()
    result = fit_model(replace(spec, fit=fit_slowly), {}, cohort.histories, cohort.outcomes, fold, seed=0)
    assert 0.05 <= result.train_seconds <= time.perf_counter() - start_time


def test_pruning_and_early_stopping_end_training(cohort, fold):
    arguments = "c_mehpan_last", cohort.histories, cohort.outcomes, fold
    pruned = fit_quickly(*arguments, should_continue=lambda curve: len(curve) < 2)
    assert pruned.pruned
    assert pruned.epochs == 2
    assert pruned.patients_seen == 2 * np.count_nonzero(fold.weight[fold.train])
    stopped = fit_quickly(*arguments, {"max_epochs": 500, "patience": 2, "batch_size": 4})
    assert not stopped.pruned
    assert stopped.epochs == np.argmin(stopped.curve) + 3


def test_initial_plateau_does_not_stop_training(cohort, fold):
    batch_size = int(np.count_nonzero(fold.weight[fold.train]) // 10 + 1)
    parameters = {"learning_rate": 1e-8, "weight_decay": 0, "max_epochs": 15, "patience": 1, "batch_size": batch_size}
    assert fit_quickly("c_mehpan_last", cohort.histories, cohort.outcomes, fold, parameters).epochs == 15


def test_divergence_raises_error(cohort, fold):
    with pytest.raises(DivergenceError, match="learning_rate"):
        fit_quickly("r_mehpan", cohort.histories, cohort.outcomes, fold, {"learning_rate": 1e3, "weight_decay": 1e3})


def test_onset_head_estimates_yearly_risk_under_censoring():
    from mehpan_ray.data.cohort.censoring import compute_kaplan_meier_weights

    simulation = simulate(5000, censoring=0.33)
    cohort = simulation.cohort()
    fold = replace(build_fold(4400, 600, 5000), weight=compute_kaplan_meier_weights(cohort.outcomes, np.arange(5000)))
    result = fit_quickly("c_mehpan_sum", cohort.histories, cohort.outcomes, fold, {"onset_weight": 1})
    risks = result.predictor.predict(cohort.histories)
    assert result.patients_seen == 4400 * result.epochs
    for year in (2, 5):
        assert risks[f"risk_year_{year}"].mean() == pytest.approx(simulation.true_risk_by(365 * year).mean(), rel=0.15)
    assert (np.diff([risks[f"risk_year_{year}"] for year in range(1, 6)], axis=0) > 0).all()
