"""Scores a run's saved models, unchanged, on another hospital's extract under the same cohort rules."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from rich.console import Console

from mehpan_ray.arguments import require_paths, require_type
from mehpan_ray.data.cohort.censoring import estimate_test_weights
from mehpan_ray.data.cohort.splits import count_cases_and_controls
from mehpan_ray.data.data_argument import Data, normalize_data
from mehpan_ray.data.load import load_cohort
from mehpan_ray.data.output_location import require_outside_extract
from mehpan_ray.data.packed import Cohort, Fold, Histories
from mehpan_ray.data.summary import show_cohort
from mehpan_ray.errors import UserError
from mehpan_ray.evaluation.case_mix import compare_case_mix, summarize_histories, summarize_patients, summarize_risks
from mehpan_ray.evaluation.cohort_export import write_cohort
from mehpan_ray.evaluation.collector import SplitResult, write_results
from mehpan_ray.evaluation.external_notes import list_recalibrations
from mehpan_ray.evaluation.privacy import MIN_CELL_SIZE
from mehpan_ray.evaluation.report.build import write_report
from mehpan_ray.evaluation.results import Results, load_results, read_parquet
from mehpan_ray.evaluation.thresholds import get_saved_threshold, read_saved_threshold_table
from mehpan_ray.formatting import join_words
from mehpan_ray.inference.development import Development
from mehpan_ray.inference.input_checks import check_inputs
from mehpan_ray.inference.recalibration import require_recalibration_sample, save_recalibrated_models
from mehpan_ray.inference.saved_models import (
    THREAD_COUNT,
    Plugin,
    list_saved_models,
    load_plugins,
    load_predictor,
)
from mehpan_ray.inference.stored_profile import load_profile
from mehpan_ray.inference.unknown_codes import compute_unknown_fractions
from mehpan_ray.manifest import load_manifest
from mehpan_ray.models.predictor import Predictor
from mehpan_ray.models.registry import get_shipped_specs
from mehpan_ray.operating_point import OperatingPoint
from mehpan_ray.output import OutputDirectory, open_output_directory
from mehpan_ray.run_layout import (
    CASE_MIX_TABLE,
    COHORT_TABLE,
    MODELS_DIRECTORY,
    SETTINGS_JSON,
    VALIDATION_FILES,
    get_table_name,
)
from mehpan_ray.scratch import ensure_cleanup


@ensure_cleanup()
def validate_run(
    run: str | Path,
    data: Data,
    out: str | Path,
    *,
    recalibrate: bool = False,
    unrelated_ids: bool = False,
    plugins: Plugin | Sequence[Plugin] = (),
    risk: float | None = None,
    sensitivity: float | None = None,
    top_fraction: float | None = None,
) -> Results:
    """Score the models saved in `run` on the extract `data`, and write results and a report of one split to `out`.

    With `recalibrate`, `out` also gets copies of the models recalibrated on `data`. The results are of the originals.
    A user's model is skipped unless `plugins` has its `ModelSpec`, or the .py file or module that defines it.
    """
    require_paths(run=run, out=out)
    data = normalize_data(data)
    require_type("recalibrate", recalibrate, bool, "True or False")
    require_type("unrelated_ids", unrelated_ids, bool, "True or False")
    point = OperatingPoint.from_options(risk=risk, sensitivity=sensitivity, top_fraction=top_fraction)
    study = load_results(run)
    output_directory = Path(out)
    require_outside_extract(output_directory, data)
    console = Console(markup=False, highlight=False, emoji=False)
    with open_output_directory(output_directory, VALIDATION_FILES) as output:
        _require_no_other_output(output_directory)
        loaded_predictors = _load_predictors(study, plugins, console)
        if point:
            for model in loaded_predictors:
                get_saved_threshold(study, model, point)  # refuses a point that an earlier release did not store
        cohort = load_cohort(data, saved_study=study.run["cohort"]["study"])
        show_cohort(cohort, console)
        absent_inputs = _list_absent_inputs(cohort.histories)
        predictors, unavailable_models = _select_available_models(loaded_predictors, cohort, absent_inputs)
        reference = study.run["recommended_model"]
        reference = reference if reference in predictors else next(iter(predictors))
        write_cohort(cohort, output)
        patients = read_parquet(output, COHORT_TABLE)
        development = Development.load(study, reference)
        is_known = _find_known_patients(cohort, patients, development, console, unrelated_ids=unrelated_ids)
        test_rows = np.flatnonzero(~is_known)
        if recalibrate:
            require_recalibration_sample(cohort, test_rows)
        no_rows = test_rows[:0]
        fold = Fold(train=no_rows, validation=no_rows, test=test_rows, weight=estimate_test_weights(cohort, test_rows))
        results = {model: _score_model(study, predictor, cohort, test_rows) for model, predictor in predictors.items()}
        case_mix = _write_case_mix(output, development, cohort, patients, is_known, results)
        development.save(output, has_models=recalibrate)
        point = point or study.operating_point
        metadata = _build_metadata(study, predictors, reference, cohort) | {
            "models_left_out": [model for model in list_saved_models(study) if model not in loaded_predictors],
            "models_unavailable": unavailable_models,
            "absent_inputs": [name for name in absent_inputs if development.has_input(name)],
            "has_mismatched_inputs": _report_mismatches(study, predictors[reference], cohort, test_rows, console),
            "operating_point": point and point.to_json(),
            "fitted_on": development.cohort_metadata,
            "study_patients_left_out": bool(is_known.any()),
            "unrelated_ids": unrelated_ids,
            "case_mix": case_mix,
            "recalibration": None,
        }
        if recalibrate:
            recalibration = save_recalibrated_models(output, study, predictors, cohort, fold)
            metadata["recalibration"] = recalibration | {"patients": case_mix["patients"]["validation"]}
        write_results(
            output,
            cohort=cohort,
            folds=[fold],
            in_pool=is_known,
            results=list(results.values()),
            trials=study.trials[:0],
            run=metadata,
        )
        write_report(output)
        output.commit()
    return load_results(output_directory)


def _require_no_other_output(directory: Path) -> None:
    has_models = any(directory.glob(f"{MODELS_DIRECTORY}/*"))
    is_sweep = (directory / SETTINGS_JSON).exists()
    if has_models and not is_sweep:
        raise UserError(f"{directory} holds saved models, which validate never replaces. Give --out a new directory.")
    has_cohort = (directory / get_table_name("flow")).exists()
    has_results = get_table_name("trials") in load_manifest(directory).files
    if is_sweep or (has_cohort and not has_results):
        raise UserError(f"{directory} holds the output of another command. Give --out a new directory.")


def _load_predictors(study: Results, plugins: Plugin | Sequence[Plugin], console: Console) -> dict[str, Predictor]:
    plugin_specs = load_plugins(plugins)
    saved_models = list_saved_models(study)
    known_models = {*get_shipped_specs(study.schema), *plugin_specs}
    skipped_models = [model for model in saved_models if model not in known_models]
    reason = f"{', '.join(skipped_models)}. To score a model that is not shipped, give --plugin its file or module."
    if skipped_models == saved_models:
        raise UserError(f"No saved model can be loaded: {reason}")
    if skipped_models:
        console.print(f"Left out: {reason}")
    return {model: load_predictor(study, model, plugin_specs) for model in saved_models if model not in skipped_models}


def _list_absent_inputs(histories: Histories) -> list[str]:
    """An extract that lacks one of a saved study's inputs is read with that input empty."""
    tables = [name for name, events in histories.events_by_table.items() if not len(events.code)]
    return tables + [name for name, values in histories.static_features.items() if np.isnan(values).all()]


def _select_available_models(
    predictors: dict[str, Predictor], cohort: Cohort, absent_inputs: list[str]
) -> tuple[dict[str, Predictor], dict[str, str]]:
    """Return the models that can score `cohort`, and for each other model the reason."""
    reasons = {}
    for model, predictor in predictors.items():
        absent_names = [name for name in predictor.input_names if name in absent_inputs]
        required_features = set(predictor.spec.inputs or ()) & cohort.histories.static_features.keys()
        if len(absent_names) == len(predictor.input_names) or required_features.intersection(absent_names):
            reasons[model] = f"It reads {join_words(absent_names)}, which {cohort.name} does not have."
        elif (find_missing_data := predictor.spec.find_missing_data) and (
            reason := find_missing_data(predictor.select_inputs(cohort.histories), cohort.schema)
        ):
            reasons[model] = reason
    if len(reasons) == len(predictors):
        details = " ".join(f"{model}: {reason}" for model, reason in reasons.items())
        raise UserError(f"No saved model can score {cohort.name}. {details}")
    return {model: predictor for model, predictor in predictors.items() if model not in reasons}, reasons


def _find_known_patients(
    cohort: Cohort, patients: pd.DataFrame, development: Development, console: Console, *, unrelated_ids: bool
) -> np.ndarray:
    """Return who the models were fitted on. Raises UserError if the others have too few cases or controls."""
    advice = ""
    if unrelated_ids or cohort.simulated:  # every simulation numbers its patients from 1
        is_known = development.match_records(patients, cohort.schema.table_names)
    else:
        is_known = development.match_ids(patients)
        if is_known.any():
            advice = " If equal ids are different people, give --unrelated-ids."
    if is_known.any():
        console.print(f"{is_known.sum():,} of these patients were in the study, and are left out.{advice}")
    if min(count_cases_and_controls(cohort.outcomes, np.flatnonzero(~is_known))) < MIN_CELL_SIZE:
        cause = ", once the patients that the models were fitted on are left out" if is_known.any() else ""
        raise UserError(
            f"Under the study's rules {cohort.name} has fewer than {MIN_CELL_SIZE} cases or controls{cause}. "
            f"Give --data a larger extract, of other patients than the study's.{advice}"
        )
    return is_known


def _report_mismatches(
    study: Results, predictor: Predictor, cohort: Cohort, rows: np.ndarray, console: Console
) -> bool:
    """Return whether any is conclusive. The messages are not stored, since they may hold small counts."""
    mismatches = check_inputs(predictor, load_profile(study, predictor), cohort.histories, rows)
    for mismatch in mismatches:
        console.print(f"Warning: {mismatch.message}")
    return any(mismatch.is_conclusive for mismatch in mismatches)


def _score_model(study: Results, predictor: Predictor, cohort: Cohort, test_rows: np.ndarray) -> SplitResult:
    return SplitResult(
        model=predictor.model,
        split=0,
        seed=study.run["settings"]["seed"],
        threshold=predictor.threshold,
        epochs=0,
        patients_seen=0,
        train_seconds=np.nan,
        node="local",
        device="cpu",
        predictions=predictor.predict(cohort.histories, test_rows, thread_count=THREAD_COUNT),
        threshold_table=read_saved_threshold_table(study, predictor.model),
    )


def _write_case_mix(
    output: OutputDirectory,
    development: Development,
    cohort: Cohort,
    patients: pd.DataFrame,
    is_known: np.ndarray,
    results: dict[str, SplitResult],
) -> dict[str, Any]:
    """Return the record for run.json."""
    # The report also describes the whole cohort, so omitting a few patients here would reveal them by subtraction.
    rows = np.flatnonzero(~is_known | (is_known.sum() < MIN_CELL_SIZE))
    summaries = [summarize_patients(patients.iloc[rows], cohort.schema), summarize_histories(cohort.histories, rows)]
    if development.risk_model in results:
        summaries.append(summarize_risks(results[development.risk_model].predictions["probability"]))
    output.write_parquet(CASE_MIX_TABLE, compare_case_mix(development.case_mix, pd.concat(summaries)))
    return {
        "patients": {"development": development.cohort_metadata["patients"], "validation": len(rows)},
        "risk_model": development.risk_model,
    }


def _build_metadata(study: Results, predictors: dict[str, Predictor], reference: str, cohort: Cohort) -> dict[str, Any]:
    code_reader = max([predictors[reference], *predictors.values()], key=lambda predictor: bool(predictor.table_names))
    unknown_fractions = compute_unknown_fractions(code_reader, cohort.histories)
    return {
        "settings": study.run["settings"] | {"models": list(predictors), "splits": 1, "validation": "external"},
        "models": {model: study.get_model_metadata(model) for model in study.run["settings"]["models"]},
        "parameters": {model: values for model, values in study.run["parameters"].items() if model in predictors},
        "recommended_model": study.run["recommended_model"],
        "earlier_recalibrations": list_recalibrations(study.run),
        # Rounded, because an exact ratio would reveal its counts.
        "unknown_codes": {table: round(fraction, 3) for table, fraction in unknown_fractions.items()},
    }
