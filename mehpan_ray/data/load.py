"""Loads the cohort of an extract or a simulation."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mehpan_ray.data import cache as cohort_cache
from mehpan_ray.data.cache import PreparedCohort
from mehpan_ray.data.cohort.packing import compute_fingerprint
from mehpan_ray.data.cohort.rules import count_label_sources, find_empty_outcome_warnings, select_cohort
from mehpan_ray.data.cohort.sample_size import describe_insufficient_sample
from mehpan_ray.data.cohort.timelines import Purpose
from mehpan_ray.data.corpus import build_corpus
from mehpan_ray.data.data_argument import Data, get_data_name, is_simulated, normalize_data
from mehpan_ray.data.days import to_dates
from mehpan_ray.data.model_inputs import compute_ages, pack_histories, resolve_inputs
from mehpan_ray.data.packed import Outcomes
from mehpan_ray.data.schema import EVENT_TABLES
from mehpan_ray.data.sources.ingestion_report import IngestionReport
from mehpan_ray.data.sources.known_dates import infer_zero_period
from mehpan_ray.data.sources.layout import Layout, find_layout
from mehpan_ray.data.sources.normalization import normalize_extract
from mehpan_ray.data.sources.unread_files import check_unread_files, describe_unread_inputs
from mehpan_ray.data.sources.views import read_views
from mehpan_ray.data.study import Study, has_label_design, open_study
from mehpan_ray.errors import UserError
from mehpan_ray.scratch import create_scratch_directory


def load_cohort(
    data: Data,
    *,
    cache: Path | None = None,
    saved_study: dict[str, Any] | None = None,
    resumed_study: dict[str, Any] | None = None,
    group_columns: Sequence[str] = (),
) -> PreparedCohort:
    """Return the cohort of `data`. `Cohort.groups` has `group_columns` beside the study's `subgroups`.

    `saved_study`, the `study` of another cohort, replaces its settings. `resumed_study` is that of a run to be
    resumed, which gets no input that its release did not read.
    """
    cohort = prepare_cohort(
        data, cache=cache, saved_study=saved_study, resumed_study=resumed_study, group_columns=group_columns
    )
    if not len(cohort.patient_id):
        raise UserError(cohort.ingestion_report.sample_size_error)
    return cohort


def prepare_cohort(
    data: Data,
    *,
    cache: Path | None = None,
    saved_study: dict[str, Any] | None = None,
    resumed_study: dict[str, Any] | None = None,
    group_columns: Sequence[str] = (),
) -> PreparedCohort:
    """As `load_cohort`, but return an empty cohort too, for its ingestion report."""

    def complete_study(study: Study) -> Study:
        study = (
            study.apply_resumed_revision(resumed_study)
            if saved_study is None
            else study.apply_saved_settings(saved_study)
        )
        return study.model_copy(update={"subgroups": list(dict.fromkeys([*study.subgroups, *group_columns]))})

    data = normalize_data(data)
    purpose: Purpose = "study" if saved_study is None else "validation"
    if is_simulated(data):
        key: str | None = cohort_cache.compute_key(str(data), saved_study, complete_study(Study()), np.__version__)
    else:
        study = complete_study(open_study(data))
        study = study.copy_with_truncation(enabled=True)  # metrics must not leak, whatever the saved models learned
        layout = find_checked_layout(study)
        key = cohort_cache.compute_extract_key(study, layout)
    if cache:
        cache.mkdir(mode=0o700, parents=True, exist_ok=True)
        if key and (cohort := cohort_cache.load(cache, key)):
            return cohort if cohort.simulated else replace(cohort, name=get_data_name(data))

    if is_simulated(data):
        with open_simulated_study(str(data), cache) as (study, simulation_fields):
            study = complete_study(study)
            cohort = replace(_read_cohort(study, find_layout(study), "", cache, purpose), **simulation_fields)
    else:
        cohort = _read_cohort(study, layout, get_data_name(data), cache, purpose)
    if saved_study and has_label_design(saved_study) and not has_label_design(cohort.study):
        raise UserError(f"The saved study took its labels from a labels table, and {data} has none. Add one.")
    if cache and key:
        cohort_cache.save(cache, key, cohort)
    return cohort


@contextmanager
def open_simulated_study(data: str, scratch_parent: Path | None) -> Iterator[tuple[Study, dict[str, Any]]]:
    """Write the simulation `data` to scratch files. Yield their study, and the `Cohort` fields that they lack."""
    from mehpan_ray.data.simulator.generate import simulate_named
    from mehpan_ray.data.simulator.tables import write_tables

    simulation = simulate_named(data)
    with create_scratch_directory("simulated-", scratch_parent) as directory:
        simulation_fields = {"name": simulation.name, "simulated": True, "true_risk_auroc": simulation.true_risk_auroc}
        yield open_study(write_tables(simulation, directory)).copy_with_truncation(enabled=False), simulation_fields


def find_checked_layout(study: Study) -> Layout:
    layout = find_layout(study)
    check_unread_files(layout, study)
    return layout


def _read_cohort(
    study: Study, layout: Layout, name: str, scratch_parent: Path | None, purpose: Purpose
) -> PreparedCohort:
    ingestion_report = IngestionReport(notes=list(describe_unread_inputs(layout, study)))
    views = read_views(layout, study, ingestion_report, scratch_parent=scratch_parent)
    extract = normalize_extract(views, study, ingestion_report, purpose)
    study = resolve_inputs(extract, study, ingestion_report, purpose)
    selection = select_cohort(extract.timelines, study.cohort)
    ingestion_report.case_codes, ingestion_report.deaths_without_outcome = count_label_sources(
        extract.timelines, selection
    )
    ingestion_report.notes += selection.notes
    if extract.timelines.label is not None:  # the code sets do not determine the labels
        ingestion_report.warnings.clear()
    ingestion_report.warnings += selection.warnings
    ingestion_report.warnings += find_empty_outcome_warnings(selection, study.cohort, ingestion_report.warnings)
    if selection.error and purpose == "validation":
        raise UserError(selection.error)
    ingestion_report.sample_size_error = selection.error or describe_insufficient_sample(
        extract.timelines, study.cohort, selection
    )
    cohort_mask = selection.cohort_mask
    for rows in extract.rows_by_table.values():
        study = infer_zero_period(rows, cohort_mask, selection.index_day, study, ingestion_report)
    histories = pack_histories(extract, cohort_mask, selection.index_day, study, ingestion_report)
    outcomes = Outcomes(
        label=selection.label[cohort_mask].astype(np.int8),
        follow_up_days=selection.follow_up_days[cohort_mask].astype(np.int32),
        schema=replace(
            selection.schema,
            tables=tuple(table for table in EVENT_TABLES if table.name in histories.events_by_table),
            static_features=tuple(histories.static_features),
        ),
    )
    index_date = to_dates(selection.index_day[cohort_mask])
    patient_columns = {
        "patient_id": extract.patient_id[cohort_mask],
        "index_date": index_date,
        "sex": extract.sex[cohort_mask],
        "age": compute_ages(extract.birth, selection.index_day)[cohort_mask],
    }
    shift = extract.timelines.date_shift
    real_index_date = to_dates(shift.estimate_real_days(selection.index_day)[cohort_mask]) if shift else None
    split_dates = [] if real_index_date is None or np.isnat(real_index_date).all() else [real_index_date]
    input_arrays = [array for table in histories.tables for array in vars(table).values() if array is not None]
    input_arrays += histories.static_features.values()
    group_columns = {name: extract.patient_columns[name] for name in study.subgroups}
    return PreparedCohort(
        **patient_columns,
        histories=histories,
        outcomes=outcomes,
        flow=selection.flow,
        name=name,
        study=study.to_saved_settings(has_labels=extract.timelines.label is not None),
        fingerprint=compute_fingerprint(
            [*patient_columns.values(), outcomes.label, outcomes.follow_up_days, *input_arrays, *split_dates]
        ),
        retrospective=selection.retrospective,
        simulated=False,
        real_index_date=real_index_date,
        groups={
            name: column.values[column.select_indices(selection.index_day)[cohort_mask]]
            for name, column in group_columns.items()
        },
        dated_corpus=build_corpus(extract, selection, study) if purpose == "study" and cohort_mask.any() else None,
        ingestion_report=ingestion_report,
    )
