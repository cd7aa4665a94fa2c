import subprocess
import sys
import time
from dataclasses import replace

import numpy as np
import pytest
import skops.io
from lightgbm import LGBMClassifier
from scipy.special import expit
from sklearn.decomposition import TruncatedSVD
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import BaggingClassifier, ExtraTreesClassifier, HistGradientBoostingClassifier, VotingClassifier
from sklearn.feature_selection import SelectKBest, chi2
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV
from sklearn.naive_bayes import BernoulliNB, GaussianNB, MultinomialNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.svm import LinearSVC

from mehpan_ray import UserError, check_model_spec, from_sklearn
from mehpan_ray.features import encoder
from mehpan_ray.models.adapters import scikit_learn_fit
from mehpan_ray.models.contract_cohort import generate_contract_cohort
from mehpan_ray.models.fit import fit_model
from mehpan_ray.models.plugins import load_plugin_specs
from mehpan_ray.models.predictor import Predictor

COHORT = generate_contract_cohort(outcome_count=2)
PLUGIN_SOURCE = """
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from mehpan_ray import from_sklearn

class Doubler(TransformerMixin, BaseEstimator):
    def fit(self, X, y=None):
        return self

    def transform(self, X):
        return 2 * X

MODEL = from_sklearn(make_pipeline(Doubler(), LogisticRegression()), name="doubled")
"""


def fit_predictor(spec, parameters=None, cohort=COHORT):
    return fit_model(spec, parameters or {}, *cohort, seed=5).predictor


def compute_raw_probability(predictor):
    rows = COHORT.fold.test
    return expit(predictor.scorer.compute_scores(COHORT.histories, predictor.vocabulary, rows, 1).logit)


@pytest.mark.parametrize(
    "estimator",
    [
        ExtraTreesClassifier(5, n_jobs=2),
        make_pipeline(TruncatedSVD(4), HistGradientBoostingClassifier(max_iter=3)),
        make_pipeline(SelectKBest(), StandardScaler(), LinearSVC()),
        KNeighborsClassifier(25),
        MultinomialNB(),
        LGBMClassifier(n_estimators=3, verbose=-1),
    ],
    ids=["seeded", "dense", "decision_function", "unweighted", "non_negative", "third_party"],
)
def test_adapted_estimator_satisfies_contract(estimator):
    assert check_model_spec(from_sklearn(estimator, name="mine"), {"timed_counts": 0}) is None


def test_fit_passes_parameters_seed_and_weights():
    spec = from_sklearn(make_pipeline(ExtraTreesClassifier(5)), name="mine")
    parameters = {"extratreesclassifier__criterion": "entropy", "extratreesclassifier__max_depth": 3}
    predictor = fit_predictor(spec, parameters)
    histories, outcomes, fold = COHORT
    rows = fold.train[fold.weight[fold.train] > 0]
    train, test = (predictor.scorer.encoder.transform(histories, part) for part in (rows, fold.test))
    reference = ExtraTreesClassifier(5, criterion="entropy", max_depth=3, random_state=5)
    reference.fit(train, outcomes.is_case[rows], fold.weight[rows])
    np.testing.assert_allclose(compute_raw_probability(predictor), reference.predict_proba(test)[:, 1], atol=1e-4)


@pytest.mark.parametrize(
    "estimator",
    [
        DummyClassifier(),
        GridSearchCV(DummyClassifier(), {}, cv=2),
        VotingClassifier([("a", DummyClassifier()), ("b", KNeighborsClassifier())], voting="soft", weights=[1, 0]),
        make_pipeline(TruncatedSVD(1), GridSearchCV(make_pipeline(DummyClassifier()), {}, cv=2)),
    ],
    ids=["direct", "forwarded", "resampled_member", "resampled_pipeline"],
)
def test_weights_determine_base_rate(estimator):
    is_case = COHORT.outcomes.is_case
    fold = replace(COHORT.fold, weight=np.where(is_case, 3.5, 1).astype(np.float32))
    predictor = fit_predictor(from_sklearn(estimator, name="mine"), cohort=COHORT._replace(fold=fold))
    expected = np.average(is_case[fold.train], weights=fold.weight[fold.train])
    np.testing.assert_allclose(compute_raw_probability(predictor), expected, atol=0.015)


@pytest.mark.parametrize(
    ("estimator", "name", "value", "expected"),
    [
        (ExtraTreesClassifier(), "min_samples_leaf", 3.0, 3),
        (ExtraTreesClassifier(), "min_samples_leaf", 0.1, 0.1),
        (ExtraTreesClassifier(), "max_depth", 4, 4),
        (ExtraTreesClassifier(), "max_features", None, None),
        (ExtraTreesClassifier(), "bootstrap", True, True),
        (LinearSVC(), "C", 10, 10.0),
        (BaggingClassifier(), "max_features", 1, 1),
        (LGBMClassifier(), "num_leaves", 7, 7),
    ],
)
def test_parameter_type_follows_constraints(estimator, name, value, expected):
    actual = from_sklearn(estimator, name="mine").complete_parameters({name: value})[name]
    assert actual == expected
    assert type(actual) is type(expected)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"criterion": "ginni"}, "criterion cannot be 'ginni'.*'gini'"),
        ({"n_estimators": 0}, "n_estimators cannot be 0"),
        ({"random_state": 1}, "no parameter 'random_state'"),
    ],
)
def test_invalid_parameter_is_rejected_before_fit(parameters, message):
    with pytest.raises(UserError, match=message):
        from_sklearn(ExtraTreesClassifier(), name="mine").complete_parameters(parameters)


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (ExtraTreesClassifier, r"an instance, such as ExtraTreesClassifier\(\)"),
        (LinearRegression(), "needs a classifier"),
        ("trees", "got str"),
        (make_pipeline(ExtraTreesClassifier(max_depth=-1)), "'max_depth' parameter"),
        (VotingClassifier([("a", BernoulliNB())]), "neither predict_proba nor decision_function"),
        (make_pipeline(FunctionTransformer(lambda counts: counts), BernoulliNB()), "a lambda cannot be saved"),
    ],
)
def test_unusable_estimator_is_rejected(estimator, message):
    with pytest.raises(UserError, match=message):
        fit_predictor(from_sklearn(estimator, name="mine")).to_files()


def test_dense_input_beyond_memory_is_rejected(monkeypatch):
    memory = scikit_learn_fit.psutil.virtual_memory()._replace(total=1000)
    monkeypatch.setattr(scikit_learn_fit.psutil, "virtual_memory", lambda: memory)
    with pytest.raises(UserError, match=r"needs dense input.*min_code_patients"):
        fit_predictor(from_sklearn(GaussianNB(), name="mine"))


class Unrelated:
    pass


@pytest.mark.parametrize(("value", "name"), [(Unrelated(), "Unrelated"), (chi2, "chi2")])
def test_load_rejects_type_or_function_outside_estimator(value, name):
    spec = from_sklearn(BernoulliNB(), name="mine")
    predictor = fit_predictor(spec)
    files = predictor.to_files()
    estimator = predictor.scorer.estimator.estimator
    estimator.extra_ = value
    with pytest.raises(UserError, match=f"{name}.*trusted_types"):
        Predictor.from_files(files | {"estimator": skops.io.dumps(estimator)}, {"mine": spec})


def test_trusted_types_extends_allowlist():
    spec = from_sklearn(BernoulliNB(), name="mine", trusted_types=(Unrelated,))
    predictor = fit_predictor(spec)
    predictor.scorer.estimator.estimator.extra_ = Unrelated()
    loaded = Predictor.from_files(predictor.to_files(), {"mine": spec})
    assert isinstance(loaded.scorer.estimator.estimator.extra_, Unrelated)


def test_load_rejects_other_estimator_class():
    files = fit_predictor(from_sklearn(BernoulliNB(), name="mine")).to_files()
    with pytest.raises(UserError, match="is a BernoulliNB, but the plugin defines a GaussianNB"):
        Predictor.from_files(files, {"mine": from_sklearn(GaussianNB(), name="mine")})


def test_plugin_class_loads_after_plugin_is_edited(tmp_path):
    path = tmp_path / "mine.py"
    path.write_text(PLUGIN_SOURCE)
    predictor = fit_predictor(load_plugin_specs(path)["doubled"])
    files = predictor.to_files()
    path.write_text(f"# A comment.\n{PLUGIN_SOURCE}")
    loaded = Predictor.from_files(files, load_plugin_specs(path))
    np.testing.assert_array_equal(compute_raw_probability(loaded), compute_raw_probability(predictor))


def test_from_sklearn_imports_no_heavy_library():
    script = """
import sys
from mehpan_ray import from_sklearn
assert "sklearn" not in sys.modules
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import ExtraTreesClassifier
from_sklearn(ExtraTreesClassifier(), name="mine")
print(sorted({"torch", "numba", "skops", "ray", "duckdb"} & sys.modules.keys()))
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[]\n"


def test_threaded_scoring_never_calls_the_estimator_concurrently(monkeypatch):
    predictor = fit_predictor(from_sklearn(BernoulliNB(), name="bayes"))
    predict_proba, running_calls, concurrent_counts = BernoulliNB.predict_proba, [], []

    def record_call(estimator, features):
        running_calls.append(features)
        time.sleep(0.01)
        concurrent_counts.append(len(running_calls))
        running_calls.pop()
        return predict_proba(estimator, features)

    monkeypatch.setattr(BernoulliNB, "predict_proba", record_call)
    monkeypatch.setattr(encoder, "_MAX_BATCH_EVENTS", 500)
    predictor.predict(COHORT.histories, thread_count=4)
    assert len(concurrent_counts) > 4
    assert max(concurrent_counts) == 1
