"""The input encoding: items, event features, and terms. A term is a code, a family, a class or a table."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mehpan_ray.data.packed import Events, Histories
from mehpan_ray.data.schema import MEDICATIONS, PAPER_TABLES
from mehpan_ray.features.vocabulary import Vocabulary, truncate_codes
from mehpan_ray.models.plus.kernels.events import EVENT_FEATURE_COUNT, compute_event_features
from mehpan_ray.models.plus.kernels.items import EventArrays, Items, build_items
from mehpan_ray.training.batches import make_read_only, split_batches

CODE_LEVEL, FAMILY_LEVEL, CLASS_LEVEL, TABLE_LEVEL = range(4)
_TABLE_COUNT = len(PAPER_TABLES)
# [table, level]: the position of each block of terms in their numbering, which saved models depend on.
_BLOCK_POSITIONS = np.array([[0, 1, 4, 6], [2, 3, 5, 7]])


def _list_level_vocabularies(vocabulary: Vocabulary) -> list[Vocabulary]:
    return [vocabulary, vocabulary.get_parents("family"), vocabulary.get_parents("class")]


def count_terms_by_block(vocabulary: Vocabulary) -> np.ndarray:
    sizes = np.zeros(_BLOCK_POSITIONS.size, np.int64)
    sizes[_BLOCK_POSITIONS.T] = [
        *(level.sizes[:_TABLE_COUNT] for level in _list_level_vocabularies(vocabulary)),
        [1, 1],
    ]
    return sizes


def _build_event_arrays(table_name: str, events: Events, vocabulary: Vocabulary) -> EventArrays:
    codes = vocabulary.substitute_codes(events.vocabulary, table_name)
    _, code_class = np.unique(truncate_codes(codes, table_name, "class"), return_inverse=True)
    arrays = events.offsets, events.code, events.kind, events.days, events.duration, code_class.astype(np.int32)
    return EventArrays(*map(make_read_only, arrays))


class EncodedBatch(NamedTuple):
    """Each field has one element for each table."""

    items: list[Items]
    terms: list[np.ndarray]  # `HistoryEncoder.terms`
    event_features: tuple[np.ndarray, ...]


class HistoryEncoder:
    """Encodes the diagnoses and medications of `histories`, which must be its first two tables."""

    def __init__(self, histories: Histories, vocabulary: Vocabulary) -> None:
        self.block_sizes = count_terms_by_block(vocabulary)
        self.term_count = int(self.block_sizes.sum())
        tokens_by_level = [
            [level.map_table_tokens(histories, table) for table in PAPER_TABLES]
            for level in _list_level_vocabularies(vocabulary)
        ]
        tokens_by_level.append([np.zeros_like(tokens, int) for tokens in tokens_by_level[0]])
        block_offsets = (self.block_sizes.cumsum() - self.block_sizes)[_BLOCK_POSITIONS]
        # For each table, [code, level]: the term of each code of `Events.vocabulary`.
        self.terms = [
            np.stack(tokens, 1) + offsets for *tokens, offsets in zip(*tokens_by_level, block_offsets, strict=True)
        ]
        self._tables = {
            table.name: _build_event_arrays(table.name, histories[table.name], vocabulary) for table in PAPER_TABLES
        }

    def build_items(self, rows: np.ndarray) -> list[Items]:
        return [build_items(table, rows, has_supply=name == MEDICATIONS.name) for name, table in self._tables.items()]

    def encode_batch(self, rows: np.ndarray) -> EncodedBatch:
        return self.encode_items(rows, self.build_items(rows))

    def encode_items(self, rows: np.ndarray, tables: list[Items]) -> EncodedBatch:
        """`tables` is `build_items(rows)`."""
        event_features = tuple(np.zeros((len(items.event_item), EVENT_FEATURE_COUNT), np.float32) for items in tables)
        compute_event_features(tuple(self._tables.values()), rows, event_features)
        return EncodedBatch(tables, self.terms, event_features)

    def map_batches(
        self, function: Callable[[list[Items], list[np.ndarray]], np.ndarray], rows: np.ndarray
    ) -> np.ndarray:
        """Concatenate `function(items, terms)` over batches of `rows`."""
        return np.concatenate([function(self.build_items(batch), self.terms) for batch in split_batches(rows)])


def subsample_rows(rows: np.ndarray, max_count: int) -> np.ndarray:
    """Return at most `max_count` evenly spaced rows."""
    return rows[:: len(rows) // max_count + 1].copy()


def rank_terms(terms: np.ndarray, patient_counts: np.ndarray) -> np.ndarray:
    """Return the distinct `terms` that any patient has, most frequent first. `patient_counts` is indexed by term."""
    terms = np.unique(terms)
    counts = patient_counts[terms]
    return terms[np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]]
