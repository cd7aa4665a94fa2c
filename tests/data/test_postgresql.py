"""PostgreSQL, against a real server: types, snapshots, failures and passwords."""

import signal
import threading
import time
import traceback
from urllib.parse import quote

import pytest

from mehpan_ray import prepare
from mehpan_ray.data.load import load_cohort
from mehpan_ray.data.sources import first_pass
from mehpan_ray.data.sources.databases import base
from mehpan_ray.errors import UserError
from tests.data.extracts import EXPECTED, decode_cohort, write_extract
from tests.data.source_writers import PASSWORD
from tests.data.test_sources import FRAMES

ENCODED_PASSWORD = quote(PASSWORD, safe="")
SECRET = PASSWORD[:4]  # in each spelling of the password, and in each wrong one


def get_error_text(data):
    """Return the message and the whole traceback."""
    with pytest.raises(UserError) as caught:
        load_cohort(data)
    return "".join(traceback.format_exception(caught.value))


def test_postgresql_types_partitions_and_names(postgresql):
    url = postgresql.write_tables({}, "types")
    postgresql.execute("""
        SET search_path = types;
        CREATE TYPE kinds AS ENUM ('outpatient', 'inpatient');
        CREATE TABLE diagnoses ("Patient ID" numeric(20), date timestamptz, code char(8), kind kinds, note bytea)
            PARTITION BY RANGE (date);
        CREATE TABLE diagnoses_2010 PARTITION OF diagnoses DEFAULT;
        INSERT INTO diagnoses VALUES (12345678901234567891, '2010-01-15 00:30+09', 'I10', 'outpatient'),
            (12345678901234567891, '2012-05-25 12:00+09', 'I21.4', 'inpatient');
        CREATE TABLE "r""x" (patient_id text, date date, code int, period interval, stop date);
        INSERT INTO "r""x" VALUES ('12345678901234567891', '2010-01-15', 11, '36 hours', 'infinity');
        CREATE VIEW medications AS SELECT * FROM "r""x";
    """)
    expected = ("cardiovascular", [("2010-01-15", "I10", "outpatient")], [("2010-01-15", "11", "unknown", 1.5)])
    for files in ({}, {"medications": 'types.r"x'}):
        cohort = load_cohort({"source": url, "files": files, "cohort": {"data_end": "2020-01-01"}})
        assert decode_cohort(cohort) == {"12345678901234567891": expected}


def test_tables_are_one_snapshot_and_never_cached(postgresql, tmp_path, monkeypatch):
    url = postgresql.write_tables(FRAMES, "snapshot")
    export_batches = first_pass.export_batches

    def export_and_delete(*arguments):
        export_batches(*arguments)
        postgresql.execute("DELETE FROM snapshot.medications")

    monkeypatch.setattr(first_pass, "export_batches", export_and_delete)
    assert decode_cohort(load_cohort(url, cache=tmp_path)) == EXPECTED
    assert decode_cohort(load_cohort(url, cache=tmp_path))["00712"][2] == []


@pytest.mark.parametrize("form", ["url", "query", "environment", "file"])
def test_password_reaches_no_output(form, postgresql, tmp_path, monkeypatch, capfd):
    postgresql.write_tables(FRAMES, "cdm")
    user = f"reader:{ENCODED_PASSWORD}" if form == "url" else "reader"
    data = postgresql.get_url(user, "?schema=cdm" + (f"&password={ENCODED_PASSWORD}" if form == "query" else ""))
    if form == "query":
        data = str(write_extract(tmp_path / "study", {}, f"source: {data}"))
    elif form == "environment":
        monkeypatch.setenv("PGPASSWORD", PASSWORD)
    elif form == "file":
        (password_file := tmp_path / ".pgpass").write_text(f"*:*:*:reader:{PASSWORD}")
        password_file.chmod(0o600)
        monkeypatch.setenv("PGPASSFILE", str(password_file))
    monkeypatch.chdir(tmp_path)
    prepare.main(data)
    [output_directory] = (tmp_path / "results").iterdir()
    assert output_directory.name == ("study-cohort" if form == "query" else "postgres-cdm-cohort")
    assert not any(SECRET.encode() in path.read_bytes() for path in output_directory.rglob("*") if path.is_file())
    assert SECRET not in "".join(capfd.readouterr())


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("postgresql://reader:{secret}@{host}/postgres", "refused the login"),
        ("postgresql+psycopg2://reader:{secret}@{secret}@{host}/postgres", "refused the login"),
        ("postgresql://reader@{host}/postgres?password={secret}#{secret}", "refused the login"),
        ("postgresql://reader:{secret}@{host}%2Fabsent/postgres", "Could not connect"),
        ("postgresql://postgres:{secret}@{host}/absent", 'database "absent" does not exist'),
        ("postgresql://postgres:{secret}@{host}/postgres?schema=absent", "no table in the schema absent"),
        ("postgresql://postgres:{secret}@{host}/postgres", "has no table diagnoses"),
        ("postgresql://reader:{secret}/{secret}@{host}/postgres", "Percent-encode"),
        ("postgresql://reader:12/{secret}@{host}/postgres", "Percent-encode"),
        ("postgresql://reader:{secret}/postgres", "Percent-encode"),
        ("postgresql://reader@{host}/postgres?password=a&{secret}=b", "Percent-encode"),
        ("mysql://reader:{secret}@{host}/postgres", "only supported"),
        ("host={host} password={secret}", "only supported"),
        ("reader:{secret}@{host}/postgres", "only supported"),
    ],
)
def test_failed_connection_is_explained_without_the_password(template, expected, postgresql):
    text = get_error_text(template.format(secret=SECRET, host=quote(str(postgresql.socket_directory), safe="")))
    assert expected in text
    assert SECRET not in text


@pytest.mark.parametrize(
    ("code_sql", "expected"),
    [
        ("CASE WHEN n < 30000 OR pg_terminate_backend(pg_backend_pid()) THEN 'I10' END", "the connection was lost"),
        ("(CASE WHEN n < 30000 THEN '1' ELSE 'x90210' END)::int", "failed on the server"),
        ("nextval('failing.counter')", "failed on the server"),  # the transaction is read-only
    ],
)
def test_failure_during_a_table_is_never_a_short_table(code_sql, expected, postgresql, monkeypatch):
    monkeypatch.setattr("mehpan_ray.data.sources.databases.postgresql._BATCH_BYTES", 10_000)
    url = postgresql.write_tables({}, "failing")
    postgresql.execute(f"""
        CREATE SEQUENCE failing.counter;
        CREATE VIEW failing.diagnoses AS
        SELECT n AS patient_id, '2010-01-01' AS date, {code_sql} AS code FROM generate_series(1, 31000) AS n
    """)
    text = get_error_text(url)
    assert "reading the table failing.diagnoses" in text
    assert expected in text
    assert "x90210" not in text


def test_interrupt_cancels_a_slow_query(postgresql):
    url = postgresql.write_tables({}, "slow")
    postgresql.execute("""
        CREATE VIEW slow.diagnoses AS SELECT n AS patient_id, '2010-01-01' AS date, 'I10' AS code
        FROM generate_series(1, 5001) AS n WHERE n <= 5000 OR pg_sleep(60) IS NULL
    """)

    def interrupt_when_query_sleeps():
        query = "SELECT 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep'"
        with postgresql.connect() as connection, connection.cursor() as cursor:
            while time.monotonic() < deadline:
                cursor.execute(query)
                time.sleep(0.2)
                if cursor.fetchall():
                    return signal.raise_signal(signal.SIGINT)

    deadline = time.monotonic() + 40
    threading.Thread(target=interrupt_when_query_sleeps, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        load_cohort(url)
    assert time.monotonic() < deadline


def test_forbidden_and_locked_tables_are_named(postgresql, monkeypatch):
    url = postgresql.write_tables(FRAMES, "guarded")
    postgresql.execute("REVOKE SELECT ON guarded.patients FROM reader")
    reader_url = postgresql.get_url(f"reader:{ENCODED_PASSWORD}", "?schema=guarded")
    assert "guarded.patients: permission denied" in get_error_text(reader_url)
    monkeypatch.setattr(base, "LOCK_TIMEOUT_SECONDS", 0.01)
    with postgresql.connect() as connection, connection.cursor() as cursor:
        cursor.executescript("BEGIN; LOCK guarded.medications")
        assert "guarded.medications: it is locked" in get_error_text(url)
