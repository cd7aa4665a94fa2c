"""A fitted logistic regression. logistic_path.py chooses its penalty from the data."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.special import logit

from mehpan_ray.training.arrays import deserialize_arrays, serialize_arrays
from mehpan_ray.training.tabular import TabularDataset


@dataclass(eq=False)
class LogisticModel:
    coefficients: np.ndarray
    intercept: np.ndarray
    outputs_logit = True

    @classmethod
    def fit(cls, train: TabularDataset, *, c: float) -> "LogisticModel":
        """`c` is the inverse of the ridge penalty. With one class or none, predict the smoothed base rate."""
        from sklearn.linear_model import LogisticRegression

        if train.is_case.all() or not train.is_case.any():
            rate = (train.is_case.sum() + 0.5) / (len(train.is_case) + 1)
            return cls(np.zeros(train.counts.shape[1]), np.array([logit(rate)]))
        model = LogisticRegression(alpha=1 / c, max_iter=1000)
        model.fit(train.counts.astype(np.float64), train.is_case, train.weight)
        return cls(model.coef_[0], model.intercept_)

    def decision_function(self, counts: sparse.csr_array) -> np.ndarray:
        return counts @ self.coefficients + self.intercept

    def to_bytes(self) -> bytes:
        return serialize_arrays(coefficients=self.coefficients, intercept=self.intercept)

    @classmethod
    def from_bytes(cls, data: bytes) -> "LogisticModel":
        arrays = deserialize_arrays(data)
        return cls(arrays["coefficients"], arrays["intercept"])
