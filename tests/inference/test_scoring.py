import shutil
import stat
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from scipy.special import logit

import mehpan_ray
from mehpan_ray.errors import UserError
from mehpan_ray.inference.output_files import write_predictions

DIAGNOSES = """patient_id,date,code,kind
007,2019-01-01,I10,outpatient
007,2020-03-01,E11.9,outpatient
007,2020-03-01,NOT-A-CODE,outpatient
007,2021-01-01,G45.9,emergency
had one,2019-01-01,I10,outpatient
had one,2020-01-01,I21.4,inpatient
$x^$ <b>,2020-01-01,E11.9,outpatient
"""


@pytest.fixture
def clinic(tmp_path):
    (tmp_path / "clinic").mkdir()
    (tmp_path / "clinic" / "diagnoses.csv").write_text(DIAGNOSES)
    (tmp_path / "clinic" / "medications.csv").write_text("patient_id,date,code,period\n007,2020-03-01,A10BA02,30\n")
    return tmp_path / "clinic"


@pytest.mark.parametrize("model", [None, "logistic"])
def test_predict_from_extract_matches_fitted_predictor(saved_run, model):
    patients = mehpan_ray.predict_risk(
        saved_run.directory, saved_run.study_file, model=model, as_of=saved_run.index_date
    ).patients
    assert patients.patient_id.tolist() == saved_run.cohort.patient_id.tolist()
    for name, values in saved_run.predictors[model or "r_mehpan"].predict(saved_run.cohort.histories).items():
        np.testing.assert_allclose(patients[name], values, atol=1e-6)
    assert patients.has_entry.all()
    assert not patients.has_outcome.any()


def test_predict_scores_as_of_date_or_last_record(saved_run, clinic):
    latest = mehpan_ray.predict_risk(saved_run.directory, clinic)
    patients = latest.patients.set_index("patient_id")
    assert patients.has_outcome.to_dict() == {"007": False, "had one": True, "$x^$ <b>": False}
    assert patients.has_entry.to_dict() == {"007": True, "had one": True, "$x^$ <b>": False}
    assert patients.loc["007", ["as_of", "events", "unknown_code_share"]].tolist() == [
        pd.Timestamp("2021-01-01"),
        5,
        0.2,
    ]
    assert "Unknown codes: 28.6% of diagnoses and 0.0% of medications." in latest.notes

    earlier = mehpan_ray.predict_risk(saved_run.directory, clinic, as_of="2019-06-01").patients.set_index("patient_id")
    assert not earlier.has_outcome.any()
    assert earlier.events.to_dict() == {"007": 1, "had one": 1, "$x^$ <b>": 0}
    assert earlier.probability["007"] == pytest.approx(earlier.probability["had one"])


@pytest.mark.parametrize("model", ["r_mehpan", "logistic"])
def test_events_have_dates_and_timeline_escapes_ids(saved_run, clinic, model):
    predictions = mehpan_ray.predict_risk(saved_run.directory, clinic, model=model)
    events = predictions.events("007")
    assert events.code.tolist() == ["I10", "E119", "NOT-A-CODE", "A10BA02", "G459"]
    assert events.date.astype(str).tolist() == ["2019-01-01", *["2020-03-01"] * 3, "2021-01-01"]
    assert events.attention.isna().all() == (model == "logistic")
    assert "$x^$ <b>: risk" in "".join(ElementTree.fromstring(predictions.timeline("$x^$ <b>")).itertext())
    assert b"007: risk" in predictions.timeline()
    assert f"by {saved_run.predictors[model].spec.title}<".encode() in predictions.timeline()
    earlier = mehpan_ray.predict_risk(saved_run.directory, clinic, model=model, as_of="2019-06-01")
    assert b"as of 2019-06-01" in earlier.timeline("007")


@pytest.mark.parametrize("model", ["r_mehpan", "logistic"])
def test_contribution_equals_effect_of_deleting_code(saved_run, clinic, model):
    original = mehpan_ray.predict_risk(saved_run.directory, clinic, model=model)
    (clinic / "diagnoses.csv").write_text(DIAGNOSES.replace("007,2020-03-01,E11.9,outpatient\n", ""))
    ablated = mehpan_ray.predict_risk(saved_run.directory, clinic, model=model)
    before, after = (
        logit(result.patients.set_index("patient_id").probability["007"]) for result in (original, ablated)
    )
    assert before != after
    assert original.events("007").query("code == 'E119'").contribution.item() == pytest.approx(before - after, abs=1e-5)


def test_predict_command_writes_private_files_without_importing_ray(saved_run, clinic, tmp_path):
    scores_path = tmp_path / "new" / "scores.parquet"
    command = [
        "-X",
        "importtime",
        "-m",
        "mehpan_ray.predict",
        saved_run.directory,
        "--data",
        clinic,
        "--out",
        scores_path,
        "--explain",
    ]
    process = subprocess.run([sys.executable, *command], capture_output=True, text=True, check=True)
    assert not {"ray", "optuna"} & set(process.stderr.split())
    for expected in (
        "Scored 3 patients with r_mehpan",
        "SIMULATED",
        "1 already",
        "1 have no entry",
        "28.6% of diagnoses",
    ):
        assert expected in process.stdout
    assert "had one" not in process.stdout
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in scores_path.parent.iterdir()}
    assert modes == dict.fromkeys(["scores.parquet", "scores.events.parquet", "scores.timeline.svg"], 0o600)
    scores = pd.read_parquet(scores_path)
    assert scores.columns[:4].tolist() == ["patient_id", "probability", "p_cardiovascular", "p_cerebrovascular"]
    assert scores.attrs["marks"] == ["simulated"]
    assert len(pd.read_parquet(scores_path.with_suffix(".events.parquet"))) == 8


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model": "../svm"}, "one of: r_mehpan, logistic"),
        ({"as_of": "01/02/2020"}, "YYYY-MM-DD"),
        ({"as_of": "9999-12-31", "explain": True}, "must be from 1800-01-01 to 2999-12-31"),
        ({"as_of": "0001-01-01"}, "must be from"),
        ({"out": "clinic/labels.parquet"}, "among the tables of the extract"),
        ({"as_of": "1990-01-01"}, "no record on or before"),
        ({"patient_id": "7"}, "not among those scored"),
        ({"out": "scores.csv"}, r"\.parquet"),
        ({"out": "existing.parquet"}, "exists and is not"),
    ],
)
def test_write_predictions_rejects_invalid_input_without_writing(saved_run, clinic, tmp_path, overrides, message):
    pd.DataFrame({"existing": [1]}).to_parquet(tmp_path / "existing.parquet")
    options = {"out": "scores.parquet"} | overrides
    with pytest.raises(UserError, match=message):
        write_predictions(saved_run.directory, str(clinic), tmp_path / options.pop("out"), **options)
    assert {path.name for path in tmp_path.iterdir()} == {"clinic", "existing.parquet"}
    assert pd.read_parquet(tmp_path / "existing.parquet").columns.tolist() == ["existing"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("study.yaml", "date_shift_days: 200"),
        ("study.yaml", "date_shift_days: unknown"),
        ("patients.csv", "patient_id,anchor_year,anchor_year_group\n007,2019,2008 - 2010\n"),
        ("diagnoses.csv", DIAGNOSES.replace(",20", ",21")),
    ],
)
def test_predict_rejects_as_of_with_shifted_dates(saved_run, clinic, name, content):
    (clinic / name).write_text(content)
    assert mehpan_ray.predict_risk(saved_run.directory, clinic).patients.probability.count() == 3
    with pytest.raises(UserError, match=r"--as-of cannot be used .* dates are shifted for each patient"):
        mehpan_ray.predict_risk(saved_run.directory, clinic, as_of="2020-06-01")
    (clinic / "study.yaml").write_text("date_shift_days: 0")
    as_of = "2120-06-01" if name == "diagnoses.csv" else "2020-06-01"
    assert mehpan_ray.predict_risk(saved_run.directory, clinic, as_of=as_of).patients.probability.count() == 3


def test_predict_reads_icd9_as_known_icd10_codes(saved_run, clinic):
    original = mehpan_ray.predict_risk(saved_run.directory, clinic)
    (clinic / "diagnoses.csv").write_text(DIAGNOSES.replace("I10", "401.9").replace("E11.9", "250.00"))
    translated = mehpan_ray.predict_risk(saved_run.directory, clinic)
    pd.testing.assert_frame_equal(translated.patients, original.patients)
    assert "of diagnoses have a code that is new to the model" in repr(translated)
    first_event = translated.events("007").iloc[0]
    assert first_event[["code", "read_as"]].tolist() == ["4019", "I10"]
    assert "hypertension" in first_event.title


def test_predict_rejects_other_code_system(saved_run, clinic):
    (clinic / "diagnoses.csv").write_text("patient_id,date,code\n1,2019-01-01,38341003\n1,2019-02-01,44054006\n")
    (clinic / "medications.csv").write_text("patient_id,date,code,period\n1,2019-01-01,metformin,30\n")
    with pytest.raises(UserError, match="check the code systems"):
        mehpan_ray.predict_risk(saved_run.directory, clinic)


@pytest.mark.parametrize("model", ["r_mehpan", "logistic"])
def test_predict_names_damaged_model_file(saved_run, clinic, tmp_path, model):
    run = shutil.copytree(saved_run.directory, tmp_path / "run")
    for path in (run / "private" / "models" / model).iterdir():
        original = path.read_bytes()
        path.write_bytes(original[: len(original) // 2].ljust(len(original), b"\1"))
        with pytest.raises(UserError, match=f"{path} is missing or damaged"):
            mehpan_ray.predict_risk(run, clinic, model=model)
        path.write_bytes(original)


def test_package_import_is_lazy():
    script = "import sys, mehpan_ray; print({'numpy', 'pandas', 'torch', 'ray'} & set(sys.modules), dir(mehpan_ray))"
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert output.startswith("set()")
    assert "run_sweep" in output
