"""Placement on simulated hardware, where a job's duration is its cost times the rate of its device."""

import heapq
import itertools
from dataclasses import replace
from unittest import mock

import pytest

from mehpan_ray.tuning.eta import EtaEstimator
from mehpan_ray.tuning.placement import GPU_STARTUP_TIMEOUT_SECONDS, Placer
from mehpan_ray.tuning.resources import MAX_JOBS_PER_GPU, Gpu, Node, ProbedRates, Slots
from tests.tuning.fakes import RANGES, build_schedule, evaluate_fake_objective

NETWORKS = ("r_mehpan", "c_mehpan_sum")
CORE_RATE = 400  # a default R-MeHPAN fit of the test cohort takes about a minute


def build_gpu(speedup):
    rates = dict.fromkeys(NETWORKS, ProbedRates(core=CORE_RATE, gpu=CORE_RATE / speedup))
    return Gpu(server_name="server", start_time=0, is_starting=False, rates=rates)


def build_placer(directory, gpus, *, core_count=4, trials=0, models=NETWORKS):
    slots = Slots(nodes=[Node(core_count=core_count, gpu_count=len(gpus))], gpu_models=NETWORKS, gpus=gpus)
    schedule = build_schedule(directory, models, RANGES, trials=trials, lag=slots.compute_default_lag(models, 1))
    return Placer(EtaEstimator(schedule, slots))


def fill_slots(placer, running=()):
    running = list(running)
    placer.estimator.estimate_remaining_seconds()
    while assignment := placer.assign_job(running):
        running.append(assignment)
    return running


def simulate_sweep(placer):
    """Return the seconds that the sweep takes, and its assignments. A GPU's time is divided among its jobs."""
    now = 0.0
    running = []  # a heap of (end time, sequence number, assignment, seconds)
    assignments = []
    counter = itertools.count()
    while not placer.schedule.is_finished:
        active = fill_slots(placer, [assignment for _, _, assignment, _ in running])
        for assignment in active[len(running) :]:
            rate = CORE_RATE
            if gpu := assignment.gpu:
                rate = gpu.rates[assignment.job.model].gpu * sum(other.gpu is gpu for other in active)
            seconds = rate * placer.schedule.estimate_job_cost(assignment.job)
            heapq.heappush(running, (now + seconds, next(counter), assignment, seconds))
            assignments.append(assignment)
        now, _, assignment, seconds = heapq.heappop(running)
        result = replace(
            evaluate_fake_objective(assignment.job)[0], seconds=seconds, device="cuda:0" if assignment.gpu else "cpu"
        )
        placer.schedule.finish_job(result, {})
    return now, assignments


@pytest.mark.parametrize("trials", [0, 20])
@pytest.mark.parametrize("core_count", [2, 16])
def test_gpu_of_any_speed_does_not_slow_a_sweep(tmp_path, core_count, trials):
    seconds = {}
    for speedup in (None, 0.3, 1.5, 2.5, 6, 15, 40):
        gpus = [build_gpu(speedup)] if speedup else []
        placer = build_placer(tmp_path / str(speedup), gpus, core_count=core_count, trials=trials)
        seconds[speedup] = simulate_sweep(placer)[0]
    assert max(seconds.values()) <= 1.02 * seconds[None], seconds
    assert seconds[40] < seconds[None] / 2


def test_cores_train_networks_beside_a_slow_gpu_and_not_beside_a_fast_one(tmp_path):
    core_job_counts = {}
    for speedup in (2, 100):
        assignments = simulate_sweep(build_placer(tmp_path / str(speedup), [build_gpu(speedup)], trials=20))[1]
        core_job_counts[speedup] = sum(assignment.gpu is None for assignment in assignments)
    assert core_job_counts[2] > 15
    assert core_job_counts[100] == 0


def test_gpus_fill_evenly_and_each_reserves_a_core(tmp_path):
    gpus = [build_gpu(50), build_gpu(50)]
    running = fill_slots(build_placer(tmp_path, gpus, models=(*NETWORKS, "logistic")))
    assert [sum(assignment.gpu is gpu for assignment in running) for gpu in gpus] == [4, 4]
    assert [assignment.job.model for assignment in running if assignment.gpu is None] == ["logistic"] * 2


def test_job_limit_follows_the_measured_speedup():
    assert [build_gpu(speedup).get_job_limit("r_mehpan") for speedup in (1.9, 3.5, 80)] == [0, 3, MAX_JOBS_PER_GPU]


@pytest.mark.parametrize(("rate", "age", "expected_count"), [(1, 0, 4), (4000, 0, 0), (4000, 1, 4)])
def test_only_long_jobs_wait_for_a_starting_gpu_and_not_past_the_timeout(tmp_path, rate, age, expected_count):
    placer = build_placer(tmp_path, [Gpu(server_name="server", start_time=0)])
    with (
        mock.patch("time.monotonic", return_value=age * GPU_STARTUP_TIMEOUT_SECONDS),
        mock.patch.object(placer.estimator, "get_rate", return_value=rate),
    ):
        assert len(fill_slots(placer)) == expected_count


def test_failed_gpu_job_runs_alone_and_then_on_a_core(tmp_path):
    placer = build_placer(tmp_path, [build_gpu(100)])
    failed, requeued, *other_assignments = fill_slots(placer)
    placer.retry_gpu_job(failed)
    placer.schedule.requeue_job(requeued.job)
    assert fill_slots(placer, other_assignments) == other_assignments
    (exclusive,) = fill_slots(placer)
    assert (exclusive.job, exclusive.gpu, exclusive.is_exclusive) == (failed.job, failed.gpu, True)
    placer.retry_gpu_job(exclusive)
    assert [assignment.job for assignment in fill_slots(placer) if assignment.gpu is None] == [failed.job]


def test_default_lag_is_that_of_the_cores_unless_gpus_outnumber_them():
    def get_lag(core_count, gpu_count):
        return Slots(nodes=[Node(core_count=core_count, gpu_count=gpu_count)], gpu_models=NETWORKS).compute_default_lag(
            NETWORKS, 1
        )

    assert [get_lag(2, 0), get_lag(16, 0), get_lag(16, 1), get_lag(16, 8)] == [4, 16, 16, 32]
