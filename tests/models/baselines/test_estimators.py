import numpy as np
import pytest
from scipy.special import expit
from sklearn.ensemble import RandomForestRegressor
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import normalize
from sklearn.svm import LinearSVC

from mehpan_ray.models.baselines import svm
from mehpan_ray.models.baselines.forest import Forest
from mehpan_ray.models.baselines.squared_hinge import fit_squared_hinge
from mehpan_ray.models.baselines.svm import KernelSVM
from mehpan_ray.training.arrays import serialize_arrays
from mehpan_ray.training.cross_fitting import EstimatorSettings
from tests.models.cohorts import generate_training_data


@pytest.fixture
def dataset():
    return generate_training_data()


def test_saved_forest_matches_scikit_learn(dataset):
    model = RandomForestRegressor(20, min_samples_leaf=3, random_state=0).fit(*dataset[:3])
    actual = expit(
        Forest.from_bytes(Forest.from_trees(model.estimators_).to_bytes()).decision_function(dataset.features)
    )
    np.testing.assert_allclose(actual, model.predict(dataset.features).clip(1e-3, 1 - 1e-3))


@pytest.mark.parametrize("estimator", [Forest, KernelSVM])
def test_out_of_sample_scores_of_noise_have_chance_auroc(estimator, dataset):
    noise = dataset._replace(is_case=np.random.default_rng(1).permutation(dataset.is_case))
    parameters = {"forest_trees": 30, "forest_min_leaf": 2, "svm_c": 3, "svm_gamma": 2}
    model, out_of_sample = estimator.fit(noise, EstimatorSettings(parameters))
    assert roc_auc_score(noise.is_case, model.decision_function(noise.features)) > 0.85
    assert roc_auc_score(noise.is_case, out_of_sample) == pytest.approx(0.5, abs=0.06)


def test_svm_matches_linear_svm_on_whitened_kernel(dataset, monkeypatch):
    monkeypatch.setattr(svm, "LANDMARK_COUNT", 100)
    model, _ = KernelSVM.fit(dataset, EstimatorSettings({"svm_c": 0.5, "svm_gamma": 0.7}))
    model = KernelSVM.from_bytes(model.to_bytes())
    landmarks = model.landmarks.toarray().astype(np.float64)
    assert len(landmarks) == 100

    def compute_kernel(rows):
        return np.exp(-0.7 * ((rows[:, None] - landmarks) ** 2).sum(2))

    values, vectors = np.linalg.eigh(compute_kernel(landmarks))
    is_nonzero = values > 1e-8
    kernel = compute_kernel(normalize(dataset.features.toarray()))
    features = kernel @ vectors[:, is_nonzero] / values[is_nonzero] ** 0.5
    reference = LinearSVC(C=0.5, dual=False, tol=1e-6, intercept_scaling=100)
    reference.fit(features, dataset.is_case, dataset.weight)
    np.testing.assert_allclose(model.decision_function(dataset.features), features @ reference.coef_[0], atol=0.02)


def test_leave_one_out_margin_matches_refit(dataset):
    features, is_case = dataset.features[:200].toarray(), dataset.is_case[:200]
    cost = np.full(200, 0.005)  # small, so that every row stays inside the margin and the formula is exact
    weights, actual = fit_squared_hinge([features], is_case, cost)
    for row in (1, 2, 3):
        refitted, _ = fit_squared_hinge([features], is_case, cost * (np.arange(200) != row))
        assert abs(actual[row] - features[row] @ refitted) < 0.3 * abs(features[row] @ (weights - refitted))


def test_revision_1_svm_keeps_its_kernel_for_empty_histories(dataset):
    features = normalize(dataset.features.toarray())
    landmarks = features[:30].T
    coefficients = np.linspace(-1, 2, 30)
    model = KernelSVM.from_bytes(serialize_arrays(landmarks=landmarks, gamma=np.array(0.7), coefficients=coefficients))
    expected = np.exp(2 * 0.7 * (features @ landmarks - 1)) @ coefficients
    np.testing.assert_allclose(model.decision_function(dataset.features), expected, atol=1e-5)
