"""The utilization of many slots: sleeping jobs through the real Optuna searches, Tune run and result store.

    python -m benchmarks.scheduler [--trials 2000] [--slots 64] [--seconds 5]

Each slot is a real worker process of about 150 MB. A scheduler without overhead would reach 100%. On a real cluster the
workers start in parallel, and here on this machine's cores, so utilization is given with and without their start-up.
"""

import argparse
import math
import random
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from mehpan_ray.data.cohort.splits import make_splits
from mehpan_ray.data.simulator.generate import simulate
from mehpan_ray.jobs import JobResult
from mehpan_ray.models.mehpan.spec import PAPER_NETWORKS
from mehpan_ray.tuning.backend import cluster, runner
from mehpan_ray.tuning.eta import EtaEstimator
from mehpan_ray.tuning.job_results import JobResultStore
from mehpan_ray.tuning.job_runner import JobRunner
from mehpan_ray.tuning.resources import Slots
from mehpan_ray.tuning.schedule import Schedule
from mehpan_ray.tuning.space import load_space, make_space


@dataclass(frozen=True, kw_only=True, eq=False)
class SleepingJobRunner(JobRunner):
    seconds: float

    def import_model(self, model):
        pass

    def prepare_model(self, model):
        pass

    def run(self, job, **_):
        rng = random.Random(job.seed)
        time.sleep(self.seconds * rng.uniform(0.5, 1.5))
        loss = abs(math.log(job.parameters["learning_rate"] / 0.005)) + rng.random()
        return JobResult(job=job, state="complete", curves=[[loss + 0.2, loss + 0.1, loss]]), {}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trials", type=int, default=2000)
    parser.add_argument("--slots", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=5, help="the mean of a trial; each is 0.5 to 1.5 times this")
    options = parser.parse_args()
    cohort = simulate(1000).cohort()
    splits = make_splits(cohort)
    job_runner = SleepingJobRunner(
        histories=cohort.histories, outcomes=cohort.outcomes, splits=splits, seconds=options.seconds
    )
    parameters = load_space("r_mehpan").models["r_mehpan"].searched
    space = make_space(PAPER_NETWORKS, parameters, trials=options.trials // len(PAPER_NETWORKS))
    with (
        cluster.connect_cluster(cores=options.slots, gpus=0) as scratch_directory,
        tempfile.TemporaryDirectory() as name,
    ):
        slots = Slots(nodes=cluster.list_nodes())
        store = JobResultStore(Path(name))
        lag = slots.compute_default_lag(PAPER_NETWORKS, 1)
        schedule = Schedule(
            space=space, splits=splits, store=store, seed=0, lag=lag, cost_model=job_runner.estimate_cost
        )
        estimator = EtaEstimator(schedule, slots)
        start_time = time.time()
        cpu_start_time = time.process_time()
        runner.run_jobs(schedule, job_runner, slots, scratch_directory, estimator.estimate_remaining_seconds)
        end_time = time.time()
        cpu_seconds = time.process_time() - cpu_start_time
    intervals = [(result.start_time, result.start_time + result.seconds) for result in store.values()]

    def compute_utilization(since):
        busy_seconds = sum(max(0, end - max(start, since)) for start, end in intervals)
        return busy_seconds / (options.slots * (end_time - since))

    def count_running_jobs(instant):
        return sum(start <= instant < end for start, end in intervals)

    full_time = min((start for start, _ in intervals if count_running_jobs(start) >= options.slots), default=start_time)
    job_count = len(store)
    wall_seconds = end_time - start_time
    print(f"{job_count:,} jobs of {options.seconds:g} s on {options.slots} slots, lag {lag}: {wall_seconds:.0f} s")
    print(f"busy: {compute_utilization(full_time):.1%} after every slot had a job ({full_time - start_time:.0f} s)")
    print(f"busy: {compute_utilization(start_time):.1%} including the workers' start-up")
    print(f"driver: {1000 * cpu_seconds / job_count:.0f} ms of CPU a job, at most {job_count / cpu_seconds:.0f} jobs/s")


if __name__ == "__main__":
    main()
