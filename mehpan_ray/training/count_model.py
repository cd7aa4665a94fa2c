"""`ModelSpec.fit` and `ModelSpec.load` for any binary classifier on a matrix of features."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
from scipy import sparse

from mehpan_ray.data.packed import Histories
from mehpan_ray.features.counts import FixedEncoder
from mehpan_ray.features.encoder import FeatureEncoder, FeatureSet
from mehpan_ray.features.vocabulary import Vocabulary
from mehpan_ray.training import one_vs_rest
from mehpan_ray.training.arrays import deserialize_arrays, serialize_arrays
from mehpan_ray.training.calibration import Calibration, cross_fit_logits, fit_margin_scale
from mehpan_ray.training.cross_fitting import EstimatorSettings, TrainingData
from mehpan_ray.training.equation import Equation, Term
from mehpan_ray.training.fit_inputs import FitInputs, SavedScorer, Scores, TrainOutput
from mehpan_ray.training.logistic import LogisticModel
from mehpan_ray.training.logistic_path import fit_logistic_path

_ESTIMATOR_FILE = "estimator"
_ENCODER_FILE = "encoder"
_FITTED_FEATURES = "fitted"  # the `features` setting of a model that has an encoder file
_IDENTITY = Calibration(slope=1.0, intercept=0.0)


class CountEstimator(Protocol):
    """A fitted classifier of cases against controls."""

    @property
    def outputs_logit(self) -> bool:
        """False if `decision_function` has an arbitrary scale, which Platt scaling must convert to a logit."""

    def decision_function(self, features: sparse.csr_array, /) -> np.ndarray: ...

    def to_bytes(self) -> bytes: ...


@dataclass(frozen=True, kw_only=True, eq=False)
class CountScorer:
    model: str
    encoder: FeatureEncoder | FixedEncoder
    estimator: CountEstimator
    scale: Calibration  # from `estimator.decision_function` to a logit
    outcome_classifiers: list[LogisticModel]

    def compute_scores(
        self, histories: Histories, vocabulary: Vocabulary, rows: np.ndarray, thread_count: int
    ) -> Scores:
        estimators = self.estimator, *self.outcome_classifiers

        def score_batch(features: sparse.csr_array) -> list[np.ndarray]:
            return [estimator.decision_function(features) for estimator in estimators]

        batches = self.encoder.map_batches(score_batch, histories, rows, thread_count)
        margin, *classifier_logits = np.concatenate(list(batches), 1, dtype=np.float64)
        return Scores(
            logit=self.scale(margin),
            outcome_logits=one_vs_rest.combine_classifier_logits(classifier_logits, len(rows)),
            yearly_risks=np.empty((len(rows), 0)),
        )

    def compute_attention(self, histories: Histories, vocabulary: Vocabulary, rows: np.ndarray) -> None:
        return None

    def get_equation(self, vocabulary: Vocabulary) -> Equation | None:
        encoder, estimator = self.encoder, self.estimator
        if not (isinstance(estimator, LogisticModel) and isinstance(encoder, FeatureEncoder)):
            return None
        statistics = estimator.coefficients, encoder.patient_counts, encoder.standard_deviations
        columns = zip(encoder.describe_columns(), *(array.tolist() for array in statistics), strict=True)
        terms = [Term._make((*feature, *column_statistics)) for feature, *column_statistics in columns]
        return Equation(estimator.intercept.item(), [term for term in terms if term.coefficient])

    def save(self) -> tuple[dict[str, Any], dict[str, bytes]]:
        names = one_vs_rest.list_classifier_files(len(self.outcome_classifiers))
        files = {name: model.to_bytes() for name, model in zip(names, self.outcome_classifiers, strict=True)}
        if isinstance(self.encoder, FeatureEncoder):
            files[_ENCODER_FILE] = serialize_arrays(**self.encoder.to_arrays())
        settings = {
            "model": self.model,
            "features": self.encoder.feature_set if isinstance(self.encoder, FixedEncoder) else _FITTED_FEATURES,
            "scale": [self.scale.slope, self.scale.intercept],
        }
        return settings, {_ESTIMATOR_FILE: self.estimator.to_bytes(), **files}


@dataclass(frozen=True, kw_only=True)
class CountModel:
    # Returns the estimator and, if `is_cross_fitted`, its out-of-fold `decision_function` of the training rows.
    fit_estimator: Callable[[TrainingData, EstimatorSettings], tuple[CountEstimator, np.ndarray | None]]
    load_estimator: Callable[[bytes], CountEstimator]
    feature_set: FeatureSet | None  # None for the size and span of the record
    is_cross_fitted: bool = True

    def fit(self, inputs: FitInputs) -> TrainOutput:
        rows = inputs.cross_fit_rows if self.is_cross_fitted else inputs.train_rows
        train_count = len(inputs.train_rows)
        # Without the validation patients, so that their rate of unknown codes is that of new patients.
        vocabulary = inputs.fit_vocabulary(inputs.train_rows)
        encoder: FeatureEncoder | FixedEncoder = FixedEncoder(vocabulary, "length")
        if self.feature_set is not None:
            feature_set = _apply_parameters(self.feature_set, inputs.parameters)
            encoder = FeatureEncoder.fit(inputs.histories, vocabulary, rows, feature_set)
        data = TrainingData.build(inputs, encoder, rows)
        settings = EstimatorSettings(inputs.parameters, inputs.seed, inputs.get_thread_count())
        estimator, out_of_fold = self.fit_estimator(data, settings)
        scorer = CountScorer(
            model=inputs.model,
            encoder=encoder,
            estimator=estimator,
            scale=_IDENTITY,
            outcome_classifiers=_fit_outcome_classifiers(inputs, data),
        )
        if out_of_fold is not None and len(rows) > train_count:
            margin = out_of_fold[train_count:]
        else:
            margin = scorer.compute_scores(inputs.histories, vocabulary, inputs.validation_rows, 1).logit
        if estimator.outputs_logit:
            scale, scored_logit = _IDENTITY, margin
        elif out_of_fold is not None:
            scale = fit_margin_scale(out_of_fold, data.is_case, data.weight)
            scored_logit = scale(margin)
        else:
            labels_and_weights = inputs.get_labels_and_weights(inputs.validation_rows)
            scale = fit_margin_scale(margin, *labels_and_weights)
            scored_logit = cross_fit_logits(margin, *labels_and_weights)
        return TrainOutput(
            scorer=replace(scorer, scale=scale),
            vocabulary=vocabulary,
            validation_logit=scale(margin),
            train_logit=None if out_of_fold is None else scale(out_of_fold[:train_count]),
            curve=[inputs.compute_validation_loss(scored_logit)],
            patients=len(rows),
        )

    def load(self, saved: SavedScorer) -> CountScorer:
        names = one_vs_rest.list_classifier_files(one_vs_rest.count_classifiers(len(saved.schema.outcomes)))
        encoder: FeatureEncoder | FixedEncoder
        if saved.settings["features"] == _FITTED_FEATURES:
            encoder = FeatureEncoder.from_arrays(deserialize_arrays(saved.files[_ENCODER_FILE]), saved.vocabulary)
        else:
            encoder = FixedEncoder(saved.vocabulary, saved.settings["features"])
        return CountScorer(
            model=saved.settings["model"],
            encoder=encoder,
            estimator=self.load_estimator(saved.files[_ESTIMATOR_FILE]),
            scale=Calibration(*saved.settings["scale"]),
            outcome_classifiers=[LogisticModel.from_bytes(saved.files[name]) for name in names],
        )


def _apply_parameters(feature_set: FeatureSet, parameters: Mapping[str, Any]) -> FeatureSet:
    return feature_set if parameters.get("timed_counts", 1) else replace(feature_set, timed_levels=())


def _fit_outcome_classifiers(inputs: FitInputs, data: TrainingData) -> list[LogisticModel]:
    """Fit them to the cases among `train_rows`, which are the first rows of `data`."""
    case_indices = np.flatnonzero(data.is_case[: len(inputs.train_rows)])
    cases = data._replace(features=data.features[case_indices], weight=data.weight[case_indices])
    return [
        fit_logistic_path(cases._replace(is_case=target), seed=inputs.seed)[0]
        for target in one_vs_rest.build_classifier_targets(inputs.outcomes, inputs.train_rows[case_indices])
    ]
