"""The training, validation and test patients. No search, early stop or threshold sees a split's test patients."""

import math
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Literal

import numpy as np

from mehpan_ray.data.cohort.censoring import CensoringModel, fit_censoring_model
from mehpan_ray.data.cohort.group_splits import UNKNOWN_GROUP, select_test_groups
from mehpan_ray.data.packed import Cohort, Corpus, Fold, Outcomes
from mehpan_ray.data.schema import MIN_CLASS_COUNT, NONE
from mehpan_ray.errors import UserError

Validation = Literal["pool", "nested", "temporal", "group"]
FINAL = "final"
POOL = "pool"
POOL_FRACTION = 0.3
TEST_FRACTION = 0.2
VALIDATION_FRACTION = 1 / 8
MIN_TEMPORAL_TEST_CLASS_COUNT = 5
MAX_SPLIT_COUNT = 1000
INNER_FOLD_COUNT = 4
MIN_VALIDATION_CASES = 75  # a search is scored on further inner folds until it has seen this many cases
COMPARISON_CASE_COUNT = 450  # models are compared on further folds until those have tested this many cases
MAX_POOL_REPEAT_COUNT = 3  # of the comparison's folds; a split's own comparison is not repeated
_EMPTY_INDEX = np.empty(0, np.int64)


class _Stream(IntEnum):
    """Each draw has its own random stream, so that asking for more splits changes none of the first."""

    POOL = 0
    SPLIT = 1
    INNER = 2
    FINAL = 3
    COMPARISON = 4


@dataclass(frozen=True, kw_only=True, eq=False)
class Splits:
    fits: dict[str, Fold]  # "split-0", "split-1"... and FINAL
    searches: dict[str, list[Fold]]  # each search's inner folds; a trial's score is the mean over them
    search_of: dict[str, str]  # the search that gives each fit its parameters
    in_pool: np.ndarray  # bool [patients], never in a test set
    has_informative_censoring: bool = False  # some training weights depend on the history, not on time alone
    # By search and part: the folds of a search's patients on which the models are compared for the recommendation.
    comparisons: dict[str, dict[str, Fold]] = field(default_factory=dict)
    test_groups: list[str] = field(default_factory=list)  # with --split-by, the value that each split tests

    def get_fold(self, part: str) -> Fold:
        """Return the fold of a fit or of a comparison."""
        return self.fits.get(part) or self.comparisons[part.rpartition("-fold-")[0]][part]

    @property
    def tested_names(self) -> list[str]:
        return [name for name in self.fits if name != FINAL]


def make_splits(
    cohort: Cohort, *, splits: int = 10, seed: int = 0, validation: Validation = "pool", split_by: str = ""
) -> Splits:
    """A cohort is sorted by id, so its splits follow from the seed, the ids and the labels.

    With the validation "group", there is a split for each value of `cohort.groups[split_by]`, whatever `splits` is.
    """
    if not 1 <= splits <= MAX_SPLIT_COUNT:
        raise UserError(f"--splits must be from 1 to {MAX_SPLIT_COUNT}; got {splits}.")
    if validation == "temporal" and splits != 1:
        raise UserError(f"--temporal makes one split, by index date; got --splits {splits}. Leave --splits out.")
    labels = cohort.outcomes.label
    all_rows = np.arange(len(labels))
    training_models: list[CensoringModel] = []

    def shuffle_within_labels(rows: np.ndarray, *stream: int) -> np.ndarray:
        """Evenly spaced picks from the result are a stratified sample."""
        rows = np.random.default_rng([seed, *map(int, stream)]).permutation(rows)
        return rows[np.argsort(labels[rows], kind="stable")]

    def fit_training_weights(rows: np.ndarray) -> np.ndarray:
        training_models.append(fit_censoring_model(cohort, rows))
        return np.where(np.isin(all_rows, rows), training_models[-1].weights, np.float32(0))

    def build_fold(rows: np.ndarray, test: np.ndarray, validation_candidates: np.ndarray) -> Fold:
        held_out = _pick_evenly(validation_candidates, round(len(rows) * VALIDATION_FRACTION))
        weight = fit_training_weights(rows)
        if len(test):
            weight[test] = fit_test_censoring_model(cohort, test, validation).weights[test]
        return Fold(train=np.setdiff1d(rows, held_out), validation=held_out, test=test, weight=weight)

    def count_folds(rows: np.ndarray, case_count: int) -> int:
        class_count = max(1, min(count_cases_and_controls(cohort.outcomes, rows)))
        return math.ceil(case_count * INNER_FOLD_COUNT / class_count)

    def build_inner_folds(rows: np.ndarray) -> list[Fold]:
        rows, weight = shuffle_within_labels(rows, _Stream.INNER), fit_training_weights(rows)
        fold_count = min(INNER_FOLD_COUNT, count_folds(rows, MIN_VALIDATION_CASES))
        parts = [np.sort(rows[index::INNER_FOLD_COUNT]) for index in range(fold_count)]
        return [
            Fold(train=np.setdiff1d(rows, part), validation=part, test=_EMPTY_INDEX, weight=weight, scores_trial=True)
            for part in parts
        ]

    def build_comparison_folds(search: str, rows: np.ndarray) -> dict[str, Fold]:
        fold_count = count_folds(rows, COMPARISON_CASE_COUNT)
        repeat_count = min(math.ceil(fold_count / INNER_FOLD_COUNT), MAX_POOL_REPEAT_COUNT if search == POOL else 1)
        streams = [(_Stream.INNER,), *((_Stream.COMPARISON, repeat) for repeat in range(1, repeat_count))]
        orders = [shuffle_within_labels(rows, *stream) for stream in streams]
        # The search scores its trials on the first quarters, which favor the winning trial. Those come last here.
        quarters = [(order, index) for order in orders for index in reversed(range(INNER_FOLD_COUNT))]
        return {
            f"{search}-fold-{number}": _build_comparison_fold(cohort.outcomes, *quarter, searches[search][0])
            for number, quarter in enumerate(quarters[:fold_count] if repeat_count == 1 else quarters)
        }

    split_rows, test_groups = all_rows, []
    if validation == "group":
        values, test_groups = cohort.groups[split_by], select_test_groups(cohort, split_by)
        tests = [np.flatnonzero(values == value) for value in test_groups]
        split_rows, pool = np.flatnonzero(values != UNKNOWN_GROUP), _EMPTY_INDEX
    elif validation == "temporal":
        tests = [_select_latest_rows(cohort)]
        pool = np.setdiff1d(all_rows, tests[0])
    else:
        pool_size = round(len(all_rows) * POOL_FRACTION) if validation == "pool" else 0
        pool = _pick_evenly(shuffle_within_labels(all_rows, _Stream.POOL), pool_size)
        eligible, test_size = np.setdiff1d(all_rows, pool), round(len(all_rows) * TEST_FRACTION)
        tests = [_pick_evenly(shuffle_within_labels(eligible, _Stream.SPLIT, j, 0), test_size) for j in range(splits)]
    fits = {}
    corpora = {FINAL: cohort.dated_corpus.corpus if cohort.dated_corpus else None}
    for j, test in enumerate(tests):
        rows = np.setdiff1d(split_rows, test)
        fits[f"split-{j}"] = build_fold(rows, test, shuffle_within_labels(rows, _Stream.SPLIT, j, 1))
        corpora[f"split-{j}"] = _limit_corpus(cohort, test, validation, split_by)
    corpora[POOL] = corpora["split-0"]
    # Validated inside the pool, the final fits can be compared without a look at any test patient.
    fits[FINAL] = build_fold(
        all_rows, _EMPTY_INDEX, shuffle_within_labels(pool if len(pool) else all_rows, _Stream.FINAL)
    )

    search_rows = {POOL: pool} if len(pool) else {name: np.union1d(f.train, f.validation) for name, f in fits.items()}
    fits = {name: replace(fold, corpus=corpora[name]) for name, fold in fits.items()}
    searches = {
        name: [replace(fold, corpus=corpora[name]) for fold in build_inner_folds(rows)]
        for name, rows in search_rows.items()
    }
    return Splits(
        fits=fits,
        searches=searches,
        search_of={name: POOL if len(pool) else name for name in fits},
        in_pool=np.isin(all_rows, pool),
        has_informative_censoring=any(model.hazards is not None for model in training_models),
        # The final search of a run without a pool has test patients, so it compares no models.
        comparisons={name: build_comparison_folds(name, rows) for name, rows in search_rows.items() if name != FINAL},
        test_groups=test_groups,
    )


def _build_comparison_fold(outcomes: Outcomes, order: np.ndarray, index: int, search_fold: Fold) -> Fold:
    """Test on quarter `index` of `order`. Early stopping has its own patients, with at least one of each label."""
    quarter = slice(index, None, INNER_FOLD_COUNT)
    rows = np.delete(order, quarter)
    groups = [rows[mask] for mask in (outcomes.is_case[rows], outcomes.is_censored[rows], outcomes.label[rows] == NONE)]
    validation = np.concatenate([_pick_evenly(group, math.ceil(len(group) * VALIDATION_FRACTION)) for group in groups])
    return Fold(
        train=np.setdiff1d(rows, validation),
        validation=np.sort(validation),
        test=np.sort(order[quarter]),
        weight=search_fold.weight,
        corpus=search_fold.corpus,
    )


def _limit_corpus(cohort: Cohort, test: np.ndarray, validation: Validation, split_by: str) -> Corpus | None:
    """Hide the period or the group of `test` from pre-training."""
    if (dated_corpus := cohort.dated_corpus) is None:
        return None
    if validation == "temporal":
        return dated_corpus.hide_period(dated_corpus.anchor_date[test].min())
    if validation == "group":
        return dated_corpus.hide_groups(split_by, [cohort.groups[split_by][test[0]], UNKNOWN_GROUP])
    return dated_corpus.corpus


def fit_test_censoring_model(cohort: Cohort, test: np.ndarray, validation: str) -> CensoringModel:
    """A random test set is like the whole cohort. Any other may have its own rate of loss, so it is fitted alone."""
    is_random = validation in ("pool", "nested")
    return fit_censoring_model(cohort, np.arange(len(cohort.outcomes.label)) if is_random else test)


def count_cases_and_controls(outcomes: Outcomes, rows: np.ndarray) -> tuple[int, int]:
    return int(outcomes.is_case[rows].sum()), int((outcomes.label[rows] == NONE).sum())


def _pick_evenly(rows: np.ndarray, count: int) -> np.ndarray:
    return np.sort(rows[(2 * np.arange(count) + 1) * len(rows) // max(2 * count, 1)])


def _select_latest_rows(cohort: Cohort) -> np.ndarray:
    """Return the patients with the latest index dates: TEST_FRACTION of them, as nearly as whole days allow."""
    index_date = cohort.index_date if cohort.real_index_date is None else cohort.real_index_date
    if cohort.real_index_date is not None and np.isnat(index_date).any():
        raise UserError(
            "--temporal compares index dates between patients, and these are shifted for each patient. Give every "
            "patient an anchor_year and an anchor_year_group in `patients`, or use the default splits."
        )
    dates, counts = np.unique(index_date, return_counts=True)
    if len(dates) < 2 or np.isnat(dates).any():
        raise UserError(
            "--temporal splits by index date, and this cohort's index dates are unknown or all the same. "
            "Set `index` to a number of days after entry in the study file, or give the labels an index_date."
        )
    later_fractions = 1 - np.cumsum(counts)[:-1] / counts.sum()
    first_date = dates[1 + np.argmin(np.abs(later_fractions - TEST_FRACTION))]
    is_late = index_date >= first_date
    sides = ("before", ~is_late, MIN_CLASS_COUNT), ("from", is_late, MIN_TEMPORAL_TEST_CLASS_COUNT)
    for side, rows, min_count in sides:
        case_count, control_count = count_cases_and_controls(cohort.outcomes, rows)
        if min(case_count, control_count) < min_count:
            raise UserError(
                f"--temporal finds {case_count:,} cases and {control_count:,} controls with an index date {side} "
                f"{first_date}, and needs {min_count} of each. Use the default splits, or a larger cohort."
            )
    return np.flatnonzero(is_late)
