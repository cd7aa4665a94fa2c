"""The cores, GPUs and memory of a cluster, and how many jobs they run at once."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

MAX_JOBS_PER_GPU = 12
MIN_LAG = 4
WORKER_PROCESS_BYTES = 400e6  # the interpreter with Ray, PyTorch and Numba
_MIN_SPEEDUP = 2  # a busy GPU's server occupies a core, so a slower GPU gives almost no speedup
_TRIALS_PER_GPU = 4  # that the default lag allows for; a larger lag makes the search nearer to random


@dataclass(frozen=True, kw_only=True)
class Node:
    core_count: int
    gpu_count: int
    memory_bytes: float = math.inf  # for processes, excluding the object store


class ProbedRates(NamedTuple):
    """Seconds for each unit of `JobRunner.estimate_cost`, for a fit that runs alone."""

    core: float
    gpu: float

    @property
    def speedup(self) -> float:
        return self.core / self.gpu


@dataclass(kw_only=True, eq=False)
class Gpu:
    server_name: str
    start_time: float  # `time.monotonic()` when its server was requested
    is_starting: bool = True
    rates: dict[str, ProbedRates] = field(default_factory=dict)  # by model; empty if PyTorch cannot use the GPU

    def get_job_limit(self, model: str) -> int:
        """Return how many jobs may run on the GPU before a fit of `model` could be slower there than on a core."""
        speedup = self.rates[model].speedup if model in self.rates else 0
        return min(MAX_JOBS_PER_GPU, int(speedup)) if speedup >= _MIN_SPEEDUP else 0


@dataclass(kw_only=True)
class Slots:
    nodes: list[Node]
    gpu_models: Collection[str] = ()  # the models that can train on a GPU
    gpus: list[Gpu] = field(default_factory=list)  # those that have a server
    notify: Callable[[str], object] = lambda message: None

    @property
    def core_count(self) -> int:
        return sum(node.core_count for node in self.nodes)

    @property
    def gpu_count(self) -> int:
        return sum(node.gpu_count for node in self.nodes)

    def count_gpu_slots(self, model: str) -> int:
        return sum(gpu.get_job_limit(model) for gpu in self.gpus)

    def compute_default_lag(self, models: Collection[str], search_count: int) -> int:
        """Return twice the concurrent trials of each slow search, so that one long trial blocks no other."""
        gpu_models = [model for model in models if model in self.gpu_models]
        slot_count = max(self.core_count, _TRIALS_PER_GPU * self.gpu_count if gpu_models else 0)
        return max(MIN_LAG, math.ceil(2 * slot_count / (len(gpu_models or models) * search_count)))

    def describe_memory_shortage(self, fit_bytes: Mapping[str, float], fits_per_model: int) -> str | None:
        """Return a warning if a node cannot hold the largest fits on all its cores. `fit_bytes` is by model."""
        models = sorted(fit_bytes, key=fit_bytes.__getitem__, reverse=True)
        job_bytes = [WORKER_PROCESS_BYTES + fit_bytes[model] for model in models for _ in range(fits_per_model)]
        for node in self.nodes:
            totals = list(accumulate(job_bytes[: node.core_count]))
            if totals and totals[-1] > node.memory_bytes:
                max_job_count = sum(total <= node.memory_bytes for total in totals)
                remedy = f"Limit it to {max_job_count} (--cores)" if max_job_count else "Use a node with more memory"
                return (
                    f"Warning: {len(totals)} fits at once may need {totals[-1] / 1e9:,.1f} GB, up to "
                    f"{job_bytes[0] / 1e9:,.1f} GB for one of {models[0]}, and a node with {node.core_count} cores "
                    f"has {node.memory_bytes / 1e9:,.1f} GB. {remedy} if its workers run out of memory."
                )
        return None
