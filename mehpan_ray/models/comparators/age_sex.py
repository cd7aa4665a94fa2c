"""`age_sex`: a linear spline of age with knots at the quartiles, sex, and a separate age slope for each sex."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from mehpan_ray.data.packed import Histories
from mehpan_ray.data.schema import AGE, SEX, Schema
from mehpan_ray.models.comparators.regression import Column, Design, fill_missing, select_finite
from mehpan_ray.training.fit_inputs import FitInputs

_YEARS_PER_DECADE = 10
_MAIN_PRIOR_STD = 1.5
_SLOPE_CHANGE_PRIOR_STD = 0.25  # log odds per decade; with few cases, the spline shrinks to a line


@dataclass(frozen=True)
class AgeSexDesign(Design):
    median_age: float
    knots: list[float]
    male_fraction: float | None  # None where the study has no sex

    @classmethod
    def fit(cls, inputs: FitInputs) -> Self:
        features, rows = inputs.histories.static_features, inputs.train_rows
        ages = select_finite(features[AGE][rows])
        quartiles = np.quantile(ages, [0.25, 0.5, 0.75]).round() if len(ages) else np.zeros(3)
        sexes = select_finite(features[SEX][rows]) if SEX in features else np.empty(0)
        male_fraction = round(float(sexes.mean()), 2) if len(sexes) else None
        return cls(float(quartiles[1]), np.unique(quartiles).tolist(), male_fraction)

    @staticmethod
    def find_missing_data(histories: Histories, schema: Schema) -> str | None:
        has_age = np.isfinite(histories.static_features[AGE]).any()
        return None if has_age else "age_sex reads 'age', which no patient of the cohort has."

    def list_columns(self) -> list[Column]:
        decades = f"(age - {self.median_age:g}) / {_YEARS_PER_DECADE}"
        columns = [
            Column(AGE, f"{decades}, where an unknown age is {self.median_age:g}", _MAIN_PRIOR_STD),
            *(
                Column(AGE, f"max(age - {knot:g}, 0) / {_YEARS_PER_DECADE}", _SLOPE_CHANGE_PRIOR_STD)
                for knot in self.knots
            ),
            Column(AGE, "1 if the age is unknown", _MAIN_PRIOR_STD),
        ]
        if self.male_fraction is not None:
            columns += [
                Column(SEX, f"male: 1 if male, 0 if female and {self.male_fraction:g} if unknown", _MAIN_PRIOR_STD),
                Column(SEX, f"(male - {self.male_fraction:g}) * {decades}", _SLOPE_CHANGE_PRIOR_STD),
            ]
        return columns

    def compute_columns(self, histories: Histories, rows: np.ndarray) -> np.ndarray:
        recorded_age = histories.static_features[AGE][rows]
        age = fill_missing(recorded_age, self.median_age)
        decades = (age - self.median_age) / _YEARS_PER_DECADE
        columns = [decades, *((age - knot).clip(0) / _YEARS_PER_DECADE for knot in self.knots), np.isnan(recorded_age)]
        if self.male_fraction is not None:
            male = fill_missing(histories.static_features[SEX][rows], self.male_fraction)
            columns += [male, (male - self.male_fraction) * decades]
        return np.column_stack(columns)
