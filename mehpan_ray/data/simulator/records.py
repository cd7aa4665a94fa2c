"""Draws patients' visits, diagnoses and prescriptions up to the index date."""

from dataclasses import dataclass, fields

import numpy as np

from mehpan_ray.data.schema import DAYS_PER_YEAR, KINDS, TYPES
from mehpan_ray.data.simulator.codes import PROFILE_COUNT, TREATMENT_COUNT, get_code_catalog

ENTRY_DAYS = 365  # the first hypertension code comes this long before the index date
MAX_EVENT_COUNT = 256  # the events of a history that a study keeps by default, and that the risk terms read
MAX_CHRONIC_COUNT = 6  # per patient, including hypertension
STAGE_COUNT = 6
MARKERS_PER_STAGE = 8
OUTPATIENT, INPATIENT, EMERGENCY = (KINDS.index(kind) for kind in ("outpatient", "inpatient", "emergency"))


@dataclass(frozen=True, eq=False)
class SimulatedEvents:
    """One table's events, ordered by patient, date and code."""

    patient: np.ndarray
    days: np.ndarray  # before the index date
    code: np.ndarray
    kind: np.ndarray
    period: np.ndarray  # 0 for a diagnosis

    def __getitem__(self, indices: np.ndarray | slice) -> "SimulatedEvents":
        return SimulatedEvents(*(getattr(self, field.name)[indices] for field in fields(self)))

    def select_newest(self) -> "SimulatedEvents":
        """Return each patient's newest MAX_EVENT_COUNT events."""
        ends = np.cumsum(np.bincount(self.patient))
        return self[ends[self.patient] - np.arange(len(self.patient)) <= MAX_EVENT_COUNT]


@dataclass(frozen=True, kw_only=True, eq=False)
class SimulatedRecords:
    diagnoses: SimulatedEvents
    medications: SimulatedEvents
    age: np.ndarray
    severity: np.ndarray  # of the latent disease, a year after the index date

    def __len__(self) -> int:
        return len(self.age)


def _build_events(
    patient: np.ndarray, days: np.ndarray, code: np.ndarray, kind: np.ndarray, period: np.ndarray
) -> SimulatedEvents:
    """Return the events in order, with one for each patient, date and code."""
    indices = np.unique(((patient.astype(np.int64) << 16) - days << 16) + code, return_index=True)[1]
    columns = (patient.astype(np.int32), days.astype(np.int16), code.astype(np.int16))
    return SimulatedEvents(*columns, kind.astype(np.uint8), period.astype(np.uint8))[indices]


def _compute_lengths(median: float, log_ratio: np.ndarray) -> np.ndarray:
    return np.clip(np.rint(median * np.exp(log_ratio)), 1, 3000).astype(np.int64)


def _get_stage_markers() -> np.ndarray:
    """Return [stages, markers]: the codes that indicate each stage of the latent disease."""
    return np.argsort(get_code_catalog().rank)[600 : 600 + STAGE_COUNT * MARKERS_PER_STAGE].reshape(STAGE_COUNT, -1)


def draw_records(patient_count: int, rng: np.random.Generator, *, progression: bool) -> SimulatedRecords:
    catalog = get_code_catalog()
    utilization = rng.standard_normal(patient_count)
    lengths = _compute_lengths(27, utilization)  # a median of 25 after same-day duplicates are removed
    patient = np.repeat(np.arange(patient_count), lengths)
    starts = np.cumsum(lengths) - lengths
    event_count = len(patient)

    # A visit has two or three diagnoses on average, and visits grow more frequent with time.
    is_visit_start = rng.random(event_count) < 0.42
    is_visit_start[starts] = True
    visit = np.cumsum(is_visit_start) - 1
    span_days = np.minimum(ENTRY_DAYS + rng.gamma(3, 400, patient_count) * np.exp(0.3 * utilization), 7000)
    visit_days = (span_days[patient[is_visit_start]] * rng.random(visit[-1] + 1) ** 1.4).astype(np.int64)
    visit_days[visit[starts]] = ENTRY_DAYS
    days = visit_days[visit]
    kind = rng.choice([OUTPATIENT, INPATIENT, EMERGENCY], len(visit_days), p=[0.84, 0.09, 0.07])[visit]

    # Chronic conditions recur from their onset. Every other diagnosis is acute.
    profile = rng.integers(PROFILE_COUNT, size=patient_count)
    table_size = catalog.acute_table.shape[1]
    chronic_codes = catalog.chronic_table[
        profile[:, None], rng.integers(table_size, size=(patient_count, MAX_CHRONIC_COUNT))
    ]
    onset_days = span_days[:, None] * rng.uniform(0.1, 1.6, (patient_count, MAX_CHRONIC_COUNT))
    chronic_codes[:, 0] = catalog.hypertension_index
    onset_days[:, 0] = ENTRY_DAYS
    chronic_count = 2 + rng.binomial(MAX_CHRONIC_COUNT - 2, 1 / (1 + np.exp(-0.7 * utilization)))
    chronic_index = rng.integers(chronic_count[patient])
    is_recurrence = (rng.random(event_count) < 0.6) & (days <= onset_days[patient, chronic_index])
    acute_code = catalog.acute_table[profile[patient], rng.integers(table_size, size=event_count)]
    code = np.where(is_recurrence, chronic_codes[patient, chronic_index], acute_code)

    # A latent disease progresses at a patient-specific rate, and is observed only through the markers of its stage.
    severity = rng.standard_normal(patient_count)
    progression_rate = rng.gamma(1.5, 0.2, patient_count)
    if progression:
        observed_severity = (
            severity[patient] - progression_rate[patient] * days / DAYS_PER_YEAR + rng.normal(0, 0.4, event_count)
        )
        stage = np.clip(np.floor(observed_severity / 0.9 + 3.5), 0, STAGE_COUNT - 1).astype(np.int64)
        marker = _get_stage_markers()[stage, rng.integers(MARKERS_PER_STAGE, size=event_count)]
        code = np.where(rng.random(event_count) < 0.25, marker, code)
    code[starts] = catalog.hypertension_index

    # A prescription follows a diagnosis, at its visit or, for a chronic condition, as a later refill.
    drug_lengths = _compute_lengths(68, 0.8 * utilization + 0.6 * rng.standard_normal(patient_count)) * (
        rng.random(patient_count) > 0.02
    )
    drug_patient = np.repeat(np.arange(patient_count), drug_lengths)
    prescription_count = len(drug_patient)
    indication = starts[drug_patient] + rng.integers(lengths[drug_patient])
    drug = np.where(
        rng.random(prescription_count) < 0.7,
        catalog.treatments[code[indication], rng.choice(TREATMENT_COUNT, prescription_count, p=[0.5, 0.25, 0.15, 0.1])],
        rng.choice(catalog.drug_table, prescription_count),
    )
    delay_days = np.where(
        is_recurrence[indication],
        30 * rng.integers(6, size=prescription_count),
        rng.integers(3, size=prescription_count),
    )
    drug_days = np.where(delay_days <= days[indication], days[indication] - delay_days, days[indication])
    is_parenteral = (kind[indication] != OUTPATIENT) & (rng.random(prescription_count) < 0.4)
    drug_type = np.where(is_parenteral, rng.integers(2, 4, prescription_count), catalog.drug_types[drug])
    supply_index = rng.integers(3, size=patient_count)[drug_patient] + rng.integers(2, size=prescription_count)
    period = np.where(
        is_recurrence[indication],
        np.array([14, 30, 60, 90])[supply_index],
        rng.choice([3, 5, 7, 14], prescription_count),
    )
    period = np.where(drug_type == TYPES.index("pill"), period, 1)

    return SimulatedRecords(
        diagnoses=_build_events(patient, days, code, kind, np.zeros(event_count)),
        medications=_build_events(drug_patient, drug_days, drug, drug_type, period),
        age=np.clip(50 + 3 * chronic_count + rng.normal(0, 11, patient_count), 25, 95),
        severity=severity + progression_rate,
    )
