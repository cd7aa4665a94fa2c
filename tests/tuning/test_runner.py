"""Fake jobs on a real Ray, with three cores and two declared GPUs."""

import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import pytest
import ray
from ray import cloudpickle

from cluster import lab_probe
from mehpan_ray.tuning.backend import cluster
from mehpan_ray.tuning.backend.runner import run_jobs
from mehpan_ray.tuning.resources import Slots
from tests.tuning import fakes
from tests.tuning.fakes import build_job_runner, build_schedule, evaluate_fake_objective


@pytest.fixture(scope="module")
def scratch_directory():
    for module in (fakes, lab_probe):
        cloudpickle.register_pickle_by_value(module)
    handler = signal.getsignal(signal.SIGTERM)
    with cluster.connect_cluster(cores=3, gpus=2) as directory:
        assert signal.getsignal(signal.SIGTERM) is handler
        yield directory


def run_fake_jobs(scratch_directory, schedule, observe, slots=None, gpu_error=None):
    """`observe(job, get_thread_count)` replaces training. Return the results; `read_observation` gives its values."""

    @dataclass(frozen=True, kw_only=True, eq=False)
    class ObservingJobRunner(lab_probe.FakeJobRunner):
        def check_gpu(self):
            if gpu_error:
                raise RuntimeError(gpu_error)
            return "declared"

        def list_gpu_messages(self, model):
            return ["a message from the kernels"]

        def run(self, job, *, device, get_thread_count):
            arrays = lab_probe.encode_observation(observe(job, get_thread_count))
            arrays["cohort_location"] = np.array(lab_probe.locate_array(self.histories["diagnoses"].code))
            return evaluate_fake_objective(job)[0], arrays

    job_runner = ObservingJobRunner(**vars(build_job_runner()))
    schedule.cost_model = job_runner.estimate_cost
    run_jobs(schedule, job_runner, slots or Slots(nodes=cluster.list_nodes()), scratch_directory)
    return list(schedule.store.values())


def assert_one_cohort_copy(store):
    (location,) = {store.read_arrays(result)["cohort_location"].item() for result in store.values()}
    assert "plasma" in location


def build_gpu_slots(messages):
    return Slots(nodes=cluster.list_nodes(), gpu_models=["r_mehpan"], notify=messages.append)


def test_local_cluster_starts_no_dashboard_autoscaler_or_log_monitor(scratch_directory):
    children = [child for child in psutil.Process().children() if child.status() != psutil.STATUS_ZOMBIE]
    programs = {Path(argument).name for child in children for argument in child.cmdline()[:3]}
    assert {"gcs_server", "raylet"} <= programs
    assert not {"dashboard.py", "monitor.py", "log_monitor.py"} & programs


def test_idle_workers_are_reused_and_running_jobs_use_their_cores(scratch_directory, tmp_path):
    def observe(job, get_thread_count):
        time.sleep(0.3)
        return {"pid": os.getpid(), "thread_count": get_thread_count()}

    # The first three trials start three workers. One search then runs alone, before the fits need all three again.
    schedule = build_schedule(tmp_path, ("r_mehpan", "record_length", "svm"), trials=8, lag=1)
    results = run_fake_jobs(scratch_directory, schedule, observe)
    observations = [lab_probe.read_observation(schedule.store, result) for result in results]
    assert len({observation["pid"] for observation in observations}) == 3
    assert max(observation["thread_count"] for observation in observations) == 3
    assert_one_cohort_copy(schedule.store)
    assert not list(scratch_directory.rglob("experiment_state*"))


def test_exception_fails_a_job_and_worker_exit_retries_it(scratch_directory, tmp_path, monkeypatch, capfd):
    def observe(job, get_thread_count):
        if job.trial == 1:
            raise MemoryError("too large\nand a second line")
        if job.trial == 2 and not Path(tmp_path, "killed").exists():
            Path(tmp_path, "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)

    def get_or_raise_once(*arguments, get=ray.get, **options):
        """Report trial 3's first attempt as Ray's memory monitor reports a worker that it killed."""
        value = get(*arguments, **options)
        if isinstance(value, dict) and "outcome" in value and value["outcome"].result.job.trial == 3 and errors:
            raise errors.pop()
        return value

    errors = [ray.exceptions.OutOfMemoryError("killed by the memory monitor")]
    monkeypatch.setattr(ray, "get", get_or_raise_once)
    results = run_fake_jobs(scratch_directory, build_schedule(tmp_path, trials=4, lag=1), observe)
    assert (tmp_path / "killed").exists()
    assert not errors
    assert len(results) == 8
    assert [(result.job.trial, result.cause) for result in results if result.cause] == [(1, "MemoryError: too large")]
    assert "A worker died" not in "".join(capfd.readouterr())


def test_worker_start_failure_aborts_the_model_with_the_cause(scratch_directory, tmp_path, monkeypatch):
    class UnimportableJobRunner:
        def __reduce__(self):
            return __import__, ("a_library_that_workers_lack",)

    monkeypatch.setattr("mehpan_ray.tuning.schedule.MAX_ATTEMPTS", 1)
    schedule = build_schedule(tmp_path, ["logistic"], {}, trials=1)
    run_jobs(schedule, UnimportableJobRunner(), Slots(nodes=cluster.list_nodes()), scratch_directory)
    assert "No module named 'a_library_that_workers_lack'" in schedule.abort_causes["logistic"]


def test_jobs_of_one_gpu_run_concurrently_in_one_process(scratch_directory, tmp_path):
    def observe(job, get_thread_count):
        time.sleep(2)
        return os.environ["CUDA_VISIBLE_DEVICES"], os.getpid()

    messages = []
    schedule = build_schedule(tmp_path, trials=4, lag=4)
    results = run_fake_jobs(scratch_directory, schedule, observe, build_gpu_slots(messages))
    processes = {(result.device, *lab_probe.read_observation(schedule.store, result)) for result in results}
    assert sorted((device, visible) for device, visible, _ in processes) == [("cuda:0", "0"), ("cuda:1", "1")]
    assert any(
        first.device == second.device and first.start_time < second.start_time < first.start_time + first.seconds
        for first in results
        for second in results
    )
    assert messages.count("a message from the kernels") == 1


def test_gpu_failures_lose_no_job(scratch_directory, tmp_path):
    def observe(job, get_thread_count):
        on_gpu = bool(ray.get_gpu_ids())
        marker = Path(tmp_path, f"failed-{job.trial}")
        if on_gpu and job.trial == 0:
            raise MemoryError("too large for any GPU")
        if on_gpu and job.trial in (1, 2) and not marker.exists():
            marker.touch()
            if job.trial == 1:
                raise MemoryError("too large beside other jobs")
            os.kill(os.getpid(), signal.SIGKILL)

    messages = []
    schedule = build_schedule(tmp_path, trials=3, lag=1)
    results = run_fake_jobs(scratch_directory, schedule, observe, build_gpu_slots(messages))
    assert {result.state for result in results} <= {"complete", "pruned"}
    assert [result.device.partition(":")[0] for result in results[:2]] == ["cpu", "cuda"]
    assert (tmp_path / "failed-2").exists()
    assert len(results) == 7
    assert_one_cohort_copy(schedule.store)  # across workers and GPU servers
    assert any("runs on a core. MemoryError: too large for any GPU" in message for message in messages)


def test_unusable_gpus_are_reported_and_their_jobs_run_on_cores(scratch_directory, tmp_path):
    messages = []
    error = "CUDA error: no kernel image is available\nmore lines"
    schedule = build_schedule(tmp_path, trials=0)
    results = run_fake_jobs(scratch_directory, schedule, lambda *_: None, build_gpu_slots(messages), error)
    assert [(result.state, result.device) for result in results] == [("complete", "cpu")] * 4
    assert messages
    for message in messages:
        assert message.startswith("PyTorch cannot use GPU")
        assert message.endswith(error.splitlines()[0])
