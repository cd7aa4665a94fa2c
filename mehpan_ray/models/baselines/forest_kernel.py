"""Scoring a stored random forest."""

import numpy as np

from mehpan_ray.kernels.simd import compile_kernel

_BLOCK_ROW_COUNT = 64


@compile_kernel
def average_leaf_risks(
    counts: tuple[np.ndarray, np.ndarray, np.ndarray, int],
    roots: np.ndarray,
    children: np.ndarray,
    feature: np.ndarray,
    threshold: np.ndarray,
    risk: np.ndarray,
) -> np.ndarray:
    """Return each row's mean leaf risk. `counts` is a CSR matrix: offsets, columns, values and column count."""
    offsets, columns, values, column_count = counts
    sums = np.zeros(len(offsets) - 1)
    dense = np.zeros((_BLOCK_ROW_COUNT, column_count), np.float32)
    for start in range(0, len(sums), len(dense)):
        rows = range(start, min(start + len(dense), len(sums)))
        dense[:] = 0
        for row in rows:
            for index in range(offsets[row], offsets[row + 1]):
                dense[row - start, columns[index]] = values[index]
        for root in roots:
            for row in rows:
                node = root
                while children[node, 0] >= 0:
                    node = children[node, int(dense[row - start, feature[node]] > threshold[node])]
                sums[row] += risk[node]
    return sums / len(roots)
