"""The matrices of Winograd's convolution (Lavin and Gray, 2016), which needs six products for a tile of several steps.

For six consecutive inputs, `output @ ((filter @ taps) * (input @ inputs))` gives every step whose window they hold.
With three taps that is four steps, for half of the multiplications of the direct form.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

# With the point at infinity. The first is 1, so that a bias added to the first product is added to every step.
_POINTS = np.array([1, -1, 0, 2, -0.5])
_PRODUCT_COUNT = len(_POINTS) + 1


class Transforms(NamedTuple):
    """Each is empty for the direct form."""

    input: np.ndarray  # [product, input]
    filter: np.ndarray  # [product, tap]
    output: np.ndarray  # [step, product]
    transposed_input: np.ndarray
    transposed_output: np.ndarray


DIRECT_FORM = Transforms(*[np.empty((0, 0), np.float32)] * len(Transforms._fields))


def _build_evaluation_matrix(coefficient_count: int) -> np.ndarray:
    """Return the map from a polynomial's coefficients to its value at each point."""
    return np.vstack([np.vander(_POINTS, coefficient_count, increasing=True), np.eye(coefficient_count)[-1]])


@cache
def build_transforms(kernel_size: int) -> Transforms:
    """Return `DIRECT_FORM` if a tile would save no multiplications."""
    if not 1 < kernel_size < _PRODUCT_COUNT:
        return DIRECT_FORM
    interpolation = np.linalg.inv(_build_evaluation_matrix(_PRODUCT_COUNT))
    step_values = _build_evaluation_matrix(_PRODUCT_COUNT - kernel_size + 1)
    matrices = interpolation.T, _build_evaluation_matrix(kernel_size), step_values.T, interpolation, step_values
    return Transforms(*(np.ascontiguousarray(matrix, np.float32) for matrix in matrices))
