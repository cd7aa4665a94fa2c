"""One Ray Tune run for all search trials, splits and final fits, so that each worker process starts once."""

import json
import logging
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import ray
from ray import tune
from ray.exceptions import RayActorError, RayTaskError
from ray.tune.search import Searcher

from mehpan_ray.tuning.backend import cluster
from mehpan_ray.tuning.backend.gpu_server import GpuFailure, GpuPool, JobOutput
from mehpan_ray.tuning.backend.ray_internals import SweepController
from mehpan_ray.tuning.backend.worker import Worker
from mehpan_ray.tuning.eta import EtaEstimator
from mehpan_ray.tuning.job_runner import JobRunner
from mehpan_ray.tuning.placement import Assignment, Placer
from mehpan_ray.tuning.resources import Slots
from mehpan_ray.tuning.schedule import WORKER_EXIT_CAUSE, Schedule

UPDATE_INTERVAL_SECONDS = 0.5


class _WorkerFailure(NamedTuple):
    cause: str


class _CompletedTrial(NamedTuple):
    assignment: Assignment
    outcome: JobOutput | GpuFailure | _WorkerFailure


class ScheduleSearcher(Searcher):
    """Gives Tune the schedule's next job whenever a slot is free."""

    def __init__(self, placer: Placer, pool: GpuPool) -> None:
        super().__init__()
        self.placer = placer
        self.pool = pool
        self._pending: list[Assignment] = []  # not yet given to Tune
        self._running: dict[str, Assignment] = {}  # by Tune's trial id
        self._completed: list[_CompletedTrial] = []
        self._last_failure = _WorkerFailure(WORKER_EXIT_CAUSE)

    @property
    def has_jobs(self) -> bool:
        return bool(self._pending or self._running)

    def assign_jobs(self) -> None:
        while assignment := self.placer.assign_job([*self._running.values(), *self._pending]):
            self._pending.append(assignment)

    def suggest(self, trial_id: str) -> dict[str, Any] | None:
        if not self._pending:
            return None
        assignment = self._running[trial_id] = self._pending.pop(0)
        server_name = assignment.gpu.server_name if assignment.gpu else None
        return {"job": json.dumps(assignment.job.to_json()), "server_name": server_name}

    def record_trial_failure(self, exception: Exception) -> None:
        cause = WORKER_EXIT_CAUSE
        if isinstance(exception, RayTaskError) or (
            isinstance(exception, RayActorError) and exception.actor_init_failed
        ):
            last_line = str(exception).strip().rpartition("\n")[2]
            cause = f"its worker could not start: {last_line:.200}"
        self._last_failure = _WorkerFailure(cause)

    def on_trial_complete(self, trial_id: str, result: dict | None = None, error: bool = False) -> None:
        """Only queue the outcome: inside its step, Tune would treat an error such as a full disk as the trial's."""
        outcome = result["outcome"] if result else self._last_failure
        self._completed.append(_CompletedTrial(self._running.pop(trial_id), outcome))

    def apply_outcomes(self, controller: SweepController) -> None:
        while self._completed:
            assignment, outcome = self._completed.pop(0)
            if isinstance(outcome, _WorkerFailure):
                # If a node was lost, so were its idle workers, and each would use one of a job's attempts.
                controller.stop_idle_workers()
                self.placer.schedule.handle_worker_failure(assignment.job, outcome.cause)
            elif isinstance(outcome, GpuFailure):
                self._handle_gpu_failure(assignment, outcome)
            else:
                self.placer.schedule.finish_job(outcome.result, outcome.arrays)
                for message in outcome.messages:
                    self.pool.notify_once(message)

    def _handle_gpu_failure(self, assignment: Assignment, failure: GpuFailure) -> None:
        if failure.is_server_lost and assignment.gpu:
            self.pool.stop_server(assignment.gpu)
        if assignment.is_exclusive:
            model = assignment.job.model
            self.pool.notify_once(f"A job of {model} failed alone on a GPU, and runs on a core. {failure.cause}")
        self.placer.retry_gpu_job(assignment)


def run_jobs(
    schedule: Schedule,
    job_runner: JobRunner,
    slots: Slots,
    scratch_directory: Path,
    on_update: Callable[[], object] = lambda: None,
    *,
    stops_workers: bool = True,
) -> None:
    """Run `schedule` to completion, calling `on_update` every UPDATE_INTERVAL_SECONDS.

    Pass `stops_workers=False` if Ray shuts down next: stopping them would block if Ray has already been signaled.
    """
    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
    job_runner_ref = ray.put(job_runner)
    experiment = tune.Experiment(
        f"sweep-{uuid.uuid4().hex[:8]}",
        type("Worker", (Worker,), {"job_runner_ref": job_runner_ref}),
        num_samples=10**9,
        storage_path=str(scratch_directory / "tune"),
        trial_dirname_creator=lambda trial: trial.trial_id,
    )
    estimator = EtaEstimator(schedule, slots)
    probe_parameters = {model: schedule.space.models[model].initial_parameters for model in slots.gpu_models}
    pool = GpuPool(slots, job_runner_ref, probe_parameters)
    searcher = ScheduleSearcher(Placer(estimator), pool)
    controller = SweepController(searcher, experiment, searcher.record_trial_failure)
    update_time = 0.0
    try:
        while not schedule.is_finished:
            if time.monotonic() - update_time > UPDATE_INTERVAL_SECONDS:
                update_time = time.monotonic()
                slots.nodes = cluster.list_nodes()
                pool.update_servers()
                if slots.gpus:
                    estimator.estimate_remaining_seconds()  # updates the rates that the placer reads
                on_update()
            searcher.assign_jobs()
            if searcher.has_jobs:
                controller.step()
            else:  # every job waits for a GPU's server, and a step without a trial would block for minutes
                time.sleep(UPDATE_INTERVAL_SECONDS / 5)
            searcher.apply_outcomes(controller)
    finally:
        if stops_workers:
            controller.stop_workers()
            pool.stop_servers()
