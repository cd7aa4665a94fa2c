"""The existing scores of `baseline_scores`: a column of `patients`, or the latest measurement with that code."""

import numpy as np

from mehpan_ray.data.analytes import ANALYTES
from mehpan_ray.data.cohort.packing import EventRows
from mehpan_ray.data.cohort.timelines import Purpose
from mehpan_ray.data.days import find_last_days
from mehpan_ray.data.schema import MEASUREMENTS, UNIT_SEPARATOR
from mehpan_ray.data.sources.ingestion_report import IngestionReport
from mehpan_ray.data.sources.measurement_series import MAX_MAGNITUDE, find_sentinels, normalize_measurement_code
from mehpan_ray.data.sources.normalization import NormalizedExtract
from mehpan_ray.data.sources.result_texts import parse_results
from mehpan_ray.data.study import Study
from mehpan_ray.errors import UserError


def find_score_entries(
    extract: NormalizedExtract, study: Study, ingestion_report: IngestionReport, purpose: Purpose
) -> dict[str, str]:
    """Return the vocabulary entry of each score that is a measurement. A score with no values is refused or noted."""
    vocabulary = extract.rows_by_table[MEASUREMENTS.name].vocabulary.tolist()
    entries = {}
    for name in study.baseline_scores:
        problem = None
        if column := extract.patient_columns.get(name):
            is_number = ~np.isnan(_parse_scores(column.values, study))[column.value_index]
            if not is_number.any():
                problem = f"the column {name} of `patients` has no numbers."
            elif count := np.count_nonzero(~is_number):
                ingestion_report.notes.append(
                    f"{count:,} cells of the score {name} are text or a sentinel, and count as empty."
                )
        else:
            code = normalize_measurement_code(name)
            matches = [entry for entry in vocabulary if entry.partition(UNIT_SEPARATOR)[0] == code]
            if name in study.score_entries or code in ANALYTES:
                entries[name] = study.score_entries.get(name) or ANALYTES[code].entry
            elif len(matches) == 1:
                entries[name] = matches[0]
            if not matches:
                problem = (
                    f"{name} is no measurement's code and no column. {ingestion_report.describe_patient_columns()}"
                )
            elif entries.get(name) not in matches:
                problem = (
                    f"{name} has the series {', '.join(matches):.300}. Choose one in the study file: "
                    f"score_entries: {{{name}: {matches[0]}}}."
                )
        if problem and purpose == "study":
            raise UserError(f"baseline_scores: {problem}")
        if problem:
            ingestion_report.notes.append(f"The run had the score {name}, which this extract lacks.")
    return entries


def compute_score(name: str, extract: NormalizedExtract, day: np.ndarray, study: Study) -> np.ndarray:
    """Return each patient's score as known on `day`, or NaN. Several measurements of one day are averaged."""
    if column := extract.patient_columns.get(name):
        return _parse_scores(column.values, study)[column.select_indices(day)]
    rows = extract.rows_by_table[MEASUREMENTS.name]
    rows = rows.select_rows((rows.vocabulary == study.score_entries.get(name))[rows.code])
    assert rows.value is not None
    rows = rows.select_rows((rows.day <= day[rows.patient] - (study.input_gap_days or 0)) & ~np.isnan(rows.value))
    rows = rows.select_rows(rows.day == find_last_days(rows.patient, rows.day, len(day))[rows.patient])
    with np.errstate(invalid="ignore"):
        return np.bincount(rows.patient, rows.value, len(day)) / np.bincount(rows.patient, minlength=len(day))


def remove_score_rows(rows: EventRows, study: Study, ingestion_report: IngestionReport) -> EventRows:
    """Return the measurements without the scores, so that no model reads its comparator. An analyte stays."""
    codes = set(map(normalize_measurement_code, study.baseline_scores)) - ANALYTES.keys()
    is_score = np.array([entry.partition(UNIT_SEPARATOR)[0] in codes for entry in rows.vocabulary], bool)
    if not is_score.any():
        return rows
    remaining = rows.select_rows(~is_score[rows.code])
    ingestion_report.add_rows(MEASUREMENTS.name, "a baseline score", len(rows.day) - len(remaining.day))
    return remaining


def _parse_scores(texts: np.ndarray, study: Study) -> np.ndarray:
    results = parse_results(texts.tolist(), study.decimal)
    values = np.array([result.value if np.isnan(result.second_value) else np.nan for result in results])
    values = np.where(np.abs(values) < MAX_MAGNITUDE, values, np.nan).astype(np.float32)
    return np.where(find_sentinels(values), np.nan, values)
