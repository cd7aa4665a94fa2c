"""The Tune trainable: a reused process that runs each trial's job on a core, or forwards it to a GPU's server."""

import fcntl
import json
import os
import time
from pathlib import Path
from typing import Any, ClassVar, cast

import psutil
import ray
from ray import tune
from ray.exceptions import RayError

from mehpan_ray.jobs import Job, JobResult
from mehpan_ray.training.failures import describe_exception
from mehpan_ray.tuning.backend.gpu_server import GpuFailure, JobOutput
from mehpan_ray.tuning.job_runner import JobRunner, add_execution_details

MAX_THREADS_PER_JOB = 8  # no shipped model has more independent streams
_CORE_RESOURCES = tune.PlacementGroupFactory([{"CPU": 1}])
# A forwarding worker only waits. Ray requires some resource, and a core or a GPU would be withheld from fits.
_FORWARDER_RESOURCES = tune.PlacementGroupFactory([{"memory": 2**20}])


class Worker(tune.Trainable):
    job_runner_ref: ClassVar[ray.ObjectRef]

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
        return _FORWARDER_RESOURCES if config["server_name"] else _CORE_RESOURCES

    def setup(self, config: dict[str, Any]) -> None:
        if config["server_name"]:
            return
        self.job_runner: JobRunner = ray.get(self.job_runner_ref)
        self.prepared_models: set[str] = set()
        self.node_directory = Path(self.logdir).parent
        # Ray counts an idle worker's core as used, so running jobs are counted by marker files.
        self.busy_marker = self.node_directory / "busy" / str(os.getpid())
        self.busy_marker.parent.mkdir(exist_ok=True)
        node_id = ray.get_runtime_context().get_node_id()
        self.core_count = next(
            int(node["Resources"].get("CPU", 1)) for node in ray.nodes() if node["NodeID"] == node_id
        )

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        return True

    def step(self) -> dict[str, Any]:
        job = Job.from_json(json.loads(self.config["job"]))
        server_name = self.config["server_name"]
        return {"done": True, "outcome": _forward_job(job, server_name) if server_name else self._run_job(job)}

    def _run_job(self, job: Job) -> JobOutput:
        start_time = time.time()
        self.busy_marker.touch()
        try:
            self._prepare_model(job.model)
            start_time = time.time()
            result, arrays = self.job_runner.run(job, device="cpu", get_thread_count=self._get_thread_count)
        except Exception as error:  # noqa: BLE001 - any exception becomes the job's result, and the sweep continues
            result = JobResult(job=job, state="failed", cause=describe_exception(error))
            arrays = {}
        finally:
            self.busy_marker.unlink()
        return JobOutput(add_execution_details(result, start_time, "cpu"), arrays)

    def _prepare_model(self, model: str) -> None:
        """One worker on each node compiles the kernels, and the others then load them from the cache."""
        if model in self.prepared_models:
            return
        self.job_runner.import_model(model)  # outside the lock, so that the workers import at the same time
        with (self.node_directory / f"{model}.compiled").open("a") as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_EX)
            if os.fstat(lock_file.fileno()).st_size:
                fcntl.flock(lock_file, fcntl.LOCK_UN)
            self.job_runner.prepare_model(model)
            lock_file.write(".")
        self.prepared_models.add(model)

    def _get_thread_count(self) -> int:
        """Divide the node's cores among its running jobs."""
        running_count = sum(psutil.pid_exists(int(marker.name)) for marker in self.busy_marker.parent.iterdir())
        return max(1, min(self.core_count // max(running_count, 1), MAX_THREADS_PER_JOB))


def _forward_job(job: Job, server_name: str) -> JobOutput | GpuFailure:
    try:
        server: Any = ray.get_actor(server_name)
        return cast(JobOutput | GpuFailure, ray.get(server.run_job.remote(job)))
    except (RayError, ValueError):  # `get_actor` raises ValueError for an actor that has exited
        return GpuFailure(cause="the GPU's process exited", is_server_lost=True)
