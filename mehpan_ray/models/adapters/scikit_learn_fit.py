"""Fitting and scoring a user's scikit-learn estimator."""

import inspect
import threading
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import psutil
from scipy import sparse
from scipy.special import logit
from sklearn import config_context
from sklearn.base import BaseEstimator, clone
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import has_fit_parameter
from threadpoolctl import threadpool_limits

from mehpan_ray.errors import UserError
from mehpan_ray.features.encoder import FeatureSet
from mehpan_ray.models.adapters.scikit_learn import EstimatorTemplate
from mehpan_ray.training.count_model import CountModel, CountScorer
from mehpan_ray.training.cross_fitting import EstimatorSettings, TrainingData
from mehpan_ray.training.fit_inputs import FitInputs, SavedScorer, TrainOutput
from mehpan_ray.training.tabular import iterate_batches

FEATURE_SET = FeatureSet(min_prevalence=0.0005)
_SCORING_BATCH_SIZE = 1024
_MIN_PROBABILITY = 1e-4
_scoring_lock = threading.Lock()  # a user's estimator may not be thread-safe, and `threadpool_limits` is not


def fit_template(template: EstimatorTemplate, inputs: FitInputs) -> TrainOutput:
    return _build_count_model(template).fit(inputs)


def load_template(template: EstimatorTemplate, saved: SavedScorer) -> CountScorer:
    return _build_count_model(template).load(saved)


def _build_count_model(template: EstimatorTemplate) -> CountModel:
    return CountModel(
        fit_estimator=partial(FittedEstimator.fit, template),
        load_estimator=partial(FittedEstimator.from_bytes, template),
        feature_set=FEATURE_SET,
        is_cross_fitted=False,
    )


@dataclass(frozen=True, eq=False)
class FittedEstimator:
    template: EstimatorTemplate
    estimator: BaseEstimator

    @classmethod
    def fit(
        cls, template: EstimatorTemplate, data: TrainingData, inputs: EstimatorSettings
    ) -> tuple["FittedEstimator", None]:
        estimator = _configure_estimator(template, inputs)
        counts, is_case, weight = data.features, data.is_case, data.weight
        weight_keyword = _find_weight_keyword(estimator)
        if weight_keyword is None:
            indices = _resample_rows(weight, inputs.seed)
            counts = counts[indices]
            is_case = is_case[indices]
        options = {} if weight_keyword is None else {weight_keyword: weight}
        with threadpool_limits(1), config_context(enable_metadata_routing=False):
            estimator.fit(_convert_counts(template, counts), is_case.astype(np.int64), **options)
        if not hasattr(estimator, "predict_proba") and not hasattr(estimator, "decision_function"):
            raise UserError(f"The fitted estimator of {template.name} has neither predict_proba nor decision_function.")
        return cls(template, estimator), None

    @property
    def outputs_logit(self) -> bool:
        return hasattr(self.estimator, "predict_proba")

    def decision_function(self, counts: sparse.csr_array) -> np.ndarray:
        with _scoring_lock, threadpool_limits(1):
            margins = [self._score_batch(batch) for batch in iterate_batches(counts, _SCORING_BATCH_SIZE)]
        return np.concatenate([np.empty(0), *margins])

    def _score_batch(self, counts: sparse.csr_array) -> np.ndarray:
        features = _convert_counts(self.template, counts)
        if not self.outputs_logit:
            return np.ravel(self.estimator.decision_function(features))
        probability = self.estimator.predict_proba(features)[:, 1].astype(np.float64)
        return logit(_MIN_PROBABILITY + (1 - 2 * _MIN_PROBABILITY) * probability)  # finite, and in the same order

    def to_bytes(self) -> bytes:
        from mehpan_ray.models.adapters.skops_format import serialize_estimator

        return serialize_estimator(self.template, self.estimator)

    @classmethod
    def from_bytes(cls, template: EstimatorTemplate, data: bytes) -> "FittedEstimator":
        from mehpan_ray.models.adapters.skops_format import deserialize_estimator

        return cls(template, deserialize_estimator(template, data))


def _configure_estimator(template: EstimatorTemplate, inputs: EstimatorSettings) -> BaseEstimator:
    estimator = clone(template.estimator)
    values = {name: inputs.parameters[name] for name in template.parameters}
    seed = inputs.seed
    for path, value in sorted(estimator.get_params().items()):
        match path.rpartition("__")[2]:
            case "random_state":
                values[path] = seed
                seed = (seed + 1) % 2**31  # equal members of an ensemble must not get equal seeds
            case "n_jobs" if not isinstance(value, str):  # a string marks it as deprecated
                values[path] = 1
            case "memory":
                values[path] = None
    return estimator.set_params(**values)


def _find_weight_keyword(estimator: BaseEstimator) -> str | None:
    """Return the argument of `fit` that passes sample weights to the classifier, or None if there is none."""
    if isinstance(estimator, Pipeline):
        step_name, step = estimator.steps[-1]
        keyword = _find_weight_keyword(step)
        return keyword and f"{step_name}__{keyword}"
    members = [
        value
        for value in estimator.get_params().values()
        if isinstance(value, BaseEstimator) and hasattr(value, "predict")
    ]
    if any(_find_weight_keyword(member) != "sample_weight" for member in members):
        return None
    arguments = inspect.signature(estimator.fit).parameters.values()
    forwards_arguments = bool(members) and any(argument.kind is argument.VAR_KEYWORD for argument in arguments)
    return "sample_weight" if forwards_arguments or has_fit_parameter(estimator, "sample_weight") else None


def _resample_rows(weight: np.ndarray, seed: int) -> np.ndarray:
    """Return every row's index at least once, with an expected count that is proportional to `weight`."""
    repeat_counts = np.floor(weight / weight.min() + np.random.default_rng(seed).random(len(weight)))
    return np.repeat(np.arange(len(weight)), repeat_counts.astype(np.int64))


def _convert_counts(template: EstimatorTemplate, counts: sparse.csr_array) -> Any:
    if not template.is_dense:
        return counts.sorted_indices()  # a copy, since an estimator with copy=False modifies its input
    row_count, feature_count = counts.shape
    byte_count = row_count * feature_count * counts.dtype.itemsize
    if byte_count > psutil.virtual_memory().total / 2:
        raise UserError(
            f"{template.name} needs dense input, and {row_count:,} patients by {feature_count:,} features take "
            f"{byte_count / 1e9:.1f} GB, over half of this machine's memory. Raise min_code_patients, set "
            "timed_counts to 0, or use an estimator that accepts sparse input."
        )
    return counts.toarray()
