"""The tables that are stored twice: exact under private/, and masked beside the report."""

import re

import numpy as np
import pandas as pd

from mehpan_ray import run_layout
from mehpan_ray.evaluation.metrics import is_case, list_years
from mehpan_ray.evaluation.privacy import MIN_CELL_SIZE, suppress_flow_counts
from mehpan_ray.evaluation.results import read_parquet
from mehpan_ray.output import OutputDirectory

# Ratios of the confusion matrix's cells, from which the cells follow.
_THRESHOLD_METRICS = ["precision", "recall", "f1", "balanced_accuracy"]


def write_shared_table(output: OutputDirectory, name: str, table: pd.DataFrame, outcomes: tuple[str, ...]) -> None:
    """Write both copies of `name`. `summary` and `splits` need private/predictions.parquet to be written first."""
    output.write_parquet(run_layout.get_table_name(name, is_private=True), table)
    if name in ("summary", "splits"):
        masked = _mask_metrics(table, read_parquet(output, run_layout.PREDICTIONS_TABLE), outcomes)
    else:
        masked = {"flow": mask_flow, "accounting": _mask_accounting}[name](table)
    output.write_parquet(run_layout.get_table_name(name), masked)


def migrate_shared_tables(output: OutputDirectory, outcomes: tuple[str, ...]) -> None:
    """Results format 1 had only exact tables, outside private/."""
    for name in ("flow", "accounting", "summary", "splits"):
        if output.has_file(run_layout.get_table_name(name)) and not output.has_file(
            run_layout.get_table_name(name, is_private=True)
        ):
            write_shared_table(output, name, read_parquet(output, run_layout.get_table_name(name)), outcomes)


def mask_flow(flow: pd.DataFrame) -> pd.DataFrame:
    patients = flow["patients"].astype("Int64").mask(suppress_flow_counts(flow["patients"].to_numpy()))
    return flow.assign(step=flow["step"].map(_truncate_dates), patients=patients)


def count_patients(predictions: pd.DataFrame, selected: pd.Series | np.ndarray) -> int:
    return predictions.loc[selected, "patient_id"].nunique()


def get_reportable_years(predictions: pd.DataFrame) -> list[int]:
    counts = {
        year: count_patients(predictions, predictions[f"case_year_{year}"] == 1) for year in list_years(predictions)
    }
    return [year for year, count in counts.items() if count >= MIN_CELL_SIZE]


def get_reportable_outcomes(predictions: pd.DataFrame, outcomes: tuple[str, ...]) -> list[str]:
    return [name for name in outcomes if count_patients(predictions, predictions["label"] == name) >= MIN_CELL_SIZE]


def _truncate_dates(text: str) -> str:
    """Keep only the year: the end of the data is the date of one patient's last record."""
    return re.sub(r"\b(\d{4})-\d\d-\d\d\b", r"\1", text)


def _mask_accounting(accounting: pd.DataFrame) -> pd.DataFrame:
    """Round every count, because sums link the rows to each other and to the flow."""
    row_counts = accounting["rows"].astype("Int64")
    rounded = row_counts.round(-1).mask(row_counts.between(1, MIN_CELL_SIZE - 1))
    return accounting.assign(fate=accounting["fate"].map(_truncate_dates), rows=rounded)


def _mask_metrics(table: pd.DataFrame, predictions: pd.DataFrame, outcomes: tuple[str, ...]) -> pd.DataFrame:
    """Blank the metrics that the report omits, and a split's threshold metrics if they imply a count of 1 to 9."""
    rare_outcomes = set(outcomes) - set(get_reportable_outcomes(predictions, outcomes))
    rare_years = set(list_years(predictions)) - set(get_reportable_years(predictions))
    metrics = [f"auroc_{name}" for name in rare_outcomes] + (["auroc_which"] if rare_outcomes else [])
    metrics += [f"{metric}_year_{year}" for year in rare_years for metric in ("auroc", "brier")]
    columns = {metric + suffix for metric in metrics for suffix in ("", "_sd", "_low", "_high")}
    masked = table.assign(**dict.fromkeys(columns & set(table.columns), np.nan))
    if "split" in table.columns:
        uncensored = predictions[predictions["weight"] > 0]
        cells = uncensored.groupby(
            ["model", "split", is_case(uncensored), uncensored["probability"] >= uncensored["threshold"]]
        ).size()
        small_splits = cells[cells < MIN_CELL_SIZE].index.droplevel([2, 3])
        masked.loc[pd.MultiIndex.from_frame(table[["model", "split"]]).isin(small_splits), _THRESHOLD_METRICS] = np.nan
    return masked
