"""Builds the pre-training corpus of a landmark cohort."""

from dataclasses import replace

import numpy as np

from mehpan_ray.data.cohort.packing import EventRows, pack_events
from mehpan_ray.data.cohort.rules import Selection
from mehpan_ray.data.cohort.timelines import Timelines
from mehpan_ray.data.days import MISSING_DAY, to_dates
from mehpan_ray.data.model_inputs import pack_histories
from mehpan_ray.data.packed import Corpus, DatedCorpus, Events
from mehpan_ray.data.schema import DIAGNOSES
from mehpan_ray.data.sources.ingestion_report import IngestionReport
from mehpan_ray.data.sources.normalization import NormalizedExtract
from mehpan_ray.data.study import Study

MAX_OUTSIDE_COUNT = 100_000  # bounds the time and memory of a small cohort in a large extract


def build_corpus(extract: NormalizedExtract, selection: Selection, study: Study) -> DatedCorpus | None:
    """Return None if the cohort has no horizon."""
    horizon_days = selection.schema.horizon_days
    if horizon_days is None:
        return None
    timelines = extract.timelines
    onsets, observation = timelines.onsets, timelines.observation
    anchor = _find_anchors(timelines, selection, study)
    onset_days = np.where(onsets.is_undated, 0, onsets.first_evidence - anchor)
    _, end = observation.find_period(anchor)
    observed_days = np.minimum(end, observation.data_end) - anchor
    observed_days = np.where(observation.death <= end + study.cohort.observation_gap_days, horizon_days, observed_days)
    has_outcome = onset_days <= horizon_days
    is_usable = (
        (timelines.first_record <= anchor) & (anchor < observation.death) & ((onset_days <= 0) | (observed_days > 0))
    )
    outside_mask = _sample_patients(is_usable & ~selection.cohort_mask, has_outcome)
    rows = np.append(np.flatnonzero(selection.cohort_mask), np.flatnonzero(outside_mask))
    shift = timelines.date_shift
    group_columns = {name: extract.patient_columns[name] for name in study.subgroups}
    return DatedCorpus(
        corpus=Corpus(
            outside=pack_histories(extract, outside_mask, anchor, study, IngestionReport()),
            has_entry=(onsets.entry <= anchor)[rows],
            onset_days=onset_days[rows].astype(np.int32),
            observed_days=observed_days[rows].clip(0, horizon_days).astype(np.int32),
            visible_days=np.full(len(rows), horizon_days, np.int32),
            later_diagnoses=_pack_later_diagnoses(extract.rows_by_table[DIAGNOSES.name], rows, anchor, study),
        ),
        anchor_date=to_dates(shift.estimate_real_days(anchor) if shift else anchor)[rows],
        groups={name: column.values[column.select_indices(anchor)[rows]] for name, column in group_columns.items()},
    )


def _find_anchors(timelines: Timelines, selection: Selection, study: Study) -> np.ndarray:
    """Return the index date. For a patient who never enters, an `index` in days counts from the first record."""
    index = study.cohort.index
    if not isinstance(index, int):
        return selection.index_day
    return np.where(timelines.onsets.entry < MISSING_DAY, selection.index_day, timelines.first_record + index)


def _sample_patients(mask: np.ndarray, has_outcome: np.ndarray) -> np.ndarray:
    """Return up to MAX_OUTSIDE_COUNT of `mask`. Patients with an outcome have priority for half of that."""
    order = np.random.default_rng(0).permutation(np.flatnonzero(mask))
    has_priority = has_outcome[order] & (np.cumsum(has_outcome[order]) <= MAX_OUTSIDE_COUNT // 2)
    sample = np.zeros_like(mask)
    sample[order[np.argsort(~has_priority, kind="stable")[:MAX_OUTSIDE_COUNT]]] = True
    return sample


def _pack_later_diagnoses(diagnoses: EventRows, patients: np.ndarray, anchor: np.ndarray, study: Study) -> Events:
    """Return the first `study.max_events` diagnoses within the horizon of each of `patients`, in that order."""
    corpus_row = np.full(len(anchor), -1, np.int32)
    corpus_row[patients] = np.arange(len(patients))
    days = diagnoses.day - anchor[diagnoses.patient]
    rows = replace(diagnoses, patient=corpus_row[diagnoses.patient], day=-days)  # so that `Events.days` counts forward
    return pack_events(
        rows.select_rows((days > 0) & (days <= study.cohort.horizon_days) & (rows.patient >= 0)),
        np.ones(len(patients), bool),
        np.zeros(len(patients), np.int32),
        max_events=study.max_events,
        table=DIAGNOSES.name,
        ingestion_report=IngestionReport(),
    )
