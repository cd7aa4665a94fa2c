"""`run_sweep` without Ray: its options, the time budget, and resuming."""

import inspect
import json
import re
from dataclasses import fields, replace

import numpy as np
import pandas as pd
import pytest

from mehpan_ray import load_results
from mehpan_ray import sweep as sweep_command
from mehpan_ray.checksums import read_json, write_json
from mehpan_ray.data.cohort.splits import make_splits
from mehpan_ray.data.load import load_cohort
from mehpan_ray.data.packed import Corpus, DatedCorpus, Histories
from mehpan_ray.errors import UserError
from mehpan_ray.jobs import FORMAT_VERSION
from mehpan_ray.models.registry import SHIPPED_SPECS
from mehpan_ray.models.spec import Parameter
from mehpan_ray.tuning.backend import cluster
from mehpan_ray.tuning.config import SweepConfig
from mehpan_ray.tuning.resources import Node
from tests.tuning.kills import read_records

PLUGIN = "mine.py:COUNT"
PLUGIN_PARAMETERS = {"slope": {"low": 0.01, "high": 0.5}, "transform": ["log", "sqrt", None]}


def test_command_has_the_options_and_defaults_of_sweep_config():
    parameters = inspect.signature(sweep_command.main).parameters
    actual = {name: parameter.default for name, parameter in parameters.items() if name != "context"}
    assert actual == {field.name: field.default for field in fields(SweepConfig)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trials": 2.5}, "trials must be an integer; got a value of type float"),
        ({"seed": None}, "seed must be an integer"),
        ({"nested": "no"}, "nested must be True or False"),
        ({"time_budget": "1h"}, "time_budget must be a number of minutes"),
        ({"time_budget": float("nan")}, "--time-budget must be at least 0; got nan"),
        ({"nested": True, "temporal": True}, "--nested or --temporal, not both"),
        ({"address": "ray://localhost:10001"}, "not a Ray Client address"),
    ],
)
def test_sweep_config_rejects_invalid_options(options, message):
    with pytest.raises(UserError, match=re.escape(message)):
        SweepConfig(**options)


def test_sweep_config_converts_numpy_integers():
    assert type(SweepConfig(seed=np.int64(3)).seed) is int


@pytest.mark.usefixtures("plugin_path")
@pytest.mark.parametrize(
    ("options", "min_seconds", "max_seconds", "trial_counts"),
    [
        ({"time_budget": 3}, 130, 160, range(10, 20)),  # 20 s of the budget are reserved for the report
        ({"time_budget": 3, "trials": 3}, 0, 60, [3]),
        ({"time_budget": 0}, 20, 40, [1]),
    ],
)
def test_time_budget_ends_the_search_in_time_for_all_fits(sweep, options, min_seconds, max_seconds, trial_counts):
    sweep.run([PLUGIN], PLUGIN_PARAMETERS, splits=2, **options)
    results = load_results(sweep.run_directory)
    assert min_seconds <= sweep.now <= max_seconds
    assert len(results.trials) in trial_counts
    assert sorted(job.part for job in sweep.started_jobs if job.trial is None) == ["final", "split-0", "split-1"]
    assert results.run["settings"]["time_budget"] == options["time_budget"]


def test_resume_refuses_other_data_or_settings(sweep):
    sweep.run(["logistic"], {"logistic_c": [0.1, 1]}, lag=2)
    for parameters, options, message in [
        (None, {"seed": 1}, "seed was 0 and is now 1"),
        (None, {"lag": 3}, "lag was 2 and is now 3"),
        (None, {"nested": True}, 'validation was "pool" and is now "nested"'),
        (None, {"data": "simulated:401"}, "data.patients was 400 and is now 401"),
        ({"logistic_c": 1}, {}, "space.logistic.logistic_c was [0.1, 1.0] and is now 1.0"),
    ]:
        with pytest.raises(UserError, match=re.escape(message)):
            sweep.run(["logistic"], parameters or {"logistic_c": [0.1, 1]}, **options)
    assert len(pd.read_parquet(sweep.run_directory / "private/cohort.parquet")) == 400


def test_resume_keeps_but_does_not_extend_a_model_of_another_revision(sweep, monkeypatch):
    sweep.run(["record_length"])
    records = read_records(sweep.run_directory)
    monkeypatch.setitem(SHIPPED_SPECS, "record_length", replace(SHIPPED_SPECS["record_length"], revision=9))
    sweep.run(["record_length"])
    assert read_records(sweep.run_directory) == records
    with pytest.raises(UserError, match="'record_length' was fitted at revision 2, and the installed revision is 9"):
        sweep.run(["record_length"], splits=2)


def test_resume_keeps_a_revised_model_whose_parameters_have_changed(sweep, monkeypatch):
    spec = SHIPPED_SPECS["record_length"]
    old_parameters = {"removed": Parameter(1), "changed": Parameter(1)}
    monkeypatch.setitem(SHIPPED_SPECS, spec.name, replace(spec, parameters=old_parameters))
    sweep.run([spec.name], {"removed": [1, 2, 3]})
    before = load_results(sweep.run_directory).run
    monkeypatch.setitem(SHIPPED_SPECS, spec.name, replace(spec, parameters={"changed": Parameter(2)}, revision=99))
    assert "keeps the ranges and results of record_length" in sweep.run([spec.name])
    assert not sweep.started_jobs
    assert load_results(sweep.run_directory).run == before


def declare_informative_censoring(monkeypatch, min_split_count):
    def make_declared_splits(cohort, *, splits, **options):
        is_informative = splits >= min_split_count
        return replace(make_splits(cohort, splits=splits, **options), has_informative_censoring=is_informative)

    monkeypatch.setattr("mehpan_ray.tuning.run.make_splits", make_declared_splits)


def test_resume_refuses_fits_made_without_history_dependent_weights(sweep, monkeypatch):
    sweep.run(["record_length"], trials=0)
    path = sweep.run_directory / "private/settings.json"
    content = read_json(path, format_version=FORMAT_VERSION)
    assert content.pop("has_informative_censoring") is False
    write_json(path, content, format_version=2)
    declare_informative_censoring(monkeypatch, min_split_count=1)
    with pytest.raises(UserError, match=r"censoring weights that depend on time alone, .* depend on the history"):
        sweep.run(["record_length"], trials=0)


def test_resume_allows_an_added_split_with_history_dependent_weights(sweep, monkeypatch):
    declare_informative_censoring(monkeypatch, min_split_count=2)
    for split_count in (1, 2, 3):
        sweep.run(["record_length"], trials=0, splits=split_count)
    assert [job.part for job in sweep.started_jobs] == ["split-2"]
    assert load_results(sweep.run_directory).run["settings"]["has_informative_censoring"] is True


def test_sweep_warns_of_more_concurrent_fits_than_memory_holds(sweep, plugin_path, monkeypatch):
    estimate = "estimate_bytes=lambda parameters, *_: 6e9 * parameters['slope'],"
    plugin_path.write_text(plugin_path.read_text().replace("fit=fit_count_model,", f"fit=fit_count_model, {estimate}"))
    monkeypatch.setattr(cluster, "list_nodes", lambda: [Node(core_count=4, gpu_count=0, memory_bytes=8e9)])
    output = sweep.run([PLUGIN], PLUGIN_PARAMETERS, splits=2, trials=0)
    assert "3 fits at once may need 10.2 GB, up to 3.4 GB for one of diagnosis_count" in output
    assert "Limit it to 2 (--cores)" in output


def test_plugin_model_is_searched_tested_and_saved_like_a_shipped_one(sweep, plugin_path):
    output = sweep.run(["record_length", f"{plugin_path}:COUNT"], PLUGIN_PARAMETERS, trials=8, splits=2)
    results = load_results(sweep.run_directory)
    assert "Warning" not in output
    assert results.summary.set_index("model")["splits"].to_dict() == {"record_length": 2, "diagnosis_count": 2}
    assert set(results.trials["transform"].dropna()) == {"log", "sqrt", "null"}
    assert results.run["importance"]["diagnosis_count"].keys() == PLUGIN_PARAMETERS.keys()
    assert results.get_model_metadata("diagnosis_count")["plugin"] == PLUGIN
    assert str(plugin_path.parent) not in json.dumps(results.run)
    assert (sweep.run_directory / "private/models/diagnosis_count/profile.json").exists()


def test_resume_keeps_an_unlisted_plugin_model_without_loading_its_code(sweep, plugin_path):
    sweep.run([PLUGIN], PLUGIN_PARAMETERS, trials=7)
    before = load_results(sweep.run_directory)
    summary, run, codes = before.summary, before.run, before.codes
    model_files = {path: path.read_bytes() for path in sweep.run_directory.glob("private/models/*/*")}
    plugin_path.write_text("import pathlib; pathlib.Path(__file__).with_name('was_executed').touch()")

    sweep.run(["record_length"])
    after = load_results(sweep.run_directory)
    assert {job.model for job in sweep.started_jobs} == {"record_length"}
    pd.testing.assert_frame_equal(after.summary[:1], summary)
    pd.testing.assert_frame_equal(after.codes, codes)
    for key in ("models", "parameters", "importance", "search_scores"):
        assert after.run[key]["diagnosis_count"] == run[key]["diagnosis_count"]
    assert {path: path.read_bytes() for path in model_files} == model_files
    with pytest.raises(UserError, match=re.escape('add "mine.py:COUNT" to `models`')):
        sweep.run(["record_length"], splits=2)
    assert not plugin_path.with_name("was_executed").exists()


def test_resume_does_not_mix_two_versions_of_a_plugin(sweep, plugin_path):
    original = plugin_path.read_text()
    sweep.run([PLUGIN])
    plugin_path.write_text(original.replace(" - 2\n", " - 3\n"))
    assert "keeps the earlier results, although the code or revision" in sweep.run([PLUGIN])
    assert not sweep.started_jobs
    with pytest.raises(UserError, match=r"'diagnosis_count' \(mine.py:COUNT\) changed after it was fitted"):
        sweep.run([PLUGIN], splits=2)
    plugin_path.write_text(original)
    sweep.run([PLUGIN], splits=2)
    assert [job.part for job in sweep.started_jobs] == ["split-1"]


def test_resume_retries_a_fixed_plugin_whose_jobs_all_failed(sweep, plugin_path):
    original = plugin_path.read_text()
    plugin_path.write_text(original.replace("parameters = inputs.parameters", "parameters = 1 / 0"))
    with pytest.raises(UserError, match="diagnosis_count failed: division by zero"):
        sweep.run([PLUGIN], trials=0)
    plugin_path.write_text(original)
    sweep.run([PLUGIN], {"slope": 0.2}, trials=0)
    assert load_results(sweep.run_directory).run["parameters"]["diagnosis_count"]["slope"] == 0.2


def test_resume_does_not_treat_a_stored_model_name_as_a_reference(sweep, plugin_path):
    sweep.run(["record_length"], trials=0)
    plugin_path.write_text("import pathlib; pathlib.Path(__file__).with_name('was_executed').touch()")
    path = sweep.run_directory / "private/settings.json"
    content = read_json(path, format_version=FORMAT_VERSION)
    content["space"][f"{plugin_path}:COUNT"] = {}
    content["finished_models"].append(f"{plugin_path}:COUNT")
    write_json(path, content, format_version=FORMAT_VERSION)
    with pytest.raises(UserError, match="no model"):
        sweep.run(["record_length"], trials=0)
    assert not plugin_path.with_name("was_executed").exists()


def replace_cohort(monkeypatch, cohort):
    monkeypatch.setattr("mehpan_ray.tuning.run.load_cohort", lambda *_, **__: cohort)


def test_sweep_adds_baseline_scores_and_refuses_a_listed_model_without_its_inputs(sweep, monkeypatch):
    cohort = load_cohort("simulated:400")
    scores = {"score:known": np.arange(400, dtype=np.float32), "score:empty": np.full(400, np.nan, np.float32)}
    outcomes = replace(cohort.outcomes, schema=replace(cohort.schema, static_features=tuple(scores)))
    histories = Histories(scores, **cohort.histories.events_by_table)
    replace_cohort(monkeypatch, replace(cohort, histories=histories, outcomes=outcomes))
    with pytest.raises(UserError, match="age_sex reads 'age'"):
        sweep.run(["record_length", "age_sex"], trials=0)
    assert "score_empty is left out" in sweep.run(["record_length"], trials=0)
    assert load_results(sweep.run_directory).models == ["record_length", "score_known"]


def test_corpus_reaches_only_a_model_that_reads_it_and_must_not_change(sweep, monkeypatch):
    cohort = load_cohort("simulated:400")
    days = np.zeros(400, np.int32)
    arrays = {"has_entry": days == 0, "onset_days": days, "observed_days": days, "visible_days": days}
    corpus = Corpus(outside=cohort.histories, later_diagnoses=cohort.histories.tables[0], **arrays)
    replace_cohort(monkeypatch, replace(cohort, dated_corpus=DatedCorpus(corpus=corpus, anchor_date=days, groups={})))
    spec, has_corpus = SHIPPED_SPECS["record_length"], []

    def fit(inputs):
        has_corpus.append(inputs.fold.corpus is not None)
        return spec.fit(inputs)

    for reads_corpus in (False, True):
        monkeypatch.setitem(SHIPPED_SPECS, "record_length", replace(spec, fit=fit, reads_corpus=reads_corpus))
        has_corpus.clear()
        sweep.run(["record_length"], trials=0, splits=1 + reads_corpus)
        assert set(has_corpus) == {reads_corpus}
    days[0] = 1
    with pytest.raises(UserError, match="pre-trained on records outside the cohort, and those have changed"):
        sweep.run(["record_length"], trials=0, splits=3)
