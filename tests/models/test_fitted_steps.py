"""The fitted steps around a model, against scikit-learn and hand-computed cases."""

import numpy as np
import pytest
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score

from mehpan_ray.data.packed import Events, Histories
from mehpan_ray.features.counts import count_features
from mehpan_ray.features.vocabulary import Vocabulary
from mehpan_ray.training.calibration import Calibration, find_best_threshold

EVENTS = Events(
    offsets=np.array([0, 3, 3, 5]),
    code=np.array([0, 1, 0, 1, 2], np.int32),
    kind=np.array([1, 2, 1, 1, 1], np.uint8),
    days=np.array([400, 40, 10, 5, 0], np.int32),
    duration=np.ones(5, np.float32),
    vocabulary=np.array(["A", "B", "C"]),
)
HISTORIES = Histories(diagnoses=EVENTS, medications=EVENTS)


def test_vocabulary_fit_uses_only_the_given_rows():
    assert Vocabulary.fit(HISTORIES, np.array([0, 1])).map_tokens(HISTORIES)[0].tolist() == [1, 2, 0]
    assert Vocabulary.fit(HISTORIES, np.arange(3), min_patients=2).map_tokens(HISTORIES)[0].tolist() == [0, 1, 0]


def test_count_features_returns_counts_and_lengths():
    vocabulary = Vocabulary.fit(HISTORIES, np.array([0]))
    rows = np.arange(3)
    plain, length = (
        np.expm1(count_features(HISTORIES, vocabulary, rows, feature_set).toarray())
        for feature_set in ("plain", "length")
    )
    np.testing.assert_allclose(plain, [[0, 2, 1] * 2, [0] * 6, [1, 0, 1] * 2], rtol=1e-6)
    np.testing.assert_allclose(length, [[3, 3, 390], [0, 0, 0], [2, 2, 5]], rtol=1e-6)


@pytest.mark.parametrize("seed", range(5))
def test_find_best_threshold_maximizes_weighted_f1(seed):
    rng = np.random.default_rng(seed)
    probability = rng.uniform(0.01, 1, 60).round(2)
    weight = rng.choice([0, 1, 2.5], 60)
    is_case = rng.random(60) < probability
    best_f1 = max(f1_score(is_case, probability >= threshold, sample_weight=weight) for threshold in probability)
    threshold = find_best_threshold(probability, is_case, weight)
    assert f1_score(is_case, probability >= threshold, sample_weight=weight) == pytest.approx(best_f1)


def test_calibration_matches_logistic_regression_and_keeps_a_positive_slope():
    rng = np.random.default_rng(0)
    logit = rng.normal(-1, 2, 40_000)
    weight = rng.uniform(1, 2, 40_000)
    is_case = rng.random(40_000) < expit(0.6 * logit - 0.4)
    actual = Calibration.fit(logit, is_case, weight)
    expected = LogisticRegression().fit(logit[:, None], is_case, weight)
    assert (actual.slope, actual.intercept) == pytest.approx((expected.coef_[0, 0], expected.intercept_[0]), abs=0.01)
    assert Calibration.fit(logit[:20], logit[:20] < -1, weight[:20]).slope > 0.1
