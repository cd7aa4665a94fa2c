"""The sparse component of the blend: a sum of term effects, most of them near zero, and of a few rules.

A term's effect is a weight for each of its measures.
A rule is two groups of codes. Its features are which groups a patient has, and which of them occurred last.
A pair is two frequent codes or classes, with effects of their relative timing. Only models of revision 2 have pairs.
"""

from dataclasses import dataclass, field

import numpy as np
from scipy import sparse

from mehpan_ray.data.schema import ACUTE_KINDS
from mehpan_ray.models.plus.kernels.effects import MAX_MEASURE, MEASURE_COUNT, Entries
from mehpan_ray.models.plus.kernels.items import (
    COUNT,
    DECAYED_COUNT,
    FIRST_KIND,
    LAST_DATE,
    MONTH_COUNT,
    MONTHS_SPANNED,
    ONE,
    PRIOR_YEAR_COUNT,
    SUPPLY,
    YEAR_COUNT,
    YEARS_SINCE_FIRST,
    Items,
    get_item_patients,
)
from mehpan_ray.models.plus.kernels.pairs import compute_pair_logit
from mehpan_ray.models.plus.kernels.rules import NO_EVENT_DAYS
from mehpan_ray.models.plus.terms import CLASS_LEVEL, CODE_LEVEL
from mehpan_ray.training.arrays import deserialize_arrays, serialize_arrays

_AMOUNT_COUNT = 6
_ACUTE_COLUMNS = [FIRST_KIND + kind for kind in ACUTE_KINDS]  # among medications: injection and infusion
_STORED_KEYS = {
    "mean_totals": "usual",
    "effects": "effects",
    "rule_membership": "groups",
    "rule_effects": "rule_effects",
    "pair_terms": "subjects",
    "pairs": "pairs",
    "pair_effects": "pair_effects",
    "intercept": "intercept",
}


def _sum_by_patient(items: Items, values: np.ndarray) -> np.ndarray:
    item_count = len(items.code)
    shape = len(items.offsets) - 1, item_count
    return sparse.csr_array((np.ones(item_count, np.float32), np.arange(item_count), items.offsets), shape) @ values


def _compute_amounts(items: Items) -> np.ndarray:
    """Return [item, _AMOUNT_COUNT]: the features that can be summed over a history."""
    totals = np.expm1(items.features[:, [COUNT, DECAYED_COUNT, YEAR_COUNT, SUPPLY]])
    return np.hstack([items.features[:, [ONE, LAST_DATE + 1]], totals])


def compute_mean_totals(items: Items) -> np.ndarray:
    """Return the mean over patients of each amount's total."""
    return _sum_by_patient(items, _compute_amounts(items)).sum(0).clip(1e-3) / max(len(items.offsets) - 1, 1)


def compute_measures(items: Items, mean_totals: np.ndarray) -> np.ndarray:
    """Return [item, MEASURE_COUNT]: its features, indicators derived from them, and its fractions of the history."""
    features = items.features.T
    in_month, in_year, in_prior_year = features[[MONTH_COUNT, YEAR_COUNT, PRIOR_YEAR_COUNT]] > 0
    spans_month, is_over_year_old = features[[MONTHS_SPANNED, YEARS_SINCE_FIRST]] > np.log(2)
    is_acute = features[_ACUTE_COLUMNS].max(0)
    partial_decay = (1 + features[LAST_DATE + 2]) / 2
    indicators = [in_month, in_year, in_prior_year, in_prior_year & ~in_year, spans_month, ~is_over_year_old]
    amounts = _compute_amounts(items)
    patient_scales = mean_totals / (_sum_by_patient(items, amounts) + mean_totals / 4)
    measures = np.empty((len(items.code), MEASURE_COUNT), np.float32)
    measures[:, :FIRST_KIND] = items.features[:, :FIRST_KIND]
    measures[:, FIRST_KIND:-_AMOUNT_COUNT] = np.transpose(
        [*indicators, is_acute, partial_decay, partial_decay + is_acute / 2]
    )
    measures[:, -_AMOUNT_COUNT:] = amounts * patient_scales.repeat(np.diff(items.offsets), 0)
    return np.minimum(measures, MAX_MEASURE, out=measures)


def build_entries(items: Items, terms: np.ndarray, measures: np.ndarray) -> tuple[Entries, Entries]:
    """Return the entries of codes and families, which are the items, and of classes, with log(1 + their sum)."""
    patient = get_item_patients(items)
    item_terms = terms.take(items.code, 0)
    keys, first_item, entry = np.unique(
        patient << 32 | item_terms[:, CLASS_LEVEL], return_index=True, return_inverse=True
    )
    item_count = len(entry)
    aggregation = sparse.csc_array(
        (np.ones(item_count, np.float32), entry, np.arange(item_count + 1)), (len(keys), item_count)
    )
    class_terms = item_terms[first_item, CLASS_LEVEL : CLASS_LEVEL + 1]
    return (
        Entries(patient, item_terms[:, :CLASS_LEVEL].copy(), items.days, measures),
        Entries(patient[first_item], class_terms, items.days[first_item], np.log1p(aggregation @ measures)),
    )


def compute_term_months(tables: list[Items], terms: list[np.ndarray], selected_terms: np.ndarray) -> np.ndarray:
    """Return uint64 [patient, selected term]: the union of `Items.months` over the term's items."""
    months = np.zeros((len(tables[0].offsets) - 1, len(selected_terms)), np.uint64)
    column_by_term = np.full(max(array.max(initial=0) for array in (*terms, selected_terms)) + 1, -1)
    column_by_term[selected_terms] = np.arange(len(selected_terms))
    for items, table_terms in zip(tables, terms, strict=True):
        columns = column_by_term[table_terms.take(items.code, 0)]
        item, level = np.nonzero(columns >= 0)
        indices = get_item_patients(items)[item] * len(selected_terms) + columns[item, level]
        np.bitwise_or.at(months.ravel(), indices, items.months[item])
    return months


def compute_rule_features(first_days: np.ndarray, second_days: np.ndarray) -> np.ndarray:
    """Return HAS_FIRST, HAS_SECOND, HAS_BOTH and ORDER, from the days since each group's last code."""
    has_first = first_days < NO_EVENT_DAYS
    has_second = second_days < NO_EVENT_DAYS
    has_both = has_first & has_second
    return np.stack([has_first, has_second, has_both, has_both * np.sign(second_days - first_days)], dtype=np.float32)


@dataclass(frozen=True, kw_only=True, eq=False)
class SparseModel:
    mean_totals: np.ndarray  # [table, _AMOUNT_COUNT]
    effects: np.ndarray  # [term, MEASURE_COUNT]
    rule_membership: np.ndarray  # bool [term, rule, group]
    rule_effects: np.ndarray  # [rule, RULE_FEATURE_COUNT]
    intercept: np.ndarray
    pair_terms: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))  # those that pairs can consist of
    pairs: np.ndarray = field(default_factory=lambda: np.zeros((0, 2), np.int64))  # indices into `pair_terms`
    pair_effects: np.ndarray = field(default_factory=lambda: np.zeros((0, MEASURE_COUNT), np.float32))

    def compute_logit(self, tables: list[Items], terms: list[np.ndarray]) -> np.ndarray:
        """`terms` is `HistoryEncoder.terms`."""
        patient_count = len(tables[0].offsets) - 1
        logit = np.full(patient_count, self.intercept, np.float64)
        if len(self.pairs):
            months = compute_term_months(tables, terms, self.pair_terms)
            logit += compute_pair_logit(months, self.pairs, self.pair_effects)
        days = np.full((patient_count, *self.rule_membership.shape[1:]), NO_EVENT_DAYS, np.int32)
        for items, table_terms, mean_totals in zip(tables, terms, self.mean_totals, strict=True):
            code_entries, class_entries = build_entries(items, table_terms, compute_measures(items, mean_totals))
            for entries in (code_entries, class_entries):
                effects = sum(self.effects.take(level_terms, 0) for level_terms in entries.terms.T)
                logit += np.bincount(entries.patient, np.einsum("ij,ij->i", entries.measures, effects), patient_count)
            item, rule, group = np.nonzero(self.rule_membership[code_entries.terms[:, CODE_LEVEL]])
            np.minimum.at(days, (code_entries.patient[item], rule, group), items.days[item])
        return logit + np.einsum("fpr,rf->p", compute_rule_features(days[..., 0], days[..., 1]), self.rule_effects)

    def to_bytes(self) -> bytes:
        return serialize_arrays(**{key: getattr(self, name) for name, key in _STORED_KEYS.items()})

    @classmethod
    def from_bytes(cls, data: bytes) -> "SparseModel":
        arrays = deserialize_arrays(data)
        return cls(**{name: arrays[key] for name, key in _STORED_KEYS.items() if key in arrays})
