"""Decides which inputs a study has, and builds them for any patients and dates of an extract."""

import numpy as np

from mehpan_ray.data.cohort.packing import pack_events
from mehpan_ray.data.cohort.timelines import Purpose
from mehpan_ray.data.days import MISSING_DAY, to_dates
from mehpan_ray.data.packed import Histories
from mehpan_ray.data.schema import AGE, EVENT_TABLES, MEASUREMENTS, PAPER_TABLES, PROCEDURES, SCORE_PREFIX, SEX
from mehpan_ray.data.scores import compute_score, find_score_entries, remove_score_rows
from mehpan_ray.data.sources.ingestion_report import IngestionReport
from mehpan_ray.data.sources.known_dates import apply_zero_period
from mehpan_ray.data.sources.normalization import NormalizedExtract
from mehpan_ray.data.study import INPUT_NAMES, Study
from mehpan_ray.errors import UserError

MAX_AGE_YEARS = 125  # MIMIC-III gives its oldest patients an age of 300
# A case's index date is the day before its outcome is coded, which is after the tests and stay that found it.
CASE_CONTROL_GAP_DAYS = 30


def resolve_inputs(
    extract: NormalizedExtract, study: Study, ingestion_report: IngestionReport, purpose: Purpose
) -> Study:
    """Return `study` with `inputs`, `score_entries` and `input_gap_days` filled in. A saved study keeps its own."""
    if study.input_revision < 3:
        return study.model_copy(update={"inputs": [table.name for table in PAPER_TABLES], "baseline_scores": []})
    has_input = {name: len(rows.day) > 0 for name, rows in extract.rows_by_table.items()} | {
        AGE: (extract.timelines.birth < MISSING_DAY).any(),
        SEX: (extract.sex != "unknown").any(),
    }
    available = [name for name in INPUT_NAMES if has_input[name]]
    if missing := [name for name in study.inputs or () if name not in available]:
        if purpose == "study":
            raise UserError(
                f"inputs: {study.source} has no usable {' or '.join(missing)}. It has {', '.join(available)}."
                + (" Age is computed from `birth_date` in `patients`." if AGE in missing else "")
            )
        ingestion_report.notes.append(f"The run had these inputs, which this extract lacks: {', '.join(missing)}.")
    score_entries = find_score_entries(extract, study, ingestion_report, purpose)
    inputs = study.inputs or available
    gap_days = study.input_gap_days
    if gap_days is None:
        is_case_control = study.cohort.design == "case_control" and extract.timelines.label is None
        gap_days = max(CASE_CONTROL_GAP_DAYS - study.cohort.gap_days, 0) if is_case_control else 0
        if gap_days and {PROCEDURES.name, MEASUREMENTS.name} & set(inputs):
            ingestion_report.notes.append(
                f"Procedures and measurements of the last {gap_days} days up to the index date are no inputs, since "
                "a case's would be those that found its outcome. `input_gap_days` in the study file changes that."
            )
    return study.model_copy(update={"inputs": inputs, "score_entries": score_entries, "input_gap_days": gap_days})


def pack_histories(
    extract: NormalizedExtract,
    cohort_mask: np.ndarray,
    index_day: np.ndarray,
    study: Study,
    ingestion_report: IngestionReport,
) -> Histories:
    """Return the inputs of the patients in `cohort_mask` on `index_day`. `study` is a result of `resolve_inputs`."""
    assert study.inputs is not None
    gap_days = study.input_gap_days or 0
    events_by_table = {}
    for table in EVENT_TABLES:
        if (rows := extract.rows_by_table.get(table.name)) is None:
            continue
        if table.name not in study.inputs:
            ingestion_report.add_rows(table.name, "not among the study's inputs", len(rows.day))
            if table not in PAPER_TABLES:
                continue
            rows = rows.select_rows(np.zeros(len(rows.day), bool))
        if table == MEASUREMENTS:
            rows = remove_score_rows(rows, study, ingestion_report)
        events_by_table[table.name] = pack_events(
            apply_zero_period(rows, study, ingestion_report),
            cohort_mask,
            index_day,
            max_events=study.max_events,
            gap_days=0 if table in PAPER_TABLES else gap_days,
            table=table.name,
            ingestion_report=ingestion_report,
        )
    features = {}
    if AGE in study.inputs:
        features[AGE] = compute_ages(extract.timelines.birth, index_day)
    if SEX in study.inputs:
        features[SEX] = np.select([extract.sex == "male", extract.sex == "female"], [1.0, 0.0], np.nan)
    for name in study.baseline_scores:
        features[SCORE_PREFIX + name] = compute_score(name, extract, index_day, study)
    return Histories(
        {name: values[cohort_mask].astype(np.float32) for name, values in features.items()}, **events_by_table
    )


def compute_ages(birth: np.ndarray, day: np.ndarray) -> np.ndarray:
    """Return the years from `birth` to `day` as float32, and NaN where they are unknown or impossible."""
    age = (to_dates(day) - to_dates(birth)) / np.timedelta64(1, "D") / 365.25
    return np.where((age >= 0) & (age <= MAX_AGE_YEARS), age, np.nan).astype(np.float32)
