"""Splitting patients into batches for the CPU."""

import numpy as np

_SCORING_BATCH_SIZE = 256


def make_read_only(array: np.ndarray) -> np.ndarray:
    """Return a read-only view, like the object store's arrays, so that Numba compiles for one array type."""
    view = array.view()
    view.flags.writeable = False
    return view


def split_batches(rows: np.ndarray, batch_size: int = _SCORING_BATCH_SIZE) -> list[np.ndarray]:
    return np.split(rows.astype(np.int64), range(batch_size, len(rows), batch_size))
