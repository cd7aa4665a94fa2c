"""Each baseline's estimator and features."""

import numpy as np

from mehpan_ray.features.encoder import FeatureSet
from mehpan_ray.models.baselines.forest import Forest
from mehpan_ray.models.baselines.svm import KernelSVM
from mehpan_ray.models.parameters import AUTO
from mehpan_ray.training.boosting import LightGBMModel
from mehpan_ray.training.boosting_cv import BoostedEnsemble, fit_boosted_ensemble
from mehpan_ray.training.count_model import CountModel
from mehpan_ray.training.cross_fitting import EstimatorSettings, TrainingData
from mehpan_ray.training.logistic import LogisticModel
from mehpan_ray.training.logistic_path import fit_logistic_path

_LIGHTGBM_TEXT_PREFIX = b"tree"  # revision 1 saved one booster


def _fit_logistic(data: TrainingData, settings: EstimatorSettings) -> tuple[LogisticModel, np.ndarray]:
    c, lasso = (settings.parameters[name] for name in ("logistic_c", "logistic_lasso"))
    return fit_logistic_path(
        data, c=None if c == AUTO else c, lasso=None if lasso == AUTO else bool(lasso), seed=settings.seed
    )


def _fit_record_length(data: TrainingData, settings: EstimatorSettings) -> tuple[LogisticModel, np.ndarray]:
    return fit_logistic_path(data, c=1.0, lasso=False, seed=settings.seed)


def _load_boosted_trees(data: bytes) -> BoostedEnsemble | LightGBMModel:
    return (LightGBMModel if data.startswith(_LIGHTGBM_TEXT_PREFIX) else BoostedEnsemble).from_bytes(data)


SVM = CountModel(
    fit_estimator=KernelSVM.fit,
    load_estimator=KernelSVM.from_bytes,
    feature_set=FeatureSet(levels=("code",), timed_levels=()),
)
RANDOM_FOREST = CountModel(
    fit_estimator=Forest.fit,
    load_estimator=Forest.from_bytes,
    feature_set=FeatureSet(
        levels=("total", "kind", "chapter", "ccs", "code"), timed_levels=(), min_patients=10, min_prevalence=0.01
    ),
)
LOGISTIC = CountModel(
    fit_estimator=_fit_logistic, load_estimator=LogisticModel.from_bytes, feature_set=FeatureSet(min_prevalence=0.0005)
)
LIGHTGBM = CountModel(
    fit_estimator=fit_boosted_ensemble,
    load_estimator=_load_boosted_trees,
    feature_set=FeatureSet(min_patients=5, min_prevalence=0.001),
)
RECORD_LENGTH = CountModel(fit_estimator=_fit_record_length, load_estimator=LogisticModel.from_bytes, feature_set=None)
