"""Selecting the columns that are worth a tree's time."""

import numpy as np
from scipy import sparse
from scipy.special import expit

from mehpan_ray.features.blocks import FeatureGroup
from mehpan_ray.training.cross_fitting import TrainingData
from mehpan_ray.training.logistic import LogisticModel
from mehpan_ray.training.tabular import TabularDataset

_BATCH_SIZE = 2048
_RIDGE = 5.0  # added to each variance, which ranks very rare columns lower


def screen_columns(data: TrainingData, is_trained: np.ndarray, column_count: int) -> list[np.ndarray]:
    """Return at most `column_count` columns for each fold. `is_trained` is bool [row, fold].

    Columns are ranked by a score test, adjusted for the size of the record, with which nearly all counts correlate.
    Static features and the most frequent columns are ranked first, since they matter in interactions too.
    """
    features = data.features
    if features.shape[1] <= column_count:
        return [np.arange(features.shape[1])] * is_trained.shape[1]
    size = np.log1p(np.diff(features.indptr), dtype=np.float32)
    size = sparse.csr_array((size - size.mean())[:, None])
    weight = is_trained * data.weight[:, None]
    models = [LogisticModel.fit(TabularDataset(size, data.is_case, column), c=1.0) for column in weight.T]
    risk = expit(np.column_stack([model.decision_function(size) for model in models]))
    residual, curvature = weight * (data.is_case[:, None] - risk), weight * risk * (1 - risk)
    gradient, first_moment, second_moment = np.zeros((3, features.shape[1], is_trained.shape[1]))
    for start in range(0, len(risk), _BATCH_SIZE):
        rows = slice(start, start + _BATCH_SIZE)
        batch = features[rows].T
        gradient += batch @ residual[rows]
        first_moment += batch @ curvature[rows]
        batch.data = batch.data**2
        second_moment += batch @ curvature[rows]
    statistic = gradient**2 / (second_moment - first_moment**2 / curvature.sum(0) + _RIDGE)
    statistic[data.groups == FeatureGroup.STATIC] = np.inf
    return [np.sort(np.argsort(-column, kind="stable")[:column_count]) for column in statistic.T]
