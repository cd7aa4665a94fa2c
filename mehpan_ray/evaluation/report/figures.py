"""The report's figures."""

import textwrap
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import is_color_like
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator

from mehpan_ray.data.schema import MEASUREMENTS
from mehpan_ray.evaluation.curves import compute_calibration_curve, compute_risk_histogram, compute_threshold_curves
from mehpan_ray.evaluation.report.code_titles import find_code_titles
from mehpan_ray.evaluation.report.drawing import (
    HIGHER_RISK_COLOR,
    LINE_COLOR,
    LOWER_RISK_COLOR,
    MUTED_COLOR,
    create_figure,
    label_rows,
    render_svg,
)
from mehpan_ray.evaluation.report.participants import FlowStep, format_label
from mehpan_ray.evaluation.results import Results
from mehpan_ray.evaluation.table import METRIC_TITLES, Cell
from mehpan_ray.formatting import format_percent

_GUIDE_STYLE: dict[str, Any] = {"color": MUTED_COLOR, "linewidth": 0.8, "linestyle": (0, (4, 3)), "zorder": 1}
_BOX_STYLE: dict[str, Any] = {"facecolor": "#eef3f9", "edgecolor": LINE_COLOR, "zorder": 2}
_USER_MODEL_COLORS = "#5a8f29", "#a6366f", "#00707a", "#b8a400", "#6d4c9f", "#7a2e1d"
_MAX_MARKED_POINTS = 15
_MAX_SHOWN_CODES = 25
_MAX_LABEL_LENGTH = 56
_LEGEND_COLUMN_COUNT = 4


def _get_line_style(results: Results, model: str) -> dict[str, Any]:
    color = results.get_model_metadata(model)["color"]
    if not is_color_like(color):
        uncolored = [name for name in results.models if not is_color_like(results.get_model_metadata(name)["color"])]
        index = uncolored.index(model) if model in uncolored else len(uncolored)
        color = _USER_MODEL_COLORS[index % len(_USER_MODEL_COLORS)]
    return {"color": color, "label": results.get_title(model)}


def _get_legend_height(model_count: int) -> float:
    return 0.2 * (model_count // _LEGEND_COLUMN_COUNT)


def _create_two_panels(results: Results, height: float = 4.0) -> tuple[Figure, Axes, Axes]:
    figure = create_figure(height + _get_legend_height(len(results.models)), results.marks)
    left, right = figure.subplots(1, 2)
    return figure, left, right


def _add_legend(figure: Figure, axes: Axes) -> Figure:
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower left", ncols=_LEGEND_COLUMN_COUNT)
    return figure


@render_svg
def draw_discrimination(results: Results, groups: dict[str, pd.DataFrame]) -> Figure:
    figure, roc, precision = _create_two_panels(results)
    for model, grouped in groups.items():
        curves, marker = compute_threshold_curves(grouped), "o" if len(grouped) < _MAX_MARKED_POINTS else ""
        roc.plot(
            [*curves["false_positive_rate"], 0],
            [*curves["recall"], 0],
            marker=marker,
            **_get_line_style(results, model),
        )
        precision.plot(curves["recall"], curves["precision"], marker=marker, **_get_line_style(results, model))
    roc.plot([0, 1], [0, 1], **_GUIDE_STYLE)
    precision.axhline(curves["precision"].iloc[0], **_GUIDE_STYLE)
    roc.set(title="ROC", xlabel="1 \N{MINUS SIGN} specificity", ylabel="Sensitivity (recall)", xlim=(0, 1), ylim=(0, 1))
    precision.set(title="Precision and recall", xlabel="Recall", ylabel="Precision", xlim=(0, 1))
    precision.set_ylim(0, min(1, 1.15 * precision.dataLim.ymax))
    return _add_legend(figure, roc)


@render_svg
def draw_calibration(results: Results, groups: dict[str, pd.DataFrame]) -> Figure:
    """The reference model, or else the first of `groups`, gets intervals and a histogram, and sets the axes."""
    figure = create_figure(4.7 + _get_legend_height(len(groups)), results.marks)
    panels = figure.subplot_mosaic([["calibration", "decision"], ["histogram", "decision"]], height_ratios=[4, 1])
    main_model = results.reference if results.reference in groups else next(iter(groups))
    for model, grouped in groups.items():
        deciles, style = compute_calibration_curve(grouped), _get_line_style(results, model)
        if model == main_model:
            panels["calibration"].vlines(deciles["expected"], deciles["low"], deciles["high"], style["color"], zorder=4)
            top = min(1, 1.08 * deciles[["expected", "high"]].max(axis=None))
            panels["histogram"].stairs(*compute_risk_histogram(grouped), fill=True, color=style["color"], alpha=0.7)
        emphasis = {"zorder": 4} if model == main_model else {"alpha": 0.45, "linewidth": 1, "markersize": 3}
        panels["calibration"].plot(deciles["expected"], deciles["observed"], marker="o", **style, **emphasis)
    panels["calibration"].plot([0, 1], [0, 1], **_GUIDE_STYLE)
    panels["calibration"].set(title="Calibration", ylabel="Observed risk", xlim=(0, top), ylim=(0, top))
    panels["histogram"].set(xlabel="Predicted risk", ylabel="Patients", xlim=(0, top), yticks=[])
    _draw_decision_curves(panels["decision"], results, groups)
    for axis in (*(axes.xaxis for axes in panels.values()), panels["calibration"].yaxis):
        axis.set_major_formatter(lambda risk, _: f"{100 * risk:g}%")
    panels["calibration"].tick_params(labelbottom=False)
    return _add_legend(figure, panels["decision"])


def _draw_decision_curves(axes: Axes, results: Results, groups: dict[str, pd.DataFrame]) -> None:
    for model, grouped in groups.items():
        curves = compute_threshold_curves(grouped)
        marker = "o" if len(grouped) < _MAX_MARKED_POINTS else ""
        axes.plot(curves["net_benefit"], marker=marker, **_get_line_style(results, model))
    rate, threshold = curves["precision"].iloc[0], np.linspace(0, min(0.8, 1.1 * axes.dataLim.xmax), 200)
    axes.plot(threshold, rate - (1 - rate) * threshold / (1 - threshold), **_GUIDE_STYLE)
    axes.axhline(0, color=MUTED_COLOR, linewidth=0.8, zorder=1)
    axes.set(title="Decision curve", xlabel="Threshold risk", ylabel="Net benefit")
    axes.set(xlim=(0, threshold[-1]), ylim=(-0.15 * rate, 1.05 * rate))


@render_svg
def draw_splits(results: Results) -> Figure:
    figure = create_figure(1.1 + 0.36 * len(results.models), results.marks)
    panels = figure.subplots(1, 3, sharey=True)
    has_several_splits = results.run["settings"]["splits"] > 1
    mean_offset = 0.18 if has_several_splits else 0
    for axes, metric in zip(panels, ("auroc", "auprc", "f1"), strict=True):
        for row, summary in enumerate(results.summary.to_dict("records")):
            values = results.splits.loc[results.splits["model"] == summary["model"], metric]
            color = _get_line_style(results, summary["model"])["color"]
            if has_several_splits:
                axes.plot(values, row + np.linspace(-0.3, -0.05, len(values)), "o", color=color, alpha=0.55, mew=0)
            axes.hlines(row + mean_offset, summary[f"{metric}_low"], summary[f"{metric}_high"], color)
            axes.plot(summary[metric], row + mean_offset, "D", color=color)
        axes.set_title(METRIC_TITLES[metric])
        axes.locator_params("x", nbins=5)
        label_rows(axes, [results.get_title(model) for model in results.models])
    return figure


@render_svg
def draw_onset(results: Results, years: list[int]) -> Figure:
    figure, *panels = _create_two_panels(results, 3.4)
    summary = results.summary.set_index("model").dropna(subset=f"brier_year_{years[-1]}")
    for axes, metric in zip(panels, ("auroc", "brier"), strict=True):
        for model, row in summary.iterrows():
            mean, low, high = ([row[f"{metric}_year_{year}{end}"] for year in years] for end in ("", "_low", "_high"))
            axes.plot(years, mean, marker="o", **_get_line_style(results, model))
            axes.fill_between(years, low, high, color=_get_line_style(results, model)["color"], alpha=0.12, linewidth=0)
        axes.set(title=f"Time-dependent {METRIC_TITLES[metric]}", xlabel="Years after the index date")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return _add_legend(figure, panels[0])


@render_svg
def draw_search(results: Results, trials: pd.DataFrame) -> Figure:
    importances = pd.DataFrame(results.run.get("importance") or {})
    importances = importances.loc[importances.max(axis="columns").sort_values(ascending=False).index]
    figure = create_figure(max(3.4, 1.4 + 0.2 * len(importances)), results.marks)
    history, *importance_panels = figure.subplots(1, 1 if importances.empty else 2, squeeze=False)[0]
    for model, model_trials in trials.sort_values("trial").groupby("model", sort=False):
        complete, color = model_trials["state"] == "complete", _get_line_style(results, model)["color"]
        history.step(
            model_trials["trial"] + 1,
            model_trials["score"].where(complete).cummin().ffill(),
            where="post",
            **_get_line_style(results, model),
        )
        faces = np.where(complete, color, "white")
        history.scatter(
            model_trials["trial"] + 1, model_trials["score"], 14, facecolors=faces, edgecolors=color, alpha=0.6
        )
    best, upper_score = trials["score"].min(), trials["score"].quantile(0.9)
    history.set_ylim(top=min(history.get_ylim()[1], best + 1.5 * (upper_score - best) + 0.005))
    history.set_ylim(bottom=best - 0.05 * (history.get_ylim()[1] - best))
    history.set(title="Search history", xlabel="Trial", ylabel="Validation log loss")
    history.xaxis.set_major_locator(MaxNLocator(integer=True))
    for importance in importance_panels:
        importance.hlines(range(len(importances)), 0, importances.max(axis="columns"), LINE_COLOR)
        for model in importances:
            importance.plot(
                importances[model], range(len(importances)), "o", markersize=6, **_get_line_style(results, model)
            )
        importance.set(title="Parameter importance", xlabel="Fraction", xlim=(0, None))
        label_rows(importance, importances.index.tolist())
    return _add_legend(figure, history)


@render_svg
def draw_codes(results: Results) -> Figure:
    """Draw a panel for each input that moves a score, on one scale."""
    codes = results.codes[results.codes["contribution"] != 0]
    if "title" not in codes:  # results formats 1 and 2
        codes = codes.assign(title=find_code_titles(codes["table"], codes["code"]), comparison="")
    codes = codes.head(_MAX_SHOWN_CODES)
    tables = dict(list(codes.groupby("table", sort=False)))
    figure = create_figure(0.7 + 0.4 * len(tables) + 0.2 * len(codes), results.marks)
    row_counts = [len(rows) + 0.2 for rows in tables.values()]
    panels = figure.subplots(len(tables), squeeze=False, sharex=True, height_ratios=row_counts)[:, 0]
    for axes, (table, rows) in zip(panels, tables.items(), strict=True):
        colors = np.where(rows["contribution"] > 0, HIGHER_RISK_COLOR, LOWER_RISK_COLOR)
        axes.barh(range(len(rows)), rows["contribution"], 0.65, color=colors)
        axes.axvline(0, color=MUTED_COLOR, linewidth=0.8)
        axes.set_title(format_label(table))
        label_rows(axes, [_format_code_label(row) for row in rows.itertuples()])
    panels[-1].set_xlabel("Mean contribution to the log odds")
    return figure


def _format_code_label(row: Any) -> str:
    if row.comparison:
        return f"{_truncate_text(row.title or row.code)}: {row.comparison}"
    name = f"{row.title or row.code} measured" if row.table == MEASUREMENTS.name else f"{row.code} {row.title}"
    return f"{_truncate_text(name.strip())}  ({format_percent(row.share)})"


def _truncate_text(text: str) -> str:
    return text if len(text) <= _MAX_LABEL_LENGTH else f"{text[: _MAX_LABEL_LENGTH - 1]}…"


@render_svg
def draw_flow(results: Results, steps: list[FlowStep], label_counts: dict[str, Cell]) -> Figure:
    figure = create_figure(0.3 + 0.55 * (len(steps) + 1.5), results.marks)
    axes = figure.subplots()
    axes.set(xlim=(0, 1), ylim=(len(steps) + 0.95, -0.35))
    axes.set_axis_off()

    def draw_box(x: float, y: float, width: float, description: str, count: str) -> None:
        axes.add_patch(Rectangle((x - width / 2, y - 0.26), width, 0.52, **_BOX_STYLE))
        axes.text(x - width / 2 + 0.012, y, description, va="center")
        axes.text(x + width / 2 - 0.012, y, count, ha="right", va="center", weight="bold")

    fork, centers = len(steps) - 0.45, np.linspace(0, 1, 2 * len(label_counts) + 1)[1::2]
    axes.vlines(
        [0.5, *centers],
        [0, *[fork] * len(centers)],
        [fork, *[fork + 0.6] * len(centers)],
        MUTED_COLOR,
        lw=0.8,
        zorder=1,
    )
    axes.hlines(fork, centers[0], centers[-1], MUTED_COLOR, lw=0.8)
    for row, (description, left, removed) in enumerate(steps):
        draw_box(0.5, row, 0.48, description, left)
        if removed:
            axes.hlines(row - 0.5, 0.5, 0.77, MUTED_COLOR, lw=0.8)
            axes.text(0.778, row - 0.5, f"{removed} removed", va="center")
    for x, (label, count) in zip(centers, label_counts.items(), strict=True):
        width = min(0.22, 0.94 / len(label_counts))
        axes.add_patch(Rectangle((x - width / 2, fork + 0.29), width, 1.0, **_BOX_STYLE))
        name = textwrap.fill(format_label(label), int(150 * width), max_lines=3, placeholder="…")
        axes.text(x, fork + 0.65, name, ha="center", va="center", size=min(9.5, 85 * width))
        axes.text(x, fork + 1.12, count.text, ha="center", va="center", weight="bold")
    return figure
