"""The argument and return types of `ModelSpec.fit` and `ModelSpec.load`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from mehpan_ray.data.packed import Fold, Histories, Outcomes
from mehpan_ray.data.schema import Schema
from mehpan_ray.features.vocabulary import Vocabulary
from mehpan_ray.training.calibration import compute_log_loss


class DivergenceError(ArithmeticError):
    """Training produced NaN or infinite values."""


@dataclass(frozen=True, kw_only=True, eq=False)
class FitInputs:
    """The data, parameters and seed of one fit. `histories` has only the inputs that the `ModelSpec` names."""

    model: str
    parameters: Mapping[str, Any]
    histories: Histories
    outcomes: Outcomes
    fold: Fold
    seed: int = 0
    device: str = "cpu"
    get_thread_count: Callable[[], int] = lambda: 1
    should_continue: Callable[[list[float]], bool] = lambda curve: True

    def _select_uncensored(self, rows: np.ndarray) -> np.ndarray:
        return rows[self.fold.weight[rows] > 0].astype(np.int64)

    @cached_property
    def train_rows(self) -> np.ndarray:
        return self._select_uncensored(self.fold.train)

    @cached_property
    def validation_rows(self) -> np.ndarray:
        return self._select_uncensored(self.fold.validation)

    @cached_property
    def cross_fit_rows(self) -> np.ndarray:
        """The rows of a cross-fitted model: `train_rows`, then `validation_rows` unless they score a trial."""
        return self.train_rows if self.fold.scores_trial else np.append(self.train_rows, self.validation_rows)

    def get_labels_and_weights(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return whether each patient in `rows` is a case, and the censoring weights."""
        return self.outcomes.is_case[rows], self.fold.weight[rows].astype(np.float64)

    def compute_validation_loss(self, validation_logit: np.ndarray) -> float:
        """Return the weighted log loss: the objective of the search, pruning and early stopping."""
        return compute_log_loss(validation_logit, *self.get_labels_and_weights(self.validation_rows))

    def fit_vocabulary(self, rows: np.ndarray) -> Vocabulary:
        min_patients = int(self.parameters.get("min_code_patients", 1))
        return Vocabulary.fit(self.histories, rows, min_patients, self.outcomes.schema.tables)


class Scores(NamedTuple):
    logit: np.ndarray  # float64 [patient], of any outcome, before calibration
    outcome_logits: np.ndarray  # float64 [patient, outcome]; their softmax divides the risk among the outcomes
    yearly_risks: np.ndarray  # float64 [patient, year], of any outcome by the end of each year; there may be no years


@dataclass(frozen=True, kw_only=True, eq=False)
class SavedScorer:
    """The return values of `Scorer.save`, with the vocabulary and schema of the fit."""

    settings: Mapping[str, Any]
    files: Mapping[str, bytes]
    vocabulary: Vocabulary
    schema: Schema
    format_version: int


class Scorer(Protocol):
    """A fitted model, before calibration."""

    def compute_scores(
        self, histories: Histories, vocabulary: Vocabulary, rows: np.ndarray, thread_count: int
    ) -> Scores: ...

    def compute_attention(
        self, histories: Histories, vocabulary: Vocabulary, rows: np.ndarray
    ) -> list[np.ndarray] | None:
        """Return each table's weights for the events at `get_event_indices(rows)`, or None if it has no attention."""

    def save(self) -> tuple[dict[str, Any], dict[str, bytes]]:
        """Return JSON-serializable settings, and files by name. `ModelSpec.load` receives them in a `SavedScorer`."""


@runtime_checkable
class RiskScorer(Protocol):
    """A scorer that computes `Scores.logit` alone much faster than all scores. Explanations need no other."""

    def compute_risk_logit(
        self, histories: Histories, vocabulary: Vocabulary, rows: np.ndarray, thread_count: int
    ) -> np.ndarray: ...


class TrainOutput(NamedTuple):
    """The return value of `ModelSpec.fit`."""

    scorer: Scorer
    vocabulary: Vocabulary
    validation_logit: np.ndarray  # for `FitInputs.validation_rows`, each from a model that was not trained on that row
    curve: list[float]  # the validation log loss after each epoch; one value for a model without epochs
    patients: int  # the number of training patients in one epoch
    seconds: float = 0.0  # in training passes alone, for throughput benchmarks; `fit_model` times the whole fit
    pruned: bool = False
    score: float | None = None  # the validation log loss of `scorer`, if that is not the minimum of `curve`
    train_logit: np.ndarray | None = None  # of a cross-fitted model: out-of-fold logits for `FitInputs.train_rows`
