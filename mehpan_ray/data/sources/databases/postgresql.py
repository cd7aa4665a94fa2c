"""A PostgreSQL database. Its URL may hold a password, so no message quotes the URL as it was given."""

import re
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, contextmanager, suppress
from typing import Any
from urllib.parse import quote, unquote, urlencode

import adbc_driver_postgresql.dbapi as adbc
import pyarrow as pa

from mehpan_ray.data.sources.databases import base
from mehpan_ray.data.sources.databases.base import Batch, Database, DatabaseTable, Snapshot
from mehpan_ray.data.sources.sql import quote_identifier, quote_literal
from mehpan_ray.errors import UserError

_HOST = r"(?:[\w.%-]*|\[[\da-fA-F:.]+\])(?::\d{1,5})?"
_URL = re.compile(
    r"[\w+]+://(?:(?P<user>[^:/?]*)(?::(?P<password>[^/?]*))?@)?"
    rf"(?P<hosts>{_HOST}(?:,{_HOST})*)(?:/(?P<database>[^?@:=&;\s]*))?(?:\?(?P<query>[^@]*))?"
)
_PARAMETER_NAME = re.compile(
    "schema|host|hostaddr|port|dbname|user|password|passfile|service|options|application_name|connect_timeout"
    "|ssl(mode|cert|key|password|rootcert|crl|negotiation)|gssencmode|krbsrvname|channel_binding|require_auth"
    "|target_session_attrs|keepalives(_idle|_interval|_count)?|tcp_user_timeout"
)
# With these keepalives, a server that stops responding is detected in about a minute.
_DEFAULT_PARAMETERS = {
    "connect_timeout": "10",
    "keepalives_idle": "30",
    "keepalives_interval": "10",
    "keepalives_count": "3",
    "fallback_application_name": "mehpan-ray",
    "client_encoding": "UTF8",
}
_BATCH_BYTES = 4 * 2**20
_NATIVE_TYPES = ("smallint", "integer", "bigint", "real", "double precision")
_CAUSES_BY_SQLSTATE = {
    "42501": "permission denied. Ask for USAGE on its schema and SELECT on its columns",
    "42P01": "it no longer exists",
    "55P03": "it is locked by another transaction. Repeat the command when that has finished",
}
_TABLE_QUERY = """
SELECT nspname::text, relname::text, nspname = ANY (current_schemas(false))
FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace
WHERE relkind IN ('r', 'p', 'v', 'm', 'f') AND nspname !~ '^pg_|^information_schema$'
    AND c.oid NOT IN (SELECT inhrelid FROM pg_catalog.pg_inherits)  -- a partition is read through its parent
"""


class PostgreSQL(Database):
    def __init__(self, url: str) -> None:
        parts = _URL.fullmatch(url)
        pairs = [item.partition("=") for item in ((parts and parts["query"]) or "").split("&") if item]
        if not parts or not all(separator and _PARAMETER_NAME.fullmatch(name) for name, separator, _ in pairs):
            raise UserError(
                "The PostgreSQL URL is not of the form postgresql://USER@HOST:PORT/DATABASE?schema=NAME, or has an "
                "unknown parameter. Percent-encode any of @ / ? & in a value, or put the password in ~/.pgpass."
            )
        parameters = {name: unquote(parts[name]) for name in ("user", "password") if parts[name]}
        parameters |= {"dbname": unquote(parts["database"])} if parts["database"] else {}
        parameters |= {name: unquote(value) for name, _, value in pairs}
        schema = parameters.pop("schema", "")
        self._schemas = [name.strip() for name in schema.split(",") if name.strip()]
        self._url = f"postgresql://{parts['hosts']}/?{urlencode(_DEFAULT_PARAMETERS | parameters, quote_via=quote)}"
        user = f"{parameters['user']}@" if "user" in parameters else ""
        database = parameters.get("dbname", "")
        super().__init__(
            name=re.sub(r"[^\w-]+", "_", "-".join([database or "postgresql", *self._schemas[:1]])),
            description=f"postgresql://{user}{parts['hosts']}/{database}" + (f"?schema={schema}" if schema else ""),
        )

    @contextmanager
    def open_snapshot(self) -> Iterator[Snapshot]:
        try:
            connection = adbc.connect(self._url, autocommit=True)
        except adbc.Error as error:
            raise self._create_connection_error(error) from None
        with closing(connection), closing(connection.cursor()) as cursor:
            cursor.adbc_statement.set_options(**{"adbc.postgresql.batch_size_hint_bytes": str(_BATCH_BYTES)})
            snapshot = _Snapshot(cursor, self, self._schemas)
            snapshot.begin()
            yield snapshot

    def _create_connection_error(self, error: Exception) -> UserError:
        """libpq's message names the host, user and database, and never the password."""
        cause = " ".join(str(error).rpartition("Failed to connect: ")[2].split()).rstrip(".")
        if re.search("authentication|password|pg_hba|role .* (does not exist|is not permitted)", cause):
            remedy = "Check the user, and the password in ~/.pgpass or PGPASSWORD."
            return UserError(f"{self} refused the login: {cause}. {remedy}")
        return UserError(f"Could not connect to {self}: {cause}")


class _Snapshot:
    def __init__(self, cursor: adbc.Cursor, database: Database, schemas: list[str]) -> None:
        self._cursor = cursor
        self._database = database
        self._schemas = schemas

    def begin(self) -> None:
        with self._translate_errors("its settings"):
            self._call_driver(
                self._cursor.executescript,
                "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET LOCAL DateStyle = ISO; "
                "SET LOCAL standard_conforming_strings = on; SET LOCAL synchronize_seqscans = off; "
                f"SET LOCAL lock_timeout = {int(base.LOCK_TIMEOUT_SECONDS * 1000)}",
            )

    def list_tables(self) -> list[DatabaseTable]:
        rows = self._fetch_rows(_TABLE_QUERY, "the list of tables")
        all_schemas = {schema for schema, _, _ in rows}
        schemas = {name if name in all_schemas else name.lower() for name in self._schemas}
        if absent_schemas := sorted(schemas - all_schemas):
            raise UserError(
                f"{self._database} has no table in the schema {absent_schemas[0]}. "
                f"The schemas with tables are: {', '.join(sorted(all_schemas)) or 'none':.600}."
            )
        return [
            DatabaseTable(schema=schema, name=name, is_in_search_path=schema in schemas if schemas else is_default)
            for schema, name, is_default in rows
        ]

    def list_columns(self, table: DatabaseTable) -> tuple[str, ...]:
        # The query's lock lasts until the end of the transaction. It delays TRUNCATE, which ignores snapshots.
        self._fetch_rows(f"SELECT 1 FROM {table.sql_name} LIMIT 0", f"the table {table}")
        return tuple(self._read_types(table))

    def read_batches(self, table: DatabaseTable, sql_types: Mapping[str, str]) -> Iterator[Batch]:
        types = self._read_types(table)
        columns = ", ".join(_build_column_sql(name, types[name], sql_type) for name, sql_type in sql_types.items())
        with self._translate_errors(f"the table {table}"):
            self._call_driver(self._cursor.execute, f"SELECT {columns} FROM {table.sql_name}")
            reader = self._call_driver(self._cursor.fetch_record_batch)
            while (batch := self._call_driver(next, reader, None)) is not None:
                yield batch.columns

    def _read_types(self, table: DatabaseTable) -> dict[str, str]:
        query = (
            "SELECT attname::text, atttypid::regtype::text FROM pg_catalog.pg_attribute "
            f"WHERE attrelid = {quote_literal(table.sql_name)}::regclass AND attnum > 0 AND NOT attisdropped "
            "ORDER BY attnum"
        )
        return dict(self._fetch_rows(query, f"the table {table}"))

    def _fetch_rows(self, query: str, subject: str) -> list[Any]:
        with self._translate_errors(subject):
            self._call_driver(self._cursor.execute, query)
            return self._call_driver(self._cursor.fetchall)

    def _call_driver(self, function: Callable[..., Any], *arguments: object) -> Any:
        """Call in another thread. The driver can block for long, and the main thread must handle signals."""
        with ThreadPoolExecutor(1) as executor:
            future = executor.submit(function, *arguments)
            try:
                # The driver imports any installed Polars, after which SIGINT does not end a wait without a timeout.
                while not wait([future], timeout=0.2).done:
                    pass
                return future.result()
            except KeyboardInterrupt:
                with suppress(adbc.Error):
                    self._cursor.adbc_cancel()
                raise

    @contextmanager
    def _translate_errors(self, subject: str) -> Iterator[None]:
        try:
            yield
        except (adbc.Error, OSError, pa.ArrowException) as error:
            raise UserError(f"{self._database}, reading {subject}: {self._describe_error(error)}.") from None

    def _describe_error(self, error: Exception) -> str:
        """The server's message is not shown, since it may quote a row. An error among the rows has no SQLSTATE."""
        try:
            self._call_driver(self._cursor.executescript, "ROLLBACK")
        except adbc.Error:
            return "the connection was lost. Check the server and the network, and repeat the command"
        if "statement timeout" in str(error):
            return "the server cancelled the query. Ask for a longer statement_timeout"
        state = getattr(error, "sqlstate", None) or ""
        return _CAUSES_BY_SQLSTATE.get(state, "the query failed on the server, whose log has the message")


def _build_column_sql(name: str, column_type: str, sql_type: str) -> str:
    """Dates are read as text, since the driver's conversion overflows on `infinity`."""
    column = quote_identifier(name)
    if column_type in _NATIVE_TYPES:
        return column
    if column_type == "numeric" and sql_type == "DOUBLE":
        return f"{column}::float8"
    if column_type == "interval":
        return f"(extract(epoch FROM {column}) / 86400)::float8"
    return f"{column}::timestamp::text" if column_type == "timestamp with time zone" else f"{column}::text"
