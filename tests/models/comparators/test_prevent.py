from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit

from mehpan_ray.data.packed import Histories
from mehpan_ray.errors import UserError
from mehpan_ray.models.comparators import risk_factors
from mehpan_ray.models.comparators.prevent_equations import RiskFactors, compute_egfr, compute_prevent_logit
from mehpan_ray.models.fit import fit_model
from mehpan_ray.models.predictor import Predictor
from tests.models.comparators.cohorts import build_events, build_study

# The worked example of Khan et al. (2024): a woman of 50 with treated hypertension.
WOMAN = dict.fromkeys(RiskFactors._fields, 0) | {
    "age": 50,
    "sbp": 160,
    "total_cholesterol": 240,
    "hdl": 55,
    "egfr": 90,
    "bmi": 35,
    "antihypertensive": 1,
}
DIABETIC = {"total_cholesterol": 200, "hdl": 45, "diabetes": 1}  # the example of the R package preventr


def compute_logit(equation="total_cvd", **changes):
    factors = {name: np.atleast_1d(value).astype(float) for name, value in (WOMAN | changes).items()}
    return compute_prevent_logit(RiskFactors(*np.broadcast_arrays(*factors.values())), equation)


@pytest.mark.parametrize(
    ("changes", "expected_percentages"),
    [
        ({}, {"total_cvd": 5.4, "ascvd": 3.6, "heart_failure": 2.5}),
        ({"smoking": 1}, {"ascvd": 6.0, "heart_failure": 4.7}),
        (DIABETIC, {"total_cvd": 14.7, "ascvd": 9.2, "heart_failure": 8.1}),
        (DIABETIC | {"male": 1}, {"total_cvd": 16.3, "ascvd": 10.2, "heart_failure": 10.6}),
    ],
)
def test_equations_give_published_risks(changes, expected_percentages):
    for equation, expected in expected_percentages.items():
        assert 100 * expit(compute_logit(equation, **changes)) == pytest.approx([expected], abs=0.05)


def test_measurements_are_clipped_and_age_is_extrapolated():
    assert compute_logit(sbp=260, egfr=3) == compute_logit(sbp=200, egfr=15)
    assert compute_logit(age=89, diabetes=1) - compute_logit(age=79, diabetes=1) == pytest.approx(0.7939329)


def test_egfr_matches_ckd_epi_2021():
    egfr = compute_egfr(np.array([1.0, 1.0, 0.6]), np.array([50, 50, 30]), np.array([1, 0, 0]))
    assert egfr.round().tolist() == [92, 69, 124]


@pytest.mark.parametrize(
    ("pattern", "matches", "others"),
    [
        (risk_factors.DIABETES, "E11 E1165 250 25000 44054006", "E15 O2441 e8490 250171008 15777000"),
        (risk_factors.CURRENT_SMOKING, "F17 F17210 3051 Z720", "305 3050 Z87891"),
        (
            risk_factors.ANTIHYPERTENSIVE,
            "C09AA05 C03 ACE DIUR_THZ LISINOPRIL LISINOPRIL-HCTZ METOPROLOL AMLODIPINE LOSARTAN BETA-BLOCKER",
            "C01AA05 C10AA05 ACETAMINOPHEN PRILOSEC PRILOCAINE TIMOLOL BETAMETHASONE",
        ),
        (risk_factors.STATIN, "C10AA05 STATIN ATORVASTATIN", "C10AB05 NYSTATIN SOMATOSTATIN IMIPENEM-CILASTATIN"),
    ],
)
def test_patterns_match_only_their_codes(pattern, matches, others):
    assert [code for code in f"{matches} {others}".split() if pattern.fullmatch(code)] == matches.split()


def test_risk_factors_are_the_latest():
    smoking = [[("F17210", 900, 0), ("Z87891", 10, 0)], [], [("v1582", 900, 0), ("3051", 10, 0)], [("F17211", 0, 0)]]
    assert risk_factors.find_current_smoking(build_events(smoking)).tolist() == [False, False, True, False]
    drugs = build_events([[("STATIN", 500, 30)], [("STATIN", 500, 200)], [("ACE", 0, 0)]])
    assert risk_factors.find_current_use(drugs, risk_factors.STATIN).tolist() == [False, True, False]
    values = [[("a", 90, 1), ("a", 9, 2), ("a", 9, 4), ("a", 1, np.nan), ("b", 0, 7)], [], [("a", 5, 6)]]
    np.testing.assert_array_equal(risk_factors.find_latest_values(build_events(values), "a"), [3, np.nan, 6])


def generate_study(row_count=400, hdl_entry="hdl|mg/dL"):
    """Return a study whose every fourth patient lacks a blood pressure, and those patients' PREVENT logits."""
    rng = np.random.default_rng(0)
    age, male, diabetes = rng.integers(35, 79, row_count), *rng.integers(2, size=(2, row_count))
    sbp = np.where(np.arange(row_count) % 4 == 0, np.nan, rng.integers(100, 190, row_count))
    shared = [("total_cholesterol|mg/dL", 3, 240), (hdl_entry, 3, 55), ("creatinine|mg/dL", 3, 1.5)]
    logit = compute_logit(
        age=age,
        male=male,
        diabetes=diabetes,
        sbp=np.nan_to_num(sbp, nan=np.nanmedian(sbp[: row_count // 2]).round()),
        egfr=compute_egfr(np.full(row_count, 1.5), age, male),
    )
    study = build_study(
        {"age": age, "sex": male},
        rng.random(row_count) < expit(logit),
        diagnoses=[[("E119" if has_diabetes else "I10", 30, 0)] for has_diabetes in diabetes],
        medications=[[("RAMIPRIL", 30, 28)]] * row_count,
        measurements=[[*shared, ("sbp|mmHg", 3, value)] for value in sbp],
    )
    return study, logit


def test_fitted_model_is_an_increasing_affine_map_of_the_equation():
    study, expected_logit = generate_study()
    predictor = Predictor.from_files(fit_model("prevent", {}, *study, seed=0).predictor.to_files())
    equation = predictor.get_equation()
    [term] = equation.terms
    assert term.coefficient > 0.5
    actual = predictor.compute_logit(study[0], np.arange(400))
    np.testing.assert_allclose(actual, equation.intercept + term.coefficient * expected_logit, atol=1e-6)


def test_imputation_ignores_test_patients():
    (histories, outcomes, fold), _ = generate_study()
    events = histories["measurements"]
    value = events.value.copy()
    value[events.get_event_indices(fold.test)] = 200
    changed = Histories(
        histories.static_features, **histories.events_by_table | {"measurements": replace(events, value=value)}
    )
    first, second = (fit_model("prevent", {}, data, outcomes, fold, seed=0).predictor for data in (histories, changed))
    assert first.to_files() == second.to_files()


def test_missing_measurement_is_named():
    study, _ = generate_study(hdl_entry="OTHER")
    with pytest.raises(UserError, match=r"under 25% of the cohort has: the measurement hdl\.$"):
        fit_model("prevent", {}, *study, seed=0)
