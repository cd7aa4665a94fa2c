"""Dates that mean "unknown" change no label, and real dates that look unusual are kept."""

import random
from datetime import date, timedelta

import numpy as np
import pandas as pd
import pytest

from mehpan_ray.data.cohort.definition import CohortRules
from mehpan_ray.data.days import MISSING_DAY, to_day
from mehpan_ray.data.sources.placeholder_dates import find_last_usual_day, remove_placeholder_days
from mehpan_ray.data.unlabelled import load_unlabelled
from tests.data.extracts import get_load_error_message
from tests.data.populations import (
    BACKGROUND_IDS,
    CARDIOVASCULAR,
    END,
    ONSET,
    get_labels,
    load_files,
    load_rows,
    make_rows,
    to_csv,
)

DROPOUT_VISIT = ("2012-03-31", "J45")
FUTURE = str(date.today() + timedelta(800))


def find_removed_dates(extra_rows, *, birth="1930-01-01", rules=None, shift_days=0):
    """Return which (patient, date) `extra_rows` are removed from 200 patients' daily records of 2010 to 2018."""
    rng = np.random.default_rng(0)
    patient = np.append(rng.integers(200, size=20_000), [row[0] for row in extra_rows])
    day = rng.integers(to_day("2010-01-01"), to_day(END) + 1, size=20_000) + shift_days
    day = np.append(day, [to_day(row[1]) for row in extra_rows]).astype(np.int32)
    births = np.full(210, to_day(birth) if birth else MISSING_DAY)
    [cleaned], _ = remove_placeholder_days([(patient, day)], births, rules or CohortRules())
    assert (cleaned[:20_000] < MISSING_DAY).all()
    return {row[1] for row, day in zip(extra_rows, cleaned[20_000:], strict=True) if day == MISSING_DAY}


@pytest.mark.parametrize("patient_count", [1, 150])
@pytest.mark.parametrize(
    "placeholder",
    [
        "1840-12-31",
        "1899-12-30",
        "1900-01-01",
        "1911-11-11",
        "1960-01-01",
        "1970-01-01",
        "2025-05-25",
        FUTURE,
        "2999-01-01",
    ],
)
def test_placeholders_are_found_without_birth_dates(placeholder, patient_count):
    assert find_removed_dates([(index, placeholder) for index in range(patient_count)], birth=None) == {placeholder}


def test_old_onset_dates_are_kept_around_an_epoch():
    old_rows = [(index, f"{1950 + index}-0{1 + index % 9}-01") for index in range(60)]
    assert find_removed_dates(old_rows + [(index, "1970-01-01") for index in range(50)]) == {"1970-01-01"}
    assert find_removed_dates([(index, f"{1960 + index % 40}-01-01") for index in range(200)]) == set()
    assert find_removed_dates([(0, "1970-01-01")], rules=CohortRules(data_start="1965-01-01")) == set()


def test_dates_before_birth_are_removed_unless_the_birth_date_is_wrong():
    assert find_removed_dates([(0, "1975-06-01"), (1, "1979-06-01")], birth="1980-01-01") == {"1975-06-01"}
    assert find_removed_dates([(0, "1975-06-01")], birth="2067-01-01") == set()


def test_shifted_dates_are_kept():
    rows = [(205, "2260-01-01"), (205, "2260-03-01"), (0, "2999-12-31"), (1, "1900-01-01")]
    assert find_removed_dates(rows, shift_days=150 * 365) == {"2999-12-31", "1900-01-01"}


@pytest.mark.parametrize("patient_count", [10, 60, 999, 50_000])
def test_one_mistyped_year_does_not_move_the_last_day(patient_count):
    last_days = np.random.default_rng(1).integers(17_000, 17_030, patient_count)
    assert find_last_usual_day(last_days, 0) == last_days.max()
    assert find_last_usual_day(np.append(last_days, 17_015 + 365), 0) == last_days.max()


@pytest.mark.parametrize("mistyped", ["2019-04-01", "2021-03-01", "2081-03-01", "0213-03-01"])
def test_mistyped_year_extends_no_follow_up(mistyped, tmp_path):
    rows = [
        *make_rows({"left": [DROPOUT_VISIT, (mistyped, "J45")]}),
        ("late", "2013-01-15", "I10"),
        ("late", END, "I21.9"),
    ]
    cohort = load_rows(tmp_path, rows)
    assert get_labels(cohort) == {"left": "censored"}
    assert cohort.flow[-1][0].endswith(END)
    if mistyped > "2021":
        assert str(load_unlabelled(tmp_path, cohort.study).as_of[-1]) == DROPOUT_VISIT[0]


def test_placeholder_ends_and_deaths(tmp_path):
    last_visit = (END, "J45")
    patients = {
        "open": ([DROPOUT_VISIT], "9999-12-31", None),
        "enrolled": ([DROPOUT_VISIT], "2099-12-31", None),
        "enrolled_and_seen": ([last_visit], "2099-12-31", None),
        "unknown_2025": ([DROPOUT_VISIT], "2025-12-31", None),
        "unknown_2037": ([DROPOUT_VISIT], "2037-07-07", None),
        "unknown_1900": ([last_visit], "1900-01-01", None),
        "mistyped": ([DROPOUT_VISIT], "2019-12-01", None),
        "alive_1900": ([last_visit], END, "1900-01-01"),
        "alive_zero": ([last_visit], END, "0000-00-00"),
        "alive_minimum": ([last_visit], END, "0001-01-01"),
        "alive_2000": ([last_visit], END, "2000-01-01"),
        "alive_2099": ([DROPOUT_VISIT], DROPOUT_VISIT[0], "2099-01-01"),
        "alive_null": ([last_visit], END, "NULL"),
        "billed_after_death": ([("2012-05-30", "J45")], None, DROPOUT_VISIT[0]),
        "stray_record_after_death": ([last_visit], DROPOUT_VISIT[0], DROPOUT_VISIT[0]),
    }
    rows = make_rows({patient: values[0] for patient, values in patients.items()})
    table = [(patient, END, None) for patient in BACKGROUND_IDS] + [(p, *v[1:]) for p, v in patients.items()]
    files = {
        "diagnoses.csv": to_csv("patient_id,date,code", rows),
        "patients.csv": to_csv("patient_id,observed_until,death_date", table),
    }
    cohort = load_files(tmp_path, files)
    assert get_labels(cohort, with_days=True) == dict.fromkeys(patients, ("none", 1825)) | {
        **dict.fromkeys(["unknown_2025", "unknown_2037", "mistyped", "alive_2099"], ("censored", 455)),
        **dict.fromkeys(["billed_after_death", "stray_record_after_death"], ("none", 455)),
    }
    assert cohort.flow[-1][0].endswith(END)


def test_data_end_makes_a_late_end_of_observation_real(tmp_path):
    files = {
        "diagnoses.csv": to_csv("patient_id,date,code", [(patient, "2010-01-01", "I10") for patient in BACKGROUND_IDS]),
        "patients.csv": to_csv("patient_id,observed_until", [(patient, END) for patient in BACKGROUND_IDS]),
    }
    cohort = load_files(tmp_path, files)
    assert not len(cohort.patient_id)
    assert "data_end: DATE" in cohort.ingestion_report.sample_size_error
    assert get_labels(load_files(tmp_path, files, f"cohort: {{data_end: {END}}}")) == {}


def test_two_digit_years_are_never_in_the_future(tmp_path):
    rows = make_rows({"1": [("1967-03-25", "I10"), (END, "J45")], "2": [("1967-03-25", "I21.9"), (END, "J45")]})
    rows = [(patient, f"{date.fromisoformat(day):%d/%m/%y}", code) for patient, day, code in rows]
    cohort = load_rows(tmp_path, rows, "date_format: '%d/%m/%y'")
    assert get_labels(cohort) == {"1": "none"}
    assert str(cohort.index_date[0]) == "1968-03-24"


def test_missing_applies_to_every_column_and_type(tmp_path):
    rows = make_rows({"1": [("2005-05-05", "I10"), ("2010-02-01", "-9"), (ONSET, "I21.9")]})
    rows += [("-9", day, code) for _, day, code in rows[-4:]]
    diagnoses = pd.DataFrame(rows, columns=["patient_id", "date", "code"])
    diagnoses["date"] = pd.to_datetime(diagnoses["date"]) + pd.Timedelta(hours=9)
    drugs = pd.DataFrame({"patient_id": [1, 1], "date": ["20100301", "20050505"], "code": 7, "period": -9.0})
    files = {
        "diagnoses.parquet": diagnoses.to_parquet(),
        "medications.parquet": drugs.to_parquet(),
        "patients.csv": "patient_id,death_date,sex\n1,05/05/2005 12:00:00 AM,-9\n5000,n/a,F",
    }
    cohort = load_files(tmp_path, files, "missing: [2005-05-05, 05/05/2005, -9, N/A, NULL]")
    assert get_labels(cohort) == {"1": CARDIOVASCULAR}
    assert cohort.histories["diagnoses"].vocabulary.tolist() == ["I10"]
    assert cohort.ingestion_report.tables["medications"]["no date"] == 1
    assert cohort.ingestion_report.notes == [
        "1 medication rows have no period or stop, and count as still being taken."
    ]
    assert cohort.ingestion_report.unmapped == {}


def test_placeholder_index_date_of_a_label_is_refused(tmp_path):
    load_rows(tmp_path, make_rows({}))
    (tmp_path / "labels.csv").write_text("patient_id,label,index_date\n5000,none,1900-01-01\n5001,none,2011-01-01")
    assert "1 patients have no index_date, or a placeholder" in get_load_error_message(tmp_path)


def test_row_order_changes_no_placeholder(tmp_path):
    rows = make_rows({"1": [("1900-01-01", "I10"), ("2099-01-01", "I21.9"), (ONSET, "I63.9"), (ONSET, "I61.9")]})
    first = load_rows(tmp_path, rows)
    second = load_rows(tmp_path, random.Random(0).sample(rows, len(rows)))
    assert (first.fingerprint, first.ingestion_report) == (second.fingerprint, second.ingestion_report)


@pytest.mark.parametrize(("patient_count", "expected"), [(1, {"2022-02-22"}), (40, {"2022-02-22"}), (150, set())])
def test_isolated_recent_date_is_real_only_if_many_patients_share_it(patient_count, expected):
    assert find_removed_dates([(index, "2022-02-22") for index in range(patient_count)]) == expected
