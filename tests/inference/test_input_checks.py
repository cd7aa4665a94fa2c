import math
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import mehpan_ray
from benchmarks.runs import fit_final_model
from mehpan_ray.data import cache
from mehpan_ray.data.load import load_cohort
from mehpan_ray.data.packed import Events, Histories
from mehpan_ray.data.simulator.generate import simulate
from mehpan_ray.data.simulator.tables import write_tables
from mehpan_ray.errors import UserError
from mehpan_ray.inference.input_checks import find_mismatches
from mehpan_ray.inference.profile import build_profile, measure_presence, measure_statistics
from mehpan_ray.inference.saved_models import load_predictor
from mehpan_ray.inference.stored_profile import load_profile
from tests.stored_runs import DATA, extract_released_run


@pytest.fixture(scope="module")
def extract_template(tmp_path_factory):
    return write_tables(simulate(60, seed=1), tmp_path_factory.mktemp("new")).parent


@pytest.fixture
def extract(extract_template, tmp_path):
    return shutil.copytree(extract_template, tmp_path / "extract")


@pytest.fixture
def full_reliance(monkeypatch):
    """The simulated risk does not depend on a drug's type, so a fitted model need not rely on it."""
    monkeypatch.setattr("mehpan_ray.inference.profile.MIN_RELIANCE", 0)


def edit_table(extract, table, edit):
    path = extract / f"{table}.parquet"
    edit(pd.read_parquet(path)).to_parquet(path, index=False)


@pytest.mark.parametrize(
    ("table", "edit", "message"),
    [
        ("medications", lambda rows: rows[:0], "0 of 60 patients have medications, against 9[89]%"),
        ("medications", lambda rows: rows[rows.patient_id <= "P0000020"], r"(19|20) of 60 patients have medications"),
        ("medications", lambda rows: rows.drop(columns="type"), "0 of .. patients with medications have a `type`"),
        ("medications", lambda rows: rows.drop(columns="period"), "medications have a `period`"),
        ("medications", lambda rows: rows.assign(code="x" + rows.code), "medications have a code that the model knows"),
        ("medications", lambda rows: rows.assign(period=rows.period * 24), "`period` in days is above"),
        ("medications", lambda rows: rows.assign(period=rows.period / 30), "`period` in days is below"),
        ("medications", lambda rows: rows.drop_duplicates("patient_id"), "number of medications is below"),
        ("diagnoses", lambda rows: rows.drop(columns="kind"), "diagnoses have a `kind`"),
    ],
)
@pytest.mark.usefixtures("full_reliance")
def test_predict_rejects_missing_or_out_of_range_input(saved_run, extract, table, edit, message):
    edit_table(extract, table, edit)
    with pytest.raises(UserError, match=message):
        mehpan_ray.predict_risk(saved_run.directory, extract)


def test_skip_input_checks_warns_and_marks_scores(saved_run, extract):
    edit_table(extract, "medications", lambda rows: rows[:0])
    predictions = mehpan_ray.predict_risk(saved_run.directory, extract, skip_input_checks=True)
    assert "Warning: 0 of 60 patients have medications" in repr(predictions)
    assert predictions.patients.attrs["marks"] == ["simulated", "mismatched inputs"]


def test_predict_accepts_few_patients_without_medications(saved_run, extract):
    edit_table(extract, "medications", lambda rows: rows[rows.patient_id > "P0000005"])
    together = mehpan_ray.predict_risk(saved_run.directory, extract)
    for table in ("diagnoses", "medications", "patients"):
        edit_table(extract, table, lambda rows: rows[rows.patient_id == "P0000001"])
    alone = mehpan_ray.predict_risk(saved_run.directory, extract)
    assert alone.patients.probability.item() == pytest.approx(together.patients.probability[0], abs=1e-6)
    assert "Warning" not in repr(together) + repr(alone)


@pytest.mark.usefixtures("full_reliance")
def test_predict_rejects_single_patient_only_for_missing_column(saved_run, extract):
    for table in ("diagnoses", "medications", "patients"):
        edit_table(extract, table, lambda rows: rows[rows.patient_id == "P0000001"])
    edit_table(extract, "medications", lambda rows: rows.assign(period=rows.period * 24))
    assert "Warning: The median medication `period`" in repr(mehpan_ray.predict_risk(saved_run.directory, extract))
    edit_table(extract, "medications", lambda rows: rows.drop(columns="type"))
    with pytest.raises(UserError, match="0 of 1 patients with medications have a `type`"):
        mehpan_ray.predict_risk(saved_run.directory, extract)


def test_find_mismatches_skips_input_without_reliance(saved_run):
    predictor = fit_final_model(saved_run.cohort, "record_length")
    histories = saved_run.cohort.histories
    tables = predictor.table_names
    profile = build_profile(predictor, histories, np.arange(100), saved_run.cohort.study)
    presence = measure_presence(predictor, histories)
    statistics = measure_statistics(histories)
    assert find_mismatches(profile, tables, presence.assign(**{"medications.type": 0}), statistics) == []
    [mismatch] = find_mismatches(profile, tables, presence, statistics.assign(history_days=0))
    assert mismatch.is_conclusive
    assert "length of history in days is below" in mismatch.message


def test_predict_rejects_as_of_months_after_last_record(saved_run, tmp_path):
    extract = shutil.copytree(saved_run.study_file.parent, tmp_path / "extract")
    for table in ("diagnoses", "medications"):
        edit_table(extract, table, lambda rows: rows[rows.patient_id <= "P0000060"])
        edit_table(extract, table, lambda rows: rows[rows.date.astype(str) <= saved_run.index_date])
    with pytest.raises(UserError, match="from the last record to --as-of is above"):
        mehpan_ray.predict_risk(saved_run.directory, extract, model="logistic", as_of="2016-03-01")


def test_measure_statistics_matches_worked_example():
    def create_events(offsets, days, periods):
        zeros = np.zeros(len(days), int)
        columns = {"offsets": np.array(offsets), "days": np.array(days), "duration": np.log1p(periods)}
        return Events(code=zeros, kind=zeros, vocabulary=np.array(["A"]), **columns)

    histories = Histories(
        diagnoses=create_events([0, 2, 3, 3], [400, 20, 7], [0, 0, 0]),
        medications=create_events([0, 3, 3, 3], [90, 60, 5], [3, 0, 8]),
    )
    expected = {
        "diagnoses": [2, 1, math.nan],
        "medications": [3, math.nan, math.nan],
        "medications.period": [math.sqrt(4 * 9) - 1, math.nan, math.nan],
        "history_days": [400, 7, math.nan],
        "inactive_days": [5, 7, math.nan],
    }
    pd.testing.assert_frame_equal(measure_statistics(histories), pd.DataFrame(expected))


def test_predict_checks_released_run_against_event_counts(extract, tmp_path):
    run = extract_released_run(tmp_path)
    assert "no full input profile" in repr(mehpan_ray.predict_risk(run, extract))
    edit_table(extract, "medications", lambda rows: rows[:0])
    with pytest.raises(UserError, match="0 of 60 patients have medications, against 99%"):
        mehpan_ray.predict_risk(run, extract)


def test_predict_scores_released_model_without_cohort_table(extract, tmp_path):
    run = extract_released_run(tmp_path)
    (run / "private/cohort.parquet").unlink()
    assert mehpan_ray.predict_risk(run, extract).patients.probability.count() == 60


def test_load_profile_derives_full_profile_from_cache(upgraded_run_template, tmp_path):
    results = mehpan_ray.load_results(extract_released_run(tmp_path))
    directory = results.directory / "private/cache"
    directory.mkdir()
    fingerprint = results.run["cohort"]["fingerprint"]
    cache.save(directory, "another release", replace(load_cohort(DATA), fingerprint=fingerprint))
    expected = (upgraded_run_template / "private/models/logistic/profile.json").read_bytes()
    assert load_profile(results, load_predictor(results, "logistic")).to_bytes() == expected
