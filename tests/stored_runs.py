"""A simulated run that release 4024fdf wrote, which must not be regenerated, and helpers to compare directories."""

import contextlib
import io
import json
import tarfile
from pathlib import Path

from rich.console import Console

from mehpan_ray.tuning.resources import Node
from mehpan_ray.tuning.run import run_sweep
from tests.tuning.fakes import run_schedule

# The archive holds `run/`, from these settings, and `scores.*` from `predict --patient P0000001` on NEW_PATIENTS.
DATA, NEW_PATIENTS = "simulated:300", "simulated:60:seed1"
PARAMETERS = {
    "logistic": {"logistic_c": {"low": 0.01, "high": 1, "log": True}, "min_code_patients": 20},
    "c_mehpan_last": {"embedding_size": 4, "max_epochs": 2, "min_code_patients": 20},
}


def extract_released_run(directory):
    with tarfile.open(Path(__file__).with_name("run_format_1.tar.xz")) as archive:
        archive.extractall(directory, filter="data")
    return directory / "run"


def write_space(directory, models=tuple(PARAMETERS)):
    parameters = {name: value for model in models for name, value in PARAMETERS.get(model, {}).items()}
    (directory / "space.yaml").write_text(json.dumps({"models": list(models), "trials": 2, "parameters": parameters}))
    return directory / "space.yaml"


def sweep_into(run, models=tuple(PARAMETERS), **options):
    """Return the sweep's output. By default it repeats the released run's command, which starts no Ray."""
    output = io.StringIO()
    options = {"data": DATA, "splits": 2, "console": Console(file=output, width=500)} | options
    run_sweep(write_space(run.parent, models), out=run, **options)
    return output.getvalue()


def run_jobs_in_process(monkeypatch):
    """Replace Ray with this process, and return the list to which each started job is appended."""
    from mehpan_ray.tuning.backend import cluster, runner

    jobs = []

    def run_jobs(schedule, job_runner, *_, **__):
        jobs.extend(run_schedule(schedule, job_runner.run))

    monkeypatch.setattr(cluster, "connect_cluster", lambda *_, **__: contextlib.nullcontext())
    monkeypatch.setattr(cluster, "list_nodes", lambda: [Node(core_count=1, gpu_count=0)])
    monkeypatch.setattr(cluster, "require_object_store_capacity", lambda job_runner: None)
    monkeypatch.setattr(runner, "run_jobs", run_jobs)
    return jobs


def use_draft_reports(monkeypatch):
    """Skip most of a report's CPU time: figures are built but not rendered, and the bootstrap is short."""
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda figure, file, **_: file.write("<svg></svg>"))
    monkeypatch.setattr("mehpan_ray.evaluation.intervals.RESAMPLE_COUNT", 25)


def read_tree(directory):
    """Return each file's content by relative path, without the cohort cache."""
    files = [path for path in directory.rglob("*") if path.is_file() and path.name != "cohort.npz"]
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in files}
