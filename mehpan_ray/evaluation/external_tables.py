"""The tables and sentences that only the results of `validate` have, for the terminal and the report."""

import math
from typing import Any

import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from mehpan_ray import run_layout
from mehpan_ray.evaluation.case_mix import COHORT_ROLES
from mehpan_ray.evaluation.results import Results, read_parquet
from mehpan_ray.evaluation.table import MASKED_CELL, Cell, format_estimate
from mehpan_ray.formatting import MISSING_TEXT, format_decimals, format_number, format_percent

NOTABLE_DIFFERENCE = 0.2  # of a standardized difference: Cohen's small effect
_METRIC_TITLES = {
    "auroc": "AUROC",
    "calibration_slope": "Calibration slope",
    "calibration_intercept": "Calibration intercept",
    "brier": "Brier",
}


def build_external_tables(results: Results) -> dict[str, pd.DataFrame]:
    """Return tables of `Cell`s by name; none for a sweep, or for a validation by an earlier release."""
    if not results.files.has_file(run_layout.CASE_MIX_TABLE):
        return {}
    tables = {"side_by_side": _build_performance_table(results), "case_mix": _build_case_mix_table(results)}
    if recalibration := results.run["recalibration"]:
        rows = {
            results.get_title(model): [Cell(format_decimals(update[name], 3)) for name in ("slope", "intercept")]
            for model, update in recalibration["models"].items()
        }
        tables["recalibration"] = pd.DataFrame.from_dict(rows, orient="index", columns=["Slope", "Intercept"])
    return tables


def show_external_tables(results: Results, console: Console) -> None:
    """Print the case mix, and the performance of the reference model."""
    tables = {
        "Case mix: mean (SD), or proportion": _build_case_mix_table(results),
        f"{results.reference}: estimate (95% interval)": _compare_performance(results, results.reference),
    }
    for title, cells in tables.items():
        table = Table("", box=box.SIMPLE_HEAD, show_edge=False, header_style="bold")
        for heading in cells.columns:
            table.add_column(heading.replace("Standardized", "Std."), justify="right")
        for name, *row in cells.itertuples():
            table.add_row(Text(name), *(Text(str(cell), style="bold" if cell.is_significant else "") for cell in row))
        console.print(Text(f"\n{title}", style="bold"), table)


def _build_performance_table(results: Results) -> pd.DataFrame:
    rows = {
        f"{results.get_title(model)}: {role.lower()}": cells
        for model in results.models
        for role, cells in _compare_performance(results, model).items()
    }
    return pd.DataFrame(rows).T


def _compare_performance(results: Results, model: str) -> pd.DataFrame:
    summaries = read_parquet(results.files, run_layout.DEVELOPMENT_SUMMARY_TABLE), results.summary
    columns = {}
    for role, summary in zip(COHORT_ROLES, summaries, strict=True):
        row = summary.set_index("model").reindex([model]).iloc[0]
        columns[role.capitalize()] = {
            title: format_estimate(
                *(float(row.get(metric + suffix, math.nan)) for suffix in ("", "_low", "_high")),
                min_decimals=2 if metric.startswith("calibration") else 3,
            )
            for metric, title in _METRIC_TITLES.items()
        }
    return pd.DataFrame(columns)


def _build_case_mix_table(results: Results) -> pd.DataFrame:
    patient_counts = results.run["case_mix"]["patients"]
    rows = {"Patients": [*(Cell(f"{patient_counts[role]:,}") for role in COHORT_ROLES), Cell("")]}
    for row in read_parquet(results.files, run_layout.CASE_MIX_TABLE).to_dict("records"):
        cells = [_format_characteristic(row, role) for role in COHORT_ROLES]
        difference = row["standardized_difference"]
        text = format_decimals(difference, 2, is_signed=True)
        difference_cell = Cell(text, is_significant=abs(difference) >= NOTABLE_DIFFERENCE)
        rows[row["characteristic"]] = [*cells, MASKED_CELL if MASKED_CELL in cells else difference_cell]
    return pd.DataFrame.from_dict(
        rows, orient="index", columns=["Development", "Validation", "Standardized difference"]
    )


def _format_characteristic(row: dict[str, Any], role: str) -> Cell:
    mean, sd = row[f"{role}_mean"], row[f"{role}_sd"]
    if row[f"{role}_is_masked"]:
        return MASKED_CELL
    if math.isnan(mean):
        return Cell(MISSING_TEXT)
    if row["unit"] == "proportion":
        return Cell(format_percent(mean))
    format_value = format_percent if row["unit"] == "risk" else format_number
    return Cell(format_value(mean), format_value(sd))
