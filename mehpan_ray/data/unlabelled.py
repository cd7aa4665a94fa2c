"""Reads the histories of patients to score, who need no labels and no follow-up."""

from dataclasses import dataclass, replace
from datetime import date
from typing import Any

import numpy as np

from mehpan_ray.data.cohort.eligibility import find_unmet_rules
from mehpan_ray.data.data_argument import Data, is_simulated
from mehpan_ray.data.days import MISSING_DAY, find_last_days, to_dates, to_day
from mehpan_ray.data.load import find_checked_layout, open_simulated_study
from mehpan_ray.data.model_inputs import pack_histories, resolve_inputs
from mehpan_ray.data.packed import Histories
from mehpan_ray.data.sources.ingestion_report import IngestionReport
from mehpan_ray.data.sources.normalization import NormalizedExtract, normalize_extract
from mehpan_ray.data.sources.views import read_views
from mehpan_ray.data.study import Study, open_study


@dataclass(frozen=True, kw_only=True, eq=False)
class UnlabelledPatients:
    """Every patient of the extract, sorted by id."""

    patient_id: np.ndarray
    as_of: np.ndarray  # datetime64[D]; NaT for a patient who has no record to take it from
    histories: Histories
    has_outcome: np.ndarray  # on or before `as_of`
    has_entry: np.ndarray
    unmet_rule: np.ndarray  # the status of the first eligibility rule that fails on `as_of`, or ""
    is_dead: np.ndarray  # by the requested date or, with none, at any time
    unobserved_days: np.ndarray  # from the last day of observation to `as_of`
    has_shifted_dates: bool  # by a different amount for each patient
    simulated: bool
    ingestion_report: IngestionReport


def load_unlabelled(data: Data, study: dict[str, Any], *, as_of: date | None = None) -> UnlabelledPatients:
    """Return the histories up to `as_of`, or each patient's last record, under the saved settings `study`."""
    if is_simulated(data):
        with open_simulated_study(str(data), None) as (simulated_study, _):
            return replace(_read_unlabelled(simulated_study.apply_saved_settings(study), as_of), simulated=True)
    return _read_unlabelled(open_study(data).apply_saved_settings(study), as_of)


def _read_unlabelled(study: Study, as_of: date | None) -> UnlabelledPatients:
    study = study.model_copy(update={"cohort": study.cohort.model_copy(update={"use_labels": False}), "subgroups": []})
    ingestion_report = IngestionReport()
    views = read_views(find_checked_layout(study), study, ingestion_report, scratch_parent=None)
    extract = normalize_extract(views, study, ingestion_report, "scoring")
    study = resolve_inputs(extract, study, ingestion_report, "scoring")
    timelines = extract.timelines
    onsets = timelines.onsets
    death = timelines.observation.death
    day = timelines.last_record if as_of is None else np.full_like(timelines.last_record, to_day(as_of))
    has_day = day > -MISSING_DAY
    return UnlabelledPatients(
        patient_id=extract.patient_id,
        as_of=to_dates(day),
        histories=pack_histories(extract, np.ones(len(day), bool), day, study, ingestion_report),
        has_outcome=(onsets.first_evidence <= np.where(has_day, day, MISSING_DAY - 1)) | onsets.is_undated,
        has_entry=onsets.entry <= day,
        unmet_rule=find_unmet_rules(timelines, study.cohort, day),
        is_dead=death < MISSING_DAY if as_of is None else death <= day,
        unobserved_days=day - _find_last_observed_days(extract, day),
        has_shifted_dates=timelines.date_shift is not None,
        simulated=False,
        ingestion_report=ingestion_report,
    )


def _find_last_observed_days(extract: NormalizedExtract, day: np.ndarray) -> np.ndarray:
    """Return each patient's last day, up to `day`, that has a record or is in an observation period."""
    periods = extract.timelines.observation
    has_started = periods.start <= day[periods.patient]
    period_patient = periods.patient[has_started]
    last_days = find_last_days(period_patient, np.minimum(periods.end[has_started], day[period_patient]), len(day))
    for rows in extract.rows_by_table.values():
        past_days = np.where(rows.day <= day[rows.patient], rows.day, -MISSING_DAY)
        last_days = np.maximum(last_days, find_last_days(rows.patient, past_days, len(day)))
    return last_days
