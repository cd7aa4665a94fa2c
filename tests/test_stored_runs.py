"""A stored run opens in this release, only grows, and reports its damaged files."""

import contextlib
import random
import re

import numpy as np
import pandas as pd
import pytest

import mehpan_ray
from mehpan_ray.errors import UserError
from mehpan_ray.evaluation.report.build import build_report
from mehpan_ray.inference.output_files import write_predictions
from mehpan_ray.tuning.job_results import JobResult, JobResultStore
from tests.stored_runs import NEW_PATIENTS, extract_released_run, read_tree, sweep_into
from tests.tuning.fakes import build_schedule, evaluate_fake_objective

TABLES = ("summary", "splits", "differences", "trials", "flow", "accounting", "codes")
DAMAGE = {
    "truncated": lambda data: data[: len(data) // 2],
    "zeroed": lambda data: data[: len(data) // 2].ljust(len(data), b"\0"),
    "empty": lambda data: b"",
    "one bit": lambda data: flip_bit(data, len(data) // 2),
}


def flip_bit(data, index, bit=0):
    return data[:index] + bytes([data[index] ^ 1 << bit]) + data[index + 1 :]


@contextlib.contextmanager
def damage_file(path, damage):
    original = path.read_bytes()
    path.write_bytes(damage(original))
    yield
    path.write_bytes(original)


def test_resume_of_released_run_reproduces_tables_without_jobs(tmp_path, upgraded_run_template):
    released = extract_released_run(tmp_path)
    upgraded = mehpan_ray.load_results(upgraded_run_template)
    assert read_tree(upgraded.directory / "private/records") == read_tree(released / "private/records")
    for name in TABLES:
        expected = pd.read_parquet(released / f"{name}.parquet")
        pd.testing.assert_frame_equal(getattr(mehpan_ray.load_results(released), name), expected)
        if name == "codes":  # ranked anew, on a sample of each code's patients and without the entry code
            codes = expected.query("code != 'I10'").merge(upgraded.codes, "outer", on=["table", "code", "model"])
            np.testing.assert_array_equal(codes["share_x"], codes["share_y"])
            np.testing.assert_allclose(codes["impact_x"], codes["impact_y"], atol=0.01)
            continue
        actual = getattr(upgraded, name)[expected.columns]  # later releases add columns
        if name == "differences":  # and metrics
            actual = actual[actual["metric"].isin(expected["metric"])].reset_index(drop=True)
        limits = expected.filter(regex="(^|_)(low|high)$").columns
        pd.testing.assert_frame_equal(actual.drop(columns=limits), expected.drop(columns=limits), check_dtype=False)
    assert (upgraded.summary["brier_low"] < upgraded.summary["brier"]).all()  # the intervals are computed anew


def test_report_of_released_run_reproduces_table_and_masks_flow(tmp_path):
    run = extract_released_run(tmp_path)
    table = pd.read_csv(run / "table.csv")
    flow = pd.read_parquet(run / "flow.parquet")
    assert "2022-12-18" in (run / "figures/flow.svg").read_text()
    build_report(run)
    pd.testing.assert_frame_equal(pd.read_csv(run / "table.csv")[table.columns], table, check_dtype=False, atol=1e-6)
    assert "2022-12-18" not in (run / "figures/flow.svg").read_text() + pd.read_parquet(run / "flow.parquet").to_csv()
    pd.testing.assert_frame_equal(mehpan_ray.load_results(run).flow, flow)


def test_predict_with_released_run_reproduces_and_replaces_scores(tmp_path):
    run = extract_released_run(tmp_path)
    scores = tmp_path / "scores.parquet"
    expected = pd.read_parquet(scores)
    write_predictions(run, NEW_PATIENTS, scores)
    pd.testing.assert_frame_equal(pd.read_parquet(scores)[expected.columns], expected, check_dtype=False, atol=1e-6)
    assert list(tmp_path.glob("scores*")) == [scores]


@pytest.mark.usefixtures("draft_reports")
def test_resume_with_smaller_space_extends_run(upgraded_run, started_jobs):
    before = mehpan_ray.load_results(upgraded_run)
    summary = before.summary
    trial_count = len(before.trials)
    output = sweep_into(upgraded_run, ["record_length"], trials=0, splits=1)
    after = mehpan_ray.load_results(upgraded_run)
    assert "keeps its earlier work: logistic, c_mehpan_last, record_length; 2 trials; 2 splits" in output
    assert {job.model for job in started_jobs} == {"record_length"}
    assert after.summary["splits"].tolist() == [2, 2, 2]
    assert len(after.trials) == trial_count + 1
    pd.testing.assert_frame_equal(after.summary[:2], summary)
    assert len(list(upgraded_run.glob("private/models/*/model.json"))) == 3


@pytest.fixture
def new_run(tmp_path, started_jobs, draft_reports):
    """A finished run. The released run's models have been revised since, and so can run no job."""
    sweep_into(tmp_path / "run", ["logistic", "record_length"])
    started_jobs.clear()
    return tmp_path / "run"


def test_resume_with_failed_fits_preserves_results(new_run, monkeypatch):
    def run_job(self, job):
        if job.trial is None:
            return JobResult(job=job, state="failed", cause="out of memory"), {}
        return JobResult(job=job, state="complete", curves=[[0.0]]), {}

    monkeypatch.setattr("mehpan_ray.tuning.job_runner.JobRunner.run", run_job)
    with pytest.raises(UserError, match=r"earlier results are kept.*out of memory"):
        sweep_into(new_run, ["logistic"], trials=3)
    assert mehpan_ray.load_results(new_run).summary["splits"].tolist() == [2, 2]


def test_resume_quarantines_damaged_records_and_reruns_their_jobs(new_run, started_jobs):
    run = new_run
    expected = mehpan_ray.load_results(run).summary["auroc"]
    paths = [next(run.glob(f"private/records/logistic.{name}")) for name in ("pool.trial-1.json", "split-0.*.npz")]
    for path in paths:
        path.write_bytes(DAMAGE["truncated"](path.read_bytes()))
    output = sweep_into(run, ["logistic"])
    assert [job.key for job in started_jobs] == [path.stem for path in paths]
    for path in paths:
        assert f"{path} is damaged" in output
        assert any(run.glob(f"private/damaged/*/{path.name}"))
    np.testing.assert_allclose(mehpan_ray.load_results(run).summary["auroc"], expected)


@pytest.mark.parametrize("suffix", [".json", ".npz"])
def test_job_result_store_detects_flipped_bit(tmp_path, suffix):
    rng = random.Random(0)
    record, _ = evaluate_fake_objective(build_schedule(tmp_path).start_next_job(["r_mehpan"]))
    path = tmp_path / "private/records" / (record.job.key + suffix)
    for _ in range(40):
        JobResultStore(tmp_path).add(record, {"probability": np.arange(9.0)})
        assert record.job.key in JobResultStore(tmp_path)
        path.write_bytes(flip_bit(path.read_bytes(), rng.randrange(path.stat().st_size), rng.randrange(8)))
        records = JobResultStore(tmp_path)
        assert not records
        assert records.damaged_paths == [path]


@pytest.mark.parametrize("damage", DAMAGE)
def test_reader_and_resume_name_each_damaged_file(upgraded_run, damage):
    def read_run():
        results = mehpan_ray.load_results(upgraded_run)
        return [
            getattr(results, name) for name in (*TABLES, "cohort", "assignments", "predictions", "threshold_tables")
        ]

    original = read_tree(upgraded_run)
    assert {"run.json", "report.html", "private/manifest.json", "private/settings.json"} <= original.keys()
    for name in original.keys() - {"private/lock", "private/settings.backup.json"}:
        path = upgraded_run / name
        if path.parent.name == "records":
            continue
        with damage_file(path, DAMAGE[damage]):
            with pytest.raises(UserError, match=re.escape(str(path))):
                sweep_into(upgraded_run)
            if path.parent.parent.name == "models" and path.suffix != ".parquet":
                with pytest.raises(UserError, match=re.escape(str(path))):
                    mehpan_ray.predict_risk(upgraded_run, NEW_PATIENTS, model=path.parent.name)
            elif re.fullmatch(r"run.json|(codes|trials|differences|private/(?!history_summary)\w+).parquet", name):
                with pytest.raises(UserError, match=re.escape(str(path))):
                    read_run()
    assert read_tree(upgraded_run) == original


def test_documented_remedies_restore_damaged_run(upgraded_run, caplog):
    original = read_tree(upgraded_run)
    private = upgraded_run / "private"
    for name in ("run.json", "private/manifest.json", "private/models/c_mehpan_last/weights.safetensors"):
        (upgraded_run / name).unlink()
    (private / "settings.json").write_bytes((private / "settings.backup.json").read_bytes())
    cache = private / "cache/cohort.npz"
    cache.write_bytes(DAMAGE["one bit"](cache.read_bytes()))
    sweep_into(upgraded_run)
    assert f"{cache} is damaged" in caplog.text
    assert read_tree(upgraded_run) == original


def test_predict_detects_damaged_weights_without_manifest(tmp_path):
    run = extract_released_run(tmp_path)
    path = run / "private/models/c_mehpan_last/weights.safetensors"
    with damage_file(path, DAMAGE["zeroed"]), pytest.raises(UserError, match=re.escape(str(path))):
        mehpan_ray.predict_risk(run, NEW_PATIENTS, model="c_mehpan_last")
