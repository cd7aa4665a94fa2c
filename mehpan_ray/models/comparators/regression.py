"""What the comparators share: logistic regression, with Gaussian priors, on the few columns of a `Design`."""

from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from mehpan_ray.data.packed import Histories
from mehpan_ray.data.schema import Schema
from mehpan_ray.features.vocabulary import Vocabulary
from mehpan_ray.training.calibration import compute_log_loss
from mehpan_ray.training.equation import Equation, Term
from mehpan_ray.training.fit_inputs import FitInputs, SavedScorer, Scores, TrainOutput
from mehpan_ray.training.one_vs_rest import build_classifier_targets, combine_classifier_logits

_INTERCEPT_PRIOR_STD = 10.0  # keeps the intercept finite where the training rows have one class
_OUTCOME_PRIOR_STD = 0.2  # of each coefficient that divides the risk among outcomes


class Column(NamedTuple):
    input: str
    definition: str
    prior_std: float
    prior_mean: float = 0.0
    minimum: float | None = None  # of the coefficient


@dataclass(frozen=True)
class Design(ABC):
    """A comparator's columns. Its fields are learned from the training patients, and are saved as JSON."""

    @classmethod
    @abstractmethod
    def fit(cls, inputs: FitInputs) -> Self: ...

    @staticmethod
    @abstractmethod
    def find_missing_data(histories: Histories, schema: Schema) -> str | None:
        """As `ModelSpec.find_missing_data`."""

    @abstractmethod
    def list_columns(self) -> list[Column]: ...

    @abstractmethod
    def compute_columns(self, histories: Histories, rows: np.ndarray) -> np.ndarray:
        """Return finite float64 [row, column]."""

    @classmethod
    def fit_model(cls, inputs: FitInputs) -> TrainOutput:
        design, rows = cls.fit(inputs), inputs.train_rows
        columns, matrix = design.list_columns(), design.compute_columns(inputs.histories, rows)
        is_case, weight = inputs.get_labels_and_weights(rows)
        outcome_columns = [Column(column.input, column.definition, _OUTCOME_PRIOR_STD) for column in columns]
        coefficients = [fit_coefficients(matrix, is_case, weight, columns)] + [
            fit_coefficients(matrix[is_case], target, weight[is_case], outcome_columns)
            for target in build_classifier_targets(inputs.outcomes, rows[is_case])
        ]
        scorer, vocabulary = RegressionScorer(design, np.array(coefficients)), inputs.fit_vocabulary(rows)
        logit = scorer.compute_scores(inputs.histories, vocabulary, inputs.validation_rows, 1).logit
        return TrainOutput(scorer, vocabulary, logit, [inputs.compute_validation_loss(logit)], len(rows))

    @classmethod
    def load_model(cls, saved: SavedScorer) -> "RegressionScorer":
        return RegressionScorer(cls(**saved.settings["design"]), np.array(saved.settings["coefficients"]))


def fit_coefficients(matrix: np.ndarray, target: np.ndarray, weight: np.ndarray, columns: list[Column]) -> np.ndarray:
    """Return the posterior mode: the intercept, then the coefficient of each of `columns`."""
    if len(matrix) == 0:
        return np.zeros(len(columns) + 1)
    means = matrix.mean(0)
    centered = np.column_stack([np.ones(len(matrix)), matrix - means])
    prior_mean = np.array([0.0, *(column.prior_mean for column in columns)])
    precision = np.array([_INTERCEPT_PRIOR_STD, *(column.prior_std for column in columns)]) ** -2

    def compute_loss_and_gradient(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        logit, deviation = centered @ coefficients, coefficients - prior_mean
        loss = compute_log_loss(logit, target, weight) * weight.sum() + precision @ deviation**2 / 2
        return loss, (weight * (expit(logit) - target)) @ centered + precision * deviation

    bounds = [(None, None), *((column.minimum, None) for column in columns)]
    result = minimize(compute_loss_and_gradient, prior_mean, jac=True, bounds=bounds, options={"ftol": 1e-12}).x
    return np.append(result[0] - result[1:] @ means, result[1:])


@dataclass(frozen=True, eq=False)
class RegressionScorer:
    design: Design
    coefficients: np.ndarray  # [1 + outcome classifier, 1 + column]: any outcome first, and the intercept first

    def compute_scores(
        self, histories: Histories, vocabulary: Vocabulary, rows: np.ndarray, thread_count: int
    ) -> Scores:
        matrix = self.design.compute_columns(histories, rows)
        logit, *classifier_logits = (row[0] + (matrix * row[1:]).sum(1) for row in self.coefficients)
        return Scores(logit, combine_classifier_logits(classifier_logits, len(rows)), np.empty((len(rows), 0)))

    def compute_attention(self, histories: Histories, vocabulary: Vocabulary, rows: np.ndarray) -> None:
        return None

    def get_equation(self, vocabulary: Vocabulary) -> Equation:
        intercept, *coefficients = self.coefficients[0].tolist()
        pairs = zip(self.design.list_columns(), coefficients, strict=True)
        return Equation(intercept, [Term(column.input, "", column.definition, value) for column, value in pairs])

    def save(self) -> tuple[dict[str, Any], dict[str, bytes]]:
        return {"design": asdict(self.design), "coefficients": self.coefficients.tolist()}, {}


def select_finite(values: np.ndarray) -> np.ndarray:
    return values[np.isfinite(values)].astype(np.float64)


def fill_missing(values: np.ndarray, default: float | np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(values), values.astype(np.float64), default)
