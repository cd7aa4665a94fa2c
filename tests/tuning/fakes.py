"""Schedules that run without Ray and, by default, without training."""

import math
import random
from functools import cache

from mehpan_ray.data.cohort.splits import make_splits
from mehpan_ray.data.simulator.generate import simulate
from mehpan_ray.jobs import JobResult
from mehpan_ray.tuning.job_results import JobResultStore
from mehpan_ray.tuning.job_runner import JobRunner
from mehpan_ray.tuning.schedule import Schedule
from mehpan_ray.tuning.space import Range, make_space

RANGES = {
    "learning_rate": Range(low=1e-4, high=1, log=True),
    "embedding_size": [16, 32, 64],
    "patience": Range(low=1, high=5),
}


@cache
def build_job_runner(validation="pool"):
    cohort = simulate(400).cohort()
    splits = make_splits(cohort, splits=3, validation=validation)
    return JobRunner(histories=cohort.histories, outcomes=cohort.outcomes, splits=splits)


def build_schedule(directory, models=("r_mehpan",), parameters=RANGES, *, trials=12, lag=3, job_runner=None):
    job_runner = job_runner or build_job_runner()
    return Schedule(
        space=make_space(models, parameters, trials=trials),
        splits=job_runner.splits,
        store=JobResultStore(directory),
        seed=0,
        lag=lag,
        cost_model=job_runner.estimate_cost,
    )


def evaluate_fake_objective(job):
    """The loss is lowest at a learning rate of 0.05. A trial that is worse than the best so far is pruned."""
    loss = 0.3 + abs(math.log10(job.parameters.get("learning_rate", 0.05) / 0.05)) / 10
    is_pruned = bool(job.best_fold_losses) and loss > job.best_fold_losses[0]
    curves = [[1.0, loss]] if is_pruned else [[1.0, loss, loss + 0.1]]
    return JobResult(job=job, state="pruned" if is_pruned else "complete", curves=curves, seconds=1.0), {}


def run_schedule(schedule, run_job=evaluate_fake_objective, *, slot_count=1, seed=0, max_job_count=math.inf):
    """Finish the running jobs in a random order, and return the jobs in the order in which they started."""
    rng = random.Random(seed)
    started_jobs = []
    finished_count = 0
    while not schedule.is_finished and finished_count < max_job_count:
        while len(schedule.running_jobs) < slot_count and (job := schedule.start_next_job(schedule.space.models)):
            started_jobs.append(job)
        schedule.finish_job(*run_job(rng.choice(list(schedule.running_jobs.values())).job))
        finished_count += 1
    return started_jobs
