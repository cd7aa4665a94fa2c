"""Dropout masks from a hash that the Triton head repeats, so that a fit drops the same units on any device."""

import numpy as np


def _mix_bits(values: np.ndarray) -> np.ndarray:
    """The uint32 finalizer of MurmurHash3."""
    values = (values ^ (values >> 16)) * np.uint32(0x85EBCA6B)
    values = (values ^ (values >> 13)) * np.uint32(0xC2B2AE35)
    return values ^ (values >> 16)


def compute_dropout_factors(seed: int, dropout: float, row_count: int, feature_count: int) -> np.ndarray:
    """Return float32 [row, feature]: 0 with probability `dropout`, and otherwise 1 / (1 - `dropout`)."""
    counters = np.arange(row_count * feature_count, dtype=np.uint32).reshape(row_count, feature_count)
    uniform = (_mix_bits(_mix_bits(counters) + np.uint32(seed)) >> 8).astype(np.float32) * np.float32(2**-24)
    return (uniform >= np.float32(dropout)) * np.float32(1 / (1 - dropout))
