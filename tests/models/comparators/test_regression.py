import numpy as np
import pytest
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from mehpan_ray.errors import UserError
from mehpan_ray.models.comparators.regression import Column, fit_coefficients
from mehpan_ray.models.fit import fit_model
from mehpan_ray.models.predictor import Predictor
from mehpan_ray.models.registry import get_study_specs
from tests.models.comparators.cohorts import build_study

ROW_COUNT = 4000


def fit_and_predict(model, study):
    """Return the test patients' scores from the saved model."""
    histories, _, fold = study
    return Predictor.from_files(fit_model(model, {}, *study, seed=0).predictor.to_files()).predict(histories, fold.test)


def test_coefficients_match_scikit_learn():
    rng = np.random.default_rng(0)
    matrix, weight = rng.normal(1, 2, (500, 3)), rng.uniform(1, 2, 500)
    target = rng.random(500) < expit(matrix @ [1, -1, 0])
    expected = LogisticRegression(alpha=4, tol=1e-10).fit(matrix, target, weight)
    actual = fit_coefficients(matrix, target, weight, [Column("", "", prior_std=0.5)] * 3)
    np.testing.assert_allclose(actual, [*expected.intercept_, *expected.coef_[0]], atol=1e-3)


@pytest.mark.parametrize("has_sex", [True, False])
def test_age_sex_fits_a_risk_that_is_not_monotonic_in_age(has_sex):
    rng = np.random.default_rng(0)
    age, male = rng.uniform(0, 90, ROW_COUNT), rng.integers(2, size=ROW_COUNT)
    risk = expit(abs(age - 40) / 15 + has_sex * male - 3)
    is_case = rng.random(ROW_COUNT) < risk
    features = {"age": np.where(rng.random(ROW_COUNT) < 0.01, np.nan, age)} | ({"sex": male} if has_sex else {})
    study = build_study(features, is_case * (1 + (age > 45)), ("early", "late"))
    scores, test = fit_and_predict("age_sex", study), study[2].test
    assert roc_auc_score(is_case[test], scores["probability"]) > roc_auc_score(is_case[test], risk[test]) - 0.015
    assert roc_auc_score(age[test] > 45, scores["p_late"] / scores["probability"]) > 0.95


@pytest.mark.parametrize(
    "transform",
    [lambda x: x, lambda x: -1e6 * x, lambda x: np.exp(4 * x), lambda x: 1e-6 * expit(x), np.round, lambda x: x > 2.3],
    ids=["identity", "reversed", "skewed", "tiny", "points", "rare_flag"],
)
def test_existing_score_keeps_its_ranking_and_is_calibrated(transform):
    rng = np.random.default_rng(0)
    latent = rng.normal(size=ROW_COUNT)
    is_case = rng.random(ROW_COUNT) < expit(1.5 * latent - 1)
    score = np.where(np.arange(ROW_COUNT) % 10 == 0, np.nan, transform(latent)).astype(np.float32)
    study = build_study({"score:CHA2DS2-VASc": score}, is_case)
    probability, test = fit_and_predict("score_cha2ds2_vasc", study)["probability"], study[2].test
    is_present = np.isfinite(score[test])
    raw_auroc, auroc = (roc_auc_score(is_case[test][is_present], x[is_present]) for x in (score[test], probability))
    assert auroc == pytest.approx(max(raw_auroc, 1 - raw_auroc), abs=1e-9)
    for rows, tolerance in ((is_present, 0.04), (~is_present, 0.1)):
        assert probability[rows].mean() == pytest.approx(is_case[test][rows].mean(), abs=tolerance)


def test_score_models_have_valid_distinct_names_and_the_scores_titles():
    names = "QRISK 3", "위험", "점수", "x" * 100
    schema = build_study({f"score:{name}": [0] for name in names}, np.zeros(1))[1].schema
    specs = get_study_specs(schema)
    assert next(iter(specs)) == "score_qrisk_3"
    assert [spec.to_metadata(schema)["title"] for spec in specs.values()] == [f"Existing score: {n}" for n in names]
    with pytest.raises(UserError, match="'a b' and 'A-B' would both be the model score_a_b"):
        get_study_specs(build_study({"score:a b": [0], "score:A-B": [0]}, np.zeros(1))[1].schema)


@pytest.mark.parametrize(
    ("model", "features", "message"),
    [
        ("age_sex", {"sex": [0, 1]}, "reads 'age', but the study has only: sex"),
        ("age_sex", {"age": [np.nan] * 2}, "no patient of the cohort has"),
        ("score_other", {"score:ours": [0, 1]}, "'other' among the study file's baseline_scores"),
        ("score_ours", {"score:ours": [np.nan] * 2}, "value of the baseline score 'ours'"),
    ],
)
def test_comparator_without_its_inputs_is_refused(model, features, message):
    with pytest.raises(UserError, match=message):
        fit_model(model, {}, *build_study(features, np.arange(2)), seed=0)
