"""Prints a cohort's counts and ingestion report. The output has no patient-level data."""

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from mehpan_ray.data.cache import PreparedCohort
from mehpan_ray.data.packed import Cohort, Events
from mehpan_ray.data.schema import MEASUREMENTS, SEX
from mehpan_ray.data.sources.ingestion_report import READ, USED, IngestionReport
from mehpan_ray.errors import UserError

MAX_CODES_SHOWN = 20  # for each outcome, and of the measurements
MAX_SAMPLE_ROWS = 1_000_000  # for the percentiles of measurements
MIN_VALUE_COUNT = 20  # for percentiles to be shown, so that they are no patient's values


def require_sample_size(cohort: Cohort) -> None:
    """Raise UserError if `cohort` is too small to split."""
    if isinstance(cohort, PreparedCohort) and cohort.ingestion_report.sample_size_error:
        raise UserError(cohort.ingestion_report.sample_size_error)


def show_cohort(cohort: Cohort, console: Console) -> None:
    counts = np.bincount(cohort.outcomes.label, minlength=len(cohort.schema.labels))
    marks = {"simulated": cohort.simulated, "retrospective": cohort.retrospective}
    title = cohort.name + "".join(f" ({mark})" for mark, is_set in marks.items() if is_set and mark not in cohort.name)
    label_counts = ", ".join(f"{count:,} {label}" for label, count in zip(cohort.schema.labels, counts, strict=True))
    console.print(Text.assemble((f"{title}: {counts.sum():,} patients", "bold"), f" ({label_counts})"))
    if (inputs := cohort.study.get("inputs")) and not cohort.simulated:
        console.print(Text(f"Inputs: {', '.join(inputs)}"))
    if isinstance(cohort, PreparedCohort):
        for note in cohort.ingestion_report.list_notes():
            console.print(Text(f"Note: {note}"))
        for warning in cohort.ingestion_report.warnings:
            console.print(Text(f"Warning: {warning}", "yellow"))


def show_ingestion_report(cohort: PreparedCohort, console: Console) -> None:
    ingestion_report = cohort.ingestion_report
    files = _create_table(f"Files ({ingestion_report.layout})", "rows")
    for name, counts_by_status in ingestion_report.files.items():
        _add_row_counts(files, name, counts_by_status)
    tables = _create_table("Tables", "rows")
    for name, counts_by_status in ingestion_report.tables.items():
        if counts_by_status[READ] or name in ingestion_report.truncated_counts:
            _add_row_counts(tables, name, counts_by_status)
    flow = _create_table("Patients", "removed", "left")
    previous_count = cohort.flow[0][1]
    for step, count in cohort.flow:
        flow.add_row(Text(step), f"{previous_count - count:,}" if previous_count > count else "", f"{count:,}")
        previous_count = count
    lengths = _create_table("Events per patient", "median", "90th percentile", "none", "truncated", "codes")
    for name, events in cohort.histories.events_by_table.items():
        truncated_count = ingestion_report.truncated_counts[name]
        if patient_count := len(events.lengths):
            percentiles = [f"{length:,.0f}" for length in np.percentile(events.lengths, [50, 90])]
            percentages = [
                f"{count / patient_count:.1%}" for count in (np.count_nonzero(events.lengths == 0), truncated_count)
            ]
            lengths.add_row(name, *percentiles, *percentages, f"{len(events.vocabulary):,}")
    for table in (files, tables, flow, _build_label_table(ingestion_report), lengths, _build_value_table(cohort)):
        if table.row_count:
            console.print(table, "")
    show_cohort(cohort, console)
    if len(cohort.patient_id):
        console.print(Text(ingestion_report.sample_size_error or "There are enough cases and controls for the splits."))


def _build_value_table(cohort: Cohort) -> Table:
    """Tabulate the static features and the most frequent measurements, by which a wrong unit can be seen."""
    table = _create_table("Values", "rows", "no value", "5%", "median", "95%")

    def add_row(name: str, row_count: int, values: np.ndarray) -> None:
        known = values[~np.isnan(values)]
        is_shown = len(known) >= MIN_VALUE_COUNT and name != SEX
        percentiles = [f"{value:,.4g}" for value in np.percentile(known, [5, 50, 95])] if is_shown else []
        table.add_row(Text(name), f"{row_count:,}", f"{1 - len(known) / max(len(values), 1):.1%}", *percentiles)

    for name, values in cohort.histories.static_features.items() if len(cohort.patient_id) else ():
        add_row(name, len(values), values)
    if (events := cohort.histories.events_by_table.get(MEASUREMENTS.name)) and events.value is not None:
        counts = _count_rows_by_code(events)
        step = 1 + len(events.code) // MAX_SAMPLE_ROWS
        codes, values = events.code[::step].copy(), events.value[::step].copy()
        for code in np.argsort(-counts, kind="stable")[:MAX_CODES_SHOWN]:
            add_row(str(events.vocabulary[code]), int(counts[code]), values[codes == code])
    return table


def _count_rows_by_code(events: Events) -> np.ndarray:
    counts = np.zeros(len(events.vocabulary), np.int64)
    for start in range(0, len(events.code), MAX_SAMPLE_ROWS):  # bincount copies its input to int64
        counts += np.bincount(events.code[start : start + MAX_SAMPLE_ROWS], minlength=len(counts))
    return counts


def _build_label_table(ingestion_report: IngestionReport) -> Table:
    table = _create_table("Labels, by what decided them", "patients")
    for outcome, counts_by_code in ingestion_report.case_codes.items():
        table.add_row(outcome, f"{sum(counts_by_code.values()):,}")
        counts = list(counts_by_code.items())
        for code, count in counts[:MAX_CODES_SHOWN]:
            table.add_row(Text(f"  {code}"), f"{count:,}")
        if other_counts := [count for _, count in counts[MAX_CODES_SHOWN:]]:
            table.add_row(f"  {len(other_counts):,} other codes", f"{sum(other_counts):,}")
    if ingestion_report.deaths_without_outcome is not None:
        table.add_row("none: deaths without an outcome", f"{ingestion_report.deaths_without_outcome:,}")
    return table


def _create_table(title: str, *count_columns: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    table.add_column(Text(title))
    for column in count_columns:
        table.add_column(column, justify="right")
    return table


def _add_row_counts(table: Table, name: str, counts_by_status: dict[str, int]) -> None:
    titles = {READ: f"{name}: read", USED: "  used"}
    for status, row_count in counts_by_status.items():
        table.add_row(Text(titles.get(status, f"  left out: {status}")), f"{row_count:,}")
