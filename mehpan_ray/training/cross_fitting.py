"""The types and folds of estimators that choose their own settings by cross-validation."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from mehpan_ray.features.blocks import FeatureGroup
from mehpan_ray.features.counts import FixedEncoder
from mehpan_ray.features.encoder import FeatureEncoder
from mehpan_ray.training.fit_inputs import FitInputs


class TrainingData(NamedTuple):
    features: sparse.csr_array  # float32 [row, column], from a `FeatureEncoder`
    is_case: np.ndarray
    weight: np.ndarray
    groups: np.ndarray  # [column], its `FeatureGroup`
    is_score: np.ndarray  # [column], whether an absent entry is a missing value

    @classmethod
    def build(cls, inputs: FitInputs, encoder: FeatureEncoder | FixedEncoder, rows: np.ndarray) -> "TrainingData":
        features = encoder.transform(inputs.histories, rows)
        is_case, weight = inputs.get_labels_and_weights(rows)
        if isinstance(encoder, FeatureEncoder):
            return cls(features, is_case, weight, encoder.groups, encoder.is_score)
        column_count = features.shape[1]
        return cls(features, is_case, weight, np.full(column_count, FeatureGroup.CODES), np.zeros(column_count, bool))

    @property
    def base_rate(self) -> float:
        """Smoothed, so that it is between 0 and 1."""
        return float((self.weight @ self.is_case + 0.5) / (self.weight.sum() + 1))

    @property
    def information(self) -> float:
        """The Fisher information of the intercept: about the number of cases, if they are rare."""
        return self.base_rate * (1 - self.base_rate) * float(self.weight.sum() + 1)


class EstimatorSettings(NamedTuple):
    parameters: Mapping[str, Any]
    seed: int = 0
    thread_count: int = 1


def assign_folds(is_case: np.ndarray, fold_count: int, seed: int) -> np.ndarray:
    """Return each row's fold, at random within each class."""
    order = np.random.default_rng(seed).permutation(len(is_case))
    folds = np.empty(len(is_case), np.int64)
    folds[order[np.argsort(is_case[order], kind="stable")]] = np.arange(len(is_case)) % fold_count
    return folds
