"""Which inputs a study has, its static features and groups, and what a saved or resumed run reads."""

from datetime import date

import numpy as np
import pytest

from mehpan_ray.data.load import load_cohort
from mehpan_ray.data.unlabelled import load_unlabelled
from tests.data.extracts import PLAIN, decode_events, decode_measurements, get_load_error_message, write_extract

FULL = PLAIN | {
    "procedures.csv": """\
        patient_id,date,code,kind,discharge_date
        00712,2010-05-01,88.72,inpatient,2010-05-04
        00712,2010-05-02,,inpatient,
        00712,2010-06-01,0.66,,
        00712,2010-07-01,36.10,,
        00712,2011-01-14,36.06,inpatient,2011-01-20
        """,
    "measurements.csv": """\
        patient_id,date,code,value
        00712,2010-06-01,qrisk,9
        00712,2011-01-01,qrisk,10
        00712,2011-01-01,qrisk,12
        00712,2011-01-02,qrisk,not done
        00712,2011-01-16,qrisk,50
        00712,2011-01-15,sbp,130
        """,
    "patients.csv": """\
        patient_id,observed_from,observed_until,birth_date,sex,Site Name,our_score,notes
        00712,2009-01-01,2010-12-31,1950-01-15,F,north,0.1,a
        00712,2011-01-01,2011-12-31,1950-01-15,F,south,"0,2",b
        00712,2012-01-01,2018-12-31,1950-01-15,F,east,0.9,c
        90210,,2018-06-30,1900-01-01,,,NA,d
        """,
}
STUDY = "subgroups: [site_name]\nbaseline_scores: [our_score, QRISK]\n"
ALL_INPUTS = ["diagnoses", "medications", "procedures", "measurements", "age", "sex"]


@pytest.fixture(scope="module")
def extract(tmp_path_factory):
    return write_extract(tmp_path_factory.mktemp("full"), FULL, STUDY)


@pytest.fixture(scope="module")
def cohort(extract, tmp_path_factory):
    """Read back from the cache."""
    cache = tmp_path_factory.mktemp("cache")
    load_cohort(extract, cache=cache, group_columns=["sex"])
    return load_cohort(extract, cache=cache, group_columns=["sex"])


def test_every_input_is_read_as_known_on_the_index_date(cohort):
    assert cohort.from_cache
    assert cohort.study["inputs"] == list(cohort.schema.default_inputs) == ALL_INPUTS
    assert decode_events(cohort.histories["procedures"], 0, cohort.index_date[0]) == [
        ("2010-05-04", "8872", "inpatient"),
        ("2010-06-01", "0066", "unknown"),
        ("2010-07-01", "3610", "unknown"),
    ]
    assert cohort.ingestion_report.tables["procedures"] == {
        "read": 5,
        "no code": 1,
        "after the index date": 1,
        "used": 3,
    }
    assert decode_measurements(cohort.histories) == [(0, "sbp|mmHg", 130, "exact")]
    expected = {"age": 61, "sex": 0, "score:our_score": 0.2, "score:QRISK": 11}
    assert cohort.schema.static_features == tuple(expected)
    for name, value in expected.items():
        np.testing.assert_allclose(cohort.histories.static_features[name], [value, np.nan], rtol=1e-4)
    groups = {name: values.tolist() for name, values in cohort.groups.items()}
    assert groups == {"site_name": ["south", ""], "sex": ["F", ""]}


def test_inputs_leaves_out_tables_and_keeps_the_patients(cohort, tmp_path):
    narrow = load_cohort(write_extract(tmp_path, FULL | {"labs.csv": "a,b"}, "inputs: [sex, Diagnoses]"))
    assert narrow.histories.input_names == ("diagnoses", "medications", "sex")
    assert not len(narrow.histories["medications"].code)
    assert narrow.flow == cohort.flow
    assert narrow.ingestion_report.tables["measurements"] == {"read": 6, "not among the study's inputs": 6}
    assert "files: {measurements: [labs.csv]}" in narrow.ingestion_report.notes[0]
    assert load_cohort(write_extract(tmp_path, {}, ""), saved_study=narrow.study).fingerprint == narrow.fingerprint


def test_saved_run_gets_its_inputs_from_any_extract(cohort, extract, tmp_path):
    scored = load_unlabelled(extract, cohort.study, as_of=date(2011, 1, 15)).histories
    assert decode_measurements(scored) == decode_measurements(cohort.histories)
    for name, values in cohort.histories.static_features.items():
        np.testing.assert_array_equal(scored.static_features[name], values)
    bare = load_unlabelled(write_extract(tmp_path, PLAIN | {"patients.csv": None}), cohort.study)
    assert bare.histories.input_names == cohort.histories.input_names
    assert len(bare.histories["measurements"].value) == 0
    assert np.isnan(list(bare.histories.static_features.values())).all()
    assert "lacks: procedures, measurements, age, sex." in " ".join(bare.ingestion_report.notes)


def test_run_of_an_earlier_release_reads_no_newer_table(tmp_path):
    released = load_cohort(write_extract(tmp_path, PLAIN, "input_revision: 2"))
    assert "inputs" not in released.study
    write_extract(tmp_path, {"procedures.csv": FULL["procedures.csv"], "measurements.csv": "another,table\n1,2"}, "")
    for actual in (
        load_cohort(tmp_path, resumed_study=released.study),
        load_cohort(tmp_path, saved_study=released.study),
    ):
        assert (actual.fingerprint, actual.flow) == (released.fingerprint, released.flow)
        assert (actual.study.keys(), actual.study["input_revision"]) == (released.study.keys(), 2)
        assert actual.histories.input_names == ("diagnoses", "medications")


@pytest.mark.parametrize(
    ("study", "message"),
    [
        ("inputs: [labs]", "list one or more of diagnoses, medications, procedures"),
        ("inputs: [measurements]", "has no usable measurements. It has diagnoses, medications, age, sex."),
        (
            "subgroups: [site]",
            "No column site to group patients by. The columns of the patients' table are patient_id, obs",
        ),
        ("baseline_scores: [qrisk]", "qrisk is no measurement's code and no column. The columns of"),
        ("baseline_scores: [sex]", "the column sex of `patients` has no numbers"),
    ],
)
def test_missing_input_is_refused(study, message, tmp_path):
    assert message in get_load_error_message(write_extract(tmp_path, PLAIN, study))


def test_case_control_inputs_end_before_the_outcome_is_investigated(tmp_path):
    measurements = "patient_id,date,code,value\n00712,2012-04-24,sbp,130\n00712,2012-05-23,troponin,900\n"
    cohort = load_cohort(
        write_extract(tmp_path, PLAIN | {"measurements.csv": measurements}, "cohort: {design: case_control}")
    )
    assert decode_measurements(cohort.histories) == [(30, "sbp|mmHg", 130, "exact")]
    scored = load_unlabelled(write_extract(tmp_path, {}, ""), cohort.study, as_of=date(2012, 5, 24))
    assert decode_measurements(scored.histories) == decode_measurements(cohort.histories)


def test_undated_label_does_not_reach_later_measurements(tmp_path):
    files = PLAIN | {
        "diagnoses.csv": "patient_id,date,code\n00712,2010-06-01,I10\n90210,2010-06-01,I10",
        "labels.csv": "patient_id,label\n00712,cardiovascular\n90210,none",
        "measurements.csv": "patient_id,date,code,value\n00712,2010-06-01,sbp,130\n00712,2011-01-01,troponin,900",
    }
    cohort = load_cohort(write_extract(tmp_path, files, "cohort: {histories_already_cut: true}"))
    assert decode_measurements(cohort.histories) == [(0, "sbp|mmHg", 130, "exact")]
