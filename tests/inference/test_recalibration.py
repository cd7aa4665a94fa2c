import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.special import expit, logit

import mehpan_ray
from mehpan_ray.data.simulator.generate import simulate
from mehpan_ray.data.simulator.tables import write_tables
from mehpan_ray.errors import UserError
from mehpan_ray.evaluation.report.build import build_report
from mehpan_ray.inference.recalibration import fit_recalibration


def test_recalibration_matches_statsmodels():
    random = np.random.default_rng(0)
    logits, weight = random.normal(-2, 1, 5000), random.uniform(0.5, 1.5, 5000)
    is_case = random.random(5000) < expit(0.6 * logits + 0.8)
    options = {"family": sm.families.Binomial(), "freq_weights": weight}
    update = fit_recalibration(logits, is_case, weight, fits_slope=True)
    expected = sm.GLM(is_case, sm.add_constant(logits), **options).fit().params
    assert [update.intercept, update.slope] == pytest.approx(expected, abs=2e-3)
    update = fit_recalibration(logits, is_case, weight, fits_slope=False)
    [expected] = sm.GLM(is_case, np.ones(5000), offset=logits, **options).fit().params
    assert [update.intercept, update.slope] == pytest.approx([expected, 1])


def simulate_hospital(directory, patient_count, seed):
    """Return the tables of an extract whose ids no other has."""
    write_tables(simulate(patient_count, seed=seed), directory)
    frames = {path.stem: pd.read_parquet(path) for path in directory.glob("*.parquet")}
    return {
        name: frame.assign(patient_id=f"H{seed}" + frame["patient_id"].astype(str)) for name, frame in frames.items()
    }


@pytest.mark.usefixtures("draft_reports")
def test_recalibrated_models_are_saved_and_never_tested_on_their_own_patients(saved_run, tmp_path):
    second, third = (simulate_hospital(tmp_path / str(seed), count, seed) for seed, count in ((1, 700), (2, 200)))
    run = tmp_path / "recalibrated"
    results = mehpan_ray.validate_run(saved_run.directory, second | {"name": "second"}, run, recalibrate=True)
    record = results.run["recalibration"]
    assert (record["name"], record["patients"], record["method"]) == ("second", 700, "intercept and slope")
    assert record["fingerprint"] == results.run["cohort"]["fingerprint"]
    assert "Every figure is from before that" in build_report(run).read_text()

    def update_risks(risks):
        update = record["models"]["r_mehpan"]
        return expit(update["intercept"] + update["slope"] * logit(risks.to_numpy()))

    scored = results.predictions.query("model == 'r_mehpan'")
    assert update_risks(scored["probability"]).mean() == pytest.approx((scored["label"] != "none").mean())
    options = {"model": "r_mehpan", "skip_input_checks": True}
    before, after = (mehpan_ray.predict_risk(path, third, **options) for path in (saved_run.directory, run))
    for column in ("probability", "risk_year_1"):
        np.testing.assert_allclose(after.patients[column], update_risks(before.patients[column]), rtol=1e-4)
    assert {"recalibrated", "simulated"} <= set(after.patients.attrs["marks"])
    assert any("then recalibrated on 700 patients of second" in note for note in after.notes)

    for data, unrelated_ids in ((second, False), (second, True), (saved_run.study_file, False)):
        with pytest.raises(UserError, match="fitted on are left out"):
            mehpan_ray.validate_run(run, data, tmp_path / "refused", unrelated_ids=unrelated_ids)
    with pytest.raises(UserError, match="never replaces"):
        mehpan_ray.validate_run(saved_run.directory, third, run)
    both = {name: pd.concat([second[name], third[name]]) for name in second}
    later = mehpan_ray.validate_run(run, both, tmp_path / "later")
    assert set(later.predictions["patient_id"].str[:2]) == {"H2"}
    assert later.run["earlier_recalibrations"] == [record]
    assert later.run["fitted_on"] == results.run["fitted_on"]
    assert later.run["case_mix"]["patients"] == {"development": 4000, "validation": 200}


def test_recalibration_needs_enough_cases(saved_run, tmp_path):
    with pytest.raises(UserError, match="--recalibrate needs at least 30 cases"):
        mehpan_ray.validate_run(saved_run.directory, "simulated:100:seed1", tmp_path, recalibrate=True)
