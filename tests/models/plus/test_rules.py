"""The kernels that build term columns and search for rules, against dense NumPy references."""

import numpy as np
import pytest

from mehpan_ray.models.plus.kernels.effects import (
    FIXED_POINT_SCALE,
    GRADIENT,
    MEASURE_COUNT,
    NEGATIVE_HESSIAN,
    STATE_COLUMN_COUNT,
    Entries,
    TermColumns,
    scatter_entries,
)
from mehpan_ray.models.plus.kernels.rules import (
    NO_EVENT_DAYS,
    MainEffects,
    RuleState,
    compute_toggle_gains,
    find_two_latest_days,
    sum_pair_statistics,
)
from mehpan_ray.models.plus.sparse_model import compute_rule_features

PATIENT_COUNT = 60
TERM_COUNT = 6


@pytest.fixture
def days():
    """[term, patient], with ties."""
    rng = np.random.default_rng(0)
    shape = TERM_COUNT, PATIENT_COUNT
    return np.where(rng.random(shape) < 0.5, rng.integers(8, size=shape), NO_EVENT_DAYS).astype(np.int32)


@pytest.fixture
def state():
    rng = np.random.default_rng(1)
    state = np.zeros((PATIENT_COUNT, STATE_COLUMN_COUNT), np.float32)
    state[:, GRADIENT] = rng.normal(size=PATIENT_COUNT)
    state[:, NEGATIVE_HESSIAN] = rng.uniform(0.1, 0.3, PATIENT_COUNT)
    return state


def build_columns(days):
    term, patient = np.nonzero(days < NO_EVENT_DAYS)
    offsets = np.searchsorted(term, np.arange(len(days) + 1))
    measures = np.zeros((len(term), MEASURE_COUNT), np.uint8)
    return TermColumns(offsets, patient.astype(np.int32), days[term, patient], measures)


def test_scatter_entries_sums_by_term_and_patient():
    measures = np.repeat(np.float32([[1], [2], [8], [6]]), MEASURE_COUNT, 1)
    terms = np.array([[0, 2], [1, 2], [0, 2], [1, 2]])
    entries = Entries(np.array([0, 0, 1, 1]), terms, np.int32([5, 9, 3, 4]), measures)
    columns = build_columns(np.zeros((3, 2), np.int32))
    ends = columns.offsets[:-1].copy()
    scatter_entries(entries, 10, ends, columns)
    assert ends.tolist() == [2, 4, 6]
    assert columns.patient.tolist() == [10, 11] * 3
    assert columns.days.tolist() == [5, 3, 9, 4, 5, 3]
    np.testing.assert_allclose(
        columns.measures[:, 7] / FIXED_POINT_SCALE, [1, 8, 2, 6, 3, 12.75], atol=1e-3
    )  # saturates


def test_find_two_latest_days_matches_sort(days):
    members = np.array([0, 2, 5])
    actual = find_two_latest_days(build_columns(days), members, PATIENT_COUNT)
    np.testing.assert_array_equal(actual, np.sort(days[members], 0)[:2].T)


def test_sum_pair_statistics_matches_dense_sums(days, state):
    weight = np.random.default_rng(2).uniform(0.5, 1, days.shape) * (days < NO_EVENT_DAYS)
    patient, code = np.nonzero(weight.T)
    offsets = np.searchsorted(patient, np.arange(PATIENT_COUNT + 1)).astype(np.int32)
    arrays = offsets, code.astype(np.int32), days[code, patient], weight[code, patient].astype(np.float32)
    both = weight[:, None] * weight * np.triu(np.ones((TERM_COUNT, TERM_COUNT)), 1)[..., None]
    order = both * np.sign(days - days[:, None])
    gradient, hessian = state[:, GRADIENT], state[:, NEGATIVE_HESSIAN]
    expected = np.stack([both @ gradient, both**2 @ hessian, order @ gradient, order**2 @ hessian], 2)
    np.testing.assert_allclose(sum_pair_statistics(*arrays, state, TERM_COUNT), expected, atol=1e-5)


def test_compute_toggle_gains_matches_quadratic_model(days, state):
    first_group, second_group = {0, 1}, {4, 5}
    columns = build_columns(days)
    effects = np.float32([0.3, -0.2, 0.8, 0.5])
    main_effects = np.float32([0.9, -0.1, 0.1, -0.9, 0, 0])
    shift_variance = 0.2

    def compute_rule_scores(group):
        return effects @ compute_rule_features(days[list(group)].min(0), days[list(second_group)].min(0))

    def compute_gain(change):
        return change @ state[:, GRADIENT] - change**2 @ state[:, NEGATIVE_HESSIAN] / 2

    def compute_best_gain(change, has_term):
        shifts = np.linspace(-3, 3, 3001)
        return np.max(compute_gain(change + np.outer(shifts, has_term)) - shifts**2 / shift_variance / 2)

    expected = []
    for term in range(4):
        has_term = days[term] < NO_EVENT_DAYS
        change = compute_rule_scores(first_group ^ {term}) - compute_rule_scores(first_group)
        gain_if_shifted = compute_best_gain(change, has_term) - compute_best_gain(0, has_term)
        expected.append(max(gain_if_shifted, compute_gain(change - main_effects[term] * has_term)))
    latest_days = (np.sort(days[list(group)], 0)[:2].T.copy() for group in (first_group, second_group))
    rule = RuleState(np.isin(np.arange(TERM_COUNT), list(first_group)), *latest_days, effects)
    entry_effects = MainEffects(np.repeat(main_effects, np.diff(columns.offsets)), np.full(TERM_COUNT, shift_variance))
    actual = compute_toggle_gains(columns, np.arange(4), rule, state, entry_effects)
    np.testing.assert_allclose(actual, expected, atol=1e-4)
