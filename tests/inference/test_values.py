"""`predict` with age, sex, procedures and measurements, on a model whose formula is known."""

import shutil
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

import mehpan_ray
from benchmarks.runs import add_files, fit_final_model, save_model, write_run
from mehpan_ray.data.simulator.generate import simulate
from mehpan_ray.data.simulator.tables import write_tables
from mehpan_ray.errors import UserError
from mehpan_ray.inference.output_files import write_predictions
from mehpan_ray.inference.ranking import rank_codes
from mehpan_ray.models.explanation import Ablation
from mehpan_ray.models.linear_ablation import LinearAblation
from mehpan_ray.models.spec import ModelSpec
from mehpan_ray.run_layout import THRESHOLDS_JSON
from mehpan_ray.training.calibration import Calibration
from mehpan_ray.training.fit_inputs import Scores, TrainOutput
from mehpan_ray.training.threshold_table import ThresholdTable

AGE_WEIGHT, MALE_WEIGHT, SBP_WEIGHT, HBA1C_WEIGHT, PROCEDURE_WEIGHT = 0.05, 0.5, 0.04, 0.8, 0.9
PROCEDURE = "10194"


def get_latest_values(events, entry):
    """Return NaN for a patient with no such event, and 1 in a table with no values."""
    indices = np.flatnonzero((events.vocabulary == entry)[events.code])
    values = np.full(len(events.lengths), np.nan)
    values[np.searchsorted(events.offsets, indices, "right") - 1] = 1 if events.value is None else events.value[indices]
    return values


class FormulaScorer:
    def compute_scores(self, histories, vocabulary, rows, thread_count):
        features = histories.static_features
        terms = [AGE_WEIGHT * (features["age"] - 60), MALE_WEIGHT * features["sex"]]
        if histories.tables:
            terms += [
                SBP_WEIGHT * (get_latest_values(histories["measurements"], "sbp|mmHg") - 135),
                HBA1C_WEIGHT * ~np.isnan(get_latest_values(histories["measurements"], "hba1c|%")),
                PROCEDURE_WEIGHT * get_latest_values(histories["procedures"], PROCEDURE),
            ]
        logit = np.nansum(terms, axis=0, dtype=float)[rows]
        return Scores(logit, np.zeros((len(rows), 2)), np.zeros((len(rows), 0)))

    def compute_attention(self, histories, vocabulary, rows):
        return None

    def save(self):
        return {}, {}


def fit_formula(inputs):
    vocabulary = inputs.fit_vocabulary(inputs.train_rows)
    logit = FormulaScorer().compute_scores(inputs.histories, vocabulary, inputs.validation_rows, 1).logit
    return TrainOutput(FormulaScorer(), vocabulary, logit, [inputs.compute_validation_loss(logit)], len(logit))


FORMULA = ModelSpec(name="formula", title="Formula", fit=fit_formula, load=lambda saved: FormulaScorer())
DEMOGRAPHIC = replace(FORMULA, name="demographic", inputs=("age", "sex"))


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    simulation = simulate(1500, full=True)
    cohort = simulation.cohort()
    write_run(directory, simulation, splits=2, noise={"formula": 1, "demographic": 1})
    predictors = [fit_final_model(cohort, spec) for spec in (FORMULA, DEMOGRAPHIC)]
    for predictor in predictors:
        save_model(directory, predictor, cohort)
    return directory, cohort, predictors[0]


@pytest.fixture(scope="module")
def extract_template(tmp_path_factory):
    return write_tables(simulate(60, seed=1, full=True), tmp_path_factory.mktemp("new")).parent


@pytest.fixture
def extract(extract_template, tmp_path):
    return shutil.copytree(extract_template, tmp_path / "extract")


def predict(fitted, extract, model="formula", **options):
    return mehpan_ray.predict_risk(fitted[0], extract, model=model, plugins=[FORMULA, DEMOGRAPHIC], **options)


def edit_table(extract, table, edit):
    path = extract / f"{table}.parquet"
    edit(pd.read_parquet(path)).to_parquet(path, index=False)


def test_contributions_equal_formula_terms(fitted, extract):
    _, cohort, predictor = fitted
    predictions = predict(fitted, extract)
    assert "Warning" not in repr(predictions)
    events = predictions.events()
    groups = events.groupby(["code", "patient_id"])
    totals, values = groups.contribution.sum() / predictor.calibration.slope, groups.value.last()
    features = cohort.histories.static_features
    typical_sbp = np.nanmedian(get_latest_values(cohort.histories["measurements"], "sbp|mmHg"))
    np.testing.assert_allclose(totals["age"], AGE_WEIGHT * (values["age"] - np.median(features["age"])), atol=5e-3)
    np.testing.assert_allclose(totals["sex"], MALE_WEIGHT * (values["sex"] - np.median(features["sex"])), atol=1e-5)
    np.testing.assert_allclose(totals["sbp"], SBP_WEIGHT * (values["sbp"] - typical_sbp), atol=5e-3)
    np.testing.assert_allclose(totals["hba1c"], HBA1C_WEIGHT, atol=1e-5)  # most patients have none, so it is removed
    np.testing.assert_allclose(totals[PROCEDURE], PROCEDURE_WEIGHT, atol=1e-5)
    assert not totals.drop(["age", "sex", "sbp", "hba1c", PROCEDURE]).any()
    assert events.query("code == 'sbp'")[["table", "title", "unit"]].drop_duplicates().to_numpy().tolist() == [
        ["measurements", "Systolic blood pressure", "mmHg"]
    ]

    patient_id = values["sbp"].index[0]
    text = "".join(ElementTree.fromstring(predictions.timeline(patient_id)).itertext())
    assert f"Systolic blood pressure: {values['sbp'][patient_id]:.4g} mmHg" in text
    assert f"Age: {values['age'][patient_id]:.4g} years" in text


def test_events_file_is_independent_of_batch_size(fitted, extract, tmp_path, monkeypatch):
    expected = predict(fitted, extract).events()
    monkeypatch.setattr("mehpan_ray.inference.explainer._MAX_EVENTS_PER_BATCH", 2000)
    monkeypatch.setattr("mehpan_ray.models.explanation._MAX_EVENTS_PER_BATCH", 5000)
    write_predictions(fitted[0], extract, tmp_path / "scores.parquet", explain=True, model="formula", plugins=FORMULA)
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "scores.events.parquet"), expected, check_dtype=False)


def test_rank_codes_compares_high_and_low_values(fitted):
    _, cohort, predictor = fitted
    ranking = rank_codes(predictor, cohort.histories).set_index("code")
    slope = predictor.calibration.slope
    assert set(ranking.index[:5]) == {"age", "sex", "sbp", "hba1c", PROCEDURE}
    assert ranking.loc["sex", ["comparison", "contribution"]].tolist() == ["male", pytest.approx(slope * MALE_WEIGHT)]
    assert ranking.loc["hba1c", ["comparison", "contribution"]].tolist() == ["", pytest.approx(slope * HBA1C_WEIGHT)]
    age = cohort.histories.static_features["age"]
    is_older = age > float(ranking.comparison["age"].split()[1])
    expected = slope * AGE_WEIGHT * np.array([age[is_older].mean() - age[~is_older].mean(), age.std()])
    assert ranking.loc["age", ["contribution", "impact"]].tolist() == pytest.approx(expected, rel=1e-3)


def convert_sbp(rows, factor, unit):
    is_sbp = rows.code == "sbp"
    return rows.assign(value=rows.value.mask(is_sbp, rows.value * factor), unit=rows.unit.mask(is_sbp, unit))


@pytest.mark.parametrize(
    ("table", "edit", "message"),
    [
        ("patients", lambda rows: rows.drop(columns="birth_date"), "0 of 60 patients have a value of age.*birth_date"),
        ("patients", lambda rows: rows.drop(columns="sex"), "0 of 60 patients have a value of sex"),
        ("procedures", lambda rows: rows[:0], "0 of 60 patients have procedures"),
        ("measurements", lambda rows: rows[:0], "0 of 60 patients have measurements"),
        ("measurements", lambda rows: rows[rows.code != "sbp"], "0 of 60 patients have a value of sbp"),
        ("measurements", lambda rows: rows.assign(value=np.nan), "0 of 60 patients have a value of sbp"),
        ("measurements", lambda rows: convert_sbp(rows, 1, "furlongs"), "(?i)sbp have it only in furlongs.*: mmHg"),
        ("measurements", lambda rows: convert_sbp(rows, 0.6, "mmHg"), "median of sbp is below"),
    ],
)
def test_predict_rejects_missing_input_or_other_unit(fitted, extract, table, edit, message):
    edit_table(extract, table, edit)
    with pytest.raises(UserError, match=message):
        predict(fitted, extract)


def test_predict_accepts_convertible_unit_and_unused_input(fitted, extract):
    expected = predict(fitted, extract).patients.probability
    edit_table(extract, "measurements", lambda rows: convert_sbp(rows[rows.code != "bmi"], 0.133322, "kPa"))
    np.testing.assert_allclose(predict(fitted, extract).patients.probability, expected, atol=1e-4)


def test_predict_marks_each_patient_who_lacks_a_routine_input(fitted, extract):
    edit_table(extract, "patients", lambda rows: rows.assign(birth_date=rows.birth_date.mask(rows.index < 2)))
    edit_table(extract, "measurements", lambda rows: rows.query("patient_id != 'P0000002'"))
    predictions = predict(fitted, extract)
    assert predictions.patients.missing_inputs[:3].tolist() == ["age", "age, sbp", ""]
    assert "2 were scored without an input" in repr(predictions)


def test_model_with_no_table_needs_only_its_static_features(fitted, extract):
    for table in ("medications", "procedures", "measurements"):
        (extract / f"{table}.parquet").unlink()
    predictions = predict(fitted, extract, "demographic")
    assert predictions.patients.probability.count() == 60
    assert not predictions.patients.events.any()
    assert set(predictions.events().query("contribution != 0").code) == {"age", "sex"}
    assert b"Sex: " in predictions.timeline()
    assert set(rank_codes(predictions.predictor, fitted[1].histories).code) == {"age", "sex"}
    edit_table(extract, "diagnoses", lambda rows: rows.query("patient_id == 'P0000001'"))
    edit_table(extract, "patients", lambda rows: rows[:1].drop(columns="birth_date"))
    with pytest.raises(UserError, match="0 of 1 patients have a value of age"):
        predict(fitted, extract, "demographic")


def test_operating_point_sets_above_threshold(fitted, extract):
    directory, cohort, predictor = fitted
    with pytest.raises(UserError, match="cannot be applied to formula"):
        predict(fitted, extract, sensitivity=0.8)
    probability, is_case = predictor.predict(cohort.histories)["probability"], cohort.outcomes.is_case
    table = ThresholdTable.fit(probability, is_case, np.ones(len(is_case)))
    add_files(directory, {f"private/models/formula/{THRESHOLDS_JSON}": table.to_bytes()})
    for option, value, expected in [
        ("risk", 0.4, 0.4),
        ("sensitivity", 0.8, np.quantile(probability[is_case], 0.2)),
        ("top_fraction", 0.1, np.quantile(probability, 0.9)),
    ]:
        patients = predict(fitted, extract, **{option: value}).patients
        assert patients.attrs["threshold"] == pytest.approx(expected, abs=0.005)
        assert patients.attrs["operating_point"] == {option: value}
        assert patients.above_threshold.equals(patients.probability >= patients.attrs["threshold"])


def test_linear_ablation_equals_rescoring(fitted):
    predictor = fit_final_model(fitted[1], "logistic", logistic_lasso=0)
    predictor = replace(predictor, recalibration=Calibration(0.7, 0.2))
    histories = simulate(30, seed=2, full=True).cohort().histories
    typical_values = {"sbp|mmHg": 135.0}
    fast = predictor.create_ablation(histories, typical_values, 1)
    plain = Ablation(predictor.compute_logit, histories, typical_values)
    assert isinstance(fast, LinearAblation)
    for table in predictor.table_names:
        expected = plain.compute_event_contributions(table, None)
        assert np.abs(expected).max() > 0.01
        np.testing.assert_allclose(fast.compute_event_contributions(table, None), expected, atol=1e-5)
    for name, expected in plain.compute_static_contributions().items():
        np.testing.assert_allclose(fast.compute_static_contributions()[name], expected, atol=1e-5)
