"""`FeatureEncoder` against hand-computed cases."""

from dataclasses import replace

import numpy as np
import pytest

from mehpan_ray.data.packed import Events, Histories
from mehpan_ray.features import encoder as encoder_module
from mehpan_ray.features.encoder import FeatureEncoder, FeatureSet
from mehpan_ray.features.scaling import ValueScaler
from mehpan_ray.features.vocabulary import Vocabulary

ROWS = np.arange(3)
DIAGNOSES = Events(
    offsets=np.array([0, 3, 3, 5]),
    code=np.array([0, 1, 0, 1, 2], np.int32),
    kind=np.array([1, 2, 1, 1, 3], np.uint8),
    days=np.array([800, 100, 10, 400, 0], np.int32),
    duration=np.ones(5, np.float32),
    vocabulary=np.array(["E110", "E119", "I10"]),
)
MEASUREMENTS = Events(
    offsets=np.array([0, 5, 6, 7, 7]),
    code=np.zeros(7, np.int32),
    kind=np.zeros(7, np.uint8),
    days=np.array([730, 365, 365, 365, 90, 0, 0], np.int32),
    duration=np.zeros(7, np.float32),
    vocabulary=np.array(["X|mg"]),
    value=np.array([-2, 0, 2, 1, np.nan, -1, np.nan], np.float32),
)


def fit_encoder(histories, rows=ROWS):
    return FeatureEncoder.fit(histories, Vocabulary.fit(histories, rows), rows, FeatureSet(min_patients=1))


def get_column(encoder, histories, code, text):
    [index] = [
        index
        for index, feature in enumerate(encoder.describe_columns())
        if feature.code == code and feature.definition.startswith(text)
    ]
    return encoder.transform(histories, ROWS).toarray()[:, index]


@pytest.mark.parametrize(
    ("code", "definition", "counts"),
    [
        ("", "ln(1 + events in the last 30", [1, 0, 1]),
        ("", "ln(1 + events in the last 365", [2, 0, 1]),
        ("", "ln(1 + the sum", [np.exp(-100 / 180) + np.exp(-10 / 180), 0, np.exp(-400 / 180) + 1]),
        ("E00-E89", "ln(1 + events), in this chapter", [3, 0, 1]),
        ("E00-E89", "ln(1 + events in the last 365", [2, 0, 0]),
    ],
)
def test_count_feature_matches_its_definition(code, definition, counts):
    histories = Histories(diagnoses=DIAGNOSES)
    np.testing.assert_allclose(np.expm1(get_column(fit_encoder(histories), histories, code, definition)), counts, 1e-5)


def test_equal_columns_are_merged_into_the_coarsest():
    histories = Histories(diagnoses=DIAGNOSES)
    encoder = fit_encoder(histories)
    assert np.unique(encoder.transform(histories, ROWS).toarray(), axis=1).shape[1] == len(encoder.groups)
    assert "E11" not in [feature.code for feature in encoder.describe_columns()]  # equal to its chapter


@pytest.mark.parametrize(
    ("definition", "values", "is_score"),
    [
        ("1 if recorded", [1, 1, 1], False),
        ("ln(number", [np.log(5), 0, 0], False),
        ("exp(", [np.exp(-0.5), 1, 1], False),
        ("z = ", [1, -1, 0], True),  # the mean of the last day that has a number
        ("mean of", [0.25, -1, 0], True),
        ("range of", [4, 0, 0], True),
        ("yearly trend", [2.25 / 1.75, 0, 0], True),
    ],
)
def test_measurement_feature_matches_its_definition(definition, values, is_score):
    histories = Histories(measurements=MEASUREMENTS)
    encoder = fit_encoder(histories, np.arange(4))
    scale = 1.414 if is_score else 1  # the five values have mean 0 and variance 2
    np.testing.assert_allclose(get_column(encoder, histories, "X|mg", definition) * scale, values, 1e-5)


def test_only_missing_static_value_is_absent():
    histories = Histories({"age": np.array([40, 50, 60, np.nan, 90], np.float32)})
    encoder = fit_encoder(histories, np.arange(4))
    scores = encoder.transform(histories, np.arange(5))[:, encoder.is_score]
    assert np.diff(scores.indptr).tolist() == [1, 1, 1, 0, 1]
    np.testing.assert_allclose(scores.toarray()[:, 0], [-10 / 8.165, 0, 10 / 8.165, 0, 4], atol=1e-5)


def test_measurement_in_another_unit_has_no_value():
    encoder = fit_encoder(Histories(measurements=MEASUREMENTS))
    other = Histories(measurements=replace(MEASUREMENTS, vocabulary=np.array(["X|g"])))
    assert encoder.transform(other, ROWS)[:, encoder.is_score].nnz == 0


@pytest.mark.parametrize("unit", [1e-5, 1, 1e5])
def test_scaler_normalizes_skewed_values_despite_outliers(unit):
    normal = np.random.default_rng(0).normal(size=2000)
    values = np.append(np.exp(normal), [1e12, -5]).astype(np.float32) * unit
    tokens = np.ones(len(values), int)
    scores = ValueScaler.fit(tokens, values, 2).transform(tokens, values)
    np.testing.assert_allclose(scores, np.append(normal.clip(-4, 4), [4, -4]), atol=0.15)


def test_features_do_not_depend_on_batches(cohort, monkeypatch):
    encoder = fit_encoder(cohort.histories, np.arange(50))
    expected = encoder.transform(cohort.histories, np.arange(100))
    monkeypatch.setattr(encoder_module, "_MAX_BATCH_EVENTS", 1000)
    assert (encoder.transform(cohort.histories, np.arange(100)) != expected).nnz == 0
