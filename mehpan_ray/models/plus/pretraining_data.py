"""The features and labels of pre-training, for a fit's own patients and for those outside the cohort."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from mehpan_ray.data.packed import Corpus, Events, Histories
from mehpan_ray.data.schema import ACUTE_KINDS, DIAGNOSES, MEASUREMENTS
from mehpan_ray.features.blocks import FeatureGroup
from mehpan_ray.features.encoder import FeatureEncoder, FeatureSet
from mehpan_ray.features.vocabulary import Vocabulary, group_codes
from mehpan_ray.training.fit_inputs import FitInputs

_FEATURE_SET = FeatureSet(levels=("chapter", "ccs", "category", "code"), timed_levels=(), min_prevalence=0.0005)
_MIN_TASK_CASES = 40
_MAX_TASK_COUNT = 300


@dataclass(frozen=True, eq=False)
class PresenceEncoder:
    """Which codes a patient has, and how many. How often a code recurs differs too much between populations."""

    encoder: FeatureEncoder

    @cached_property
    def _is_code(self) -> np.ndarray:
        return self.encoder.groups == FeatureGroup.CODES

    def convert_batch(self, batch: sparse.csr_array) -> sparse.csr_array:
        """Overwrite the counts in `batch`, which is an output of `encoder`, and append their totals."""
        entry_row = np.repeat(np.arange(batch.shape[0]), np.diff(batch.indptr))
        is_presence = self._is_code[batch.indices]
        presence_count = np.bincount(entry_row, is_presence, batch.shape[0])
        log_count_sum = np.bincount(entry_row, is_presence * batch.data, batch.shape[0])
        # Each code says less about a patient who has many.
        batch.data[is_presence] = (8 / presence_count[entry_row[is_presence]]) ** 0.25
        totals = np.log1p([presence_count, log_count_sum], dtype=np.float32).T
        return sparse.hstack([batch, sparse.csr_array(totals)], format="csr")

    def transform_batches(self, histories: Histories, rows: np.ndarray) -> Iterable[sparse.csr_array]:
        return self.encoder.map_batches(self.convert_batch, histories, rows)


class PretrainingSet(NamedTuple):
    """Its rows are `FitInputs.cross_fit_rows`, then the visible patients outside the cohort."""

    encoder: PresenceEncoder
    features: sparse.csr_array
    has_entry: np.ndarray
    had_outcome: np.ndarray  # on or before the anchor
    has_outcome: np.ndarray  # by the end of the visible follow-up
    exposure: np.ndarray  # the fraction of the horizon that was observed and is visible
    new_diagnoses: sparse.csr_array  # bool [row, task]: first recorded during the visible follow-up


def _remove_unknown_codes(histories: Histories, vocabulary: Vocabulary) -> Histories:
    """Remove the codes that no training patient has. The outcome's own codes are among them, and would reveal it."""
    tables = {}
    for table, known_codes in zip(vocabulary.tables, vocabulary.codes, strict=True):
        events = histories[table.name]
        if table != MEASUREMENTS:  # an unknown measurement has no substitute
            events = events.filter_events(np.isin(events.vocabulary, known_codes)[events.code])
        tables[table.name] = events
    return Histories(histories.static_features, **tables)


def _name_tasks(codes: np.ndarray) -> np.ndarray:
    concepts = group_codes(codes, DIAGNOSES.name, "ccs")
    return np.where(concepts == "", codes, concepts)


def _mark_tasks(events: Events, mask: np.ndarray, column: np.ndarray, column_count: int) -> sparse.csr_array:
    """Return bool [patient, column]: whether the patient has an event in `mask` with that `column`."""
    offsets = np.searchsorted(np.flatnonzero(mask), events.offsets)
    matrix = sparse.csr_array((mask[mask], column[mask], offsets), (len(offsets) - 1, column_count))
    matrix.sum_duplicates()
    return matrix


def _find_new_diagnoses(corpus: Corpus, histories: Histories, rows: np.ndarray) -> sparse.csr_array:
    """The tasks are the most frequent new concepts or codes of `rows`, and an inpatient and an emergency visit."""
    later = corpus.later_diagnoses
    is_visible = later.days <= np.repeat(corpus.visible_days, later.lengths)
    names, task = np.unique(_name_tasks(later.vocabulary), return_inverse=True)
    earlier_parts = []
    for events in (histories[DIAGNOSES.name], corpus.outside[DIAGNOSES.name]):
        earlier_names = _name_tasks(events.vocabulary)
        is_task = np.isin(earlier_names, names)[events.code]
        earlier_parts.append(
            _mark_tasks(events, is_task, np.searchsorted(names, earlier_names)[events.code], len(names))
        )
    is_new = _mark_tasks(later, is_visible, task[later.code], len(names)) > sparse.vstack(earlier_parts, format="csr")
    visits = _mark_tasks(later, is_visible, later.kind, len(DIAGNOSES.kinds))[:, list(ACUTE_KINDS)]
    tasks = sparse.hstack([is_new, visits], format="csr")[rows]
    case_counts = np.bincount(tasks.indices, minlength=tasks.shape[1])
    selected = np.argsort(-case_counts, kind="stable")[:_MAX_TASK_COUNT]
    return tasks[:, selected[case_counts[selected] >= _MIN_TASK_CASES]]


def build_pretraining_set(inputs: FitInputs, corpus: Corpus, vocabulary: Vocabulary) -> PretrainingSet:
    """`vocabulary` must be of patients in the cohort."""
    own_rows = inputs.cross_fit_rows
    cohort_size = len(inputs.histories)
    outside_rows = np.flatnonzero(corpus.visible_days[cohort_size:] >= 0)
    rows = np.append(own_rows, cohort_size + outside_rows)
    encoder = PresenceEncoder(FeatureEncoder.fit(inputs.histories, vocabulary, own_rows, _FEATURE_SET))
    outside = _remove_unknown_codes(corpus.outside, vocabulary)
    visible_days = corpus.visible_days[rows]
    assert inputs.outcomes.horizon_days is not None
    return PretrainingSet(
        encoder=encoder,
        features=sparse.vstack(
            [*encoder.transform_batches(inputs.histories, own_rows), *encoder.transform_batches(outside, outside_rows)],
            format="csr",
        ),
        has_entry=corpus.has_entry[rows],
        had_outcome=corpus.onset_days[rows] <= 0,
        has_outcome=corpus.onset_days[rows] <= visible_days,
        exposure=np.minimum(corpus.observed_days[rows], visible_days).clip(0) / inputs.outcomes.horizon_days,
        new_diagnoses=_find_new_diagnoses(corpus, inputs.histories, rows),
    )
