"""The candidate features of one input: one for each token and statistic, at `token * statistic count + statistic`."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

import numpy as np

from mehpan_ray.data.packed import Events, Histories
from mehpan_ray.data.schema import ACUTE_KINDS, DAYS_PER_YEAR, MEDICATIONS, SEX, EventTable
from mehpan_ray.features import summary_kernels
from mehpan_ray.features.scaling import ValueScaler
from mehpan_ray.features.summary_kernels import DAYS_PER_MONTH, DECAY_DAYS, MAX_DECAY_DAYS, CsrArrays
from mehpan_ray.features.vocabulary import CodeLevel, Vocabulary

Summarizer = Callable[[np.ndarray, np.ndarray], CsrArrays]  # of rows and a column map
_MAX_SCALER_EVENTS = 1_000_000
_RECENCY = f"exp(-days before the index date / {DECAY_DAYS})"
_COUNT_DEFINITIONS = (
    "ln(1 + events)",
    f"ln(1 + events in the last {DAYS_PER_MONTH} days)",
    f"ln(1 + events in the last {DAYS_PER_YEAR} days)",
    f"ln(1 + the sum of {_RECENCY} over events in the last {MAX_DECAY_DAYS} days)",
    "ln(1 + inpatient and emergency events)",
)
_SUPPLY_DEFINITION = f"ln(1 + days supplied / {DAYS_PER_MONTH})"
_VALUE_DEFINITIONS = (
    "1 if recorded",
    "ln(number of records)",
    f"{_RECENCY} of the last record, if within {MAX_DECAY_DAYS} days",
    "{score}; of the last day's values",
    "mean of {score}",
    "range of {score}",
    "yearly trend, Σ(t - mean t)z / (1 + Σ(t - mean t)²) with t in years, of {score}",
)
_LATEST = 3  # the first statistic that is computed from values


class FeatureGroup(IntEnum):
    """Features that a linear model shrinks alike."""

    CODES = 0
    MEASUREMENTS = 1
    STATIC = 2


@dataclass(frozen=True, eq=False)
class CountBlock:
    """Its tokens are: all events, each kind of event, then those of each of `levels`."""

    table: EventTable
    vocabulary: Vocabulary
    levels: tuple[CodeLevel, ...]
    statistic_count = summary_kernels.COUNT_STATISTIC_COUNT

    @property
    def input_name(self) -> str:
        return self.table.name

    @cached_property
    def _vocabularies(self) -> list[Vocabulary]:
        return [self.vocabulary if level == "code" else self.vocabulary.get_parents(level) for level in self.levels]

    @cached_property
    def tokens(self) -> list[tuple[str, str]]:
        """The level and the code of each token."""
        index = self.vocabulary.tables.index(self.table)
        tokens = [("total", ""), *(("kind", kind) for kind in self.table.kinds)]
        for vocabulary in self._vocabularies:
            tokens += [(vocabulary.level, code) for code in ("", *vocabulary.codes[index].tolist())]
        return tokens

    def bind_histories(self, histories: Histories) -> Summarizer:
        index = self.vocabulary.tables.index(self.table)
        kind_count = len(self.table.kinds)
        kind_tokens = np.column_stack([np.zeros(kind_count), 1 + np.arange(kind_count)]).astype(np.int32)
        code_tokens = np.empty((len(histories[self.table.name].vocabulary), len(self.levels)), np.int32)
        start = 1 + kind_count
        for column, vocabulary in enumerate(self._vocabularies):
            tokens = vocabulary.map_table_tokens(histories, self.table)
            code_tokens[:, column] = np.where((tokens > 0) | (vocabulary.level == "code"), start + tokens, -1)
            start += vocabulary.sizes[index]
        is_acute = np.array([kind in ACUTE_KINDS for kind in range(kind_count)], np.float32)

        def summarize_rows(rows: np.ndarray, column_map: np.ndarray) -> CsrArrays:
            events = histories[self.table.name].select_patients(rows)
            if self.table.name == MEDICATIONS.name:
                severity = np.expm1(events.duration) / DAYS_PER_MONTH
            else:
                severity = is_acute[events.kind] * (events.value is None)
            arrays = events.offsets, events.code, events.kind, events.days, severity
            return summary_kernels.summarize_counts(*arrays, code_tokens, kind_tokens, column_map)

        return summarize_rows

    def get_groups(self, candidates: np.ndarray) -> np.ndarray:
        return np.full(len(candidates), FeatureGroup.CODES)

    def find_scores(self, candidates: np.ndarray) -> np.ndarray:
        return np.zeros(len(candidates), bool)

    def describe_candidate(self, candidate: int) -> tuple[str, str]:
        token, statistic = divmod(candidate, self.statistic_count)
        level, code = self.tokens[token]
        is_supply = self.table.name == MEDICATIONS.name and statistic == self.statistic_count - 1
        definition = _SUPPLY_DEFINITION if is_supply else _COUNT_DEFINITIONS[statistic]
        scopes = {"total": "", "kind": ", of this kind", "code": "" if code else ", of unknown codes"}
        return code, definition + scopes.get(level, f", in this {level.replace('ccs', 'CCS category')}")


@dataclass(frozen=True, eq=False)
class ValueBlock:
    """Measurements, or a static feature, which is treated as one measurement on the index date."""

    input_name: str
    codes: np.ndarray  # sorted; token i + 1 stands for `codes[i]`. A static feature has one code, the empty string
    scaler: ValueScaler
    is_static: bool
    statistic_count = summary_kernels.VALUE_STATISTIC_COUNT

    @property
    def tokens(self) -> list[tuple[str, str]]:
        return [("code", code) for code in ("", *self.codes.tolist())]

    @classmethod
    def fit(cls, name: str, codes: np.ndarray, histories: Histories, rows: np.ndarray) -> "ValueBlock":
        is_static = name in histories.static_features
        if not is_static:
            rows = rows[:: 1 + histories[name].get_lengths(rows).sum() // _MAX_SCALER_EVENTS]
        events = _select_values(histories, name, rows)
        token = _map_codes(codes, events.vocabulary)[events.code]
        assert events.value is not None
        return cls(name, codes, ValueScaler.fit(token, events.value, len(codes) + 1), is_static)

    def bind_histories(self, histories: Histories) -> Summarizer:
        tokens = _map_codes(self.codes, _select_values(histories, self.input_name, np.arange(0)).vocabulary)

        def summarize_rows(rows: np.ndarray, column_map: np.ndarray) -> CsrArrays:
            events = _select_values(histories, self.input_name, rows)
            assert events.value is not None
            token = tokens[events.code]
            score = self.scaler.transform(token, events.value)
            return summary_kernels.summarize_values(events.offsets, token, events.days, score, column_map)

        return summarize_rows

    def get_groups(self, candidates: np.ndarray) -> np.ndarray:
        if self.is_static:
            return np.where(self.find_scores(candidates), FeatureGroup.STATIC, FeatureGroup.CODES)
        return np.full(len(candidates), FeatureGroup.MEASUREMENTS)

    def find_scores(self, candidates: np.ndarray) -> np.ndarray:
        return candidates % self.statistic_count >= _LATEST

    def describe_candidate(self, candidate: int) -> tuple[str, str]:
        token, statistic = divmod(candidate, self.statistic_count)
        if statistic < _LATEST:
            return self.tokens[token][1], _VALUE_DEFINITIONS[statistic] + ("" if token else ", of unknown codes")
        score = self.scaler.describe_score(token) + (", where x is 1 if male" if self.input_name == SEX else "")
        definition = score if self.is_static else _VALUE_DEFINITIONS[statistic].format(score=score)
        return self.tokens[token][1], f"{definition}; 0 if missing"


def _map_codes(known_codes: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Only an exact match is known, because a similar code can have another unit."""
    return np.where(np.isin(codes, known_codes), np.searchsorted(known_codes, codes) + 1, 0).astype(np.int32)


def _select_values(histories: Histories, name: str, rows: np.ndarray) -> Events:
    if name not in histories.static_features:
        return histories[name].select_patients(rows)
    value = histories.static_features[name][rows]
    is_known = ~np.isnan(value)
    zeros = np.zeros(is_known.sum(), np.int32)
    return Events(
        offsets=np.append(0, is_known.cumsum()),
        code=zeros,
        kind=zeros,
        days=zeros,
        duration=zeros,
        vocabulary=np.array([""]),
        value=value[is_known],
    )
