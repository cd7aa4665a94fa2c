"""Whole sweeps: their outputs, and that test patients affect nothing but test scores."""

import io
import json
import os
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from rich.console import Console
from sklearn.metrics import roc_auc_score

from mehpan_ray.data.cohort.splits import FINAL, make_splits
from mehpan_ray.data.packed import Histories
from mehpan_ray.data.simulator.generate import simulate
from mehpan_ray.errors import UserError
from mehpan_ray.models.fit import fit_model
from mehpan_ray.models.registry import get_model_spec
from mehpan_ray.tuning.job_runner import JobRunner
from mehpan_ray.tuning.run import run_sweep
from mehpan_ray.tuning.space import load_space
from tests.shipped_models import CODE_MODEL_SPECS
from tests.tuning.fakes import build_schedule, evaluate_fake_objective, run_schedule

FAST_PARAMETERS = {"embedding_size": 8, "gru_width": 8, "max_epochs": 3, "forest_trees": 20, "learning_rate": 0.02}


@cache
def simulate_cohort(patient_count):
    return simulate(patient_count, censoring=0.1).cohort()


def run_in_process(directory, cohort, model, *, trials, **split_options):
    """Run the real search trials and split fits, and return the finished schedule."""
    splits = make_splits(cohort, **split_options)
    job_runner = JobRunner(histories=cohort.histories, outcomes=cohort.outcomes, splits=splits)
    constants = {name: value for name, value in FAST_PARAMETERS.items() if name in get_model_spec(model).parameters}
    parameters = load_space("all").models[model].searched | constants
    schedule = build_schedule(directory, [model], parameters, trials=trials, lag=1, job_runner=job_runner)
    # The final fit trains on all patients, and belongs to no split.
    run_schedule(schedule, lambda job: evaluate_fake_objective(job) if job.part == FINAL else job_runner.run(job))
    return schedule


def randomize_histories(cohort, rows):
    """Give the patients at `rows` other codes, kinds, dates, durations and event counts."""
    rng = np.random.default_rng(0)
    tables = {}
    for name, events in cohort.histories.events_by_table.items():
        source_rows = np.arange(len(cohort.patient_id))
        source_rows[rows] = rng.choice(source_rows, len(rows))
        tables[name] = events.select_patients(source_rows)
        indices = tables[name].get_event_indices(rows)
        tables[name].code[indices] = rng.integers(len(events.vocabulary), size=len(indices))
    return replace(cohort, histories=Histories(**tables))


@pytest.mark.parametrize(
    ("model", "validation"),
    [*((model, "pool") for model in CODE_MODEL_SPECS), ("logistic", "nested"), ("logistic", "temporal")],
)
def test_test_patients_change_no_search_result_weight_or_threshold(tmp_path, monkeypatch, model, validation):
    cohort = simulate_cohort(400)
    split_options = {"splits": 1, "validation": validation}
    test_rows = make_splits(cohort, **split_options).fits["split-0"].test

    def run_and_observe(name, data):
        """Return what each fit learned, the split's chosen parameters, and its test probabilities."""
        fits = []

        def fit_and_record(*arguments, **options):
            fit = fit_model(*arguments, **options)
            # Equal scores on the original histories imply equal weights, in whatever form a model stores them.
            probability = fit.predictor.predict(cohort.histories)["probability"]
            fits.append((fit.curve, fit.score, fit.predictor.threshold, probability.tolist()))
            return fit

        monkeypatch.setattr("mehpan_ray.models.fit.fit_model", fit_and_record)
        schedule = run_in_process(tmp_path / name, data, model, trials=2, **split_options)
        result = schedule.get_fit_result(model, "split-0")
        return fits, result.job.parameters, schedule.store.read_arrays(result)["probability"]

    fits, parameters, probability = run_and_observe("original", cohort)
    changed_fits, changed_parameters, changed_probability = run_and_observe(
        "changed", randomize_histories(cohort, test_rows)
    )
    assert len(fits) > 2
    assert changed_fits == fits
    assert changed_parameters == parameters
    assert not np.array_equal(changed_probability, probability)


@pytest.mark.parametrize("model", CODE_MODEL_SPECS)
def test_permuted_labels_give_chance_auroc(tmp_path, model):
    cohort = simulate_cohort(1500)
    order = np.random.default_rng(1).permutation(1500)
    outcomes = replace(
        cohort.outcomes, label=cohort.outcomes.label[order], follow_up_days=cohort.outcomes.follow_up_days[order]
    )
    schedule = run_in_process(tmp_path, replace(cohort, outcomes=outcomes), model, trials=0, splits=3)
    aurocs = []
    for part in schedule.splits.tested_names:
        fold = schedule.splits.fits[part]
        probability = schedule.store.read_arrays(schedule.get_fit_result(model, part))["probability"]
        aurocs.append(roc_auc_score(outcomes.is_case[fold.test], probability, sample_weight=fold.weight[fold.test]))
    assert np.mean(aurocs) == pytest.approx(0.5, abs=0.08)


def write_omop_study(directory, **rules):
    """Return the study file, or None without the sample data."""
    extract = Path(os.environ.get("MEHPAN_SAMPLE_DATA", "none"), "synthea_omop_1k")
    if not extract.is_dir():
        return None
    (directory / "study.yaml").write_text(json.dumps({"source": str(extract.resolve()), "cohort": rules}))
    return directory / "study.yaml"


def test_paper_space_gives_six_rows(tmp_path):
    """This uses an OMOP extract if the sample data is present, and otherwise a simulated cohort of the same size."""
    data = write_omop_study(tmp_path, entry="any", index="1999-01-01", horizon_days=6940) or "simulated:497"
    output = io.StringIO()
    run = run_sweep("paper", data=data, out=tmp_path / "run", trials=1, splits=2, console=Console(file=output))
    summary = pd.read_parquet(run / "summary.parquet")
    assert summary["splits"].tolist() == [2] * 6
    assert summary["auroc"].notna().all()
    for text in ("497 patients", *summary["model"]):
        assert text in output.getvalue()
    metadata = json.loads((run / "run.json").read_text())
    recommended_model = metadata["recommended_model"]
    pool_aurocs = {model: score["auroc"] for model, score in metadata["recommendation"]["scores"].items()}
    assert pool_aurocs[recommended_model] == pytest.approx(max(pool_aurocs.values()), abs=0.002)
    assert set(pd.read_parquet(run / "codes.parquet")["model"]) == {recommended_model}
    assert {directory.name for directory in (run / "private/models").iterdir()} == set(summary["model"])


def test_extract_without_cases_is_refused_with_the_cause(tmp_path):
    study = write_omop_study(tmp_path, entry="hypertension", index=365, horizon_days=1825)
    if study is None:
        pytest.skip("needs MEHPAN_SAMPLE_DATA")
    with pytest.raises(UserError, match=r"0 cases.*horizon"):
        run_sweep(data=study, out=tmp_path / "run")
