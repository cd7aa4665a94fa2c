import contextlib
import io
import json
import pickle
import shutil
from dataclasses import replace
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest
from rich.console import Console

from mehpan_ray.data.load import load_cohort
from mehpan_ray.jobs import JobResult
from mehpan_ray.tuning.backend import cluster, runner
from mehpan_ray.tuning.job_runner import get_folds
from mehpan_ray.tuning.resources import Node
from mehpan_ray.tuning.run import run_sweep
from tests.tuning.fakes import run_schedule

PLUGIN_PATH = Path(__file__).parents[2] / "cluster/lab_plugin.py"


@pytest.fixture(scope="package", autouse=True)
def disable_worker_niceness():
    """Ray lowers its workers' priority, so a test that runs in parallel would starve them."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("RAY_worker_niceness", "0")
        yield


@pytest.fixture
def plugin_path(tmp_path):
    """A file that defines COUNT, a model named diagnosis_count."""
    return Path(shutil.copy(PLUGIN_PATH, tmp_path / "mine.py"))


class InProcessSweep:
    """Runs `run_sweep` with this process instead of Ray, on a clock that only jobs advance."""

    SECONDS_PER_PATIENT = 10 / 400

    def __init__(self, directory):
        self.directory = directory
        self.run_directory = directory / "run"
        self.now = 0.0
        self.started_jobs = []

    def run(self, models, parameters=None, **options):
        """Return what the sweep prints."""
        space_path = self.directory / "space.yaml"
        space_path.write_text(json.dumps({"models": models, "trials": 2, "parameters": parameters}))
        output = io.StringIO()
        self.started_jobs.clear()
        defaults = {"data": "simulated:400", "splits": 1, "out": self.run_directory}
        run_sweep(space_path, console=Console(file=output, width=500), **defaults | options)
        return output.getvalue()

    def run_jobs(self, schedule, job_runner, slots, scratch_directory, on_update, **_):
        job_runner = pickle.loads(pickle.dumps(job_runner))

        def run_job(job):
            try:
                result, arrays = job_runner.run(job)
            except ZeroDivisionError as error:
                return JobResult(job=job, state="failed", cause=str(error)), {}
            train_count = sum(len(fold.train) for fold in get_folds(job_runner.splits, job))
            seconds = self.SECONDS_PER_PATIENT * train_count
            self.now += seconds
            return replace(result, seconds=seconds), arrays

        while not schedule.is_finished:
            on_update()
            self.started_jobs += run_schedule(schedule, run_job, max_job_count=1)


@cache
def _load_cohort(data):
    return load_cohort(data)


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    """An `InProcessSweep` that writes no report."""
    sweep = InProcessSweep(tmp_path)
    monkeypatch.setattr(cluster, "connect_cluster", lambda *_, **__: contextlib.nullcontext())
    monkeypatch.setattr(cluster, "list_nodes", lambda: [Node(core_count=1, gpu_count=0)])
    monkeypatch.setattr(cluster, "require_object_store_capacity", lambda value: None)
    monkeypatch.setattr(runner, "run_jobs", sweep.run_jobs)
    monkeypatch.setattr("mehpan_ray.tuning.run.load_cohort", lambda data, **_: _load_cohort(data))
    monkeypatch.setattr("mehpan_ray.tuning.export.write_report", lambda output: None)
    monkeypatch.setattr("mehpan_ray.tuning.export.show_table", lambda directory, console: None)
    for module in ("run", "eta", "schedule"):
        monkeypatch.setattr(f"mehpan_ray.tuning.{module}.time", SimpleNamespace(monotonic=lambda: sweep.now))
    return sweep
