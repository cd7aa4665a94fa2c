"""One Ray actor for each GPU, which runs that GPU's jobs as threads, and the driver's pool of those actors."""

import socket
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError

from mehpan_ray.jobs import Arrays, Job, JobResult
from mehpan_ray.training.failures import describe_exception
from mehpan_ray.tuning.job_runner import JobRunner, add_execution_details
from mehpan_ray.tuning.resources import MAX_JOBS_PER_GPU, Gpu, ProbedRates, Slots

MAX_RESTARTS_PER_GPU = 3
_RANKING_THREAD_COUNT = 4  # ranking the codes runs on the cores, one thread for each stream


@dataclass(frozen=True, kw_only=True)
class GpuReport:
    description: str
    rates: dict[str, ProbedRates] = field(default_factory=dict)
    failure: str = ""  # why PyTorch cannot use the GPU


@dataclass(frozen=True, kw_only=True)
class GpuFailure:
    """A job raised on a GPU or lost its server. A concurrent job may be the cause, so this is not the job's result."""

    cause: str
    is_server_lost: bool = False


class JobOutput(NamedTuple):
    result: JobResult
    arrays: Arrays
    messages: Sequence[str] = ()  # for the user


class GpuServer:
    def __init__(self, job_runner: JobRunner) -> None:
        self.job_runner = job_runner
        self.device_index = ray.get_gpu_ids()[0]

    def probe_gpu(self, parameters_by_model: Mapping[str, dict[str, Any]]) -> GpuReport:
        description = f"GPU {self.device_index} of {socket.gethostname()}"
        try:
            description += f" ({self.job_runner.check_gpu()})"
            rates = {
                model: self.job_runner.measure_rates(model, values) for model, values in parameters_by_model.items()
            }
        except Exception as error:  # noqa: BLE001 - any failure is reported, and the jobs run on the cores
            return GpuReport(description=description, failure=describe_exception(error))
        return GpuReport(description=description, rates=rates)

    def run_job(self, job: Job) -> JobOutput | GpuFailure:
        thread_count = _RANKING_THREAD_COUNT if job.ranks_codes else 1
        start_time = time.time()
        try:
            result, arrays = self.job_runner.run(job, device="cuda", get_thread_count=lambda: thread_count)
        except Exception as error:  # noqa: BLE001 - the job runs again, alone and then on a core
            return GpuFailure(cause=describe_exception(error), is_server_lost=not self._is_usable())
        result = add_execution_details(result, start_time, f"cuda:{self.device_index}")
        return JobOutput(result, arrays, self.job_runner.list_gpu_messages(job.model))

    def _is_usable(self) -> bool:
        """After an error such as an illegal address, every CUDA call of the process fails."""
        try:
            self.job_runner.check_gpu()
        except RuntimeError:
            return False
        return True


_GPU_SERVER_ACTOR: Any = ray.remote(GpuServer)


class GpuPool:
    """Keeps one server on each GPU of the cluster, and `slots.gpus` up to date."""

    def __init__(self, slots: Slots, job_runner: ray.ObjectRef, parameters_by_model: dict[str, dict[str, Any]]) -> None:
        self.slots = slots
        self.job_runner = job_runner
        self.parameters_by_model = parameters_by_model
        self._servers: dict[Gpu, Any] = {}
        self._probes: dict[ray.ObjectRef, Gpu] = {}
        self._start_count = 0
        self._messages: set[str] = set()

    def update_servers(self) -> None:
        """Start servers on new GPUs, replace lost ones, and read the reports of those that have started."""
        gpu_count = self.slots.gpu_count if self.parameters_by_model else 0
        while len(self._servers) < gpu_count and self._start_count < gpu_count * (1 + MAX_RESTARTS_PER_GPU):
            self._start_server()
        for probe in ray.wait(list(self._probes), num_returns=len(self._probes), timeout=0)[0] if self._probes else ():
            gpu = self._probes.pop(probe)
            try:
                self._apply_report(gpu, ray.get(probe))
            except RayError as error:
                self.notify_once(f"The process of a GPU exited at start-up: {describe_exception(error)}")
                self.stop_server(gpu)

    def _start_server(self) -> None:
        gpu = Gpu(server_name=f"gpu-{uuid.uuid4().hex}", start_time=time.monotonic())
        options = {"name": gpu.server_name, "num_cpus": 0, "num_gpus": 1, "max_concurrency": MAX_JOBS_PER_GPU}
        server: Any = _GPU_SERVER_ACTOR.options(**options).remote(self.job_runner)
        self._servers[gpu] = server
        self._probes[server.probe_gpu.remote(self.parameters_by_model)] = gpu
        self._start_count += 1
        self.slots.gpus.append(gpu)

    def _apply_report(self, gpu: Gpu, report: GpuReport) -> None:
        gpu.is_starting = False
        gpu.rates = report.rates
        if report.failure:
            self.notify_once(f"PyTorch cannot use {report.description}, so its jobs go to the cores. {report.failure}")
        else:
            speedups = ", ".join(f"{model} {rates.speedup:.1f}x" for model, rates in report.rates.items())
            self.notify_once(f"{report.description} is ready. One fit's speed against one core: {speedups}.")

    def notify_once(self, message: str) -> None:
        if message not in self._messages:
            self._messages.add(message)
            self.slots.notify(message)

    def stop_server(self, gpu: Gpu) -> None:
        if gpu in self._servers:
            ray.kill(self._servers.pop(gpu))
            self.slots.gpus.remove(gpu)

    def stop_servers(self) -> None:
        for gpu in list(self._servers):
            self.stop_server(gpu)
