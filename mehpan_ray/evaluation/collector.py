"""Turns the splits' predictions into the results files."""

import json
import platform
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import distributions
from itertools import permutations
from typing import Any

import numpy as np
import pandas as pd

from mehpan_ray import run_layout
from mehpan_ray.data.cache import PreparedCohort
from mehpan_ray.data.cohort.censoring import compute_effective_size
from mehpan_ray.data.cohort.splits import count_cases_and_controls, fit_test_censoring_model
from mehpan_ray.data.packed import Cohort, Fold, Outcomes
from mehpan_ray.data.schema import DAYS_PER_YEAR, NONE
from mehpan_ray.errors import UserError
from mehpan_ray.evaluation.intervals import MetricSamples, compute_estimates, compute_metric_samples
from mehpan_ray.evaluation.metrics import compute_all_scores, list_years
from mehpan_ray.evaluation.results import FORMAT_VERSION, MIN_TEST_CLASS_COUNT, list_marks
from mehpan_ray.evaluation.sharing import write_shared_table
from mehpan_ray.output import OutputDirectory

COMPARED_METRICS = ["auroc", "auprc", "f1", "balanced_accuracy", "brier", "scaled_brier"]
_RECORDED_LIBRARIES = "mehpan-ray duckdb lightgbm numba numpy optuna ray scikit-learn torch"
PARTS = ("train", "validation", "test")


@dataclass(frozen=True, eq=False)
class SplitResult:
    model: str
    split: int
    seed: int
    threshold: float  # a patient at or above it is predicted positive
    epochs: int
    patients_seen: int
    train_seconds: float
    node: str
    device: str
    predictions: dict[str, np.ndarray]  # in the order of the fold's test patients
    threshold_table: bytes | None = None  # `ThresholdTable.to_bytes()`; None for a fit by an earlier release


def write_results(
    output: OutputDirectory,
    *,
    cohort: Cohort,
    folds: list[Fold],
    in_pool: np.ndarray,
    results: list[SplitResult],
    trials: pd.DataFrame,
    run: dict[str, Any],
) -> bool:
    """Write the results files, and return whether every model finished every split."""
    if not results:
        raise UserError("No model finished any split, so there are no results to write.")
    models, validation = run["settings"]["models"], run["settings"]["validation"]
    results = sorted(results, key=lambda result: (models.index(result.model), result.split))
    outcomes = cohort.schema.outcomes
    test_ratio = compute_test_ratio(folds, in_pool, validation)
    predictions = pd.concat(
        [_tabulate_predictions(cohort, folds[result.split], result, validation) for result in results],
        ignore_index=True,
    )
    fits = pd.DataFrame([vars(result) for result in results]).drop(columns="predictions")
    threshold_tables = fits[["model", "split"]].assign(table=fits.pop("threshold_table")).dropna()
    min_class_count = min(min(count_cases_and_controls(cohort.outcomes, fold.test)) for fold in folds)
    samples_by_model = {}
    for model, rows in predictions.groupby("model", sort=False):
        samples = compute_metric_samples(rows, partial(compute_all_scores, outcomes), test_ratio)
        minutes = fits[fits["model"] == model].set_index("split")["train_seconds"] / 60
        samples_by_model[model] = replace(samples, by_split=samples.by_split.assign(minutes=minutes))
    by_split = pd.concat({m: samples.by_split for m, samples in samples_by_model.items()}, names=["model", "split"])
    metadata = {
        "format_version": FORMAT_VERSION,
        **run,
        "complete": len(results) == len(models) * len(folds),
        "test_ratio": test_ratio,
        "schema": cohort.schema.to_json(),
        "few_cases": min_class_count < MIN_TEST_CLASS_COUNT,
        "censoring": _describe_censoring(cohort, folds, validation),
        "cohort": _describe_cohort(cohort),
        "versions": _list_versions(),
    }

    def add_marks(table: pd.DataFrame) -> pd.DataFrame:
        table.attrs["marks"] = list_marks(metadata)  # pandas stores `attrs` in a Parquet file
        return table

    output.write_parquet(run_layout.PREDICTIONS_TABLE, add_marks(predictions))
    output.write_parquet(run_layout.ASSIGNMENTS_TABLE, _tabulate_assignments(cohort.patient_id, folds, in_pool))
    output.write_parquet(run_layout.THRESHOLDS_TABLE, threshold_tables)
    write_shared_table(output, "splits", add_marks(fits.join(by_split, on=["model", "split"])), outcomes)
    write_shared_table(output, "summary", add_marks(_tabulate_summary(samples_by_model)), outcomes)
    output.write_parquet("differences.parquet", add_marks(_tabulate_differences(samples_by_model)))
    output.write_parquet("trials.parquet", add_marks(trials.copy()))
    output.write_bytes(run_layout.RUN_JSON, json.dumps(metadata, indent=2, default=str).encode())
    return metadata["complete"]


def compute_test_ratio(folds: list[Fold], in_pool: np.ndarray, validation: str) -> float | None:
    if len(folds) == 1:
        return None
    if validation == "group":  # the test sets are disjoint
        return 0.0
    return len(folds[0].test) / (int((~in_pool).sum()) - len(folds[0].test))


def _truncate_outcomes(outcomes: Outcomes, days: int) -> Outcomes:
    """Return the outcomes as they would be with this horizon."""
    has_ended = np.where(outcomes.is_case, outcomes.follow_up_days <= days, outcomes.follow_up_days < days)
    label = np.where(has_ended, outcomes.label, NONE)
    return Outcomes(
        label=label,
        follow_up_days=np.minimum(outcomes.follow_up_days, days),
        schema=replace(outcomes.schema, horizon_days=days),
    )


def _tabulate_predictions(cohort: Cohort, fold: Fold, result: SplitResult, validation: str) -> pd.DataFrame:
    test, outcomes = fold.test, cohort.outcomes
    frame = pd.DataFrame(
        {
            "model": result.model,
            "split": result.split,
            "patient_id": cohort.patient_id[test].astype(object),
            "label": np.array(cohort.schema.labels, object)[outcomes.label[test]],
            "weight": fold.weight[test].astype(float),
            **{name: values.astype(float) for name, values in result.predictions.items()},
            "threshold": float(result.threshold),
        }
    )
    if outcomes.horizon_days is None:
        return frame.drop(columns=frame.filter(regex="^risk_year_").columns)
    by_year = {}
    for year in list_years(frame):
        truncated = _truncate_outcomes(outcomes, DAYS_PER_YEAR * year)
        weights = fit_test_censoring_model(cohort, test, validation).compute_weights(truncated)
        by_year[f"case_year_{year}"] = truncated.is_case[test].astype(float)
        by_year[f"weight_year_{year}"] = weights[test].astype(float)
    return pd.concat([frame, pd.DataFrame(by_year, index=frame.index)], axis="columns")


def _tabulate_assignments(patient_id: np.ndarray, folds: list[Fold], in_pool: np.ndarray) -> pd.DataFrame:
    parts = [(split, part, getattr(fold, part)) for split, fold in enumerate(folds) for part in PARTS]
    return pd.concat(
        pd.DataFrame(
            {"patient_id": patient_id[rows].astype(object), "split": split, "part": part, "in_pool": in_pool[rows]}
        )
        for split, part, rows in parts
        if len(rows)
    )


def _tabulate_summary(samples_by_model: dict[str, MetricSamples]) -> pd.DataFrame:
    rows = []
    for model, samples in samples_by_model.items():
        row = {"model": model, "splits": len(samples.by_split)}
        for name, (mean, sd, low, high) in compute_estimates(samples).iterrows():
            row |= {name: mean, f"{name}_sd": sd, f"{name}_low": low, f"{name}_high": high}
        rows.append(row)
    return pd.DataFrame(rows)


def _estimate_differences(samples: Any, reference_samples: Any) -> pd.DataFrame:
    return compute_estimates(samples - reference_samples, is_difference=True).loc[COMPARED_METRICS]


def _tabulate_differences(samples_by_model: dict[str, MetricSamples]) -> pd.DataFrame:
    rows = [
        (model, reference, *estimate)
        for model, reference in permutations(samples_by_model, 2)
        for estimate in _estimate_differences(samples_by_model[model], samples_by_model[reference]).itertuples()
    ]
    return pd.DataFrame(rows, columns=["model", "reference", "metric", "difference", "sd", "low", "high"])


def _describe_censoring(cohort: Cohort, folds: list[Fold], validation: str) -> dict[str, Any] | None:
    if not any(cohort.outcomes.is_censored[fold.test].any() for fold in folds):
        return None
    effective_size = np.mean([compute_effective_size(fold.weight[fold.test]) for fold in folds])
    return {
        "uses_history": fit_test_censoring_model(cohort, folds[0].test, validation).hazards is not None,
        "test_size": round(np.mean([len(fold.test) for fold in folds])),
        "effective_test_size": int(round(effective_size, -1)),  # rounded, or it could reveal a small censored count
    }


def _describe_cohort(cohort: Cohort) -> dict[str, Any]:
    names = ("name", "study", "fingerprint", "retrospective", "simulated", "true_risk_auroc")
    sizes = {"patients": len(cohort.patient_id), "horizon_days": cohort.outcomes.horizon_days}
    limits = {
        "warnings": cohort.ingestion_report.warnings if isinstance(cohort, PreparedCohort) else [],
        "empty_outcomes": [
            name for label, name in enumerate(cohort.schema.outcomes, 1) if label not in cohort.outcomes.label
        ],
    }
    return {name: getattr(cohort, name) for name in names} | sizes | limits


def _list_versions() -> dict[str, str]:
    installed = {
        name: distribution.version for name in _RECORDED_LIBRARIES.split() for distribution in distributions(name=name)
    }
    return {"python": platform.python_version(), **installed}
