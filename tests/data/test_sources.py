"""One extract from every kind of source; and what is particular to SQLite, DuckDB, Stata, SAS and DataFrames."""

import io
import sqlite3
import subprocess
import sys
from contextlib import closing
from datetime import date

import duckdb
import numpy as np
import pandas as pd
import pyreadstat
import pytest

from mehpan_ray.data.load import load_cohort
from mehpan_ray.data.sources import first_pass, statistical_files, xport_rows
from mehpan_ray.data.sources.databases import base
from mehpan_ray.errors import UserError
from mehpan_ray.prepare import prepare_extract
from tests.data.extracts import EXPECTED, PLAIN, decode_cohort, get_load_error_message, write_extract
from tests.data.source_writers import READSTAT, WRITERS, write_duckdb, write_sqlite

_TEXT_COLUMNS = dict.fromkeys(["patient_id", "code", "condition_source_value", "value"], str)


def parse_tables(files):
    """Return `files` as DataFrames with typed dates and numbers."""
    frames = {}
    for name, text in files.items():
        frame = pd.read_csv(io.StringIO(text), dtype=_TEXT_COLUMNS, keep_default_na=False, na_values=[""])
        dates = {column: pd.to_datetime(frame[column]) for column in frame.filter(regex="date$|until$")}
        frames[name.removesuffix(".csv")] = frame.assign(**dates)
    return frames


FRAMES = parse_tables(PLAIN)
EXTRACTS = {
    "plain": PLAIN
    | {
        "procedures.csv": "patient_id,date,code\n00712,2010-02-01,0210093\n90210,2010-03-01,93000",
        "measurements.csv": "patient_id,date,code,value,unit\n00712,2010-02-01,ldl,3.125,mmol/L\n"
        "00712,2010-03-01,crp,<5,mg/L\n90210,2010-03-01,ldl,,mmol/L\n90210,2010-04-01,ldl,4,mmol/L",
    },
    "omop": {
        "condition_occurrence.csv": "person_id,condition_concept_id,condition_start_date,condition_source_value,"
        "visit_occurrence_id\n1,320128,2010-01-01,I10,7\n1,4329847,2012-04-21,,\n20000001,320128,2011-01-01,401.9,8",
        "drug_exposure.csv": "person_id,drug_concept_id,drug_exposure_start_date,drug_exposure_end_date,days_supply\n"
        "1,1308216,2010-01-02,,30\n20000001,1308216,2011-01-02,2011-01-09,",
        "visit_occurrence.csv": "visit_occurrence_id,visit_concept_id,visit_end_date\n7,9201,2010-01-03\n8,9202,",
        "person.csv": "person_id,gender_concept_id,year_of_birth\n1,8532,1950\n20000001,8507,1941",
        "observation_period.csv": "person_id,observation_period_end_date\n1,2019-01-01\n20000001,2019-01-01",
        "procedure_occurrence.csv": "person_id,procedure_concept_id,procedure_date\n1,4163872,2010-02-01",
        "measurement.csv": "person_id,measurement_concept_id,measurement_date,value_as_number,unit_concept_id\n"
        "1,3004249,2010-02-01,141.5,8876\n20000001,3004249,2011-02-01,,\n20000001,3004249,2011-03-01,120,8876",
    },
}


@pytest.fixture(scope="module", params=EXTRACTS)
def reference(request, tmp_path_factory):
    """The tables of an extract, and the cohort from its CSV files."""
    files = EXTRACTS[request.param]
    return parse_tables(files), load_cohort(write_extract(tmp_path_factory.mktemp("csv"), files))


@pytest.mark.parametrize("kind", [*(kind for kind in WRITERS if kind not in ("csv", "parquet")), "postgresql"])
def test_every_source_gives_the_same_cohort(kind, reference, tmp_path, request, monkeypatch):
    frames, expected = reference
    monkeypatch.setattr(base, "BATCH_ROWS", 2)
    monkeypatch.setattr(statistical_files, "BATCH_CELLS", 6)
    monkeypatch.setattr(xport_rows, "BATCH_BYTES", 60)
    if kind == "postgresql":
        data = request.getfixturevalue("postgresql").write_tables(frames, "same")
    else:
        data = WRITERS[kind](frames, tmp_path)
    actual = load_cohort(data)
    assert len(actual.patient_id) == 2
    assert actual.fingerprint == expected.fingerprint
    assert actual.ingestion_report.files == expected.ingestion_report.files


def test_sqlite_columns_may_mix_types_and_have_any_name(tmp_path):
    path = write_sqlite({name: FRAMES[name] for name in ("medications", "patients")}, tmp_path)
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute('CREATE TABLE "d""x; --" ("select", date, code, kind, unread)')
        rows = [
            ("00712", 20100115, "I10", "outpatient"),
            ("00712", "2010-03-02 10:30:00", b"E11.9", "inpatient"),
            ("00712", "25MAY2012", "I21.4", "emergency"),
            (90210, 20100203.0, 401.9, "outpatient"),
            (90210.0, "2010-07-04", "NA", None),
        ]
        connection.executemany('INSERT INTO "d""x; --" VALUES (?, ?, ?, ?, CAST(x\'ff\' AS TEXT))', rows)
    layout = """
        CREATE TABLE raw.dx (id TEXT NOT NULL, date DATE, code TEXT, kind TEXT);
        CREATE VIEW diagnoses AS SELECT id AS patient_id, * FROM raw.dx;
        CREATE TABLE raw.patients (patient_id TEXT, observed_until DATE);
        CREATE VIEW patients AS FROM raw.patients;
    """
    study = "source: extract.sqlite\nformat: own.sql\nfiles: {dx: 'd\"x; --'}\ncolumns: {dx: {id: select}}"
    content = path.read_bytes()
    actual = decode_cohort(load_cohort(write_extract(tmp_path, {"own.sql": layout}, study)))
    assert actual == {patient: (label, diagnoses, []) for patient, (label, diagnoses, _) in EXPECTED.items()}
    assert path.read_bytes() == content


def test_decimal_setting_applies_to_text_and_not_to_stored_numbers(tmp_path):
    path = write_sqlite(FRAMES | {"medications": FRAMES["medications"].assign(period=[1.125, None])}, tmp_path)
    for period, expected in ((2.5, [1.125, 2.5]), ("2,75", [1.125, 2.75])):
        with closing(sqlite3.connect(path, autocommit=True)) as connection:
            connection.execute("UPDATE medications SET period = ? WHERE patient_id = '90210'", [period])
        durations = load_cohort({"source": path, "decimal": ","}).histories["medications"].duration
        assert np.expm1(durations) == pytest.approx(expected)


def test_sqlite_is_read_as_one_snapshot_and_never_from_the_cache(tmp_path, monkeypatch):
    path = write_sqlite(FRAMES, tmp_path)
    export_batches = first_pass.export_batches
    with closing(sqlite3.connect(path, autocommit=True)) as writer:
        writer.execute("PRAGMA journal_mode = WAL")

        def export_and_delete(*arguments):
            export_batches(*arguments)
            writer.execute("DELETE FROM medications")

        monkeypatch.setattr(first_pass, "export_batches", export_and_delete)
        assert decode_cohort(load_cohort(path, cache=tmp_path / "cache")) == EXPECTED
        assert decode_cohort(load_cohort(path, cache=tmp_path / "cache"))["00712"][2] == []


@pytest.mark.parametrize("kind", [kind for kind in WRITERS if kind not in ("csv", "parquet", "dataframes")])
def test_truncated_file_is_refused(kind, tmp_path):
    data = WRITERS[kind](FRAMES, tmp_path)
    path = data if data.is_file() else next(data.glob("diagnoses.*"))
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3 | 1])
    with pytest.raises(UserError, match=rf"{path.name}.*(damaged|not a whole)"):
        load_cohort(data)


@pytest.mark.skipif(not READSTAT, reason="needs ReadStat's command")
def test_sas7bdat_file_without_row_count_is_refused(tmp_path):
    """ReadStat writes such a file from a transport file, which has no row count."""
    source_path = WRITERS["sas"](FRAMES, tmp_path) / "diagnoses.xpt"
    subprocess.run([READSTAT, source_path, source_path.with_suffix(".sas7bdat")], check=True, capture_output=True)
    source_path.unlink()
    assert "diagnoses.sas7bdat is not a whole SAS file" in get_load_error_message(tmp_path)


def test_locked_files_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(base, "LOCK_TIMEOUT_SECONDS", 0.01)
    with closing(sqlite3.connect(path := write_sqlite(FRAMES, tmp_path), autocommit=True)) as writer:
        writer.execute("BEGIN EXCLUSIVE")
        assert "is locked" in get_load_error_message(path)
    path = write_duckdb(FRAMES, tmp_path)
    script = "import duckdb, sys; connection = duckdb.connect(sys.argv[1]); print(flush=True); sys.stdin.read()"
    with subprocess.Popen([sys.executable, "-c", script, path], stdin=-1, stdout=-1) as process:
        process.stdout.readline()
        assert "is locked" in get_load_error_message(path)


def test_duckdb_tables_are_found_in_any_schema_but_never_guessed(tmp_path):
    path = write_duckdb({name: FRAMES[name] for name in ("medications", "patients")}, tmp_path)
    assert "no table diagnoses" in (message := get_load_error_message(path))
    assert "main.medications, main.patients" in message
    with duckdb.connect(path) as connection:
        connection.execute("CREATE SCHEMA cdm")
        connection.from_df(FRAMES["diagnoses"]).create("cdm.dx")
        connection.execute(
            "CREATE VIEW cdm.Diagnoses AS FROM cdm.dx; CREATE TABLE diagnoses_2024 AS FROM cdm.dx LIMIT 1"
        )
    assert "both cdm.Diagnoses and main.diagnoses_2024" in get_load_error_message(path)
    for setting in ({"files": {"diagnoses": "cdm.diagnoses"}}, {"ignore_files": "*_2024"}):
        assert decode_cohort(load_cohort({"source": path} | setting)) == EXPECTED


@pytest.mark.parametrize("version", [5, 8])
@pytest.mark.parametrize("row_count", [0, 1, 3, 40, 41])
def test_xport_rows_are_decoded_as_readstat_does(version, row_count, tmp_path):
    random = np.random.default_rng(row_count)
    numbers = random.normal(size=row_count) * 10.0 ** random.integers(-30, 30, row_count)
    numbers[1::5], numbers[2::5] = np.nan, 0
    frame = pd.DataFrame({"number": numbers, "text": pd.array(np.resize(["é", "", "a b c"], row_count), str)})
    pyreadstat.write_xport(frame, path := tmp_path / "table.xpt", file_format_version=version)
    expected, metadata = pyreadstat.read_xport(path, output_format="dict")
    batches = list(xport_rows.read_cells(path, metadata.variable_storage_width, ["text", "number"]))
    assert len(batches) == bool(row_count)
    for text_cells, number_cells in batches:
        assert xport_rows.decode_texts(text_cells, "utf-8").to_pylist() == expected["text"]
        np.testing.assert_array_equal(xport_rows.decode_numbers(number_cells), np.array(expected["number"], float))


def test_xport_special_missing_values_and_short_numbers():
    cells = np.frombuffer(b"A\0\0_\0\0\x41\x10\0\xc2\x64\x80", np.uint8).reshape(4, 3)
    np.testing.assert_array_equal(xport_rows.decode_numbers(cells), [np.nan, np.nan, 1, -100.5])


def test_stata_labels_formats_and_missing_values(tmp_path):
    diagnoses = pd.DataFrame(
        {
            "patient_id": [712.0, 712, 712, 90210, 90210],
            "date": (FRAMES["diagnoses"]["date"] - pd.Timestamp("1960-01-01")).dt.days.astype(float),
            "code": [3.0, 2, 4, 1, 5],  # as `encode` numbers them
            "kind": [10, 20, 30, 10, "a"],
        }
    )
    pyreadstat.write_dta(
        diagnoses,
        tmp_path / "diagnoses.dta",
        variable_format={"patient_id": "%05.0f", "date": "%tdCCYY-NN-DD"},
        variable_value_labels={
            "code": dict(enumerate(["401.9", "E11.9", "I10", "I21.4", "NA"], 1)),
            "kind": {10: "outpatient", 20: "inpatient", 30: "emergency", "a": "refused"},
        },
        missing_user_values={"kind": ["a"]},
    )
    files = {name: text for name, text in PLAIN.items() if name != "diagnoses.csv"}
    assert decode_cohort(load_cohort(write_extract(tmp_path, files))) == EXPECTED


def test_stata_code_keeps_its_number_and_float_ids_must_be_exact(tmp_path):
    frame = pd.DataFrame(
        {"patient_id": np.float32([7, 7]), "date": [20100101, 20110601], "code": np.int16([4019, 410])}
    )
    options = {"write_index": False, "value_labels": {"code": {4019: "Hypertension", 410: "Infarction"}}}
    frame.to_stata(tmp_path / "diagnoses.dta", **options)
    cohort = load_cohort({"source": tmp_path, "cohort": {"index": 0, "data_end": date(2020, 1, 1)}})
    assert decode_cohort(cohort) == {"7": ("cardiovascular", [("2010-01-01", "4019", "unknown")], [])}
    frame.assign(patient_id=np.float32(20_000_001)).to_stata(tmp_path / "diagnoses.dta", **options)
    assert "32-bit floating-point numbers, which are rounded" in get_load_error_message(tmp_path)
    frame.assign(date=18263).to_stata(tmp_path / "diagnoses.dta", **options)
    assert "`format date %td`" in get_load_error_message(tmp_path)


def test_stata_file_beside_its_export_is_ignored_but_another_part_is_not(tmp_path):
    FRAMES["diagnoses"][:1].to_stata(write_extract(tmp_path, PLAIN) / "diagnoses.dta")
    assert decode_cohort(load_cohort(tmp_path)) == EXPECTED
    FRAMES["diagnoses"][:1].to_stata(tmp_path / "late.dta")
    assert "late.dta looks like part of the table diagnoses" in get_load_error_message(tmp_path)


def test_dataframes_with_pandas_types_and_settings(tmp_path, capsys):
    diagnoses = FRAMES["diagnoses"].astype({"code": "category", "kind": object})
    data = {
        "diagnoses": diagnoses.assign(date=diagnoses["date"].dt.tz_localize("Asia/Seoul")).set_index("patient_id"),
        "Medications": FRAMES["medications"].assign(
            patient_id=["00712", 90210], period=pd.to_timedelta([1200, 1.5], "D"), date=[date(2010, 1, 15), "20100223"]
        ),
        "patients": FRAMES["patients"].rename(columns={"patient_id": "PTNO"}),
        "columns": {"patients": {"patient_id": "PTNO"}},
    }
    assert decode_cohort(load_cohort(data, cache=tmp_path / "cache")) == EXPECTED
    data["diagnoses"] = data["diagnoses"].replace({"kind": {"inpatient": "emergency"}})
    assert decode_cohort(load_cohort(data, cache=tmp_path / "cache"))["00712"][1][1][2] == "emergency"
    output_directory = prepare_extract(data, tmp_path / "out")
    assert pd.read_parquet(output_directory / "private/cohort.parquet")["patient_id"].tolist() == list(EXPECTED)
    assert "90210" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("data", "pattern"),
    [
        (FRAMES | {"cohort": {"horizon": 5}}, "data: cohort.horizon is not a setting"),
        (FRAMES | {"labels": FRAMES["patients"]["patient_id"]}, "labels must be a pandas DataFrame; .* type Series"),
        (FRAMES | {"name": "../clinic"}, "name must be text"),
        (FRAMES | {"source": "extract"}, "either DataFrames by table name or `source`"),
        ({"dx": FRAMES["diagnoses"]}, "DataFrames has no table diagnoses.*Its tables are: dx"),
        (FRAMES | {"diagnoses": FRAMES["diagnoses"].drop(columns="code")}, "table diagnoses has no column code"),
        (FRAMES | {"patients": FRAMES["patients"].assign(birth_date=["1950-03-14", "90210x"])}, "birth_date.*row 2"),
    ],
)
def test_invalid_dataframes_are_refused_without_their_rows(data, pattern):
    with pytest.raises(UserError, match=pattern) as caught:
        load_cohort(data)
    assert "90210" not in str(caught.value)
