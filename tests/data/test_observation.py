"""Observation periods, deaths and history codes, on worked examples and against a day-by-day reference."""

import random
from datetime import date, timedelta

import pytest

from tests.data.populations import (
    BACKGROUND_IDS,
    CARDIOVASCULAR,
    CEREBROVASCULAR,
    END,
    ENTRY,
    LAYOUTS,
    ONSET,
    get_labels,
    load_files,
    make_files,
    make_rows,
    to_csv,
)

PATIENT_HEADER = "patient_id,observed_from,observed_until,death_date,death_cause"
START = "2009-01-01"


def make_period_files(patients):
    """`patients` maps an id to its (date, code) pairs and its rows of the patients table."""
    rows = [(patient, START, END, None, None) for patient in BACKGROUND_IDS]
    rows += [
        (patient, *row, *[None] * (4 - len(row)))
        for patient, (_, patient_rows) in patients.items()
        for row in patient_rows
    ]
    diagnoses = make_rows({patient: records for patient, (records, _) in patients.items()})
    return {"diagnoses.csv": to_csv("patient_id,date,code", diagnoses), "patients.csv": to_csv(PATIENT_HEADER, rows)}


def test_follow_up_ends_with_the_period_that_holds_the_index_date(tmp_path):
    first_period = (START, "2011-12-31")  # 364 days after the index date
    patients = {
        "touching": ([], [first_period, ("2012-01-01", END)]),
        "gap_31": ([], [first_period, ("2012-02-01", END)]),
        "gap_32": ([], [first_period, ("2012-02-02", END)]),
        "nested": ([], [("2010-06-01", "2010-07-01"), (START, END), ("2012-01-01", "2012-02-01")]),
        "outcome_in_next_period": ([(ONSET, "I21.9")], [first_period, ("2013-01-01", END)]),
        "outcome_within_gap": ([("2012-01-31", "I21.9")], [first_period]),
        "outcome_after_gap": ([("2012-02-01", "I21.9")], [first_period]),
        "death_within_gap": ([], [(*first_period, "2012-01-31")]),
        "death_after_gap": ([], [(*first_period, "2012-02-01")]),
        "observed_after_horizon": ([], [("2016-06-01", END)]),
        "observed_from_next_day": ([], [("2011-01-02", END)]),
        "index_in_gap": ([], [(START, "2010-06-01"), ("2011-06-01", END)]),
        "index_in_second_period": ([], [(START, "2010-02-01"), ("2011-01-01", END)]),
        "outcome_before_observation": ([("2005-01-01", "I63.9")], [(START, END)]),
        "placeholder_start": ([(END, "J45")], [("2099-01-01", None)]),
        "no_second_start": ([], [first_period, (None, END)]),
        "no_first_end": ([(END, "J45")], [(START, None), ("2017-01-01", END)]),
    }
    assert get_labels(load_files(tmp_path, make_period_files(patients)), with_days=True) == {
        **dict.fromkeys(
            ["touching", "gap_31", "nested", "index_in_second_period", "placeholder_start"], ("none", 1825)
        ),
        **dict.fromkeys(
            ["gap_32", "outcome_in_next_period", "outcome_after_gap", "death_after_gap", "no_second_start"],
            ("censored", 364),
        ),
        "outcome_within_gap": (CARDIOVASCULAR, 395),
        "death_within_gap": ("none", 395),
    }


@pytest.mark.parametrize("gap_days", [0, 3])
def test_landmark_equals_a_day_by_day_reference(gap_days, tmp_path):
    rng = random.Random(gap_days)
    index_date = date(2011, 1, 1)

    def format_day(day):
        return None if day is None else str(index_date + timedelta(day))

    patients = {}
    expected = {}
    for patient in map(str, range(1500)):
        periods = [(start, start + rng.randint(0, 18)) for start in rng.sample(range(-10, 20), rng.randint(1, 3))]
        onset, history, death = (rng.randint(-2, 30) if rng.random() < 0.3 else None for _ in range(3))
        records = [(format_day(day), code) for day, code in ((onset, "I63.9"), (history, "I25.2")) if day is not None]
        patients[patient] = records, [(*map(format_day, period), format_day(death)) for period in periods]

        covered = {day for start, end in periods for day in range(start, end + 1)}
        covered |= {day for a in covered for b in covered if 0 < b - a <= gap_days + 1 for day in range(a, b)}
        if not {0, 1} <= covered or any(day is not None and day <= 0 for day in (onset, history, death)):
            continue
        last_day = next(day for day in range(60) if day + 1 not in covered)
        onset, history, death = (99 if day is None else day for day in (onset, history, death))
        limit = min(min(last_day, death) + gap_days, 20)
        if onset <= min(limit, history + gap_days):
            expected[patient] = (CEREBROVASCULAR, onset)
        elif history <= limit:
            expected[patient] = ("censored", min(history, last_day, death))
        elif death <= limit or last_day >= 20:
            expected[patient] = ("none", death if death <= limit else 20)
        else:
            expected[patient] = ("censored", last_day)
    study = f"cohort: {{horizon_days: 20, observation_gap_days: {gap_days}}}"
    cohort = load_files(tmp_path, make_period_files(patients), study)
    names = cohort.schema.labels
    rows = zip(cohort.patient_id, cohort.outcomes.label, cohort.outcomes.follow_up_days, strict=True)
    assert {patient: (names[label], days) for patient, label, days in rows if patient in patients} == expected
    assert len(expected) > 300


def test_cause_of_death_is_an_outcome_and_is_counted(tmp_path):
    death_row = (START, ONSET, ONSET)
    patients = {
        "infarction": ([], [(*death_row, "I21.9")]),
        "several_causes": ([], [(*death_row, "J18.9; I64")]),
        "cancer": ([], [(*death_row, "C34.9")]),
        "no_cause": ([], [death_row]),
        "earlier_stroke": ([("2012-01-01", "I63.9")], [(*death_row, "I21.9")]),
        "left_earlier": ([], [(START, "2011-12-31", ONSET, "I21.9")]),
        "local_word": ([], [(*death_row, "heart")]),
    }
    cohort = load_files(
        tmp_path, make_period_files(patients), "cohort: {cardiovascular: [cardiovascular, other:heart]}"
    )
    assert get_labels(cohort) == {
        **dict.fromkeys(["infarction", "local_word"], CARDIOVASCULAR),
        **dict.fromkeys(["several_causes", "earlier_stroke"], CEREBROVASCULAR),
        **dict.fromkeys(["cancer", "no_cause"], "none"),
        "left_earlier": "censored",
    }
    assert cohort.ingestion_report.case_codes == {
        CARDIOVASCULAR: {"HEART (cause of death)": 1, "I219 (cause of death)": 1},
        CEREBROVASCULAR: {"I639": 1, "I64 (cause of death)": 1},
    }
    assert (cohort.ingestion_report.deaths_without_outcome, cohort.ingestion_report.warnings) == (2, [])
    assert "causes of death are words" in load_files(tmp_path, {}, "{}").ingestion_report.warnings[0]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_labels(layout, tmp_path):
    last_visit = (END, "J45")
    dropout_visit = ("2012-03-31", "J45")
    records = {
        "1": [dropout_visit],  # dies two years later
        "2": [dropout_visit],  # dies within the gap
        "3": [dropout_visit, ("2037-07-07", "J45")],
        "4": [("1900-01-01", "I10"), (ONSET, "I21.9"), last_visit],
        "5": [last_visit],  # "died" in 1900
        "6": [("2010-05-20", "Z86.73"), last_visit],
        "7": [(ONSET, "I25.2"), last_visit],
        "8": [(ONSET, "E11.9;I63.9"), last_visit],
        "9": [(ONSET, "I21.9 A"), last_visit],
        "10": [(ONSET, "Z95.5"), (ONSET, "I21.4"), last_visit],
        "11": [("1840-12-31", "I63.9"), last_visit],
    }
    deaths = {"1": "2014-05-20", "2": "2012-04-10", "5": "1900-01-01"}
    assert get_labels(load_files(tmp_path, make_files(layout, make_rows(records), deaths))) == {
        **dict.fromkeys(["1", "3", "7"], "censored"),
        **dict.fromkeys(["2", "5", "9"], "none"),
        **dict.fromkeys(["4", "10"], CARDIOVASCULAR),
        "8": CEREBROVASCULAR,
    }


def test_case_control_counts_only_observed_and_dated_outcomes(tmp_path):
    patients = {
        "case": ([(ONSET, "I21.9")], [(START, END)]),
        "returned_sick": ([("2018-01-01", "I21.9")], [(START, "2016-01-01")]),
        "history_first": ([("2012-01-01", "Z86.73"), (ONSET, "I21.9")], [(START, END)]),
        "history_only": ([(ONSET, "I25.2")], [(START, END)]),
        "onset_before_observation": ([(ONSET, "I21.9")], [("2015-01-01", END)]),
    }
    cohort = load_files(tmp_path, make_period_files(patients), "cohort: {design: case_control}")
    assert get_labels(cohort) == {"case": CARDIOVASCULAR, "returned_sick": "none"}


def test_synthea_is_observed_for_the_exported_years(tmp_path):
    conditions = [(patient, ENTRY, None, "59621000") for patient in BACKGROUND_IDS]
    conditions += [(patient, "1990-01-01", None, "59621000") for patient in ("early", "died_early")]
    conditions.append(("fatal", ENTRY, None, "59621000"))
    encounters = [(f"e{patient}", patient, END, "1", None) for patient in [*BACKGROUND_IDS, "early"]]
    encounters += [
        ("d1", "died_early", "1994-01-05", "308646001", None),
        ("d2", "fatal", ONSET, "308646001", "22298006"),
    ]
    files = {
        "conditions.csv": to_csv("PATIENT,START,STOP,CODE", conditions),
        "encounters.csv": to_csv("Id,PATIENT,START,CODE,REASONCODE", encounters),
        "patients.csv": to_csv("Id,DEATHDATE", [("died_early", "1994-01-01"), ("fatal", "2013-06-10")]),
        "careplans.csv": to_csv("Id,START,STOP,PATIENT,ENCOUNTER,CODE", []),
    }
    expected = {"died_early": "none", "fatal": CARDIOVASCULAR}
    assert get_labels(load_files(tmp_path, files)) == expected
    assert get_labels(load_files(tmp_path, files, "history_years: 0")) == expected | {"early": "none"}
    # A complete export has conditions that ended long ago.
    resolved = [(patient, "1995-01-01", "1995-01-15", "444814009") for patient in BACKGROUND_IDS[:10]]
    files["conditions.csv"] = to_csv("PATIENT,START,STOP,CODE", conditions + resolved)
    assert get_labels(load_files(tmp_path, files, "{}")) == expected | {"early": "none"}


def test_data_start_begins_observation(tmp_path):
    files = make_files("tables", make_rows({"1": [("1995-03-10", "I10"), (END, "J45")]}))
    assert get_labels(load_files(tmp_path, files)) == {"1": "none"}
    assert get_labels(load_files(tmp_path, files, "cohort: {data_start: 2010-01-01}")) == {}
