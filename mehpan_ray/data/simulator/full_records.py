"""What the option `full` adds to the records: procedures, measurements, age and sex, each with an invented effect."""

from typing import NamedTuple

import numpy as np

from mehpan_ray.data.analytes import ANALYTES
from mehpan_ray.data.packed import Events, Histories, compute_diagnosis_durations
from mehpan_ray.data.schema import AGE, DAYS_PER_YEAR, SEX
from mehpan_ray.data.simulator.records import INPATIENT, OUTPATIENT

CODE_WEIGHT = 0.6  # of the mechanism's log odds, beside those of the inputs here
HISTORY_DAYS = 4 * DAYS_PER_YEAR
PROCEDURE_CODES = np.char.mod("%05d", 10_000 + 97 * np.arange(200))
PROCEDURE_EFFECTS = {"10194": 0.9, "10388": -0.7, "10679": 0.9, "11067": 1.2}


class _Measure(NamedTuple):
    """A lognormal value with a trend in each patient. An effect is in log odds for one standard deviation."""

    median: float
    log_sd: float  # between patients
    mean_count: float
    level_effect: float = 0.0  # of the value on the index date
    trend_effect: float = 0.0
    taken_effect: float = 0.0  # of having the measurement at all


MEASURES = {
    "bmi": _Measure(28, 0.16, 2),
    "egfr": _Measure(75, 0.22, 4, level_effect=-0.2, trend_effect=-0.6),
    "hba1c": _Measure(6, 0.14, 0.6, taken_effect=0.8),
    "hdl": _Measure(50, 0.24, 1.5, level_effect=-0.3),
    "sbp": _Measure(135, 0.11, 8, level_effect=0.7),
    "total_cholesterol": _Measure(195, 0.19, 1.5, level_effect=0.3),
}
_AGE_EFFECT_PER_YEAR = 0.045
_MALE_EFFECT = 0.5


def draw_full_records(age: np.ndarray, rng: np.random.Generator) -> tuple[Histories, np.ndarray]:
    """Return the inputs, and the log odds that they add, for patients whose ages in years are `age`."""
    is_male = rng.random(len(age)) < 0.5
    procedures, procedure_log_odds = _draw_procedures(len(age), rng)
    measurements, measurement_log_odds = _draw_measurements(len(age), rng)
    static_features = {AGE: age.astype(np.float32), SEX: is_male.astype(np.float32)}
    log_odds = _AGE_EFFECT_PER_YEAR * age + _MALE_EFFECT * is_male + procedure_log_odds + measurement_log_odds
    return Histories(static_features, procedures=procedures, measurements=measurements), log_odds


def _draw_procedures(patient_count: int, rng: np.random.Generator) -> tuple[Events, np.ndarray]:
    patient = np.repeat(np.arange(patient_count), rng.poisson(3, patient_count))
    frequencies = 1 / np.arange(2, len(PROCEDURE_CODES) + 2)
    code = rng.choice(len(PROCEDURE_CODES), len(patient), p=frequencies / frequencies.sum())
    log_odds = np.zeros(patient_count)
    for name, effect in PROCEDURE_EFFECTS.items():
        log_odds[patient[PROCEDURE_CODES[code] == name]] += effect
    days = rng.integers(HISTORY_DAYS, size=len(patient))
    kind = np.where(code % 3 == 0, INPATIENT, OUTPATIENT)
    return _pack_rows(patient_count, patient, days, code, kind, PROCEDURE_CODES), log_odds


def _draw_measurements(patient_count: int, rng: np.random.Generator) -> tuple[Events, np.ndarray]:
    log_odds = np.zeros(patient_count)
    parts = []
    for code, measure in enumerate(MEASURES.values()):
        level, trend = rng.standard_normal((2, patient_count)).clip(-3, 3)
        counts = rng.poisson(measure.mean_count, patient_count)
        log_odds += measure.level_effect * level + measure.trend_effect * trend + measure.taken_effect * (counts > 0)
        patient = np.repeat(np.arange(patient_count), counts)
        days = rng.integers(HISTORY_DAYS, size=len(patient))
        deviation = level[patient] - trend[patient] * days / HISTORY_DAYS + rng.uniform(-0.3, 0.3, len(patient))
        value = np.round(measure.median * np.exp(measure.log_sd * deviation.clip(-4, 4)), 1)
        parts.append((patient, days, np.full(len(patient), code), value))
    patient, days, codes, value = map(np.concatenate, zip(*parts, strict=True))
    entries = np.array([ANALYTES[name].entry for name in MEASURES])
    return _pack_rows(patient_count, patient, days, codes, np.zeros_like(codes), entries, value), log_odds


def _pack_rows(
    patient_count: int,
    patient: np.ndarray,
    days: np.ndarray,
    code: np.ndarray,
    kind: np.ndarray,
    sorted_names: np.ndarray,
    value: np.ndarray | None = None,
) -> Events:
    """Keep one row for each patient, date and code."""
    rows = np.unique(((patient << 16) - days << 16) + code, return_index=True)[1]
    offsets = np.append(0, np.cumsum(np.bincount(patient[rows], minlength=patient_count)))
    used_codes, code = np.unique(code[rows], return_inverse=True)
    days = days[rows].astype(np.int32)
    return Events(
        offsets=offsets,
        code=code.astype(np.int32),
        kind=kind[rows].astype(np.uint8),
        days=days,
        duration=compute_diagnosis_durations(offsets, days),
        vocabulary=sorted_names[used_codes],
        value=None if value is None else value[rows].astype(np.float32),
    )
