"""Procedures and measurements in each layout. Every patient enters on 2010-01-01, ten days before the index date."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from mehpan_ray.data.load import load_cohort
from tests.data.extracts import decode_events, decode_measurements, write_extract

STUDY = "cohort: {index: 10, horizon_days: 100, data_end: 2011-01-01}\n"
PRESSURES = [(9, "dbp|mmHg", 80, "exact"), (9, "sbp|mmHg", 120, "exact")]


def get_procedures(cohort):
    return decode_events(cohort.histories["procedures"], 0, cohort.index_date[0])


def test_omop(tmp_path):
    files = {
        "condition_occurrence.csv": "person_id,condition_concept_id,condition_start_date\n1,320128,2010-01-01",
        "person.csv": "person_id,gender_concept_id,year_of_birth,race_concept_id\n1,8507,1950,8527",
        "visit_occurrence.csv": "visit_occurrence_id,visit_concept_id,visit_end_date\n"
        "1,9201,2010-01-05\n2,9201,2010-01-20",
        "procedure_occurrence.csv": """\
            person_id,procedure_concept_id,procedure_date,procedure_source_value,visit_occurrence_id
            1,2001,2010-01-02,88.72,1
            1,2002,2010-01-03,,
            1,0,2010-01-03,I21.4,
            1,2003,2010-01-10,36.06,2
            """,
        "measurement.csv": "person_id,measurement_concept_id,measurement_date,value_as_number,unit_concept_id,"
        """unit_source_value,operator_concept_id,value_as_concept_id,visit_occurrence_id
1,3027114,2010-01-02,5,8753,mg/dL,,,
1,77,2010-01-03,5,0,mg/dL,4171756,,
1,78,2010-01-04,,,,,9191,
1,0,2010-01-04,5,,,,,
1,79,2010-01-09,,,,,,2
1,3004249,2010-01-10,150,8876,,,,2
1,3004249,2010-03-01,150,8876,,,,
""",
    }
    cohort = load_cohort(write_extract(tmp_path, files, STUDY + "subgroups: [race_concept_id]"))
    assert get_procedures(cohort) == [("2010-01-03", "2002", "unknown"), ("2010-01-05", "8872", "inpatient")]
    assert decode_measurements(cohort.histories) == [
        (9, "total_cholesterol|mg/dL", 193.4, "exact"),
        (8, "OMOP:77|mg/L", 50, "below"),
        (7, "OMOP:78|positive", 1, "exact"),
        (1, "sbp|mmHg", 150, "exact"),
    ]
    assert cohort.groups["race_concept_id"].tolist() == ["8527"]
    assert cohort.histories.static_features["sex"].tolist() == [1]


def test_mimic(tmp_path):
    files = {
        "diagnoses_icd.csv": "subject_id,hadm_id,icd9_code\n1,1,4019\n1,2,4019",
        "admissions.csv": "subject_id,hadm_id,dischtime,ethnicity\n"
        "1,1,2010-01-01 10:00,WHITE\n1,2,2010-01-20 10:00,OTHER",
        "patients.csv": "subject_id,gender,dob\n1,F,1801-01-01",
        "procedures_icd.csv": "subject_id,hadm_id,chartdate,icd_code\n1,1,2009-12-30,8872\n1,2,2010-01-09,3606",
        "labevents.csv": """\
            subject_id,itemid,charttime,storetime,value,valuenum,valueuom
            1,50912,2010-01-03 23:00,2010-01-04 01:00,___,1.1,mg/dL
            1,51003,2010-01-05 08:00,,<0.01,,ng/mL
            1,51003,2010-01-11 23:00,2010-01-12 01:00,4,4,ng/mL
            """,
        "omr.csv": "subject_id,chartdate,result_name,result_value\n1,2010-01-02,Blood Pressure,120/80\n"
        "1,2010-01-10,Height (Inches),70",
    }
    cohort = load_cohort(write_extract(tmp_path, files, STUDY + "subgroups: [race]"))
    assert get_procedures(cohort) == [("2010-01-01", "8872", "inpatient")]
    assert decode_measurements(cohort.histories) == [
        *PRESSURES,
        (7, "creatinine|mg/dL", 1.1, "exact"),
        (6, "MIMIC:51003|mg/L", 1e-5, "below"),
        (1, "height|cm", 177.8, "exact"),
    ]
    assert cohort.groups["race"].tolist() == ["WHITE"]
    assert int(cohort.histories.static_features["age"][0]) == 90


def test_synthea(tmp_path):
    files = {
        "conditions.csv": "START,PATIENT,CODE\n2010-01-01,a,59621000",
        "procedures.csv": "START,STOP,PATIENT,CODE\n2010-01-02T10:00:00Z,2010-01-03T10:00:00Z,a,430193006\n"
        "2010-01-11T10:00:00Z,2010-01-13T10:00:00Z,a,232717009",
        "observations.csv": """\
            DATE,PATIENT,CODE,VALUE,UNITS
            2010-01-02T10:00:00Z,a,8480-6,120.0,mm[Hg]
            2010-01-02T10:00:00Z,a,8462-4,80.0,mm[Hg]
            2010-01-03T10:00:00Z,a,72166-2,Ex-smoker (finding),
            2010-01-03T10:00:00Z,a,QALY,50.1,a
            2010-06-01T10:00:00Z,a,8480-6,150.0,mm[Hg]
            """,
    }
    cohort = load_cohort(write_extract(tmp_path, files, STUDY))
    assert get_procedures(cohort) == [("2010-01-03", "430193006", "unknown")]
    assert decode_measurements(cohort.histories) == [*PRESSURES, (8, "72166-2|smoking", 1, "exact")]


def test_meds(tmp_path):
    rows = [
        ("2010-01-01", "DIAGNOSIS//ICD//9//4019", None, None),
        ("2010-01-02", "Blood Pressure", None, "120/80"),
        ("2010-01-02", "PROCEDURE//ICD//9//8872", None, None),
        ("2010-01-03", "LAB//50912//mg/dL", 1.1, "1.1"),
        ("2010-01-04", "HOSPITAL_DISCHARGE//HOME", None, None),
        ("2010-01-05", "LOINC/4548-4", 6.5, None),
        ("2010-01-06", "CPT4/93000", None, None),
        ("2010-01-07", "LENGTH_OF_STAY", 13.0, None),
        ("2010-01-08", "PROCEDURE//ICD//9//3606", None, None),
        ("2010-01-11 09:00", "LAB//pulse///min", 70.0, None),
        ("2010-01-11 15:00", "LAB//pulse///min", 150.0, None),
        ("2010-01-20", "HOSPITAL_DISCHARGE//HOME", None, None),
    ]
    events = pd.DataFrame(rows, columns=["time", "code", "numeric_value", "text_value"]).assign(subject_id=1)
    files = {
        "data/0.parquet": events.assign(time=pd.to_datetime(events["time"], format="ISO8601")).to_parquet(),
        "labels.csv": "subject_id,prediction_time,boolean_value\n1,2010-01-11 12:00:00,false",
    }
    cohort = load_cohort(write_extract(tmp_path, files, STUDY))
    assert get_procedures(cohort) == [("2010-01-04", "8872", "inpatient"), ("2010-01-06", "93000", "unknown")]
    assert decode_measurements(cohort.histories) == [
        *PRESSURES,
        (8, "creatinine|mg/dL", 1.1, "exact"),
        (6, "hba1c|%", 6.5, "exact"),
        (0, "heart_rate|/min", 70, "exact"),
    ]


@pytest.mark.skipif("MEHPAN_SAMPLE_DATA" not in os.environ, reason="needs the public sample extracts")
def test_nhanes_values_equal_those_that_pandas_reads(tmp_path):
    source = Path(os.environ["MEHPAN_SAMPLE_DATA"]) / "nhanes"
    study = f"source: {source}\nsubgroups: [ethnicity]\ncohort: {{index: 0, horizon_days: 365, data_end: 2019-12-31}}"
    cohort = load_cohort(write_extract(tmp_path, {}, study))
    patients = pd.read_csv(source / "patients.csv.gz", index_col="patient_id").loc[cohort.patient_id]
    assert cohort.groups["ethnicity"].tolist() == patients["ethnicity"].tolist()
    np.testing.assert_array_equal(cohort.histories.static_features["sex"], patients["sex"] == "male")
    table = pd.read_csv(source / "measurements.csv.gz").query("code != 'dbp' or value >= 10")
    table = table[table["patient_id"].isin(cohort.patient_id)].sort_values(["patient_id", "code"])
    events = cohort.histories["measurements"]
    has_value = ~np.isnan(events.value)
    np.testing.assert_array_equal(events.value[has_value], table["value"].astype(np.float32))
    np.testing.assert_array_equal(events.vocabulary[events.code[has_value]], table["code"] + "|" + table["unit"])
