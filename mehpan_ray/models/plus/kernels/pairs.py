"""Scoring the pairs that the sparse models of revision 2 have: effects of the relative timing of two terms.

A term's months are a 64-bit mask, with the newest month in the lowest bit. Each form of a pair derives one mask from
each term, and counts the bits in their intersection.
"""

import numpy as np

from mehpan_ray.kernels.simd import compile_inline, compile_kernel, count_bits

FORM_COUNT = 8
_ONE, _YEAR_MASK, _TWO_YEAR_MASK = (np.uint64(2**month_count - 1) for month_count in (1, 12, 24))
_LOG_COUNTS = np.round(1024 * np.log1p(np.arange(65))) / 1024  # rounded as in training


@compile_inline
def _mask_next_three_months(months: np.uint64) -> np.uint64:
    return months >> np.uint64(1) | months >> np.uint64(2) | months >> np.uint64(3)


@compile_inline
def _write_form_masks(months: np.uint64, out: np.ndarray, row: int) -> None:
    """Write `out[row]`, [2, FORM_COUNT]: a term's mask in each form, as the first of a pair and as the second."""
    since_start = months
    for step in (1, 2, 4, 8, 16, 32):
        since_start |= since_start >> np.uint64(step)
    start = since_start ^ since_start >> _ONE
    is_recent = np.uint64(months & _YEAR_MASK != 0)
    for form, (first, second) in enumerate(
        (
            (_ONE, _ONE),  # both, at any time
            (_ONE, is_recent),  # the second in the last year
            (is_recent, is_recent),  # both in the last year
            (months, months),  # in the same month
            (months & _YEAR_MASK, months),  # in the same month of the last year
            (since_start, months & _TWO_YEAR_MASK),  # the second in the last two years, after the first started
            (_mask_next_three_months(start), start),  # the second started within three months of the first's start
            (_mask_next_three_months(months), months),  # the second within three months after any of the first
        )
    ):
        out[row, 0, form] = first
        out[row, 1, form] = second


@compile_kernel
def compute_pair_logit(months: np.ndarray, pairs: np.ndarray, effects: np.ndarray) -> np.ndarray:
    """`months` is [patient, term]. `effects` are of each form in both directions: log counts, then indicators."""
    logit = np.zeros(len(months))
    masks = np.empty((2, 2, FORM_COUNT), np.uint64)
    for patient in range(len(months)):
        for pair in range(len(pairs)):
            first, second = months[patient, pairs[pair, 0]], months[patient, pairs[pair, 1]]
            if min(first, second) > 0:
                _write_form_masks(first, masks, 0)
                _write_form_masks(second, masks, 1)
                for j in range(2 * FORM_COUNT):
                    direction, form = divmod(j, FORM_COUNT)
                    count = count_bits(masks[direction, 0, form] & masks[1 - direction, 1, form])
                    logit[patient] += _LOG_COUNTS[count] * effects[pair, j]
                    logit[patient] += (count > 0) * effects[pair, 2 * FORM_COUNT + j]
    return logit
