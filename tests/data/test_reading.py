"""Each variant of the plain files gives the same cohort, or an error that names the cause."""

import gzip
import re
from datetime import date

import pandas as pd
import pytest

from mehpan_ray.data.load import load_cohort
from mehpan_ray.data.sources import first_pass, layout
from tests.data.extracts import (
    DIAGNOSES,
    EXPECTED,
    MEDICATIONS,
    PATIENTS,
    PLAIN,
    decode_cohort,
    get_load_error_message,
    write_extract,
)

HEADER, *ROWS = DIAGNOSES.splitlines(keepends=True)


def transform_files(transform):
    return {name: transform(text) for name, text in PLAIN.items()}


def format_dates(text, date_format):
    return re.sub(r"\d{4}-\d\d-\d\d", lambda match: date.fromisoformat(match[0]).strftime(date_format), text)


def replace_diagnoses(content, name="diagnoses.csv"):
    return {"diagnoses.csv": None, name: content}


READABLE_EXTRACTS = {
    "clean": ({}, None),
    "semicolons and decimal commas": (transform_files(lambda text: text.replace(",", ";").replace("1.5", "1,5")), None),
    "thousands points": (
        {"medications.csv": MEDICATIONS.replace(",", ";").replace("1.5", "1,5").replace("1200", "1.200")},
        None,
    ),
    "thousands commas": ({"medications.csv": MEDICATIONS.replace("1200", '"1,200"')}, "decimal: '.'"),
    "tabs": (replace_diagnoses(DIAGNOSES.replace(",", "\t"), "diagnoses.tsv"), None),
    "byte-order mark and CRLF": (transform_files(lambda text: ("\ufeff" + text.replace("\n", "\r\n")).encode()), None),
    "mixed line ends": (replace_diagnoses((HEADER + ROWS[0].replace("\n", "\r\n") + "".join(ROWS[1:])).encode()), None),
    "title": (transform_files(lambda text: 'Export of "2019, May\n\n' + text), None),
    "empty rows": (replace_diagnoses((HEADER + "\n,,,\n" + "".join(ROWS) + "  \n").encode()), None),
    "joined files": (replace_diagnoses(HEADER + ROWS[0] + HEADER + "".join(ROWS[1:])), None),
    "short row": (replace_diagnoses(DIAGNOSES.replace("NA,", "NA")), None),
    "headers": (replace_diagnoses(DIAGNOSES.replace(HEADER, " Patient ID,DATE ,Code,Kind\n"), "DIAGNOSES.CSV"), None),
    "spaces and case": (transform_files(lambda text: text.replace(",", " , ").lower()), None),
    "quotes": (transform_files(lambda text: re.sub(r"[^,\n]+", r'"\g<0>"', text)), None),
    "gzip": (replace_diagnoses(gzip.compress(DIAGNOSES.encode()), "diagnoses.csv.gz"), None),
    "parts": (
        replace_diagnoses(HEADER + "".join(ROWS[2:]), "diagnoses/part [0].csv")
        | {"diagnoses/b.csv": HEADER + "".join(ROWS[:3]), "diagnoses/c.csv": HEADER, "diagnoses/._b.csv": b"\0\xff"},
        None,
    ),
    "named files": (replace_diagnoses(DIAGNOSES, "dx'2010.dat"), "files: {diagnoses: 'dx*'}"),
    "cp949": (
        replace_diagnoses(DIAGNOSES.replace("patient_id", "환자번호").replace("outpatient", "외래").encode("cp949")),
        "encoding: cp949\ncolumns: {diagnoses: {patient_id: 환자번호}}\nmaps: {kind: {외래: outpatient}}",
    ),
    "utf-16": (transform_files(lambda text: text.replace(",", "\t").encode("utf-16")), "encoding: utf-16"),
    "dates differ by table": (
        {"diagnoses.csv": format_dates(DIAGNOSES, "%Y%m%d"), "medications.csv": format_dates(MEDICATIONS, "%Y/%m/%d")},
        None,
    ),
    "times and offsets": (
        {
            "diagnoses.csv": format_dates(DIAGNOSES, "%FT23:38:03-05:00"),
            "medications.csv": format_dates(MEDICATIONS, "%F 00:10+09"),
        },
        None,
    ),
    "day order inferred from the column": (
        {
            "diagnoses.csv": format_dates(DIAGNOSES, "%d.%m.%Y"),
            "medications.csv": format_dates(MEDICATIONS, "%m/%d/%Y 1:05 PM"),
        },
        None,
    ),
    "month names": (
        transform_files(lambda text: format_dates(text, "%d%b%Y:00:00:00" if text is PATIENTS else "%d %b %Y")),
        None,
    ),
    "date_format": (replace_diagnoses(format_dates(DIAGNOSES, "%d/%m/%y")), "date_format: {diagnoses: '%d/%m/%y'}"),
    "date_format with a time": (
        replace_diagnoses(format_dates(DIAGNOSES, "%d/%m/%y 10:30")),
        "date_format: '%d/%m/%y %H:%M'",
    ),
    "excel days": ({"medications.csv": MEDICATIONS.replace("2010-01-15", "40193")}, "date_format: excel"),
    "NA for missing": ({"patients.csv": PATIENTS.replace("1950-03-14", "N/A")}, "missing: [N/A]"),
}


@pytest.mark.parametrize("name", READABLE_EXTRACTS)
def test_file_variants_give_same_cohort(name, tmp_path):
    files, study = READABLE_EXTRACTS[name]
    assert decode_cohort(load_cohort(write_extract(tmp_path, PLAIN | files, study))) == EXPECTED


def test_staging_retry_survives_late_removal_of_failed_copy(tmp_path, monkeypatch):
    copy = first_pass._copy_to_parquet
    failed_paths = []

    def copy_then_remove(*arguments):
        failed_paths.append(arguments[-1])
        copy(*arguments)
        for path in failed_paths[:-1]:
            path.unlink(missing_ok=True)
        failed_paths.pop()

    monkeypatch.setattr(first_pass, "_copy_to_parquet", copy_then_remove)
    assert decode_cohort(load_cohort(write_extract(tmp_path, PLAIN | READABLE_EXTRACTS["empty rows"][0]))) == EXPECTED
    assert len(failed_paths) == 1


@pytest.mark.parametrize("zone", [None, "Asia/Seoul", "+09:00"])
def test_parquet_timestamp_keeps_local_date(zone, tmp_path):
    write_extract(tmp_path, PLAIN)
    for name in ("diagnoses", "medications"):
        frame = pd.read_csv(tmp_path / f"{name}.csv", dtype={"patient_id": str, "code": str}, keep_default_na=False)
        frame["date"] = pd.to_datetime(frame["date"]).dt.tz_localize(zone)
        frame.to_parquet(tmp_path / f"{name}.parquet")
        (tmp_path / f"{name}.csv").unlink()
    assert decode_cohort(load_cohort(tmp_path)) == EXPECTED


def test_float_ids_join_text_ids(tmp_path):
    write_extract(tmp_path, transform_files(lambda text: text.replace("00712", "712")) | {"medications.csv": None})
    drugs = pd.DataFrame({"patient_id": [712.0, None], "date": [20100115, 20100115], "code": [197361.0, 1.0]})
    drugs.to_parquet(tmp_path / "medications.parquet")
    cohort = load_cohort(tmp_path)
    assert decode_cohort(cohort)["712"][2] == [("2010-01-15", "197361", "unknown", 0)]
    assert cohort.ingestion_report.tables["medications"] == {"read": 2, "no patient id": 1, "used": 1}


INVALID_EXTRACTS = {
    "no table": ({"diagnoses.csv": None}, None, "no table diagnoses"),
    "two candidates": ({"diagnoses.tsv": DIAGNOSES}, None, "Both /diagnoses.csv and /diagnoses.tsv"),
    "no column": (
        replace_diagnoses(DIAGNOSES.replace("code", "icd")),
        None,
        "diagnoses.csv has no column code.*date, icd",
    ),
    "no header": (replace_diagnoses("".join(ROWS)), None, "lack a header"),
    "column twice": (replace_diagnoses(DIAGNOSES.replace("kind", "Date")), None, "two columns named date"),
    "empty file": ({"labels.csv": ""}, None, "labels.csv is empty"),
    "bad dates": (
        replace_diagnoses(
            "Title\n\n" + DIAGNOSES.replace("2010-03-02", "2010-13-02 10:30").replace("2010-07-04", "BAD_DATA")
        ),
        None,
        "diagnoses.csv, column date: 2 unreadable cells, one of them on line 5.*unreadable: drop",
    ),
    "ids for dates": ({}, "columns: {diagnoses: {date: patient_id}}", "column patient_id: 5 unreadable"),
    "ids for systems": ({}, "columns: {diagnoses: {system: patient_id}}", "column system: 5 rows"),
    "bad period": ({"medications.csv": MEDICATIONS.replace("1.5", "nan")}, None, "column period: 1 .* line 3"),
    "day or month": ({"patients.csv": "patient_id,birth_date\n00712,03/04/1950\n"}, "unreadable: drop", "date_format"),
    "both orders": ({"patients.csv": "patient_id,birth_date\n00712,13/04/1950\n90210,04/13/1950"}, None, "date_format"),
    "two-digit year": (replace_diagnoses(format_dates(DIAGNOSES, "%y/%m/%d")), None, "date_format"),
    "comma or thousand": ({"medications.csv": MEDICATIONS.replace("1200", '"1,200"')}, None, "decimal"),
    "long row": ({"medications.csv": MEDICATIONS.replace("1.5", "1,5")}, None, "medications.csv, line 3: 6 cells"),
    "stray quote": (replace_diagnoses(DIAGNOSES.replace("E11.9", '"E11.9')), None, "line 3.*quotation mark"),
    "encoding": (replace_diagnoses(DIAGNOSES.replace("inpatient", "입원").encode("cp949")), None, "encoding: cp949"),
    "late encoding": (
        replace_diagnoses((DIAGNOSES + ROWS[0] * 2000 + "90210,,é,").encode("cp1252")),
        None,
        "not utf-8",
    ),
    "truncated gzip": (
        replace_diagnoses(gzip.compress((DIAGNOSES * 9000).encode())[:-2000], "diagnoses.csv.gz"),
        None,
        "gzip",
    ),
    "truncated parquet": (replace_diagnoses(b"PAR1", "diagnoses.parquet"), None, "not a whole Parquet"),
    "foreign ids": (
        {"medications.csv": MEDICATIONS.replace("\n00", "\nA").replace("\n9", "\nB")},
        None,
        "None of the 2",
    ),
    "lost zeros": ({"medications.csv": MEDICATIONS.replace("00712", "712")}, None, "medications.*leading zeros"),
    "rounded ids": (transform_files(lambda text: text.replace("90210", "9.02E+15")), None, "rounded"),
    "unknown system": (replace_diagnoses(DIAGNOSES.replace("kind", "system")), None, "maps: {system"),
    "long code": (replace_diagnoses(DIAGNOSES.replace("NA", "N" * 1001)), None, "over 1000 characters"),
    "unknown key": ({}, "cohort: {horizon: 5}", "cohort.horizon is not a setting.*horizon_days"),
    "key twice": ({}, "max_events: 5\nmax_events: 6", "line 2: max_events is given twice"),
    "bad index": ({}, "cohort: {index: 01/02/2015}", "cohort.index: give"),
    "bad set": ({}, "cohort: {entry: hypertention}", "'hypertention' is not a code"),
    "bad range": ({}, "cohort: {entry: [I15-I10]}", "not a range"),
    "bad format": ({}, "format: fhir", "format must be one of"),
    "bad encoding": ({}, "encoding: korean-ish", "not an encoding"),
    "bad date_format": ({}, "date_format: '%Q'", "date_format '%Q'"),
    "no source": ({}, "source: elsewhere", "does not exist"),
    "columns reversed": ({}, "columns: {diagnoses: {PTNO: patient_id}}", "layout's name first"),
    "no entry match": ({}, "cohort: {entry: [J45-J45]}", "No diagnosis matches `entry`"),
}


@pytest.mark.parametrize("name", INVALID_EXTRACTS)
def test_input_error_names_cause_and_no_patient(name, tmp_path):
    files, study, pattern = INVALID_EXTRACTS[name]
    message = get_load_error_message(write_extract(tmp_path, PLAIN | files, study))
    assert re.search(pattern, message), message
    assert not re.search("712|90210", message), message


def test_oversized_extract_is_refused_before_reading(tmp_path):
    with (write_extract(tmp_path, PLAIN) / "medications.csv").open("ab") as sparse:
        sparse.truncate(layout.MAX_EXTRACT_BYTES + 1)
    assert "exceeds the limit" in get_load_error_message(tmp_path)


def test_ingestion_report_counts_every_row(tmp_path):
    extra_rows = """\
00712,2010-01-15,i10.,outpatient
00712,2010-01-01,Z00,walk-in
,2010-01-15,I10,
00712,,I10,
00712,2010-01-15, ,
00712,BAD_DATA,I10,
,,,
other,2010-01-15,J45,
"""
    files = {
        "diagnoses.csv": DIAGNOSES + extra_rows,
        "medications.csv": MEDICATIONS.replace("1.5", "-3").replace("1200", ""),
    }
    cohort = load_cohort(write_extract(tmp_path, PLAIN | files, "unreadable: drop\nmax_events: 2"))
    ingestion_report = cohort.ingestion_report
    assert ingestion_report.files["diagnoses"] == {
        "read": 13,
        "empty row or repeated header": 1,
        "unreadable date or number": 1,
    }
    reasons = "no patient id,no code,no date,patient not in the cohort,after the index date,duplicate"
    assert ingestion_report.tables["diagnoses"] == dict.fromkeys(reasons.split(","), 1) | {
        "read": 11,
        "older than the newest 2": 1,
        "used": 4,
    }
    assert ingestion_report.unmapped == {"kind": {"'walk-in'": 1}}
    assert ingestion_report.truncated_counts == {"diagnoses": 1, "medications": 0}
    assert [drugs[0][3] for _, _, drugs in decode_cohort(cohort).values()] == [365, 0]
    notes = " ".join(ingestion_report.list_notes())
    assert all(words in notes for words in ("4 rows were left out", "1 medication rows have no period", "negative"))


def test_unread_columns_are_reported(tmp_path):
    cohort = load_cohort(write_extract(tmp_path, PLAIN | {"diagnoses.csv": DIAGNOSES.replace("kind", "setting")}))
    assert "columns setting were not read" in " ".join(cohort.ingestion_report.list_notes())


def test_icd9_code_without_leading_zeros_is_no_outcome(tmp_path):
    files = {"diagnoses.csv": DIAGNOSES + "90210,2010-08-01,41.01,\n90210,2010-08-02,8.45,"}
    label, actual, _ = decode_cohort(load_cohort(write_extract(tmp_path, PLAIN | files)))["90210"]
    assert (label, actual[-2][1], actual[-1][1]) == ("none", "04101", "00845")


def test_unreadable_parquet_cell_error_gives_row(tmp_path):
    write_extract(tmp_path, PLAIN | {"patients.csv": None})
    patients = pd.DataFrame({"patient_id": ["00712", "90210"], "death_date": ["", "2010-02-30 10:00"]})
    patients.to_parquet(tmp_path / "patients.parquet")
    assert "patients.parquet, column death_date: 1 unreadable cell, on row 2" in get_load_error_message(tmp_path)
