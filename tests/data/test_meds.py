"""MEDS as omop-meds and meds_etl write it."""

import pandas as pd
import pytest

from mehpan_ray.data.load import load_cohort
from tests.data.extracts import decode_cohort, write_extract

STUDY = "cohort: {index: 10, horizon_days: 100, data_end: 2011-01-01}"


def load_events(directory, rows, table_column):
    events = pd.DataFrame(rows, columns=["subject_id", "time", "code", table_column or "unused"])
    events["time"] = pd.to_datetime(events["time"])
    return load_cohort(write_extract(directory, {"data/train/0.parquet": events.to_parquet()}, STUDY))


@pytest.mark.parametrize("table_column", ["table_name", None])
def test_meds_layout_reads_omop_meds(table_column, tmp_path):
    rows = [(patient, "2010-01-01", "SNOMED//59621000//start", "condition_occurrence") for patient in (1, 2, 3, 4)]
    rows += [
        (1, "2010-01-02", "SNOMED//59621000//end", "condition_occurrence"),
        (1, "2010-01-03", "SNOMED//232717009", "procedure_occurrence"),
        (1, "2010-01-04", "RxNorm//1308216//start", "drug_exposure"),
        (1, "2010-01-09", "RxNorm//1308216//end", "drug_exposure"),
        (1, "2010-02-01", "SNOMED//422504002//start", "condition_occurrence"),
        (2, "2010-01-05", "SNOMED//399211009", "observation"),
        (3, "2010-06-01", "Visit//OP//start", "visit_occurrence"),
        (4, "2010-02-01", "Visit//OP//start", "visit_occurrence"),
        (4, "2010-06-01", "SNOMED//59621000//end", "condition_occurrence"),
    ]
    history = [("2010-01-01", "59621000", "unknown")]
    assert decode_cohort(load_events(tmp_path, rows, table_column)) == {
        "1": ("cerebrovascular", history, [("2010-01-04", "1308216", "unknown", 5)]),
        "3": ("none", history, []),
        "4": ("censored", history, []),
    }


def test_omop_meds_observation_periods_and_unmapped_drugs(tmp_path):
    rows = [
        (1, "2010-01-01", "SNOMED//59621000//start", "condition_occurrence"),
        (1, "2010-01-01", "SNOMED//0//start", "drug_exposure"),
        (1, "2010-04-15", "SNOMED//22298006//start", "condition_occurrence"),
    ]
    bounds = {"2009-01-01": "start", "2010-01-31": "end", "2010-04-01": "start", "2010-12-31": "end"}
    rows += [(1, day, f"Type Concept//32817//{bound}", "observation_period") for day, bound in bounds.items()]
    cohort = load_events(tmp_path, rows, "table_name")
    assert decode_cohort(cohort) == {"1": ("censored", [("2010-01-01", "59621000", "unknown")], [])}
    assert cohort.outcomes.follow_up_days.tolist() == [20]


def test_meds_layout_reads_meds_etl(tmp_path):
    rows = [
        (1, "1950-01-01", "SNOMED/184099003", "person"),
        (1, "1950-01-01", "MIMIC_IV_Gender/F", "hosp/patients"),
        (1, "2010-01-01", "ICD9CM/401.9", "hosp/diagnoses_icd"),
        (1, "2010-01-01", "MIMIC_IV_Discharge_Location/HOME", "hosp/admissions"),
        (1, "2010-01-02", "MIMIC_IV_Drug/Sodium Chloride 0.9% w/ KCl", "hosp/prescriptions"),
        (1, "2010-01-03", "ICD9Proc/41.01", "hosp/procedures_icd"),
        (1, "2010-01-04", "SNOMED/80146002", "procedure"),
        (1, "2010-01-05", "SNOMED/44054006", "condition"),
        (1, "2010-01-20", "LOINC/8480-6", "measurement"),
        (1, "2010-02-01", "SNOMED/419620001", "death"),
    ]
    cohort = load_events(tmp_path, rows, "table")
    diagnoses = [("2010-01-01", "4019", "inpatient"), ("2010-01-05", "44054006", "unknown")]
    drugs = [("2010-01-02", "SODIUM CHLORIDE 09% W/ KCL", "unknown", 0)]
    assert decode_cohort(cohort) == {"1": ("none", diagnoses, drugs)}
    assert (cohort.sex[0], int(cohort.age[0]), cohort.ingestion_report.deaths_without_outcome) == ("female", 60, 1)
