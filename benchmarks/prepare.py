"""Times `prepare` as users run it, on simulated extracts, against a DuckDB script with no checks.

python -m benchmarks.prepare [--patients paper] [--times 10] [--layouts all]
python -m benchmarks.prepare --measurements 100000000
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import duckdb
import pyarrow.parquet as pq

from mehpan_ray._command import run_command

# Each layout's files, as wide as its specification makes them, from the simulator's tables d, m and p.
EXTRACTS = {
    "tables": {
        "diagnoses.csv": "SELECT patient_id, date, code, kind FROM d",
        "medications.csv": "SELECT patient_id, date, code, period, type FROM m",
        "patients.csv": "SELECT patient_id, sex, birth_date, observed_until FROM p",
    },
    "omop": {
        "condition_occurrence.csv": """SELECT row_number() OVER () AS condition_occurrence_id, person AS person_id,
            5000000 + hash(code) % 1000000 AS condition_concept_id, date AS condition_start_date,
            date::TIMESTAMP AS condition_start_datetime, NULL AS condition_end_date, NULL AS condition_end_datetime,
            32020 AS condition_type_concept_id, 0 AS condition_status_concept_id, NULL AS stop_reason,
            NULL AS provider_id, visit AS visit_occurrence_id, NULL AS visit_detail_id, code AS condition_source_value,
            0 AS condition_source_concept_id, NULL AS condition_status_source_value FROM d""",
        "drug_exposure.csv": """SELECT row_number() OVER () AS drug_exposure_id, person AS person_id,
            1 + hash(code) % 10000000 AS drug_concept_id, date AS drug_exposure_start_date,
            date::TIMESTAMP AS drug_exposure_start_datetime, stop AS drug_exposure_end_date,
            stop::TIMESTAMP AS drug_exposure_end_datetime, NULL AS verbatim_end_date, 32838 AS drug_type_concept_id,
            NULL AS stop_reason, 0 AS refills, 0 AS quantity, period::INTEGER AS days_supply, NULL AS sig,
            CASE type WHEN 'pill' THEN 4132161 WHEN 'injection' THEN 4302612 ELSE 4171047 END AS route_concept_id,
            NULL AS lot_number, NULL AS provider_id, NULL AS visit_occurrence_id, NULL AS visit_detail_id,
            code AS drug_source_value, 0 AS drug_source_concept_id, NULL AS route_source_value,
            NULL AS dose_unit_source_value FROM m""",
        "visit_occurrence.csv": """SELECT visit AS visit_occurrence_id, person AS person_id,
            CASE kind WHEN 'inpatient' THEN 9201 WHEN 'outpatient' THEN 9202 ELSE 9203 END AS visit_concept_id,
            date AS visit_start_date, date AS visit_end_date, 44818517 AS visit_type_concept_id FROM v""",
        "person.csv": "SELECT person AS person_id, 8507 AS gender_concept_id, year(birth_date) AS year_of_birth FROM p",
        "observation_period.csv": "SELECT person AS person_id, observed_until AS observation_period_end_date FROM p",
    },
    "mimic": {
        "diagnoses_icd.csv": """SELECT person AS subject_id, visit AS hadm_id, 1 AS seq_num, code AS icd_code,
            10 AS icd_version FROM d""",
        "admissions.csv": """SELECT person AS subject_id, visit AS hadm_id, date::TIMESTAMP AS admittime,
            date::TIMESTAMP AS dischtime, 'URGENT' AS admission_type FROM v""",
        "prescriptions.csv": """SELECT person AS subject_id, person AS hadm_id, row_number() OVER () AS pharmacy_id,
            date::TIMESTAMP AS starttime, stop::TIMESTAMP AS stoptime, 'MAIN' AS drug_type, code AS drug,
            '00002751001' AS ndc, '1 mg' AS prod_strength, 1 AS dose_val_rx, type AS route FROM m""",
        "patients.csv": "SELECT person AS subject_id, sex AS gender, 60 AS anchor_age, 2010 AS anchor_year FROM p",
    },
    "synthea": {
        "conditions.csv": """SELECT date AS START, NULL AS STOP, md5(patient_id) AS PATIENT,
            md5(visit::TEXT) AS ENCOUNTER, 'ICD10' AS SYSTEM, code AS CODE, 'A disorder' AS DESCRIPTION FROM d""",
        "medications.csv": """SELECT date || 'T23:38:03Z' AS START, stop || 'T23:38:03Z' AS STOP,
            md5(patient_id) AS PATIENT, md5(patient_id) AS ENCOUNTER, code AS CODE,
            code || ' 5 MG ' || type AS DESCRIPTION, 1 AS DISPENSES FROM m""",
        "encounters.csv": """SELECT md5(visit::TEXT) AS Id, date || 'T07:13:55Z' AS START, md5(patient_id) AS PATIENT,
            kind AS ENCOUNTERCLASS FROM v""",
        "patients.csv": "SELECT md5(patient_id) AS Id, birth_date AS BIRTHDATE, sex AS GENDER FROM p",
    },
    "meds": {
        "data/0.parquet": """SELECT person AS subject_id, date::TIMESTAMP AS time,
            'DIAGNOSIS//ICD//10//' || code AS code FROM d
            UNION ALL SELECT person, date, 'MEDICATION//START//' || code FROM m
            UNION ALL SELECT person, stop, 'MEDICATION//STOP//' || code FROM m
            UNION ALL SELECT person, birth_date, 'MEDS_BIRTH' FROM p ORDER BY 1, 2""",
    },
}

ROWS_PER_PATIENT = 200
# Each patient enters, and every row of the large table precedes the index date, so none is left out before packing.
_LARGE_ROWS = """(SELECT 'P' || (i * {patient_count} // {row_count}) AS patient_id,
    DATE '2012-01-01' - (hash(i) % 1500)::INTEGER AS date, (random() ** 3 * 2000)::INTEGER AS item, random() AS draw
    FROM range({row_count}) AS rows(i))"""
LARGE_EXTRACT = {
    "diagnoses_1.csv": """SELECT 'P' || i AS patient_id, DATE '2011-01-01' AS date, 'I10' AS code
        FROM range({patient_count}) AS patients(i)
        UNION ALL SELECT 'P' || i, DATE '2013-01-01', ['I21', 'I63'][1 + i % 2]
        FROM range(0, {patient_count}, 9) AS patients(i)""",
    "patients.csv": """SELECT 'P' || i AS patient_id, ['F', 'M'][1 + i % 2] AS sex, DATE '1950-01-01' AS birth_date,
        DATE '2018-01-01' AS observed_until FROM range({patient_count}) AS patients(i)""",
}
# One measurement in a hundred is text, and each of 2,000 codes has two units and thousands of values.
LARGE_TABLES = {
    "diagnoses_2.csv": f"""SELECT patient_id, date, printf('K%02d.%d', item // 20, item % 20) AS code,
        if(draw < 0.8, 'outpatient', 'inpatient') AS kind FROM {_LARGE_ROWS}""",
    "measurements.csv": f"""SELECT patient_id, date,
        coalesce(['2093-3', '2085-9', '2345-7'][1 + item], 'L' || item) AS code,
        if(draw < 0.01, ['<5', 'positive', 'see note'][1 + item % 3], round(50 + 100 * draw, 2)::TEXT) AS value,
        if(draw < 0.9, 'mg/dL', 'mg/L') AS unit FROM {_LARGE_ROWS}""",
}

# The same landmark cohort and packed arrays, with types known beforehand, and no checks or accounting.
BASELINE = """
import sys, duckdb, numpy as np
directory, out = sys.argv[1:]
db = duckdb.connect(config={"temp_directory": out + "-spill"})
db.execute("SET enable_progress_bar = false")
for table, extra in (("diagnoses", "0 AS period, kind"), ("medications", "period, type AS kind")):
    db.execute(f'''CREATE TABLE {table} AS SELECT patient_id, date, upper(replace(trim(code), '.', '')) AS code, {extra}
        FROM read_csv('{directory}/{table}.csv', types = {{patient_id: 'TEXT', code: 'TEXT', date: 'DATE'}})''')
db.execute(f'''CREATE TABLE cohort AS
    WITH firsts AS (SELECT patient_id, min(date) FILTER (code[:3] BETWEEN 'I10' AND 'I16') + 365 AS index_date,
            min(date) FILTER (code[:3] BETWEEN 'I20' AND 'I25') AS cardiovascular,
            min(date) FILTER (code[:3] BETWEEN 'I60' AND 'I69') AS cerebrovascular FROM diagnoses GROUP BY ALL),
        patients AS (FROM read_csv('{directory}/patients.csv', types = {{patient_id: 'TEXT'}}))
    SELECT (row_number() OVER (ORDER BY patient_id) - 1)::INTEGER AS patient, patient_id, index_date,
        CASE WHEN least(cardiovascular, cerebrovascular) <= index_date + 1825
                THEN if(cardiovascular = least(cardiovascular, cerebrovascular), 1, 2)
            WHEN observed_until >= index_date + 1825 THEN 0 ELSE 3 END AS label
    FROM firsts JOIN patients USING (patient_id)
    WHERE coalesce(least(cardiovascular, cerebrovascular) > index_date, true) AND observed_until > index_date
        AND index_date + 1825 <= (SELECT max(observed_until) FROM patients)''')
db.execute(f"COPY cohort TO '{out}.parquet'")
for table in ("diagnoses", "medications"):
    events = db.execute(f'''
        WITH codes AS (SELECT code, (row_number() OVER (ORDER BY code))::INTEGER AS number
            FROM (SELECT DISTINCT code FROM {table}))
        SELECT DISTINCT patient, (date - index_date)::INTEGER AS day, number, period::FLOAT AS period,
            (CASE kind WHEN 'outpatient' THEN 1 WHEN 'pill' THEN 1 WHEN 'inpatient' THEN 2 WHEN 'injection' THEN 2
                ELSE 3 END)::UTINYINT AS kind
        FROM {table} JOIN cohort USING (patient_id) JOIN codes USING (code) WHERE date <= index_date
        ORDER BY patient, day, number, kind, period''').fetchnumpy()
    ends = np.cumsum(np.bincount(events["patient"]))
    newest = ends[events["patient"]] - np.arange(ends[-1]) <= 256
    np.savez(f"{out}-{table}.npz", **{name: column[newest] for name, column in events.items()})
    print(newest.sum())
"""


@dataclass(frozen=True)
class ProcessUsage:
    seconds: float
    cpu_seconds: float
    gigabytes: float
    stdout: str


def measure_process(*arguments: object) -> ProcessUsage:
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.PIPE, text=True)
    stdout = process.stdout.read() if process.stdout else ""
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"A timed command failed:\n{stdout}")
    return ProcessUsage(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e6, stdout)


def write_extract(simulated: str, layout: str, copies: str, directory: str) -> None:
    """Write `copies` copies of the simulated patients, with distinct ids, in `layout`."""
    with duckdb.connect(config={"memory_limit": "3GB", "temp_directory": f"{directory}-spill"}) as connection:
        connection.execute("SET enable_progress_bar = false")
        person = "(10000000 + copy * 1000000 + number)"
        visit = f"{person} * 1000000 + (date - DATE '1970-01-01') * 10 + length(kind) % 10 AS visit"
        connection.execute(
            f"CREATE TABLE n AS SELECT patient_id, row_number() OVER () AS number FROM '{simulated}/patients.parquet'"
        )
        for view, table, extra in (
            ("d", "diagnoses", visit),
            ("m", "medications", "date + period::INTEGER AS stop"),
            ("p", "patients", "1"),
        ):
            connection.execute(
                f"CREATE VIEW {view} AS SELECT * REPLACE ('P' || {person} AS patient_id), {person} AS person, {extra} "
                f"FROM '{simulated}/{table}.parquet' JOIN n USING (patient_id), range({copies}) AS copies(copy)"
            )
        connection.execute("CREATE VIEW v AS SELECT DISTINCT visit, person, patient_id, date, kind FROM d")
        for name, query in EXTRACTS[layout].items():
            (Path(directory) / name).parent.mkdir(parents=True, exist_ok=True)
            connection.execute(f"COPY ({query}) TO '{directory}/{name}'")
    if layout == "synthea":  # the simulated histories are complete, unlike a default export's
        (Path(directory) / "study.yaml").write_text("history_years: 0")


def write_large_extract(table_file: str, row_count: str, directory: str) -> None:
    Path(directory).mkdir()
    with duckdb.connect(config={"preserve_insertion_order": False}) as connection:
        connection.execute("SET enable_progress_bar = false; SELECT setseed(0)")
        for name, query in (LARGE_EXTRACT | {table_file: LARGE_TABLES[table_file]}).items():
            query = query.format(row_count=row_count, patient_count=int(row_count) // ROWS_PER_PATIENT)
            connection.execute(f"COPY ({query}) TO '{directory}/{name}'")
    (Path(directory) / "study.yaml").write_text("cohort: {data_end: 2018-01-01}")


def compare_large_tables(row_count: int) -> None:
    """Time `prepare` on `row_count` diagnoses, and on as many measurements of the same patients."""
    print(f"{'':18}{'rows':>12}{'seconds':>9}{'CPU s':>8}{'peak GB':>9}{'of diagnoses':>14}{'in CPU time':>13}")
    usages: list[ProcessUsage] = []
    for table_file in LARGE_TABLES:
        with tempfile.TemporaryDirectory() as directory:
            writer = (
                "import sys; from benchmarks.prepare import write_large_extract; write_large_extract(*sys.argv[1:])"
            )
            measure_process("-c", writer, table_file, row_count, f"{directory}/extract")
            usage = measure_process(
                "-m", "mehpan_ray.prepare", "--data", f"{directory}/extract", "--out", f"{directory}/out"
            )
        usages.append(usage)
        print(
            f"{table_file:18}{row_count:12,}{usage.seconds:9.1f}{usage.cpu_seconds:8.1f}{usage.gigabytes:9.2f}"
            f"{usage.seconds / usages[0].seconds:14.2f}{usage.cpu_seconds / usages[0].cpu_seconds:13.2f}",
            flush=True,
        )


def main(
    patients: str = "paper", times: int = 10, layouts: str = "all", baseline: bool = True, measurements: int = 0
) -> None:
    """--times 1 leaves the larger extract out, and --layouts tables the other layouts.

    --measurements ROWS instead compares that many measurements with as many diagnoses.
    """
    if measurements:
        compare_large_tables(measurements)
        return
    print(f"{'':34}{'file rows':>12}{'seconds':>9}{'CPU s':>8}{'peak GB':>9}{'us a row':>10}{'of plain':>10}")
    with tempfile.TemporaryDirectory() as scratch_directory:
        simulated, extract, output_directory = (
            Path(scratch_directory) / name for name in ("simulated", "extract", "out")
        )
        # Written by child processes: a child's peak memory starts from its parent's.
        measure_process(
            "-c",
            "import sys, pathlib; from mehpan_ray.data.simulator import generate, tables; "
            "tables.write_tables(generate.simulate_named(sys.argv[1]), pathlib.Path(sys.argv[2]))",
            f"simulated:{patients}",
            simulated,
        )
        other_layouts = [
            name for name in EXTRACTS if name != "tables" and (layouts == "all" or name in layouts.split(","))
        ]
        reference_seconds_per_row = 0.0
        for layout, copies in [
            ("tables", 1),
            *((name, 1) for name in other_layouts),
            *[("tables", times)] * (times > 1),
        ]:
            writer = "import sys; from benchmarks.prepare import write_extract; write_extract(*sys.argv[1:])"
            measure_process("-c", writer, simulated, layout, copies, extract)
            os.sync()
            command = ("-m", "mehpan_ray.prepare", "--data", extract, "--out", output_directory)
            usages = {f"prepare, {layout}": measure_process(*command)}
            row_counts = pq.read_table(output_directory / "private" / "accounting.parquet").to_pylist()
            row_count = sum(row["rows"] for row in row_counts if (row["stage"], row["fate"]) == ("file", "read"))
            if layout == "tables":
                usages["  again, files unchanged"] = measure_process(*command)
                if baseline:
                    usage = usages["  a user's DuckDB script"] = measure_process(
                        "-c", BASELINE, extract, output_directory / "baseline"
                    )
                    used_counts = [str(row["rows"]) for row in row_counts if row["fate"] == "used"][:2]
                    if usage.stdout.split() != used_counts:
                        raise SystemExit(
                            f"The baseline packed {usage.stdout.split()} events, and prepare {used_counts}."
                        )
            for name, usage in usages.items():
                seconds_per_row = usage.seconds / row_count
                reference_seconds_per_row = reference_seconds_per_row or seconds_per_row
                print(
                    f"{name:34}{row_count:12,}{usage.seconds:9.1f}{usage.cpu_seconds:8.1f}{usage.gigabytes:9.2f}"
                    f"{seconds_per_row * 1e6:10.2f}{seconds_per_row / reference_seconds_per_row:10.2f}",
                    flush=True,
                )
            shutil.rmtree(extract)
            shutil.rmtree(output_directory)


if __name__ == "__main__":
    run_command(main)
