"""A three-outcome study of real records, with the manual's plugin models, through the four commands."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from sklearn.metrics import roc_auc_score

import mehpan_ray
from tests.documentation import write_example_files

SAMPLE = Path(os.environ.get("MEHPAN_SAMPLE_DATA", "missing"), "meps_odd_panels")
INDEX_DATE = "2010-12-31"
OUTCOMES = {
    "diabetes": ["E10", "E11", "E12", "E13", "E14", "250"],
    "heart_rhythm": ["I48", "I49", "427"],
    "copd": ["J41", "J42", "J43", "J44", "491", "492", "496"],
}
SPACE = {
    "models": ["mine.py:TREES", "pooling.py:POOLING"],
    "trials": 2,
    "parameters": {"min_samples_leaf": [10, 30], "criterion": ["gini", "entropy"], "width": [8, 16], "max_epochs": 5},
}


def run_command(directory, command, arguments):
    process = subprocess.run(
        [sys.executable, "-m", f"mehpan_ray.{command}", *arguments.split()],
        cwd=directory,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


def split_sample(directory):
    """Write the panels as two extracts of different people, each with ICD-9 and ICD-10 years."""
    patients = pd.read_parquet(SAMPLE / "patients.parquet")
    diagnoses = pd.read_parquet(SAMPLE / "diagnoses.parquet")
    is_external = patients["panel"].isin([13, 19])
    for name, rows in {"development": patients[~is_external], "external": patients[is_external]}.items():
        (directory / name).mkdir()
        rows.drop(columns="panel").to_parquet(directory / name / "patients.parquet", index=False)
        has_patient = diagnoses["patient_id"].isin(rows["patient_id"])
        diagnoses[has_patient].to_parquet(directory / name / "diagnoses.parquet", index=False)


def find_first_outcomes(extract):
    """Return each patient's earliest outcome, by pandas alone. A same-day tie goes to the first of OUTCOMES."""
    diagnoses = pd.read_parquet(extract / "diagnoses.parquet")
    rank_by_code = {code: rank for rank, codes in enumerate(OUTCOMES.values()) for code in codes}
    events = diagnoses.assign(rank=diagnoses["code"].map(rank_by_code)).dropna(subset="rank")
    return events.sort_values(["date", "rank"]).groupby("patient_id")["rank"].first().map(dict(enumerate(OUTCOMES)))


@pytest.mark.skipif(not SAMPLE.exists(), reason="MEHPAN_SAMPLE_DATA has no meps_odd_panels")
def test_three_outcome_study_with_plugin_models(tmp_path):
    write_example_files("docs/extending.md", tmp_path)
    split_sample(tmp_path)
    code_sets = {name: [f"{code}-{code}" for code in codes] for name, codes in OUTCOMES.items()}
    study = {"source": "development", "cohort": {"index": INDEX_DATE, "horizon_days": 365, "outcomes": code_sets}}
    (tmp_path / "study.yaml").write_text(yaml.safe_dump(study, sort_keys=False))
    (tmp_path / "space.yaml").write_text(yaml.safe_dump(SPACE))

    run_command(tmp_path, "sweep", "--data study.yaml --space space.yaml --splits 2 --out run")
    results = mehpan_ray.load_results(tmp_path / "run")
    assert results.summary.set_index("model")["splits"].to_dict() == {"extra_trees": 2, "code_pooling": 2}
    assert results.summary[[f"auroc_{name}" for name in OUTCOMES]].notna().all(axis=None)
    # These outcomes are hard to predict: logistic regression scores about 0.58, and the small network less.
    assert results.summary["auroc"].max() > 0.55

    report = (tmp_path / "run/report.html").read_text()
    (tmp_path / "run/report.html").unlink()
    run_command(tmp_path, "report", "run")
    assert (tmp_path / "run/report.html").read_text() == report
    for expected in ("Extra trees", "Code pooling", "diabetes", "copd"):
        assert expected.lower() in report.lower()

    plugins = "--plugin mine.py --plugin pooling.py"
    run_command(tmp_path, "validate", f"run --data external {plugins} --out validation")
    validation = mehpan_ray.load_results(tmp_path / "validation")
    labels = validation.cohort.set_index("patient_id")["label"]
    expected_labels = find_first_outcomes(tmp_path / "external").reindex(labels.index).fillna("none")
    assert labels.to_dict() == expected_labels.to_dict()
    assert validation.models == results.models
    assert validation.summary["auroc"].max() > 0.55

    for model, auroc in validation.summary.set_index("model")["auroc"].items():
        options = f"--model {model} --as-of {INDEX_DATE} {plugins} --out scores.parquet"
        run_command(tmp_path, "predict", f"run --data external {options}")
        scores = pd.read_parquet(tmp_path / "scores.parquet").set_index("patient_id").loc[labels.index]
        assert (scores["status"] == "ok").all()
        assert scores["probability"].nunique() > len(scores) / 2
        np.testing.assert_allclose(scores[[f"p_{name}" for name in OUTCOMES]].sum(axis=1), scores["probability"])
        assert roc_auc_score(expected_labels != "none", scores["probability"]) == pytest.approx(auroc, abs=1e-4)
