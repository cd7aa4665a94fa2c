"""The Triton head's output columns. This module does not import Triton, so that size limits are checked without it.

The binary and class logits form one group, and each year's onset logits another. Each group has `onset_state_count`
outputs, and is padded to a power of two, so that one reshape gives the operands of every softmax.
"""

import numpy as np

from mehpan_ray.training.loss import OutputLayout


def get_group_size(layout: OutputLayout) -> int:
    return 1 << (layout.onset_state_count - 1).bit_length()


def count_grouped_outputs(layout: OutputLayout) -> int:
    return get_group_size(layout) * (1 + layout.year_count)


def get_output_columns(layout: OutputLayout) -> np.ndarray:
    """Return the column of each output."""
    group, index = np.divmod(np.arange(layout.size), layout.onset_state_count)
    return group * get_group_size(layout) + index
