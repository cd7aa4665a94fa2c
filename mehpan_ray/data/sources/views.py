"""Reads the views of an extract's layout into NumPy columns, with dictionary-encoded text."""

from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa

from mehpan_ray.data.days import MISSING_DAY
from mehpan_ray.data.schema import EVENT_TABLES
from mehpan_ray.data.sources import sql
from mehpan_ray.data.sources.ingestion_report import READ, IngestionReport
from mehpan_ray.data.sources.layout import PATIENT_TABLES, Layout, create_layout_error, run_script
from mehpan_ray.data.sources.maps import normalize_label
from mehpan_ray.data.sources.staging import stage_tables
from mehpan_ray.data.study import Study
from mehpan_ray.errors import UserError
from mehpan_ray.scratch import create_scratch_directory

BATCH_ROWS = 250_000
COLUMN_VIEW_PREFIX = "column:"  # of the view of one further column of `patients`
_NUMBER_COLUMNS = ("period", "value")
_DATE_COLUMNS = (
    "date",
    "discharge_date",
    "result_date",
    "stop",
    "observed_from",
    "observed_until",
    "death_date",
    "birth_date",
    "index_date",
)
_FURTHER_COLUMN_COLUMNS = ("patient_id cell", "observed_from left_out")
_COLUMNS = {  # required, optional
    "diagnoses": ("patient_id date code", "kind system status concept discharge_date left_out"),
    "medications": ("patient_id date code", "period stop type name left_out"),
    "procedures": ("patient_id date code", "kind discharge_date left_out"),
    "measurements": ("patient_id date code", "value value_text unit operator result_date left_out"),
    "patients": (
        "patient_id",
        "observed_from observed_until death_date death_cause death_concept birth_date sex "
        "anchor_year anchor_year_group left_out",
    ),
    "labels": ("patient_id label", "index_date left_out"),
    "past_conditions": ("patient_id date code", "kind system concept left_out"),
    "contact_dates": ("patient_id date", "left_out"),
    "concept_ancestors": ("ancestor concept", ""),
    "history_limit": ("years", ""),
}


@dataclass(frozen=True)
class DictionaryColumn:
    """Row i holds values[index[i]]. An empty cell is the empty text."""

    index: np.ndarray
    values: pa.Array


@dataclass(frozen=True, kw_only=True)
class View:
    name: str
    texts: dict[str, DictionaryColumn]
    numbers: dict[str, np.ndarray]  # days since 1970 as int32, or MISSING_DAY; other numbers as float32, or NaN

    def __len__(self) -> int:
        return len(next(iter(self.texts.values())).index)


def read_views(
    layout: Layout, study: Study, ingestion_report: IngestionReport, *, scratch_parent: Path | None
) -> dict[str, View]:
    ingestion_report.layout = layout.name
    with (
        create_scratch_directory("staging-", scratch_parent) as scratch_directory,
        sql.connect(scratch_directory) as connection,
    ):
        headers = stage_tables(connection, layout, study, scratch_directory, ingestion_report)
        connection.execute(f"SET file_search_path = {sql.quote_literal(study.source)}")
        connection.execute(f"SET VARIABLE input_revision = {study.input_revision}")
        run_script(connection, layout.name, layout.script, declarations=False)
        view_query = "SELECT lower(table_name) FROM information_schema.tables WHERE table_schema = 'main'"
        unread_views = {table.name for table in EVENT_TABLES if table not in study.event_tables}
        unread_views |= set() if study.cohort.use_labels else {"labels"}
        defined_views = {name for (name,) in connection.execute(view_query).fetchall()} - unread_views
        try:
            if "ignored" in defined_views:
                for table, reason, rows in connection.execute("SELECT raw_table, reason, rows FROM ignored").fetchall():
                    ingestion_report.files.setdefault(str(table), {READ: 0})[reason] = rows
            sources: dict[str, str | None] = {
                name: f"main.{name}" if name in defined_views else None for name in _COLUMNS
            }
            patients_view = sources["patients"] if study.patient_column_names else None
            column_sources = _find_column_sources(connection, layout, headers, patients_view, ingestion_report)
            for name in study.patient_column_names:
                if source := column_sources.get(normalize_label(name)):
                    sources[COLUMN_VIEW_PREFIX + name] = source
                elif name in study.subgroups:
                    raise UserError(
                        f"No column {name} to group patients by. {ingestion_report.describe_patient_columns()}"
                    )
            return {name: _read_view(connection, name, source, layout.name) for name, source in sources.items()}
        except duckdb.Error as error:
            raise create_layout_error(layout.name, error) from None
        except (OSError, pa.ArrowException):  # DuckDB's errors, raised through an Arrow stream
            raise create_layout_error(layout.name, duckdb.DataError()) from None


def _find_column_sources(
    connection: sql.Connection,
    layout: Layout,
    headers: dict[str, tuple[str, ...]],
    patients_view: str | None,
    ingestion_report: IngestionReport,
) -> dict[str, str]:
    """Return SQL for the rows of each column that describes patients, by its normalized name, and report the names."""
    sources = {}

    def add_source(table: str, id_column: str, column: str, all_columns: list[str]) -> None:
        start = "observed_from" if "observed_from" in all_columns else "NULL"
        sources[normalize_label(column)] = (
            f"(SELECT {sql.quote_identifier(id_column)} AS patient_id, {sql.quote_identifier(column)} AS cell, "
            f"{start} AS observed_from FROM {table})"
        )

    if patients_view:
        counts = connection.sql(f"SELECT count(COLUMNS(*)) FROM {patients_view}")
        names = [name.lower() for name, count in zip(counts.columns, counts.fetchall()[0], strict=True) if count]
        for name in names if "patient_id" in names else ():
            add_source(patients_view, "patient_id", name, names)
        ingestion_report.patient_columns = names
    raw_table = next((table for table in layout.tables if table.name in PATIENT_TABLES), None)
    if raw_table:
        raw_names = [column.name for column in raw_table.columns]
        header = headers[raw_table.name]
        other_names = (
            name
            for name in ingestion_report.patient_columns
            if normalize_label(name) not in map(normalize_label, header)
        )
        ingestion_report.patient_columns = [*header, *other_names]
        for column in raw_table.columns[1:]:
            if normalize_label(column.header) in map(normalize_label, header):
                add_source(f"raw.{raw_table.name}", raw_names[0], column.name, raw_names)
    return sources


def _read_view(connection: sql.Connection, view: str, source: str | None, layout: str) -> View:
    """`source` is SQL for the view's rows, or None if the layout does not define it."""
    required, optional = (names.split() for names in _COLUMNS.get(view, _FURTHER_COLUMN_COLUMNS))
    if not source and view == "diagnoses":
        raise UserError(f"Layout {layout} must define the view {view}, with the columns {', '.join(required)}.")
    source = source or f"(SELECT {', '.join(f'NULL AS {name}' for name in required)} LIMIT 0)"
    types = {name.lower(): sql_type for name, sql_type, *_ in connection.execute(f"DESCRIBE FROM {source}").fetchall()}
    expressions = {}
    for column in required + optional:
        if column not in types:
            if column in required:
                raise UserError(f"Layout {layout}: the view {view} has no column {column}.")
        elif column in _DATE_COLUMNS:
            if not types[column].startswith(("DATE", "TIMESTAMP", "INTEGER", '"NULL"', "NULL")):
                raise UserError(f"Layout {layout}: {view}.{column} must be a DATE; got {types[column]}.")
            expressions[column] = f"({column}::DATE - DATE '1970-01-01')::INTEGER"
        elif column in _NUMBER_COLUMNS:
            expressions[column] = f"try_cast({column}::DOUBLE AS FLOAT)"
        else:
            expressions[column] = f"{column}::VARCHAR"
    query = f"SELECT {', '.join(f'{value} AS {column}' for column, value in expressions.items())} FROM {source}"

    dictionaries = {c: pa.array([""]) for c in required + optional if c not in (*_DATE_COLUMNS, *_NUMBER_COLUMNS)}
    chunks: dict[str, list[np.ndarray]] = {column: [] for column in required + optional}
    batches = iter(connection.sql(query).to_arrow_reader(BATCH_ROWS))
    # Each iteration encodes the dictionaries again, so it takes several times as many rows as they have entries.
    while batch_group := list(islice(batches, 1 + 8 * max(map(len, dictionaries.values())) // BATCH_ROWS)):
        rows = pa.Table.from_batches(batch_group)
        for column, parts in chunks.items():
            if column not in expressions or rows[column].null_count == len(rows):
                parts.append(np.broadcast_to(_get_missing_value(column), len(rows)))
            elif column in dictionaries:
                # With the dictionary as the first chunk, the indices of earlier rows stay valid.
                encoded = pa.chunked_array([dictionaries[column], *rows[column].chunks]).dictionary_encode().chunks[1:]
                dictionaries[column] = encoded[-1].dictionary
                index_type = np.min_scalar_type(len(dictionaries[column]))
                parts += [chunk.indices.fill_null(0).to_numpy().astype(index_type) for chunk in encoded]
            else:
                parts.append(rows[column].fill_null(_get_missing_value(column)).to_numpy())
    columns = {column: _concatenate_chunks(chunks.pop(column), _get_missing_value(column)) for column in list(chunks)}
    return View(
        name=view,
        texts={column: DictionaryColumn(columns[column], values) for column, values in dictionaries.items()},
        numbers={column: values for column, values in columns.items() if column not in dictionaries},
    )


def _get_missing_value(column: str) -> np.generic:
    if column in _DATE_COLUMNS:
        return np.int32(MISSING_DAY)
    return np.float32("nan") if column in _NUMBER_COLUMNS else np.uint8(0)


def _concatenate_chunks(parts: list[np.ndarray], missing: np.generic) -> np.ndarray:
    """Return a broadcast array, which takes no memory, if every chunk is one."""
    if all(part.strides == (0,) for part in parts):
        return np.broadcast_to(missing, sum(map(len, parts)))
    return np.concatenate(parts)
