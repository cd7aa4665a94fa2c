"""The report's tables by group, and the forest plot of --split-by. groups.html.j2 shows them."""

import math

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator
from scipy.special import ndtri

from mehpan_ray.evaluation.group_metrics import ESTIMATE_SCALES, EstimateScale
from mehpan_ray.evaluation.recommendation import list_selected_models
from mehpan_ray.evaluation.report.drawing import (
    HIGHER_RISK_COLOR,
    MUTED_COLOR,
    TEXT_COLOR,
    create_figure,
    label_rows,
    render_svg,
)
from mehpan_ray.evaluation.results import Results
from mehpan_ray.evaluation.subgroups import (
    Group,
    evaluate_subgroups,
    evaluate_test_groups,
    find_miscalibrated_groups,
    summarize_groups,
)
from mehpan_ray.evaluation.table import MASKED_CELL, Cell

_NORMAL_QUANTILE = ndtri(0.975)
_MAX_LABEL_LENGTH = 30


def _format_estimate(scale: EstimateScale, value: float, low: float, high: float) -> Cell:
    is_defined = math.isfinite(value + low + high)
    return Cell(scale.format_value(value), scale.format_interval(low, high)) if is_defined else Cell("n/a")


def _get_limits(group: Group, name: str) -> tuple[float, float, float]:
    value, standard_error = getattr(group.metrics, name)
    return value, value - _NORMAL_QUANTILE * standard_error, value + _NORMAL_QUANTILE * standard_error


def build_group_tables(results: Results) -> dict[str, pd.DataFrame]:
    """Return the tables that groups.html.j2 shows. Some may be empty."""
    test_groups, subgroups = evaluate_test_groups(results), evaluate_subgroups(results)
    miscalibrated = find_miscalibrated_groups([*test_groups, *subgroups])

    def build_row(group: Group) -> dict[str, Cell]:
        counts = {"Patients": group.patient_count, "Cases": group.case_count}
        row = {title: MASKED_CELL if count is None else Cell(f"{count:,}") for title, count in counts.items()}
        for name, scale in ESTIMATE_SCALES.items():
            row[scale.title] = (
                MASKED_CELL if group.has_small_class else _format_estimate(scale, *_get_limits(group, name))
            )
        return row | {"Risks": Cell(miscalibrated.get(group, "").partition(",")[0], is_significant=True)}

    def build_table(rows: dict[str, dict[str, Cell]]) -> pd.DataFrame:
        table = pd.DataFrame.from_dict(rows, orient="index")
        return (
            table if any(row["Risks"].text for row in rows.values()) else table.drop(columns="Risks", errors="ignore")
        )

    test_rows = {group.name: build_row(group) for group in test_groups}
    if len(set(models := list_selected_models(results))) > 1:
        for name, model in zip(results.run["settings"].get("test_groups", []), models, strict=False):
            test_rows.get(name, {})["Model"] = Cell(results.get_title(model))
    return {
        "test_groups": build_table(test_rows),
        "random_effects": _build_summary_table(test_groups),
        "study_subgroups": build_table({f"{group.column}: {group.name}": build_row(group) for group in subgroups}),
        "recommendation": _build_recommendation_table(results),
    }


def _build_summary_table(groups: list[Group]) -> pd.DataFrame:
    rows = {}
    for name, summary in summarize_groups(groups).items():
        scale, limits = ESTIMATE_SCALES[name], (summary.prediction_low, summary.prediction_high)
        p_value = summary.heterogeneity_p_value
        rows[scale.title] = {
            "Mean": _format_estimate(scale, summary.mean, summary.low, summary.high),
            "95% prediction interval": Cell("n/a" if math.isnan(limits[0]) else scale.format_interval(*limits)),
            "τ": Cell(f"{math.sqrt(summary.between_variance):.2f}"),
            "I²": Cell(f"{summary.heterogeneity_fraction:.0%}"),
            "p of Cochran's Q": Cell("<0.001" if p_value < 0.001 else f"{p_value:.3f}"),
        }
    return pd.DataFrame.from_dict(rows, orient="index")


def _build_recommendation_table(results: Results) -> pd.DataFrame:
    rows = {
        results.get_title(model): {
            "AUROC": Cell(f"{score['auroc']:.3f}"),
            "Less the best": Cell(f"{score['difference']:z.4f}"),
            "Standard error": Cell(f"{score['standard_error']:.4f}"),
        }
        for model, score in results.run.get("recommendation", {}).get("scores", {}).items()
    }
    return pd.DataFrame.from_dict(rows, orient="index")


@render_svg
def draw_forest(results: Results) -> Figure:
    """`results` must be of a run with --split-by."""
    groups = evaluate_test_groups(results)
    summaries, summary_row = summarize_groups(groups), len(groups)
    figure = create_figure(1.3 + 0.27 * (len(groups) + 1), results.marks)
    panels = figure.subplots(1, len(ESTIMATE_SCALES), sharey=True)
    for axes, (name, scale) in zip(panels, ESTIMATE_SCALES.items(), strict=True):
        values, lows, highs = scale.transform(np.transpose([_get_limits(group, name) for group in groups]))
        axes.hlines(range(len(groups)), lows, highs, color=TEXT_COLOR, linewidth=1)
        axes.plot(values, range(len(groups)), "s", color=TEXT_COLOR)
        if summary := summaries.get(name):
            limits = scale.transform([summary.prediction_low, summary.prediction_high])
            axes.plot(limits, [summary_row] * 2, color=HIGHER_RISK_COLOR, linewidth=1, marker="|")
            corners = scale.transform([summary.low, summary.mean, summary.high, summary.mean])
            axes.fill(corners, summary_row + np.array([0, 0.3, 0, -0.3]), color=HIGHER_RISK_COLOR)
        if scale.ideal_value is not None:
            axes.axvline(scale.ideal_value, color=MUTED_COLOR, linestyle="--", linewidth=1)
        if scale.transform is np.exp and np.nanmax(highs) > 4 * np.nanmin(lows):
            axes.set_xscale("log")
            axes.xaxis.set(major_locator=LogLocator(2), minor_locator=NullLocator(), major_formatter="{x:g}")
        axes.set_title(scale.title)
        label_rows(axes, [*(group.name[:_MAX_LABEL_LENGTH] for group in groups), "Random effects"])
    return figure
