"""DuckDB connections that download nothing and spill only to `scratch_directory`, and SQL quoting."""

import glob
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import duckdb

Connection = duckdb.DuckDBPyConnection


@contextmanager
def connect(scratch_directory: Path | None = None) -> Iterator[Connection]:
    connection = duckdb.connect(
        config={
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "allow_community_extensions": False,
            "python_enable_replacements": False,
            "preserve_insertion_order": False,
            "temp_directory": str(scratch_directory / "spill") if scratch_directory else "",
        }
    )
    connection.execute("SET enable_progress_bar = false; SET TimeZone = 'UTC'; CREATE SCHEMA raw")
    try:
        yield connection
    except RuntimeError as error:
        if str(error) == "Query interrupted":  # how DuckDB reports SIGINT
            raise KeyboardInterrupt from None
        raise
    finally:
        connection.close()


def quote_literal(value: object) -> str:
    return "'" + str(value).replace("'", "''") + "'"


def quote_identifier(value: str) -> str:
    return '"' + value.replace('"', '""') + '"'


def quote_path(path: Path) -> str:
    """DuckDB interprets every path as a glob pattern."""
    return quote_literal(glob.escape(str(path)))
