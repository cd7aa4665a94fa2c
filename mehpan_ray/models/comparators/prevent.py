"""`prevent`: a PREVENT equation on each patient's latest record. Only an intercept and a slope are fitted."""

from dataclasses import dataclass
from typing import Self
from weakref import WeakKeyDictionary

import numpy as np

from mehpan_ray.data.analytes import ANALYTES
from mehpan_ray.data.packed import Histories
from mehpan_ray.data.schema import AGE, DIAGNOSES, MEASUREMENTS, MEDICATIONS, SEX, Schema
from mehpan_ray.models.comparators import risk_factors
from mehpan_ray.models.comparators.prevent_equations import (
    AGE_RANGE,
    MEASUREMENT_RANGES,
    RiskFactors,
    compute_egfr,
    compute_prevent_logit,
)
from mehpan_ray.models.comparators.regression import Column, Design, fill_missing, select_finite
from mehpan_ray.training.fit_inputs import FitInputs

MIN_COVERAGE = 0.25  # the fraction of patients who must have each required input
_REQUIRED_ANALYTES = "sbp", "total_cholesterol", "hdl", "egfr"
# The equations' own centering values, for an input that no training patient has.
_CENTERS = {"age": 55, "male": 0.5, "sbp": 130, "total_cholesterol": 185, "hdl": 50, "egfr": 90, "bmi": 25}
_MIN_SLOPE = 0.01  # so that the ranking is always the published equation's
_factor_cache: WeakKeyDictionary[Histories, RiskFactors] = WeakKeyDictionary()


def _find_recorded_factors(histories: Histories) -> RiskFactors:
    """Return every patient's risk factors, with NaN for those not recorded."""
    if histories not in _factor_cache:
        diagnoses, medications = histories[DIAGNOSES.name], histories[MEDICATIONS.name]
        values = {
            name: risk_factors.find_latest_values(histories[MEASUREMENTS.name], ANALYTES[name].entry)
            for name in (*MEASUREMENT_RANGES, "creatinine")
        }
        age, male = histories.static_features[AGE], histories.static_features[SEX]
        known_age, known_male = fill_missing(age, _CENTERS["age"]), fill_missing(male, _CENTERS["male"])
        values["egfr"] = fill_missing(values["egfr"], compute_egfr(values.pop("creatinine"), known_age, known_male))
        _factor_cache[histories] = RiskFactors(
            age=age,
            male=male,
            diabetes=risk_factors.find_diabetes(diagnoses),
            smoking=risk_factors.find_current_smoking(diagnoses),
            antihypertensive=risk_factors.find_current_use(medications, risk_factors.ANTIHYPERTENSIVE),
            statin=risk_factors.find_current_use(medications, risk_factors.STATIN),
            **values,
        )
    return _factor_cache[histories]


@dataclass(frozen=True)
class PreventDesign(Design):
    equation: str
    imputed_values: dict[str, float]  # by the field of `RiskFactors`

    @classmethod
    def fit(cls, inputs: FitInputs) -> Self:
        factors = _find_recorded_factors(inputs.histories)
        imputed_values: dict[str, float] = dict(_CENTERS)
        for name in _CENTERS.keys() - {"male"}:
            if len(values := select_finite(getattr(factors, name)[inputs.train_rows])):
                imputed_values[name] = round(float(np.median(values)))
        return cls(inputs.parameters["prevent_equation"], imputed_values)

    @staticmethod
    def find_missing_data(histories: Histories, schema: Schema) -> str | None:
        factors = _find_recorded_factors(histories)
        low, high = AGE_RANGE
        has_input = {
            f"an age from {low} to {high}": (factors.age >= low) & (factors.age < high + 1),
            "a sex": np.isfinite(factors.male),
            **{f"the measurement {name}": np.isfinite(getattr(factors, name)) for name in _REQUIRED_ANALYTES},
        }
        if missing := [name for name, mask in has_input.items() if mask.mean() < MIN_COVERAGE]:
            return f"prevent needs inputs that under {MIN_COVERAGE:.0%} of the cohort has: {', '.join(missing)}."
        if not (factors.diabetes | factors.smoking | factors.antihypertensive | factors.statin).any():
            return "prevent recognizes no code of diabetes, smoking, an antihypertensive or a statin in the cohort."
        return None

    def list_columns(self) -> list[Column]:
        imputed = ", ".join(f"{name} {value:g}" for name, value in self.imputed_values.items())
        definition = f"the log odds of the ten-year PREVENT base equation for {self.equation}; if missing: {imputed}"
        return [Column("PREVENT", definition, prior_std=0.5, prior_mean=1.0, minimum=_MIN_SLOPE)]

    def compute_columns(self, histories: Histories, rows: np.ndarray) -> np.ndarray:
        recorded = _find_recorded_factors(histories)._asdict()
        factors = {
            name: fill_missing(values[rows], self.imputed_values.get(name, 0)) for name, values in recorded.items()
        }
        return compute_prevent_logit(RiskFactors(**factors), self.equation)[:, None]
