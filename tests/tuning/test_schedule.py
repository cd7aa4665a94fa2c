import errno
import statistics
from dataclasses import replace
from unittest import mock

import pytest

from mehpan_ray.jobs import JobResult
from mehpan_ray.models.registry import get_model_spec
from mehpan_ray.tuning.eta import EtaEstimator
from mehpan_ray.tuning.job_results import JobResultStore
from mehpan_ray.tuning.resources import Node, Slots
from mehpan_ray.tuning.schedule import MAX_ATTEMPTS, WORKER_EXIT_CAUSE
from mehpan_ray.tuning.space import load_space
from tests.tuning.fakes import build_job_runner, build_schedule, evaluate_fake_objective, run_schedule

MODELS = ("r_mehpan", "c_mehpan_last")


def read_history(directory):
    return {
        key: (replace(result.job, ranks_codes=False), result.state) for key, result in JobResultStore(directory).items()
    }


@pytest.fixture(scope="module")
def serial_history(tmp_path_factory):
    directory = tmp_path_factory.mktemp("serial_history")
    run_schedule(build_schedule(directory, MODELS, trials=16))
    return read_history(directory)


@pytest.mark.parametrize("seed", range(4))
def test_schedule_is_independent_of_completion_order_and_interruptions(tmp_path, serial_history, seed):
    for max_job_count in (3 + seed, 7, 11, 1000):
        stored_keys = set(JobResultStore(tmp_path))
        started_jobs = run_schedule(
            build_schedule(tmp_path, MODELS, trials=16), slot_count=2 + 2 * seed, seed=seed, max_job_count=max_job_count
        )
        assert not stored_keys & {job.key for job in started_jobs}
    assert read_history(tmp_path) == serial_history
    assert {state for _, state in serial_history.values()} == {"complete", "pruned"}


def test_schedule_extends_a_run_with_more_trials_and_models(tmp_path, serial_history):
    run_schedule(build_schedule(tmp_path, trials=9))
    started_jobs = run_schedule(build_schedule(tmp_path, MODELS, trials=16))
    assert [job.trial for job in started_jobs if job.model == "r_mehpan" and job.trial is not None] == list(
        range(9, 16)
    )
    assert serial_history.items() <= read_history(tmp_path).items()


def test_schedule_reuses_fits_stored_before_a_new_parameter(tmp_path, monkeypatch):
    assert run_schedule(build_schedule(tmp_path, MODELS, {}, trials=0))
    parameters = get_model_spec("r_mehpan").parameters
    monkeypatch.setitem(parameters, "new_parameter", parameters["patience"])
    schedule = build_schedule(tmp_path, MODELS, {}, trials=0)
    assert "new_parameter" in schedule.space.models["r_mehpan"].defaults
    assert schedule.is_finished


def test_search_starts_from_the_defaults_and_converges(tmp_path):
    schedule = build_schedule(tmp_path, trials=40)
    first_job = run_schedule(schedule)[0]
    assert first_job.parameters == schedule.space.models["r_mehpan"].defaults
    search = schedule.searches["r_mehpan", "pool"]
    scores = [result.score for result in search.results]
    assert statistics.median(scores[25:]) < 0.35 < statistics.median(scores[:8])
    assert schedule.fit_jobs["r_mehpan", "split-0"].parameters == search.best_result.job.parameters


@pytest.mark.parametrize("seed", range(5))
def test_importance_identifies_the_only_relevant_parameter(tmp_path, seed):
    parameters = load_space("r_mehpan").models["r_mehpan"].searched
    schedule = replace(build_schedule(tmp_path, parameters=parameters, trials=20), seed=seed)
    run_schedule(schedule)
    importance = schedule.searches["r_mehpan", "pool"].compute_importance()
    assert importance["learning_rate"] > 0.5


def test_best_fold_losses_come_from_trials_before_the_lag(tmp_path):
    schedule = build_schedule(tmp_path, trials=14, lag=4)
    run_schedule(schedule, slot_count=4)
    results = schedule.searches["r_mehpan", "pool"].results
    scores = [result.score for result in results[:10] if result.state == "complete"]
    assert results[13].job.best_fold_losses == [min(scores)]
    assert not results[3].job.best_fold_losses


def test_schedule_alternates_searches_and_starts_the_longest_fits_first(tmp_path):
    schedule = build_schedule(tmp_path / "a", MODELS, lag=2)
    assert [getattr(schedule.start_next_job(MODELS), "model", None) for _ in range(5)] == [*MODELS, *MODELS, None]
    schedule = build_schedule(tmp_path / "b", ("record_length", "c_mehpan_last", "r_mehpan"), {}, trials=0)
    started_jobs = run_schedule(schedule)
    costs = [schedule.estimate_job_cost(job) for job in started_jobs]
    assert costs == sorted(costs, reverse=True)
    assert (started_jobs[0].model, started_jobs[0].part) == ("r_mehpan", "final")


def test_nested_splits_use_the_best_parameters_of_their_search(tmp_path):
    schedule = build_schedule(tmp_path, trials=5, job_runner=build_job_runner("nested"))
    run_schedule(schedule, slot_count=3)
    for part in ("split-0", "split-1", "split-2", "final"):
        assert (
            schedule.fit_jobs["r_mehpan", part].parameters
            == schedule.searches["r_mehpan", part].best_result.job.parameters
        )


def inject_failure(should_fail, state="failed"):
    return lambda job: (
        (JobResult(job=job, state=state, cause="no such library"), {})
        if should_fail(job)
        else evaluate_fake_objective(job)
    )


@pytest.mark.parametrize("state", ["failed", "diverged"])
def test_search_continues_after_a_failed_trial(tmp_path, state):
    schedule = build_schedule(tmp_path)
    run_schedule(schedule, inject_failure(lambda job: job.trial in (0, 4), state))
    assert JobResultStore(tmp_path)["r_mehpan.pool.trial-4"].cause == "no such library"
    assert schedule.get_fit_result("r_mehpan", "final")
    assert build_schedule(tmp_path).is_finished


def test_schedule_aborts_a_model_whose_trials_all_fail_and_retries_it_later(tmp_path, serial_history):
    schedule = build_schedule(tmp_path, MODELS, trials=16)
    started_jobs = run_schedule(schedule, inject_failure(lambda job: job.model == "r_mehpan"))
    assert schedule.abort_causes == {"r_mehpan": "no such library"}
    assert sum(job.model == "r_mehpan" for job in started_jobs) == 4
    assert schedule.get_fit_result("c_mehpan_last", "final")
    run_schedule(build_schedule(tmp_path, MODELS, trials=16))
    assert read_history(tmp_path) == serial_history


def test_schedule_retries_a_failed_split_on_resume(tmp_path):
    run_schedule(build_schedule(tmp_path), inject_failure(lambda job: job.part == "split-1"))
    assert [job.part for job in run_schedule(build_schedule(tmp_path))] == ["split-1"]


def test_job_fails_after_max_attempts(tmp_path):
    schedule = build_schedule(tmp_path)
    for _ in range(MAX_ATTEMPTS):
        job = schedule.start_next_job(MODELS)
        assert job.trial == 0
        schedule.handle_worker_failure(job)
    assert schedule.store[job.key].cause == WORKER_EXIT_CAUSE
    assert schedule.start_next_job(MODELS).trial == 1


def test_end_searches_still_runs_all_fits(tmp_path):
    schedule = build_schedule(tmp_path, trials=10_000)
    run_schedule(schedule, slot_count=2, max_job_count=5)
    schedule.end_searches()
    run_schedule(schedule, slot_count=2)
    assert len(schedule.searches["r_mehpan", "pool"].results) == 6
    assert all(schedule.get_fit_result("r_mehpan", part) for part in schedule.splits.fits)


def test_eta_is_the_remaining_work_per_slot(tmp_path):
    schedule = build_schedule(tmp_path, trials=104)
    schedule.cost_model = lambda model, parameters, fold: (
        1 if len(fold.train) < 100 else 4
    )  # four inner folds, or one fit
    estimator = EtaEstimator(schedule, Slots(nodes=[Node(core_count=4, gpu_count=0)]))
    assert estimator.estimate_remaining_seconds() is None
    run_schedule(schedule, max_job_count=8)
    assert estimator.estimate_remaining_seconds() == pytest.approx(100 / 4, abs=1)
    assert estimator.estimate_remaining_seconds(continues_searches=False) < 2


def test_full_disk_leaves_the_records_intact(tmp_path, serial_history):
    run_schedule(build_schedule(tmp_path, MODELS, trials=16), max_job_count=5)
    error = OSError(errno.ENOSPC, "No space left on device")
    with mock.patch("os.fsync", side_effect=error), pytest.raises(OSError, match="No space"):
        run_schedule(build_schedule(tmp_path, MODELS, trials=16))
    assert len(list(JobResultStore(tmp_path).directory.iterdir())) == 5
    run_schedule(build_schedule(tmp_path, MODELS, trials=16))
    assert read_history(tmp_path) == serial_history


def test_lower_trial_count_drops_no_stored_trial(tmp_path):
    run_schedule(build_schedule(tmp_path, trials=9))
    assert not run_schedule(schedule := build_schedule(tmp_path, trials=2))
    assert len(schedule.searches["r_mehpan", "pool"].results) == 9
    (tmp_path / "private/records/r_mehpan.pool.trial-3.json").unlink()
    schedule = build_schedule(tmp_path, trials=10_000)
    schedule.end_searches()
    assert [job.trial for job in run_schedule(schedule)] == [3]
    assert len(schedule.searches["r_mehpan", "pool"].results) == 9
