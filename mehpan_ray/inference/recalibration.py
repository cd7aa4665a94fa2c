"""Logistic recalibration of saved models on another extract. It changes each risk, and no patient's rank."""

from dataclasses import asdict, replace
from typing import Any

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit

from mehpan_ray import run_layout
from mehpan_ray.data.cohort.splits import count_cases_and_controls
from mehpan_ray.data.packed import Cohort, Fold
from mehpan_ray.data.schema import MIN_CLASS_COUNT
from mehpan_ray.errors import UserError
from mehpan_ray.evaluation.results import MIN_TEST_CLASS_COUNT, Results
from mehpan_ray.inference.saved_models import THREAD_COUNT
from mehpan_ray.inference.stored_profile import load_profile
from mehpan_ray.models.predictor import Predictor
from mehpan_ray.output import OutputDirectory
from mehpan_ray.training.calibration import Calibration, find_best_threshold
from mehpan_ray.training.threshold_table import ThresholdTable

_PRIOR_SCALE = 8  # weak: it only keeps the slope positive and finite
_MAX_INTERCEPT = 1e3


def require_recalibration_sample(cohort: Cohort, rows: np.ndarray) -> None:
    if min(count_cases_and_controls(cohort.outcomes, rows)) < MIN_CLASS_COUNT:
        raise UserError(
            f"--recalibrate needs at least {MIN_CLASS_COUNT} cases and {MIN_CLASS_COUNT} controls that the models were "
            f"not fitted on, and {cohort.name} has fewer. Give --data a larger extract."
        )


def fit_recalibration(logits: np.ndarray, is_case: np.ndarray, weight: np.ndarray, *, fits_slope: bool) -> Calibration:
    """The intercept makes the weighted mean risk equal the weighted outcome rate."""
    slope = Calibration.fit(logits, is_case, weight, prior_scale=_PRIOR_SCALE).slope if fits_slope else 1.0
    intercept = brentq(
        lambda shift: weight @ (expit(slope * logits + shift) - is_case), -_MAX_INTERCEPT, _MAX_INTERCEPT
    )
    return Calibration(slope, float(intercept))


def save_recalibrated_models(
    output: OutputDirectory, study: Results, predictors: dict[str, Predictor], cohort: Cohort, fold: Fold
) -> dict[str, Any]:
    """Save each of `predictors`, recalibrated on `fold.test`, and return the record for run.json."""
    is_case = cohort.outcomes.is_case[fold.test]
    weight = fold.weight[fold.test].astype(float)
    fits_slope = min(count_cases_and_controls(cohort.outcomes, fold.test)) >= MIN_TEST_CLASS_COUNT
    updates = {}
    for model, predictor in predictors.items():
        logits = predictor.compute_logit(cohort.histories, fold.test, THREAD_COUNT).astype(float)
        update = fit_recalibration(logits, is_case, weight, fits_slope=fits_slope)
        earlier = predictor.recalibration or Calibration(1.0, 0.0)
        combined = Calibration(update.slope * earlier.slope, update.slope * earlier.intercept + update.intercept)
        scores = expit(update(logits)), is_case, weight
        files = replace(predictor, recalibration=combined, threshold=find_best_threshold(*scores)).to_files()
        files[run_layout.THRESHOLDS_JSON] = ThresholdTable.fit(*scores).to_bytes()
        files[run_layout.PROFILE_JSON] = load_profile(study, predictor).to_bytes()
        for name, data in files.items():
            output.write_bytes(f"{run_layout.get_model_directory(model)}/{name}", data)
        updates[model] = asdict(update)
    return {
        **{name: getattr(cohort, name) for name in ("name", "fingerprint", "simulated", "retrospective")},
        "method": "intercept and slope" if fits_slope else "intercept",
        "models": updates,
    }
