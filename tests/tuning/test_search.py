"""A search's grid, the edges and widening of its ranges, and its export to Optuna."""

import json
import re
from dataclasses import replace

import optuna
import pytest

from mehpan_ray import load_results
from mehpan_ray.errors import UserError
from mehpan_ray.evaluation.recommendation import describe_range_edges
from mehpan_ray.tuning.job_results import JobResultStore
from mehpan_ray.tuning.optuna_study import load_optuna_study
from mehpan_ray.tuning.space import Range, includes_values, make_space
from tests.tuning.fakes import build_schedule, run_schedule

GRID = {"learning_rate": [0.001, 0.01, 0.05, 0.5], "patience": Range(low=1, high=3)}
PLUGIN = "mine.py:COUNT"


def list_points(directory):
    jobs = [result.job for result in JobResultStore(directory).values() if result.job.trial is not None]
    return [json.dumps(job.parameters, sort_keys=True) for job in sorted(jobs, key=lambda job: job.trial)]


@pytest.mark.parametrize(("lag", "trials"), [(1, 12), (4, 12), (12, 50)])
def test_search_tries_each_grid_point_once_under_concurrency_and_resumption(tmp_path, lag, trials):
    run_schedule(build_schedule(tmp_path / "serial", parameters=GRID, trials=trials, lag=lag))
    for max_job_count in (3, 4, 2, 100):
        schedule = build_schedule(tmp_path / "resumed", parameters=GRID, trials=trials, lag=lag)
        run_schedule(schedule, slot_count=5, seed=max_job_count, max_job_count=max_job_count)
    points = list_points(tmp_path / "serial")
    assert len(points) == len(set(points)) == 12
    assert list_points(tmp_path / "resumed") == points


def test_search_completes_a_grid_on_which_an_earlier_release_repeated_a_point(tmp_path):
    run_schedule(schedule := build_schedule(tmp_path, parameters=GRID, trials=3))
    first = schedule.store["r_mehpan.pool.trial-0"]
    schedule.store.add(replace(first, job=replace(first.job, trial=3)), {})
    run_schedule(build_schedule(tmp_path, parameters=GRID, trials=50))
    assert (len(points := list_points(tmp_path)), len(set(points))) == (13, 12)


@pytest.mark.parametrize(
    ("name", "values", "value", "expected"),
    [
        ("learning_rate", Range(low=1e-4, high=1e-2, log=True), 1.2e-4, "low"),
        ("learning_rate", Range(low=1e-4, high=1e-2, log=True), 4e-4, None),
        ("learning_rate", Range(low=1e-4, high=1e-2), 4e-4, "low"),
        ("embedding_size", [16, 32, 64], 64, "high"),
        ("embedding_size", [16, 32, 64], 32, None),
        ("embedding_size", [16, 32], 32, None),
        ("dropout", Range(low=0, high=0.3), 0.001, None),  # no lower value is allowed
    ],
)
def test_find_range_edges(name, values, value, expected):
    space = make_space(["r_mehpan"], {name: values}, trials=1).models["r_mehpan"]
    assert space.find_range_edges({name: value}).get(name) == expected


@pytest.mark.parametrize(
    ("values", "other", "expected"),
    [
        (Range(low=0.1, high=2.0), Range(low=0.5, high=2.0, log=True), True),
        (Range(low=0.6, high=9.0), Range(low=0.5, high=2.0), False),
        (Range(low=1, high=9), [1, 2.5], False),
        (Range(low=1, high=9), [1, None], False),
        (Range(low=1, high=9), 3, True),
        ([1, 2, 3, 9], Range(low=1, high=3), True),
        ([1.0, 2.0, 3.0], Range(low=1.0, high=2.0), False),
        (["a", "b"], "a", True),
        ("a", ["a", "b"], False),
    ],
)
def test_includes_values(values, other, expected):
    assert includes_values(values, other) is expected


@pytest.mark.usefixtures("plugin_path")
def test_wider_range_extends_a_run_and_exports_to_optuna(sweep):
    narrow = {"slope": [0.001, 0.002, 0.003], "transform": "log"}
    sweep.run([PLUGIN], narrow, trials=10)
    results, points = load_results(sweep.run_directory), list_points(sweep.run_directory)
    assert len(points) == 3
    assert describe_range_edges(results) == [
        "The best trial of diagnosis_count is at the edge of its range: slope 0.003 (high end)."
    ]

    wide = {"slope": {"low": 0.001, "high": 0.5}, "transform": ["log", "sqrt", None]}
    assert "give --trials above 3" in sweep.run([PLUGIN], wide, trials=3)
    sweep.run([PLUGIN], wide, trials=8)
    assert [job.trial for job in sweep.started_jobs if job.trial is not None] == [3, 4, 5, 6, 7]
    assert list_points(sweep.run_directory)[:3] == points
    with pytest.raises(UserError, match=re.escape("space.diagnosis_count.slope was")):
        sweep.run([PLUGIN], narrow)

    study, results = load_optuna_study(sweep.run_directory), load_results(sweep.run_directory)
    assert study.best_params.items() <= results.run["parameters"]["diagnosis_count"].items()
    assert [trial.value for trial in study.trials] == results.trials["score"].tolist()
    assert optuna.importance.get_param_importances(study).keys() == wide.keys()
    curve = JobResultStore(sweep.run_directory)["diagnosis_count.pool.trial-5"].curves[0]
    assert study.trials[5].intermediate_values == dict(enumerate(curve, 1))
    assert set(results.curves.loc[results.curves["trial"].isna(), "part"]) == {"split-0", "final"}
    with pytest.raises(UserError, match="no sweep of the model 'svm'"):
        load_optuna_study(sweep.run_directory, "svm")
