"""Detects an extract's layout, and finds the files or database tables of each of its tables.

A layout is one SQL file. It declares the tables that it reads, as `CREATE TABLE raw.NAME`, and defines the view
diagnoses and optionally medications, patients, labels and a few more. docs/input.md has the whole contract.
"""

import re
from dataclasses import dataclass
from pathlib import Path

import duckdb

from mehpan_ray.data.sources import sql
from mehpan_ray.data.sources.databases.base import Database, DatabaseTable
from mehpan_ray.data.sources.databases.table_lookup import describe_catalog, find_database_tables
from mehpan_ray.data.sources.maps import normalize_label
from mehpan_ray.data.sources.table_files import find_single_parquet, find_table_files
from mehpan_ray.data.study import Study
from mehpan_ray.errors import UserError

LAYOUTS = Path(__file__).with_name("layouts")
FORMATS = ("omop", "mimic", "synthea", "meds", "tables")
PATIENT_TABLES = ("patients", "person")  # the raw table whose further columns a study can name; its id is first
MAX_FILE_COUNT = 100_000
MAX_EXTRACT_BYTES = 500 * 10**9
_NEWER_INPUT_COMMENT = "optional from input revision 3"  # an earlier run never read the table


@dataclass(frozen=True, kw_only=True)
class Column:
    name: str
    type: str  # VARCHAR, DATE, TIMESTAMP, DOUBLE or BIGINT
    required: bool  # in the header; its cells may still be empty
    default: str | None  # SQL, for the empty cells of a column that is there
    header: str  # the column's name in the files
    is_further: bool = False  # named by the study's `subgroups` or `baseline_scores`, and not by the layout


@dataclass(frozen=True, kw_only=True)
class RawTable:
    name: str
    columns: tuple[Column, ...]
    files: tuple[Path | DatabaseTable, ...]
    optional: bool
    is_skipped: bool = False  # the study does not read it, so it has no `files`


@dataclass(frozen=True, kw_only=True)
class Layout:
    name: str
    script: str
    tables: tuple[RawTable, ...]

    @property
    def files(self) -> list[Path]:
        return [file for table in self.tables for file in table.files if isinstance(file, Path)]

    @property
    def missing_tables(self) -> list[str]:
        return [table.name for table in self.tables if not table.files and not table.optional]


def find_layout(study: Study) -> Layout:
    catalog = None
    if isinstance(study.source, Database):
        with study.source.open_snapshot() as snapshot:
            catalog = sorted(snapshot.list_tables(), key=str)
    with sql.connect() as connection:
        format_names = [study.format] if study.format else FORMATS
        candidates = [_load_layout(connection, name, study, catalog) for name in format_names]
    partial_matches = [
        layout for layout in candidates if any(table.files and not table.optional for table in layout.tables)
    ]
    if (
        len(partial_matches) > 1 and "data" not in study.files
    ):  # MEDS takes any lone Parquet file, so it has the lowest priority
        candidates = [layout for layout in partial_matches if layout.name != "meds"]
    complete_matches = [layout for layout in candidates if not layout.missing_tables]
    if len(complete_matches) > 1:
        names = " and ".join(layout.name for layout in complete_matches)
        raise UserError(f"{study.source} fits the layouts {names}. Choose one with `format:` in a study file.")
    if not complete_matches:
        nearest = max(reversed(candidates), key=lambda layout: sum(bool(table.files) for table in layout.tables))
        table = nearest.missing_tables[0]
        remedy = (
            f"Add {table}.csv (or .tsv, .csv.gz, .parquet, .dta, .sas7bdat, .xpt, or a directory of parts), or name "
            f"its file in a study file: files: {{{table}: NAME.csv}}. For a database file, give its own path."
            if catalog is None
            else f"{describe_catalog(catalog)} To read one as {table}, name it in the study: files: {{{table}: NAME}}."
        )
        raise UserError(
            f"{study.source} has no table {table}, which the layout `{nearest.name}` needs. {remedy}"
            + ("" if study.format else f" The layouts are {', '.join(FORMATS)}.")
        )
    _check_names(complete_matches[0], study)
    files = complete_matches[0].files
    if len(files) > MAX_FILE_COUNT or sum(file.stat().st_size for file in files) > MAX_EXTRACT_BYTES:
        raise UserError(
            f"{study.source} exceeds the limit of {MAX_FILE_COUNT:,} files or {MAX_EXTRACT_BYTES // 10**9} GB. "
            "Export only the patients and columns that the study needs."
        )
    return complete_matches[0]


def run_script(connection: sql.Connection, name: str, script: str, *, declarations: bool) -> None:
    """Run the statements that declare raw tables if `declarations`, and otherwise all the others."""
    try:
        for statement in connection.extract_statements(script):
            is_declaration = re.match(
                r"(\s|--.*\n|/\*(?s:.*?)\*/)*(CREATE|COMMENT\s+ON)\s+TABLE\s+raw\.", statement.query, re.I
            )
            if bool(is_declaration) == declarations:
                connection.execute(statement)
    except duckdb.Error as error:
        raise create_layout_error(name, error) from None


def create_layout_error(name: str, error: duckdb.Error) -> UserError:
    if isinstance(
        error, duckdb.ParserException | duckdb.BinderException | duckdb.CatalogException | duckdb.IOException
    ):
        return UserError(f"Layout {name}: {error}")
    # Other errors quote the row at fault.
    return UserError(
        f"Layout {name} failed on the data ({type(error).__name__}). Declare dates and numbers as DATE and DOUBLE "
        "in a raw table, instead of casting them, and the message will name the file, column and line."
    )


def _load_layout(
    connection: sql.Connection, format_name: str, study: Study, catalog: list[DatabaseTable] | None
) -> Layout:
    """`catalog` has the tables of a source that is a database."""
    path = LAYOUTS / f"{format_name.lower()}.sql" if format_name.lower() in FORMATS else Path(format_name)
    if path.suffix.lower() != ".sql" or not path.is_file():
        raise UserError(f"format must be one of {', '.join(FORMATS)}, or the path of a .sql file; got {format_name!r}.")
    name = path.stem if path.parent == LAYOUTS else path.name
    script = path.read_text("utf-8-sig", "replace")
    connection.execute("DROP SCHEMA raw CASCADE; CREATE SCHEMA raw")
    run_script(connection, name, script, declarations=True)
    tables = []
    table_query = "SELECT table_name, comment FROM duckdb_tables() WHERE schema_name = 'raw' ORDER BY table_oid"
    for table, comment in connection.execute(table_query).fetchall():
        headers = {
            normalize_label(layout_name): file_name for layout_name, file_name in study.columns.get(table, {}).items()
        }
        columns = tuple(
            Column(
                name=column,
                type=sql_type,
                required=is_nullable == "NO",
                default=default,
                header=headers.get(normalize_label(column), column),
            )
            for column, sql_type, is_nullable, _, default, _ in connection.execute(
                f"DESCRIBE raw.{sql.quote_identifier(table)}"
            ).fetchall()
        )
        files: tuple[Path | DatabaseTable, ...]
        is_skipped = (table == "labels" and not study.cohort.use_labels) or (
            comment == _NEWER_INPUT_COMMENT and study.input_revision < 3
        )
        if table in PATIENT_TABLES:
            columns += _declare_further_columns(columns, study)
        if is_skipped:
            files = ()
        elif catalog is not None:
            files = find_database_tables(table, catalog, study)
        else:
            files = find_table_files(table, study)
            if (name, table) == ("meds", "data") and not files:
                files = find_single_parquet(study.source_path)
        is_optional = comment in ("optional", _NEWER_INPUT_COMMENT)
        tables.append(RawTable(name=table, columns=columns, files=files, optional=is_optional, is_skipped=is_skipped))
    return Layout(name=name, script=script, tables=tuple(tables))


def _declare_further_columns(declared: tuple[Column, ...], study: Study) -> tuple[Column, ...]:
    declared_labels = {normalize_label(column.name) for column in declared}
    names_by_label = {normalize_label(name): name for name in study.patient_column_names}
    headers = {
        normalize_label(name): header
        for table in PATIENT_TABLES
        for name, header in study.columns.get(table, {}).items()
    }
    return tuple(
        Column(
            name=name, type="VARCHAR", required=False, default=None, header=headers.get(label, name), is_further=True
        )
        for label, name in names_by_label.items()
        if label not in declared_labels
    )


def _check_names(layout: Layout, study: Study) -> None:
    tables = {table.name: [column.name for column in table.columns] for table in layout.tables}
    formats = study.date_format if isinstance(study.date_format, dict) else {}
    for setting, table_names in (("files", study.files), ("columns", study.columns), ("date_format", formats)):
        for table in table_names:
            if table not in tables:
                raise UserError(
                    f"{setting}: the layout `{layout.name}` has no table {table}, only {', '.join(tables)}."
                )
    for table, column_map in study.columns.items():
        for column in column_map:
            if normalize_label(column) not in map(normalize_label, tables[table]):
                raise UserError(
                    f"columns: {table} has no column {column}, only {', '.join(tables[table])}. "
                    "Write the layout's name first and the file's second, as in {patient_id: PTNO}."
                )
