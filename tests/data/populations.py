"""Extracts of 40 background patients plus those of a test, in any layout.

Every patient enters on ENTRY, so the index date is 2011-01-01 and the horizon ends on 2015-12-31.
"""

import pandas as pd

from mehpan_ray.data.load import prepare_cohort
from tests.data.extracts import write_extract

ENTRY, ONSET, END = "2010-01-01", "2013-06-15", "2018-12-31"
BACKGROUND_IDS = [str(5000 + index) for index in range(40)]
LAYOUTS = ("tables", "omop", "mimic", "synthea", "meds")
CARDIOVASCULAR, CEREBROVASCULAR = "cardiovascular", "cerebrovascular"


def to_csv(header, rows):
    return pd.DataFrame(list(rows), columns=header.split(","), dtype=object).to_csv(index=False).encode()


def make_rows(records, *, entry_code="I10", other_code="J06.9"):
    """Return (patient, date, code) rows. `records` maps a patient to the (date, code) pairs that follow entry."""
    records = dict.fromkeys(BACKGROUND_IDS, ((ONSET, other_code), (END, other_code))) | records
    return [(patient, *row) for patient, rows in records.items() for row in [(ENTRY, entry_code), *rows]]


def make_code_rows(codes_by_patient, **background_codes):
    """Each patient has a code on ONSET, and is seen until END."""
    last_code = background_codes.get("other_code", "J06.9")
    records = {patient: [(ONSET, code), (END, last_code)] for patient, code in codes_by_patient.items()}
    return make_rows(records, **background_codes)


def make_files(layout, rows, deaths=None):
    """Return the files of `layout` for (patient, date, code) `rows`, with no medications. Ids must be numeric."""
    patients = [(patient, (deaths or {}).get(patient)) for patient in dict.fromkeys(row[0] for row in rows)]
    if layout == "tables":
        return {
            "diagnoses.csv": to_csv("patient_id,date,code", rows),
            "patients.csv": to_csv("patient_id,death_date", patients),
        }
    if layout == "omop":
        header = "person_id,condition_start_date,condition_source_value,condition_concept_id"
        return {
            "condition_occurrence.csv": to_csv(header, [(*row, 0) for row in rows]),
            "death.csv": to_csv("person_id,death_date", [row for row in patients if row[1]]),
        }
    if layout == "mimic":
        stays = [(patient, index, day, code) for index, (patient, day, code) in enumerate(rows)]
        return {
            "admissions.csv": to_csv("subject_id,hadm_id,dischtime", [stay[:3] for stay in stays]),
            "diagnoses_icd.csv": to_csv("subject_id,hadm_id,icd_code", [(*stay[:2], stay[3]) for stay in stays]),
            "patients.csv": to_csv("subject_id,dod", patients),
        }
    if layout == "synthea":
        return {
            "conditions.csv": to_csv("PATIENT,START,CODE,SYSTEM", [(*row, "ICD10") for row in rows]),
            "patients.csv": to_csv("Id,DEATHDATE", patients),
        }
    events = [(patient, day, f"ICD10CM/{code}") for patient, day, code in rows]
    events += [(patient, day, "MEDS_DEATH") for patient, day in patients if day]
    return {"data/0.csv": to_csv("subject_id,time,code", events)}


def load_files(directory, files, study=None):
    return prepare_cohort(write_extract(directory, files, study))


def load_rows(directory, rows, study=None):
    return load_files(directory, {"diagnoses.csv": to_csv("patient_id,date,code", rows)}, study)


def get_labels(cohort, *, with_days=False):
    """Return the labels of the test's patients, after checking that the background patients are unaffected."""
    labels = {
        str(patient): (cohort.schema.labels[label], int(days)) if with_days else cohort.schema.labels[label]
        for patient, label, days in zip(
            cohort.patient_id, cohort.outcomes.label, cohort.outcomes.follow_up_days, strict=True
        )
    }
    assert {labels.pop(patient, None) for patient in BACKGROUND_IDS} == {("none", 1825) if with_days else "none"}
    return labels
