"""Every command, stopped by a signal at several of its file system operations. tuning/test_survival.py covers Ray."""

import contextlib
import multiprocessing
import os
import runpy
import shutil
import signal
import sys
import tempfile

import pytest

from mehpan_ray.scratch import create_scratch_directory, ensure_cleanup, remove_stale_directories
from mehpan_ray.signals import TERMINATION_SIGNALS
from tests.stored_runs import DATA, NEW_PATIENTS, read_tree, use_draft_reports, write_space

ARGUMENTS = {
    "prepare": ["--data", DATA, "--out", "out"],
    "sweep": ["--space", "space.yaml", "--data", DATA, "--splits", "2", "--out", "run"],
    "report": ["run"],
    "predict": [
        "run",
        "--data",
        NEW_PATIENTS,
        "--model",
        "logistic",
        "--patient",
        "P0000001",
        "--out",
        "out/s.parquet",
    ],
    "validate": ["run", "--data", "simulated:150:seed1", "--out", "out"],
}
AUDIT_EVENTS = ("os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.symlink")
# Each command's process is forked from a server that has already imported its libraries.
CONTEXT = multiprocessing.get_context("forkserver")
PRELOADED_MODULES = (
    "data.simulator.tables",
    "inference.external",
    "inference.output_files",
    "models.baselines.fit",
    "tuning.export",
)
CONTEXT.set_forkserver_preload([__name__, "typer", *(f"mehpan_ray.{name}" for name in PRELOADED_MODULES)])


def run_in_child(command, directory, operation_count, signal_index, signal_number):
    def count_operation(event, _):
        if event in AUDIT_EVENTS:
            operation_count.value += 1
            if operation_count.value == signal_index:
                os.kill(os.getpid(), signal_number)

    use_draft_reports(pytest.MonkeyPatch())  # the file system operations are the same
    os.chdir(directory)
    tempfile.tempdir = str(directory / "tmp")
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.argv[1:] = ARGUMENTS[command]
    sys.dont_write_bytecode = True
    sys.addaudithook(count_operation)
    with open(os.devnull, "w") as null, contextlib.redirect_stdout(null):  # noqa: PTH123
        runpy.run_module(f"mehpan_ray.{command}", run_name="__main__")


def run_command(command, directory, signal_index=0, signal_number=0):
    """Return the exit code and the number of file system operations."""
    count = CONTEXT.RawValue("i")
    process = CONTEXT.Process(target=run_in_child, args=(command, directory, count, signal_index, signal_number))
    process.start()
    process.join(120)
    process.kill()
    return process.exitcode, count.value


def create_workspace(directory, run):
    """Copy a finished run that lacks its report, so that every command has files to write."""
    shutil.copytree(run, directory / "run", ignore=shutil.ignore_patterns("report.html", "table.*", "figures"))
    (directory / "tmp").mkdir()
    write_space(directory)
    return directory


def find_scratch_entries(directory):
    return [*directory.glob("tmp/*"), *directory.rglob(".mehpan-*")]


def check_interrupts(command, directory, run, choose_signals):
    """`choose_signals` maps the command's operation count to pairs of an operation's index and a signal."""
    reference = create_workspace(directory / "reference", run)
    before = read_tree(reference)
    exit_code, operation_count = run_command(command, reference)
    after = read_tree(reference)
    assert exit_code == 0
    assert after != before
    for index, number in choose_signals(operation_count):
        workspace = create_workspace(directory / f"{index}-{number}", run)
        exit_code, _ = run_command(command, workspace, index, number)
        if number == signal.SIGKILL:
            assert exit_code == -number
            assert find_scratch_entries(workspace)
            assert run_command(command, workspace)[0] == 0
            assert read_tree(workspace) == after
        else:
            assert exit_code == 130
            assert read_tree(workspace) in (before, after), index
        assert not find_scratch_entries(workspace), index


@pytest.mark.parametrize("command", ARGUMENTS)
def test_interrupted_command_is_atomic_and_removes_scratch(command, tmp_path, upgraded_run_template):
    def choose_signals(count):
        fractions = {signal.SIGTERM: 0.2, signal.SIGHUP: 0.4, signal.SIGQUIT: 0.7, signal.SIGKILL: 0.6}
        return [(round(fraction * count), number) for number, fraction in fractions.items()]

    check_interrupts(command, tmp_path, upgraded_run_template, choose_signals)


def test_ensure_cleanup_handles_every_termination_signal(tmp_path):
    assert {signal.SIGUSR1, signal.SIGALRM, signal.SIGXCPU, signal.SIGRTMAX} <= set(TERMINATION_SIGNALS)
    for number in TERMINATION_SIGNALS:
        previous_handler = signal.signal(number, signal.SIG_DFL)
        with pytest.raises(KeyboardInterrupt), ensure_cleanup(), create_scratch_directory("test-", tmp_path) as scratch:
            (scratch / "table").write_text("patient data")
            signal.raise_signal(number)
        assert signal.signal(number, previous_handler or signal.SIG_DFL) == signal.SIG_DFL
        assert not list(tmp_path.iterdir())


def write_scratch_and_kill_self(temp_directory, parent):
    tempfile.tempdir = str(temp_directory)
    with create_scratch_directory("first-") as first, create_scratch_directory("second-", parent) as second:
        for directory in (first, second):
            (directory / "table").write_text("patient data")
        signal.raise_signal(signal.SIGKILL)


def test_remove_stale_directories_removes_only_stale_scratch(tmp_path):
    for name in ("tmp/.mehpan-notes", "elsewhere"):
        (tmp_path / name).mkdir(parents=True)
    process = CONTEXT.Process(target=write_scratch_and_kill_self, args=(tmp_path / "tmp", tmp_path / "elsewhere"))
    process.start()
    process.join()
    assert len(list(tmp_path.rglob("table"))) >= 2
    with create_scratch_directory("live-", tmp_path / "tmp") as live:
        remove_stale_directories(tmp_path / "tmp")
        assert set(tmp_path.glob("*/*")) == {live, tmp_path / "tmp/.mehpan-notes"}
