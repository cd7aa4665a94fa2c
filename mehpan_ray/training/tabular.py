"""Labelled rows of a sparse matrix, and batches of them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import sparse


class TabularDataset(NamedTuple):
    counts: sparse.csr_array  # float32 [patient, feature]
    is_case: np.ndarray
    weight: np.ndarray


def iterate_batches(counts: sparse.csr_array, batch_size: int) -> Iterator[sparse.csr_array]:
    """Yield consecutive batches of at most `batch_size` rows; none if `counts` has no rows."""
    return (counts[start : start + batch_size] for start in range(0, counts.shape[0], batch_size))
