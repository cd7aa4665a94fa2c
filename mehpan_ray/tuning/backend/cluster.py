"""Starting Ray on loopback with no outside contact, or joining a cluster; and cleaning up after either."""

import logging
import os
import pickle
import secrets
import shutil
import signal
import site
import socket
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import joblib
import psutil
import ray
import yaml

from mehpan_ray.errors import UserError
from mehpan_ray.scratch import SHORT_TEMP_DIRECTORY, create_scratch_directory
from mehpan_ray.signals import defer_interrupts
from mehpan_ray.tuning.backend import ray_internals
from mehpan_ray.tuning.resources import Node

BOOTSTRAP_CONFIG_NAME = "ray_bootstrap_config.yaml"  # `ray up` writes it to the head's home directory
HEAD_ADDRESS_VARIABLE = "MEHPAN_HEAD_ADDRESS"  # cluster/node.sh exports it on the head while the cluster is up
NODE_JOIN_TIMEOUT_SECONDS = 180
SHARED_MEMORY_DIRECTORY = "/dev/shm"
_OBJECT_STORE_MEMORY_FRACTION = 0.3  # Ray's default
_QUIET_OPTIONS: dict[str, Any] = {"logging_level": logging.CRITICAL, "log_to_driver": False}


@contextmanager
def connect_cluster(address: str | None = None, *, cores: int | None = None, gpus: int | None = None) -> Iterator[Path]:
    """Connect to Ray, unless the caller has, and yield a private scratch directory."""
    with ExitStack() as stack:
        scratch_directory = stack.enter_context(create_scratch_directory("ray-", SHORT_TEMP_DIRECTORY))
        if not is_connected():
            stack.enter_context(warnings.catch_warnings(action="ignore", category=FutureWarning))
            stack.enter_context(_set_environment(RAY_USAGE_STATS_ENABLED="0", RAY_USAGE_STATS_REPORT_URL="disabled:"))
            stack.enter_context(_set_environment(PGPASSWORD=""))  # local workers inherit the environment
            stack.enter_context(ray_internals.disable_driver_hooks())
            if address or os.environ.get(HEAD_ADDRESS_VARIABLE):
                stack.callback(ray.shutdown)
                _join_cluster(address or _require_running_head(), uploads_package=bool(address))
            else:
                stack.enter_context(_start_local_cluster(scratch_directory, cores, gpus))
        yield scratch_directory


def is_connected() -> bool:
    return ray.is_initialized()


def list_nodes() -> list[Node]:
    return [
        Node(
            core_count=int(resources.get("CPU", 0)),
            gpu_count=int(resources.get("GPU", 0)),
            memory_bytes=resources.get("memory", 0),
        )
        for resources in _list_node_resources()
    ]


def get_expected_node_count() -> int:
    if not os.environ.get(HEAD_ADDRESS_VARIABLE):
        return 1
    node_types = yaml.safe_load((Path.home() / BOOTSTRAP_CONFIG_NAME).read_text())["available_node_types"]
    return 1 + sum(node_type.get("min_workers", 0) for node_type in node_types.values())


def wait_for_nodes(expected_count: int) -> None:
    deadline = time.monotonic() + NODE_JOIN_TIMEOUT_SECONDS
    while len(list_nodes()) < expected_count and time.monotonic() < deadline:
        time.sleep(0.5)


def get_object_store_bytes() -> int:
    """Return Ray's default size, capped to fit in /dev/shm. Ray maps a larger object store onto the disk."""
    default_bytes = _OBJECT_STORE_MEMORY_FRACTION * ray_internals.get_memory_limit_bytes()
    return int(min(default_bytes, 0.9 * shutil.disk_usage(SHARED_MEMORY_DIRECTORY).free))


def require_object_store_capacity(value: object) -> None:
    """Raise UserError unless every node's object store holds `value`, with a margin for the jobs' results."""
    buffers: list[pickle.PickleBuffer] = []
    value_bytes = len(pickle.dumps(value, protocol=5, buffer_callback=buffers.append))
    value_bytes += sum(buffer.raw().nbytes for buffer in buffers)
    capacity_bytes = min(resources.get("object_store_memory", 0) for resources in _list_node_resources())
    _require_shared_memory(1.25 * value_bytes, capacity_bytes)


def _list_node_resources() -> list[dict[str, float]]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def _require_shared_memory(required_bytes: float, available_bytes: float) -> None:
    if required_bytes > available_bytes:
        raise UserError(
            f"Ray's object store needs {required_bytes / 1e6:,.0f} MB of shared memory and has "
            f"{available_bytes / 1e6:,.0f} MB, and patient data is never mapped onto the disk. "
            f"Enlarge {SHARED_MEMORY_DIRECTORY} on every node; in Docker, with --shm-size."
        )


def _require_running_head() -> str:
    """Return the head's address. `ray.init` would retry for minutes after `ray down` or a reboot."""
    address = os.environ[HEAD_ADDRESS_VARIABLE]
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host, int(port)), timeout=10).close()
    except (OSError, ValueError):
        raise UserError(
            f"No Ray head is listening at {address} (${HEAD_ADDRESS_VARIABLE}). Run `ray up` again, or unset that "
            "variable to use this machine alone."
        ) from None
    return address


def _join_cluster(address: str, *, uploads_package: bool) -> None:
    # `working_dir` would also upload any patient files beside the package.
    runtime_env = {"py_modules": [str(Path(__file__).parents[2])]} if uploads_package else {}
    try:
        ray.init(address, runtime_env=runtime_env, **_QUIET_OPTIONS)
    except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
        raise UserError(
            f"Could not join the Ray cluster at {address}: {str(error).splitlines()[0]} "
            "Run the sweep on one of its nodes, with its RAY_AUTH and RAY_TLS variables set."
        ) from None


@contextmanager
def _start_local_cluster(scratch_directory: Path, core_count: int | None, gpu_count: int | None) -> Iterator[None]:
    options: dict[str, Any] = {
        "num_cpus": core_count or joblib.cpu_count(),  # unlike Ray's count, this respects the CPU affinity
        "num_gpus": gpu_count,
        "include_dashboard": False,
        "runtime_env": {"env_vars": {"HOME": str(Path.home())}},
        "plasma_directory": None,
    }
    if sys.platform == "linux":
        options["object_store_memory"] = get_object_store_bytes()
        _require_shared_memory(ray_internals.MIN_OBJECT_STORE_BYTES, options["object_store_memory"])
        # A full object store allocates in the spilling directory, even with spilling disabled.
        options["plasma_directory"] = options["object_spilling_directory"] = SHARED_MEMORY_DIRECTORY
    # A head probes cloud metadata addresses unless its home directory holds this file.
    (scratch_directory / BOOTSTRAP_CONFIG_NAME).write_text("{}")
    with (
        _set_environment(
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
            RAY_AUTH_MODE="token",
            RAY_AUTH_TOKEN=secrets.token_hex(),
            RAY_TMPDIR=str(scratch_directory),
        ),
        ray_internals.configure_local_cluster(),
    ):
        earlier_children = psutil.Process().children()
        is_started = False
        try:
            with (
                _set_environment(HOME=str(scratch_directory), PYTHONUSERBASE=site.getuserbase()),
                _block_termination_signals(),
            ):
                ray_internals.init_local_cluster(**options, **_QUIET_OPTIONS)
            is_started = True
            yield
        finally:
            with defer_interrupts():
                ray_internals.shut_down_local_cluster()
                if not is_started:  # `ray.shutdown` does not know the processes of an interrupted `ray.init`
                    children = psutil.Process().children()
                    ray_internals.kill_processes([child.pid for child in children if child not in earlier_children])


@contextmanager
def _set_environment(**values: str) -> Iterator[None]:
    """Restore the whole environment on exit: `ray.init` sets variables too."""
    previous_environment = dict(os.environ)
    os.environ.update(values)
    try:
        yield
    finally:
        for name in os.environ.keys() - previous_environment.keys():
            del os.environ[name]
        os.environ.update(previous_environment)


@contextmanager
def _block_termination_signals() -> Iterator[None]:
    """Ray's processes inherit the mask. Slurm and systemd signal every process, and the driver must exit first."""
    numbers = {signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
