from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from mehpan_ray.data.cohort.group_splits import describe_untested_patients
from mehpan_ray.data.cohort.splits import FINAL, make_splits
from mehpan_ray.data.schema import NONE
from mehpan_ray.data.simulator.generate import simulate
from mehpan_ray.errors import UserError

DESIGNS = [{"validation": "pool"}, {"validation": "nested", "splits": 3}, {"validation": "temporal", "splits": 1}]


@cache
def simulate_cohort():
    return simulate(2000, censoring=0.2).cohort()


def replace_outcomes(**changes):
    return replace(simulate_cohort(), outcomes=replace(simulate_cohort().outcomes, **changes))


def set_label_counts(first_count, second_count, control_count):
    counts = [first_count, second_count, control_count, 2000 - first_count - second_count - control_count]
    return replace_outcomes(label=np.repeat([1, 2, NONE, simulate_cohort().schema.censored_label], counts))


def test_parts_have_stated_sizes_and_are_stratified():
    splits, label = make_splits(simulate_cohort()), simulate_cohort().outcomes.label
    assert splits.in_pool.sum() == 600
    assert len(splits.tested_names) == 10
    assert len({splits.fits[name].test.tobytes() for name in splits.tested_names}) == 10
    for name in splits.tested_names:
        fold = splits.fits[name]
        assert (len(fold.train), len(fold.validation), len(fold.test)) == (1400, 200, 400)
        assert sorted(np.concatenate([fold.train, fold.validation, fold.test])) == list(range(2000))
        assert np.abs(np.bincount(label[fold.test]) - 0.2 * np.bincount(label)).max() < 2
        assert not splits.in_pool[fold.test].any()
    final = splits.fits[FINAL]
    assert (len(final.train), len(final.test)) == (1750, 0)
    assert splits.in_pool[final.validation].all()


@pytest.mark.parametrize("design", DESIGNS)
def test_test_patients_reach_no_search_or_training_weight(design):
    splits = make_splits(simulate_cohort(), **design)
    test = splits.fits["split-0"].test
    days = simulate_cohort().outcomes.follow_up_days.copy()
    days[test] = 1
    changed = make_splits(replace_outcomes(follow_up_days=days), **design)
    search = splits.search_of["split-0"]
    pairs = [(splits.fits["split-0"], changed.fits["split-0"])]
    for fold, other in [*pairs, *zip(splits.searches[search], changed.searches[search], strict=True)]:
        training_rows = np.concatenate([fold.train, fold.validation])
        assert not np.isin(training_rows, test).any()
        np.testing.assert_array_equal(fold.weight[training_rows], other.weight[training_rows])
        assert fold.weight[training_rows].max() > 1


def test_more_splits_preserve_earlier_ones():
    tests = [
        make_splits(simulate_cohort(), **o).fits["split-1"].test.tolist() for o in ({"splits": 2}, {}, {"seed": 1})
    ]
    assert tests[0] == tests[1] != tests[2]


def test_small_pool_uses_more_inner_folds():
    assert len(make_splits(set_label_counts(500, 500, 1000)).searches["pool"]) == 1
    splits = make_splits(set_label_counts(40, 40, 1900))
    scored = np.concatenate([fold.validation for fold in splits.searches["pool"]])
    assert sorted(scored) == list(np.flatnonzero(splits.in_pool))


@pytest.mark.parametrize("counts", [(30, 0, 30), (1, 29, 1970), (985, 985, 30)])
def test_smallest_cohorts_have_both_classes_in_every_part(counts):
    small = set_label_counts(*counts)
    splits = make_splits(small)
    for fold in [*splits.fits.values(), *splits.searches["pool"]]:
        for rows in filter(len, (fold.train, fold.validation, fold.test)):
            assert small.outcomes.is_case[rows].any()
            assert (small.outcomes.label[rows] == NONE).any()


def test_temporal_split_tests_latest_dates():
    fold = make_splits(simulate_cohort(), splits=1, validation="temporal").fits["split-0"]
    dates = simulate_cohort().index_date
    assert dates[fold.test].min() > np.delete(dates, fold.test).max()
    assert abs(len(fold.test) - 400) < 10
    with pytest.raises(UserError, match="all the same"):
        make_splits(
            replace(simulate_cohort(), index_date=np.full_like(dates, dates[0])), splits=1, validation="temporal"
        )


def split_by_site(sites):
    cohort = simulate_cohort()
    cohort = replace(cohort, groups={"site": np.resize(sites, len(cohort.patient_id))})
    return cohort, make_splits(cohort, validation="group", split_by="site")


def test_group_splits_test_each_large_value_and_learn_from_the_other_known_values():
    cohort, splits = split_by_site(["b", "a", "c", ""] * 200 + ["tiny"])
    site = cohort.groups["site"]
    assert splits.test_groups == ["a", "b", "c"]
    for name, value in zip(splits.tested_names, splits.test_groups, strict=True):
        fold, others = splits.fits[name], np.flatnonzero((site != value) & (site != ""))
        assert fold.test.tolist() == np.flatnonzero(site == value).tolist()
        for learning_fold in (fold, *splits.searches[splits.search_of[name]]):
            assert np.union1d(learning_fold.train, learning_fold.validation).tolist() == others.tolist()
    assert len(splits.fits["final"].train) + len(splits.fits["final"].validation) == len(site)
    small_values, unknown_values = describe_untested_patients(cohort, "site", splits.test_groups)
    assert "1 of 4 values" in small_values
    assert "only the final fit" in unknown_values


@pytest.mark.parametrize(
    ("sites", "message"),
    [
        (["a", ""], "Of the 1 values of site, 1 have them"),
        (np.arange(1000).astype(str), "Of the 1,000 values of site, 0 have them"),
        (["a"] * 24 + ["b"], "to train on when 'a' is tested"),
    ],
)
def test_group_splits_refuse_a_column_without_two_large_values(sites, message):
    with pytest.raises(UserError, match=message):
        split_by_site(sites)
