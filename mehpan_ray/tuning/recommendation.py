"""The choice of a model from its predictions on the comparison folds of a search's patients.

The criterion is the AUROC within each fold. A fold's calibration is fitted on few cases, and would dominate a log loss.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mehpan_ray.data.packed import Fold
from mehpan_ray.evaluation.group_metrics import compute_auroc_influence

# A pool's standard error is often 0.01 or more, so the one-standard-error rule alone would discard leads that matter.
MAX_TIED_DIFFERENCE = 0.002
# The prior of a pre-trained model's lead in AUROC over the best other model, from the MEPS questions of its design.
_PRETRAINED_LEAD_MEAN, _PRETRAINED_LEAD_STD = 0.015, 0.01


class ModelScore(NamedTuple):
    auroc: float  # the mean over the folds
    difference: float  # from the best model's
    standard_error: float  # of `difference`; a patient who is in several folds counts once

    @property
    def is_tied(self) -> bool:
        return -self.difference <= min(self.standard_error, MAX_TIED_DIFFERENCE)


@dataclass(frozen=True)
class Comparison:
    scores: dict[str, ModelScore]  # from the simplest model to the most complex
    pretrained_models: Collection[str] = ()  # those that learn from patients outside the cohort

    @property
    def best_model(self) -> str:
        return max(self.scores, key=lambda model: self.scores[model].auroc)

    @property
    def selected_model(self) -> str:
        """A pre-trained model if it is expected to lead, or else the simplest model that ties with the best."""
        for model in self.scores:
            if model in self.pretrained_models and self._estimate_lead(model) > MAX_TIED_DIFFERENCE:
                return model
        return next(model for model, score in self.scores.items() if score.is_tied)

    def _estimate_lead(self, model: str) -> float:
        """Return the posterior mean of a pre-trained model's lead. The prior matters only in a pool with few cases."""
        score = self.scores[model]
        rival = max(
            (other for name, other in self.scores.items() if name != model),
            key=lambda other: other.auroc,
            default=score,
        )
        variance = max(score.standard_error, rival.standard_error) ** 2  # one of them is the best, whose own is 0
        prior_weight = variance / (variance + _PRETRAINED_LEAD_STD**2)
        return prior_weight * _PRETRAINED_LEAD_MEAN + (1 - prior_weight) * (score.auroc - rival.auroc)


def compare_models(
    probabilities: Mapping[str, Sequence[np.ndarray]],
    folds: Sequence[Fold],
    is_case: np.ndarray,
    corpus_readers: Collection[str] = (),
) -> Comparison:
    """`probabilities` has those of each fold's test patients by model, from the simplest model to the most complex."""
    aurocs, influences = {}, {}
    for model, fold_probabilities in probabilities.items():
        fold_aurocs, influence = [], np.zeros(len(is_case))
        for fold, probability in zip(folds, fold_probabilities, strict=True):
            auroc, fold_influence = compute_auroc_influence(is_case[fold.test], probability, fold.weight[fold.test])
            fold_aurocs.append(auroc)
            influence[fold.test] += fold_influence / len(folds)
        aurocs[model], influences[model] = float(np.mean(fold_aurocs)), influence
    best = max(aurocs, key=aurocs.__getitem__)
    return Comparison(
        {
            model: ModelScore(auroc, auroc - aurocs[best], float(np.linalg.norm(influences[model] - influences[best])))
            for model, auroc in aurocs.items()
        },
        corpus_readers if folds[0].corpus and len(folds[0].corpus.outside) >= len(folds[0].train) else (),
    )


def select_by_majority(comparisons: Sequence[Comparison]) -> str:
    """Return the model that most comparisons select, and of equally frequent ones the simplest."""
    counts = Counter(comparison.selected_model for comparison in comparisons)
    return max(comparisons[0].scores, key=counts.__getitem__)
