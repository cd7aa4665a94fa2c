"""Risk terms that read diagnosis codes and their dates."""

import numpy as np

from mehpan_ray.data.schema import DAYS_PER_YEAR
from mehpan_ray.data.simulator.codes import (
    DIAGNOSIS_CODE_COUNT,
    get_code_catalog,
)
from mehpan_ray.data.simulator.records import SimulatedRecords
from mehpan_ray.data.simulator.risk_terms.common import (
    EFFECT_RANGE,
    GROUP_COUNT,
    compute_days_since_group,
    draw_chronic_effects,
    find_first_events,
    find_last_events,
    get_chapters,
    get_diagnosis_groups,
    sum_by_patient,
    sum_present_effects,
)

MIN_CONFIRMATION_DAYS = 30


def compute_presence(records: SimulatedRecords) -> np.ndarray:
    """Count each planted diagnosis once, whatever its date."""
    return sum_present_effects(records, records.diagnoses, get_code_catalog().diagnosis_effects)


def compute_subtype_log_odds(records: SimulatedRecords) -> np.ndarray:
    """Return the log odds that a case is cardiovascular, up to a constant."""
    return 1.5 * sum_present_effects(records, records.diagnoses, get_code_catalog().subtype_effects)


def compute_recency(records: SimulatedRecords) -> np.ndarray:
    """Decay each planted diagnosis from its last date, with a time constant of 60 to 730 days by code."""
    catalog = get_code_catalog()
    events = find_last_events(records.diagnoses, catalog.diagnosis_effects != 0)
    decay_days = np.array([60, 180, 365, 730])[catalog.rank[events.code] % 4]
    return sum_by_patient(records, events, catalog.diagnosis_effects[events.code] * np.exp(-events.days / decay_days))


def compute_order(records: SimulatedRecords) -> np.ndarray:
    """Score which group of each pair of diagnosis groups occurred last, whatever the dates."""
    days = compute_days_since_group(records, records.diagnoses, get_diagnosis_groups())
    return np.nansum(np.sign(days[:, 0::2] - days[:, 1::2]) * np.linspace(1.3, 0.7, GROUP_COUNT // 2), axis=1)


def compute_hierarchy(records: SimulatedRecords) -> np.ndarray:
    """Give every rare code the effect of its three-character parent. A quarter of the parents have one."""
    catalog = get_code_catalog()
    parents = np.unique(catalog.diagnoses.astype("U3"), return_inverse=True)[1]
    rng = np.random.default_rng(3)
    signs = rng.choice([0, 1, -1], DIAGNOSIS_CODE_COUNT, p=[0.75, 0.125, 0.125])
    parent_effects = signs * rng.uniform(0.6, 1.4, DIAGNOSIS_CODE_COUNT)
    return sum_present_effects(records, records.diagnoses, parent_effects[parents] * (catalog.rank >= 300))


def get_latent_severity(records: SimulatedRecords) -> np.ndarray:
    return records.severity


def draw_duration_effects() -> np.ndarray:
    return draw_chronic_effects(12, planted_count=60, candidate_count=150)


def compute_duration(records: SimulatedRecords) -> np.ndarray:
    """Weight each planted condition by the log of the years since its first code, if a later code confirms it."""
    effects = draw_duration_effects()
    events = records.diagnoses[effects[records.diagnoses.code] != 0]
    onsets, onset_index = find_first_events(events)
    is_confirmed = np.bincount(onset_index, onsets.days[onset_index] - events.days >= MIN_CONFIRMATION_DAYS) > 0
    return sum_by_patient(records, onsets, is_confirmed * effects[onsets.code] * np.log1p(onsets.days / DAYS_PER_YEAR))


def draw_multimorbidity_effects() -> np.ndarray:
    return draw_chronic_effects(23, planted_count=80, candidate_count=200)


def compute_multimorbidity(records: SimulatedRecords) -> np.ndarray:
    """Sum each ICD chapter's largest planted effect, and the products of those over all pairs of chapters."""
    effects = draw_multimorbidity_effects()
    chapters = get_chapters()
    events = find_last_events(records.diagnoses, effects != 0)
    max_effects = np.zeros((len(records), chapters.max() + 1))
    np.maximum.at(max_effects, (events.patient, chapters[events.code]), effects[events.code])
    total = max_effects.sum(axis=1)
    return total + (total**2 - (max_effects**2).sum(axis=1)) / 2


def draw_deficit_weights() -> np.ndarray:
    """Return [diagnoses]: the weights of a frailty index over half of the 400 most frequent diagnoses."""
    rng = np.random.default_rng(104)
    rank = get_code_catalog().rank
    is_planted = (rank > 0) & (rank <= 400) & (rng.random(DIAGNOSIS_CODE_COUNT) < 0.5)
    return is_planted * rng.uniform(*EFFECT_RANGE, DIAGNOSIS_CODE_COUNT)


def compute_decline(records: SimulatedRecords) -> np.ndarray:
    """Return the log of the factor by which the frailty index grew in the last year."""
    weights = draw_deficit_weights()
    onsets, _ = find_first_events(records.diagnoses[weights[records.diagnoses.code] != 0])
    current_index, previous_index = (
        sum_by_patient(records, onsets, weights[onsets.code] * (onsets.days >= days)) for days in (0, DAYS_PER_YEAR)
    )
    return np.log((2 + current_index) / (2 + previous_index))
