"""Every part of a table is read, no row is lost in parsing, and ids and mapped values keep their meaning."""

import bz2
import gzip
import io
import lzma
import math
import re
import zipfile

import pandas as pd
import pyarrow as pa
import pytest

from mehpan_ray.data.load import load_cohort
from mehpan_ray.data.sources import maps
from mehpan_ray.data.sources.patient_ids import normalize_ids
from mehpan_ray.data.study import open_study
from mehpan_ray.data.unlabelled import load_unlabelled
from mehpan_ray.errors import UserError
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
from tests.data.populations import CARDIOVASCULAR, get_labels, load_files, make_code_rows, to_csv

HEADER, *ROWS = DIAGNOSES.splitlines(keepends=True)


def create_zip(*members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for index, content in enumerate(members):
            archive.writestr(f"{index}.csv", content)
    return buffer.getvalue()


def test_parts_are_read_whatever_their_name_or_compression(tmp_path):
    parts = [(HEADER + row).encode() for row in ROWS]
    drug_header, *drug_rows = MEDICATIONS.splitlines(keepends=True)
    files = {
        "diagnoses/part-00000": parts[0],
        "diagnoses/year=2010/b.csv.bz2": bz2.compress(parts[1]),
        "diagnoses/_SUCCESS": "",
        "diagnoses/README.txt": "Exported in 2019.",
        "Diagnoses (2).csv.xz": lzma.compress(parts[2]),
        "diagnoses_part3.zip": create_zip(parts[3]),
        "2019-diagnoses.csv.zst": pa.compress(parts[4], "zstd", asbytes=True),
        "rx_1.csv": drug_header + drug_rows[0],
        "rx_2.csv.gz": gzip.compress((drug_header + drug_rows[1]).encode()),
        "patients_2018.csv": PATIENTS,
        # None of these is part of a table.
        "patients_2018.xlsx": "the workbook",
        "diagnoses_dictionary.csv": "code,description\nI10,Hypertension",
        "procedures.csv": "patient_id,date,code\n90210,2012-01-01,410",
        "chemistry.csv": "patient_id,date,code,value\n90210,2012-01-01,410,1",
        "notes.txt": b"\xff\xfe",
        "~$diagnoses.csv": "lock",
        "diagnoses_old.csv": DIAGNOSES.replace("NA", "I21"),
    }
    study = "files: {medications: 'rx_*.csv'}\nignore_files: [diagnoses_old.csv]"
    assert decode_cohort(load_cohort(write_extract(tmp_path, files, study))) == EXPECTED


@pytest.mark.parametrize(
    ("name", "content", "pattern"),
    [
        ("diagnoses_late.csv", DIAGNOSES, r"diagnoses_late.csv looks like part of the table diagnoses.*ignore_files"),
        ("extra.csv.gz", gzip.compress(DIAGNOSES.encode()), "extra.csv.gz looks like part of the table diagnoses"),
        ("deaths.csv", "patient_id,death_date\n90210,2012-01-01", "deaths.csv looks like part of the table patients"),
        ("labels_2.csv", "patient_id,label\n90210,none", "labels_2.csv looks like part of the table labels"),
        ("2019/diagnoses.csv", DIAGNOSES, r"ignore_files: \[2019\]"),
        ("diagnoses.csv.ab", "".join(ROWS), "diagnoses.csv.ab looks like part of the table diagnoses"),
        ("diagnoses_legacy.csv", "PTNO,DT,DX\n" + ROWS[0], "diagnoses_legacy.csv looks like part"),
        ("diagnoses_b.csv", DIAGNOSES.encode("utf-16"), "diagnoses_b.csv looks like part"),
        ("diagnoses_2.xlsx", "workbook", "diagnoses_2.xlsx looks like part of a table"),
        ("diagnoses_2/part.json", "{}", "part.json looks like part of a table"),
        ("diagnoses_2.csv", "".join(ROWS), "diagnoses_2.csv has no column.*lack a header"),
        ("diagnoses_2.zip", create_zip(DIAGNOSES, DIAGNOSES), "must hold one file"),
        ("diagnoses_2.csv.bz2", bz2.compress(DIAGNOSES.encode())[:-9], "not a whole bz2 file"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 25 else "",
)
def test_file_that_would_not_be_read_is_refused(name, content, pattern, tmp_path):
    assert re.search(pattern, get_load_error_message(write_extract(tmp_path, PLAIN | {name: content})))


def add_notes(notes, delimiter=",", *, is_first_column=False):
    lines = [line.rstrip("\n").split(",") for line in (HEADER, *ROWS)]
    rows = [
        [note, *cells] if is_first_column else [*cells, note]
        for cells, note in zip(lines, ["note", *notes], strict=True)
    ]
    return "\n".join(delimiter.join(row) for row in rows) + "\n"


@pytest.mark.parametrize(
    "text",
    [
        add_notes(['"pain', "", "", 'wound 2"', ""]),
        add_notes(['"pain', "", "", 'wound 2"', ""], "\t"),
        add_notes(['"pain', "", "", 'wound 2"', ""], is_first_column=True),
        add_notes(['"seen on\n2010-01-15, with ""pain"""', "", '"a\nb, c, d, e, f"', "", ""]),
        add_notes(['"two\nlines"', "", "", "", ""], "\t"),
        add_notes(['"two\nlines"', "", "", "", ""], is_first_column=True),
    ],
    ids=["stray", "stray tab", "stray first", "multiline", "multiline tab", "multiline first"],
)
def test_quotes_merge_no_rows(text, tmp_path):
    assert decode_cohort(load_cohort(write_extract(tmp_path, PLAIN | {"diagnoses.csv": text.encode()}))) == EXPECTED


def test_quotes_around_rows_and_text_are_refused(tmp_path):
    text = add_notes(['"pain\nat rest', "", "", 'wound 2"', ""])
    assert re.search(
        "line 2: .* stray quotation mark",
        get_load_error_message(write_extract(tmp_path, PLAIN | {"diagnoses.csv": text})),
    )


def test_file_at_a_spreadsheet_row_limit_is_refused(tmp_path):
    text = DIAGNOSES + ROWS[0] * (65_535 - len(ROWS))
    assert "65,536 lines" in get_load_error_message(write_extract(tmp_path, PLAIN | {"diagnoses.csv": text}))
    assert decode_cohort(load_cohort(write_extract(tmp_path, {}, "skip_checks: [row_limit]"))) == EXPECTED


def test_normalize_ids():
    ids = ["123.0", "123,00", '="007"', "'007", "1e+05", " 12.5 ", "A1.0", "NULL", "nan", "\\N", "1e5", "1.2E7", '"12']
    expected = ["123", "123", "007", "007", "100000", "12.5", "A1.0", "", "", "", "1e5", "12000000", "12"]
    assert normalize_ids(pa.array(ids), "diagnoses").to_pylist() == expected
    for rounded in ("1.2E+11", "1.23457e+07", "1.5700000001119108e+16", "12345678901234568.0"):
        with pytest.raises(UserError, match="rounded"):
            normalize_ids(pa.array([rounded]), "diagnoses")


def test_id_written_two_ways_in_one_table_is_one_patient(tmp_path):
    rows = [("1.0" if code == "I21.9" else patient, day, code) for patient, day, code in make_code_rows({"1": "I21.9"})]
    rows += [("NULL", day, code) for _, day, code in rows[-3:]]
    assert get_labels(load_files(tmp_path, {"diagnoses.csv": to_csv("patient_id,date,code", rows)})) == {
        "1": CARDIOVASCULAR
    }


@pytest.mark.parametrize(
    ("study_map", "values", "expected"),
    [
        ({"-1": "none", "1": "case"}, ["-1", "1", "+1", "1.0", "-1.0"], ["none", "case", "case", "case", "none"]),
        ({"1": "case", "10": "none"}, ["-1", "1.0", "0.1"], [None, "case", None]),
        ({"+": "case", "-": "none"}, ["+", "-", ""], ["case", "none", "unknown"]),
        ({"c": "case", "C": "none"}, ["c", "C", "c."], ["case", "none", None]),
        ({"MI+": "case", "No event": "none"}, ["mi+", "MI-", "no_event"], ["case", None, "none"]),
    ],
)
def test_map_keys_do_not_collide(study_map, values, expected):
    targets = maps.get_label_targets(["stroke"])
    indices = maps.map_values("label", values, study_map, targets)
    assert [targets[index] if index >= 0 else None for index in indices] == expected


@pytest.mark.parametrize("unit", ["s", "ns", "text"])
def test_duration_column_is_read_as_days(unit, tmp_path):
    drugs = pd.DataFrame({"patient_id": "00712", "date": "2010-02-01", "code": ["A", "B"]})
    drugs["period"] = pd.to_timedelta([30, None], unit="D").as_unit("s" if unit == "text" else unit)
    files = {"medications.csv": drugs.to_csv(index=False) if unit == "text" else None}
    files["medications.parquet"] = None if unit == "text" else drugs.to_parquet()
    durations = load_cohort(write_extract(tmp_path, PLAIN | files)).histories["medications"].duration
    assert durations.tolist() == pytest.approx([math.log(31), math.log(349)])  # empty: until 2011-01-15


@pytest.mark.parametrize(
    ("study", "limit"),
    [
        (f"max_events: {10**22}", "1000000"),
        (f"codes: {{diagnosis_prefix: {10**22}}}", "1000"),
        (f"history_years: {10**22}", "150"),
        (f"cohort: {{observation_gap_days: {10**22}}}", "36525"),
        (f"cohort: {{horizon_days: {10**22}}}", "36525"),
        (f"cohort: {{index: {10**22}}}", "36525"),
        ("cohort: {index: 9999-12-31}", "2999"),
        ("cohort: {data_end: 0001-01-01}", "1800"),
        ("cohort: {data_start: 2020-01-01, data_end: 2019-01-01}", "must not be after"),
    ],
)
def test_study_numbers_have_limits(study, limit, tmp_path):
    assert limit in get_load_error_message(write_extract(tmp_path, PLAIN, study))


@pytest.mark.parametrize("load", [open_study, load_cohort, lambda data: load_unlabelled(data, {})])
def test_data_that_is_not_a_path_is_refused_by_type(load):
    with pytest.raises(UserError, match="type DataFrame") as caught:
        load(pd.DataFrame({"patient_id": ["90210"]}))
    assert "90210" not in str(caught.value)
