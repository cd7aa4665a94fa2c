"""An SVM with a Gaussian kernel on L2-normalized counts."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from mehpan_ray.models.baselines.spec import LANDMARK_COUNT
from mehpan_ray.models.baselines.squared_hinge import fit_squared_hinge, invert_cholesky_factor, multiply_triangular
from mehpan_ray.training.arrays import deserialize_arrays, serialize_arrays
from mehpan_ray.training.cross_fitting import EstimatorSettings, TrainingData
from mehpan_ray.training.tabular import iterate_batches

_BATCH_SIZE = 1024
_KERNEL_JITTER = 1e-3  # landmarks with equal histories make their kernel matrix singular


def _normalize_rows(counts: sparse.csr_array) -> sparse.csr_array:
    from sklearn.preprocessing import normalize

    return sparse.csr_array(normalize(counts))


def _bind_kernel(landmarks: sparse.csr_array, gamma: float) -> Callable[[sparse.csr_array], np.ndarray]:
    """Return a function from counts to [row, landmark], in the precision of `landmarks`."""
    columns = np.unique(landmarks.indices)
    dense = landmarks[:, columns].T.toarray(order="C")
    landmark_norms = landmarks.power(2).sum(1)

    def compute_kernel(counts: sparse.csr_array) -> np.ndarray:
        rows = _normalize_rows(counts).astype(dense.dtype)
        negative_distances = 2 * rows[:, columns] @ dense
        negative_distances -= landmark_norms
        negative_distances -= rows.power(2).sum(1)[:, None]
        return np.exp(gamma * np.minimum(negative_distances, 0))

    return compute_kernel


@dataclass(frozen=True, kw_only=True, eq=False)
class KernelSVM:
    landmarks: sparse.csr_array  # float32 [landmark, feature]: normalized counts of training patients
    gamma: float
    coefficients: np.ndarray  # [landmark]
    empty_history_factor: float = 1.0  # multiplies the margin of a patient with no events; see `from_bytes`
    outputs_logit = False

    @classmethod
    def fit(cls, data: TrainingData, settings: EstimatorSettings) -> tuple["KernelSVM", np.ndarray]:
        """Return the model and its leave-one-out margins. With at most LANDMARK_COUNT rows, the kernel is exact."""
        row_count, gamma = len(data.is_case), settings.parameters["svm_gamma"]
        landmark_rows = np.random.default_rng(settings.seed).permutation(row_count)[:LANDMARK_COUNT]
        landmarks = _normalize_rows(data.features[landmark_rows])
        compute_kernel = _bind_kernel(landmarks, gamma)
        # Nystroem features from a Cholesky factor. scikit-learn's `Nystroem` spans the same space, with a slower SVD.
        kernel = compute_kernel(data.features[landmark_rows]).astype(np.float64)
        whitening = invert_cholesky_factor(kernel + _KERNEL_JITTER * np.eye(len(kernel)))
        center = kernel.mean(0).astype(np.float32)
        batches = [
            multiply_triangular(whitening, compute_kernel(batch) - center).astype(np.float16)
            for batch in iterate_batches(data.features, _BATCH_SIZE)
        ]
        weights, margin = fit_squared_hinge(batches, data.is_case, settings.parameters["svm_c"] * data.weight)
        coefficients = weights @ whitening
        return cls(landmarks=landmarks, gamma=gamma, coefficients=coefficients), margin + center @ coefficients

    @cached_property
    def _compute_kernel(self) -> Callable[[sparse.csr_array], np.ndarray]:
        return _bind_kernel(self.landmarks.astype(np.float64), self.gamma)

    def decision_function(self, counts: sparse.csr_array) -> np.ndarray:
        """Return the margin without its intercept, which Platt scaling replaces."""
        margins = [self._compute_kernel(batch) @ self.coefficients for batch in iterate_batches(counts, _BATCH_SIZE)]
        return np.concatenate([np.empty(0), *margins]) * np.where(np.diff(counts.indptr), 1, self.empty_history_factor)

    def to_bytes(self) -> bytes:
        return serialize_arrays(
            values=self.landmarks.data,
            columns=self.landmarks.indices,
            offsets=self.landmarks.indptr,
            shape=np.array(self.landmarks.shape),
            gamma=np.array(self.gamma),
            coefficients=self.coefficients,
            empty_history_factor=np.array(self.empty_history_factor),
        )

    @classmethod
    def from_bytes(cls, data: bytes) -> "KernelSVM":
        arrays = deserialize_arrays(data)
        if "landmarks" in arrays:  # before revision 3
            landmarks = sparse.csr_array(arrays["landmarks"].T)
        else:
            landmarks = sparse.csr_array(
                (arrays["values"], arrays["columns"], arrays["offsets"]), tuple(arrays["shape"])
            )
        gamma = float(arrays["gamma"])
        coefficients = arrays["coefficients"]
        if "empty_history_factor" in arrays:
            factor = float(arrays["empty_history_factor"])
        else:
            # Revision 1's kernel assigns norm 1 to an empty history, which adds 1 to each of its squared distances.
            factor = float(np.exp(-gamma))
            coefficients = coefficients * np.where(np.diff(landmarks.indptr), 1, factor)
        return cls(landmarks=landmarks, gamma=gamma, coefficients=coefficients, empty_history_factor=factor)
