"""Scores patients who have no labels and no follow-up with a saved model."""

from collections.abc import Iterator, Sequence
from datetime import date, datetime
from pathlib import Path

import numpy as np
import pandas as pd

from mehpan_ray.arguments import require_paths, require_type
from mehpan_ray.data.data_argument import Data, normalize_data
from mehpan_ray.data.schema import DIAGNOSES
from mehpan_ray.data.unlabelled import UnlabelledPatients, load_unlabelled
from mehpan_ray.errors import UserError
from mehpan_ray.evaluation.external_notes import describe_saved_models, list_saved_model_marks
from mehpan_ray.evaluation.result_warnings import describe_unknown_codes
from mehpan_ray.evaluation.results import Results, load_results
from mehpan_ray.evaluation.thresholds import get_saved_threshold
from mehpan_ray.formatting import format_percent
from mehpan_ray.inference.input_checks import check_inputs
from mehpan_ray.inference.predictions import RiskPredictions
from mehpan_ray.inference.profile import INACTIVE_DAYS, measure_statistics
from mehpan_ray.inference.saved_models import THREAD_COUNT, Plugin, load_plugins, load_predictor
from mehpan_ray.inference.status import STATUS_NOTES, UNSCORED_STATUSES, assign_statuses
from mehpan_ray.inference.stored_profile import load_profile
from mehpan_ray.inference.unknown_codes import compute_unknown_fractions, count_unknown_events, describe_substitutions
from mehpan_ray.inference.value_checks import list_missing_values
from mehpan_ray.models.predictor import Predictor
from mehpan_ray.operating_point import OperatingPoint, describe_operating_point
from mehpan_ray.scratch import ensure_cleanup

FORMAT_VERSION = 1  # of the tables of scores and events
MAX_UNKNOWN_FRACTION = 0.9  # of an extract's diagnoses
MAX_MESSAGE_COUNT = 10  # of mismatches
MIN_AS_OF = date(1800, 1, 1)
MAX_AS_OF = date(2999, 12, 31)  # de-identification shifts dates by centuries


@ensure_cleanup()
def predict_risk(
    run: str | Path,
    data: Data,
    *,
    model: str | None = None,
    as_of: date | str | None = None,
    risk: float | None = None,
    sensitivity: float | None = None,
    top_fraction: float | None = None,
    skip_input_checks: bool = False,
    plugins: Plugin | Sequence[Plugin] = (),
) -> RiskPredictions:
    """Score the patients in `data` with a model saved in `run`, as of `as_of` or else of each one's last record.

    One of `risk`, `sensitivity` and `top_fraction` sets the threshold of `above_threshold`, instead of the run's.
    A user's model is loaded only if `plugins` has its `ModelSpec`, or the .py file or module that defines it.
    """
    require_paths(run=run)
    data = normalize_data(data)
    require_type("model", model, str | None, "the name of a saved model")
    require_type("skip_input_checks", skip_input_checks, bool, "True or False")
    as_of_date = None if as_of is None else _parse_as_of(as_of)
    point = OperatingPoint.from_options(risk=risk, sensitivity=sensitivity, top_fraction=top_fraction)
    results = load_results(run)
    predictor = load_predictor(results, model, load_plugins(plugins))
    point = point or results.operating_point
    threshold = get_saved_threshold(results, predictor.model, point) if point else predictor.threshold
    extract = load_unlabelled(data, results.run["cohort"]["study"], as_of=as_of_date)
    if as_of_date and extract.has_shifted_dates:
        raise UserError(
            f"--as-of cannot be used with {data}: its dates are shifted for each patient, so {as_of_date} is a "
            "different real date for each. Omit --as-of to score each patient as of their last record, or set "
            "`date_shift_days: 0` in the study file if all patients have the same shift."
        )
    if not (extract.has_entry.any() or any(len(events.code) for events in extract.histories.tables)):
        raise UserError(f"{data} has no record on or before {as_of_date or 'today'}. Check --data and --as-of.")
    unknown_fractions = compute_unknown_fractions(predictor, extract.histories)
    unknown_codes_note = describe_unknown_codes(unknown_fractions) if unknown_fractions else ""
    if unknown_fractions.get(DIAGNOSES.name, 0) > MAX_UNKNOWN_FRACTION:
        raise UserError(f"{unknown_codes_note} Give --data an extract that is coded as the study's was.")

    profile = load_profile(results, predictor)
    statuses = assign_statuses(extract, measure_statistics(extract.histories)[INACTIVE_DAYS].to_numpy(), profile)
    mismatches = check_inputs(predictor, profile, extract.histories, _select_compared_rows(extract, statuses))
    errors = [mismatch.message for mismatch in mismatches if mismatch.is_conclusive]
    if errors and not skip_input_checks:
        raise UserError(
            f"{data} lacks inputs that {predictor.model} relies on, or has them out of range. "
            f"{' '.join(_limit_messages(errors))} "
            "If the extract is right, --skip-input-checks scores it and marks the scores."
        )

    patients = _build_score_table(predictor, extract, statuses, threshold)
    patients["missing_inputs"] = list_missing_values(profile, extract.histories)
    marks = _list_marks(results, extract, has_mismatched_inputs=bool(errors))
    patients.attrs = {
        "format_version": FORMAT_VERSION,
        "model": predictor.model,
        "marks": marks,
        "threshold": float(threshold),
        "operating_point": point and point.to_json(),
    }
    notes = [*_describe_scores(patients, predictor.model, results, extract), _describe_threshold(patients, point)]
    notes += filter(None, [unknown_codes_note, *describe_substitutions(predictor, extract.histories)])
    warnings = [mismatch.message for mismatch in mismatches] + extract.ingestion_report.warnings
    notes += [f"Warning: {warning}" for warning in _limit_messages(warnings)]
    if not profile.reliance:
        notes.append(
            "This model has no full input profile, so not all inputs were checked. Repeat its sweep to add one."
        )
    return RiskPredictions(
        patients=patients,
        notes=notes + extract.ingestion_report.list_notes(),
        predictor=predictor,
        histories=extract.histories,
        profile=profile,
    )


def _select_compared_rows(extract: UnlabelledPatients, statuses: np.ndarray) -> np.ndarray:
    """Patients who would not have been in the study differ from its patients in any extract."""
    is_compared = ~np.isin(statuses, UNSCORED_STATUSES)
    for is_similar in (extract.has_entry, extract.unmet_rule == ""):
        if (is_compared & is_similar).any():
            is_compared &= is_similar
    return np.flatnonzero(is_compared)


def _limit_messages(messages: list[str]) -> list[str]:
    omitted_count = len(messages) - MAX_MESSAGE_COUNT
    return messages[:MAX_MESSAGE_COUNT] + ([f"{omitted_count:,} more are not shown."] if omitted_count > 0 else [])


def _describe_threshold(patients: pd.DataFrame, point: OperatingPoint | None) -> str:
    is_flagged = patients["above_threshold"][patients["status"] == "ok"]
    return (
        f"At {describe_operating_point(point)}, {is_flagged.sum():,} of the {len(is_flagged):,} patients with status "
        f"ok are flagged: their risk is {format_percent(patients.attrs['threshold'])} or more."
    )


def _build_score_table(
    predictor: Predictor, extract: UnlabelledPatients, statuses: np.ndarray, threshold: float
) -> pd.DataFrame:
    has_score = ~np.isin(statuses, UNSCORED_STATUSES)
    scores = {
        column: np.where(has_score, values, np.nan)
        for column, values in predictor.predict(extract.histories, thread_count=THREAD_COUNT).items()
    }
    unknown_counts = count_unknown_events(predictor, extract.histories)
    event_counts = sum((extract.histories[table].lengths for table in unknown_counts), np.zeros(len(statuses), int))
    return pd.DataFrame(
        {
            "patient_id": extract.patient_id.astype(object),
            **scores,
            "above_threshold": scores["probability"] >= threshold,
            "as_of": extract.as_of,
            "has_outcome": extract.has_outcome,
            "has_entry": extract.has_entry,
            "events": event_counts,
            "unknown_code_share": sum(unknown_counts.values()) / np.maximum(event_counts, 1),
            "status": statuses.astype(object),
        }
    )


def _list_marks(results: Results, extract: UnlabelledPatients, *, has_mismatched_inputs: bool) -> list[str]:
    marks = ["simulated"] if extract.simulated else []
    marks += [mark for mark in results.marks if mark not in (*marks, "incomplete")]  # a saved model is complete
    marks += [mark for mark in list_saved_model_marks(results.run) if mark not in marks]
    if has_mismatched_inputs:
        marks.append("mismatched inputs")
    return marks


def _describe_scores(
    patients: pd.DataFrame, model: str, results: Results, extract: UnlabelledPatients
) -> Iterator[str]:
    schema = results.schema
    horizon = f" within {schema.horizon_days:,} days" if schema.horizon_days else ""
    if horizon and (gap_days := results.run["cohort"]["study"].get("cohort", {}).get("gap_days")):
        horizon += f", given none in the first {gap_days:,}"
    scored_count = patients["probability"].count()
    total = f" of {len(patients):,}" if scored_count < len(patients) else ""
    yield f"Scored {scored_count:,}{total} patients with {model}, for {' or '.join(schema.outcomes)}{horizon}."
    yield from describe_saved_models(results.run)
    cohort_metadata = results.run["cohort"]
    if cohort_metadata["simulated"]:
        yield "The model was fitted on SIMULATED patients: its scores say nothing about real ones."
    elif extract.simulated:
        yield "These patients are SIMULATED."
    if cohort_metadata["retrospective"]:
        yield "The study was RETROSPECTIVE: its probabilities rank patients, and are not absolute risks."
    for warning in cohort_metadata.get("warnings", []):
        yield f"In the study: {warning}"
    status_counts = patients["status"].value_counts()
    for status, note in STATUS_NOTES.items():
        if status in status_counts:
            yield f"{status_counts[status]:,} {note} (status {status})."
    if count := (patients["probability"].notna() & (patients["missing_inputs"] != "")).sum():
        yield f"{count:,} were scored without an input that nearly all the study's patients had (see missing_inputs)."


def _parse_as_of(as_of: date | str) -> date:
    require_type("as_of", as_of, date | str | int | np.datetime64, "a date")
    try:
        day = datetime.fromisoformat(str(as_of)).date()
    except ValueError:
        raise UserError(f"--as-of must be a date as YYYY-MM-DD; got {as_of!r:.40}.") from None
    if not MIN_AS_OF <= day <= MAX_AS_OF:
        raise UserError(f"--as-of must be from {MIN_AS_OF} to {MAX_AS_OF}; got {day}.")
    return day
