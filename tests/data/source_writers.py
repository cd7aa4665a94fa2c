"""Writes DataFrames as each kind of source, and starts a private PostgreSQL server."""

import os
import shutil
import sqlite3
import subprocess
import tempfile
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import adbc_driver_postgresql.dbapi as adbc
import duckdb
import pyarrow as pa
import pyreadstat

PASSWORD = "s3cr@t/w?rd"
INITDB = max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=shutil.which("initdb"))
READSTAT = shutil.which("readstat")


@dataclass(frozen=True)
class PostgreSQLServer:
    """It listens on a Unix socket only. The role `reader` needs PASSWORD."""

    socket_directory: Path

    def get_url(self, user="postgres", query=""):
        return f"postgresql://{user}@{quote(str(self.socket_directory), safe='')}/postgres{query}"

    def connect(self):
        return adbc.connect(self.get_url(), autocommit=True)

    def execute(self, script):
        with self.connect() as connection, connection.cursor() as cursor:
            cursor.executescript(script)

    def write_tables(self, frames, schema):
        self.execute(f"DROP SCHEMA IF EXISTS {schema} CASCADE; CREATE SCHEMA {schema}")
        with self.connect() as connection, connection.cursor() as cursor:
            for name, frame in frames.items():
                cursor.adbc_ingest(name, pa.Table.from_pandas(frame, preserve_index=False), db_schema_name=schema)
        self.execute(
            f"GRANT USAGE ON SCHEMA {schema} TO reader; GRANT SELECT ON ALL TABLES IN SCHEMA {schema} TO reader"
        )
        return self.get_url(query=f"?schema={schema}")


@contextmanager
def start_postgresql():
    # Not under pytest's directory: another user must reach it, and a socket's path has a short limit.
    with tempfile.TemporaryDirectory(prefix="pg-", dir="/tmp") as directory:
        user = "nobody" if os.getuid() == 0 else None  # the server refuses to run as root
        if user:
            shutil.chown(directory, user)

        def run_program(name, *arguments):
            command = [Path(INITDB).with_name(name), "--pgdata=data", *arguments]
            subprocess.run(command, cwd=directory, user=user, check=True, stdout=subprocess.DEVNULL)

        run_program("initdb", "--username=postgres", "--auth=trust", "--no-sync", "--encoding=UTF8", "--locale=C")
        Path(directory, "data/pg_hba.conf").write_text("local all postgres trust\nlocal all all scram-sha-256\n")
        options = f"-c listen_addresses='' -c unix_socket_directories={directory} -c fsync=off -c timezone=Asia/Seoul"
        run_program("pg_ctl", "--log=server.log", f"--options={options}", "start")
        try:
            server = PostgreSQLServer(Path(directory))
            server.execute(f"CREATE ROLE reader LOGIN PASSWORD '{PASSWORD}'")
            yield server
        finally:
            run_program("pg_ctl", "--mode=immediate", "stop")


def write_sqlite(frames, directory):
    with closing(sqlite3.connect(path := directory / "extract.sqlite")) as connection:
        for name, frame in frames.items():
            frame.to_sql(name, connection, index=False)
    return path


def write_duckdb(frames, directory):
    with duckdb.connect(path := directory / "extract.duckdb") as connection:
        for name, frame in frames.items():
            connection.from_arrow(pa.Table.from_pandas(frame, preserve_index=False)).create(name)
    return path


def _define_file_writer(suffix, write_frame):
    def write_files(frames, directory):
        for name, frame in frames.items():
            write_frame(frame, directory / f"{name}{suffix}")
        return directory

    return write_files


def _write_sas7bdat(frame, path):
    """pyreadstat does not write this format, but ReadStat's command converts to it, without the date formats."""
    dates = {
        name: column.dt.strftime("%Y%m%d").astype(float) for name, column in frame.select_dtypes("datetime").items()
    }
    with tempfile.TemporaryDirectory() as directory:
        pyreadstat.write_dta(frame.assign(**dates), source_path := Path(directory, "table.dta"))
        subprocess.run([READSTAT, source_path, path], check=True, capture_output=True)


WRITERS = {
    "csv": _define_file_writer(".csv", lambda frame, path: frame.to_csv(path, index=False)),
    "parquet": _define_file_writer(".parquet", lambda frame, path: frame.to_parquet(path)),
    "stata": _define_file_writer(".dta", lambda frame, path: frame.to_stata(path, write_index=False, version=118)),
    "sas": _define_file_writer(".xpt", pyreadstat.write_xport),
    **({"sas7bdat": _define_file_writer(".sas7bdat", _write_sas7bdat)} if READSTAT else {}),
    "sqlite": write_sqlite,
    "duckdb": write_duckdb,
    "dataframes": lambda frames, _directory: frames,
}
