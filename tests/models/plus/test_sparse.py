"""The sparse model, on patients with planted effects and against direct computations."""

from functools import cache

import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import logistic, norm
from sklearn.linear_model import LogisticRegression

from mehpan_ray.data.packed import Events, Histories
from mehpan_ray.features.vocabulary import Vocabulary
from mehpan_ray.models.plus.kernels.effects import (
    FIXED_POINT_SCALE,
    LOWER_BOUND,
    MEASURE_COUNT,
    PRIOR_SCALES,
    UPPER_BOUND,
    TermColumns,
    run_coordinate_ascent_pass,
)
from mehpan_ray.models.plus.likelihood import Likelihood, compute_onset_levels
from mehpan_ray.models.plus.sparse_fit import fit_sparse_model
from mehpan_ray.models.plus.terms import CODE_LEVEL, HistoryEncoder

PATIENT_COUNT = 6000
CODE_COUNT = 40
ROWS = np.arange(PATIENT_COUNT)


@cache
def generate_patients():
    """Return an encoder, and [patient, code] days since each code, or NaN. The first half are diagnoses."""
    rng = np.random.default_rng(0)
    shape = PATIENT_COUNT, CODE_COUNT
    days = np.where(rng.random(shape) < 0.2, rng.integers(1500, size=shape), np.nan)
    tables = {}
    for name, table_days in zip(("diagnoses", "medications"), np.split(days, 2, axis=1), strict=True):
        patient, code = np.nonzero(~np.isnan(table_days))
        order = np.lexsort((-table_days[patient, code], patient))
        tables[name] = Events(
            offsets=np.searchsorted(patient, np.arange(PATIENT_COUNT + 1)),
            code=code[order].astype(np.int32),
            kind=np.ones(len(code), np.uint8),
            days=table_days[patient, code][order].astype(np.int32),
            duration=rng.uniform(1, 4, len(code)).astype(np.float32),
            vocabulary=np.array([f"A{code // 5}00{code % 5}" for code in range(CODE_COUNT // 2)]),
        )
    histories = Histories(**tables)
    return HistoryEncoder(histories, Vocabulary.fit(histories, ROWS)), days


@pytest.fixture
def days():
    return generate_patients()[1]


def sample_cases(true_logit):
    return np.random.default_rng(1).random(PATIENT_COUNT) < expit(true_logit)


def fit_cases(is_case, weight=None):
    """Return the fitted logits, and each rule's two groups of codes."""
    encoder, _ = generate_patients()
    likelihood = Likelihood(is_case.astype(int), np.ones(PATIENT_COUNT) if weight is None else weight)
    model = fit_sparse_model(encoder, ROWS, likelihood, max_rules=8, seed=0)
    logit = encoder.map_batches(model.compute_logit, ROWS)
    np.testing.assert_allclose(logit, likelihood.score + likelihood.intercept, atol=0.1)  # rounded measures
    code_terms = np.concatenate([terms[:, CODE_LEVEL] for terms in encoder.terms])
    memberships = model.rule_membership[code_terms].transpose(1, 2, 0)
    return logit, [sorted(np.flatnonzero(group).tolist() for group in rule) for rule in memberships]


def test_fit_recovers_code_family_and_recency_effects(days):
    has_code = ~np.isnan(days)
    expected = -1.5 + has_code[:, 3] - 0.7 * has_code[:, 10:15].sum(1) + 2 * np.nan_to_num(np.exp(-days[:, 25] / 180))
    logit, rules = fit_cases(sample_cases(expected))
    assert np.std(logit - expected) < 0.15
    assert rules == []


def test_fit_finds_no_effect_in_noise():
    logit, rules = fit_cases(sample_cases(-1.0))
    assert rules == []
    assert logit.std() < 0.06


@pytest.mark.parametrize("form", ["and", "xor", "order"])
def test_fit_recovers_rule_across_tables(form, days):
    groups = [[1, 7, 18], [22, 31, 36]]
    first, second = (np.fmin.reduce(days[:, group], 1) for group in groups)
    expected = {
        "and": -2 + 2.5 * ~np.isnan(first + second),
        "xor": -2 + 2.0 * (np.isnan(first) ^ np.isnan(second)),
        "order": -1 + 1.5 * np.nan_to_num(np.sign(first - second)),
    }[form]
    logit, rules = fit_cases(sample_cases(expected))
    assert groups in rules
    assert np.std(logit - expected) < 0.2


def test_weighted_fit_matches_scikit_learn(days):
    has_code = ~np.isnan(days[:, :1])
    is_case = sample_cases(-1 + 0.5 * has_code[:, 0])
    weight = np.where(is_case & has_code[:, 0], 3.0, 1.0)
    logit, _ = fit_cases(is_case, weight)
    expected = LogisticRegression(alpha=1e-6).fit(has_code, is_case, weight).decision_function(has_code)
    assert np.abs(logit - expected).mean() < 0.05


def test_coordinate_update_matches_quadrature():
    rng = np.random.default_rng(2)
    likelihood = Likelihood(rng.integers(2, size=400), np.ones(400))
    patients = np.arange(0, 400, 4, dtype=np.int32)
    measures = rng.integers(FIXED_POINT_SCALE, size=(100, MEASURE_COUNT)).astype(np.uint8)
    measures[:, 5] += (FIXED_POINT_SCALE * likelihood.level[patients]).astype(np.uint8)
    prior = rng.dirichlet(np.ones(1 + len(PRIOR_SCALES) * MEASURE_COUNT))
    dense = np.zeros((MEASURE_COUNT, 400))
    dense[:, patients] = measures.T / FIXED_POINT_SCALE
    centered = likelihood.center_values(dense)
    grid, spacing = np.linspace(-6, 6, 4001, retstep=True)
    grid = grid[:, None]
    ratio = np.exp(grid * (centered @ likelihood.gradient) - grid**2 / 2 * (centered**2 @ likelihood.negative_hessian))
    slabs = zip(prior[1:].reshape(len(PRIOR_SCALES), -1), PRIOR_SCALES, strict=True)
    density = ratio * spacing * sum(probability * norm.pdf(grid, 0, scale) for probability, scale in slabs)

    effects = np.zeros((1, MEASURE_COUNT), np.float32)
    columns = TermColumns(np.array([0, 100]), patients, patients, measures)
    run_coordinate_ascent_pass(columns, np.array([0]), prior[None], likelihood.state, effects, np.ones((1, len(prior))))
    np.testing.assert_allclose(effects[0], (grid * density).sum(0) / (prior[0] + density.sum()), atol=2e-3)


def test_likelihood_matches_ordinal_logistic_model():
    rng = np.random.default_rng(3)
    score = rng.normal(size=2000)
    level = np.digitize(score + rng.logistic(size=2000), [1, 2, 3])
    likelihood = Likelihood(level, np.ones(2000))
    likelihood.shift_scores(score)
    likelihood.fit_cutpoints()
    bounds = np.unique(likelihood.state[:, [LOWER_BOUND, UPPER_BOUND]])
    np.testing.assert_allclose(bounds[1:-1], [1, 2, 3], atol=0.2)

    def compute_log_probability(step):
        return np.log(logistic.cdf(bounds[level + 1] - score - step) - logistic.cdf(bounds[level] - score - step))

    below, center, above = map(compute_log_probability, (-1e-3, 0, 1e-3))
    np.testing.assert_allclose(likelihood.gradient, (above - below) / 2e-3, atol=1e-4)
    np.testing.assert_allclose(likelihood.negative_hessian, (2 * center - above - below) / 1e-6, atol=1e-4)
    change = likelihood.compute_log_likelihood(score) - likelihood.compute_log_likelihood()
    assert change == pytest.approx((compute_log_probability(score) - center).sum(), abs=1e-2)


def test_compute_onset_levels_ranks_earlier_onsets_higher():
    is_case = np.array([False, True, True, True, True])
    assert compute_onset_levels(is_case, np.array([900, 10, 800, 20, 700]), 2).tolist() == [0, 2, 1, 2, 1]
    assert compute_onset_levels(is_case, np.full(5, -1), 4).tolist() == [0, 1, 1, 1, 1]
