"""Parses the texts that the first pass left, and exposes a table's staged files as the view raw.NAME."""

import re
from itertools import compress

from mehpan_ray.data.sources import sql, value_parsing
from mehpan_ray.data.sources.first_pass import StagedFile, find_unparsed_index
from mehpan_ray.data.sources.ingestion_report import READ, UNREADABLE
from mehpan_ray.data.sources.layout import Column, RawTable
from mehpan_ray.data.study import Study
from mehpan_ray.errors import UserError


def create_view(
    connection: sql.Connection, table: RawTable, parts: list[StagedFile], study: Study, unique_prefix: str
) -> dict[str, int]:
    """Parse the texts that the first pass left, and create raw.NAME over `parts`. Return its row counts by status."""
    present_indices = sorted({index for part in parts for index in part.header_indices})
    values = [
        f"v{index}" if index in present_indices else f"NULL::{column.type}"
        for index, column in enumerate(table.columns)
    ]
    source = "(SELECT true AS blank)"
    joins = ""
    row_filters = ["NOT blank"]
    if parts:
        files = ", ".join(sql.quote_path(part.staged_path) for part in parts)
        source = f"read_parquet([{files}], union_by_name = true, hive_partitioning = false)"
    typed_indices = [index for index in present_indices if table.columns[index].type != "VARCHAR"]
    for index in list(typed_indices):
        if (text_index := find_unparsed_index(table, index)) is not None:
            values[text_index] = f"left{index}"
            typed_indices.remove(index)
    counts = ", ".join(["count(*)", "count(*) FILTER (blank)", *(f"count(left{index})" for index in typed_indices)])
    [(row_count, blank_count, *remaining_counts)] = connection.execute(f"SELECT {counts} FROM {source}").fetchall()
    for index in compress(typed_indices, remaining_counts):
        text_query = f"SELECT DISTINCT left{index} AS text FROM {source} WHERE left{index} IS NOT NULL AND NOT blank"
        result_table = sql.quote_identifier(f"{unique_prefix}-{index}")
        is_ambiguous = value_parsing.parse_remaining_values(
            connection, text_query, table.columns[index].type, study, table.name, result_table
        )
        if study.unreadable == "stop" or is_ambiguous:
            _refuse_unreadable(connection, table.columns[index], index, parts, result_table, is_ambiguous=is_ambiguous)
        values[index] = f"coalesce(v{index}, {result_table}.value)"
        joins += f" LEFT JOIN {result_table} ON left{index} = {result_table}.text"
        row_filters.append(f"(left{index} IS NULL OR {result_table}.value IS NOT NULL)")
    view = f"raw.{sql.quote_identifier(table.name)}"
    names = ", ".join(
        f"{value_parsing.build_missing_mask_sql(value, column.type, column.default, study)} "
        f"AS {sql.quote_identifier(column.name)}"
        for value, column in zip(values, table.columns, strict=True)
    )
    connection.execute(f"CREATE VIEW {view} AS SELECT {names} FROM {source}{joins} WHERE {' AND '.join(row_filters)}")
    if not parts:
        return {}
    readable_count = row_count - blank_count
    if joins:
        [(readable_count,)] = connection.execute(f"SELECT count(*) FROM {view}").fetchall()
    excluded_counts = {
        "empty row or repeated header": blank_count,
        UNREADABLE: row_count - blank_count - readable_count,
    }
    return {READ: row_count} | {reason: count for reason, count in excluded_counts.items() if count}


def _refuse_unreadable(
    connection: sql.Connection,
    column: Column,
    index: int,
    parts: list[StagedFile],
    result_table: str,
    *,
    is_ambiguous: bool,
) -> None:
    unreadable = f"SELECT text FROM {result_table} WHERE value IS NULL"
    if not (texts := {text for (text,) in connection.execute(unreadable).fetchall()}):
        return
    for part in (part for part in parts if index in part.header_indices):
        [(count, example)] = connection.execute(
            f"SELECT count(*), min(left{index}) FROM read_parquet({sql.quote_path(part.staged_path)}) "
            f"WHERE left{index} IN ({unreadable}) AND NOT blank"
        ).fetchall()
        if not count:
            continue
        header = part.header[part.header_indices[index]]
        if part.delimited:
            cells = (
                (line, re.sub(value_parsing.TIME_PATTERN, "", cell))
                for line, cell in part.delimited.read_column(part.header_indices[index])
            )
            line, example = next(((line, text) for line, text in cells if text in texts), (0, example))
            location = f"line {line:,}"
        else:
            assert part.parquet_path
            remaining_text = value_parsing.build_remaining_text_sql(sql.quote_identifier(part.parquet_names[index]))
            [(row,)] = connection.execute(
                f"SELECT min(file_row_number) + 1 FROM read_parquet({sql.quote_path(part.parquet_path)}) "
                f"WHERE trim({remaining_text}) IN ($1, $1 || '.0')",
                [example],
            ).fetchall()
            location = f"row {row}"
        raise UserError(
            f"{part.origin}, column {header.strip()}: {count:,} unreadable "
            f"{'cell, on' if count == 1 else 'cells, one of them on'} {location}. "
            + value_parsing.format_parse_error(column.type, example, is_ambiguous=is_ambiguous)
            + ("." if is_ambiguous else "; `unreadable: drop` leaves such rows out and counts them.")
        )
