"""Fitting the sparse model by variational Bayes. It needs no tuning and no validation patients.

An effect is zero, or is Gaussian on one measure at one of a few scales. The prior over these is learned separately for
the codes, families and classes of each table and frequency band.
"""

import numpy as np

from mehpan_ray.models.plus.effect_fit import EffectPosterior
from mehpan_ray.models.plus.kernels.effects import (
    MEASURE_COUNT,
    TermColumns,
    compute_entry_contributions,
    scatter_entries,
)
from mehpan_ray.models.plus.kernels.rules import RULE_FEATURE_COUNT, MainEffects
from mehpan_ray.models.plus.likelihood import Likelihood
from mehpan_ray.models.plus.rule_search import Rule, RuleSearch
from mehpan_ray.models.plus.sparse_model import SparseModel, build_entries, compute_mean_totals, compute_measures
from mehpan_ray.models.plus.terms import CODE_LEVEL, HistoryEncoder, subsample_rows

_PASS_COUNT = 14
_RULE_PASSES = range(2, _PASS_COUNT, 2)
_LAST_NEW_RULE_PASS = 8
_FREQUENCY_BAND_EDGES = 3, 10, 30, 100, 300, 1000  # in patients
_SHIFT_VARIANCE = 0.3
_LEVEL_COUNTS = 2, 1  # of each table: diagnoses have effects of codes and families, and drugs of codes alone
_BATCH_SIZE = 512
_MAX_SCALING_PATIENTS = 2048


def _allocate_columns(offsets: np.ndarray) -> TermColumns:
    patient, days = np.zeros((2, offsets[-1]), np.int32)
    return TermColumns(offsets, patient, days, np.zeros((offsets[-1], MEASURE_COUNT), np.uint8))


def _build_columns(encoder: HistoryEncoder, rows: np.ndarray, mean_totals: np.ndarray) -> TermColumns:
    """Count each term's entries in a first pass over `rows`, and write them in a second."""
    ends = np.zeros(encoder.term_count, np.int64)
    for is_counting in (True, False):
        columns = _allocate_columns(np.append(0, np.cumsum(ends)))
        ends = columns.offsets[:-1].copy()
        for start in range(0, len(rows), _BATCH_SIZE):
            tables = encoder.build_items(rows[start : start + _BATCH_SIZE])
            for items, terms, totals, level_count in zip(
                tables, encoder.terms, mean_totals, _LEVEL_COUNTS, strict=True
            ):
                measures = (
                    np.zeros((len(items.code), 0), np.float32) if is_counting else compute_measures(items, totals)
                )
                for entries in build_entries(items, terms, measures):
                    entries = entries._replace(terms=entries.terms[:, :level_count].copy())
                    scatter_entries(entries, start, ends, columns)
    return columns


def _initialize_posterior(encoder: HistoryEncoder, columns: TermColumns, likelihood: Likelihood) -> EffectPosterior:
    patient_counts = np.diff(columns.offsets)
    kind_count = len(encoder.block_sizes)
    band_count = len(_FREQUENCY_BAND_EDGES) + 1
    kinds = np.repeat(np.arange(kind_count), encoder.block_sizes)
    strata = kinds * band_count + np.searchsorted(_FREQUENCY_BAND_EDGES, patient_counts)
    term_counts = np.bincount(strata, patient_counts > 0, kind_count * band_count).reshape(kind_count, band_count)
    return EffectPosterior(likelihood, columns, strata, term_counts)


def _build_membership(rules: list[Rule], term_count: int) -> np.ndarray:
    membership = np.zeros((term_count, len(rules), 2), bool)
    for rule_index, rule in enumerate(rules):
        for group_index, group in enumerate(rule.groups):
            membership[list(group), rule_index, group_index] = True
    return membership


def fit_sparse_model(
    encoder: HistoryEncoder, rows: np.ndarray, likelihood: Likelihood, *, max_rules: int, seed: int
) -> SparseModel:
    rng = np.random.default_rng(seed)
    sample_rows = subsample_rows(rows, _MAX_SCALING_PATIENTS)
    mean_totals = np.stack([compute_mean_totals(items) for items in encoder.build_items(sample_rows)])
    columns = _build_columns(encoder, rows, mean_totals)
    posterior = _initialize_posterior(encoder, columns, likelihood)
    rule_search = RuleSearch(columns, [terms[:, CODE_LEVEL] for terms in encoder.terms], likelihood, max_rules)
    for pass_index in range(_PASS_COUNT):
        posterior.update_effects(rng)
        likelihood.fit_cutpoints()
        if max_rules and pass_index in _RULE_PASSES:
            main_effects = MainEffects(
                contributions=compute_entry_contributions(columns, posterior.means),
                shift_variance=_SHIFT_VARIANCE * posterior.compute_inclusion_probabilities(),
            )
            rule_search.update_rules(main_effects, can_add_rules=pass_index <= _LAST_NEW_RULE_PASS)
    return SparseModel(
        mean_totals=mean_totals,
        effects=posterior.means,
        rule_membership=_build_membership(rule_search.rules, encoder.term_count),
        rule_effects=np.reshape([rule.effects for rule in rule_search.rules], (-1, RULE_FEATURE_COUNT)),
        intercept=np.array(likelihood.intercept - sum(rule.offset for rule in rule_search.rules)),
    )
