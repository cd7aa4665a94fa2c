"""A tiny random cohort, for compiling and checking kernels without patient data."""

from collections.abc import Sequence

import numpy as np

from mehpan_ray.data.packed import Events, Fold, Histories, Outcomes
from mehpan_ray.data.schema import KINDS, Schema

_CODE_COUNT = 7
_HORIZON_DAYS = 365


def _generate_events(lengths: Sequence[int], rng: np.random.Generator) -> Events:
    event_count = sum(lengths)
    return Events(
        offsets=np.append(0, np.cumsum(lengths)),
        code=rng.integers(_CODE_COUNT, size=event_count, dtype=np.int32),
        kind=rng.integers(len(KINDS), size=event_count, dtype=np.uint8),
        days=np.zeros(event_count, np.int32),
        duration=rng.uniform(0, 3, event_count).astype(np.float32),
        vocabulary=np.array([f"A{index}" for index in range(_CODE_COUNT)]),
    )


def generate_cohort(
    lengths: Sequence[int], horizon_days: int = _HORIZON_DAYS, outcome_count: int = 2
) -> tuple[Histories, Outcomes, Fold]:
    """Patient i has `lengths[i]` diagnoses and `lengths[-1 - i]` medications. The fold trains and validates on all."""
    rng = np.random.default_rng(0)
    rows = np.arange(len(lengths))
    outcome_names = tuple(f"outcome_{index}" for index in range(outcome_count))
    histories = Histories(diagnoses=_generate_events(lengths, rng), medications=_generate_events(lengths[::-1], rng))
    outcomes = Outcomes(
        label=(rows % (outcome_count + 1)).astype(np.int8),
        follow_up_days=rng.integers(1, horizon_days, len(rows), dtype=np.int32, endpoint=True),
        schema=Schema(outcomes=outcome_names, horizon_days=horizon_days),
    )
    weight = rng.uniform(0.5, 1.5, len(rows)).astype(np.float32)
    return histories, outcomes, Fold(train=rows, validation=rows, test=rows[:0], weight=weight)
