"""A DuckDB file."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import duckdb
import pyarrow as pa

from mehpan_ray.data.sources import sql
from mehpan_ray.data.sources.databases import base
from mehpan_ray.data.sources.databases.base import Batch, Database, DatabaseFile, DatabaseTable, Snapshot
from mehpan_ray.errors import UserError

_CATALOG = "mehpan_source"
_NATIVE_TYPE = re.compile(r"U?(TINY|SMALL|BIG)INT|U?INTEGER|FLOAT|DOUBLE|DECIMAL\(.*\)|DATE|TIMESTAMP[\w ]*")


class DuckDBFile(DatabaseFile):
    @contextmanager
    def open_snapshot(self) -> Iterator[Snapshot]:
        try:
            with sql.connect() as connection:
                connection.execute(
                    f"ATTACH {sql.quote_literal(self._path)} AS {_CATALOG} (TYPE duckdb, READ_ONLY); USE {_CATALOG}; "
                    "SET preserve_insertion_order = true; BEGIN"
                )
                yield _Snapshot(connection, self)
        except duckdb.Error as error:
            raise _create_error(self, error) from None


def _create_error(database: Database, error: Exception) -> UserError:
    """Only the errors that cannot quote a row are shown."""
    if re.search("Could not set lock|file handle conflict", str(error)):
        return UserError(f"{database} is locked by a connection that may write to it. Close it, or make it read-only.")
    if isinstance(error, duckdb.CatalogException | duckdb.BinderException):
        return UserError(f"{database} could not be read: {str(error).splitlines()[0]}")
    return UserError(
        f"{database} could not be read ({type(error).__name__}). It may be damaged, encrypted or from a later "
        "version of DuckDB, or one of its views may fail."
    )


class _Snapshot:
    def __init__(self, connection: sql.Connection, database: Database) -> None:
        self._connection = connection
        self._database = database

    def list_tables(self) -> list[DatabaseTable]:
        rows = self._connection.execute(
            "SELECT table_schema, table_name FROM information_schema.tables WHERE table_catalog = current_database()"
        )
        return [DatabaseTable(schema=schema, name=name) for schema, name in rows.fetchall()]

    def list_columns(self, table: DatabaseTable) -> tuple[str, ...]:
        return tuple(self._read_types(table))

    def read_batches(self, table: DatabaseTable, sql_types: Mapping[str, str]) -> Iterator[Batch]:
        types = self._read_types(table)
        columns = ", ".join(_build_column_sql(sql.quote_identifier(name), types[name]) for name in sql_types)
        try:
            for batch in self._connection.sql(f"SELECT {columns} FROM {table.sql_name}").to_arrow_reader(
                base.BATCH_ROWS
            ):
                yield batch.columns
        except (duckdb.Error, OSError, pa.ArrowException) as error:  # the Arrow stream wraps DuckDB's errors
            raise _create_error(self._database, error) from None

    def _read_types(self, table: DatabaseTable) -> dict[str, str]:
        rows = self._connection.execute(f"DESCRIBE FROM {table.sql_name}").fetchall()
        return {name: column_type for name, column_type, *_ in rows}


def _build_column_sql(column: str, column_type: str) -> str:
    if column_type == "INTERVAL":
        return f"epoch({column}) / 86400"
    return column if _NATIVE_TYPE.fullmatch(column_type) else f"{column}::VARCHAR"
