"""Each risk term against a worked example or a per-patient reference implementation."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pytest

from mehpan_ray.data.simulator.codes import get_code_catalog
from mehpan_ray.data.simulator.mechanisms import MECHANISMS
from mehpan_ray.data.simulator.records import (
    EMERGENCY,
    INPATIENT,
    OUTPATIENT,
    SimulatedEvents,
    SimulatedRecords,
    draw_records,
)
from mehpan_ray.data.simulator.risk_terms import cross_table, visits
from mehpan_ray.data.simulator.risk_terms import diagnoses as diagnosis_terms
from mehpan_ray.data.simulator.risk_terms import medications as medication_terms
from mehpan_ray.data.simulator.risk_terms.common import get_chapters, get_drug_classes

PATIENT_COUNT = 300
# The reference implementations need these once per patient.
get_oversupply_effects = cache(medication_terms.draw_oversupply_effects)
get_new_use_effects = cache(medication_terms.draw_new_use_effects)
Events = Sequence[tuple[int, int, int | np.integer, int]]


def build_records(diagnoses: Events = (), medications: Events = ()) -> SimulatedRecords:
    """Return three patients' records from (patient, days before the index date, code, period) events."""

    def build_events(events: Events) -> SimulatedEvents:
        ordered = sorted(events, key=lambda event: (event[0], -event[1], event[2]))
        patient, days, code, period = np.array(ordered, np.int16).reshape(-1, 4).T
        return SimulatedEvents(
            patient.astype(np.int32), days, code, np.ones(len(days), np.uint8), period.astype(np.uint8)
        )

    return SimulatedRecords(
        diagnoses=build_events(diagnoses), medications=build_events(medications), age=np.zeros(3), severity=np.zeros(3)
    )


def test_untreated_matches_worked_example() -> None:
    effect = cross_table.draw_untreated_effects()
    condition = np.flatnonzero(effect)[0]
    usual, second = get_code_catalog().treatments[condition, :2]
    unrelated = np.setdiff1d(np.arange(10), get_code_catalog().treatments[condition])[0]
    records = build_records(
        [(0, 500, condition, 0), (0, 50, condition, 0), (1, 100, condition, 0)],
        [
            (0, 385, usual, 30),  # 10 days fall in the last year
            (0, 300, usual, 90),  # 90
            (0, 280, second, 14),  # none are new
            (0, 220, second, 30),  # 20 are new
            (0, 100, unrelated, 90),
            (0, 5, usual, 30),  # 5 come before the index date
            (1, 120, usual, 30),  # 10 follow the diagnosis
            (2, 120, usual, 30),  # no diagnosis
        ],
    )
    assert cross_table.compute_untreated(records) == pytest.approx(
        effect[condition] * np.array([365 - 125, 100 - 10, 0]) / 365
    )


def test_duration_matches_worked_example() -> None:
    effect = diagnosis_terms.draw_duration_effects()
    one, two = np.flatnonzero(effect)[:2]
    unplanted = np.flatnonzero(effect == 0)[0]
    confirmed = [(0, 1095, one, 0), (0, 400, one, 0), (0, 3, one, 0), (0, 365, two, 0), (0, 335, two, 0)]
    ignored = [(1, 730, one, 0), (1, 701, one, 0), (1, 90, two, 0), (2, 900, unplanted, 0), (2, 9, unplanted, 0)]
    expected = [effect[one] * np.log(1 + 3) + effect[two] * np.log(1 + 1), 0, 0]
    assert diagnosis_terms.compute_duration(build_records(confirmed + ignored)) == pytest.approx(expected)


def test_escalation_matches_worked_example() -> None:
    _, drug_class = get_drug_classes()
    effect = medication_terms.draw_escalation_effects()
    planted = np.flatnonzero(effect)[0]
    unplanted = np.flatnonzero(effect[drug_class] == 0)[0]
    a, b, c = np.flatnonzero(drug_class == planted)[:3]
    one_to_three = [(0, 365, a, 30), (0, 364, a, 30), (0, 200, b, 30), (0, 100, b, 30), (0, 0, c, 30)]
    two_to_none = [(1, 730, a, 30), (1, 729, b, 30), (1, 400, c, 30)]
    switched = [(2, 500, a, 30), (2, 50, b, 30), (2, 20, unplanted, 30)]
    records = build_records(medications=one_to_three + two_to_none + switched)
    assert medication_terms.compute_escalation(records) == pytest.approx(effect[planted] * np.log([4 / 2, 1 / 3, 1]))


def test_coprescription_matches_worked_example() -> None:
    pairs, effect = medication_terms.draw_coprescription_effects()
    (a, also_a), (b, _) = (np.flatnonzero(get_drug_classes()[1] == one)[:2] for one in pairs[0])
    ten_days = [(0, 385, a, 30), (0, 400, b, 90)]
    twenty_days = [(0, 100, a, 30), (0, 95, also_a, 14), (0, 90, b, 60)]
    five_days = [(1, 20, a, 90), (1, 5, b, 30)]
    consecutive = [(2, 200, a, 30), (2, 200, also_a, 30), (2, 170, b, 30)]
    records = build_records(medications=ten_days + twenty_days + five_days + consecutive)
    assert medication_terms.compute_coprescription(records) == pytest.approx(
        effect[0] * np.log([1 + 30 / 30, 1 + 5 / 30, 1])
    )


def test_follow_up_matches_worked_example() -> None:
    effect = visits.draw_follow_up_effects()
    unplanted, mild, severe = np.argsort(effect)[[0, -2, -1]]
    events = {
        (0, 500, mild, 0): INPATIENT,  # the larger effect counts, with a delay of 30 days
        (0, 500, severe, 0): INPATIENT,
        (0, 470, unplanted, 0): OUTPATIENT,
        (0, 9, mild, 0): EMERGENCY,  # 9 days to the index date
        (1, 300, mild, 0): EMERGENCY,  # the maximum delay, since a hospital visit does not end it
        (1, 290, unplanted, 0): INPATIENT,
        (1, 100, unplanted, 0): OUTPATIENT,
        (2, 200, severe, 0): OUTPATIENT,
    }
    records = build_records([*events])
    records = replace(records, diagnoses=replace(records.diagnoses, kind=np.array([*events.values()])))
    expected = [effect[severe] * 30 / 90 + effect[mild] * 9 / 90, effect[mild], 0]
    assert visits.compute_follow_up(records) == pytest.approx(expected)


def test_multimorbidity_matches_worked_example() -> None:
    effect = diagnosis_terms.draw_multimorbidity_effects()
    chapter = get_chapters()
    planted = np.flatnonzero(effect)
    unplanted = np.flatnonzero(effect == 0)[0]
    system = np.bincount(chapter[planted]).argmax()
    a, b = planted[chapter[planted] == system][:2]
    other = planted[chapter[planted] != system][0]
    one_system = [(0, 900, a, 0), (0, 50, a, 0), (0, 10, b, 0)]
    two_systems = [(1, 900, a, 0), (1, 10, other, 0)]
    expected = [max(effect[a], effect[b]), effect[a] + effect[other] + effect[a] * effect[other], 0]
    records = build_records([*one_system, *two_systems, (2, 10, unplanted, 0)])
    assert diagnosis_terms.compute_multimorbidity(records) == pytest.approx(expected)


def test_reactions_matches_worked_example() -> None:
    effect = cross_table.draw_reaction_effects()
    system, drug_class = np.argwhere(effect)[0]
    a, b, c = np.flatnonzero(get_chapters() == system)[:3]
    unrelated = np.flatnonzero(effect[get_chapters(), drug_class] == 0)[0]
    drug = np.flatnonzero(get_drug_classes()[1] == drug_class)[0]
    twice = [(0, 299, a, 0), (0, 250, a, 0), (0, 250, unrelated, 0), (0, 210, b, 0)]
    known_same_day_or_late = [(1, 400, a, 0), (1, 290, a, 0), (1, 300, b, 0), (1, 209, c, 0)]
    records = build_records(
        [*twice, *known_same_day_or_late, (2, 0, a, 0)], [(0, 300, drug, 30), (1, 300, drug, 30), (1, 220, drug, 30)]
    )
    assert cross_table.compute_reactions(records) == pytest.approx([np.log(1 + 2 * effect[system, drug_class]), 0, 0])


class Event(NamedTuple):
    days: int
    code: int
    kind: int
    period: int


def get_history(rows: SimulatedEvents, patient: int) -> list[Event]:
    events = rows[rows.patient == patient]
    return [Event(*map(int, event)) for event in zip(events.days, events.code, events.kind, events.period, strict=True)]


def compute_oversupply_reference(diagnoses: list[Event], medications: list[Event]) -> float:
    effect = get_oversupply_effects()
    weeks = 0.0
    supply_end: dict[int, int] = {}
    for prescription in medications:
        if prescription.code in supply_end and supply_end[prescription.code] < prescription.days < 730:
            weeks += effect[prescription.code] * (prescription.days - supply_end[prescription.code]) / 7
        supply_end[prescription.code] = prescription.days - prescription.period
    return math.log(1 + weeks)


def compute_readmission_reference(diagnoses: list[Event], medications: list[Event]) -> float:
    visit_days = sorted({event.days for event in diagnoses if event.kind != OUTPATIENT})
    readmissions = [(day, before - day) for day, before in pairwise(visit_days) if before - day <= 90]
    return math.sqrt(sum((1 - gap / 180) * math.exp(-day / 730) for day, gap in readmissions))


def compute_syndromes_reference(diagnoses: list[Event], medications: list[Event]) -> float:
    coded, taken = ({event.code for event in events if event.days < 1095} for events in (diagnoses, medications))
    score = 0.0
    for syndrome in cross_table.draw_syndrome_criteria():
        met_count = sum(
            any(code in coded or get_code_catalog().treatments[code, 0] in taken for code in codes)
            for codes in syndrome
        )
        if met_count >= 3:
            score += 1 + (met_count - 3) / 4
    return score


def compute_decline_reference(diagnoses: list[Event], medications: list[Event]) -> float:
    effect = diagnosis_terms.draw_deficit_weights()
    current_index = sum(effect[code] for code in {event.code for event in diagnoses})
    before = sum(effect[code] for code in {event.code for event in diagnoses if event.days >= 365})
    return math.log(2 + current_index) - math.log(2 + before)


def compute_irregularity_reference(diagnoses: list[Event], medications: list[Event]) -> float:
    days = {0, 730} | {event.days for event in diagnoses if event.kind == OUTPATIENT and event.days < 730}
    gaps = [earlier - later for later, earlier in pairwise(sorted(days))]
    return statistics.pstdev(gaps) / statistics.mean(gaps)


def compute_new_use_reference(diagnoses: list[Event], medications: list[Event]) -> float:
    effect = get_new_use_effects()
    total = 0.0
    for drug in {prescription.code for prescription in medications if prescription.days < 180}:
        start_days = max(prescription.days for prescription in medications if prescription.code == drug)
        total += effect[drug] * (2 * math.exp(-start_days / 365) - 1)
    return total


REFERENCES = {
    "oversupply": compute_oversupply_reference,
    "readmission": compute_readmission_reference,
    "syndromes": compute_syndromes_reference,
    "decline": compute_decline_reference,
    "irregularity": compute_irregularity_reference,
    "new_use": compute_new_use_reference,
}


@pytest.fixture(scope="module")
def records() -> SimulatedRecords:
    return draw_records(PATIENT_COUNT, np.random.default_rng(0), progression=False)


@pytest.mark.parametrize("mechanism", REFERENCES)
def test_term_equals_reference(records: SimulatedRecords, mechanism: str) -> None:
    (term,) = MECHANISMS[mechanism]
    expected = [
        REFERENCES[mechanism](get_history(records.diagnoses, i), get_history(records.medications, i))
        for i in range(PATIENT_COUNT)
    ]
    assert np.std(expected) > 0.1
    assert term(records) == pytest.approx(expected)


@pytest.mark.parametrize("mechanism", REFERENCES)
def test_term_is_zero_for_empty_records(records: SimulatedRecords, mechanism: str) -> None:
    (term,) = MECHANISMS[mechanism]
    no_events = records.diagnoses[np.arange(0)]
    assert term(replace(records, diagnoses=no_events, medications=no_events)).tolist() == [0] * PATIENT_COUNT
