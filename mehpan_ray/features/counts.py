"""Features whose columns follow from a vocabulary: the record's size, and the counts of saved formats 1 to 3."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from scipy import sparse

from mehpan_ray.data.packed import Events, Histories
from mehpan_ray.data.schema import ACUTE_KINDS, DAYS_PER_YEAR, DIAGNOSES, MEDICATIONS, EventTable
from mehpan_ray.features.vocabulary import Vocabulary
from mehpan_ray.kernels.threads import get_parallel_map

FixedFeatureSet = Literal["length", "plain", "timed"]
_BATCH_SIZE = 8192
_DAYS_PER_MONTH = 30
_WINDOW_DAYS = _DAYS_PER_MONTH, DAYS_PER_YEAR
_DECAY_DAYS = 180
_TABLE_SPECIFIC_WEIGHTS = {
    DIAGNOSES.name: lambda events: np.isin(events.kind, ACUTE_KINDS),
    MEDICATIONS.name: lambda events: np.expm1(events.duration) / _DAYS_PER_MONTH,  # months of supply
}


class _CountBlocks(NamedTuple):
    """One table's matrices, one for each way of weighting its events. The first weights every event by 1."""

    by_code: list[sparse.csr_array]  # [patient, code]
    by_kind: list[sparse.csr_array]  # [patient, kind]


def _sum_by_patient(events: Events, column: np.ndarray, column_count: int, weight: np.ndarray) -> sparse.csr_array:
    """Return log(1 + the sum of `weight`) for each patient and each value of `column`."""
    mask = weight > 0
    offsets = np.append(0, np.cumsum(mask))[events.offsets].astype(np.int32)
    arrays = weight[mask].astype(np.float32), column[mask].astype(np.int32), offsets
    totals = sparse.csr_array(arrays, shape=(len(offsets) - 1, column_count)).tocsc()
    totals.sum_duplicates()
    return totals.tocsr().log1p()


def _build_blocks(events: Events, table: EventTable, feature_set: FixedFeatureSet) -> _CountBlocks:
    weights = [np.ones(len(events.code), bool)]
    by_kind = []
    if feature_set == "timed":
        weights += [events.days <= window for window in _WINDOW_DAYS]
        weights.append(np.exp(-events.days / _DECAY_DAYS))
        if table.name in _TABLE_SPECIFIC_WEIGHTS:
            weights.append(_TABLE_SPECIFIC_WEIGHTS[table.name](events))
        by_kind = [_sum_by_patient(events, events.kind, len(table.kinds), weight) for weight in weights]
    by_code = [_sum_by_patient(events, events.code, len(events.vocabulary), weight) for weight in weights]
    return _CountBlocks(by_code, by_kind)


def _compute_length_features(histories: Histories, rows: np.ndarray) -> sparse.csr_array:
    """Return the logs of each table's event count and of the days from the first event to the last."""
    oldest_days = np.zeros(len(rows))
    newest_days = np.full(len(rows), np.inf)
    for events in histories.tables:
        has_events = events.get_lengths(rows) > 0
        first_indices = events.offsets[rows[has_events]]
        last_indices = events.offsets[rows[has_events] + 1] - 1
        oldest_days[has_events] = np.maximum(oldest_days[has_events], events.days[first_indices])
        newest_days[has_events] = np.minimum(newest_days[has_events], events.days[last_indices])
    columns = [*(events.get_lengths(rows) for events in histories.tables), (oldest_days - newest_days).clip(0)]
    return sparse.csr_array(np.log1p(np.stack(columns, 1), dtype=np.float32))


def _map_columns(block: sparse.csr_array, tokens: np.ndarray, token_count: int) -> sparse.csr_array:
    return sparse.csr_array((block.data, tokens[block.indices], block.indptr), shape=(block.shape[0], token_count))


def count_features(
    histories: Histories, vocabulary: Vocabulary, rows: np.ndarray, feature_set: FixedFeatureSet
) -> sparse.csr_array:
    """Return float32 [row, feature]. Saved models depend on the column order: kinds, codes, families, each by table."""
    if feature_set == "length":
        return _compute_length_features(histories, rows)
    table_blocks = [
        _build_blocks(histories[table.name].select_patients(rows), table, feature_set) for table in vocabulary.tables
    ]
    parts = [block for blocks in table_blocks for block in blocks.by_kind]
    for blocks, tokens, size in zip(table_blocks, vocabulary.map_tokens(histories), vocabulary.sizes, strict=True):
        parts += [_map_columns(block, tokens, size) for block in blocks.by_code]
    if feature_set == "timed":
        families = vocabulary.get_parents("family")
        for blocks, tokens, size in zip(table_blocks, families.map_tokens(histories), families.sizes, strict=True):
            parts.append(_map_columns(blocks.by_code[0], tokens, size))
    matrix = sparse.hstack(parts, format="csr")
    matrix.sum_duplicates()
    return matrix


@dataclass(frozen=True, eq=False)
class FixedEncoder:
    """`count_features` with the interface of a `FeatureEncoder`."""

    vocabulary: Vocabulary
    feature_set: FixedFeatureSet

    def transform(self, histories: Histories, rows: np.ndarray) -> sparse.csr_array:
        return count_features(histories, self.vocabulary, rows, self.feature_set)

    def map_batches[T](
        self, function: Callable[[sparse.csr_array], T], histories: Histories, rows: np.ndarray, thread_count: int = 1
    ) -> Iterable[T]:
        batches = np.array_split(rows, 1 + len(rows) // _BATCH_SIZE)
        return get_parallel_map(thread_count)(lambda batch: function(self.transform(histories, batch)), batches)
