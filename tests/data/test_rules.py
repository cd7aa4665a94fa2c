"""Cohort selection against a per-patient reference implementation, and its protection against leakage."""

import math
import random
from datetime import date, timedelta

import numpy as np
import pytest
from scipy.stats import ks_2samp
from sklearn.metrics import roc_auc_score

from mehpan_ray.data.cohort import packing
from mehpan_ray.data.load import load_cohort
from mehpan_ray.data.sources import views
from mehpan_ray.data.summary import require_sample_size
from mehpan_ray.data.unlabelled import load_unlabelled
from mehpan_ray.errors import UserError
from tests.data.extracts import (
    DIAGNOSES,
    EXPECTED,
    PLAIN,
    decode_cohort,
    decode_events,
    get_load_error_message,
    write_extract,
)

HEADERS = {
    "diagnoses": "patient_id,date,code,kind",
    "medications": "patient_id,date,code,period,stop,type",
    "patients": "patient_id,observed_until,death_date",
}
KINDS = ["outpatient", "inpatient", "emergency"]
TYPES = ["pill", "injection", "infusion"]


def to_test_date(offset_days):
    return None if offset_days is None else date(2012, 2, 25) + timedelta(offset_days)


def generate_boundary_cases(seed, patients=2500):
    """Return records whose dates are all within three weeks, so that every rule's boundaries occur many times."""
    rng = random.Random(seed)

    def draw_optional_date(probability):
        return to_test_date(rng.randint(0, 20)) if rng.random() < probability else None

    records_by_patient = {}
    for patient in range(patients):
        probabilities = {"I10": 0.8, "4019": 0.2, "I214": 0.25, "I639": 0.25, "E11": 0.9, "J45": 0.9, "A00": 0.5}
        diagnoses = [
            (draw_optional_date(probability), code, rng.choice(KINDS))
            for code, probability in [*probabilities.items(), *list(probabilities.items())[4:]]
        ]
        drugs = [
            (
                draw_optional_date(0.5),
                rng.choice("AB"),
                rng.choice([None, None, 0, 2.5, 30, -1]),
                draw_optional_date(0.7),
                rng.choice(TYPES[:2]),
            )
            for _ in range(8)
        ]
        records_by_patient[f"p{patient}"] = {
            "diagnoses": [row for row in diagnoses + diagnoses[-1:] if row[0]],
            "medications": [row for row in drugs if row[0]],
            "patients": [(draw_optional_date(0.6), draw_optional_date(0.2))],
        }
    return records_by_patient


def write_records(directory, records_by_patient, study, *, shuffle=0):
    files = {}
    for table, header in HEADERS.items():
        rows = [
            ",".join("" if cell is None else str(cell) for cell in (patient, *row))
            for patient, record in records_by_patient.items()
            for row in record.get(table, [])
        ]
        random.Random(shuffle).shuffle(rows)
        files[f"{table}.csv"] = "\n".join([header, *rows])
    return write_extract(directory, files, study)


def get_observation_end(record):
    return record["patients"][0][0] or max(
        (r[0] for r in record["diagnoses"] + record["medications"]), default=date.min
    )


def select_cohort_reference(record, index, horizon_days, data_end, max_events):
    def find_first_date(*codes):
        return min((event_date for event_date, code, _ in record["diagnoses"] if code in codes), default=date.max)

    entry = find_first_date("I10", "4019")
    cardiovascular_onset = find_first_date("I214")
    cerebrovascular_onset = find_first_date("I639")
    if entry == date.max:
        return None
    index = entry + timedelta(index) if isinstance(index, int) else index
    horizon = index + timedelta(horizon_days)
    end = get_observation_end(record)
    death = record["patients"][0][1] or date.max
    if (
        entry > index
        or cardiovascular_onset <= index
        or cerebrovascular_onset <= index
        or end <= index
        or death <= index
        or horizon > data_end
    ):
        return None
    if min(cardiovascular_onset, cerebrovascular_onset) <= horizon:
        label, follow_up_end = (
            ("cardiovascular", cardiovascular_onset)
            if cardiovascular_onset <= cerebrovascular_onset
            else ("cerebrovascular", cerebrovascular_onset)
        )
    elif death <= horizon or end >= horizon:
        label, follow_up_end = "none", min(death, horizon)
    else:
        label, follow_up_end = "censored", end
    diagnoses = {(str(event_date), code, kind) for event_date, code, kind in record["diagnoses"] if event_date <= index}
    drugs = {
        (
            str(event_date),
            code,
            drug_type,
            max(0, min((index - event_date).days, ((stop or index) - event_date).days if period is None else period)),
        )
        for event_date, code, period, stop, drug_type in record["medications"]
        if event_date <= index
    }
    diagnoses = sorted(diagnoses, key=lambda row: (*row[:2], KINDS.index(row[2])))[-max_events:]
    drugs = sorted(drugs, key=lambda row: (*row[:2], TYPES.index(row[2]), row[3]))[-max_events:]
    return (label, diagnoses, drugs), str(index), (follow_up_end - index).days


@pytest.mark.parametrize(
    ("index", "horizon", "data_end", "max_events"),
    [
        (3, 6, None, 256),
        (0, 1, None, 1),
        (to_test_date(8), 12, None, 3),
        (to_test_date(7), 5, to_test_date(12), 256),
        (5, 4, to_test_date(15), 2),
    ],
)
def test_landmark_equals_reference(index, horizon, data_end, max_events, tmp_path, monkeypatch):
    monkeypatch.setattr(views, "BATCH_ROWS", 500)
    records_by_patient = generate_boundary_cases(horizon)
    assert len(records_by_patient) > 2 * 2**packing.PATIENT_BITS
    study = f"max_events: {max_events}\ncohort: {{index: {index}, horizon_days: {horizon}, data_end: {data_end or ''}}}"
    cohort = load_cohort(write_records(tmp_path, records_by_patient, study))
    last_day = data_end or max(map(get_observation_end, records_by_patient.values()))
    expected = {
        patient_id: reference
        for patient_id in sorted(records_by_patient)
        if (reference := select_cohort_reference(records_by_patient[patient_id], index, horizon, last_day, max_events))
    }
    timing = zip(cohort.index_date.astype(str), cohort.outcomes.follow_up_days, strict=True)
    assert [
        (patient_id, (decoded, *days))
        for (patient_id, decoded), days in zip(decode_cohort(cohort).items(), timing, strict=True)
    ] == list(expected.items())
    assert len({reference[0][0] for reference in expected.values()}) == (3 if horizon == 1 else 4)
    days = [[date.fromisoformat(row[0]) for row in reference[0][1]] for reference in expected.values()]
    durations = [max(math.log((history[-1] - event_date).days + 1), 1) for history in days for event_date in history]
    np.testing.assert_allclose(cohort.histories["diagnoses"].duration, durations, rtol=1e-6)


@pytest.mark.parametrize("design", ["landmark", "case_control"])
def test_cohort_is_invariant_to_row_order(design, tmp_path):
    study = f"cohort: {{design: {design}, index: 3, horizon_days: 6}}"
    first, second = (
        load_cohort(write_records(tmp_path / str(i), generate_boundary_cases(1, 400), study, shuffle=i)) for i in (1, 2)
    )
    assert (first.fingerprint, first.flow, first.ingestion_report) == (
        second.fingerprint,
        second.flow,
        second.ingestion_report,
    )


def test_inputs_ignore_events_after_index_date(tmp_path):
    records_by_patient = generate_boundary_cases(2, 400)
    study = "cohort: {index: 3, horizon_days: 6, data_end: 2012-03-16}"
    before = load_cohort(write_records(tmp_path, records_by_patient, study))
    for patient, index in zip(before.patient_id, before.index_date.tolist(), strict=True):
        record = records_by_patient[patient]
        later = index + timedelta(1)
        record["diagnoses"] += [
            (later, "000NEW", "inpatient"),
            (later, "I214", "emergency"),
            (later, "E11", "inpatient"),
        ]
        record["medications"] = [
            (event_date, code, period, later + timedelta(50) if not stop or stop > index else stop, drug_type)
            for event_date, code, period, stop, drug_type in record["medications"]
        ] + [(later, "000NEW", 9, None, "pill")]
    after = load_cohort(write_records(tmp_path, records_by_patient, study))
    assert after.outcomes.is_case.all()
    assert not before.outcomes.is_case.all()
    for first, second in zip(before.histories.tables, after.histories.tables, strict=True):
        np.testing.assert_equal(vars(first), vars(second))


def test_case_control_matches_history_lengths(tmp_path):
    rng = random.Random(0)
    records_by_patient = {}
    for patient in range(3000):
        span = rng.randint(1, 1000)
        onset = rng.randint(1, 1000) if patient % 4 == 0 else None
        rows = [(to_test_date(offset_days), "I10", "outpatient") for offset_days in range(0, max(span, onset or 0), 50)]
        records_by_patient[f"p{patient}"] = {
            "diagnoses": rows + ([(to_test_date(onset), "I639", "inpatient")] if onset else []),
            "patients": [(to_test_date(max(span, onset or 0)), None)],
        }
    cohort = load_cohort(write_records(tmp_path, records_by_patient, "cohort: {design: case_control}"))
    is_case = cohort.outcomes.is_case
    since_entry = cohort.index_date.astype(int)
    for patient, index, is_patient_case in zip(cohort.patient_id, cohort.index_date.tolist(), is_case, strict=True):
        record = records_by_patient[patient]
        assert (
            index == record["diagnoses"][-1][0] - timedelta(1)
            if is_patient_case
            else to_test_date(0) <= index < get_observation_end(record)
        )
    assert cohort.retrospective
    assert is_case.sum() == 750
    assert (~is_case).sum() > 1500
    assert ks_2samp(since_entry[is_case], since_entry[~is_case]).statistic < 0.06
    assert roc_auc_score(is_case, cohort.histories["diagnoses"].lengths) == pytest.approx(0.5, abs=0.03)


def test_data_end_ignores_outlier_date(tmp_path):
    records_by_patient = generate_boundary_cases(3, 1200)
    study = "cohort: {index: 3, horizon_days: 6}"
    flow = load_cohort(write_records(tmp_path, records_by_patient, study)).flow
    records_by_patient["open"] = {"patients": [(date(9999, 12, 31), None)]}
    assert load_cohort(write_records(tmp_path, records_by_patient, study)).flow[1:] == flow[1:]
    records_by_patient["mistyped"] = {"diagnoses": [(date(2021, 3, 1), "J45", "outpatient")]}
    records_by_patient["open"] = {}
    assert load_cohort(write_records(tmp_path, records_by_patient, study)).flow[1:] == flow[1:]


def test_suggested_settings_give_enough_patients(tmp_path):
    records_by_patient = {
        f"p{i}": {
            "diagnoses": [
                (to_test_date(0), "I10", "outpatient"),
                (to_test_date(200), "I214" if i % 2 else "J45", "inpatient"),
            ],
            "patients": [(to_test_date(1000), None)],
        }
        for i in range(80)
    }
    message = get_load_error_message(write_records(tmp_path, records_by_patient, None))
    assert '"horizon within the data' in message
    assert "`index: 180` with `horizon_days: 730` gives 40 cases" in message
    require_sample_size(
        cohort := load_cohort(write_records(tmp_path, records_by_patient, "cohort: {index: 180, horizon_days: 730}"))
    )
    assert cohort.outcomes.is_case.sum() == 40
    with pytest.raises(UserError, match="none had an outcome within horizon_days"):
        require_sample_size(
            load_cohort(write_records(tmp_path, records_by_patient, "cohort: {index: 0, horizon_days: 100}"))
        )


LABELS = "patient_id,label,index_date\n00712,Cerebrovascular,2010-03-02\n90210,none,2010-07-03\n"


def test_labels_table_sets_labels_and_index_dates(tmp_path):
    cohort = load_cohort(write_extract(tmp_path, PLAIN | {"labels.csv": LABELS}))
    assert decode_cohort(cohort) == {
        "00712": ("cerebrovascular", EXPECTED["00712"][1], [("2010-01-15", "C09AA05", "pill", 46)]),
        "90210": ("none", EXPECTED["90210"][1][:1], EXPECTED["90210"][2]),
    }
    assert not cohort.retrospective
    assert cohort.outcomes.horizon_days is None
    assert decode_cohort(load_cohort(write_extract(tmp_path, {}, "cohort: {use_labels: false}"))) == EXPECTED


def test_labels_table_refuses_leaking_labels(tmp_path):
    write_extract(tmp_path, PLAIN | {"labels.csv": LABELS + "90210,none,2010-07-04"})
    assert "1 patients have rows that disagree" in get_load_error_message(tmp_path)
    assert "maps: {label" in get_load_error_message(
        write_extract(tmp_path, {"labels.csv": "patient_id,label\n00712,1\n90210,0"})
    )
    assert "histories_already_cut" in get_load_error_message(
        write_extract(tmp_path, {}, "maps: {label: {1: case, 0: none}}")
    )
    study = "maps: {label: {1: case, 0: none}}\ncohort:\n  histories_already_cut: true\n"
    assert "1 labelled patients have a cardiovascular" in get_load_error_message(write_extract(tmp_path, {}, study))
    cohort = load_cohort(write_extract(tmp_path, {}, study + "  outcome_in_history: exclude"))
    assert cohort.retrospective
    assert decode_cohort(cohort) == {"90210": EXPECTED["90210"]}


def test_prefixes_truncate_inputs_but_not_outcomes(tmp_path):
    files = {"diagnoses.csv": DIAGNOSES + "90210,2010-02-03,401.1,outpatient\n90210,2010-02-03,410429000,"}
    study = "codes: {diagnosis_prefix: 3, medication_prefix: 4}\ncohort: {cardiovascular: [I21.4]}"
    actual = decode_cohort(load_cohort(write_extract(tmp_path, PLAIN | files, study)))
    assert actual["00712"][0] == "cardiovascular"
    assert [[row[1] for row in rows] for rows in actual["90210"][1:]] == [["401", "410429000", "NA"], ["A10A"]]


def test_saved_rules_apply_to_another_extract(tmp_path):
    study = "codes: {diagnosis_prefix: 3}\nmax_events: 1\ncohort: {index: 2010-06-01, data_end: 2016-01-01}"
    internal = load_cohort(write_extract(tmp_path / "internal", PLAIN, study))
    renamed = {"diagnoses.csv": DIAGNOSES.replace("code", "icd"), "labels.csv": LABELS}
    external = write_extract(
        tmp_path / "external", PLAIN | renamed, "columns: {diagnoses: {code: icd}}\ncohort: {index: 0}"
    )
    assert load_cohort(external, saved_study=internal.study).fingerprint == internal.fingerprint
    with pytest.raises(UserError, match="labels table"):
        load_cohort(tmp_path / "internal", saved_study=load_cohort(external).study)

    past = load_unlabelled(external, internal.study, as_of=date(2010, 6, 1))
    for first, second in zip(internal.histories.tables, past.histories.tables, strict=True):
        np.testing.assert_equal(vars(first), vars(second))
    assert past.has_entry.all()
    assert not past.has_outcome.any()
    assert load_unlabelled(external, internal.study, as_of=date(2010, 1, 15)).has_entry.tolist() == [True, False]
    current = load_unlabelled(external, internal.study)
    assert current.has_outcome.tolist() == [True, False]
    assert decode_events(current.histories["diagnoses"], 0, current.as_of[0]) == [("2012-05-25", "I21", "emergency")]
