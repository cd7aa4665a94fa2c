"""The estimators that cross-validate their settings, and the use of out-of-fold logits by `fit_model`."""

import json
from dataclasses import replace

import numpy as np
import pytest
from scipy import sparse
from scipy.special import expit, logit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from mehpan_ray.data.simulator.generate import simulate
from mehpan_ray.errors import UserError
from mehpan_ray.models.fit import fit_model
from mehpan_ray.models.predictor import Predictor
from mehpan_ray.models.registry import get_model_spec
from mehpan_ray.training import boosting_cv, logistic_path
from mehpan_ray.training.cross_fitting import EstimatorSettings, assign_folds
from mehpan_ray.training.logistic_path import fit_logistic_path
from tests.models.cohorts import generate_training_data

BOOSTING_SETTINGS = EstimatorSettings(get_model_spec("lightgbm").complete_parameters({"boost_rate": 0.3}))


@pytest.mark.parametrize("lasso", [False, True])
def test_logistic_solver_matches_scikit_learn_on_all_rows_and_a_fold(lasso, monkeypatch):
    monkeypatch.setattr(logistic_path, "_TOLERANCE", 1e-7)
    data = generate_training_data()
    model, out_of_fold = fit_logistic_path(data, c=0.05, lasso=lasso)
    reference = LogisticRegression(alpha=20, l1_ratio=int(lasso), solver="saga", tol=1e-6, random_state=0)
    features = data.features.toarray().astype(np.float64)
    reference.fit(features, data.is_case, data.weight)
    np.testing.assert_allclose(model.decision_function(data.features), reference.decision_function(features), atol=5e-3)
    mask = assign_folds(data.is_case, logistic_path.FOLD_COUNT, 0) != 2
    reference.fit(features[mask], data.is_case[mask], data.weight[mask])
    np.testing.assert_allclose(out_of_fold[~mask], reference.decision_function(features[~mask]), atol=5e-3)


@pytest.mark.parametrize("c", [1e-8, 1e-3, 0.1, 1e6])
def test_lasso_mean_risk_equals_base_rate_with_a_nearly_separating_column(c):
    data = generate_training_data()
    is_case = np.arange(1500) < 12
    data = data._replace(is_case=is_case, features=sparse.csr_array(np.arange(1500)[:, None] < 14, dtype=np.float32))
    data = data._replace(groups=data.groups[:1])
    risk = expit(fit_logistic_path(data, c=c, lasso=True)[0].decision_function(data.features))
    assert np.average(risk, weights=data.weight) == pytest.approx(np.average(is_case, weights=data.weight), rel=0.05)


def test_path_selects_lasso_for_sparse_signal_and_ridge_for_dense():
    data = generate_training_data(300)
    assert np.count_nonzero(fit_logistic_path(data)[0].coefficients) < 150
    rng = np.random.default_rng(0)
    margin = data.features @ rng.choice([-0.07, 0.07], 300)
    assert fit_logistic_path(data._replace(is_case=rng.random(1500) < expit(margin)))[0].coefficients.all()


def test_screening_does_not_leak_labels_into_out_of_fold_logits(monkeypatch):
    monkeypatch.setattr(boosting_cv, "_COLUMN_COUNT", 30)
    data = generate_training_data(1000)
    model, out_of_fold = boosting_cv.fit_boosted_ensemble(data, BOOSTING_SETTINGS)
    assert all(set(range(4)) <= set(columns) for columns in model.columns)
    assert roc_auc_score(data.is_case, out_of_fold) > 0.75
    noise = data._replace(is_case=np.random.default_rng(1).permutation(data.is_case))
    assert roc_auc_score(noise.is_case, boosting_cv.fit_boosted_ensemble(noise, BOOSTING_SETTINGS)[1]) < 0.54


def test_boosting_in_new_threads_prints_nothing(capfd):
    boosting_cv.fit_boosted_ensemble(generate_training_data(1000), BOOSTING_SETTINGS._replace(thread_count=5))
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("scores_trial", [False, True])
def test_validation_labels_train_the_model_except_in_a_trial(scores_trial, cohort, fold):
    fold = replace(fold, scores_trial=scores_trial)
    label = cohort.outcomes.label.copy()
    rows = fold.validation[fold.weight[fold.validation] > 0]
    label[rows] = label[rows[::-1]]
    fits = [
        fit_model("logistic", {}, cohort.histories, outcomes, fold, seed=0)
        for outcomes in (cohort.outcomes, replace(cohort.outcomes, label=label))
    ]
    assert np.array_equal(*(fit.predictor.scorer.estimator.coefficients for fit in fits)) == scores_trial
    assert len(fits[0].out_of_sample.rows) == np.count_nonzero(fold.weight[:700])


def test_predict_out_of_sample_is_not_optimistic(cohort, fold):
    fit = fit_model("logistic", {"logistic_c": 1, "logistic_lasso": 0}, cohort.histories, cohort.outcomes, fold, seed=0)
    rows = fold.validation[fold.weight[fold.validation] > 0]
    is_case = cohort.outcomes.is_case[rows]
    columns = fit.predict_out_of_sample(cohort.histories, rows)
    assert roc_auc_score(is_case, fit.predictor.predict(cohort.histories, rows)["probability"]) > 0.99
    assert roc_auc_score(is_case, columns["probability"]) < 0.8
    np.testing.assert_allclose(sum(columns[f"p_{name}"] for name in cohort.schema.outcomes), columns["probability"])


@pytest.mark.parametrize("inputs", [None, ("age", "sex")])
def test_saved_equation_reproduces_calibrated_logit(inputs, fold):
    cohort = simulate(900, full=True).cohort()
    spec = replace(get_model_spec("logistic"), name="linear", inputs=inputs)
    fold = replace(fold, weight=np.ones(900, np.float32))
    files = fit_model(spec, {}, cohort.histories, cohort.outcomes, fold, seed=0).predictor.to_files()
    predictor = Predictor.from_files(files, {"linear": spec})
    encoder = predictor.scorer.encoder
    values = dict(
        zip(encoder.describe_columns(), encoder.transform(cohort.histories, fold.test).toarray().T, strict=True)
    )
    equation = json.loads(files["equation.json"])
    terms = equation["terms"]
    actual = sum(term["coefficient"] * values[term["input"], term["code"], term["definition"]] for term in terms)
    expected = logit(predictor.predict(cohort.histories, fold.test)["probability"])
    np.testing.assert_allclose(equation["intercept"] + actual, expected, atol=1e-4)
    assert {term["input"] for term in terms} == set(inputs or cohort.schema.default_inputs)


def test_auto_parameter_accepts_only_auto_or_a_number_in_range():
    spec = get_model_spec("lightgbm")
    assert [spec.complete_parameters({"boost_leaves": value})["boost_leaves"] for value in ("auto", 8.0)] == ["auto", 8]
    for value in (1, 2.5, "many"):
        with pytest.raises(UserError, match="Unless auto, it must be a whole number from 2 to 4096"):
            spec.complete_parameters({"boost_leaves": value})
