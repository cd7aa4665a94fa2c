"""Units, text results, and the truncation of measurements. Expected values are worked by hand."""

import csv
import io
from collections import defaultdict
from datetime import date, timedelta

import numpy as np
import pandas as pd
import pytest

from mehpan_ray.data.analytes import ANALYTES, find_analyte
from mehpan_ray.data.cohort.packing import EventRows, pack_events
from mehpan_ray.data.load import load_cohort
from mehpan_ray.data.sources.ingestion_report import IngestionReport
from mehpan_ray.data.sources.result_texts import parse_results
from mehpan_ray.data.units import find_conversion
from tests.data.extracts import PLAIN, decode_measurements, get_load_error_message, write_extract

INDEX_DATE = date(2011, 1, 15)  # of the patient 00712
RESULTS = [  # code, value and unit in the file; then the entry, value and kind
    ("2093-3", "5", "mmol/L", "total_cholesterol|mg/dL", 193.4, "exact"),
    ("Total Cholesterol", "2", "g/l", "total_cholesterol|mg/dL", 200, "exact"),
    ("CHOL", "6", "", "total_cholesterol|mg/dL", 232, "exact"),
    ("CHOL", "210", "", "total_cholesterol|mg/dL", 210, "exact"),
    ("CHOL", "30", "", "total_cholesterol|mg/dL", None, "exact"),
    ("creatinine", "88.4", "µmol/L", "creatinine|mg/dL", 1, "exact"),
    ("HbA1c", "53", "mmol/mol", "hba1c|%", 7, "exact"),
    ("HbA1c", "6.5%", "", "hba1c|%", 6.5, "exact"),
    ("glucose", "5.5 mmol/L", "", "glucose|mg/dL", 99.09, "exact"),
    ("glucose", "Negative", "mg/dL", "glucose|positive", 0, "exact"),
    ("glucose", "7", "arb. units", "glucose|arb.u", 7, "exact"),
    ("temp", "98.6", "°F", "temperature|Cel", 37, "exact"),
    ("Weight (Lbs)", "220", "", "weight|kg", 99.79, "exact"),
    ("weight", "80", "", "weight", 80, "exact"),
    ("height", "1.8", "m", "height|cm", 180, "exact"),
    ("egfr", ">60", "mL/min/{1.73_m2}", "egfr|mL/min/1.73m2", 60, "above"),
    ("crp", "< 5", "mg/L", "CRP|mg/L", 5, "below"),
    ("crp", "1,5", "MG/DL", "CRP|mg/L", 15, "exact"),
    ("crp", "12 H", "mg/L", "CRP|mg/L", 12, "exact"),
    ("crp", "-3", "mg/L", "CRP|mg/L", None, "exact"),
    ("crp", "Mrs Smith refused", "mg/L", "CRP|mg/L", None, "exact"),
    ("ck", "12,345.6", "IU/L", "CK|U/L", 12350, "exact"),
    ("ck", "1,234", "U/L", "CK|U/L", None, "exact"),
    ("ck", "9999", "U/L", "CK|U/L", None, "exact"),
    ("ck", "", "U/L", "CK|U/L", None, "exact"),
    ("pain", "-1", "", "PAIN", None, "exact"),
    ("base excess", "-1", "mmol/L", "BASE EXCESS|mmol/L", -1, "exact"),
    ("acuity", "20/40", "", "ACUITY", None, "exact"),
    ("sbp", "0", "mm[Hg]", "sbp|mmHg", None, "exact"),
    ("sbp", "1e39", "mmHg", "sbp|mmHg", None, "exact"),
    ("BP", "120/80", "mmHg", "sbp|mmHg", 120, "exact"),
]


def load_results(directory, rows, study=None, delimiter=","):
    """Row i is dated i days before the index date."""
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter)
    writer.writerow(["patient_id", "date", "code", "value", "unit"])
    writer.writerows(("00712", INDEX_DATE - timedelta(days), *row[:3]) for days, row in enumerate(rows))
    return load_cohort(
        write_extract(directory, PLAIN | {"medications.csv": None, "measurements.csv": text.getvalue().encode()}, study)
    )


def test_results_are_converted_or_named(tmp_path):
    cohort = load_results(tmp_path, RESULTS)
    expected = [(days, *row[3:]) for days, row in enumerate(RESULTS)] + [(len(RESULTS) - 1, "dbp|mmHg", 80, "exact")]
    assert decode_measurements(cohort.histories) == expected[::-1]
    notes = "\n".join(cohort.ingestion_report.list_notes())
    for text in (
        "2 measurements are text",
        "until the study file sets `decimal`: CK|U/L (1)",
        "2 measurements are a sentinel",
        "outside the plausible range",
        "does not determine one, and count as taken, with no value: total_cholesterol|mg/dL (1)",
        "glucose (arb.u, mg/dL, positive), weight (no unit, kg)",
        "may mix two scales. Give them a `unit`: weight.",
    ):
        assert text in notes
    assert "Smith" not in notes
    counts = cohort.ingestion_report.tables["measurements"]
    assert counts == {"read": len(RESULTS) + 1, "used": len(RESULTS) + 1}


@pytest.mark.parametrize(
    ("texts", "delimiter", "study", "expected"),
    [
        (["1.200", "5,4"], ";", None, [1200, 5.4]),
        (["1,200", "5.4"], ",", None, [1200, 5.4]),
        (["1.200", "1,200"], "\t", "decimal: ','", [1200, 1.2]),
        (["1.200", "5,4"], "\t", None, [1200, 5.4]),
        (["1.020", "7", "-9"], ",", "missing: [-9]", [1.02, 7, None]),
    ],
)
def test_decimal_mark(texts, delimiter, study, expected, tmp_path):
    cohort = load_results(tmp_path, [("x", text, "") for text in texts], study, delimiter)
    assert [value for _, _, value, _ in decode_measurements(cohort.histories)] == expected[::-1]


def test_two_scales_without_a_unit_are_named(tmp_path):
    rows = [("urate", value, "") for index in range(12) for value in (5 + index / 10, 300 + index)]
    rows += [("alt", value, "") for value in range(10, 40)]
    assert load_results(tmp_path, rows).ingestion_report.list_notes()[-1].endswith("Give them a `unit`: URATE.")


def test_typed_values_operators_and_result_dates(tmp_path):
    table = pd.DataFrame(
        {
            "patient_id": "00712",
            "date": pd.to_datetime(["2011-01-01", "2011-01-10", "2011-01-12", "2010-01-01"]),
            "result_date": pd.to_datetime([None, "2011-01-14", "2011-01-16", "2200-01-01"]),
            "code": 1234.0,
            "value": [1.234, 2.0, 3.0, 4.0],
            "operator": [None, "<=", None, None],
        }
    )
    files = PLAIN | {"medications.csv": None, "measurements.parquet": table.to_parquet()}
    cohort = load_cohort(write_extract(tmp_path, files, "decimal: ','"))
    assert decode_measurements(cohort.histories) == [(14, "1234", 1.234, "exact"), (1, "1234", 2, "below")]


def test_wide_table_is_refused(tmp_path):
    write_extract(tmp_path, PLAIN | {"measurements.csv": "patient_id,date,sbp,hdl\n00712,2010-01-01,120,50"})
    assert "one row for each patient, date and code" in get_load_error_message(tmp_path)


@pytest.mark.parametrize(
    ("unit", "expected_unit", "expected_scale"),
    [
        ("ng/mL", "mg/L", 1e-3),
        ("mcg/dL", "mg/L", 1e-2),
        ("milligram per deciliter", "mg/L", 10),
        ("mg/100 mL", "mg/L", 10),
        ("uIU/mL", "U/L", 1e-3),
        ("m[IU]/L", "U/L", 1e-3),
        ("µkat/L", "U/L", 60),
        ("mM", "mmol/L", 1),
        ("mm", "cm", 0.1),
        ("K/uL", "10^9/L", 1),
        ("x10E3/uL", "10^9/L", 1),
        ("10*12/L", "10^9/L", 1e3),
        ("10⁹/L", "10^9/L", 1),
        ("cells/mm3", "10^9/L", 1e-3),
        ("kg/m²", "kg/m2", 1),
        ("percent", "%", 1),
    ],
)
def test_unit_conversions(unit, expected_unit, expected_scale):
    assert find_conversion(unit) == (expected_unit, pytest.approx(expected_scale), 0)


def test_analytes_are_consistent():
    for analyte in ANALYTES.values():
        assert analyte.find_conversion(analyte.unit) == (analyte.unit, pytest.approx(1), 0)
        assert all(analyte.find_conversion(unit) for unit in [*analyte.factors, *(analyte.unitless or {})])
        assert all(find_analyte(code) is analyte for code in [analyte.name, *analyte.codes.split()])
    assert find_analyte("20933") is None


@pytest.mark.parametrize("text", ["1,2,3", "1-2", "5 to 10", "1:160", "12 Main St", "<", "1.2.3", "9" * 100])
def test_other_texts_have_no_value(text):
    assert np.isnan(parse_results([text], None)[0].value)


@pytest.mark.parametrize("max_events", [1, 7, 40, 1000])
def test_truncation_keeps_the_newest_of_each_series(max_events):
    rng = np.random.default_rng(0)
    patient = rng.integers(30, size=3000)
    day = -rng.permutation(3000).astype(np.int32)
    code = rng.choice(5, 3000, p=[0.9, 0.05, 0.03, 0.01, 0.01])
    value = np.where(rng.random(3000) < 0.2, np.nan, rng.normal(size=3000)).astype(np.float32)
    rows = EventRows(patient=patient, day=day, code=code, kind=code * 0, value=value, vocabulary=np.array([*"ABCDE"]))
    events = pack_events(
        rows,
        np.ones(30, bool),
        np.zeros(30, np.int32),
        max_events=max_events,
        table="",
        ingestion_report=IngestionReport(),
    )
    for row in range(30):
        seen_counts = defaultdict(int)
        ranked = []
        for index in sorted(np.flatnonzero(patient == row), key=lambda index: -day[index]):
            seen_counts[series := (code[index], np.isnan(value[index]))] += 1
            ranked.append((seen_counts[series], -day[index], index))
        expected = sorted((index for *_, index in sorted(ranked)[:max_events]), key=day.__getitem__)
        actual = slice(*events.offsets[row : row + 2])
        np.testing.assert_array_equal(events.days[actual], -day[expected])
        np.testing.assert_array_equal(events.value[actual], value[expected])
