"""Who was studied, as the report shows it. Every count passes through the suppression rules of `privacy`."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from mehpan_ray.data.analytes import ANALYTES
from mehpan_ray.data.schema import UNIT_SEPARATOR, Schema
from mehpan_ray.evaluation.cohort_export import MEASUREMENT_COLUMN_PREFIX
from mehpan_ray.evaluation.privacy import MIN_CELL_SIZE, suppress_cells, suppress_marginals
from mehpan_ray.evaluation.sharing import mask_flow
from mehpan_ray.evaluation.table import MASKED_CELL, Cell
from mehpan_ray.formatting import count_decimals, format_decimals

AGE_BANDS = {"Under 50": 0, "50 to 64": 50, "65 to 79": 65, "80 and over": 80}


class FlowStep(NamedTuple):
    description: str
    remaining: str
    removed: str  # since the last count that is shown; empty if none


def format_label(label: str) -> str:
    return "No outcome" if label == "none" else label.replace("_", " ").capitalize()


def assign_subgroups(cohort: pd.DataFrame) -> dict[str, pd.Series]:
    """Return each patient's sex and age band, if anyone's is known."""
    age = pd.cut(cohort["age"], [*AGE_BANDS.values(), np.inf], right=False, labels=list(AGE_BANDS))
    sex = cohort["sex"].str.capitalize().where(cohort["sex"] != "unknown").astype("category")
    return {
        name: categories.cat.add_categories("Unknown").fillna("Unknown").cat.remove_unused_categories()
        for name, categories in (("Sex", sex), ("Age", age))
        if categories.notna().any()
    }


def list_flow_steps(flow: pd.DataFrame) -> list[FlowStep]:
    steps, previous_count = [], None
    for step, count in mask_flow(flow)[["step", "patients"]].itertuples(index=False):
        is_masked = pd.isna(count)
        removed = "" if is_masked or previous_count in (None, count) else f"{previous_count - count:,}"
        steps.append(FlowStep(step[:1].upper() + step[1:], MASKED_CELL.text if is_masked else f"{count:,}", removed))
        previous_count = previous_count if is_masked else count
    return steps


def _categorize_labels(cohort: pd.DataFrame, schema: Schema) -> pd.Series:
    return pd.Series(pd.Categorical(cohort["label"], schema.labels)).cat.remove_unused_categories()


def count_labels(cohort: pd.DataFrame, schema: Schema) -> dict[str, Cell]:
    counts = _categorize_labels(cohort, schema).value_counts(sort=False)
    mask = suppress_marginals(counts.to_numpy())
    return {
        label: MASKED_CELL if is_masked else Cell(f"{count:,}")
        for (label, count), is_masked in zip(counts.items(), mask, strict=True)
    }


def build_characteristics(cohort: pd.DataFrame, schema: Schema) -> pd.DataFrame:
    labels, label_counts = _categorize_labels(cohort, schema), count_labels(cohort, schema)
    totals = [Cell(f"{len(cohort):,}"), *label_counts.values()]
    rows = {"Patients": totals}
    for name, categories in assign_subgroups(cohort).items():
        table = pd.crosstab(categories, labels)
        counts = np.column_stack([table.sum(axis="columns"), table])
        masks = np.column_stack([suppress_marginals(counts[:, 0]), suppress_cells(counts[:, 1:])])
        for category, row, mask in zip(table.index, counts, masks, strict=True):
            rows[f"{name}: {category.lower()}"] = [
                # A percentage would reveal a masked total.
                MASKED_CELL if is_masked else Cell(f"{count:,}", "" if total.is_masked else f"{fraction:.0%}")
                for count, is_masked, fraction, total in zip(row, mask, row / counts.sum(0), totals, strict=True)
            ]
    for name, values in _list_numeric_characteristics(cohort, schema).items():
        # A percentage of fewer than MIN_CELL_SIZE patients could imply their count.
        missing = f" ({values.isna().mean():.0%} missing)" if values.isna().sum() >= MIN_CELL_SIZE else ""
        decimals = 0 if (values.dropna() % 1 == 0).all() else count_decimals([values.abs().median()], digits=3)
        groups = [values, *(values[labels == label] for label in label_counts)]
        rows[name + missing] = [
            MASKED_CELL if total.is_masked else _format_quartiles(group, decimals)
            for group, total in zip(groups, totals, strict=True)
        ]
    return pd.DataFrame.from_dict(rows, orient="index", columns=["All", *map(format_label, label_counts)])


def _list_numeric_characteristics(cohort: pd.DataFrame, schema: Schema) -> dict[str, pd.Series]:
    """Omit a column that is 0 for everyone, or that fewer than MIN_CELL_SIZE patients have."""
    titles = {"age": "Age, years", "follow_up_days": "Follow-up, days"}
    titles |= {name: f"{name.capitalize()}, number" for name in schema.table_names}
    analyte_titles = {analyte.entry: f"{analyte.title}, {analyte.unit}" for analyte in ANALYTES.values()}
    for column in cohort.columns[cohort.columns.str.startswith(MEASUREMENT_COLUMN_PREFIX)]:
        entry = column.removeprefix(MEASUREMENT_COLUMN_PREFIX)
        titles[column] = analyte_titles.get(entry, entry.replace(UNIT_SEPARATOR, ", "))
    columns = {title: cohort[column].astype(float) for column, title in titles.items() if column in cohort}
    return {title: values for title, values in columns.items() if values.any() and values.count() >= MIN_CELL_SIZE}


def _format_quartiles(values: pd.Series, decimals: int) -> Cell:
    if values.count() < MIN_CELL_SIZE:
        return MASKED_CELL
    low, median, high = (format_decimals(value, decimals) for value in values.quantile([0.25, 0.5, 0.75]))
    return Cell(median, f"{low} to {high}")
