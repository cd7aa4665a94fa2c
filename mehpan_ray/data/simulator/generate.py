"""A simulated cohort: records, the risk that they imply, and outcomes drawn from that risk."""

import hashlib
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

import numpy as np
from scipy.special import expit

from mehpan_ray.data import packed
from mehpan_ray.data.codes.shipped_sets import DEFAULT_OUTCOMES
from mehpan_ray.data.schema import EVENT_TABLES, NONE, SEX, STATIC_FEATURES, Schema
from mehpan_ray.data.simulator.codes import get_code_catalog
from mehpan_ray.data.simulator.full_records import CODE_WEIGHT, draw_full_records
from mehpan_ray.data.simulator.mechanisms import MECHANISM_ALIASES, MECHANISMS
from mehpan_ray.data.simulator.records import ENTRY_DAYS, SimulatedEvents, draw_records
from mehpan_ray.data.simulator.risk_terms.diagnoses import compute_subtype_log_odds
from mehpan_ray.errors import UserError

PAPER_PATIENTS = 62_878
PAPER_CARDIOVASCULAR = 5_704
PAPER_CEREBROVASCULAR = 6_454
DEFAULT_PATIENTS = 6_000
MIN_PATIENTS = 20
MAX_PATIENTS = 2_000_000
HORIZON_DAYS = 1825
ONSET_SHAPE = 1.5  # onset times are log-logistic: the odds of disease by day t grow as t ** ONSET_SHAPE
BLOCK_SIZE = 8192  # patients drawn at a time, which bounds the working memory
SCHEMA = Schema(outcomes=DEFAULT_OUTCOMES, horizon_days=HORIZON_DAYS)
FULL_SCHEMA = replace(SCHEMA, tables=EVENT_TABLES, static_features=STATIC_FEATURES)
CARDIOVASCULAR_LABEL, CEREBROVASCULAR_LABEL = map(SCHEMA.labels.index, DEFAULT_OUTCOMES)
STUDY = {"cohort": {"design": "landmark", "entry": "hypertension", "index": ENTRY_DAYS, "horizon_days": HORIZON_DAYS}}


@dataclass(frozen=True, kw_only=True, eq=False)
class Simulation:
    name: str
    seed: int
    diagnoses: SimulatedEvents
    medications: SimulatedEvents
    further_inputs: packed.Histories  # procedures, measurements, age and sex under `full`, and otherwise no input
    index_date: np.ndarray
    birth_date: np.ndarray
    sex: np.ndarray
    outcomes: packed.Outcomes  # as observed, after censoring
    true_label: np.ndarray  # without censoring
    log_odds: np.ndarray  # of any outcome within the horizon

    @property
    def patient_id(self) -> np.ndarray:
        return np.char.mod("P%07d", np.arange(1, len(self.sex) + 1))

    @property
    def true_risk(self) -> np.ndarray:
        return self.true_risk_by(HORIZON_DAYS)

    def true_risk_by(self, days: float) -> np.ndarray:
        return expit(self.log_odds + ONSET_SHAPE * np.log(days / HORIZON_DAYS))

    @property
    def true_risk_auroc(self) -> float:
        """The upper bound of any model's expected AUROC on these patients."""
        from sklearn.metrics import roc_auc_score  # slow to import

        return float(roc_auc_score(self.true_label != NONE, self.log_odds))

    def cohort(self) -> packed.Cohort:
        """Return the cohort of `--data simulated`, without writing and reading its tables."""
        patient_count = len(self.sex)
        catalog = get_code_catalog()
        identity = self.name.encode() + self.log_odds.tobytes() + self.outcomes.follow_up_days.tobytes()
        return packed.Cohort(
            patient_id=self.patient_id,
            index_date=self.index_date,
            sex=self.sex,
            age=((self.index_date - self.birth_date).astype(int) / 365.25).astype(np.float32),
            histories=packed.Histories(
                self.further_inputs.static_features,
                diagnoses=_pack_events(self.diagnoses.select_newest(), patient_count, catalog.diagnoses, is_drug=False),
                medications=_pack_events(self.medications.select_newest(), patient_count, catalog.drugs, is_drug=True),
                **self.further_inputs.events_by_table,
            ),
            outcomes=self.outcomes,
            flow=(("simulated", patient_count),),
            name=self.name,
            study=STUDY
            | (
                {"inputs": list(FULL_SCHEMA.default_inputs), "input_revision": 3}
                if self.outcomes.schema == FULL_SCHEMA
                else {}
            ),
            fingerprint=hashlib.sha256(identity).hexdigest(),
            retrospective=False,
            simulated=True,
            true_risk_auroc=self.true_risk_auroc,
        )


def planted_codes() -> tuple[dict[str, float], dict[str, float]]:
    """Return the main effect of each planted diagnosis and drug, before a mechanism's weights."""
    catalog = get_code_catalog()
    diagnoses, drugs = (
        dict(zip(names[effects != 0].tolist(), effects[effects != 0].tolist(), strict=True))
        for names, effects in ((catalog.diagnoses, catalog.diagnosis_effects), (catalog.drugs, catalog.drug_effects))
    )
    return diagnoses, drugs


def _pack_events(events: SimulatedEvents, patient_count: int, names: np.ndarray, *, is_drug: bool) -> packed.Events:
    offsets = np.concatenate([[0], np.cumsum(np.bincount(events.patient, minlength=patient_count))])
    is_used = np.bincount(events.code, minlength=len(names)) > 0
    days = events.days.astype(np.int32)
    return packed.Events(
        offsets=offsets,
        code=(np.cumsum(is_used, dtype=np.int32) - 1)[events.code],
        kind=events.kind,
        days=days,
        duration=packed.compute_medication_durations(events.period)
        if is_drug
        else packed.compute_diagnosis_durations(offsets, days),
        vocabulary=names[is_used],
    )


def _concatenate_blocks(blocks: list[SimulatedEvents]) -> SimulatedEvents:
    blocks = [replace(events, patient=events.patient + index * BLOCK_SIZE) for index, events in enumerate(blocks)]
    return SimulatedEvents(
        *(np.concatenate([getattr(events, field.name) for events in blocks]) for field in fields(SimulatedEvents))
    )


def _find_threshold(values: np.ndarray, exceeding_count: int) -> float:
    """Return the threshold that exactly `exceeding_count` of `values` exceed."""
    return float(np.sort(values)[-exceeding_count - 1 :][:2].mean())


def simulate(
    patients: int | Literal["paper"] = DEFAULT_PATIENTS,
    *,
    seed: int = 0,
    mechanism: str = "mixed",
    censoring: float = 0.0,
    full: bool = False,
) -> Simulation:
    """Draw patients with the paper's outcome rates. The fraction `censoring` of them is lost to follow-up.

    With `full` they also have procedures and measurements, which affect the risk, as do age and sex.
    """
    mechanism = MECHANISM_ALIASES.get(mechanism, mechanism)
    patient_count = PAPER_PATIENTS if patients == "paper" else patients
    if not MIN_PATIENTS <= patient_count <= MAX_PATIENTS:
        raise UserError(f"The simulator makes {MIN_PATIENTS} to {MAX_PATIENTS:,} patients; got {patient_count:,}.")
    if mechanism not in MECHANISMS:
        raise UserError(f"The simulator has no mechanism {mechanism!r}. It has: {', '.join(MECHANISMS)}.")
    if not 0 <= censoring <= 0.8:
        raise UserError(f"The simulator's censoring must be a fraction from 0 to 0.8; got {censoring!r}.")
    rng = np.random.default_rng(seed)
    blocks = []
    scores = []
    subtype_scores = []
    for start in range(0, patient_count, BLOCK_SIZE):
        records = draw_records(min(BLOCK_SIZE, patient_count - start), rng, progression=mechanism == "progression")
        truncated = replace(
            records, diagnoses=records.diagnoses.select_newest(), medications=records.medications.select_newest()
        )
        blocks.append(records)
        scores.append(sum(weight * term(truncated) for term, weight in MECHANISMS[mechanism].items()))
        subtype_scores.append(compute_subtype_log_odds(truncated))

    score = np.concatenate(scores)
    age_days = (np.concatenate([records.age for records in blocks]) * 365.25).astype(int)
    further_inputs = packed.Histories()
    if full:
        further_inputs, further_score = draw_full_records(age_days / 365.25, np.random.default_rng([seed, 2]))
        score = CODE_WEIGHT * score + further_score

    # Logistic noise on a score is a draw from its risk. The intercepts are set so that the counts come out exact.
    liability = score + rng.logistic(size=patient_count)
    intercept = _find_threshold(
        liability, round(patient_count * (PAPER_CARDIOVASCULAR + PAPER_CEREBROVASCULAR) / PAPER_PATIENTS)
    )
    is_case = liability > intercept
    subtype_liability = np.concatenate(subtype_scores) + rng.logistic(size=patient_count)
    is_cardiovascular = subtype_liability > _find_threshold(
        subtype_liability[is_case], round(patient_count * PAPER_CARDIOVASCULAR / PAPER_PATIENTS)
    )
    true_label = np.where(is_case, np.where(is_cardiovascular, CARDIOVASCULAR_LABEL, CEREBROVASCULAR_LABEL), NONE)
    end_days = np.ceil(HORIZON_DAYS * np.exp(np.minimum(intercept - liability, 0) / ONSET_SHAPE))

    # Dropout has a constant hazard, independent of risk.
    dropout_time = rng.exponential(size=patient_count)
    dropout_scale = _find_threshold((end_days - 1) / dropout_time, max(round(patient_count * censoring), 1))
    dropout_days = np.ceil(dropout_time * dropout_scale) if censoring else end_days
    index_date = np.datetime64("2008-01-01") + rng.integers(3653, size=patient_count)
    sex = rng.choice(["female", "male"], patient_count)
    name_parts = [
        ("simulated", True),
        (str(patients), patients != DEFAULT_PATIENTS),
        (mechanism, mechanism != "mixed"),
        ("full", full),
        ("censored", censoring > 0),
        (f"seed{seed}", seed != 0),
    ]
    return Simulation(
        name="-".join(part for part, is_shown in name_parts if is_shown),
        seed=seed,
        diagnoses=_concatenate_blocks([records.diagnoses for records in blocks]),
        medications=_concatenate_blocks([records.medications for records in blocks]),
        index_date=index_date,
        birth_date=index_date - age_days,
        sex=np.where(further_inputs.static_features[SEX], "male", "female") if full else sex,
        further_inputs=further_inputs,
        outcomes=packed.Outcomes(
            label=np.where(dropout_days < end_days, SCHEMA.censored_label, true_label).astype(np.int8),
            follow_up_days=np.minimum(dropout_days, end_days).astype(np.int32),
            schema=FULL_SCHEMA if full else SCHEMA,
        ),
        true_label=true_label.astype(np.int8),
        log_odds=score - intercept,
    )


def simulate_named(data: str) -> Simulation:
    """Return the simulation that `simulated[:N|:paper][:MECHANISM][:full][:censored][:seedN]` names."""
    options: dict[str, Any] = {}
    for option in data.split(":")[1:]:
        if option == "paper" or option.isdecimal():
            options["patients"] = option if option == "paper" else int(option)
        elif option in MECHANISMS or option in MECHANISM_ALIASES:
            options["mechanism"] = option
        elif option == "full":
            options["full"] = True
        elif option == "censored":
            options["censoring"] = 1 / 3
        elif option.startswith("seed") and option[4:].isdecimal():
            options["seed"] = int(option[4:])
        else:
            raise UserError(
                f"The simulator has no option {option!r}. After `simulated`, with colons between them, give any of: "
                f"a number of patients or `paper`; a mechanism ({', '.join(MECHANISMS)}); `full`; `censored`; `seed1`."
            )
    return simulate(**options)
