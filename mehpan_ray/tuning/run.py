"""A whole sweep: extract, cohort, search trials, splits, final fits, table and report."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from rich.console import Console

from mehpan_ray.data.cohort.group_splits import describe_untested_patients
from mehpan_ray.data.cohort.splits import Splits, make_splits
from mehpan_ray.data.data_argument import get_data_name
from mehpan_ray.data.load import load_cohort
from mehpan_ray.data.output_location import require_outside_extract
from mehpan_ray.data.packed import Cohort
from mehpan_ray.data.summary import require_sample_size, show_cohort
from mehpan_ray.errors import UserError
from mehpan_ray.models.registry import DEFAULT_SPACE, get_study_specs
from mehpan_ray.output import OutputDirectory, open_output_directory
from mehpan_ray.run_layout import RUN_FILES
from mehpan_ray.scratch import ensure_cleanup
from mehpan_ray.search_spaces import SHIPPED_SPACES
from mehpan_ray.tuning.config import SweepConfig
from mehpan_ray.tuning.eta import EtaEstimator
from mehpan_ray.tuning.job_results import JobResultStore
from mehpan_ray.tuning.job_runner import JobRunner
from mehpan_ray.tuning.progress import ProgressDisplay, format_duration
from mehpan_ray.tuning.resume import RunSettings
from mehpan_ray.tuning.schedule import Schedule
from mehpan_ray.tuning.space import Space, load_space, make_space

EXPORT_SECONDS = 20  # of a time budget, reserved for writing the results and the report


def run_sweep(space: str | Path = DEFAULT_SPACE, *, console: Console | None = None, **options: Any) -> Path:
    """Run or resume a sweep, and return its output directory.

    `options` are the command's: data, out, trials, splits, seed, nested, temporal, split_by, lag, time_budget (in
    minutes), address, cores, gpus, and one of risk, sensitivity and top_fraction.
    """
    start_time = time.monotonic()
    config = SweepConfig(space=space, **options)
    console = console or Console(markup=False, highlight=False, emoji=False)
    requested_space = load_space(config.space)
    requested_space = replace(requested_space, trials=config.get_trial_count(requested_space.trials))
    directory = Path(config.out or f"results/{get_data_name(config.data)}-{requested_space.name}").expanduser()
    require_outside_extract(directory, config.data)
    if config.gpus and not config.address:
        from mehpan_ray.training.gpu_check import require_visible_gpus

        require_visible_gpus(config.gpus)
    deadline = math.inf if config.time_budget is None else start_time + 60 * config.time_budget - EXPORT_SECONDS
    with _report_interrupt(directory, console), ensure_cleanup(), open_output_directory(directory, RUN_FILES) as output:
        _run_in_directory(config, requested_space, output, deadline, console)
    console.print(f"Saved in {directory} ({format_duration(time.monotonic() - start_time)})", soft_wrap=True)
    return directory


def _run_in_directory(
    config: SweepConfig, requested_space: Space, output: OutputDirectory, deadline: float, console: Console
) -> None:
    store = JobResultStore(output.root)
    for path in store.damaged_paths:
        message = f"{path} is damaged. Its record is now in {store.quarantine_directory}, and its job runs again."
        console.print(message, soft_wrap=True)
    settings = RunSettings(store)
    with console.status("Reading the data"):
        cohort = load_cohort(
            config.data,
            cache=output.cache_directory,
            resumed_study=settings.stored_study,
            group_columns=[config.split_by] if config.split_by else [],
        )
    show_cohort(cohort, console)
    settings.extend_run(config, cohort, _select_available_models(config, requested_space, cohort, console))
    require_sample_size(cohort)
    job_runner = _build_job_runner(config, cohort, settings)
    build_schedule = partial(
        Schedule,
        space=settings.space,
        splits=job_runner.splits,
        store=store,
        seed=config.seed,
        cost_model=job_runner.estimate_cost,
        is_case=cohort.outcomes.is_case,
    )
    compared_models = settings.space.list_candidates() if settings.allows_comparison else []
    for model, refusal in settings.frozen_models.items():
        model_space = replace(settings.space, models={model: settings.space.models[model]})
        build_model_schedule = partial(build_schedule, space=model_space, lag=settings.lag or 1)
        if not build_model_schedule().is_finished:
            raise refusal
        if model in compared_models and not build_model_schedule(compared_models=[model]).is_finished:
            compared_models = []  # it cannot be fitted on the comparison folds, so the searches' scores decide
    build_schedule = partial(build_schedule, compared_models=compared_models if len(compared_models) > 1 else [])
    for message in [*settings.describe_resumed_work(), *_describe_test_groups(config, cohort, job_runner.splits)]:
        console.print(message, soft_wrap=True)

    if not (settings.lag and (schedule := build_schedule(lag=settings.lag)).is_finished):
        schedule = _run_on_ray(config, settings, job_runner, build_schedule, deadline, console)

    from mehpan_ray.tuning.export import write_sweep_results

    settings.save(is_finished=True)
    write_sweep_results(output, cohort, schedule, job_runner, config, console)


def _select_available_models(config: SweepConfig, space: Space, cohort: Cohort, console: Console) -> Space:
    """Add the study's baseline scores, and omit the models whose inputs the cohort lacks, unless a user listed them."""
    study_models = get_study_specs(cohort.schema).keys()
    for model in study_models & space.plugins.keys():
        raise UserError(f"{model!r} is the name of one of the study's baseline_scores. Give your model another name.")
    models = space.models | make_space([m for m in study_models if m not in space.models], {}, trials=0).models
    reasons = {
        model: reason
        for model, model_space in models.items()
        if (reason := model_space.spec.describe_unavailability(cohort.histories, cohort.schema))
    }
    errors = [reasons[model] for model in space.models if model in reasons]
    if errors and (str(config.space) not in SHIPPED_SPACES or len(errors) == len(space.models)):
        raise UserError(" ".join(errors))
    for model, reason in reasons.items():
        console.print(f"{model} is left out. {reason}", soft_wrap=True)
    return replace(space, models={model: values for model, values in models.items() if model not in reasons})


def _describe_test_groups(config: SweepConfig, cohort: Cohort, splits: Splits) -> list[str]:
    if not config.split_by:
        return []
    summary = f"{len(splits.test_groups)} splits, each testing one {config.split_by}: {', '.join(splits.test_groups)}."
    return [summary, *describe_untested_patients(cohort, config.split_by, splits.test_groups)]


def _build_job_runner(config: SweepConfig, cohort: Cohort, settings: RunSettings) -> JobRunner:
    if not settings.space.list_corpus_readers():  # patients outside the cohort then stay on this machine
        cohort = replace(cohort, dated_corpus=None)
    build_splits = partial(
        make_splits, cohort, seed=config.seed, validation=config.validation, split_by=config.split_by or ""
    )
    splits = build_splits(splits=settings.split_count)
    settings.require_same_censoring(splits, lambda count: build_splits(splits=count))
    return JobRunner(
        histories=cohort.histories,
        outcomes=cohort.outcomes,
        splits=splits,
        study=cohort.study,
        plugins=settings.space.plugins,
    )


def _run_on_ray(
    config: SweepConfig,
    settings: RunSettings,
    job_runner: JobRunner,
    build_schedule: Callable[..., Schedule],
    deadline: float,
    console: Console,
) -> Schedule:
    """Return the finished schedule. It is built here because the default lag depends on the cluster's size."""
    # Imported late, so that invalid input is refused without the seconds that Ray's import takes.
    from mehpan_ray.tuning.backend import cluster, hardware, runner

    was_connected = cluster.is_connected()
    with cluster.connect_cluster(config.address, cores=config.cores, gpus=config.gpus) as scratch_directory:
        slots = hardware.discover_slots(settings.space, job_runner, console)
        cluster.require_object_store_capacity(job_runner)
        settings.lag = settings.lag or slots.compute_default_lag(settings.space.models, len(job_runner.splits.searches))
        settings.save()
        schedule = build_schedule(lag=settings.lag)
        estimator = EtaEstimator(schedule, slots)
        with ProgressDisplay(schedule, console) as display:

            def update_progress() -> None:
                display.show_progress(estimator.enforce_deadline(deadline))

            runner.run_jobs(
                schedule, job_runner, slots, scratch_directory, update_progress, stops_workers=was_connected
            )
    return schedule


@contextmanager
def _report_interrupt(directory: Path, console: Console) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        message = f"Stopped. Every finished trial is stored in {directory}: the same command resumes."
        console.print(message, soft_wrap=True)
        raise
