"""Risk terms that read the kinds and dates of visits. A hospital visit is inpatient or emergency."""

import numpy as np

from mehpan_ray.data.schema import ACUTE_KINDS, DAYS_PER_YEAR
from mehpan_ray.data.simulator.codes import (
    DIAGNOSIS_CODE_COUNT,
    get_code_catalog,
)
from mehpan_ray.data.simulator.records import OUTPATIENT, SimulatedEvents, SimulatedRecords
from mehpan_ray.data.simulator.risk_terms.common import (
    EFFECT_RANGE,
    sum_by_patient,
    sum_present_effects,
)

MAX_FOLLOW_UP_DELAY_DAYS = 90
READMISSION_DAYS = 90


def compute_visit_kind(records: SimulatedRecords) -> np.ndarray:
    """Count each harmful diagnosis that was ever made at a hospital visit."""
    effects = np.maximum(get_code_catalog().diagnosis_effects, 0)
    return sum_present_effects(records, _select_hospital_events(records), effects)


def draw_follow_up_effects() -> np.ndarray:
    """Return [diagnoses]: an effect for about a third of the 300 most frequent."""
    rng = np.random.default_rng(22)
    is_planted = (get_code_catalog().rank < 300) & (rng.random(DIAGNOSIS_CODE_COUNT) < 1 / 3)
    return is_planted * rng.uniform(*EFFECT_RANGE, DIAGNOSIS_CODE_COUNT)


def compute_follow_up(records: SimulatedRecords) -> np.ndarray:
    """Weight each hospital visit's largest effect by the delay until an outpatient visit or the index date."""
    events = _select_hospital_events(records)
    visit_keys, first_indices, visit_index = np.unique(_get_visit_keys(events), return_index=True, return_inverse=True)
    max_effects = np.zeros(len(visit_keys))
    np.maximum.at(max_effects, visit_index, draw_follow_up_effects()[events.code])
    outpatient_keys = _get_visit_keys(records.diagnoses[records.diagnoses.kind == OUTPATIENT])
    end_keys = np.union1d(outpatient_keys, (np.arange(len(records)) << 16) + 1)  # and the day after each index date
    visits = events[first_indices]
    delay_days = np.minimum(end_keys[np.searchsorted(end_keys, visit_keys, side="right")] - visit_keys, visits.days)
    return sum_by_patient(records, visits, max_effects * np.minimum(delay_days / MAX_FOLLOW_UP_DELAY_DAYS, 1))


def compute_readmission(records: SimulatedRecords) -> np.ndarray:
    """Weight each hospital visit within READMISSION_DAYS of the previous one by that gap, and decay it over years."""
    visits = _select_visits(_select_hospital_events(records))
    gap_days = np.diff(_get_visit_keys(visits))
    decay = np.exp(-visits.days[1:] / (2 * DAYS_PER_YEAR))
    values = (gap_days <= READMISSION_DAYS) * (1 - gap_days / (2 * READMISSION_DAYS)) * decay
    return np.sqrt(sum_by_patient(records, visits[1:], values))


def compute_irregularity(records: SimulatedRecords) -> np.ndarray:
    """Return the coefficient of variation of the gaps into which outpatient visits divide the last two years."""
    events = records.diagnoses
    window_days = 2 * DAYS_PER_YEAR
    visits = _select_visits(events[(events.kind == OUTPATIENT) & (events.days > 0) & (events.days < window_days)])
    is_first = np.diff(visits.patient, prepend=-1) != 0
    gap_days = np.where(is_first, window_days, np.roll(visits.days, 1)).astype(float) - visits.days
    last_gap_days = np.full(len(records), float(window_days))
    np.minimum.at(last_gap_days, visits.patient, visits.days)
    sum_of_squares = sum_by_patient(records, visits, gap_days**2) + last_gap_days**2
    gap_counts = np.bincount(visits.patient, minlength=len(records)) + 1
    return np.sqrt(gap_counts * sum_of_squares / window_days**2 - 1)


def _select_hospital_events(records: SimulatedRecords) -> SimulatedEvents:
    return records.diagnoses[np.isin(records.diagnoses.kind, ACUTE_KINDS)]


def _select_visits(events: SimulatedEvents) -> SimulatedEvents:
    """Return one event for each patient and date."""
    return events[np.unique(_get_visit_keys(events), return_index=True)[1]]


def _get_visit_keys(events: SimulatedEvents) -> np.ndarray:
    """Return a key that ascends with patient and date. Two patients' keys differ by more than any gap in days."""
    return (events.patient.astype(np.int64) << 16) - events.days
