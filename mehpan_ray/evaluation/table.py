"""The results tables, for the terminal and for the report."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from mehpan_ray.data.schema import SCORE_PREFIX
from mehpan_ray.evaluation.result_warnings import describe_censoring
from mehpan_ray.evaluation.results import Results, load_results
from mehpan_ray.formatting import count_decimals, format_decimals, format_percent
from mehpan_ray.operating_point import OperatingPoint, describe_operating_point

METRIC_TITLES = {
    "precision": "Precision",
    "recall": "Recall",
    "f1": "F1",
    "auroc": "AUROC",
    "balanced_accuracy": "Balanced accuracy",
    "auprc": "AUPRC",
    "brier": "Brier",
    "scaled_brier": "Scaled Brier",
}
OPERATING_TITLES = {
    "flagged": "Flagged",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "ppv": "PPV",
    "npv": "NPV",
}
_TERMINAL_HEADINGS = {
    "Precision": "prec.",
    "Recall": "recall",
    "Balanced accuracy": "bal.acc",
    "Scaled Brier": "scaled",
    "Minutes": "min",
}
_MIN_DECIMALS = 3
_MAX_TERMINAL_WIDTH = 1000
INTERVAL_SEPARATOR = " to "


@dataclass(frozen=True)
class Cell:
    text: str
    detail: str = ""  # an interval or a percentage, shown in parentheses
    is_significant: bool = False
    is_masked: bool = False
    is_text: bool = False  # prose, not a number

    def __str__(self) -> str:
        return f"{self.text} ({self.detail})" if self.detail else self.text


MASKED_CELL = Cell("masked", is_masked=True)


def _count_interval_decimals(width: float, min_decimals: int) -> int:
    """Give an interval's width two significant digits. The rounding discards floating-point error."""
    return count_decimals([round(width, 9)], digits=2, min_decimals=min_decimals)


def _format_cell(values: Iterable[float], decimals: int, *, is_signed: bool = False) -> Cell:
    mean, low, high = values
    limits = [] if pd.isna(low) else [format_decimals(limit, decimals, is_signed=is_signed) for limit in (low, high)]
    return Cell(format_decimals(mean, decimals, is_signed=is_signed), INTERVAL_SEPARATOR.join(limits))


def format_estimate(
    mean: float, low: float, high: float, *, is_signed: bool = False, min_decimals: int = _MIN_DECIMALS
) -> Cell:
    """A signed estimate gets up to two more decimals, if a value would otherwise print as zero."""
    decimals = _count_interval_decimals(high - low, min_decimals)
    if is_signed:
        decimals = min(decimals + 2, count_decimals(np.round([mean, low, high], 9), digits=1, min_decimals=decimals))
    return _format_cell((mean, low, high), decimals, is_signed=is_signed)


def format_column(table: pd.DataFrame, metric: str, min_decimals: int = _MIN_DECIMALS) -> list[Cell]:
    """Format `metric` and its limits, with the same decimals in every row."""
    values = table[[metric, f"{metric}_low", f"{metric}_high"]].astype(float)
    if metric == "brier":  # it is about as small as the outcome is rare
        min_decimals = count_decimals(values[metric], digits=3, min_decimals=min_decimals)
    decimals = _count_interval_decimals((values.iloc[:, 2] - values.iloc[:, 1]).dropna().median(), min_decimals)
    return [_format_cell(row, decimals) for row in values.to_numpy()]


def build_metric_table(results: Results, titles: dict[str, str], min_decimals: int = _MIN_DECIMALS) -> pd.DataFrame:
    """Return a `Cell` for each model and each metric in `titles` that the run has, indexed by model."""
    summary = results.summary
    columns = {title: format_column(summary, name, min_decimals) for name, title in titles.items() if name in summary}
    return pd.DataFrame(columns, results.models)


def build_main_table(results: Results) -> pd.DataFrame:
    table, minutes = build_metric_table(results, METRIC_TITLES), results.summary["minutes"]
    if minutes.isna().all():  # an external validation trains nothing
        return table
    decimals = min(_MIN_DECIMALS, count_decimals([minutes.min()], digits=3))
    return table.assign(Minutes=[Cell(format_decimals(value, decimals)) for value in minutes])


def build_operating_table(results: Results) -> pd.DataFrame:
    metrics = results.operating_metrics
    columns = {"Threshold": [Cell(format_percent(value)) for value in metrics["threshold"]]}
    for name, title in OPERATING_TITLES.items():
        cells = zip(format_column(metrics, name), metrics["is_masked"], strict=True)
        columns[title] = [MASKED_CELL if is_masked else cell for cell, is_masked in cells]
    return pd.DataFrame(columns, metrics["model"].tolist())


def describe_inputs(results: Results, model: str) -> str:
    """List the inputs that `model` had, without the tables in which no patient has an event."""
    metadata = results.get_model_metadata(model)
    names = [name.removeprefix(SCORE_PREFIX) for name in metadata["inputs"] if name not in results.empty_tables]
    if not names:
        return "none"
    return ("size of " if metadata["reference_role"] == "record_size" else "") + ", ".join(names)


def describe_interval_method(results: Results) -> str:
    settings = results.run["settings"]
    if settings["validation"] == "group":
        return f"Mean of {settings['splits']} splits, each testing one {settings['split_by']}, with 95% t intervals"
    if settings["splits"] > 1:
        return f"Mean of {settings['splits']} splits, with 95% intervals corrected for their overlap"
    descriptions = {"temporal": "One split, by index date", "external": "Saved models on another extract"}
    return f"{descriptions.get(settings['validation'], 'One split')}, with 95% bootstrap intervals"


def show_table(output_directory: Path, console: Console) -> None:
    """Print the tables of a run whose report is written, and then its verdict."""
    results = load_results(output_directory)

    def print_line(text: str, style: str = "") -> None:
        console.print(Text(text, style=style), soft_wrap=not console.is_terminal)

    cohort = results.run["cohort"]
    marks = f" ({', '.join(results.marks).upper()})" if results.marks else ""
    print_line(f"\n{cohort['name']}: {cohort['patients']:,} patients{marks}", "bold")
    print_line(f"{describe_interval_method(results)}\n")
    _print_cells(build_main_table(results), console)
    point = OperatingPoint.from_json(results.verdict["operating_point"])
    if point and len(results.operating_metrics):
        print_line(f"At {describe_operating_point(point)}\n")
        _print_cells(build_operating_table(results), console)
    inputs = pd.Series({model: describe_inputs(results, model) for model in results.models})
    for names, models in inputs.groupby(inputs, sort=False):
        print_line(f"Inputs of {', '.join(models.index)}: {names}.")
    if results.has_default_outcomes:
        print_line('Hold bal.acc (balanced accuracy), not AUROC, against the paper\'s "AUC".')
    if censoring := describe_censoring(results):
        print_line(censoring)
    print_line("\nVerdict", "bold")
    for sentence in results.verdict["sentences"]:
        print_line(sentence)
    for caution in results.verdict["cautions"]:
        print_line(caution, "yellow")


def _print_cells(cells: pd.DataFrame, console: Console) -> None:
    """Print every digit, even if the table is wider than `console`."""
    table = Table(box=box.SIMPLE_HEAD, padding=0, show_edge=False, header_style="bold")
    table.add_column("model", no_wrap=True)
    for title in cells.columns:
        table.add_column(_TERMINAL_HEADINGS.get(title, title), justify="right", no_wrap=True)
    for model, *row in cells.itertuples():
        table.add_row(Text(model), *(cell.text for cell in row))
        lows, _, highs = zip(*(cell.detail.partition(INTERVAL_SEPARATOR) for cell in row), strict=True)
        if any(lows):
            table.add_row("  95% low", *lows, style="dim")
            table.add_row("  95% high", *highs, style="dim")
    table.width = console.measure(table, options=console.options.update_width(_MAX_TERMINAL_WIDTH)).maximum
    console.print(table, "", crop=False)
