"""The real command on a real Ray: traced, signaled and killed."""

import io
import re
import shutil
import signal
import sys
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest

from tests.tuning import kills

# Copies Ray's scratch directory before it is removed, and lists the driver's modules.
INSPECTING_SCRIPT = """
import atexit, os, pathlib, shutil, sys
from mehpan_ray import sweep
from mehpan_ray.tuning.backend import ray_internals

directory = pathlib.Path(sys.argv.pop(1))
shut_down = ray_internals.shut_down_local_cluster

def copy_and_shut_down():
    ignore = shutil.ignore_patterns("sockets")
    shutil.copytree(os.environ["RAY_TMPDIR"], directory / "scratch", symlinks=True, ignore=ignore)
    shut_down()

ray_internals.shut_down_local_cluster = copy_and_shut_down
atexit.register(lambda: (directory / "modules").write_text(" ".join(sys.modules)))
sweep.run_command(sweep.main)
"""
STRACE = ["strace", "-f", "--seccomp-bpf", "-e", "trace=bind,connect,sendto,sendmsg,sendmmsg", "-s0", "-o"]


@pytest.fixture(scope="module")
def reference_run(tmp_path_factory):
    """An uninterrupted sweep on one worker. The runs that are killed have two."""
    directory = tmp_path_factory.mktemp("reference")
    tracer = [*STRACE, directory / "trace"] if shutil.which("strace") else []
    launcher = [*tracer, sys.executable, "-c", INSPECTING_SCRIPT, directory]
    run = directory / "run"
    assert kills.start_sweep(run, core_count=1, launcher=launcher).wait(600) == 0, kills.read_log(run)
    return run


def test_sweep_recovers_from_killed_driver_worker_and_node(reference_run, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_health_check_period_ms", "500")  # by default a dead node is detected after 15 s
    record_counts = {"driver": 3, "worker": 9, "node": 24}
    expected_tables = kills.read_tables(reference_run)
    actual_counts = kills.check_recovery(tmp_path / "run", record_counts, expected_tables, waits_for_agents=False)
    assert 0 < actual_counts[0] < actual_counts[1] <= actual_counts[2] < kills.JOB_COUNT


@pytest.mark.parametrize(("signal_number", "record_count"), [(signal.SIGINT, 0), (signal.SIGTERM, 1)])
def test_signal_stops_every_process_and_prints_how_to_resume(tmp_path, signal_number, record_count):
    run = tmp_path / "run"
    driver = kills.start_sweep(run)
    kills.wait_for_records(driver, run, record_count)
    while not kills.find_scratch_directories(process_tree := kills.get_process_tree(driver)):
        assert driver.poll() is None
    for process in process_tree:  # as a terminal and Slurm do
        with suppress(psutil.NoSuchProcess):
            process.send_signal(signal_number)
    assert driver.wait(30) == 130
    log = kills.read_log(run)
    assert log.endswith("the same command resumes.\n")
    assert not re.search("Traceback|SIGTERM received", log)
    assert not kills.wait_for_exit(process_tree, 3)
    assert not list(filter(Path.exists, kills.find_scratch_directories(process_tree)))


def test_run_directory_holds_no_pickle(reference_run):
    def check_file(name, content):
        """Check the members of archives too, and the files that a record holds as byte arrays."""
        assert not re.match(rb"\x80[\x02-\x05]", content), name
        if content.startswith(b"PK\x03\x04"):
            with zipfile.ZipFile(io.BytesIO(content)) as archive:
                for member in archive.namelist():
                    check_file(f"{name}/{member}", archive.read(member))
        elif name.endswith(".npy"):
            array = np.load(io.BytesIO(content), allow_pickle=False)  # raises on an object array
            if "/file:" in name:
                check_file(name.removesuffix(".npy"), array.tobytes())

    paths = [path for path in reference_run.rglob("*") if path.is_file()]
    assert {".npz", ".safetensors", ".json", ".parquet"} <= {path.suffix for path in paths}
    for path in paths:
        check_file(path.name, path.read_bytes())


def test_driver_loads_no_model(reference_run):
    assert {path.parent.name for path in reference_run.glob("private/models/*/profile.json")} == {
        "logistic",
        "c_mehpan_last",
    }
    assert (reference_run / "codes.parquet").exists()
    assert not {"torch", "numba"} & set(reference_run.with_name("modules").read_text().split())


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_sweep_uses_loopback_only(reference_run):
    trace = reference_run.with_name("trace").read_text()
    calls = set(re.findall(r'(\w+)\(.*(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', trace))
    assert {"bind", "connect"} <= {call for call, _ in calls}
    assert {address for _, address in calls} <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}, calls


def test_sweep_writes_no_patient_id_outside_private(reference_run):
    patient_ids = pd.read_parquet(reference_run / "private/cohort.parquet")["patient_id"]
    encoded_ids = [patient_id.encode(encoding) for patient_id in patient_ids for encoding in ("utf-8", "utf-32-le")]
    id_pattern = re.compile(b"|".join(map(re.escape, encoded_ids)))
    paths = [
        path
        for path in reference_run.parent.rglob("*")
        if path.is_file() and not path.is_relative_to(reference_run / "private")
    ]
    assert {"raylet.out", "run.log", "report.html", "trials.parquet"} <= {path.name for path in paths}
    for path in paths:
        content = pd.read_parquet(path).to_csv().encode() if path.suffix == ".parquet" else path.read_bytes()
        assert not id_pattern.search(content), path
