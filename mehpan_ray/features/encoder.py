"""Every input of a patient as one sparse float32 row. The columns and their scaling are learned from training rows.

An absent entry is a count of 0, or a missing value. Values are standard scores, so 0 also imputes the training mean.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse

from mehpan_ray.data.packed import Histories
from mehpan_ray.data.schema import DIAGNOSES, MEASUREMENTS
from mehpan_ray.features.blocks import CountBlock, ValueBlock
from mehpan_ray.features.scaling import ValueScaler
from mehpan_ray.features.vocabulary import CodeLevel, Vocabulary
from mehpan_ray.kernels.threads import get_parallel_map

Block = CountBlock | ValueBlock
_MAX_BATCH_EVENTS = 100_000
_MIN_STANDARD_DEVIATION = 1e-3  # below this, a column is constant but for rounding
# From coarse to fine. Of equal columns the first is kept, so a model prefers what ICD-9 and ICD-10 have in common.
_DEFAULT_LEVELS: tuple[CodeLevel, ...] = ("family", "code")
_LEVELS_BY_TABLE: dict[str, tuple[CodeLevel, ...]] = {
    DIAGNOSES.name: ("chapter", "ccs", "category", "family", "code"),
    MEASUREMENTS.name: (),
}


@dataclass(frozen=True, kw_only=True)
class FeatureSet:
    """The counts that an encoder can select. It can always select every feature of measurements and static inputs."""

    levels: tuple[str, ...] = ("total", "kind", "chapter", "ccs", "category", "family", "code")
    timed_levels: tuple[str, ...] = ("total", "kind", "chapter", "code")  # counted by window, recency and severity too
    min_patients: int = 2  # with a nonzero value
    min_prevalence: float = 0.0

    def list_candidates(self, block: Block) -> np.ndarray:
        if isinstance(block, ValueBlock):
            return np.arange(len(block.tokens) * block.statistic_count)
        levels = [level for level, _ in block.tokens]
        is_timed = np.arange(block.statistic_count) > 0
        return np.flatnonzero(
            np.isin(levels, self.levels)[:, None] & (np.isin(levels, self.timed_levels)[:, None] | ~is_timed)
        )


class Feature(NamedTuple):
    input: str
    code: str
    definition: str


@dataclass(frozen=True, eq=False)
class FeatureEncoder:
    blocks: list[Block]
    candidates: list[np.ndarray]  # of each block, those that are columns
    patient_counts: np.ndarray  # [column], the training patients with a nonzero value
    standard_deviations: np.ndarray  # [column], over the training patients

    @classmethod
    def fit(
        cls, histories: Histories, vocabulary: Vocabulary, rows: np.ndarray, feature_set: FeatureSet
    ) -> "FeatureEncoder":
        """Select the frequent, distinct and varying columns of `rows`. No label is used, so folds can share them."""
        value_codes = _list_value_codes(vocabulary, tuple(histories.static_features))
        blocks: list[Block] = [ValueBlock.fit(name, codes, histories, rows) for name, codes in value_codes.items()]
        blocks += _build_count_blocks(vocabulary, feature_set.levels)
        min_patients = max(1, feature_set.min_patients, feature_set.min_prevalence * len(rows))
        selections: list[np.ndarray] = []
        patient_counts, deviations = [], []
        for block in blocks:
            candidates = feature_set.list_candidates(block)
            counts, sums, square_sums, checksums = np.zeros((4, len(candidates)))
            rng = np.random.default_rng(0)
            for batch in cls([block], [candidates], counts, sums).transform_batches(histories, rows):
                counts += np.bincount(batch.indices, minlength=len(candidates))
                sums += np.bincount(batch.indices, batch.data, len(candidates))
                square_sums += np.bincount(batch.indices, batch.data**2, len(candidates))
                checksums += rng.uniform(1, 2, batch.shape[0]) @ batch
            distinct = np.sort(np.unique(checksums, return_index=True)[1])
            deviation = np.sqrt(np.maximum(square_sums / len(rows) - (sums / len(rows)) ** 2, 0))
            selected = distinct[((counts >= min_patients) & (deviation > _MIN_STANDARD_DEVIATION))[distinct]]
            if not len(selected) and block is blocks[-1] and not any(map(len, selections)):
                selected = distinct[:1]  # no estimator accepts a matrix without columns
            selections.append(candidates[selected])
            patient_counts.append(counts[selected].astype(np.int64))
            deviations.append(deviation[selected])
        return cls(blocks, selections, np.concatenate(patient_counts), np.concatenate(deviations))

    @property
    def groups(self) -> np.ndarray:
        """The `FeatureGroup` of each column."""
        return np.concatenate(
            [block.get_groups(part) for block, part in zip(self.blocks, self.candidates, strict=True)]
        )

    @property
    def is_score(self) -> np.ndarray:
        """Whether each column's absent entries are missing values, and not counts of 0."""
        return np.concatenate(
            [block.find_scores(part) for block, part in zip(self.blocks, self.candidates, strict=True)]
        )

    def describe_columns(self) -> list[Feature]:
        return [
            Feature(block.input_name, *block.describe_candidate(candidate))
            for block, candidates in zip(self.blocks, self.candidates, strict=True)
            for candidate in candidates.tolist()
        ]

    def map_batches[T](
        self, function: Callable[[sparse.csr_array], T], histories: Histories, rows: np.ndarray, thread_count: int = 1
    ) -> Iterable[T]:
        """Apply `function` to the features of at least one batch of consecutive `rows`, of a bounded event count."""
        summarizers = [block.bind_histories(histories) for block in self.blocks]
        column_maps = []
        for block, candidates in zip(self.blocks, self.candidates, strict=True):
            column_maps.append(np.full((len(block.tokens), block.statistic_count), -1, np.int32))
            column_maps[-1].flat[candidates] = np.arange(len(candidates))

        def process_batch(batch: np.ndarray) -> T:
            parts = [
                sparse.csr_array(summarize_rows(batch, column_map), shape=(len(batch), len(candidates)))
                for summarize_rows, column_map, candidates in zip(
                    summarizers, column_maps, self.candidates, strict=True
                )
            ]
            return function(parts[0] if len(parts) == 1 else sparse.hstack(parts, format="csr"))

        batches = [rows[span] for span in histories.split_batches(rows, _MAX_BATCH_EVENTS)]
        return get_parallel_map(thread_count)(process_batch, batches or [rows])

    def transform_batches(self, histories: Histories, rows: np.ndarray) -> Iterable[sparse.csr_array]:
        return self.map_batches(lambda batch: batch, histories, rows)

    def transform(self, histories: Histories, rows: np.ndarray) -> sparse.csr_array:
        """Return float32 [row, column]. A row's column indices are not sorted."""
        values, columns, lengths = np.empty(0, np.float32), np.empty(0, np.int32), [np.zeros(1, np.int64)]
        for batch in self.transform_batches(histories, rows):
            start = len(values)
            for array, part in ((values, batch.data), (columns, batch.indices)):
                array.resize(start + batch.nnz, refcheck=False)  # in place; `sparse.vstack` would double the peak
                array[start:] = part
            lengths.append(np.diff(batch.indptr))
        offsets = np.concatenate(lengths).cumsum().astype(sparse.get_index_dtype(maxval=len(values)))
        return sparse.csr_array((values, columns, offsets), shape=(len(rows), sum(map(len, self.candidates))))

    def to_arrays(self) -> dict[str, np.ndarray]:
        static_names = [block.input_name for block in self.blocks if isinstance(block, ValueBlock) and block.is_static]
        levels = {level for block in self.blocks if isinstance(block, CountBlock) for level in block.levels}
        arrays = {
            "levels": np.array(sorted(levels), str),
            "static_names": np.array(static_names, str),
            "patient_counts": self.patient_counts,
            "standard_deviations": self.standard_deviations,
        }
        for index, (block, candidates) in enumerate(zip(self.blocks, self.candidates, strict=True)):
            arrays[f"candidates_{index}"] = candidates
            if isinstance(block, ValueBlock):
                arrays[f"scaler_{index}"] = np.array(block.scaler)
        return arrays

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray], vocabulary: Vocabulary) -> "FeatureEncoder":
        static_names = tuple(arrays["static_names"].tolist())
        blocks: list[Block] = [
            ValueBlock(name, codes, ValueScaler(*arrays[f"scaler_{index}"]), name in static_names)
            for index, (name, codes) in enumerate(_list_value_codes(vocabulary, static_names).items())
        ]
        blocks += _build_count_blocks(vocabulary, arrays["levels"].tolist())
        return cls(
            blocks,
            [arrays[f"candidates_{index}"] for index in range(len(blocks))],
            arrays["patient_counts"],
            arrays["standard_deviations"],
        )


def _list_value_codes(vocabulary: Vocabulary, static_names: tuple[str, ...]) -> dict[str, np.ndarray]:
    tables = zip(vocabulary.tables, vocabulary.codes, strict=True)
    measurement_codes = {table.name: codes for table, codes in tables if table.name == MEASUREMENTS.name}
    return {name: np.array([""]) for name in static_names} | measurement_codes


def _build_count_blocks(vocabulary: Vocabulary, levels: Collection[str]) -> list[CountBlock]:
    return [
        CountBlock(
            table,
            vocabulary,
            tuple(level for level in _LEVELS_BY_TABLE.get(table.name, _DEFAULT_LEVELS) if level in levels),
        )
        for table in vocabulary.tables
    ]
