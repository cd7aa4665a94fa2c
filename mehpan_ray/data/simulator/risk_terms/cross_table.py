"""Risk terms that relate diagnoses to prescriptions."""

import numpy as np

from mehpan_ray.data.schema import DAYS_PER_YEAR
from mehpan_ray.data.simulator.codes import (
    DRUG_CODE_COUNT,
    get_code_catalog,
)
from mehpan_ray.data.simulator.records import SimulatedRecords
from mehpan_ray.data.simulator.risk_terms.common import (
    EFFECT_RANGE,
    GROUP_COUNT,
    compute_days_since_group,
    count_supplied_days,
    draw_chronic_effects,
    find_first_events,
    get_chapters,
    get_diagnosis_groups,
    get_drug_classes,
    sum_by_patient,
)

REACTION_DAYS = 90
SYNDROME_COUNT = 3
CRITERION_COUNT = 5  # per syndrome
CODES_PER_CRITERION = 4
SYNDROME_EFFECTS = np.array([0, 0, 0, 1, 1.25, 1.5])  # by the number of criteria met


def compute_interactions(records: SimulatedRecords) -> np.ndarray:
    """Score the XOR of pairs of diagnosis groups, and the AND of a diagnosis group and a drug group."""
    drugs = np.arange(DRUG_CODE_COUNT)
    drug_groups = np.where(drugs % 5, -1, drugs // 5 % GROUP_COUNT)
    has_diagnosis = ~np.isnan(compute_days_since_group(records, records.diagnoses, get_diagnosis_groups()))
    has_drug = ~np.isnan(compute_days_since_group(records, records.medications, drug_groups))
    signs = np.resize([1.0, -1.0], GROUP_COUNT // 2)
    has_both = (has_diagnosis & has_drug)[:, : len(signs)]
    return (has_diagnosis[:, 0::2] ^ has_diagnosis[:, 1::2]) @ signs + has_both @ signs[::-1]


def draw_untreated_effects() -> np.ndarray:
    effects = draw_chronic_effects(11, planted_count=20, candidate_count=40)
    effects[get_code_catalog().hypertension_index] = 1.5
    return effects


def compute_untreated(records: SimulatedRecords) -> np.ndarray:
    """Weight each planted condition by the fraction of the last year in which it was known and had no drug supply."""
    effects = draw_untreated_effects()
    scores = np.zeros(len(records))
    for condition in np.flatnonzero(effects):
        diagnoses = records.diagnoses[np.flatnonzero(records.diagnoses.code == condition)]
        known_days = np.zeros(len(records), np.int64)
        np.maximum.at(known_days, diagnoses.patient, np.minimum(diagnoses.days, DAYS_PER_YEAR))
        is_treatment = np.isin(records.medications.code, get_code_catalog().treatments[condition])
        supplied_days = count_supplied_days(records.medications[np.flatnonzero(is_treatment)], known_days)
        scores += effects[condition] * (known_days - supplied_days) / DAYS_PER_YEAR
    return scores


def draw_reaction_effects() -> np.ndarray:
    """Return [chapters, classes]: an effect for about a tenth of the pairs of an ICD chapter and a drug class."""
    shape = get_chapters().max() + 1, len(get_drug_classes()[0])
    rng = np.random.default_rng(24)
    return (rng.random(shape) < 0.1) * rng.uniform(*EFFECT_RANGE, shape)


def compute_reactions(records: SimulatedRecords) -> np.ndarray:
    """Return the log of the summed effects of new diagnoses within REACTION_DAYS after the start of a drug class."""
    effects = draw_reaction_effects()
    prescriptions = records.medications
    start_days = np.full((len(records), effects.shape[1]), -1, np.int16)
    np.maximum.at(start_days, (prescriptions.patient, get_drug_classes()[1][prescriptions.code]), prescriptions.days)
    onsets, _ = find_first_events(records.diagnoses)
    lag_days = start_days[onsets.patient] - onsets.days[:, None]  # [onsets, classes]
    onset_index, drug_class = np.nonzero((lag_days > 0) & (lag_days <= REACTION_DAYS))
    reactions = onsets[onset_index]
    return np.log1p(sum_by_patient(records, reactions, effects[get_chapters()[reactions.code], drug_class]))


def draw_syndrome_criteria() -> np.ndarray:
    """Return [syndromes, criteria, codes]: frequent diagnoses, any of which meets its criterion."""
    shape = (SYNDROME_COUNT, CRITERION_COUNT, CODES_PER_CRITERION)
    frequent_codes = np.argsort(get_code_catalog().rank)[1 : 1 + np.prod(shape)]
    return np.random.default_rng(103).permutation(frequent_codes).reshape(shape)


def compute_syndromes(records: SimulatedRecords) -> np.ndarray:
    """Score each syndrome by its criteria that a diagnosis, or its usual drug, met in the last three years."""
    diagnosis_criteria = draw_syndrome_criteria()
    drug_criteria = get_code_catalog().treatments[diagnosis_criteria, 0]
    is_met = np.zeros((len(records), SYNDROME_COUNT, CRITERION_COUNT), bool)
    for events, criteria in ((records.diagnoses, diagnosis_criteria), (records.medications, drug_criteria)):
        events = events[events.days < 3 * DAYS_PER_YEAR]
        for syndrome, criterion in np.ndindex(SYNDROME_COUNT, CRITERION_COUNT):
            is_met[events.patient[np.isin(events.code, criteria[syndrome, criterion])], syndrome, criterion] = True
    return SYNDROME_EFFECTS[is_met.sum(axis=2)].sum(axis=1)
