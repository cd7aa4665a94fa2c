"""A SQLite file. A column may mix types, so it is read as Python values."""

import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from operator import itemgetter

from mehpan_ray.data.sources.databases import base
from mehpan_ray.data.sources.databases.base import Batch, DatabaseFile, DatabaseTable, Snapshot
from mehpan_ray.data.sources.sql import quote_identifier
from mehpan_ray.errors import UserError

_CAUSES_BY_ERROR_CODE = {
    sqlite3.SQLITE_BUSY: "is locked by another program that is writing to it. Repeat the command when it has finished",
    sqlite3.SQLITE_CORRUPT: "is a damaged SQLite file. Copy it again",
    sqlite3.SQLITE_NOTADB: "is damaged, encrypted, or not a SQLite file. Copy or export it again",
    sqlite3.SQLITE_CANTOPEN: "cannot be opened. Check its permissions; in WAL mode its directory must be writable",
    sqlite3.SQLITE_READONLY: "has an unfinished transaction, or is in WAL mode in a read-only directory. Open it once "
    "with sqlite3, in a writable directory",
}


class SQLiteFile(DatabaseFile):
    @contextmanager
    def open_snapshot(self) -> Iterator[Snapshot]:
        uri = f"{self._path.as_uri()}?mode=ro"
        try:
            with closing(sqlite3.connect(uri, uri=True, timeout=base.LOCK_TIMEOUT_SECONDS)) as connection:
                connection.set_progress_handler(lambda: 0, 1_000_000)  # lets a signal handler run in a slow view
                connection.execute("BEGIN")
                yield _Snapshot(connection)
        except sqlite3.Error as error:
            if not (
                code := getattr(error, "sqlite_errorcode", None)
            ):  # the message of a decoding error quotes the cell
                raise UserError(f"{self} holds text that is not UTF-8. Export it again as UTF-8.") from None
            if code == sqlite3.SQLITE_INTERRUPT:
                raise KeyboardInterrupt from None
            cause = _CAUSES_BY_ERROR_CODE.get(code & 0xFF, f"could not be read: {error}")
            raise UserError(f"{self} {cause}.") from None


class _Snapshot:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    def list_tables(self) -> list[DatabaseTable]:
        rows = self._connection.execute("SELECT name FROM sqlite_master WHERE type IN ('table', 'view')")
        return [DatabaseTable(name=name) for (name,) in rows if not name.startswith("sqlite_")]

    def list_columns(self, table: DatabaseTable) -> tuple[str, ...]:
        cursor = self._connection.execute(f"SELECT * FROM {table.sql_name} LIMIT 0")
        return tuple(name for name, *_ in cursor.description)

    def read_batches(self, table: DatabaseTable, sql_types: Mapping[str, str]) -> Iterator[Batch]:
        columns = ", ".join(map(quote_identifier, sql_types))
        cursor = self._connection.execute(f"SELECT {columns} FROM {table.sql_name}")
        while rows := cursor.fetchmany(base.BATCH_ROWS):
            yield [list(map(itemgetter(index), rows)) for index in range(len(sql_types))]
