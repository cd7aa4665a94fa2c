"""The calibration and the decision threshold, which are fitted on validation patients."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, logit

_LOG_SLOPE_PRIOR_STD = 0.25
_SHIFT_PRIOR_STD = 0.25  # of the shift at the mean logit
_WEAK_PRIOR_SCALE = 8
_CROSS_FIT_FOLD_COUNT = 4
_F1_TOLERANCE = 1e-14  # F1 scores this close are tied, and the highest threshold is selected


def compute_log_loss(logits: np.ndarray, is_case: np.ndarray, weight: np.ndarray) -> float:
    """Unlike scikit-learn's `log_loss`, this takes logits, so it needs no clipping."""
    return float(np.average(np.logaddexp(0, np.where(is_case, -logits, logits)), weights=weight))


@dataclass(frozen=True)
class Calibration:
    """An increasing affine map to a logit."""

    slope: float
    intercept: float

    @classmethod
    def fit(
        cls, logits: np.ndarray, is_case: np.ndarray, weight: np.ndarray, *, prior_scale: float = 1
    ) -> "Calibration":
        """Fit Platt scaling, with a Gaussian prior centered on the identity. `prior_scale` multiplies its width."""
        mean = np.average(logits, weights=weight)
        centered = logits - mean
        precision = 1 / (prior_scale * np.array([_LOG_SLOPE_PRIOR_STD, _SHIFT_PRIOR_STD])) ** 2

        def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
            log_slope, shift = parameters
            scaled = np.exp(log_slope) * centered
            calibrated = scaled + mean + shift
            residual = weight * (expit(calibrated) - is_case)
            loss = compute_log_loss(calibrated, is_case, weight) * weight.sum() + precision @ parameters**2 / 2
            return loss, np.array([residual @ scaled, residual.sum()]) + precision * parameters

        log_slope, shift = minimize(compute_loss_and_gradient, np.zeros(2), jac=True, bounds=[(-10, 10)] * 2).x
        return cls(float(np.exp(log_slope)), float(mean + shift - np.exp(log_slope) * mean))

    def __call__(self, logits: np.ndarray) -> np.ndarray:
        return self.slope * logits + self.intercept


def fit_margin_scale(margin: np.ndarray, is_case: np.ndarray, weight: np.ndarray) -> Calibration:
    """Fit Platt scaling to a `margin` of arbitrary scale, with a weak prior centered on its standardized value."""
    slope = 1 / max(margin.std(), 1e-12)
    base_rate = (weight @ is_case + 0.5) / (weight.sum() + 1)
    initial = Calibration(slope, logit(base_rate) - slope * margin.mean())
    correction = Calibration.fit(initial(margin), is_case, weight, prior_scale=_WEAK_PRIOR_SCALE)
    return Calibration(
        slope=float(correction.slope * initial.slope),
        intercept=float(correction.slope * initial.intercept + correction.intercept),
    )


def cross_fit_logits(margin: np.ndarray, is_case: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Return out-of-fold logits from `fit_margin_scale`, whose in-sample loss would be optimistic."""
    fold_index = np.argsort(np.argsort(is_case, kind="stable")) % _CROSS_FIT_FOLD_COUNT
    logits = np.empty(len(margin))
    for index in range(_CROSS_FIT_FOLD_COUNT):
        is_train = fold_index != index
        scale = fit_margin_scale(margin[is_train], is_case[is_train], weight[is_train])
        logits[~is_train] = scale(margin[~is_train])
    return logits


def find_best_threshold(probability: np.ndarray, is_case: np.ndarray, weight: np.ndarray) -> float:
    """Return the threshold with the highest weighted F1. A probability at or above it is positive.

    It is the midpoint to the next lower probability, so that it does not disclose a patient's score.
    """
    from sklearn.metrics import precision_recall_curve

    mask = weight > 0
    precision, recall, thresholds = precision_recall_curve(
        is_case[mask], probability[mask], sample_weight=weight[mask].astype(np.float64)
    )
    f1 = (2 * precision * recall / (precision + recall).clip(np.finfo(float).tiny))[:-1]
    best = np.flatnonzero(f1 >= f1.max() - _F1_TOLERANCE)[-1]
    return float(np.append(0, thresholds)[best : best + 2].mean())
