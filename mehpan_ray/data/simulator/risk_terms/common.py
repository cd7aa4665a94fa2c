"""Aggregations and code groupings that several risk terms use."""

import numpy as np

from mehpan_ray.data.schema import DAYS_PER_YEAR
from mehpan_ray.data.simulator.codes import DIAGNOSIS_CODE_COUNT, get_code_catalog
from mehpan_ray.data.simulator.records import SimulatedEvents, SimulatedRecords

GROUP_COUNT = 12
EFFECT_RANGE = (0.5, 1.5)


def sum_by_patient(records: SimulatedRecords, events: SimulatedEvents, values: np.ndarray) -> np.ndarray:
    return np.bincount(events.patient, values, minlength=len(records))


def find_first_events(events: SimulatedEvents) -> tuple[SimulatedEvents, np.ndarray]:
    """Return each patient's first event of each code, and the index into those for each of `events`."""
    keys = (events.patient.astype(np.int64) << 16) + events.code
    _, first_indices, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return events[first_indices], inverse


def find_last_events(events: SimulatedEvents, code_mask: np.ndarray) -> SimulatedEvents:
    """Return each patient's last event of each code in `code_mask`."""
    return find_first_events(events[np.flatnonzero(code_mask[events.code])[::-1]])[0]


def sum_present_effects(records: SimulatedRecords, events: SimulatedEvents, effects: np.ndarray) -> np.ndarray:
    """Return the sum of `effects` over each patient's distinct codes."""
    events = find_last_events(events, effects != 0)
    return sum_by_patient(records, events, effects[events.code])


def compute_days_since_group(records: SimulatedRecords, events: SimulatedEvents, groups: np.ndarray) -> np.ndarray:
    """Return [patients, GROUP_COUNT]: days since the last code of each group, or NaN. `groups` is -1 for no group."""
    events = events[groups[events.code] >= 0]
    days = np.full((len(records), GROUP_COUNT), np.nan)
    np.fmin.at(days, (events.patient, groups[events.code]), events.days.astype(float))
    return days


def count_supplied_days(prescriptions: SimulatedEvents, window_days: np.ndarray) -> np.ndarray:
    """Return on how many of each patient's last `window_days`, at most a year, any of `prescriptions` was in supply."""
    # The patients' years are concatenated on one axis, so that a running maximum merges overlapping supplies.
    start, end = (
        prescriptions.patient * DAYS_PER_YEAR - np.clip(days, 0, window_days[prescriptions.patient])
        for days in (prescriptions.days, prescriptions.days - prescriptions.period)
    )
    previous_end = np.maximum.accumulate(np.concatenate([[-DAYS_PER_YEAR], end]))[:-1]
    new_days = np.maximum(end - np.maximum(start, previous_end), 0)
    return np.bincount(prescriptions.patient, new_days, minlength=len(window_days))


def get_diagnosis_groups() -> np.ndarray:
    """Return [diagnoses]: the most frequent codes after hypertension in groups of ten, and -1 for the others."""
    rank = get_code_catalog().rank
    return np.where((rank > 0) & (rank <= 10 * GROUP_COUNT), rank % GROUP_COUNT, -1)


def get_chapters() -> np.ndarray:
    """Return [diagnoses]: the index of each code's first letter, which stands for its organ system."""
    return np.unique(get_code_catalog().diagnoses.astype("U1"), return_inverse=True)[1]


def get_drug_classes() -> tuple[np.ndarray, np.ndarray]:
    """Return the three-character ATC classes, and each drug's index into them."""
    return np.unique(get_code_catalog().drugs.astype("U3"), return_inverse=True)


def draw_chronic_effects(seed: int, *, planted_count: int, candidate_count: int) -> np.ndarray:
    """Return [diagnoses]: an effect for `planted_count` of the `candidate_count` most frequent chronic conditions."""
    rng = np.random.default_rng(seed)
    catalog = get_code_catalog()
    chronic_codes = np.flatnonzero(np.bincount(catalog.chronic_table.ravel()))
    candidates = chronic_codes[np.argsort(catalog.rank[chronic_codes])[:candidate_count]]
    values = rng.uniform(*EFFECT_RANGE, planted_count)
    effects = np.zeros(DIAGNOSIS_CODE_COUNT)
    effects[rng.choice(candidates, planted_count, replace=False)] = values
    return effects
