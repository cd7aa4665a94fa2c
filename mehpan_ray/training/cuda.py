"""A private CUDA stream and CUDA graphs for each fit, so that fits in the threads of one process overlap on a GPU."""

import os
import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

import torch

# A capture changes the state of PyTorch's default generator, which all threads share.
_CAPTURE_LOCK = threading.Lock()
# `torch.cuda.Stream()` cycles through 32 streams, so a new one might be in use by a running fit.
_IDLE_STREAMS: list[torch.cuda.Stream] = []


def configure_gpu_process() -> None:
    """Prepare a process for concurrent fits. Call this before its first CUDA operation."""
    # With the default of 8 hardware queues, some streams would share one and wait for each other.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
    # A fit's stream becomes idle while its thread waits for the interpreter lock.
    sys.setswitchinterval(0.0005)


class StepRunner:
    """Runs steps eagerly, on the CPU."""

    def run_step(self, key: Hashable, step: Callable[[], None]) -> None:
        """Run `step`. All steps with an equal `key` must launch the same operations on the same tensors."""
        step()

    def wait_for_steps(self) -> None:
        pass


class CudaGraphRunner(StepRunner):
    """Runs the first step of each key eagerly, captures the second, and replays that graph from then on."""

    def __init__(self) -> None:
        self.graphs: dict[Hashable, torch.cuda.CUDAGraph | None] = {}
        # A fit's steps never overlap and free all that they allocate, so its graphs share their memory.
        self._memory_pool = torch.cuda.graph_pool_handle()

    def run_step(self, key: Hashable, step: Callable[[], None]) -> None:
        if key not in self.graphs:
            self.graphs[key] = None
            step()
            return
        if (graph := self.graphs[key]) is None:
            # Not `torch.cuda.graph`, which synchronizes the whole device and so waits for every other fit.
            with _CAPTURE_LOCK:
                graph = self.graphs[key] = torch.cuda.CUDAGraph()
                graph.capture_begin(self._memory_pool, capture_error_mode="thread_local")
                try:
                    step()
                finally:
                    graph.capture_end()
        graph.replay()

    def wait_for_steps(self) -> None:
        """Block until the stream is idle. `Stream.synchronize` would spin on a core."""
        event = torch.cuda.Event(blocking=True)
        event.record()
        event.synchronize()


@contextmanager
def open_step_runner(device: torch.device) -> Iterator[StepRunner]:
    """On a GPU, this thread's operations go to a private stream until the block ends."""
    if device.type != "cuda":
        yield StepRunner()
        return
    with _CAPTURE_LOCK:
        stream = _IDLE_STREAMS.pop() if _IDLE_STREAMS else torch.cuda.Stream(device)
    runner = CudaGraphRunner()
    try:
        with torch.cuda.stream(stream):
            yield runner
    finally:
        stream.synchronize()
        with _CAPTURE_LOCK:
            runner.graphs.clear()
            _IDLE_STREAMS.append(stream)
