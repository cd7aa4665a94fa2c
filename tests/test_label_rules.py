"""The effect of the label rules on a stored run, and on the outputs of a new one."""

import pandas as pd
import pytest

import mehpan_ray
from mehpan_ray.data.simulator.generate import simulate_named
from mehpan_ray.data.simulator.tables import write_tables
from mehpan_ray.errors import UserError
from mehpan_ray.evaluation.report.methods import describe_methods
from tests.stored_runs import DATA, extract_released_run, read_tree, sweep_into


def test_resume_refuses_released_run_with_changed_labels(tmp_path):
    run = extract_released_run(tmp_path)
    simulation = simulate_named(DATA)
    extract = write_tables(simulation, tmp_path / "extract").parent
    # The release ignored a history code after the index date. It now censors the patient.
    row = {"patient_id": simulation.patient_id[:1], "date": pd.to_datetime(simulation.index_date[:1]), "code": "Z86.73"}
    pd.DataFrame(row).assign(date=lambda rows: rows.date + pd.Timedelta(days=1)).to_parquet(
        extract / "diagnoses_2.parquet"
    )
    records = read_tree(run / "private/records")
    with pytest.raises(UserError, match="rules for labels and codes have changed"):
        sweep_into(run, data=extract)
    assert read_tree(run / "private/records") == records
    assert "a diagnosis (I60-I69, 430-434, 436-438, SNOMED 230690007" in describe_methods(mehpan_ray.load_results(run))


@pytest.mark.usefixtures("started_jobs")
def test_unmatched_outcome_is_reported_in_every_output(tmp_path):
    study = write_tables(simulate_named("simulated:600"), tmp_path / "extract")
    study.write_text("cohort: {cerebrovascular: [Q28.x]}")
    run = tmp_path / "run"
    warning = "The cerebrovascular outcome matches no diagnosis"
    mark = "no cerebrovascular cases"
    output = sweep_into(run, ["logistic"], data=study, lag=1, trials=0, splits=1)
    assert output.count(warning) == 2  # with the cohort, and under the table
    assert warning in (run / "report.html").read_text()
    for name in ("table.csv", "table.md", "table.tex", "figures/splits.svg"):
        assert mark in (run / name).read_text().lower()
    scored = mehpan_ray.predict_risk(run, study)
    assert warning in repr(scored)
    assert scored.patients.attrs["marks"] == [mark]
    assert "history codes I25.2*" in describe_methods(mehpan_ray.load_results(run))
