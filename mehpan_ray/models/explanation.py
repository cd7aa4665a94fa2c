"""Model-agnostic attributions: the decrease in a patient's logit when one input is made typical of the study.

That removes all events with one code, or gives a measurement or a static feature the study's typical value. The
decrease is divided among the code's events by their attention weights, or equally if the model has none.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np

from mehpan_ray.data.packed import Events, Histories

_MAX_EVENTS_PER_BATCH = 4_000_000
_MIN_ATTENTION = np.float64(1e-30)  # prevents 0 / 0 where all of a code's weights underflow

LogitFunction = Callable[[Histories, np.ndarray], np.ndarray]


def replace_inputs(histories: Histories, inputs: Mapping[str, Events | np.ndarray]) -> Histories:
    """Return `histories` with the tables and static features of `inputs` in place of its own."""
    tables = {name: value for name, value in inputs.items() if isinstance(value, Events)}
    features = {name: value for name, value in inputs.items() if isinstance(value, np.ndarray)}
    return Histories(histories.static_features | features, **histories.events_by_table | tables)


def list_patient_codes(events: Events) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the patient and the code of each distinct pair, in that order, and each event's index into the pairs."""
    code_count = max(1, len(events.vocabulary))
    event_keys = np.repeat(np.arange(len(events.offsets) - 1), events.lengths) * code_count + events.code
    keys, pair_index = np.unique(event_keys, return_inverse=True)
    patients, codes = np.divmod(keys, code_count)
    return patients, codes, pair_index


class Ablation:
    """Measures the decreases in the logits of all patients of `histories`, by scoring each changed history.

    A static feature or a measurement that is in `typical_values` gets that value. Any other input is removed.
    """

    def __init__(self, compute_logit: LogitFunction, histories: Histories, typical_values: Mapping[str, float]) -> None:
        self.histories = histories
        self.typical_values = typical_values
        self._compute_logit = compute_logit

    @cached_property
    def _full_logit(self) -> np.ndarray:
        return self._score_histories(self.histories)

    def compute_decreases(self, table_name: str, patients: np.ndarray, codes: np.ndarray) -> np.ndarray:
        """Return the decrease for each of `patients` and their entry in `codes`, which they must have."""
        decreases = self._full_logit[patients]
        for batch in self.histories.split_batches(patients, _MAX_EVENTS_PER_BATCH):
            copies = self.histories.select_patients(patients[batch])
            events = _ablate_codes(copies[table_name], codes[batch], self.typical_values)
            decreases[batch] -= self._score_histories(replace_inputs(copies, {table_name: events}))
        return decreases

    def compute_event_contributions(self, table_name: str, attention: np.ndarray | None) -> np.ndarray:
        patients, codes, pair_index = list_patient_codes(self.histories[table_name])
        decreases = self.compute_decreases(table_name, patients, codes)
        weight = np.ones(len(pair_index)) if attention is None else attention + _MIN_ATTENTION
        return decreases[pair_index] * weight / np.bincount(pair_index, weight)[pair_index]

    def compute_static_contributions(self) -> dict[str, np.ndarray]:
        contributions = {}
        for name in self.histories.static_features:
            values = np.full(len(self.histories), self.typical_values.get(name, np.nan), np.float32)
            contributions[name] = self._full_logit - self._score_histories(
                replace_inputs(self.histories, {name: values})
            )
        return contributions

    def _score_histories(self, histories: Histories) -> np.ndarray:
        return self._compute_logit(histories, np.arange(len(histories)))


def _ablate_codes(events: Events, codes: np.ndarray, typical_values: Mapping[str, float]) -> Events:
    """Return `events` with each patient's entry in `codes` removed, or set to its typical value."""
    is_ablated = events.code == np.repeat(codes, events.lengths)
    if events.value is not None:
        values_by_code = np.array([typical_values.get(code, np.nan) for code in events.vocabulary.tolist()], np.float32)
        typical_value = values_by_code[events.code]
        is_replaced = is_ablated & ~np.isnan(typical_value)
        value = np.where(is_replaced, typical_value, events.value)
        events = replace(events, value=value, kind=events.kind * ~is_replaced)  # kind 0 is an exact value
        is_ablated &= ~is_replaced
    return events.filter_events(~is_ablated)
