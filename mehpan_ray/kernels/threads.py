"""Threading whose results do not depend on the number of threads."""

import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController

_get_threadpool_controller = cache(ThreadpoolController)


def _configure_torch_thread() -> None:
    import torch

    torch.set_num_threads(1)
    torch.set_flush_denormal(True)


@contextmanager
def _use_serial_torch() -> Iterator[None]:
    import torch

    previous_thread_count = torch.get_num_threads()
    _configure_torch_thread()
    try:
        yield
    finally:
        torch.set_flush_denormal(False)
        torch.set_num_threads(previous_thread_count)


@contextmanager
def use_serial_arithmetic(*, is_model_loaded: bool = False) -> Iterator[None]:
    """Limit PyTorch and BLAS to one thread, and flush denormal numbers.

    The order of a threaded BLAS's sums depends on the thread count. Denormals are slow, and long GRUs produce many.
    With `is_model_loaded`, PyTorch's import, which takes seconds, is skipped unless the model has already made it.
    """
    needs_torch = not is_model_loaded or "torch" in sys.modules
    with (
        _use_serial_torch() if needs_torch else nullcontext(),
        _get_threadpool_controller().limit(limits=1, user_api="blas"),
    ):
        yield


@cache
def _get_thread_pool(thread_count: int, has_torch: bool) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_count, initializer=_configure_torch_thread if has_torch else None)


def get_parallel_map(thread_count: int) -> Callable[..., Iterable[Any]]:
    """Return a `map` over `thread_count` threads, for independent calls that release the interpreter lock."""
    return map if thread_count <= 1 else _get_thread_pool(thread_count, "torch" in sys.modules).map
