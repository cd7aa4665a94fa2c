"""Every use of Ray's private interfaces, each with its reason.

tests/tuning/test_ray_internals.py fails when Ray changes one of them.
"""

from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import psutil
import ray
from ray import tune
from ray._common.utils import get_system_memory
from ray._private import ray_constants
from ray._private import utils as ray_utils
from ray._private import worker as ray_worker
from ray._private.node import Node
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]
from ray.exceptions import RayActorError, RayTaskError
from ray.tune.execution.tune_controller import TuneController
from ray.tune.search import Searcher, SearchGenerator
from ray.tune.utils.object_cache import _ObjectCache

MIN_OBJECT_STORE_BYTES = 16 * 2**20


@contextmanager
def _override_attributes(target: object, **values: object) -> Iterator[None]:
    """Raises AttributeError if Ray no longer has one of the attributes, rather than overriding nothing."""
    with ExitStack() as stack:
        for name, value in values.items():
            stack.callback(setattr, target, name, getattr(target, name))
            setattr(target, name, value)
        yield


def _do_nothing(*arguments: object, **keywords: object) -> None:
    pass


def get_memory_limit_bytes() -> int:
    """Return the machine's memory, or the container's limit, which psutil does not report."""
    return int(get_system_memory())


@contextmanager
def disable_driver_hooks() -> Iterator[None]:
    """Keep `ray.init` from installing signal handlers and printing to the terminal."""
    with (
        # The environment variable of this name is read when Ray is imported, which the caller may have done already.
        _override_attributes(ray_constants, RAY_DISABLE_FAILURE_SIGNAL_HANDLER=True),
        # Restoring our handler after `ray.init` is too late: during it, Ray's handler drains the node for 30 s.
        _override_attributes(ray_utils, set_sigterm_handler=_do_nothing),
        # Ray stores the driver's command line, which may hold a database password, in its job table and logs.
        _override_attributes(ray_utils, get_entrypoint_name=lambda: "mehpan_ray"),
        # This thread prints every worker exit into the live display, regardless of `log_to_driver`.
        _override_attributes(ray_worker, listen_error_messages=_do_nothing),
    ):
        yield


@contextmanager
def configure_local_cluster() -> Iterator[None]:
    """Configure a one-node cluster on loopback. Enter this after setting RAY_AUTH_TOKEN."""
    with ExitStack() as stack:
        # Ray caches the token, so a second cluster in this process would be contacted with the first one's.
        AuthenticationTokenLoader.instance().reset_cache()
        stack.callback(AuthenticationTokenLoader.instance().reset_cache)
        stack.enter_context(
            _override_attributes(
                ray_constants,
                # RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER is read once at import: it is too late if the caller imported Ray,
                # and would keep this process from joining another cluster afterwards.
                ENABLE_RAY_CLUSTER=False,
                # Ray's minimum of 75 MiB has no option, and exceeds Docker's default /dev/shm of 64 MiB.
                OBJECT_STORE_MINIMUM_MEMORY_BYTES=MIN_OBJECT_STORE_BYTES,
            )
        )
        yield


def init_local_cluster(*, plasma_directory: str | None, **options: Any) -> None:
    """Call `ray.init` with `options`, and the object store's files in `plasma_directory`."""
    # `ray.init` has no option to omit these three processes. The dashboard's also probes cloud metadata addresses.
    omitted = dict.fromkeys(("start_api_server", "start_monitor", "start_log_monitor"), _do_nothing)
    # Ray then starts the node's agent in minimal mode, without the metrics and HTTP servers and their imports.
    minimal_agent = _override_attributes(ray_utils, get_dashboard_dependency_error=ImportError)
    with _override_attributes(Node, **omitted), minimal_agent:
        ray.init(
            "local",
            # Without this, Ray maps the object store onto the disk when it considers /dev/shm too small.
            _plasma_directory=plasma_directory,
            # A spilled object is a file of patient data that would outlive SIGKILL. Prestarted workers are not used.
            _system_config={"automatic_object_spilling_enabled": False, "enable_worker_prestart": False},
            **options,
        )


def shut_down_local_cluster() -> None:
    """`ray.shutdown` waits for each process to exit gracefully, and misses workers that are inside a fit."""
    kill_all_processes = Node.kill_all_processes

    def kill_process_trees(node: Node, **_: object) -> None:
        kill_processes([info.process.pid for infos in node.all_processes.values() for info in infos])
        kill_all_processes(node, check_alive=False, wait=True)

    with _override_attributes(Node, kill_all_processes=kill_process_trees):
        ray.shutdown()


def kill_processes(child_pids: list[int]) -> None:
    """Send SIGKILL to those children of this process that are in `child_pids`, and to their descendants."""
    processes = []
    for child in psutil.Process().children():
        if child.pid in child_pids:
            with suppress(psutil.Error):
                processes += [child, *child.children(recursive=True)]
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


def run_cli_without_client_server(arguments: list[str]) -> None:
    """Run `ray ARGUMENTS`. `ray start` has no option to omit the Ray Client server, except that it cannot import it."""
    from ray.scripts import scripts

    with _override_attributes(scripts, get_ray_client_dependency_error=ImportError):
        scripts.cli(arguments)


class _IdleWorkerCache(_ObjectCache):
    """Tune stops a worker that has no pending trial, and a new one takes seconds to import PyTorch."""

    def cache_object(self, key: Any, obj: Any) -> bool:
        self._cached_objects[key].append(obj)
        self._num_cached_objects += 1
        return True

    def flush_cached_objects(self, force_all: bool = False) -> Generator[Any, None, None]:
        for key in list(self._cached_objects) if force_all else ():
            while self.has_cached_object(key):
                yield self.pop_cached_object(key)


class SweepController(TuneController):
    """Tune's event loop. `tune.Tuner` accepts no other controller, so it allows none of these overrides."""

    def __init__(
        self, searcher: Searcher, experiment: tune.Experiment, on_trial_failure: Callable[[Exception], None]
    ) -> None:
        """`on_trial_failure` is called before `searcher.on_trial_complete`."""
        self._on_trial_failure = on_trial_failure
        generator = SearchGenerator(searcher)
        generator.add_configurations([experiment])
        super().__init__(search_alg=generator, storage=experiment.storage, reuse_actors=True)
        self.update_max_pending_trials(1_000_000)  # the searcher limits concurrency
        self._actor_cache = _IdleWorkerCache()
        handle_task_failure = self._actor_manager._actor_task_failed

        def handle_any_task_failure(tracked_actor_task: Any, exception: Exception) -> None:
            """Tune aborts the run on any other type, such as the OutOfMemoryError of Ray's memory monitor."""
            is_supported = isinstance(exception, RayActorError | RayTaskError)
            handle_task_failure(tracked_actor_task, exception if is_supported else RayActorError())

        self._actor_manager._actor_task_failed = handle_any_task_failure  # type: ignore[method-assign]

    def checkpoint(self, force: bool = False, wait: bool = False) -> None:
        """A snapshot would write predictions to the temp directory, and Tune has no option to disable them."""

    def _maybe_reuse_cached_actor(self, trial: Any) -> bool:
        """Tune replaces a trial's new worker with an idle one, so with short jobs most workers would never be used."""
        actor = self._trial_to_actor.get(trial)
        if actor and trial not in self._resetting_trials and self._actor_manager.is_actor_started(actor):
            return False
        return super()._maybe_reuse_cached_actor(trial)

    def _process_trial_failure(self, trial: Any, exception: Any) -> None:
        """Neither `Callback.on_trial_error` nor the searcher receives the exception."""
        self._on_trial_failure(exception)
        super()._process_trial_failure(trial, exception)

    def stop_idle_workers(self) -> None:
        self._cleanup_cached_actors(force_all=True)

    def stop_workers(self) -> None:
        """`cleanup` would wait for each running fit to finish."""
        self._actor_manager.cleanup()
