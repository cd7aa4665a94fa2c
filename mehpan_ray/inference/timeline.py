"""Draws one patient's history, with each input's contribution to the score."""

import numpy as np
import pandas as pd
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure

from mehpan_ray.data.schema import MEASUREMENTS, MEDICATIONS, PROCEDURES, SEX
from mehpan_ray.evaluation.report.drawing import (
    HIGHER_RISK_COLOR,
    LOWER_RISK_COLOR,
    MUTED_COLOR,
    create_figure,
    label_rows,
    render_svg,
)
from mehpan_ray.formatting import format_percent
from mehpan_ray.inference.explainer import STATIC_TABLE

MAX_CODE_ROWS = 20
_MAX_LABEL_LENGTH = 44
_MIN_SPAN = pd.Timedelta(days=365)
_SUFFIXES = {MEDICATIONS.name: " (drug)", PROCEDURES.name: " (procedure)"}
_OPERATORS = {"below": "<", "above": ">"}


def _label_input(event: pd.Series) -> str:
    """A numeric input shows the value of `event`."""
    table, code, title, unit, kind, value = (event[key] for key in ("table", "code", "title", "unit", "kind", "value"))
    if table not in (MEASUREMENTS.name, STATIC_TABLE):
        return _shorten_label(f"{code} {title}".strip()) + _SUFFIXES.get(table, "")
    if np.isnan(value):
        return f"{_shorten_label(title or code)}: {'unknown' if table == STATIC_TABLE else 'no number'}"
    text = ("male" if value else "female") if code == SEX else f"{_OPERATORS.get(kind, '')}{value:.4g} {unit:.16}"
    return f"{_shorten_label(title or code)}: {text.strip()}"


def _shorten_label(label: str) -> str:
    return label if len(label) <= _MAX_LABEL_LENGTH else f"{label[: _MAX_LABEL_LENGTH - 1]}…"


@render_svg
def draw_timeline(patient: pd.Series, events: pd.DataFrame, model_title: str, marks: list[str]) -> Figure:
    """Draw one row for each of the MAX_CODE_ROWS largest contributions, and one for the rest of each table."""
    key = events["table"] + " " + events["code"] + " " + events["unit"]
    latest_events = events.sort_values("value", key=pd.notna, kind="stable").groupby(key).tail(1)  # with a number
    latest_labels = [_label_input(event) for _, event in latest_events.iterrows()]
    labels = key.map(dict(zip(key[latest_events.index], latest_labels, strict=True))).astype("str")
    totals = events["contribution"].groupby(labels).sum()
    top_labels = totals[totals.abs().nlargest(MAX_CODE_ROWS).index].sort_values(ascending=False).index
    labels = labels.where(labels.isin(top_labels), "other " + events["table"].replace(STATIC_TABLE, "inputs"))
    row_labels = [*top_labels, *sorted(set(labels) - set(top_labels))]
    totals = events["contribution"].groupby(labels).sum()[row_labels]

    figure = create_figure(1.6 + 0.24 * max(len(row_labels), 2), marks)
    history_axes, contribution_axes = figure.subplots(1, 2, sharey=True, width_ratios=[5, 2])
    attention = (events["attention"] / events.groupby("table")["attention"].transform("max")).fillna(0.2)
    colors = np.select(
        [events["contribution"] > 0, events["contribution"] < 0], [HIGHER_RISK_COLOR, LOWER_RISK_COLOR], MUTED_COLOR
    )
    history_axes.scatter(
        events["date"], labels.map(row_labels.index), s=10 + 110 * attention, c=colors, alpha=0.65, linewidths=0
    )
    history_axes.axvline(patient["as_of"], color=MUTED_COLOR, linewidth=0.8)
    span = pd.Series([patient["as_of"] - events["date"].min(), _MIN_SPAN]).max()
    history_axes.set_xlim(patient["as_of"] - 1.04 * span, patient["as_of"] + 0.04 * span)
    locator = AutoDateLocator(minticks=3, maxticks=7)
    history_axes.xaxis.set_major_locator(locator)
    history_axes.xaxis.set_major_formatter(ConciseDateFormatter(locator))
    risk = f"{format_percent(patient['probability'])} as of {patient['as_of']:%Y-%m-%d}"
    figure.suptitle(f"{patient['patient_id']}: risk {risk}, by {model_title}")
    size_legend = "; a larger dot has more attention" if events["attention"].notna().any() else ""
    history_axes.set_xlabel(f"Red raises the score and blue lowers it{size_legend}")
    bar_colors = np.where(totals > 0, HIGHER_RISK_COLOR, LOWER_RISK_COLOR)
    contribution_axes.barh(range(len(row_labels)), totals, height=0.65, color=bar_colors)
    contribution_axes.axvline(0, color=MUTED_COLOR, linewidth=0.8)
    contribution_axes.set_xlabel("Contribution to\nthe log odds")
    for axes in (history_axes, contribution_axes):
        label_rows(axes, row_labels)
    history_axes.grid(axis="y")
    return figure
