"""Copies each file or database table into typed Parquet in a private directory, and exposes it as the view raw.NAME."""

from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pyarrow.parquet as pq

from mehpan_ray.data.sources import sql
from mehpan_ray.data.sources.arrow_export import MAX_ROW_COUNT
from mehpan_ray.data.sources.databases.base import Batch, Database, DatabaseTable, Snapshot
from mehpan_ray.data.sources.first_pass import (
    UNPARSED_SUFFIX,
    StagedFile,
    find_header_indices,
    stage_batches,
    stage_parquet,
    stage_text,
)
from mehpan_ray.data.sources.ingestion_report import READ, IngestionReport
from mehpan_ray.data.sources.layout import Column, Layout, RawTable
from mehpan_ray.data.sources.second_pass import create_view
from mehpan_ray.data.sources.statistical_files import StatisticalFile
from mehpan_ray.data.sources.table_files import is_parquet, is_statistical_file
from mehpan_ray.data.study import Study
from mehpan_ray.errors import UserError

SPREADSHEET_LINE_LIMITS = (65_536, 1_048_576)  # .xls and .xlsx


def stage_tables(
    connection: sql.Connection, layout: Layout, study: Study, directory: Path, ingestion_report: IngestionReport
) -> dict[str, tuple[str, ...]]:
    """Create the view raw.NAME for each table of `layout`, and return the headers. A database is one transaction."""
    headers = {}
    with study.source.open_snapshot() if isinstance(study.source, Database) else nullcontext() as snapshot:
        for table in layout.tables:  # locks every table, and finds a missing column, before any rows are read
            for part in table.files:
                if snapshot and isinstance(part, DatabaseTable):
                    find_header_indices(table, snapshot.list_columns(part), f"{study.source}, table {part}")
        for index, table in enumerate(layout.tables):
            table_directory = directory / f"table-{index}"
            headers[table.name] = _stage_table(connection, table, study, table_directory, ingestion_report, snapshot)
            if sum(counts_by_status[READ] for counts_by_status in ingestion_report.files.values()) > MAX_ROW_COUNT:
                raise UserError(f"{study.source} exceeds the limit of {MAX_ROW_COUNT:,} rows. Export fewer patients.")
    return headers


def _stage_table(
    connection: sql.Connection,
    table: RawTable,
    study: Study,
    directory: Path,
    ingestion_report: IngestionReport,
    snapshot: Snapshot | None,
) -> tuple[str, ...]:
    directory.mkdir()
    parts = []
    for file_index, path in enumerate(table.files):
        staged_path = directory / f"{file_index}.parquet"
        if isinstance(path, DatabaseTable):
            assert snapshot
            origin = f"{study.source}, table {path}"
            reader = partial(_read_database_batches, snapshot, path)
            parts.append(
                stage_batches(connection, table, study, origin, snapshot.list_columns(path), reader, staged_path)
            )
        elif is_statistical_file(path):
            file = StatisticalFile(path, study.encoding)
            parts.append(
                stage_batches(connection, table, study, str(path), file.header, file.read_batches, staged_path)
            )
        elif is_parquet(path):
            parts.append(stage_parquet(connection, table, study, path, staged_path))
        elif part := stage_text(connection, table, study, path, staged_path, ingestion_report):
            parts.append(part)
    if table.files and not parts:
        raise UserError(f"{table.files[0]} is empty. A table with no rows still needs its header line.")
    if "row_limit" not in study.skip_checks:
        for part in parts:
            _check_row_limit(part)

    if parts and ingestion_report.layout == "tables":  # users name these columns, so an absent one may be misnamed
        _report_unread_columns(table, parts[0], ingestion_report)
    if row_counts := create_view(connection, table, parts, study, directory.name):
        ingestion_report.files[table.name] = row_counts
    for exported_path in directory.glob("*-exported.parquet"):
        exported_path.unlink()
    return tuple(dict.fromkeys(name for part in parts for name in part.header if name))


def _report_unread_columns(table: RawTable, part: StagedFile, ingestion_report: IngestionReport) -> None:
    absent_names = [
        column.name
        for index, column in enumerate(table.columns)
        if index not in part.header_indices and not (column.is_further or column.name.endswith(UNPARSED_SUFFIX))
    ]
    unread_names = [
        name for index, name in enumerate(part.header) if name and index not in part.header_indices.values()
    ]
    if absent_names and unread_names:
        ingestion_report.notes.append(
            f"{table.name}: the columns {', '.join(unread_names):.300} were not read. "
            f"If one is {' or '.join(absent_names)}, name it under `columns:` in the study file."
        )


def _check_row_limit(part: StagedFile) -> None:
    line_count = pq.read_metadata(part.staged_path).num_rows + (
        part.delimited.skipped_line_count if part.delimited else 1
    )
    if line_count in SPREADSHEET_LINE_LIMITS:
        raise UserError(
            f"{part.origin} has {line_count:,} lines with its header, the row limit of a spreadsheet, so it was "
            "probably truncated. Export it again without a spreadsheet. If it is complete, add "
            "`skip_checks: [row_limit]` to the study file."
        )


def _read_database_batches(snapshot: Snapshot, table: DatabaseTable, columns: dict[str, Column]) -> Iterator[Batch]:
    return snapshot.read_batches(table, {name: column.type for name, column in columns.items()})
