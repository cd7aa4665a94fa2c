import json
import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from mehpan_ray import prepare
from mehpan_ray.data import load
from mehpan_ray.data.load import get_data_name, load_cohort
from mehpan_ray.data.simulator.generate import simulate
from mehpan_ray.data.sources import sql
from mehpan_ray.errors import UserError
from mehpan_ray.files import open_atomically, write_atomically
from tests.data.extracts import DIAGNOSES, EXPECTED, PLAIN, decode_cohort, write_extract


def run_prepare(*arguments):
    line = [sys.executable, "-m", "mehpan_ray.prepare", *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, check=False)


def test_prepare_prints_and_saves_cohort(tmp_path):
    data = write_extract(tmp_path / "[bold]data", PLAIN)
    output_directory = tmp_path / "out"
    process = run_prepare("--data", data, "--out", output_directory)
    output = " ".join(process.stdout.replace(str(tmp_path), "").split())
    assert (process.returncode, process.stderr) == (0, "")
    assert "[bold]data: 2 patients (1 none, 1 cardiovascular" in output
    assert "the splits need 30" in output
    assert "left out: after the index date 1" in output
    assert "00712" not in output
    assert pd.read_parquet(output_directory / "private/flow.parquet").patients.tolist() == [2] * 6
    row_counts = (
        pd.read_parquet(output_directory / "private/accounting.parquet").set_index(["stage", "table", "fate"]).rows
    )
    assert row_counts["table", "diagnoses", "used"] == 4
    cohort = pd.read_parquet(output_directory / "private" / "cohort.parquet")
    assert cohort[["patient_id", "label", "index_date", "follow_up_days"]].astype(str).to_numpy().tolist() == [
        ["00712", "cardiovascular", "2011-01-15", "496"],
        ["90210", "none", "2011-02-03", "1825"],
    ]
    assert (output_directory / "private").stat().st_mode & 0o777 == 0o700
    assert [path.name for path in (output_directory / "private" / "cache").iterdir()] == ["cohort.npz"]


def test_prepare_error_is_one_line_and_keeps_output(tmp_path):
    data = write_extract(tmp_path / "data", PLAIN)
    output_directory = tmp_path / "out"
    prepare.main(str(data), output_directory)
    before = (output_directory / "private" / "cohort.parquet").read_bytes()
    write_extract(data, {"diagnoses.csv": DIAGNOSES.replace("2010-03-02", "soon")})
    process = run_prepare("--data", data, "--out", output_directory)
    assert process.returncode == 1
    assert process.stderr.startswith("error: ")
    assert process.stderr.count("\n") == 1
    write_extract(data, {"diagnoses.csv": DIAGNOSES.replace("2010-03-02", "2010-03-03")})
    fingerprint = load_cohort(data).fingerprint
    (output_directory / "run.json").write_text(json.dumps({"cohort": {"name": fingerprint, "fingerprint": "other"}}))
    with pytest.raises(UserError, match="holds a sweep"):
        prepare.main(str(data), output_directory)
    assert (output_directory / "private" / "cohort.parquet").read_bytes() == before
    (output_directory / "run.json").write_text(json.dumps({"cohort": {"fingerprint": fingerprint}}))
    prepare.main(str(data), output_directory)


def test_cache_is_used_until_files_or_study_change(tmp_path, monkeypatch):
    data = write_extract(tmp_path / "data", PLAIN)
    cache = tmp_path / "cache"
    first = load_cohort(data, cache=cache)
    with monkeypatch.context() as patched:
        patched.delattr(load, "read_views")
        cached = load_cohort(data, cache=cache)
    assert decode_cohort(cached) == EXPECTED
    assert (cached.flow, cached.ingestion_report, cached.study) == (first.flow, first.ingestion_report, first.study)
    np.testing.assert_equal(vars(cached.outcomes), vars(first.outcomes))

    file_stat = (data / "diagnoses.csv").stat()
    write_extract(data, {"diagnoses.csv": DIAGNOSES.replace("I21.4", "I63.4")})
    os.utime(data / "diagnoses.csv", ns=(file_stat.st_atime_ns, file_stat.st_mtime_ns))
    assert decode_cohort(load_cohort(data, cache=cache))["00712"][0] == "cerebrovascular"
    assert load_cohort(write_extract(data, {}, "max_events: 1"), cache=cache).histories["diagnoses"].lengths.max() == 1
    (cache / "cohort.npz").write_bytes((cache / "cohort.npz").read_bytes()[:999])
    assert not load_cohort(data, cache=cache).from_cache


def test_init_template_is_valid_when_uncommented(tmp_path):
    data = write_extract(tmp_path / "my: data", PLAIN)
    prepare.main(str(data), tmp_path / "study", init=True)
    study = tmp_path / "study" / "study.yaml"
    assert decode_cohort(load_cohort(study)) == EXPECTED
    with pytest.raises(UserError, match="exists already"):
        prepare.main(str(data), tmp_path / "study", init=True)
    lines = [line for line in study.read_text().splitlines() if not line.startswith(("# Check", "# Where", "# files"))]
    study.write_text("\n".join(line.replace("# ", "", line.lstrip().startswith("#")) for line in lines))
    assert load_cohort(study).study["codes"]["diagnosis_prefix"] == 3


def test_simulated_cohort_is_marked_and_cached(tmp_path):
    prepare.main("simulated:300", tmp_path)
    assert "simulated" in (tmp_path / "private" / "accounting.txt").read_text()
    cohort = load_cohort("simulated:300", cache=tmp_path / "private" / "cache")
    assert cohort.from_cache
    assert cohort.simulated
    assert len(cohort.patient_id) == 300
    is_case = cohort.outcomes.is_case
    risk = simulate(300).true_risk
    assert cohort.true_risk_auroc == pytest.approx(np.mean(risk[is_case, None] > risk[~is_case]), abs=1e-3)


def test_get_data_name(tmp_path):
    names = [
        get_data_name(data) for data in ("simulated:paper", "a/clinic.yaml", "a/clinic/study.yaml", f"{tmp_path}/")
    ]
    assert names == ["simulated-paper", "clinic", "clinic", tmp_path.name]


def test_duckdb_downloads_nothing_and_spills_to_scratch(tmp_path):
    with sql.connect(tmp_path) as connection:
        settings = dict(connection.execute("SELECT name, value FROM duckdb_settings()").fetchall())
    assert settings["autoinstall_known_extensions"] == settings["autoload_known_extensions"] == "false"
    assert settings["temp_directory"].startswith(str(tmp_path))


def test_open_atomically_keeps_old_file_on_failure(tmp_path):
    write_atomically(tmp_path / "file", b"old")
    with pytest.raises(KeyboardInterrupt), open_atomically(tmp_path / "file") as file:
        file.write(b"ne")
        raise KeyboardInterrupt
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]
