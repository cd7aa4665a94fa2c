"""The report's tables, each a DataFrame of `Cell`s."""

from dataclasses import replace

import numpy as np
import pandas as pd

from mehpan_ray.evaluation.comparisons import Interval
from mehpan_ray.evaluation.external_tables import build_external_tables
from mehpan_ray.evaluation.intervals import compute_estimates, compute_metric_samples
from mehpan_ray.evaluation.metrics import MetricValues, compute_binary_scores, compute_calibration, is_case
from mehpan_ray.evaluation.privacy import MIN_CELL_SIZE
from mehpan_ray.evaluation.report.groups import build_group_tables
from mehpan_ray.evaluation.report.participants import assign_subgroups, build_characteristics, format_label
from mehpan_ray.evaluation.results import Results
from mehpan_ray.evaluation.sharing import count_patients, get_reportable_outcomes
from mehpan_ray.evaluation.table import (
    MASKED_CELL,
    METRIC_TITLES,
    Cell,
    build_main_table,
    build_metric_table,
    build_operating_table,
    format_estimate,
)
from mehpan_ray.formatting import format_decimals
from mehpan_ray.models.registry import SHIPPED_SPECS

_CALIBRATION_TITLES = {"calibration_slope": "Calibration slope", "calibration_intercept": "Calibration intercept"}
_SUBGROUP_TITLES = {
    name: METRIC_TITLES[name] for name in ("auroc", "precision", "recall", "brier")
} | _CALIBRATION_TITLES


def build_tables(results: Results) -> dict[str, pd.DataFrame]:
    """Return the tables that have rows and columns, by name."""
    tables_by_model = {
        "main": build_main_table(results),
        "operating_point": build_operating_table(results),
        "differences": _build_difference_table(results),
        "calibration": build_metric_table(results, _CALIBRATION_TITLES, min_decimals=2),
        "outcomes": _build_outcome_table(results),
        "parameters": _build_parameter_table(results),
    }
    tables = {
        **{name: table.rename(index=results.get_title) for name, table in tables_by_model.items()},
        **build_group_tables(results),
        **build_external_tables(results),
        "subgroups": _build_subgroup_table(results),
        "characteristics": build_characteristics(results.cohort, results.schema),
        "paper": _build_paper_table() if results.has_default_outcomes else pd.DataFrame(),
    }
    return {name: table for name, table in tables.items() if not table.empty}


def _build_difference_table(results: Results) -> pd.DataFrame:
    rows: dict[str, dict[str, Cell]] = {}
    for row in results.differences[results.differences["reference"] == results.reference].itertuples():
        limits = results.verdict["auroc_differences"][row.model]
        is_clear = row.metric == "auroc" and None not in limits.values() and Interval(**limits).excludes(0)
        cell = replace(format_estimate(row.difference, row.low, row.high, is_signed=True), is_significant=is_clear)
        rows.setdefault(row.model, {})[METRIC_TITLES[row.metric]] = cell
    return pd.DataFrame.from_dict(rows, orient="index")


def _build_outcome_table(results: Results) -> pd.DataFrame:
    outcomes = results.schema.outcomes
    if len(outcomes) == 1:
        return pd.DataFrame()
    reportable = get_reportable_outcomes(results.predictions, outcomes)
    titles = {f"auroc_{name}": format_label(name) for name in reportable}
    if len(reportable) == len(outcomes):
        titles["auroc_which"] = "One outcome against another"
    return build_metric_table(results, titles)


def _compute_subgroup_scores(test: pd.DataFrame, counts: np.ndarray) -> MetricValues:
    arrays = is_case(test), test["probability"].to_numpy(), counts * test["weight"].to_numpy()
    return compute_binary_scores(*arrays, test["threshold"].iloc[0]) | compute_calibration(*arrays)


def _build_subgroup_table(results: Results) -> pd.DataFrame:
    predictions = results.predictions[results.predictions["model"] == results.reference]
    cohort_rows = pd.Index(results.cohort["patient_id"]).get_indexer(predictions["patient_id"])
    rows = {}
    for name, categories in assign_subgroups(results.cohort).items():
        for category, members in predictions.groupby(categories.array[cohort_rows], observed=True):
            cells = [MASKED_CELL] * len(_SUBGROUP_TITLES)
            masks = is_case(members), members["label"] == "none"
            if min(count_patients(members, mask) for mask in masks) >= MIN_CELL_SIZE:
                samples = compute_metric_samples(
                    members, _compute_subgroup_scores, results.run["test_ratio"], predictions
                )
                estimates = compute_estimates(samples)[["mean", "low", "high"]]
                cells = [
                    format_estimate(*estimates.loc[metric], min_decimals=2 if metric in _CALIBRATION_TITLES else 3)
                    for metric in _SUBGROUP_TITLES
                ]
            rows[f"{name}: {category.lower()}"] = cells
    return pd.DataFrame.from_dict(rows, orient="index", columns=list(_SUBGROUP_TITLES.values()))


def _format_parameter(name: str, value: object) -> str:
    return f"{name} {value:{'.3g' if value % 1 else 'g'}}" if isinstance(value, float) else f"{name} {value}"


def _build_parameter_table(results: Results) -> pd.DataFrame:
    rows = {
        model: [Cell(", ".join(_format_parameter(name, value) for name, value in parameters.items()), is_text=True)]
        for model, parameters in results.run["parameters"].items()
        if parameters
    }
    return pd.DataFrame.from_dict(rows, orient="index", columns=["Settings"])


def _build_paper_table() -> pd.DataFrame:
    rows = {spec.title: spec.published_scores for spec in SHIPPED_SPECS.values() if spec.published_scores}
    return pd.DataFrame.from_dict(rows, orient="index").map(lambda value: Cell(format_decimals(value, 3)))
