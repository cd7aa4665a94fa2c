"""The cross-fitted component of the blend. It reads every input, and needs no validation patients.

Its logit is a weighted sum of a penalized regression and the pre-trained scores, plus boosted trees on what is left.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.optimize import minimize
from scipy.special import expit, logit

from mehpan_ray.data.packed import Histories
from mehpan_ray.features.encoder import FeatureEncoder, FeatureSet
from mehpan_ray.features.vocabulary import Vocabulary
from mehpan_ray.models.plus.pretraining import MULTI_TASK, TRANSFER, get_pretrained_model
from mehpan_ray.models.plus.pretraining_data import PresenceEncoder
from mehpan_ray.training.arrays import deserialize_arrays, serialize_arrays
from mehpan_ray.training.boosting_cv import BoostedEnsemble, fit_boosted_ensemble
from mehpan_ray.training.calibration import compute_log_loss
from mehpan_ray.training.cross_fitting import EstimatorSettings, TrainingData
from mehpan_ray.training.fit_inputs import FitInputs, SavedScorer
from mehpan_ray.training.logistic import LogisticModel
from mehpan_ray.training.logistic_path import fit_logistic_path

_REGRESSION = "regression"
# With a few hundred cases, weights that stay near these predict better than free ones.
_PRIOR_WEIGHTS = {_REGRESSION: 0.25, TRANSFER: 0.45, MULTI_TASK: 0.3}
_PRIOR_PRECISION = 40.0
_MIN_TREE_GAIN = 3.0  # in out-of-fold log likelihood; early stopping finds a smaller one in noise
_FEATURE_SET = FeatureSet(min_prevalence=0.002)


@dataclass(frozen=True, eq=False)
class Stack:
    encoder: FeatureEncoder
    regression: LogisticModel  # times its weight, and with the stack's intercept
    trees: BoostedEnsemble | None
    presence_encoder: PresenceEncoder | None = None  # None without pre-training
    presence_coefficients: np.ndarray | None = None  # the weighted sum of the pre-trained scores'

    def compute_logit(
        self, histories: Histories, vocabulary: Vocabulary, rows: np.ndarray, thread_count: int = 1
    ) -> np.ndarray:
        def compute_term(encoder: FeatureEncoder, function: Callable[[sparse.csr_array], np.ndarray]) -> np.ndarray:
            return np.concatenate(list(encoder.map_batches(function, histories, rows, thread_count)))

        models = [model for model in (self.regression, self.trees) if model is not None]
        total = compute_term(
            self.encoder, lambda batch: np.sum([model.decision_function(batch) for model in models], 0)
        )
        if (presence := self.presence_encoder) is None:
            return total
        coefficients = self.presence_coefficients
        return total + compute_term(presence.encoder, lambda batch: presence.convert_batch(batch) @ coefficients)

    def to_settings(self) -> dict[str, bool]:
        return {"is_pretrained": self.presence_encoder is not None, "has_trees": self.trees is not None}

    def to_files(self) -> dict[str, bytes]:
        files = {
            "features": serialize_arrays(**self.encoder.to_arrays()),
            "regression": self.regression.to_bytes(),
        }
        if self.trees is not None:
            files["trees"] = self.trees.to_bytes()
        if self.presence_encoder is not None and self.presence_coefficients is not None:
            arrays = self.presence_encoder.encoder.to_arrays()
            files["pretrained"] = serialize_arrays(**arrays, coefficients=self.presence_coefficients)
        return files

    @classmethod
    def load(cls, saved: SavedScorer) -> "Stack":
        files, vocabulary = saved.files, saved.vocabulary
        arrays = deserialize_arrays(files["pretrained"]) if saved.settings["is_pretrained"] else {}
        return cls(
            encoder=FeatureEncoder.from_arrays(deserialize_arrays(files["features"]), vocabulary),
            regression=LogisticModel.from_bytes(files["regression"]),
            trees=BoostedEnsemble.from_bytes(files["trees"]) if saved.settings["has_trees"] else None,
            presence_encoder=PresenceEncoder(FeatureEncoder.from_arrays(arrays, vocabulary)) if arrays else None,
            presence_coefficients=arrays.get("coefficients"),
        )


def fit_stack_weights(logits: Mapping[str, np.ndarray], data: TrainingData) -> tuple[np.ndarray, float]:
    """Return the posterior mode of the nonnegative weight of each of `logits`, and the intercept."""
    prior = np.array([_PRIOR_WEIGHTS[name] for name in logits])
    prior /= prior.sum()
    columns = np.column_stack(list(logits.values()))
    means = np.average(columns, 0, data.weight)

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        combined = (columns - means) @ parameters[1:] + parameters[0]
        residual = data.weight * (expit(combined) - data.is_case)
        deviation = parameters[1:] - prior
        loss = compute_log_loss(combined, data.is_case, data.weight) * data.weight.sum()
        gradient = np.append(residual.sum(), residual @ (columns - means) + _PRIOR_PRECISION * deviation)
        return loss + _PRIOR_PRECISION * deviation @ deviation / 2, gradient

    bounds = [(-20, 20), *[(0, np.inf)] * len(prior)]
    solution = minimize(compute_loss_and_gradient, np.append(logit(data.base_rate), prior), jac=True, bounds=bounds).x
    return solution[1:], float(solution[0] - means @ solution[1:])


def fit_stack(inputs: FitInputs, vocabulary: Vocabulary) -> tuple[Stack, np.ndarray]:
    """Return the stack, and its out-of-fold logits for `inputs.cross_fit_rows`."""
    pretrained = get_pretrained_model(inputs, vocabulary)
    scores = pretrained.scores if pretrained else {}
    rows = inputs.cross_fit_rows
    encoder = FeatureEncoder.fit(inputs.histories, vocabulary, rows, _FEATURE_SET)
    data = TrainingData.build(inputs, encoder, rows)
    regression, regression_logit = fit_logistic_path(data, seed=inputs.seed)
    logits = {_REGRESSION: regression_logit} | {name: score.out_of_fold_logit for name, score in scores.items()}
    weights, intercept = fit_stack_weights(logits, data)
    settings = EstimatorSettings(inputs.parameters, inputs.seed, inputs.get_thread_count())
    linear_logit = weights @ list(logits.values()) + intercept
    trees, boosted_logit = fit_boosted_ensemble(data, settings, linear_logit)
    linear_loss, boosted_loss = (
        compute_log_loss(values, data.is_case, data.weight) for values in (linear_logit, boosted_logit)
    )
    has_trees = (linear_loss - boosted_loss) * len(rows) > _MIN_TREE_GAIN
    stack = Stack(
        encoder=encoder,
        regression=LogisticModel(weights[0] * regression.coefficients, weights[0] * regression.intercept + intercept),
        trees=trees if has_trees else None,
        presence_encoder=pretrained.encoder if pretrained else None,
        presence_coefficients=weights[1:] @ [score.coefficients for score in scores.values()] if scores else None,
    )
    return stack, boosted_logit if has_trees else linear_logit
