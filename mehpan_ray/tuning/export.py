"""Writing a sweep's results from its job results: the tables, the saved models and the report."""

import json
from collections import Counter
from typing import Any

import joblib
import numpy as np
import pandas as pd
from rich.console import Console

from mehpan_ray.data.cohort.group_splits import describe_untested_patients
from mehpan_ray.data.cohort.splits import FINAL
from mehpan_ray.data.packed import Cohort
from mehpan_ray.errors import UserError
from mehpan_ray.evaluation.cohort_export import write_cohort
from mehpan_ray.evaluation.collector import SplitResult, write_results
from mehpan_ray.evaluation.report.build import write_report
from mehpan_ray.evaluation.results import load_results
from mehpan_ray.evaluation.table import show_table
from mehpan_ray.jobs import MODEL_FILE_PREFIX, RANKING_KEY, Arrays, JobResult, extract_model_files
from mehpan_ray.output import OutputDirectory
from mehpan_ray.run_layout import REPORT_HTML, RUN_JSON, VALIDATION_TABLE, get_model_directory, get_table_name
from mehpan_ray.training.threshold_table import THRESHOLD_TABLE_KEY
from mehpan_ray.tuning.config import SweepConfig
from mehpan_ray.tuning.job_runner import JobRunner
from mehpan_ray.tuning.schedule import Schedule
from mehpan_ray.tuning.search_results import build_curve_table, build_search_metadata
from mehpan_ray.tuning.space import is_number

TRIAL_COLUMNS = ["model", "search", "trial", "seed", "state", "score", "seconds", "epochs", "node", "cause"]


def write_sweep_results(
    output: OutputDirectory,
    cohort: Cohort,
    schedule: Schedule,
    job_runner: JobRunner,
    config: SweepConfig,
    console: Console,
) -> None:
    """If any fit is missing, write the available results and then raise UserError."""
    splits = schedule.splits
    models = list(schedule.space.models)
    split_results = [
        _build_split_result(schedule, split, result)
        for model in models
        for split, part in enumerate(splits.tested_names)
        if (result := schedule.get_fit_result(model, part))
    ]
    if not split_results:
        raise UserError(f"No fit finished. {_describe_failures(schedule)}")
    if len(split_results) < len(models) * len(splits.tested_names) and _would_drop_results(output, split_results):
        raise UserError(f"Not every fit finished, so the earlier results are kept. {_describe_failures(schedule)}")
    final_results = {model: result for model in models if (result := schedule.get_fit_result(model, FINAL))}
    run = _build_run_metadata(schedule, config, cohort, final_results)
    write_cohort(cohort, output)
    for model, result in final_results.items():
        is_recommended = model == run["recommended_model"]
        arrays = _read_final_arrays(schedule, job_runner, result, needs_ranking=is_recommended)
        _write_model(output, model, arrays, cohort.patient_id[splits.fits[FINAL].validation])
        if is_recommended:
            output.write_bytes(get_table_name("codes"), arrays[RANKING_KEY].tobytes())
    folds = [splits.fits[part] for part in splits.tested_names]
    trials = build_trial_table(schedule)
    is_complete = write_results(
        output, cohort=cohort, folds=folds, in_pool=splits.in_pool, results=split_results, trials=trials, run=run
    )
    output.write_parquet(get_table_name("curves"), build_curve_table(schedule))
    write_report(output)
    output.commit()
    failed_trials = trials[trials["state"].isin(["diverged", "failed"])]
    for (model, cause), count in failed_trials.groupby(["model", "cause"]).size().items():
        console.print(f"{count} of {model}'s search trials did not finish: {cause}")
    for (model, cause), count in _count_failed_comparison_folds(schedule).items():
        console.print(f"{count} of {model}'s comparison folds did not finish, and count as AUROC 0.5: {cause}")
    show_table(output.root, console)
    console.print(f"Report: {output.root / REPORT_HTML}", soft_wrap=True)
    if not is_complete or len(final_results) < len(models):
        raise UserError(f"The results are incomplete. {_describe_failures(schedule)}")


def build_trial_table(schedule: Schedule) -> pd.DataFrame:
    """Return a row for each trial. A parameter named like one of TRIAL_COLUMNS gets the suffix `_parameter`."""
    results = [result for search in schedule.searches.values() for result in search.results]
    rows = [
        {
            "model": result.job.model,
            "search": result.job.part,
            "trial": result.job.trial,
            "seed": result.job.seed,
            "state": result.state,
            "score": result.score,
            "seconds": result.seconds,
            "epochs": result.epochs,
            "node": result.node,
            "cause": result.cause,
        }
        for result in results
    ]
    # A Parquet column has one type, so a parameter with any non-numeric value is stored as text.
    parameter_rows = [result.job.parameters for result in results]
    text_names = {name for row in parameter_rows for name, value in row.items() if not is_number(value)}
    parameters = pd.DataFrame(
        {name: _format_value(value) if name in text_names else value for name, value in row.items()}
        for row in parameter_rows
    )
    return pd.DataFrame(rows, columns=TRIAL_COLUMNS).join(parameters, suffixes=("", "_parameter"))


def _format_value(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _count_failed_comparison_folds(schedule: Schedule) -> Counter[tuple[str, str]]:
    """Return the counts by model and cause."""
    jobs = (job for job in schedule.fit_jobs.values() if job.part not in schedule.splits.fits)
    return Counter(
        (job.model, result.cause) for job in jobs if (result := schedule.store.get(job.key)) and result.cause
    )


def _describe_group_splits(config: SweepConfig, cohort: Cohort, test_groups: list[str]) -> dict[str, Any]:
    if not config.split_by:
        return {}
    untested_patients = describe_untested_patients(cohort, config.split_by, test_groups)
    return {"split_by": config.split_by, "test_groups": test_groups, "untested_patients": untested_patients}


def _build_run_metadata(
    schedule: Schedule, config: SweepConfig, cohort: Cohort, final_results: dict[str, JobResult]
) -> dict[str, Any]:
    spaces = schedule.space.models
    return {
        "settings": {
            "models": list(spaces),
            "trials": max(search.trial_count for search in schedule.searches.values()),
            "splits": len(schedule.splits.tested_names),
            "time_budget": config.time_budget,
            "seed": config.seed,
            "lag": schedule.lag,
            "validation": config.validation,
            **_describe_group_splits(config, cohort, schedule.splits.test_groups),
            "has_informative_censoring": schedule.splits.has_informative_censoring,
            "space": {model: space.to_json() for model, space in spaces.items()},
        },
        "models": {model: space.get_metadata(cohort.schema) for model, space in spaces.items()},
        "parameters": {model: result.job.parameters for model, result in final_results.items()},
        "operating_point": config.operating_point and config.operating_point.to_json(),
        **build_search_metadata(schedule, final_results),
    }


def _would_drop_results(output: OutputDirectory, split_results: list[SplitResult]) -> bool:
    if not (output.root / RUN_JSON).exists():
        return False
    stored = load_results(output.root).splits
    stored_keys = set(zip(stored["model"], stored["split"], strict=True))
    return bool(stored_keys - {(result.model, result.split) for result in split_results})


def _build_split_result(schedule: Schedule, split: int, result: JobResult) -> SplitResult:
    assert result.threshold is not None
    predictions = schedule.store.read_arrays(result)
    threshold_table = predictions.pop(THRESHOLD_TABLE_KEY, None)
    return SplitResult(
        model=result.job.model,
        split=split,
        seed=result.job.seed,
        threshold=result.threshold,
        epochs=result.epochs,
        patients_seen=result.patients_seen,
        train_seconds=result.train_seconds,
        node=result.node,
        device=result.device,
        predictions=predictions,
        threshold_table=None if threshold_table is None else threshold_table.tobytes(),
    )


def _read_final_arrays(schedule: Schedule, job_runner: JobRunner, result: JobResult, *, needs_ranking: bool) -> Arrays:
    """Load the model on the driver only if its job did not compute all that is needed, as no format 2 job did."""
    arrays = schedule.store.read_arrays(result)
    if result.has_profile and (RANKING_KEY in arrays or not needs_ranking):
        return arrays
    from mehpan_ray.models.predictor import Predictor

    specs = {model: space.spec for model, space in schedule.space.models.items()}
    predictor = Predictor.from_files(extract_model_files(arrays), specs)
    return arrays | job_runner.summarize_model(predictor, ranks_codes=needs_ranking, thread_count=joblib.cpu_count())


def _write_model(output: OutputDirectory, model: str, arrays: Arrays, validation_patient_ids: np.ndarray) -> None:
    directory = get_model_directory(model)
    for name, data in extract_model_files(arrays).items():
        output.write_bytes(f"{directory}/{name}", data)
    scores = {key: values for key, values in arrays.items() if not key.startswith((MODEL_FILE_PREFIX, RANKING_KEY))}
    table = pd.DataFrame({"patient_id": validation_patient_ids, **scores})
    output.write_parquet(f"{directory}/{VALIDATION_TABLE}", table)


def _describe_failures(schedule: Schedule) -> str:
    causes = dict(schedule.abort_causes)
    for job in schedule.fit_jobs.values():
        if (result := schedule.store.get(job.key)) and result.cause:
            causes.setdefault(job.model, result.cause)
    models_by_cause = {cause: [model for model in causes if causes[model] == cause] for cause in causes.values()}
    messages = [f"{', '.join(models)} failed: {cause.rstrip('.')}." for cause, models in models_by_cause.items()]
    return " ".join([*messages, "Fix the cause, and repeat the command to retry the failed jobs."])
