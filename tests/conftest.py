import shutil

import pytest


@pytest.fixture(scope="session")
def upgraded_run_template(tmp_path_factory):
    # Imported here, so that the GPU tests run on a machine without DuckDB and Optuna.
    from tests.stored_runs import extract_released_run, sweep_into

    run = extract_released_run(tmp_path_factory.mktemp("upgraded"))
    sweep_into(run)
    return run


@pytest.fixture
def upgraded_run(upgraded_run_template, tmp_path):
    """A finished run in the current format, which the test may change."""
    return shutil.copytree(upgraded_run_template, tmp_path / "run")


@pytest.fixture
def started_jobs(monkeypatch):
    """The jobs of the test's sweeps, which run in this process instead of on Ray."""
    from tests.stored_runs import run_jobs_in_process

    return run_jobs_in_process(monkeypatch)


@pytest.fixture
def draft_reports(monkeypatch):
    """For a test that reads neither figures nor bootstrap intervals."""
    from tests.stored_runs import use_draft_reports

    use_draft_reports(monkeypatch)
