"""`predict` and `validate` for studies with other outcomes than the default two."""

import numpy as np
import pandas as pd
import pytest
import yaml
from sklearn.metrics import roc_auc_score

import mehpan_ray
from benchmarks.runs import fit_final_model, save_model, write_run
from mehpan_ray.data.load import load_cohort
from mehpan_ray.data.simulator.generate import simulate
from mehpan_ray.data.simulator.tables import write_tables

CODES = ["I20.0", "I20.9", "I21.4", "I21.9", "I25.1", "I61.9", "I63.5", "I63.9", "I64", "I67.9"]  # the simulator's
CODE_SETS = {
    1: {"any_event": CODES},
    3: {"stroke": CODES[5:], "angina": CODES[:2], "infarction": CODES[2:5]},
    # The other extract has no I67.9, so its last outcome has no case.
    8: {"first": CODES[:3], **{f"event_{index}": [code] for index, code in enumerate(CODES[3:])}},
}


@pytest.fixture(scope="module")
def other_extract(tmp_path_factory):
    directory = write_tables(simulate(300, seed=1), tmp_path_factory.mktemp("other")).parent
    diagnoses = pd.read_parquet(directory / "diagnoses.parquet").astype({"code": str})
    diagnoses.replace({"code": {"I67.9": "I64"}}).to_parquet(directory / "diagnoses.parquet")
    return directory


@pytest.mark.parametrize("outcome_count", CODE_SETS)
@pytest.mark.usefixtures("draft_reports")
def test_predict_and_validate_use_saved_outcomes(other_extract, tmp_path, outcome_count):
    code_sets = CODE_SETS[outcome_count]
    simulation = simulate(600)
    study_file = write_tables(simulation, tmp_path / "extract")
    study_file.write_text(yaml.safe_dump({"cohort": {"outcomes": code_sets}}, sort_keys=False))
    cohort = load_cohort(study_file)
    run = tmp_path / "run"
    write_run(run, simulation, cohort=cohort, splits=1, noise={"logistic": 1})
    save_model(run, fit_final_model(cohort, "logistic"), cohort)
    diagnoses = pd.read_parquet(other_extract / "diagnoses.parquet").astype({"patient_id": str})
    outcome_by_code = {code: name for name, codes in code_sets.items() for code in codes}
    expected_labels = diagnoses.set_index("patient_id")["code"].map(outcome_by_code).dropna()

    predictions = mehpan_ray.predict_risk(run, other_extract, model="logistic")
    patients = predictions.patients.set_index("patient_id")
    outcome_risks = patients.filter(regex="^p_")
    assert outcome_risks.columns.tolist() == [f"p_{name}" for name in code_sets]
    np.testing.assert_allclose(outcome_risks.sum(axis="columns"), patients["probability"])
    assert set(patients.index[patients["has_outcome"]]) == set(expected_labels.index)
    assert f"for {' or '.join(code_sets)} within 1,825 days" in repr(predictions)
    assert predictions.events("P0000001")["contribution"].any()

    results = mehpan_ray.validate_run(run, other_extract, tmp_path / "validation", unrelated_ids=True)
    assert results.schema.outcomes == tuple(code_sets)
    assert results.predictions.filter(regex="^p_").columns.equals(outcome_risks.columns)
    labels = results.predictions.set_index("patient_id")["label"]
    assert labels[labels != "none"].to_dict() == expected_labels.to_dict()
    expected_auroc = roc_auc_score(labels != "none", results.predictions["probability"])
    assert results.summary["auroc"].item() == pytest.approx(expected_auroc)
    assert results.marks == (["no event_6 cases"] if outcome_count == 8 else [])
