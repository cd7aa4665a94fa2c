"""Small extracts for the tests, and decoders from packed arrays to plain values."""

import math
from textwrap import dedent

import pytest

from mehpan_ray.data.load import load_cohort
from mehpan_ray.data.schema import KINDS, MEASUREMENTS, TYPES
from mehpan_ray.errors import UserError

DIAGNOSES = """\
patient_id,date,code,kind
00712,2010-01-15,I10,outpatient
00712,2010-03-02,E11.9,inpatient
00712,2012-05-25,I21.4,emergency
90210,2010-02-03,401.9,outpatient
90210,2010-07-04,NA,
"""
MEDICATIONS = """\
patient_id,date,code,period,type
00712,2010-01-15,C09AA05,1200,pill
90210,2010-02-23,A10AB01,1.5,injection
"""
PATIENTS = """\
patient_id,observed_until,birth_date,sex
00712,2018-12-31,1950-03-14,F
90210,2018-06-30,1945-11-02,male
"""
PLAIN = {"diagnoses.csv": DIAGNOSES, "medications.csv": MEDICATIONS, "patients.csv": PATIENTS}
EXPECTED = {
    "00712": (
        "cardiovascular",
        [("2010-01-15", "I10", "outpatient"), ("2010-03-02", "E119", "inpatient")],
        [("2010-01-15", "C09AA05", "pill", 365)],
    ),
    "90210": (
        "none",
        [("2010-02-03", "4019", "outpatient"), ("2010-07-04", "NA", "unknown")],
        [("2010-02-23", "A10AB01", "injection", 1.5)],
    ),
}


def write_extract(directory, files, study=None):
    """Write `files`, whose contents are text or bytes, and `study`. A content of None is skipped."""
    directory.mkdir(exist_ok=True)
    for name, content in (files | {"study.yaml": study}).items():
        if content is not None:
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_bytes(content if isinstance(content, bytes) else dedent(content).encode())
    return directory


def decode_events(table, row, index_date, *, drugs=False):
    return [
        (
            str(index_date - table.days[i]),
            str(table.vocabulary[table.code[i]]),
            (TYPES if drugs else KINDS)[table.kind[i]],
            *([round(math.expm1(table.duration[i]), 2)] if drugs else []),
        )
        for i in range(table.offsets[row], table.offsets[row + 1])
    ]


def decode_cohort(cohort):
    """Return (label, diagnoses, medications) by patient id."""
    diagnoses, medications = cohort.histories["diagnoses"], cohort.histories["medications"]
    return {
        str(patient): (
            cohort.schema.labels[cohort.outcomes.label[row]],
            decode_events(diagnoses, row, cohort.index_date[row]),
            decode_events(medications, row, cohort.index_date[row], drugs=True),
        )
        for row, patient in enumerate(cohort.patient_id)
    }


def get_load_error_message(directory):
    with pytest.raises(UserError) as caught:
        load_cohort(directory)
    return str(caught.value).replace(str(directory), "")


def decode_measurements(histories, row=0):
    """Return the patient's (days before the index date, entry, value, kind), with None for no value."""
    table = histories["measurements"]
    return [
        (
            int(table.days[i]),
            str(table.vocabulary[table.code[i]]),
            None if math.isnan(table.value[i]) else float(f"{table.value[i]:.4g}"),
            MEASUREMENTS.kinds[table.kind[i]],
        )
        for i in range(table.offsets[row], table.offsets[row + 1])
    ]
