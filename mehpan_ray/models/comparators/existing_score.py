"""An entry of `baseline_scores` as a model. Its mapping to a risk is strictly monotonic, in either direction."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import ndtri

from mehpan_ray.data.packed import Histories
from mehpan_ray.data.schema import SCORE_PREFIX, Schema
from mehpan_ray.models.comparators.regression import Column, Design, fill_missing, select_finite
from mehpan_ray.training.fit_inputs import FitInputs

_QUANTILE_LEVELS = np.array([0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.95, 0.98])
_PRIOR_STD = 2.0


@dataclass(frozen=True)
class ScoreDesign(Design):
    """The normal score of a value's rank among the training patients, so that the score's scale does not matter."""

    feature: str
    quantiles: list[float]  # ascending and distinct
    normal_scores: list[float]  # of each of `quantiles`

    @classmethod
    def fit(cls, inputs: FitInputs) -> Self:
        [(feature, all_values)] = inputs.histories.static_features.items()
        values = np.sort(select_finite(all_values[inputs.train_rows]))
        if len(values) == 0:
            return cls(feature, [0.0], [0.0])
        quantiles = np.unique(np.quantile(values, _QUANTILE_LEVELS))
        midranks = (np.searchsorted(values, quantiles) + np.searchsorted(values, quantiles, "right")) / 2
        # A quantile between two distinct values shares its rank with any other in that gap.
        midranks, indices = np.unique(midranks, return_index=True)
        return cls(feature, quantiles[indices].tolist(), ndtri(midranks / len(values)).tolist())

    @staticmethod
    def find_missing_data(histories: Histories, schema: Schema) -> str | None:
        [(feature, values)] = histories.static_features.items()
        if np.isfinite(values).any():
            return None
        return f"No patient of the cohort has a value of the baseline score {feature.removeprefix(SCORE_PREFIX)!r}."

    def list_columns(self) -> list[Column]:
        points = ", ".join(f"{x:.4g}: {z:.3f}" for x, z in zip(self.quantiles, self.normal_scores, strict=True))
        definition = f"interpolated in ({points}), plus asinh(the distance beyond its ends / its width); 0 if missing"
        return [Column(self.feature, definition, _PRIOR_STD), Column(self.feature, "1 if missing", _PRIOR_STD)]

    def compute_columns(self, histories: Histories, rows: np.ndarray) -> np.ndarray:
        recorded = histories.static_features[self.feature][rows]
        is_present = np.isfinite(recorded)
        low, high = self.quantiles[0], self.quantiles[-1]
        values = fill_missing(recorded, low)
        excess = np.arcsinh((values - values.clip(low, high)) / (high - low or 1))
        normal_scores = np.interp(values, self.quantiles, self.normal_scores) + excess
        return np.column_stack([normal_scores * is_present, ~is_present])
