"""A linear model as named coefficients."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, runtime_checkable

from mehpan_ray.features.vocabulary import Vocabulary
from mehpan_ray.training.calibration import Calibration


class Term(NamedTuple):
    input: str  # a table or a static feature
    code: str  # a code, a group of codes or a kind of event; empty for the whole input
    definition: str  # how the term's value is computed from a patient's record
    coefficient: float
    patient_count: int | None = None  # of training patients with a nonzero value; None for a dense term
    standard_deviation: float = 1.0  # of the value, over training patients


@dataclass(frozen=True)
class Equation:
    """logit = intercept + the sum of each term's coefficient times its value."""

    intercept: float
    terms: Sequence[Term]

    def apply_calibration(self, calibration: Calibration) -> "Equation":
        return Equation(
            calibration.slope * self.intercept + calibration.intercept,
            [term._replace(coefficient=calibration.slope * term.coefficient) for term in self.terms],
        )


@runtime_checkable
class LinearScorer(Protocol):
    def get_equation(self, vocabulary: Vocabulary) -> Equation | None:
        """Return the equation of `Scores.logit`, or None if this fit is not linear."""
