"""When a network's training stops, and which epoch's weights are kept."""

from dataclasses import dataclass

import numpy as np

# The loss can plateau during the first steps, which in a small cohort are many epochs. Before this step, training
# stops early only if the validation loss exceeds its minimum by _WARM_UP_LOSS_TOLERANCE.
_WARM_UP_STEP_COUNT = 200
_WARM_UP_LOSS_TOLERANCE = 0.01


def has_loss_risen(curve: list[float]) -> bool:
    return curve[-1] >= min(curve) + _WARM_UP_LOSS_TOLERANCE


@dataclass(frozen=True, kw_only=True)
class StoppingRule:
    patience: int  # the number of epochs without improvement that stops training
    # An improvement must exceed this fraction of the gain so far over predicting the base rate.
    min_improvement: float = 0.0
    # A later epoch is kept unless its loss exceeds the minimum by this many standard errors of their difference.
    standard_error_count: float = 0.0

    def should_stop(self, curve: list[float], base_rate_loss: float, step_count: float) -> bool:
        if len(curve) <= self.patience:
            return False
        if step_count < _WARM_UP_STEP_COUNT and not has_loss_risen(curve):
            return False
        improvement = min(curve[: -self.patience]) - min(curve)
        return improvement <= self.min_improvement * max(base_rate_loss - min(curve), 0)

    def is_within_noise(
        self, logit: np.ndarray, best_logit: np.ndarray, is_case: np.ndarray, weight: np.ndarray
    ) -> bool:
        """Compare the log loss of `logit` with that of the best epoch, paired by patient."""
        sign = np.where(is_case, -1, 1)
        differences = np.logaddexp(0, sign * logit) - np.logaddexp(0, sign * best_logit)
        mean = np.average(differences, weights=weight)
        standard_error = np.linalg.norm(weight * (differences - mean)) / weight.sum()
        return bool(mean < self.standard_error_count * standard_error)
