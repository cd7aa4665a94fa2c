"""Two linear risk scores that are pre-trained on the whole extract but the test patients.

- The transfer score is of having the outcome at all, by the anchor or within the horizon, from a patient's other
  records. Patients whom the cohort excludes for having it already usually outnumber its cases several times.
- The multi-task score is of the outcome's onset, from the few directions that best predict all new diagnoses.

Both are cross-fitted over the fit's own patients, so that their weight in the blend is learned out of sample.
"""

from collections.abc import Iterator
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from scipy import linalg, sparse
from sklearn.linear_model import LogisticRegression

from mehpan_ray.data.packed import Fold, Histories
from mehpan_ray.features.vocabulary import Vocabulary
from mehpan_ray.models.plus.pretraining_data import PresenceEncoder, PretrainingSet, build_pretraining_set
from mehpan_ray.training.cross_fitting import assign_folds
from mehpan_ray.training.fit_inputs import FitInputs

TRANSFER, MULTI_TASK = "transfer", "multi_task"
_FOLD_COUNT = 4
_MIN_CASE_COUNT = 20  # outside the cohort, for a transfer score; of onsets, for a multi-task score
_UNENTERED_WEIGHT = 0.4  # patients who do not meet the entry definition are less like the cohort
_TRANSFER_PENALTY = 15.0
_ENTRY_SCALE = 3.0  # weakens the penalty of the entry indicator
_RANK = 16
_MAX_FACTOR_COLUMNS = 1000
_FACTOR_PENALTY = 1000.0
_FACTOR_SCORE_PENALTY = 10.0


class PretrainedScore(NamedTuple):
    coefficients: np.ndarray  # of `PresenceEncoder`'s columns, with no intercept
    out_of_fold_logit: np.ndarray  # of the fit's own patients, with no intercept


class PretrainedModel(NamedTuple):
    encoder: PresenceEncoder
    scores: dict[str, PretrainedScore]


# No searched parameter but `min_code_patients` affects pre-training, so the trials of a fold share it in each process.
_trial_cache: WeakKeyDictionary[Fold, dict[tuple[Histories, int, str], PretrainedModel | None]] = WeakKeyDictionary()


def _fit_transfer_score(data: PretrainingSet, folds: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the coefficients without each fold."""
    # The cohort is subsampled and the patients with an outcome are not. The indicator absorbs that difference.
    entry_column = sparse.csr_array(_ENTRY_SCALE * data.has_entry[:, None], dtype=np.float32)
    features = sparse.hstack([data.features, entry_column], format="csr")
    weight = np.where(data.has_outcome, 1, data.exposure) * np.where(data.has_entry, 1, _UNENTERED_WEIGHT)
    model = LogisticRegression(alpha=_TRANSFER_PENALTY, max_iter=1000, warm_start=True)
    for fold in range(_FOLD_COUNT):
        yield model.fit(features, data.has_outcome, weight * (folds != fold)).coef_[0, :-1].astype(np.float64)


def _fit_multi_task_score(data: PretrainingSet, folds: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the coefficients without each fold, from a reduced-rank ridge regression of the tasks' rates."""
    patient_counts = np.bincount(data.features.indices, minlength=data.features.shape[1])
    columns = np.sort(np.argsort(-patient_counts, kind="stable")[:_MAX_FACTOR_COLUMNS])
    features = sparse.hstack([data.features[:, columns], np.ones((len(folds), 1), np.float32)], format="csr")
    tasks = data.new_diagnoses.astype(np.float32)

    def compute_moments(mask: np.ndarray) -> np.ndarray:
        part = features[mask]
        return sparse.hstack([part.T @ (part * data.exposure[mask, None]), part.T @ tasks[mask]]).toarray()

    total_moments = compute_moments(np.ones(len(folds), bool))
    weight = np.where(data.has_outcome, 1, data.exposure) * ~data.had_outcome
    for fold in range(_FOLD_COUNT):
        gram, cross = np.split(total_moments - compute_moments(folds == fold), [features.shape[1]], 1)
        total_exposure = gram[-1, -1]
        means, rates = gram[-1, :-1] / total_exposure, cross[-1] / total_exposure
        covariance = gram[:-1, :-1] - total_exposure * np.outer(means, means)
        standardized_cross = (cross[:-1] - total_exposure * np.outer(means, rates)) / np.sqrt(rates.clip(1e-6))
        effects = linalg.solve(covariance + _FACTOR_PENALTY * np.eye(len(means)), standardized_cross, assume_a="pos")
        variances, directions = linalg.eigh(effects.T @ covariance @ effects / total_exposure)
        loadings = effects @ directions[:, -_RANK:] / np.sqrt(max(variances[-1], 1e-12))
        factors = features[:, :-1] @ loadings - means @ loadings
        model = LogisticRegression(alpha=_FACTOR_SCORE_PENALTY, solver="newton-cholesky")
        model.fit(factors, data.has_outcome, weight * (folds != fold))
        yield np.bincount(columns, loadings @ model.coef_[0], data.features.shape[1])


def _fit_pretrained_model(inputs: FitInputs, vocabulary: Vocabulary) -> PretrainedModel | None:
    corpus = inputs.fold.corpus
    if corpus is None:
        return None
    data = build_pretraining_set(inputs, corpus, vocabulary)
    own_count = len(inputs.cross_fit_rows)
    is_control = ~data.has_outcome & (data.exposure > 0)
    if np.count_nonzero(is_control) < _MIN_CASE_COUNT:
        return None
    folds = np.full(len(data.exposure), -1)
    folds[:own_count] = assign_folds(data.has_outcome[:own_count], _FOLD_COUNT, seed=0)
    fit_functions = {}
    if np.count_nonzero(data.has_outcome[own_count:]) >= _MIN_CASE_COUNT:
        fit_functions[TRANSFER] = _fit_transfer_score
    if data.new_diagnoses.shape[1] >= _RANK and np.sum(data.has_outcome & ~data.had_outcome) >= _MIN_CASE_COUNT:
        fit_functions[MULTI_TASK] = _fit_multi_task_score
    scores = {}
    for name, fit_function in fit_functions.items():
        if inputs.parameters["pretraining"] in (name, "both"):
            coefficients = np.column_stack(list(fit_function(data, folds)))
            logits = data.features[:own_count] @ coefficients
            logits += logits.mean() - logits.mean(0)  # stands in for each fold's intercept
            scores[name] = PretrainedScore(coefficients.mean(1), logits[np.arange(own_count), folds[:own_count]])
    return PretrainedModel(data.encoder, scores) if scores else None


def get_pretrained_model(inputs: FitInputs, vocabulary: Vocabulary) -> PretrainedModel | None:
    """Return the scores that the `pretraining` parameter names and the corpus has enough cases for, if any."""
    if inputs.parameters["pretraining"] == "none":
        return None
    cache = _trial_cache.setdefault(inputs.fold, {}) if inputs.fold.scores_trial else {}
    key = inputs.histories, inputs.parameters["min_code_patients"], inputs.parameters["pretraining"]
    if key not in cache:
        cache[key] = _fit_pretrained_model(inputs, vocabulary)
    return cache[key]
