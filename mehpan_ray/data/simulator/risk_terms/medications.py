"""Risk terms that read prescriptions."""

from itertools import combinations

import numpy as np

from mehpan_ray.data.schema import DAYS_PER_YEAR
from mehpan_ray.data.simulator.codes import (
    ANTIHYPERTENSIVES,
    CHRONIC_CONDITIONS,
    DRUG_CODE_COUNT,
    get_code_catalog,
)
from mehpan_ray.data.simulator.records import SimulatedRecords
from mehpan_ray.data.simulator.risk_terms.common import (
    EFFECT_RANGE,
    count_supplied_days,
    find_first_events,
    get_drug_classes,
    sum_by_patient,
)

CURRENT_USE_DAYS = 180
INTERACTING_PAIR_COUNT = 40


def compute_drug_days(records: SimulatedRecords) -> np.ndarray:
    """Weight each planted drug by the log of the months prescribed in the last two years."""
    effects = get_code_catalog().drug_effects
    events = records.medications
    events = events[(effects[events.code] != 0) & (events.days < 2 * DAYS_PER_YEAR)]
    starts, start_index = find_first_events(events)
    months = np.bincount(start_index, events.period) / 30
    return sum_by_patient(records, starts, effects[starts.code] * np.log1p(months))


def draw_escalation_effects() -> np.ndarray:
    """Return [classes]: an effect for about a third of the drug classes."""
    class_count = len(get_drug_classes()[0])
    rng = np.random.default_rng(13)
    return (rng.random(class_count) < 1 / 3) * rng.uniform(*EFFECT_RANGE, class_count)


def compute_escalation(records: SimulatedRecords) -> np.ndarray:
    """Weight each planted class by the log ratio of its distinct drug counts in the last year and the one before."""
    _, drug_classes = get_drug_classes()
    effects = draw_escalation_effects()
    drug_counts = np.zeros((2, len(records), len(effects)))  # [years before the index date, patients, classes]
    for year in range(2):
        events = records.medications[records.medications.days // DAYS_PER_YEAR == year]
        keys = np.unique(events.patient.astype(np.int64) * DRUG_CODE_COUNT + events.code)
        patient, drug = np.divmod(keys, DRUG_CODE_COUNT)
        np.add.at(drug_counts[year], (patient, drug_classes[drug]), 1)
    return (np.log1p(drug_counts[0]) - np.log1p(drug_counts[1])) @ effects


def draw_coprescription_effects() -> tuple[np.ndarray, np.ndarray]:
    """Return [pairs, 2], the interacting classes of long-term drugs, and [pairs], their effects."""
    long_term_drugs = (*ANTIHYPERTENSIVES, *(condition.usual_drug for condition in CHRONIC_CONDITIONS))
    long_term_classes = np.flatnonzero(np.isin(get_drug_classes()[0], [drug[:3] for drug in long_term_drugs]))
    rng = np.random.default_rng(21)
    pairs = rng.choice(np.array([*combinations(long_term_classes, 2)]), INTERACTING_PAIR_COUNT, replace=False)
    return pairs, rng.uniform(*EFFECT_RANGE, INTERACTING_PAIR_COUNT)


def compute_coprescription(records: SimulatedRecords) -> np.ndarray:
    """Weight each planted pair of classes by the log of the months of the last year in which both were in supply."""
    pairs, effects = draw_coprescription_effects()
    events = records.medications[records.medications.days - records.medications.period < DAYS_PER_YEAR]
    event_classes = get_drug_classes()[1][events.code]
    window_days = np.full(len(records), DAYS_PER_YEAR)

    def count_class_days(classes: np.ndarray) -> np.ndarray:
        return count_supplied_days(events[np.flatnonzero(np.isin(event_classes, classes))], window_days)

    days_by_class = {drug_class: count_class_days(drug_class) for drug_class in np.unique(pairs)}
    overlaps = np.array([days_by_class[pair[0]] + days_by_class[pair[1]] - count_class_days(pair) for pair in pairs])
    return effects @ np.log1p(overlaps / 30)


def draw_oversupply_effects() -> np.ndarray:
    """Return [drugs]: an effect for half of the usual drugs of the 80 most frequent chronic conditions."""
    rng = np.random.default_rng(101)
    catalog = get_code_catalog()
    drugs = np.unique(catalog.treatments[_find_frequent_codes(catalog.chronic_table, 80), 0])
    effects = np.zeros(DRUG_CODE_COUNT)
    effects[drugs] = (rng.random(len(drugs)) < 0.5) * rng.uniform(*EFFECT_RANGE, len(drugs))
    return effects


def compute_oversupply(records: SimulatedRecords) -> np.ndarray:
    """Return the log of the weighted weeks of supply that remained at the refills of the last two years."""
    effects = draw_oversupply_effects()
    events = records.medications[effects[records.medications.code] != 0]
    events = events[np.lexsort((events.code, events.patient))]
    previous, current = events[:-1], events[1:]
    is_refill = (previous.patient == current.patient) & (previous.code == current.code)
    is_counted = is_refill & (current.days < 2 * DAYS_PER_YEAR)
    remaining_days = np.maximum(previous.period - (previous.days - current.days), 0)
    return np.log1p(sum_by_patient(records, current, is_counted * effects[current.code] * remaining_days / 7))


def draw_new_use_effects() -> np.ndarray:
    """Return [drugs]: an effect for 40 of the 100 most frequent drugs that are not specific to a diagnosis."""
    rng = np.random.default_rng(106)
    values = rng.uniform(*EFFECT_RANGE, 40)
    effects = np.zeros(DRUG_CODE_COUNT)
    effects[rng.choice(_find_frequent_codes(get_code_catalog().drug_table, 100), len(values), replace=False)] = values
    return effects


def compute_new_use(records: SimulatedRecords) -> np.ndarray:
    """Count each planted drug of the last CURRENT_USE_DAYS as harmful if it is new, and as protective if it is not."""
    effects = draw_new_use_effects()
    events = records.medications[effects[records.medications.code] != 0]
    starts, start_index = find_first_events(events)
    is_current = np.bincount(start_index, events.days < CURRENT_USE_DAYS) > 0
    values = is_current * effects[starts.code] * (2 * np.exp(-starts.days / DAYS_PER_YEAR) - 1)
    return sum_by_patient(records, starts, values)


def _find_frequent_codes(inverse_cdf_table: np.ndarray, count: int) -> np.ndarray:
    return np.argsort(-np.bincount(inverse_cdf_table.ravel()), kind="stable")[:count]
