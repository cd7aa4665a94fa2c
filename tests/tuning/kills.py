"""Fault injection: kills sweeps at seeded random points, resumes each, and compares it with an uninterrupted run.

python -m tests.tuning.kills --kills 20
"""

import argparse
import json
import random
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import pandas as pd
import psutil

KILL_TARGETS = ("driver", "worker", "node")
# After the driver is killed, these two spend a fixed 60 s trying to report it. They never hold the cohort.
AGENT_TITLES = ("ray::DashboardAgent", "ray::RuntimeEnvAgent")
SPACE = """
models: [logistic, c_mehpan_last]
trials: 8
parameters:
  logistic_c: {low: 0.01, high: 1, log: true}
  embedding_size: 8
  learning_rate: {low: 0.001, high: 0.03, log: true}
  max_epochs: 4
"""
JOB_COUNT = 2 * (8 + 12 + 3 + 1)  # trials, comparison folds, splits and the final fit
TIMING_COLUMNS = ["seconds", "train_seconds", "node", "minutes", "minutes_sd", "minutes_low", "minutes_high"]
OPTIONS = {"data": "simulated:500", "splits": 3, "lag": 2}


def start_sweep(run_directory, *, core_count=2, launcher=(sys.executable, "-m", "mehpan_ray.sweep")):
    """Start the command with SPACE. It writes its log beside `run_directory`."""
    space_path = run_directory.with_name("space.yaml")
    space_path.write_text(SPACE)
    options = OPTIONS | {"space": space_path, "out": run_directory, "cores": core_count}
    command = [*launcher, *(f"--{name}={value}" for name, value in options.items())]
    # A shell's background jobs ignore SIGINT, and their children inherit that.
    restore_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with run_directory.with_suffix(".log").open("a") as log:
        return psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT, preexec_fn=restore_sigint)


def start_sweep_on_two_nodes(run_directory):
    script = f"from tests.tuning import kills; kills.run_on_two_nodes({str(run_directory.with_suffix('.pid'))!r})"
    return start_sweep(run_directory, launcher=(sys.executable, "-c", script))


def run_on_two_nodes(pid_path):
    """Run the command of `sys.argv` on two local nodes, and write the second raylet's process id to `pid_path`."""
    from ray._private import worker
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    from mehpan_ray import sweep
    from mehpan_ray.tuning.backend import cluster

    with cluster.connect_cluster(cores=1):
        gcs_address = worker._global_node.gcs_address
        options = RayParams(gcs_address=gcs_address, num_cpus=1, node_manager_port=0, include_log_monitor=False)
        options.dashboard_agent_listen_port = None
        node = Node(options, head=False, shutdown_at_exit=False, spawn_reaper=False)
        Path(pid_path).write_text(str(node.all_processes["raylet"][0].process.pid))
        cluster.wait_for_nodes(2)
        sweep.run_command(sweep.main)


def read_log(run_directory):
    return run_directory.with_suffix(".log").read_text()


def read_records(run_directory):
    return {path.name: path.read_bytes() for path in run_directory.glob("private/records/*.json")}


def read_tables(run_directory):
    return {
        name: pd.read_parquet(run_directory / f"{name}.parquet").drop(columns=TIMING_COLUMNS, errors="ignore")
        for name in ("summary", "splits", "trials", "private/predictions")
    }


def wait_for_records(driver, run_directory, record_count):
    while len(list(run_directory.glob("private/records/*.json"))) < record_count and driver.poll() is None:
        time.sleep(0.02)


def get_process_tree(root):
    """Return the command lines of `root` and its descendants, by process."""
    command_lines = {}
    with suppress(psutil.Error):
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.Error):
                command_lines[process] = " ".join(process.cmdline())
    return command_lines


def find_scratch_directories(process_tree):
    arguments = " ".join(process_tree.values()).replace("=", " ").split()
    return {Path(*Path(argument).parts[:3]) for argument in arguments if argument.startswith("/tmp/.mehpan-ray-")}


def wait_for_exit(processes, timeout_seconds):
    """Return the processes that are still running after `timeout_seconds`."""

    def is_running(process):
        with suppress(psutil.Error):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + timeout_seconds
    while (running := list(filter(is_running, processes))) and time.monotonic() < deadline:
        time.sleep(0.1)
    return running


def kill_target(target, driver, run_directory, rng):
    """Send SIGKILL to one of KILL_TARGETS, and return the driver's process tree from just before."""
    process_tree = get_process_tree(driver)
    if target == "node":
        processes = get_process_tree(psutil.Process(int(run_directory.with_suffix(".pid").read_text())))
    elif target == "worker":
        processes = [rng.choice([process for process, line in process_tree.items() if line.startswith("ray::Worker")])]
    else:
        processes = [driver]
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    return process_tree


def check_recovery(run_directory, record_counts_by_target, expected_tables, seed=0, *, waits_for_agents=True):
    """Kill each target in turn, the driver first, once the sweep has that many records; then check the results."""
    rng = random.Random(seed)
    restart_sweep = start_sweep_on_two_nodes if "node" in record_counts_by_target else start_sweep
    driver = (start_sweep if "driver" in record_counts_by_target else restart_sweep)(run_directory)
    processes = {}
    earlier_records = []
    for target, record_count in record_counts_by_target.items():
        wait_for_records(driver, run_directory, record_count)
        time.sleep(rng.uniform(0, 0.05 if record_count else 8))
        processes |= kill_target(target, driver, run_directory, rng)
        earlier_records.append(read_records(run_directory))
        if target == "driver":
            driver.wait(60)
            agents = [process for process, line in processes.items() if line.startswith(AGENT_TITLES)]
            assert not wait_for_exit(processes.keys() - agents, 30)
            for agent in () if waits_for_agents else agents:
                with suppress(psutil.NoSuchProcess):
                    agent.kill()
            assert not wait_for_exit(processes, 90)
            driver = restart_sweep(run_directory)
    assert driver.wait(600) == 0, read_log(run_directory)
    assert not wait_for_exit(processes, 90)
    assert not list(filter(Path.exists, find_scratch_directories(processes)))

    records = read_records(run_directory)
    for earlier in earlier_records:
        assert earlier.items() <= records.items(), "a stored job ran again"
    assert len(records) == JOB_COUNT
    assert "failed" not in {json.loads(record)["state"] for record in records.values()}
    for name, table in read_tables(run_directory).items():
        pd.testing.assert_frame_equal(table, expected_tables[name], check_exact=True)
    return [len(earlier) for earlier in earlier_records]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    kill_count = parser.parse_args().kills
    with tempfile.TemporaryDirectory() as name:
        reference = Path(name, "reference")
        assert start_sweep(reference, core_count=1).wait() == 0, read_log(reference)
        for seed in range(kill_count):
            target = KILL_TARGETS[seed % len(KILL_TARGETS)]
            # The driver can also be killed while Ray starts, or while the results are written.
            bounds = (0, JOB_COUNT) if target == "driver" else (1, JOB_COUNT - 4)
            plan = {target: random.Random(seed).randint(*bounds)}
            (count,) = check_recovery(Path(name, f"{target}-{seed}"), plan, read_tables(reference), seed)
            print(f"{seed}: {target} killed with {count} of {JOB_COUNT} stored; same tables, none repeated", flush=True)


if __name__ == "__main__":
    main()
