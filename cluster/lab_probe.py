"""Run on the head by lab.py: sleeping jobs on the cores and declared GPUs, which report where the cohort is mapped."""

import json
import os
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from mehpan_ray.data.cohort.splits import make_splits
from mehpan_ray.data.simulator.generate import simulate
from mehpan_ray.jobs import JobResult
from mehpan_ray.tuning.backend import cluster, runner
from mehpan_ray.tuning.job_results import JobResultStore
from mehpan_ray.tuning.job_runner import JobRunner
from mehpan_ray.tuning.resources import ProbedRates, Slots
from mehpan_ray.tuning.schedule import Schedule
from mehpan_ray.tuning.space import make_space

JOB_SECONDS = 8  # long enough for a worker to start on every core


@dataclass(frozen=True, kw_only=True, eq=False)
class FakeJobRunner(JobRunner):
    """Compiles nothing, and reports any GPU as usable and fast."""

    def import_model(self, model):
        pass

    def prepare_model(self, model):
        pass

    def estimate_cost(self, *_):
        return 1000.0  # long enough to wait for a GPU's server

    def check_gpu(self):
        return "declared"

    def measure_rates(self, model, parameters):
        return ProbedRates(core=1, gpu=0.001)

    def list_gpu_messages(self, model):
        return []


def encode_observation(value):
    """Return a job's arrays that hold the JSON value `value`."""
    return {"observation": np.array(json.dumps(value))}


def read_observation(store, result):
    return json.loads(store.read_arrays(result)["observation"].item())


def locate_array(array):
    """Return the mapped file, inode and offset that hold `array`."""
    address = array.ctypes.data
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, _, offset, _, inode, *name = line.split()
        start, end = (int(bound, 16) for bound in span.split("-"))
        if start <= address < end:
            return f"{' '.join(name)} {inode} {int(offset, 16) + address - start}"
    raise LookupError(f"No mapping holds the address {address:#x}.")


@dataclass(frozen=True, kw_only=True, eq=False)
class ProbeJobRunner(FakeJobRunner):
    canary: np.ndarray  # bytes to search for in the captured traffic

    def run(self, job, *, device, get_thread_count):
        time.sleep(JOB_SECONDS)
        observation = {"process": f"{device} {os.getpid()}", "location": locate_array(self.histories["diagnoses"].code)}
        return JobResult(job=job, state="complete", curves=[[0.0]]), encode_observation(observation)


def locate_cohort_copies(canary):
    """Return `locate_array` of the cohort, by node and process."""
    cohort = simulate(2000).cohort()
    job_runner = ProbeJobRunner(
        histories=cohort.histories,
        outcomes=cohort.outcomes,
        splits=make_splits(cohort, splits=5),
        canary=np.frombuffer(canary * 100_000, np.uint8),
    )
    locations = {}
    with cluster.connect_cluster("auto") as scratch_directory, TemporaryDirectory() as directory:
        store = JobResultStore(Path(directory))
        schedule = Schedule(
            space=make_space(["logistic", "r_mehpan"], {}, trials=0),
            splits=job_runner.splits,
            store=store,
            seed=0,
            lag=1,
            cost_model=job_runner.estimate_cost,
        )
        slots = Slots(nodes=cluster.list_nodes(), gpu_models=["r_mehpan"])
        runner.run_jobs(schedule, job_runner, slots, scratch_directory)
        for result in store.values():
            observation = read_observation(store, result)
            locations.setdefault(result.node, {})[observation["process"]] = observation["location"]
    return locations


if __name__ == "__main__":
    copies = locate_cohort_copies(sys.argv[1].encode())
    Path("copies.json").write_text(json.dumps(copies))
