"""Procedures, measurements, age, sex and scores, from tables to a fitted model, reveal no future or test patient."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from mehpan_ray.data.load import load_cohort
from mehpan_ray.data.packed import Fold
from mehpan_ray.models.fit import fit_model

PATIENT_COUNT = 3000
DAY = np.timedelta64(1, "D")
FOLD = Fold(
    train=np.arange(900),
    validation=np.arange(900, 1200),
    test=np.arange(1200, PATIENT_COUNT),
    weight=np.ones(PATIENT_COUNT, np.float32),
)
PATIENT_IDS = np.char.mod("P%04d", np.arange(PATIENT_COUNT))
ENTRY_DATES = np.datetime64("2010-01-01") + np.arange(PATIENT_COUNT) % 700 * DAY
INDEX_DATES = ENTRY_DATES + 365 * DAY
IS_CASE = np.random.default_rng(0).random(PATIENT_COUNT) < 0.4
SETTINGS = {"baseline_scores": ["risk"], "max_events": 6, "cohort": {"horizon_days": 730, "data_end": "2016-01-01"}}


def build_rows(patient, dates, **columns):
    return pd.DataFrame({"patient_id": PATIENT_IDS[patient], "date": dates, **columns})


def generate_noise_tables(seed):
    """No row up to the index date depends on the outcome."""
    rng = np.random.default_rng(seed)
    everyone = np.arange(PATIENT_COUNT)
    cases = everyone[IS_CASE]

    def draw_rows(codes, **columns):
        patient = rng.integers(PATIENT_COUNT, size=5 * PATIENT_COUNT)
        dates = INDEX_DATES[patient] - rng.integers(400, size=len(patient)) * DAY
        return build_rows(patient, dates, code=rng.choice(codes, len(patient)), **columns)

    return {
        "diagnoses": pd.concat(
            [
                build_rows(everyone, ENTRY_DATES, code="I10"),
                build_rows(cases, INDEX_DATES[cases] + 20 * DAY, code="I21"),
            ]
        ),
        "procedures": draw_rows(["93000", "93306", "80061"]),
        "measurements": draw_rows(["sbp", "glucose", "lab", "risk"], value=rng.uniform(80, 180, 5 * PATIENT_COUNT)),
        "patients": pd.DataFrame(
            {
                "patient_id": PATIENT_IDS,
                "birth_date": ENTRY_DATES - rng.integers(15_000, 30_000, PATIENT_COUNT) * DAY,
                "sex": rng.choice(["F", "M"], PATIENT_COUNT),
                "observed_until": np.datetime64("2016-01-01"),
            }
        ),
    }


def add_future_rows(tables):
    """Give each case rows that are dated, or that became known, after the index date."""
    cases = np.flatnonzero(IS_CASE)
    before, after = INDEX_DATES[cases] - 2 * DAY, INDEX_DATES[cases] + DAY
    procedures = [build_rows(cases, after, code="92928"), build_rows(cases, before, code="93000", discharge_date=after)]
    measurements = [
        *(build_rows(cases, after + days * DAY, code="sbp", value=220.0) for days in range(7)),
        build_rows(cases, after, code="risk", value=500.0),
        build_rows(cases, after, code="lab", value=-5.0, unit="g/L"),
        build_rows(cases, before, code="troponin", value=900.0, result_date=after),
    ]
    return tables | {
        "procedures": pd.concat([tables["procedures"], *procedures]),
        "measurements": pd.concat([tables["measurements"], *measurements]),
    }


def load_tables(tables):
    cohort = load_cohort(tables | SETTINGS)
    np.testing.assert_array_equal(cohort.outcomes.is_case, IS_CASE)
    return cohort


def fit_predictor(model, cohort):
    return fit_model(model, {}, cohort.histories, cohort.outcomes, FOLD, seed=0).predictor


@pytest.fixture(scope="module")
def cohort():
    return load_tables(add_future_rows(generate_noise_tables(1)))


@pytest.fixture(scope="module")
def changed_cohort():
    """The test patients have other rows, codes, units, magnitudes, ages and sexes."""
    tables = add_future_rows(generate_noise_tables(1))
    other_tables = generate_noise_tables(2)
    other = other_tables["measurements"]
    other_tables["measurements"] = pd.concat(
        [other.assign(value=other["value"] / 20), other.assign(code="lab", unit="g/L")]
    )
    other_tables["procedures"]["code"] += "0"
    first_test_id = PATIENT_IDS[FOLD.test[0]]
    return load_tables(
        {
            name: pd.concat([table[table["patient_id"] < first_test_id], other[other["patient_id"] >= first_test_id]])
            for (name, table), other in zip(tables.items(), other_tables.values(), strict=True)
        }
    )


def test_future_rows_change_no_input(cohort):
    assert cohort.histories.input_names[2:] == ("procedures", "measurements", "age", "sex", "score:risk")
    assert cohort.fingerprint == load_tables(generate_noise_tables(1)).fingerprint


@pytest.mark.parametrize("model", ["logistic", "lightgbm"])
def test_noise_scores_one_half_and_test_patients_change_no_weight(model, cohort, changed_cohort):
    predictor = fit_predictor(model, cohort)
    assert {"procedures", "measurements", "age", "sex"} <= set(predictor.input_names)
    probability = predictor.predict(cohort.histories)["probability"]
    assert roc_auc_score(IS_CASE[FOLD.test], probability[FOLD.test]) == pytest.approx(0.5, abs=0.045)
    changed = fit_predictor(model, changed_cohort)
    np.testing.assert_array_equal(changed.predict(cohort.histories)["probability"], probability)
    np.testing.assert_array_equal(
        changed.predict(changed_cohort.histories, FOLD.train)["probability"], probability[FOLD.train]
    )


def test_rows_of_the_future_would_be_learned_if_they_were_inputs():
    """The control of the tests above: the same rows, known a month earlier, separate cases from controls."""
    tables = add_future_rows(generate_noise_tables(1))
    measurements = tables["measurements"].drop(columns="result_date")
    leaking = load_tables(
        tables | {"measurements": measurements.assign(date=measurements["date"] - 30 * DAY).query("unit.isna()")}
    )
    probability = fit_predictor("logistic", leaking).predict(leaking.histories, FOLD.test)["probability"]
    assert roc_auc_score(IS_CASE[FOLD.test], probability) > 0.9


def test_presence_and_timing_of_records_score_one_half(cohort):
    for name in ("procedures", "measurements"):
        events = cohort.histories[name]
        patient = np.repeat(np.arange(PATIENT_COUNT), events.lengths)
        newest_days = np.full(PATIENT_COUNT, 10_000)
        np.minimum.at(newest_days, patient, events.days)
        counts = [np.bincount(patient, events.code == code, PATIENT_COUNT) for code in range(len(events.vocabulary))]
        for feature in (newest_days, events.lengths, *counts):
            assert roc_auc_score(IS_CASE, feature) == pytest.approx(0.5, abs=0.035)
