"""Dividing the risk among outcomes with binary classifiers that are trained on cases alone, one against the rest.

One outcome needs no classifier. Two need one, since the second would be its negation.
"""

from collections.abc import Sequence

import numpy as np
from scipy.special import log_expit

from mehpan_ray.data.packed import Outcomes


def count_classifiers(outcome_count: int) -> int:
    return outcome_count if outcome_count > 2 else outcome_count - 1


def build_classifier_targets(outcomes: Outcomes, case_rows: np.ndarray) -> list[np.ndarray]:
    """Return, for each classifier, whether each of `case_rows` has its outcome."""
    classifier_count = count_classifiers(len(outcomes.schema.outcomes))
    return [outcomes.label[case_rows] == index + 1 for index in range(classifier_count)]


def combine_classifier_logits(logits: Sequence[np.ndarray], row_count: int) -> np.ndarray:
    """Return `Scores.outcome_logits`, whose softmax is the classifiers' probabilities, normalized."""
    if len(logits) > 1:
        return log_expit(np.column_stack(logits))
    return np.column_stack([*logits, np.zeros(row_count)])


def list_classifier_files(classifier_count: int) -> list[str]:
    """Return the file name of each classifier in a saved model."""
    return [f"disease_{index}" if index else "disease" for index in range(classifier_count)]
