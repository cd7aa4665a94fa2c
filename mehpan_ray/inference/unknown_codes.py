"""Counts the events whose code a model can read neither as it is nor through a substitute."""

import numpy as np

from mehpan_ray.data.packed import Events, Histories
from mehpan_ray.formatting import format_percent
from mehpan_ray.models.predictor import Predictor


def count_by_patient(events: Events, mask: np.ndarray) -> np.ndarray:
    """Return how many of each patient's events are True in `mask`."""
    return np.diff(np.searchsorted(np.flatnonzero(mask), events.offsets))


def count_unknown_events(predictor: Predictor, histories: Histories) -> dict[str, np.ndarray]:
    """Return each patient's count, by table name."""
    counts = {}
    for table, known_codes in predictor.known_codes_by_table.items():
        events = histories[table]
        codes = predictor.vocabulary.substitute_codes(events.vocabulary, table)
        counts[table] = count_by_patient(events, np.isin(codes, known_codes, invert=True)[events.code])
    return counts


def compute_unknown_fractions(predictor: Predictor, histories: Histories) -> dict[str, float]:
    """Return the fraction of all patients' events, by table name."""
    return {
        table: float(counts.sum() / max(len(histories[table].code), 1))
        for table, counts in count_unknown_events(predictor, histories).items()
    }


def describe_substitutions(predictor: Predictor, histories: Histories) -> list[str]:
    """Return a note for each table in which the model reads some codes as others."""
    notes = []
    for table in predictor.table_names:
        events = histories[table]
        is_substituted = predictor.vocabulary.substitute_codes(events.vocabulary, table) != events.vocabulary
        if is_substituted.any():
            notes.append(
                f"{format_percent(is_substituted[events.code].mean())} of {table} have a code that is new to the "
                "model, and were read as the equivalent or nearest code that it knows."
            )
    return notes
