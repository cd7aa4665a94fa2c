import subprocess
import sys
from dataclasses import replace
from datetime import date

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import mehpan_ray
from mehpan_ray.data.cohort.censoring import estimate_test_weights
from mehpan_ray.data.load import load_cohort
from mehpan_ray.data.simulator.generate import simulate
from mehpan_ray.data.simulator.tables import write_tables
from mehpan_ray.errors import UserError


def test_validate_scores_saved_models_under_saved_rules(saved_run, tmp_path):
    other = simulate(600, seed=1, censoring=0.2)
    output_directory = tmp_path / "out"
    study = write_tables(other, tmp_path / "other")
    study.write_text("cohort: {horizon_days: 100}")
    command = [
        sys.executable,
        "-m",
        "mehpan_ray.validate",
        saved_run.directory,
        "--data",
        study,
        "--out",
        output_directory,
        "--unrelated-ids",
    ]
    output = " ".join(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())
    assert "Saved models on another extract" in output
    assert "fitted on the simulated patients" in output
    results = mehpan_ray.load_results(output_directory)
    cohort = load_cohort(write_tables(other, tmp_path / "reference"))
    assert results.run["unrelated_ids"]
    assert len(results.predictions) == 2 * 600
    weight = estimate_test_weights(cohort, np.arange(600))
    for row in results.splits.itertuples():
        risk = saved_run.predictors[row.model].predict(cohort.histories)["probability"]
        assert row.auroc == pytest.approx(roc_auc_score(cohort.outcomes.is_case, risk, sample_weight=weight))
        assert row.threshold == saved_run.predictors[row.model].threshold
    assert results.run["models"]["r_mehpan"]["title"] == "R-MeHPAN"
    assert (results.summary.auroc_low < results.summary.auroc).all()
    assert "applied unchanged" in (output_directory / "report.html").read_text(encoding="utf-8")


@pytest.mark.usefixtures("draft_reports")
def test_validate_excludes_study_patients(saved_run, tmp_path):
    with pytest.raises(UserError, match="once the patients that the models were fitted on are left out"):
        mehpan_ray.validate_run(saved_run.directory, saved_run.study_file, tmp_path / "out")
    new_patients = replace(simulate(200, seed=2), index_date=np.full(200, np.datetime64(saved_run.index_date)))
    write_tables(new_patients, tmp_path / "both")
    for path in (tmp_path / "both").glob("*.parquet"):
        new = pd.read_parquet(path)
        old = pd.read_parquet(saved_run.study_file.with_name(path.name))
        pd.concat([new.assign(patient_id="N" + new.patient_id), old[old.patient_id < "P0000100"]]).to_parquet(path)
    results = mehpan_ray.validate_run(saved_run.directory, tmp_path / "both", tmp_path / "out")
    assert set(results.predictions.patient_id) == {"N" + name for name in new_patients.patient_id}
    assert "left out of the scores" in (tmp_path / "out" / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("format_id", [str, str.lower, "00{}".format])
def test_validate_excludes_study_patient_with_changed_record(saved_run, tmp_path, format_id):
    for path in saved_run.study_file.parent.glob("*.parquet"):
        rows = pd.read_parquet(path).query("patient_id <= 'P0000300'")
        if path.stem == "diagnoses":
            backdated = rows.drop_duplicates("patient_id").assign(date=date(2015, 5, 31), code="Z00.0")
            rows = pd.concat([rows, backdated])
        (tmp_path / "refreshed").mkdir(exist_ok=True)
        rows.assign(patient_id=rows.patient_id.map(format_id)).to_parquet(tmp_path / "refreshed" / path.name)
    with pytest.raises(UserError, match=r"fitted on are left out.*--unrelated-ids"):
        mehpan_ray.validate_run(saved_run.directory, tmp_path / "refreshed", tmp_path / "out")


def test_validate_with_unrelated_ids_excludes_identical_record(saved_run, tmp_path):
    with pytest.raises(UserError, match="fitted on are left out"):
        mehpan_ray.validate_run(saved_run.directory, saved_run.study_file, tmp_path / "out", unrelated_ids=True)


def test_validate_rejects_sweep_directory_as_output(saved_run):
    with pytest.raises(UserError, match="new directory"):
        mehpan_ray.validate_run(saved_run.directory, "simulated:300:seed1", saved_run.directory)


@pytest.mark.usefixtures("draft_reports")
def test_validate_compares_with_development_and_names_an_absent_input(saved_run, tmp_path):
    write_tables(simulate(300, seed=3), tmp_path / "other")
    frames = {name: pd.read_parquet(tmp_path / "other" / f"{name}.parquet") for name in ("diagnoses", "patients")}
    results = mehpan_ray.validate_run(saved_run.directory, frames, tmp_path / "out", unrelated_ids=True, risk=0.2)
    assert results.run["absent_inputs"] == ["medications"]
    assert results.run["operating_point"] == {"risk": 0.2}
    case_mix = pd.read_parquet(tmp_path / "out" / "case_mix.parquet").set_index("characteristic")
    expected = [saved_run.cohort.age.mean(), results.cohort["age"].mean()]
    assert case_mix.loc["Age, years", ["development_mean", "validation_mean"]].tolist() == pytest.approx(expected)
    assert case_mix.loc["Number of medications", "standardized_difference"] < -0.5
    report = (tmp_path / "out" / "report.html").read_text()
    assert "This extract has no medications" in report
    assert "R-MeHPAN: development" in report
