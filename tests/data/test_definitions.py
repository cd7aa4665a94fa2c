"""Definitions and eligibility rules, against a per-patient reference implementation."""

import json
import random
import re
from collections import Counter
from datetime import date, timedelta

import numpy as np
import pytest
from scipy.stats import ks_2samp

from mehpan_ray.data.codes.treatment_sets import parse_treatment_item
from mehpan_ray.data.cohort.case_control import match_control_times
from mehpan_ray.data.cohort.description import describe_definition, describe_rules
from mehpan_ray.data.load import load_cohort, prepare_cohort
from mehpan_ray.data.study import Study, open_study
from mehpan_ray.data.unlabelled import load_unlabelled
from mehpan_ray.errors import UserError
from tests.data.extracts import PLAIN, get_load_error_message, write_extract

FIRST_DATE = date(2013, 2, 15)
DATA_END = FIRST_DATE + timedelta(40)
NEVER = date(2100, 1, 1)
OBSERVATION_GAP_DAYS = 2
HEADERS = {
    "diagnoses": "patient_id,date,code,kind",
    "medications": "patient_id,date,code",
    "procedures": "patient_id,date,code,kind",
    "patients": "patient_id,observed_from,observed_until,death_date,death_cause,birth_date",
    "labels": "patient_id,label,index_date",
}
TABLES_BY_KEY = {"codes": "diagnoses", "medications": "medications", "procedures": "procedures"}
ITEMS = {
    "entry": {"codes": "I10-I15", "medications": "C03-C09", "procedures": "93784-93790"},
    "exclude": {"codes": "O10-O16", "medications": "L01", "procedures": "59*"},
    "first": {"codes": "I50-I50", "medications": "sacubitril", "procedures": "33510", "death_causes": "heart"},
    "second": {"codes": "428-428", "medications": "B01AC*", "procedures": "36.1-36.3", "death_causes": "I60-I69"},
}
MATCHING_CODES = {
    "I10-I15": ["I10", "I15.9"],
    "C03-C09": ["C03AA01", "C09XX01"],
    "93784-93790": ["93788"],
    "O10-O16": ["O16.9"],
    "L01": ["L01BA01"],
    "59*": ["59400"],
    "I50-I50": ["I50.9"],
    "sacubitril": ["Sacubitril"],
    "33510": ["33510"],
    "heart": ["Heart"],
    "428-428": ["428.0"],
    "B01AC*": ["B01AC06"],
    "36.1-36.3": ["36.15"],
    "I60-I69": ["I69.3"],
}
OTHER_CODES = {"codes": ["J45", "I51.9", "429.0"], "medications": ["C02AB01", "C10AA01"], "procedures": ["36200"]}


def generate_patient(rng):
    """All dates are within six weeks, birthdays too, so that every rule's boundaries occur many times."""

    def draw_date(first=0, last=40):
        return FIRST_DATE + timedelta(rng.randint(first, last))

    patient = {}
    for key, table in TABLES_BY_KEY.items():
        rows = [(draw_date(), code) for code in OTHER_CODES[key]]
        for name, items in ITEMS.items():
            row_count = rng.choice([0, 2, 3, 5] if name == "entry" else [0] * 12 + [1, 2, 4])
            last_day = 15 if name == "entry" else 40
            rows += [(draw_date(0, last_day), rng.choice(MATCHING_CODES[items[key]])) for _ in range(row_count)]
        rows = [(*row, rng.choice(["inpatient", "outpatient", "emergency"])) for row in rows]
        patient[table] = rows + rng.sample(rows, 1)
    death = draw_date(10) if rng.random() < 0.3 else None
    birthday = draw_date()
    return patient | {
        "start": draw_date(-5, 10) if rng.random() < 0.6 else None,
        "end": draw_date(15) if rng.random() < 0.4 else DATA_END,
        "death": death,
        "cause": rng.choice(["Heart", "I69.3", "I50.9", "O16.9", "cancer"]) if death else None,
        "birth": rng.choice(
            [None, date(1972, 2, 29), *(birthday.replace(year=year) for year in (1971, 1972, 1972, 1973))]
        ),
    }


def generate_rules(rng):
    def draw_definition(name):
        keys = rng.sample(list(TABLES_BY_KEY), rng.randint(1, 3))
        definition = {key: [ITEMS[name][key]] for key in keys}
        if "death_causes" in ITEMS[name] and rng.random() < 0.6:
            definition["death_causes"] = [ITEMS[name]["death_causes"]]
        if keys != ["medications"] and rng.random() < 0.4:
            definition["kinds"] = ["inpatient", "emergency"]
        return definition | rng.choice([{}, {"min_count": 2}, {"min_count": 2, "within_days": 4}, {"min_count": 3}])

    return {
        "entry": draw_definition("entry"),
        "exclude": draw_definition("exclude"),
        "outcomes": {name: draw_definition(name) for name in ("first", "second")},
        "min_age": rng.choice([40, 41]),
        "max_age": 41,
        "washout_days": rng.randint(1, 10),
        "gap_days": rng.randint(1, 4),
        "index": rng.choice([3, 6, "2013-02-28", "2013-03-01"]),
        "horizon_days": 20,
        "observation_gap_days": OBSERVATION_GAP_DAYS,
        "data_end": str(DATA_END),
    }


def generate_study(seed, patient_count=600):
    rng = random.Random(seed)
    return {f"p{index}": generate_patient(rng) for index in range(patient_count)}, generate_rules(rng)


def write_study(directory, patients, rules, **settings):
    lines = {table: [] for table in HEADERS}
    for patient_id, patient in patients.items():
        demographics = [patient[key] for key in ("start", "end", "death", "cause", "birth")]
        for table, rows in (patient | {"patients": [demographics]}).items():
            for row in rows if table in HEADERS else ():
                cells = [patient_id, *row][: HEADERS[table].count(",") + 1]
                lines[table].append(",".join(str(cell or "") for cell in cells))
    files = {f"{table}.csv": "\n".join([HEADERS[table], *rows]) for table, rows in lines.items() if rows}
    return write_extract(directory, files, json.dumps({"cohort": rules, **settings}))


def find_met_date(patient, definition, *, is_outcome=False):
    dates = sorted(
        {
            row_date
            for key, table in TABLES_BY_KEY.items()
            for item in definition.get(key, [])
            for row_date, code, kind in patient[table]
            if code in MATCHING_CODES[item] and (key == "medications" or kind in definition.get("kinds", [kind]))
        }
    )
    within_days = definition.get("within_days", 1000)
    met_dates = [
        last
        for last in dates
        if sum(0 <= (last - other).days <= within_days for other in dates) >= definition.get("min_count", 1)
    ]
    items = definition.get("codes", []) + definition.get("death_causes", [])
    if is_outcome and any(patient["cause"] in MATCHING_CODES[item] for item in items):
        met_dates.append(patient["death"])
    return min(met_dates, default=NEVER)


def find_onset(patient, rules):
    onsets = [(find_met_date(patient, rules["outcomes"][name], is_outcome=True), name) for name in rules["outcomes"]]
    return min(onsets, key=lambda onset: onset[0])


def find_unmet_rule(patient, rules, index):
    start = patient["start"] or min(row[0] for table in TABLES_BY_KEY.values() for row in patient[table])
    birth = patient["birth"]
    age = birth and index.year - birth.year - ((index.month, index.day) < (birth.month, birth.day))
    if find_met_date(patient, rules["exclude"]) <= index:
        return "excluded"
    if (index - start).days < rules["washout_days"]:
        return "short_observation"
    return "" if birth and rules["min_age"] <= age <= rules["max_age"] else "age_out_of_range"


def select_landmark_reference(patient, rules):
    """Return the index date and the label, or the reason for which the patient is left out."""
    entry = find_met_date(patient, rules["entry"])
    index = entry + timedelta(rules["index"]) if isinstance(rules["index"], int) else date.fromisoformat(rules["index"])
    horizon = index + timedelta(rules["horizon_days"])
    onset, outcome = find_onset(patient, rules)
    death = patient["death"] or NEVER
    last_date = min(patient["end"], death)
    if entry > index or onset <= index or last_date <= index or horizon > DATA_END:
        return "not at risk"
    if unmet_rule := find_unmet_rule(patient, rules, index):
        return unmet_rule
    last_counted_date = min(last_date + timedelta(OBSERVATION_GAP_DAYS), horizon)
    if onset <= last_counted_date:
        return (index, outcome) if (onset - index).days > rules["gap_days"] else "gap"
    return index, "none" if death <= last_counted_date or patient["end"] >= horizon else "censored"


def decode_labels(cohort):
    labels = [cohort.schema.labels[label] for label in cohort.outcomes.label]
    return dict(zip(cohort.patient_id.tolist(), zip(cohort.index_date.tolist(), labels, strict=True), strict=True))


@pytest.mark.parametrize("seed", range(8))
def test_landmark_equals_reference(seed, tmp_path):
    patients, rules = generate_study(seed)
    # Rules read whole codes, and tables that no model reads.
    settings = {"inputs": ["diagnoses"]} if seed % 2 else {"codes": {"medication_prefix": 2, "diagnosis_prefix": 2}}
    cohort = load_cohort(write_study(tmp_path, patients, rules, **settings))
    results = {patient_id: select_landmark_reference(patient, rules) for patient_id, patient in patients.items()}
    assert decode_labels(cohort) == {key: result for key, result in results.items() if isinstance(result, tuple)}
    (_, count_before_gap), (step, count) = cohort.flow[-2:]
    assert step == f"no outcome within {rules['gap_days']} days after the index date"
    assert count_before_gap - count == Counter(results.values())["gap"]


@pytest.mark.parametrize("seed", range(2))
def test_records_after_index_date_do_not_change_who_enters(seed, tmp_path):
    patients, rules = generate_study(seed)
    index = date(2013, 3, 1)
    rules |= {"index": str(index), "gap_days": 0}
    past_patients = {
        patient_id: patient
        | {table: [row for row in patient[table] if row[0] <= index] for table in TABLES_BY_KEY.values()}
        for patient_id, patient in patients.items()
    }
    cohort = load_cohort(write_study(tmp_path / "all", patients, rules))
    past_cohort = load_cohort(write_study(tmp_path / "past", past_patients, rules))
    assert cohort.patient_id.tolist() == past_cohort.patient_id.tolist()


@pytest.mark.parametrize("seed", range(2))
def test_case_control_patients_satisfy_rules_on_index_date(seed, tmp_path):
    patients, rules = generate_study(seed, 1000)
    actual = decode_labels(load_cohort(write_study(tmp_path, patients, rules | {"design": "case_control"})))
    expected_cases = {}
    for patient_id, patient in patients.items():
        onset, outcome = find_onset(patient, rules)
        index = onset - timedelta(1 + rules["gap_days"])
        is_case = (onset - min(patient["end"], patient["death"] or NEVER)).days <= OBSERVATION_GAP_DAYS
        entry = find_met_date(patient, rules["entry"])
        if is_case and entry <= min(index, patient["end"]) and not find_unmet_rule(patient, rules, index):
            expected_cases[patient_id] = (index, outcome)
    assert {key: value for key, value in actual.items() if value[1] != "none"} == expected_cases
    assert 0 < len(expected_cases) < len(actual)
    for patient_id, (index, _) in actual.items():
        assert not find_unmet_rule(patients[patient_id], rules, index)


def test_control_times_match_cases_under_lower_limits():
    rng = np.random.default_rng(0)
    times = rng.integers(0, 1000, 2000)
    min_times = np.where(rng.random(6000) < 0.9, rng.integers(500, 900, 6000), 0)
    max_times = min_times + rng.integers(0, 1000, 6000)
    control_times = match_control_times(times, min_times, max_times)
    is_matched = control_times >= 0
    assert ((min_times <= control_times) & (control_times <= max_times))[is_matched].all()
    assert is_matched.sum() > 500
    assert ks_2samp(times, control_times[is_matched]).statistic < 0.06


def test_rules_apply_to_labels_table(tmp_path):
    patients, rules = generate_study(0)
    rng = random.Random(0)
    expected = {}
    for patient_id, patient in patients.items():
        index, label = FIRST_DATE + timedelta(rng.randint(5, 30)), rng.choice(["none", "first", "second"])
        patient["labels"] = [(label, index)]
        is_after_gap = (find_onset(patient, rules)[0] - index).days > rules["gap_days"]
        if is_after_gap and not find_unmet_rule(patient, rules, index):
            expected[patient_id] = (index, label)
    cohort = load_cohort(write_study(tmp_path, patients, rules | {"outcome_in_history": "exclude"}))
    assert decode_labels(cohort) == expected


def test_saved_rules_apply_to_validation_and_scoring(tmp_path):
    patients, rules = generate_study(1)
    cohort = load_cohort(write_study(tmp_path, patients, rules))
    saved_study = json.loads(json.dumps(cohort.study))
    write_extract(tmp_path, {}, f"cohort: {{data_end: {DATA_END}, min_age: 90}}")
    assert decode_labels(load_cohort(tmp_path, saved_study=saved_study)) == decode_labels(cohort)
    as_of = date(2013, 2, 28)
    scored = load_unlabelled(tmp_path, saved_study, as_of=as_of)
    ordered = [patients[patient_id] for patient_id in scored.patient_id]
    assert scored.unmet_rule.tolist() == [find_unmet_rule(patient, rules, as_of) for patient in ordered]
    assert scored.has_entry.tolist() == [find_met_date(patient, rules["entry"]) <= as_of for patient in ordered]
    assert scored.has_outcome.tolist() == [find_onset(patient, rules)[0] <= as_of for patient in ordered]


def test_diagnosis_known_after_index_date_does_not_exclude(tmp_path):
    diagnoses = """\
        patient_id,date,code,discharge_date
        discharged,2010-01-01,I10,
        discharged,2010-01-05,O14.1,2010-01-11
        in_hospital,2010-01-01,I10,
        in_hospital,2010-01-05,O14.1,2010-01-12
    """
    patients = "patient_id,observed_until\ndischarged,2011-01-01\nin_hospital,2011-01-01"
    study = "cohort: {index: 10, horizon_days: 30, exclude: O10-O16}"
    cohort = load_cohort(write_extract(tmp_path, {"diagnoses.csv": diagnoses, "patients.csv": patients}, study))
    assert cohort.patient_id.tolist() == ["in_hospital"]


def test_default_rules_are_saved_as_in_the_release():
    saved = Study(cohort={"entry": {"codes": "E11*", "min_count": 1}, "exclude": [], "gap_days": 0}).cohort.model_dump()
    assert saved["entry"] == ["E11*"]
    assert not saved.keys() & {"exclude", "min_age", "max_age", "washout_days", "gap_days"}


@pytest.mark.parametrize(
    ("item", "matching_codes", "other_codes"),
    [
        ("C03-C09", "C03 C03AA01 C09XX01", "C02AB01 C10AA01 CAPTOPRIL"),
        ("c09a", "C09A C09AA05", "C09 C09BA02"),
        ("=C09", "C09", "C09AA05"),
        ("B12", "B12", "B120"),
        ("33510-33536", "33510 33536", "33537 335101234"),
        ("36.1-36.3", "361 3615 3639", "36100 364"),
        ("36.x", "36 3615", "37"),
        ("0210-0213", "0210 02135", "0214"),
        ("02100Z0-02139ZZ", "02100Z8 02130Z9", "0214"),
        ("co-amoxiclav", "CO-AMOXICLAV", "CO D"),
        ("50090-347", "50090-347", "50090"),
        ("0002-3227-30", "0002-3227-30", "0002 1000"),
        ("lisinopril*", "LISINOPRIL LISINOPRIL_10MG", "LISINO"),
    ],
)
def test_treatment_item_matches_codes(item, matching_codes, other_codes):
    vocabulary = sorted([*matching_codes.split(), *other_codes.split()])
    actual = [vocabulary[index] for index in parse_treatment_item(item).find_codes(vocabulary)]
    assert actual == sorted(matching_codes.split())


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ("entry: []", "cohort.entry: give at least one code"),
        ("entry: {min_count: 2}", "cohort.entry: give a code set"),
        ("exclude: {drugs: C09}", "cohort.exclude: the keys of a definition are codes, medications"),
        ("exclude: {medications: C09-C03}", "is not a range"),
        ("exclude: {medications: '*'}", "an item is a code"),
        ("exclude: {codes: O10*, within_days: 30}", "min_count must be from 2 to 31; got 1"),
        ("exclude: {codes: O10*, min_count: 0}", "cohort.exclude.min_count: Input should be greater"),
        ("exclude: {codes: O10*, kinds: ward}", "a kind is one of"),
        ("exclude: {medications: C09, kinds: inpatient}", "`kinds` restricts"),
        ("outcomes: {x: {death_causes: heart, min_count: 2}}", "min_count must be 1"),
        ("min_age: 80, max_age: 40", "min_age (80) must not exceed max_age (40)"),
        ("gap_days: 365, horizon_days: 365", "gap_days (365) must be less than horizon_days (365)"),
    ],
)
def test_invalid_rules_are_refused(rules, message, tmp_path):
    with pytest.raises(UserError, match=re.escape(message)):
        open_study(write_extract(tmp_path, {}, f"cohort: {{{rules}}}"))


def test_rules_that_cannot_match_are_reported(tmp_path):
    study = """\
        cohort:
          entry: {codes: hypertension, medications: warfarin}
          exclude: {codes: [E11*, 250*], kinds: other, procedures: 33510, death_causes: accident}
    """
    warnings = " ".join(prepare_cohort(write_extract(tmp_path, PLAIN, study)).ingestion_report.warnings)
    assert "cohort.entry: `medications` matches no code" in warnings
    assert "cohort.exclude lists procedures, and the extract has none" in warnings
    assert "no row has the kind other" in warnings
    assert "`death_causes` under `entry` or `exclude` has no effect" in warnings
    assert "cohort.exclude: `death_causes` matches nothing" in warnings
    write_extract(tmp_path, {}, "cohort: {exclude: {medications: C09AA0}}")
    assert "Write C09AA0* for every code" in get_load_error_message(tmp_path)
    write_extract(tmp_path, {"patients.csv": "patient_id,observed_until\n00712,2018-12-31"}, "cohort: {min_age: 40}")
    assert "need `birth_date`" in get_load_error_message(tmp_path)


def test_rules_are_described():
    definition = {"codes": ["I50-I50"], "medications": ["C03"], "kinds": ["inpatient"], "death_causes": ["heart"]}
    assert describe_definition(definition | {"min_count": 2, "within_days": 90}, 2) == (
        "a diagnosis (I50-I50) at a visit of the kind inpatient or a prescription (C03) on 2 different days within 90 "
        "days, dated at the last of them, or a cause of death (heart)"
    )
    rules = {"entry": "any", "exclude": "O10-O16", "min_age": 0, "max_age": 79, "washout_days": 365, "gap_days": 30}
    study = Study(cohort=rules | {"outcomes": {"stroke_death": {"death_causes": "stroke"}}})
    assert describe_rules(study.to_saved_settings(has_labels=False)) == [
        "A patient entered on first having any diagnosis.",
        "The outcome was stroke death, defined as a cause of death (stroke).",
        "Patients were excluded if by the index date they had a diagnosis (O10-O16).",
        "Patients were at least 0 and at most 79 years old on the index date.",
        "Each had been observed for at least 365 days before the index date.",
        "Patients with an outcome within 30 days after the index date were excluded.",
    ]
