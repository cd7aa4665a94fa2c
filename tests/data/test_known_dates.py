"""Patients whose records differ only after the index date, 2011-01-01, get the same inputs."""

from datetime import date

import numpy as np
import pytest

from mehpan_ray.data.load import load_cohort
from mehpan_ray.data.unlabelled import load_unlabelled
from tests.data.extracts import decode_cohort, decode_events, get_load_error_message, write_extract
from tests.data.populations import END, ENTRY, ONSET, load_files, make_files, make_rows, to_csv

START = "2010-12-02"  # 30 days before the index date
ROWS = make_rows({patient: [(END, "J45")] for patient in "123"})
PLAIN_COLUMNS = "patient_id,date,code,"
OMOP_COLUMNS = "person_id,drug_exposure_start_date,drug_concept_id,"


@pytest.mark.parametrize(
    ("layout", "name", "header", "ends"),
    [
        ("tables", "medications", PLAIN_COLUMNS + "period", [7, 926, 2951]),
        ("tables", "medications", PLAIN_COLUMNS + "period", [7, 926, None]),
        ("tables", "medications", PLAIN_COLUMNS + "period", [7, 926, -40512]),
        ("tables", "medications", PLAIN_COLUMNS + "stop", ["2010-12-09", ONSET, "1900-01-01"]),
        ("omop", "drug_exposure", OMOP_COLUMNS + "days_supply", [7, 926, None]),
        ("omop", "drug_exposure", OMOP_COLUMNS + "drug_exposure_end_date", ["2010-12-09", ONSET, None]),
        ("mimic", "prescriptions", "subject_id,starttime,drug,stoptime", ["2010-12-09", ONSET, None]),
        ("synthea", "medications", "PATIENT,START,CODE,STOP", ["2010-12-09", ONSET, None]),
    ],
)
def test_later_stop_equals_no_stop(layout, name, header, ends, tmp_path):
    drugs = to_csv(header, [(patient, START, 11, end) for patient, end in zip("123", ends, strict=True)])
    actual = decode_cohort(load_files(tmp_path, make_files(layout, ROWS) | {f"{name}.csv": drugs}))
    assert [actual[patient][2] for patient in "123"] == [[(START, "11", "unknown", days)] for days in (7, 30, 30)]


def test_only_predict_keeps_untruncated_periods_for_released_model(tmp_path):
    drugs = to_csv(PLAIN_COLUMNS + "period", [("1", START, "A", 9000), ("1", START, "B", None)])
    write_extract(tmp_path, make_files("tables", ROWS) | {"medications.csv": drugs})
    released_study = {"cohort": {}}
    scored = load_unlabelled(tmp_path, released_study)
    periods = [row[3] for row in decode_events(scored.histories["medications"], 0, scored.as_of[0], drugs=True)]
    assert periods == pytest.approx([9000, 0], abs=0.1)
    assert [row[3] for row in decode_cohort(load_cohort(tmp_path, saved_study=released_study))["1"][2]] == [30, 30]
    assert "truncates_inputs" in get_load_error_message(write_extract(tmp_path, {}, "truncates_inputs: false"))


@pytest.mark.parametrize("layout", ["tables", "omop"])
def test_diagnosis_input_is_dated_at_discharge(layout, tmp_path):
    stays = [
        ("1", ENTRY, "I10", None),
        ("1", "2010-06-01", "E11", "2010-06-09"),
        ("1", "2010-07-01", "J45", "2099-12-31"),
        ("1", "2010-12-30", "R57.0", "2011-01-02"),
        ("1", "2015-12-30", "I21.9", "2016-03-01"),  # the onset is within the horizon
        ("1", END, "J45", None),
        ("2", ENTRY, "I10", "2010-01-11"),
        ("2", END, "J45", None),
    ]
    files = {"diagnoses.csv": to_csv(PLAIN_COLUMNS + "discharge_date", stays)}
    if layout == "omop":
        header = "person_id,condition_start_date,condition_source_value,condition_concept_id,visit_occurrence_id"
        visits = [(index, 9201, stay[3]) for index, stay in enumerate(stays)]
        files = {
            "condition_occurrence.csv": to_csv(header, [(*stay[:3], 0, index) for index, stay in enumerate(stays)]),
            "visit_occurrence.csv": to_csv("visit_occurrence_id,visit_concept_id,visit_end_date", visits),
        }
    cohort = load_files(tmp_path, files)
    label, diagnoses, _ = decode_cohort(cohort)["1"]
    assert label == "cardiovascular"
    assert [row[:2] for row in diagnoses] == [(ENTRY, "I10"), ("2010-06-09", "E11"), ("2010-07-01", "J45")]
    assert cohort.index_date.astype(str).tolist() == ["2011-01-01", "2011-01-11"]


@pytest.mark.parametrize(
    ("column", "stopped", "not_stopped"), [("period", 926, 0), ("period", 926, -1), ("stop", ONSET, START)]
)
def test_zero_period_beside_later_stops_is_ongoing(column, stopped, not_stopped, tmp_path):
    patients = [str(index) for index in range(100, 130)]
    drugs = [(patient, START, "A", stopped if int(patient) % 2 else not_stopped) for patient in patients]
    files = make_files("tables", make_rows({patient: [(END, "J45")] for patient in patients}))
    drugs += [(patient, ENTRY, "vaccine", ENTRY if column == "stop" else not_stopped) for patient in patients[:12]]
    drugs.append((patients[0], ENTRY, "rare", ENTRY if column == "stop" else not_stopped))
    files["medications.csv"] = to_csv(PLAIN_COLUMNS + column, drugs)
    cohort = load_files(tmp_path, files)
    periods = {(code, days) for _, _, rows in decode_cohort(cohort).values() for _, code, _, days in rows}
    assert periods == {("A", 30), ("VACCINE", 0), ("RARE", 365)}
    assert "zero_period: same_day" in cohort.ingestion_report.notes[0]
    scored = load_unlabelled(tmp_path, cohort.study, as_of=date(2011, 1, 1))
    np.testing.assert_equal(vars(scored.histories["medications"]), vars(cohort.histories["medications"]))
    declared = decode_cohort(load_files(tmp_path, {}, "zero_period: same_day"))
    assert [declared[patient][2][-1][3] for patient in patients] == [0, 30] * 15


@pytest.mark.parametrize("periods", [(0, 90), (0, 926, None)], ids=["days of supply", "empty means not stopped"])
def test_unambiguous_zero_period_is_kept(periods, tmp_path):
    drugs = [(str(index), START, "A", periods[index % len(periods)]) for index in range(36)]
    files = make_files("tables", make_rows({row[0]: [(END, "J45")] for row in drugs}))
    actual = decode_cohort(load_files(tmp_path, files | {"medications.csv": to_csv(PLAIN_COLUMNS + "period", drugs)}))
    assert [actual[patient][2][0][3] for patient in "01"] == [0, 30]
    assert decode_cohort(load_files(tmp_path, {}, "zero_period: ongoing"))["0"][2][0][3] == 30
    assert decode_cohort(load_files(tmp_path, {}, "zero_period: ongoing\nsingle_dose_codes: [a]"))["0"][2][0][3] == 0
