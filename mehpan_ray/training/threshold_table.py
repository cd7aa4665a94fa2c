"""A fit's threshold for every sensitivity and top fraction, so that an operating point can change without a refit."""

import json
from dataclasses import dataclass

import numpy as np

from mehpan_ray.operating_point import LEVEL_COUNT, OperatingPoint

THRESHOLD_TABLE_KEY = "threshold_table"  # in a split's arrays, `ThresholdTable.to_bytes()` as uint8
_LEVELS = np.arange(1, LEVEL_COUNT) / LEVEL_COUNT
_LEVEL_TOLERANCE = 1e-9


@dataclass(frozen=True, kw_only=True, eq=False)
class ThresholdTable:
    """Each field is indexed by `OperatingPoint.level_index`. A probability at or above a threshold is positive."""

    sensitivity: np.ndarray  # the highest threshold with at least that sensitivity
    top_fraction: np.ndarray  # the lowest threshold that flags at most that fraction

    @classmethod
    def fit(cls, probability: np.ndarray, is_case: np.ndarray, weight: np.ndarray) -> "ThresholdTable":
        """Fit to out-of-sample predictions. A threshold lies midway between two, so that it discloses neither."""
        mask = weight > 0
        negated_scores, score_indices = np.unique(-probability[mask].astype(float), return_inverse=True)
        edges = np.concatenate([[1], -negated_scores, [0]])
        thresholds = (edges[:-1] + edges[1:]) / 2  # thresholds[k] flags the k highest distinct scores

        def accumulate_fractions(values: np.ndarray) -> np.ndarray:
            totals = np.append(0, np.bincount(score_indices, values[mask]).cumsum())
            return totals / totals[-1]

        sensitivities, fractions = accumulate_fractions(weight * is_case), accumulate_fractions(weight)
        return cls(
            sensitivity=thresholds[np.searchsorted(sensitivities, _LEVELS - _LEVEL_TOLERANCE)],
            top_fraction=thresholds[np.searchsorted(fractions, _LEVELS + _LEVEL_TOLERANCE) - 1],
        )

    def get_threshold(self, point: OperatingPoint) -> float:
        return point.value if point.criterion == "risk" else float(getattr(self, point.criterion)[point.level_index])

    def to_bytes(self) -> bytes:
        return json.dumps({name: thresholds.tolist() for name, thresholds in vars(self).items()}).encode()

    @classmethod
    def from_bytes(cls, data: bytes) -> "ThresholdTable":
        """Raise ValueError or TypeError if `data` is not from `to_bytes`."""
        content = dict(json.loads(data))
        return cls(**{name: np.array(values, float).reshape(_LEVELS.shape) for name, values in content.items()})
