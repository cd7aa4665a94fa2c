"""Ray still uses each private name that ray_internals.py overrides. test_runner.py tests the effects on a cluster."""

import ast
import inspect
import re
from pathlib import Path

import psutil
import pytest
import ray
from ray._private import services, worker
from ray._private.node import Node
from ray.air.execution._internal.actor_manager import RayActorManager
from ray.scripts import scripts
from ray.tune.execution.tune_controller import TuneController

import mehpan_ray
from mehpan_ray.tuning.backend import ray_internals


@pytest.mark.parametrize(
    ("caller", "expression"),
    [
        (ray.init, "ray._private.utils.set_sigterm_handler("),
        (Node._register_shutdown_hooks, "ray._private.utils.set_sigterm_handler("),
        (worker.connect, "target=listen_error_messages"),
        (services.get_node_ip_address, "ray_constants.ENABLE_RAY_CLUSTER"),
        (services.determine_plasma_store_config, "ray_constants.OBJECT_STORE_MINIMUM_MEMORY_BYTES"),
        (ray.init, "ray._private.utils.get_entrypoint_name("),
        (services.start_raylet, "ray._private.utils.get_dashboard_dependency_error() is not None"),
        (Node.start_head_processes, "self.start_api_server("),
        (Node.start_head_processes, "self.start_monitor("),
        (Node.start_ray_processes, "self.start_log_monitor("),
        (Node.kill_all_processes, "self.all_processes"),
        (ray.shutdown, "_global_node.kill_all_processes("),
        (ray.init, '"_plasma_directory"'),
        (ray.init, '"_system_config"'),
        (scripts.start.callback, "get_ray_client_dependency_error() is None"),
        (RayActorManager, "self._actor_task_failed("),
        (TuneController, "self._actor_cache.cache_object("),
        (TuneController, "self._actor_cache.flush_cached_objects("),
        (TuneController, "self._maybe_reuse_cached_actor("),
        (TuneController, "self._process_trial_failure("),
        (TuneController, "self._resetting_trials"),
        (TuneController.step, "self.checkpoint("),
    ],
)
def test_ray_uses_the_overridden_name(caller, expression):
    assert expression in inspect.getsource(caller)


def test_ray_core_reads_the_failure_handler_constant():
    assert b"RAY_DISABLE_FAILURE_SIGNAL_HANDLER" in Path(ray._raylet.__file__).read_bytes()


@pytest.mark.parametrize("subclass", [ray_internals.SweepController, ray_internals._IdleWorkerCache])
def test_overrides_have_the_parameters_of_the_base_class(subclass):
    names = {name for name, value in vars(subclass).items() if inspect.isfunction(value)}
    overrides = names - {"__init__", "stop_workers", "stop_idle_workers"}
    assert overrides
    for name in overrides:
        expected = inspect.signature(getattr(subclass.__base__, name)).parameters
        assert list(inspect.signature(getattr(subclass, name)).parameters) == list(expected)


def test_memory_limit_is_at_most_the_physical_memory():
    assert psutil.Process().memory_info().rss < ray_internals.get_memory_limit_bytes() <= psutil.virtual_memory().total


def test_no_other_module_imports_a_private_ray_module_or_mock():
    pattern = re.compile(r"unittest|ray\.(.*\.)?_|ray\.tune\.execution|ray\.scripts")
    importers = set()
    for path in Path(mehpan_ray.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                if any(pattern.match(prefix + alias.name) for alias in node.names):
                    importers.add(path.name)
    assert importers == {"ray_internals.py"}
