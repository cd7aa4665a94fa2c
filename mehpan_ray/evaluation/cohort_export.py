"""Writes a cohort's tables and ingestion report into an output directory."""

import io

import numpy as np
import pandas as pd
from rich.console import Console

from mehpan_ray import run_layout
from mehpan_ray.data.cache import PreparedCohort
from mehpan_ray.data.packed import Cohort
from mehpan_ray.data.schema import MEASUREMENTS
from mehpan_ray.data.sources.ingestion_report import IngestionReport
from mehpan_ray.data.summary import show_ingestion_report
from mehpan_ray.evaluation.case_mix import summarize_histories
from mehpan_ray.evaluation.sharing import write_shared_table
from mehpan_ray.output import OutputDirectory

MEASUREMENT_COLUMN_PREFIX = "latest:"
_MAX_MEASUREMENT_COLUMNS = 12


def write_cohort(cohort: Cohort, output: OutputDirectory) -> None:
    follow_up = pd.array(cohort.outcomes.follow_up_days, "Int32")
    follow_up[cohort.outcomes.follow_up_days < 0] = pd.NA
    patients = {
        "patient_id": cohort.patient_id,
        "label": np.array(cohort.schema.labels)[cohort.outcomes.label],
        "index_date": cohort.index_date.astype("datetime64[s]"),
        "follow_up_days": follow_up,
        "sex": cohort.sex,
        "age": cohort.age,
        **{name: events.lengths for name, events in cohort.histories.events_by_table.items()},
        **{f"group:{name}": values for name, values in cohort.groups.items()},
        **_find_latest_measurements(cohort),
    }
    output.write_parquet(run_layout.COHORT_TABLE, pd.DataFrame(patients))
    history_summary = summarize_histories(cohort.histories, np.arange(len(cohort.patient_id)))
    output.write_parquet(run_layout.HISTORY_SUMMARY_TABLE, history_summary)
    write_shared_table(output, "flow", pd.DataFrame(cohort.flow, columns=["step", "patients"]), cohort.schema.outcomes)
    if isinstance(cohort, PreparedCohort):
        write_shared_table(output, "accounting", _tabulate_row_counts(cohort.ingestion_report), cohort.schema.outcomes)
        page = io.StringIO()
        show_ingestion_report(cohort, Console(file=page, width=120, color_system=None))
        output.write_bytes(run_layout.INGESTION_REPORT_TEXT, page.getvalue().encode())


def _find_latest_measurements(cohort: Cohort) -> dict[str, np.ndarray]:
    """Return each patient's mean on the latest day with a value, or NaN, for the most frequent measurements."""
    if (events := cohort.histories.events_by_table.get(MEASUREMENTS.name)) is None or events.value is None:
        return {}
    has_value, columns = ~np.isnan(events.value), {}
    counts = pd.Series(events.code[has_value]).value_counts()
    for code in sorted(counts.index[:_MAX_MEASUREMENT_COLUMNS]):
        indices = np.flatnonzero(has_value & (events.code == code))
        rows = pd.DataFrame({"days": events.days[indices], "value": events.value[indices]})
        rows["patient"] = np.searchsorted(events.offsets, indices, side="right") - 1
        latest = rows[rows["days"] == rows.groupby("patient")["days"].transform("min")]
        values = latest.groupby("patient")["value"].mean().reindex(range(len(cohort.patient_id)))
        columns[f"{MEASUREMENT_COLUMN_PREFIX}{events.vocabulary[code]}"] = values.to_numpy()
    return columns


def _tabulate_row_counts(ingestion_report: IngestionReport) -> pd.DataFrame:
    rows = [
        (stage, name, row_status, count)
        for stage, tables in (("file", ingestion_report.files), ("table", ingestion_report.tables))
        for name, row_counts in tables.items()
        for row_status, count in row_counts.items()
    ]
    return pd.DataFrame(rows, columns=["stage", "table", "fate", "rows"])
