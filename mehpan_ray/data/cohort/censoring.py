"""Inverse probability of censoring weights: patients with a known label stand in for similar ones who were lost.

The model is proportional hazards with a nonparametric baseline. Covariates enter by a score test, their coefficients
come from a ridge Poisson regression, and each patient's hazard is predicted by a fit that left that patient out. If no
covariate passes the test, the weights are exactly those of one Kaplan-Meier curve.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from scipy import sparse
from scipy.special import chdtrc

from mehpan_ray.data.cohort.censoring_covariates import MIN_PATIENTS_PER_COVARIATE, build_censoring_covariates
from mehpan_ray.data.packed import Cohort, Outcomes

MAX_WEIGHT = 20  # unless the Kaplan-Meier weight of that day is larger
_MIN_CENSORED_COUNT = 20
_FAMILY_ERROR_RATE = 0.01  # of the test of whether any covariate predicts censoring
_FALSE_DISCOVERY_RATE = 0.2  # among the covariates that then enter
_FOLD_COUNT = 3
_SELECTION_ROUND_COUNT = 2
_MAX_COVARIATES_PER_ROUND = 20
_COEFFICIENT_PRIOR_STD = 0.5  # log hazard for each standard deviation of a covariate
_KNOT_QUANTILES = 0, 0.25, 0.5, 0.65, 0.8, 0.9, 0.96
_MAX_LOG_HAZARD = 5
_MAX_ITERATION_COUNT = 10
_COEFFICIENT_TOLERANCE = 0.01
_BASELINE_ITERATION_COUNT = 4


class _FollowUp(NamedTuple):
    """A patient censored on a day was observed through it, so an outcome on that day comes first."""

    loss_days: np.ndarray  # ascending: the days on which a patient was lost and another was followed longer
    passed_count: np.ndarray  # [patient]: how many of `loss_days` the patient stayed through
    is_lost: np.ndarray  # [patient]: on day `loss_days[passed_count]`

    @classmethod
    def from_outcomes(cls, outcomes: Outcomes, rows: np.ndarray) -> "_FollowUp":
        days = outcomes.follow_up_days[rows]
        # On the last day the curve would fall to 0 and say nothing more, so it stays level.
        is_lost = outcomes.is_censored[rows] & (days < days.max(initial=0))
        loss_days = np.unique(days[is_lost])
        return cls(loss_days, np.searchsorted(loss_days, days), is_lost)


def _fit_baseline(follow_up: _FollowUp, hazards: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the cumulative baseline hazard before each loss day and after the last, and each patient's exposure to it.

    This is the Kalbfleisch-Prentice estimator, which is exact under ties and is Kaplan-Meier for equal `hazards`.
    """
    day_count = len(follow_up.loss_days)
    lost_days, lost_hazards = follow_up.passed_count[follow_up.is_lost], hazards[follow_up.is_lost]
    lost_counts, lost_totals = (
        np.bincount(lost_days, minlength=day_count),
        np.bincount(lost_days, lost_hazards, day_count),
    )
    staying_totals = np.bincount(follow_up.passed_count, hazards, day_count + 1)[::-1].cumsum()[::-1][1:]
    steps = np.log1p(lost_totals / staying_totals) * lost_counts / lost_totals
    for _ in range(_BASELINE_ITERATION_COUNT):
        # The expected fraction of its day's step that a lost patient was exposed to.
        doses = steps[lost_days] * lost_hazards
        fractions = 1 / doses - 1 / np.expm1(np.minimum(doses, 700))
        steps = lost_counts / (staying_totals + np.bincount(lost_days, lost_hazards * fractions, day_count))
    cumulative_hazards = np.append(0, steps.cumsum())
    exposures = cumulative_hazards[follow_up.passed_count]
    exposures[follow_up.is_lost] += fractions * steps[lost_days]
    return cumulative_hazards, exposures


def _compute_p_values(covariates: sparse.csc_array, follow_up: _FollowUp, hazards: np.ndarray) -> np.ndarray:
    """Return the score test of adding each covariate, or NaN where too few patients have it."""
    expected = hazards * _fit_baseline(follow_up, hazards)[1]
    residuals = follow_up.is_lost - expected
    squares = covariates.power(2)
    means = covariates.T @ expected / expected.sum()

    def sum_centered_squares(weights: np.ndarray) -> np.ndarray:
        return squares.T @ weights - 2 * means * (covariates.T @ weights) + means**2 * weights.sum()

    # For a rare code, the model's variance is too small if its patients were lost, and the empirical if they stayed.
    variances = np.maximum(sum_centered_squares(expected), sum_centered_squares(residuals**2))
    is_testable = (np.diff(covariates.indptr) >= MIN_PATIENTS_PER_COVARIATE) & (
        variances > 1e-9 * (squares.T @ expected)
    )
    scores = covariates.T @ residuals - means * residuals.sum()
    return chdtrc(1, scores**2 / np.where(is_testable, variances, np.nan))


def _select_covariates(p_values: np.ndarray) -> np.ndarray:
    """Benjamini-Hochberg."""
    order = np.argsort(p_values)[: np.count_nonzero(~np.isnan(p_values))]
    is_discovery = p_values[order] <= _FALSE_DISCOVERY_RATE * np.arange(1, len(order) + 1) / max(len(order), 1)
    return order[: min(np.flatnonzero(is_discovery).max(initial=-1) + 1, _MAX_COVARIATES_PER_ROUND)]


def _compute_hazards(design: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
    return np.exp(np.clip(design @ coefficients, -_MAX_LOG_HAZARD, _MAX_LOG_HAZARD))


def _fit_coefficients(design: np.ndarray, follow_up: _FollowUp, hazards: np.ndarray) -> np.ndarray:
    """Alternate between the baseline and a Poisson regression on the exposure to it, starting from `hazards`."""
    from sklearn.linear_model import PoissonRegressor

    regression = PoissonRegressor(solver="newton-cholesky", warm_start=True)
    coefficients = np.zeros(design.shape[1])
    for _ in range(_MAX_ITERATION_COUNT):
        exposures = _fit_baseline(follow_up, hazards)[1]
        is_exposed = exposures > 0
        regression.alpha = 1 / (_COEFFICIENT_PRIOR_STD**2 * exposures.sum())
        rates = follow_up.is_lost[is_exposed] / exposures[is_exposed]
        regression.fit(design[is_exposed], rates, exposures[is_exposed])
        change = np.abs(regression.coef_ - coefficients).max()
        coefficients = regression.coef_.copy()
        hazards = _compute_hazards(design, coefficients)
        if change < _COEFFICIENT_TOLERANCE:
            break
    return coefficients


def _predict_hazards(
    covariates: sparse.csc_array, outcomes: Outcomes, train_rows: np.ndarray, held_out_rows: np.ndarray
) -> np.ndarray:
    follow_up, train_covariates = _FollowUp.from_outcomes(outcomes, train_rows), covariates[train_rows]
    hazards = np.ones(covariates.shape[0])
    selected = np.empty(0, np.int64)
    for _ in range(_SELECTION_ROUND_COUNT if follow_up.is_lost.any() else 0):
        p_values = _compute_p_values(train_covariates, follow_up, hazards[train_rows])
        if not len(added := np.setdiff1d(_select_covariates(p_values), selected)):
            break
        selected = np.append(selected, added)
        design = covariates[:, selected].toarray()
        design = (design - design[train_rows].mean(0)) / design[train_rows].std(0)
        hazards = _compute_hazards(design, _fit_coefficients(design[train_rows], follow_up, hazards[train_rows]))
    return hazards[held_out_rows]


def _compute_inverse_survival(
    outcomes: Outcomes, follow_up: _FollowUp, hazards: np.ndarray, rows: np.ndarray
) -> np.ndarray:
    if not len(follow_up.loss_days):
        return np.ones(len(hazards))
    cumulative_hazards = _fit_baseline(follow_up, hazards[rows])[0]
    passed_counts = np.searchsorted(follow_up.loss_days, outcomes.follow_up_days)
    return np.exp(np.minimum(hazards * cumulative_hazards[passed_counts], 50))


def compute_kaplan_meier_weights(outcomes: Outcomes, rows: np.ndarray) -> np.ndarray:
    """Return every patient's weight, from one Kaplan-Meier curve of censoring among `rows`."""
    return CensoringModel(outcomes, rows).compute_weights(outcomes)


@dataclass(frozen=True, eq=False)
class CensoringModel:
    outcomes: Outcomes  # that it was fitted to
    rows: np.ndarray
    hazards: np.ndarray | None = None  # relative, for every patient; None if no covariate predicts censoring

    def compute_weights(self, outcomes: Outcomes) -> np.ndarray:
        """Return float32 [patient], 0 for the censored. `outcomes` is the fitted one, or it at a shorter horizon."""
        follow_up = _FollowUp.from_outcomes(self.outcomes, self.rows)
        weights = _compute_inverse_survival(outcomes, follow_up, np.ones(len(outcomes.label)), self.rows)
        if self.hazards is not None:
            bounds = np.maximum(weights, MAX_WEIGHT)
            weights = np.minimum(_compute_inverse_survival(outcomes, follow_up, self.hazards, self.rows), bounds)
        return np.where(outcomes.is_censored, 0, weights).astype(np.float32)

    @cached_property
    def weights(self) -> np.ndarray:
        return self.compute_weights(self.outcomes)


_covariates_by_cohort: WeakKeyDictionary[Cohort, sparse.csc_array] = WeakKeyDictionary()
_models_by_cohort: WeakKeyDictionary[Cohort, dict[bytes, CensoringModel]] = WeakKeyDictionary()


def _recalibrate_hazards(hazards: np.ndarray, follow_up: _FollowUp) -> np.ndarray:
    """Fit a linear spline in the log of the cross-fitted `hazards`. It undoes shrinkage, and lets effects saturate."""
    log_hazards = np.log(hazards)
    if log_hazards.std() < _COEFFICIENT_TOLERANCE:
        return hazards
    knots = np.quantile(log_hazards, _KNOT_QUANTILES)
    design = np.maximum(log_hazards[:, None] - knots, 0) / log_hazards.std()
    design -= design.mean(0)
    return _compute_hazards(design, _fit_coefficients(design, follow_up, hazards))


def _cross_fit_hazards(cohort: Cohort, rows: np.ndarray) -> np.ndarray | None:
    follow_up = _FollowUp.from_outcomes(cohort.outcomes, rows)
    if follow_up.is_lost.sum() < _MIN_CENSORED_COUNT:
        return None
    if cohort not in _covariates_by_cohort:
        _covariates_by_cohort[cohort] = build_censoring_covariates(cohort)
    covariates = _covariates_by_cohort[cohort]
    p_values = _compute_p_values(covariates[rows], follow_up, np.ones(len(rows)))
    if not (p_values * np.count_nonzero(~np.isnan(p_values)) < _FAMILY_ERROR_RATE).any():
        return None
    hazards = np.ones(len(cohort.outcomes.label))
    for held_out_rows in np.array_split(np.random.default_rng(0).permutation(rows), _FOLD_COUNT):
        train_rows = np.setdiff1d(rows, held_out_rows)
        hazards[held_out_rows] = _predict_hazards(covariates, cohort.outcomes, train_rows, held_out_rows)
    hazards[rows] = _recalibrate_hazards(hazards[rows], follow_up)
    return hazards


def fit_censoring_model(cohort: Cohort, rows: np.ndarray) -> CensoringModel:
    """Learn from `rows` alone. The weights of other patients have no meaning."""
    rows = np.sort(rows)
    models = _models_by_cohort.setdefault(cohort, {})
    if (key := rows.tobytes()) not in models:
        models[key] = CensoringModel(cohort.outcomes, rows, _cross_fit_hazards(cohort, rows))
    return models[key]


def estimate_test_weights(cohort: Cohort, rows: np.ndarray) -> np.ndarray:
    """Return the weights for scoring `rows`, learned from them. Nothing may train or choose by these weights."""
    return fit_censoring_model(cohort, rows).weights


def compute_effective_size(weights: np.ndarray) -> float:
    """Kish's effective sample size."""
    weights = weights.astype(np.float64)
    return float(weights.sum() ** 2 / max((weights**2).sum(), 1e-300))
