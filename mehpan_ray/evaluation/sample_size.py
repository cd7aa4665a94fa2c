"""Riley's minimum sample size for developing a model of a binary outcome (Statistics in Medicine, 2019)."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import logit, ndtri, xlogy

_SHRINKAGE = 0.9
_MAX_OPTIMISM = 0.05  # of Nagelkerke's R-squared
_PREVALENCE_MARGIN = 0.05
_MAX_AUROC = 0.999
_QUADRATURE_POINT_COUNT = 64


class RileySizes(NamedTuple):
    """The number of patients that each criterion requires."""

    shrinkage: int
    optimism: int
    prevalence: int


def _compute_null_log_loss(prevalence: float) -> float:
    return -float(xlogy(prevalence, prevalence) + xlogy(1 - prevalence, 1 - prevalence))


def estimate_cox_snell(auroc: float, prevalence: float) -> float:
    """Return the R-squared that `auroc` implies if both classes' scores are normal with equal variance."""
    separation = math.sqrt(2) * ndtri(min(auroc, _MAX_AUROC))
    scores, weights = np.polynomial.hermite_e.hermegauss(_QUADRATURE_POINT_COUNT)
    control_logits = logit(prevalence) + separation * (scores - separation / 2)
    case_logits = control_logits + separation**2
    losses = prevalence * np.logaddexp(0, -case_logits) + (1 - prevalence) * np.logaddexp(0, control_logits)
    return -math.expm1(2 * (np.average(losses, weights=weights) - _compute_null_log_loss(prevalence)))


def _compute_patients_per_parameter(cox_snell: float, prevalence: float) -> list[float]:
    """Return the requirements of the shrinkage and the optimism criterion."""
    max_cox_snell = -math.expm1(-2 * _compute_null_log_loss(prevalence))
    shrinkages = _SHRINKAGE, cox_snell / (cox_snell + _MAX_OPTIMISM * max_cox_snell)
    return [1 / ((shrinkage - 1) * math.log1p(-cox_snell / shrinkage)) for shrinkage in shrinkages]


def compute_riley_sizes(parameter_count: int, cox_snell: float, prevalence: float) -> RileySizes:
    shrinkage, optimism = (
        math.ceil(parameter_count * ratio) for ratio in _compute_patients_per_parameter(cox_snell, prevalence)
    )
    return RileySizes(shrinkage, optimism, math.ceil((1.96 / _PREVALENCE_MARGIN) ** 2 * prevalence * (1 - prevalence)))


def count_supported_parameters(patient_count: int, cox_snell: float, prevalence: float) -> int:
    """Return the largest number of candidate parameters for which `patient_count` meets all three criteria."""
    if patient_count < compute_riley_sizes(0, cox_snell, prevalence).prevalence:
        return 0
    return math.floor(patient_count / max(_compute_patients_per_parameter(cox_snell, prevalence)))
