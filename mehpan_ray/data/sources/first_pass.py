"""Copies one file or database table into typed Parquet. Text in an unusual spelling is kept for a second pass."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

from mehpan_ray.data.sources import sql, value_parsing
from mehpan_ray.data.sources.arrow_export import export_batches
from mehpan_ray.data.sources.databases.base import Batch
from mehpan_ray.data.sources.delimited import DelimitedFile
from mehpan_ray.data.sources.ingestion_report import IngestionReport
from mehpan_ray.data.sources.layout import Column, RawTable
from mehpan_ray.data.sources.maps import normalize_label
from mehpan_ray.data.study import Study
from mehpan_ray.errors import UserError

UNPARSED_SUFFIX = "_unparsed"  # a raw column X_unparsed receives the cells of X that the first pass did not parse
_OPTIONAL_INPUT_HINT = " The table has one row for each patient, date and code. `ignore_files` leaves a file unread."
_UNITS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


@dataclass(frozen=True, kw_only=True)
class StagedFile:
    """Column i of the table is `v{i}` in `staged_path`, and `left{i}` holds any text that the first pass left."""

    origin: str  # the file or database table, for messages
    staged_path: Path
    header: tuple[str, ...]
    header_indices: dict[int, int]  # column index -> index into `header`, for the columns that the file has
    delimited: DelimitedFile | None = None
    parquet_path: Path | None = None  # the rows as they were read, unless the file is delimited
    parquet_names: dict[int, str] = field(default_factory=dict)  # column index -> its name in `parquet_path`


def stage_text(
    connection: sql.Connection,
    table: RawTable,
    study: Study,
    path: Path,
    staged_path: Path,
    ingestion_report: IngestionReport,
) -> StagedFile | None:
    expected_names = {normalize_label(column.header) for column in table.columns}
    file = DelimitedFile(path=path, encoding=study.encoding).detect_header(expected_names)
    if not file.header:
        return None
    header_indices = find_header_indices(table, file.header, str(path))
    columns = {
        index: _build_text_cell_sql(f"c{header_index}", table, index, study, file.delimiter)
        for index, header_index in header_indices.items()
    }
    repeated_header = " AND ".join(
        f"t{index} = {sql.quote_literal(file.header[header_indices[index]].strip())}"
        for index in list(header_indices)[:3]
    )
    rewritten_path = staged_path.with_suffix(".csv")
    try:
        scanned = file if file.is_scannable else file.copy_as_utf8(rewritten_path)
        _copy_to_parquet(connection, table, scanned.build_scan_sql(), columns, repeated_header, staged_path)
        needs_rewrite = scanned.may_have_multiline_rows(pq.read_metadata(staged_path).num_rows)
    except duckdb.Error:
        needs_rewrite = True
    if needs_rewrite:
        # DuckDB can delete the file of a failed COPY after it has returned, so the retry needs another name.
        staged_path = staged_path.with_stem(f"{staged_path.stem}-normalized")
        normalized, short_row_count = file.copy_normalized(rewritten_path)
        if short_row_count:
            ingestion_report.notes.append(
                f"{path.name}: {short_row_count:,} rows are shorter than the header; the rest counts as empty."
            )
        try:
            _copy_to_parquet(connection, table, normalized.build_scan_sql(), columns, repeated_header, staged_path)
        except duckdb.Error as error:
            cause = type(error).__name__
            raise UserError(f"{path} could not be read ({cause}). Is it a table, and is there disk space?") from None
    rewritten_path.unlink(missing_ok=True)
    return StagedFile(
        origin=str(path), staged_path=staged_path, header=file.header, header_indices=header_indices, delimited=file
    )


def stage_parquet(
    connection: sql.Connection, table: RawTable, study: Study, path: Path, staged_path: Path
) -> StagedFile:
    try:
        header = tuple(pq.read_schema(path).names)
        header_indices = find_header_indices(table, header, str(path))
        part = StagedFile(
            origin=str(path),
            staged_path=staged_path,
            header=header,
            header_indices=header_indices,
            parquet_path=path,
            parquet_names={index: header[header_index] for index, header_index in header_indices.items()},
        )
        _convert_parquet(connection, table, study, part)
    except (pa.ArrowException, duckdb.Error) as error:
        raise UserError(f"{path} is not a whole Parquet file ({type(error).__name__}). Copy it again.") from None
    return part


def stage_batches(
    connection: sql.Connection,
    table: RawTable,
    study: Study,
    origin: str,
    header: tuple[str, ...],
    read_batches: Callable[[dict[str, Column]], Iterator[Batch]],
    staged_path: Path,
) -> StagedFile:
    header_indices = find_header_indices(table, header, origin)
    names = {index: header[header_index] for index, header_index in header_indices.items()}
    columns = {name: table.columns[index] for index, name in names.items()}
    exported_path = staged_path.with_stem(f"{staged_path.stem}-exported")
    part = StagedFile(
        origin=origin,
        staged_path=staged_path,
        header=header,
        header_indices=header_indices,
        parquet_path=exported_path,
        parquet_names=names,
    )
    try:
        export_batches(read_batches(columns), columns, origin, exported_path, study.decimal or ".")
        _convert_parquet(connection, table, study, part)
    except (pa.ArrowException, duckdb.Error) as error:  # their messages may quote a cell
        raise UserError(
            f"{origin} could not be read ({type(error).__name__}). Does it hold only text, numbers and dates, and is "
            "there disk space?"
        ) from None
    return part


def _convert_parquet(connection: sql.Connection, table: RawTable, study: Study, part: StagedFile) -> None:
    assert part.parquet_path
    schema = pq.read_schema(part.parquet_path)
    columns = {}
    for index, name in part.parquet_names.items():
        sql_type = table.columns[index].type
        arrow_type = schema.field(name).type
        reference = f"#{schema.get_field_index(name) + 1}"
        cell, is_typed = _build_parquet_cell_sql(reference, arrow_type, sql_type)
        if pa.types.is_duration(arrow_type) and study.input_revision > 1:
            cell = f"{reference} / {86_400 * _UNITS_PER_SECOND[arrow_type.unit]}"
            is_typed = True
        columns[index] = (
            (cell, f"try_cast(t{index} AS {sql_type})")
            if is_typed
            else _build_text_cell_sql(cell, table, index, study, "")
        )
    scan = f"read_parquet({sql.quote_path(part.parquet_path)}, hive_partitioning = false)"
    _copy_to_parquet(connection, table, scan, columns, "false", part.staged_path)


def _build_text_cell_sql(cell: str, table: RawTable, index: int, study: Study, delimiter: str) -> tuple[str, str]:
    """Return SQL for the text of `cell`, and for the value of that text under the name t{index}."""
    sql_type = table.columns[index].type
    text, value = value_parsing.build_first_pass_sql(cell, f"t{index}", sql_type, study, table.name, delimiter)
    if not study.decimal and find_unparsed_index(table, index) is not None:  # the other cells decide what 1.200 is
        value = f"CASE WHEN t{index} NOT LIKE '%.___' THEN {value} END"
    return text, value


def _build_parquet_cell_sql(cell: str, arrow_type: pa.DataType, sql_type: str) -> tuple[str, bool]:
    """Return SQL for `cell`, and whether its value is a date or number and not text."""
    is_fractional = pa.types.is_floating(arrow_type) or pa.types.is_decimal(arrow_type)
    if sql_type in value_parsing.DATE_TYPES and pa.types.is_timestamp(arrow_type) and arrow_type.tz:  # the local date
        if arrow_type.tz[0] in "+-":
            return (
                f"timezone('UTC', {cell}) {arrow_type.tz[0]} INTERVAL {sql.quote_literal(arrow_type.tz[1:] + ':00')}",
                True,
            )
        return f"timezone({sql.quote_literal(arrow_type.tz)}, {cell})", True
    if pa.types.is_temporal(arrow_type) and sql_type in value_parsing.DATE_TYPES:
        return cell, True
    if sql_type not in ("VARCHAR", *value_parsing.DATE_TYPES) and (is_fractional or pa.types.is_integer(arrow_type)):
        return f"nullif({cell}, 'nan')" if pa.types.is_floating(arrow_type) else cell, True
    if is_fractional:  # pandas turns whole numbers into floats as soon as one is missing
        return f"nullif(regexp_replace({cell}::VARCHAR, '\\.0+$', ''), 'nan')", False
    return f"nullif({cell}::VARCHAR, '')", False


def _copy_to_parquet(
    connection: sql.Connection,
    table: RawTable,
    scan: str,
    columns: dict[int, tuple[str, str]],
    repeated_header: str,
    staged_path: Path,
) -> None:
    """`columns` holds SQL for each cell, which gets the name t{i}, and for its value."""
    empty_condition = " AND ".join(f"t{index} IS NULL" for index in columns)
    output_columns = [f"({empty_condition}) OR ({repeated_header}) IS true AS blank"]
    for index in columns:
        sql_type = table.columns[index].type
        default = table.columns[index].default
        value = (
            f"p{index}"
            if sql_type == "VARCHAR"
            else f"CASE WHEN {value_parsing.build_validity_sql(f'p{index}', sql_type)} THEN p{index} END"
        )
        output_columns.append(
            f"CASE WHEN t{index} IS NULL THEN ({default})::{sql_type} ELSE {value} END AS v{index}"
            if default
            else f"{value} AS v{index}"
        )
        if sql_type != "VARCHAR":
            remaining_text = value_parsing.build_remaining_text_sql(f"t{index}")
            output_columns.append(f"CASE WHEN {value} IS NULL THEN {remaining_text} END AS left{index}")
    text_columns = ", ".join(f"{cell} AS t{index}" for index, (cell, _) in columns.items())
    value_columns = ", ".join(f"{value} AS p{index}" for index, (_, value) in columns.items())
    query = (
        f"SELECT {', '.join(output_columns)} FROM (SELECT *, {value_columns} FROM (SELECT {text_columns} FROM {scan}))"
    )
    connection.execute(
        f"COPY ({query}) TO {sql.quote_literal(staged_path)} (COMPRESSION uncompressed, WRITE_BLOOM_FILTER false)"
    )


def find_header_indices(table: RawTable, header: tuple[str, ...], origin: str) -> dict[int, int]:
    actual_names = [normalize_label(cell) for cell in header]
    expected_names = [normalize_label(column.header) for column in table.columns]
    header_indices = {
        index: actual_names.index(name) for index, name in enumerate(expected_names) if name in actual_names
    }
    for index, column in enumerate(table.columns):
        if actual_names.count(expected_names[index]) > 1:
            raise UserError(f"{origin} has two columns named {column.header}. Remove or rename one.")
        if index not in header_indices and (column.required or column.header != column.name or not header_indices):
            # With no header line, these cells would be a patient's.
            is_header = header_indices or not re.search(r"\d", "".join(header))
            hint = f"Its columns are {', '.join(header):.600}." if is_header else "It may lack a header line."
            raise UserError(
                f"{origin} has no column {column.header}. {hint} Name the right column in a study file: "
                f"columns: {{{table.name}: {{{column.name}: NAME}}}}."
                + (_OPTIONAL_INPUT_HINT if table.name in ("procedures", "measurements") else "")
            )
    return header_indices


def find_unparsed_index(table: RawTable, index: int) -> int | None:
    """Return the index of the column that receives the unparsed cells of the column `index`."""
    name = table.columns[index].name + UNPARSED_SUFFIX
    return next((other for other, column in enumerate(table.columns) if column.name == name), None)
