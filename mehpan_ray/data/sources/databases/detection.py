"""Determines the kind of source that a `source` setting names. A driver is imported only for its own kind."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from mehpan_ray.arguments import require_paths
from mehpan_ray.data.sources.databases.base import Database
from mehpan_ray.errors import UserError

_DATABASE_SUFFIXES = (".sqlite", ".sqlite3", ".db", ".db3", ".duckdb", ".ddb")
_CONNECTION_STRING = re.compile(r"^\s*[a-z][\w+:-]+:/|\b(password|pwd|dbname)\s*=|^[^/]*:.*@", re.IGNORECASE)


def is_connection_string(source: object) -> bool:
    """Whether `source` is a URL or a list of connection parameters, of any database, and so may hold a password."""
    is_text = isinstance(source, str | os.PathLike)
    return is_text and bool(_CONNECTION_STRING.search(str(source))) and not os.path.lexists(str(source))


def resolve_source(source: object, base_directory: Path) -> Path | Database:
    """Return the database that `source` names, or else its absolute path, which may not exist."""
    if isinstance(source, Mapping):
        from mehpan_ray.data.sources.databases.dataframes import DataFrames

        return DataFrames(source)
    require_paths(source=source)
    text = str(source).strip()
    if not is_connection_string(text):
        path = (base_directory / Path(text).expanduser()).resolve()
        return find_database_file(path) or path
    if not re.match(r"postgres(ql)?(\+\w+)?://", text, re.IGNORECASE):
        raise UserError(
            "The only supported connection string is postgresql://USER@HOST/DATABASE, given as text. "
            "For a SQLite or DuckDB file, give its path."
        )
    from mehpan_ray.data.sources.databases.postgresql import PostgreSQL

    return PostgreSQL(text)


def find_database_file(path: Path) -> Database | None:
    """Return the database in the file `path`, by its signature, whatever its suffix."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        signature = file.read(16)
    if signature == b"SQLite format 3\0":
        from mehpan_ray.data.sources.databases.sqlite import SQLiteFile

        return SQLiteFile(path.resolve())
    if signature[8:12] == b"DUCK":
        from mehpan_ray.data.sources.databases.duckdb_file import DuckDBFile

        return DuckDBFile(path.resolve())
    if path.suffix.lower() in _DATABASE_SUFFIXES:
        raise UserError(f"{path} is not a SQLite or DuckDB file, or is empty, damaged or encrypted. Copy it again.")
    return None
