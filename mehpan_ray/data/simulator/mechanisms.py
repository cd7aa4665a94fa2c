"""A mechanism is a weighted sum of risk terms, which gives a patient's log odds of an outcome up to a constant."""

from collections.abc import Callable

import numpy as np

from mehpan_ray.data.simulator.records import SimulatedRecords
from mehpan_ray.data.simulator.risk_terms import cross_table, diagnoses, medications, visits

RiskTerm = Callable[[SimulatedRecords], np.ndarray]

# The weights are scaled so that each true risk has an AUROC of about 0.87.
MECHANISMS: dict[str, dict[RiskTerm, float]] = {
    "mixed": {
        diagnoses.compute_presence: 0.35,
        diagnoses.compute_recency: 1.05,
        visits.compute_visit_kind: 0.45,
        medications.compute_drug_days: 0.95,
        diagnoses.compute_order: 0.55,
    },
    "additive": {diagnoses.compute_presence: 0.96},
    "recency": {diagnoses.compute_recency: 2.3},
    "order": {diagnoses.compute_order: 1.5, diagnoses.compute_presence: 0.35},
    "hierarchy": {diagnoses.compute_hierarchy: 1.14, diagnoses.compute_presence: 0.35},
    "progression": {diagnoses.get_latent_severity: 1.78, diagnoses.compute_presence: 0.35},
    "duration": {diagnoses.compute_duration: 1.82},
    "multimorbidity": {diagnoses.compute_multimorbidity: 1.06},
    "decline": {diagnoses.compute_decline: 7.61},
    "escalation": {medications.compute_escalation: 0.57},
    "coprescription": {medications.compute_coprescription: 1.1},
    "oversupply": {medications.compute_oversupply: 1.44},
    "new_use": {medications.compute_new_use: 1.73},
    "follow_up": {visits.compute_follow_up: 2.13},
    "readmission": {visits.compute_readmission: 3.71},
    "irregularity": {visits.compute_irregularity: 7.33},
    "interactions": {cross_table.compute_interactions: 1.2, diagnoses.compute_presence: 0.35},
    "untreated": {cross_table.compute_untreated: 2.41},
    "reactions": {cross_table.compute_reactions: 1.6},
    "syndromes": {cross_table.compute_syndromes: 1.26},
}
# The names of release 0.1.0, which commands and stored runs may still use.
MECHANISM_ALIASES = {
    "alder": "untreated",
    "birch": "duration",
    "cedar": "escalation",
    "elm": "coprescription",
    "fir": "follow_up",
    "hazel": "multimorbidity",
    "larch": "reactions",
    "maple": "oversupply",
    "oak": "readmission",
    "pine": "syndromes",
    "rowan": "decline",
    "spruce": "irregularity",
    "willow": "new_use",
}
