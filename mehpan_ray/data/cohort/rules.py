"""Selects the cohort's patients, with their index dates and labels. Days count from 1970."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from mehpan_ray.data.cohort.case_control import match_control_times
from mehpan_ray.data.cohort.date_shifts import UNKNOWN_SHIFT_ERROR
from mehpan_ray.data.cohort.definition import CohortRules
from mehpan_ray.data.cohort.eligibility import EXCLUSION_STEP, check_eligibility, list_index_windows
from mehpan_ray.data.cohort.label_dates import find_outcome_dependence
from mehpan_ray.data.cohort.outcomes import NO_MATCH_WARNING
from mehpan_ray.data.cohort.timelines import Timelines
from mehpan_ray.data.days import MISSING_DAY, to_date, to_day
from mehpan_ray.data.schema import NONE, Schema
from mehpan_ray.data.sources.maps import get_label_targets
from mehpan_ray.errors import UserError


@dataclass(frozen=True, kw_only=True)
class Selection:
    """The arrays have one value per patient of the extract, which is defined only within `cohort_mask`."""

    cohort_mask: np.ndarray
    index_day: np.ndarray
    label: np.ndarray
    follow_up_days: np.ndarray
    flow: tuple[tuple[str, int], ...]
    schema: Schema
    retrospective: bool = False
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    error: str | None = None  # why the patients may be counted, but no model fitted or evaluated on them


def select_cohort(timelines: Timelines, rules: CohortRules) -> Selection:
    if timelines.label is not None:
        return _select_labelled(timelines, timelines.label, rules)
    if rules.design == "case_control":
        return _select_case_control(timelines, rules)
    return select_landmark(timelines, rules)


def select_landmark(timelines: Timelines, rules: CohortRules) -> Selection:
    onsets = timelines.onsets
    observation = timelines.observation
    entry = onsets.entry
    death = observation.death
    shift = timelines.date_shift
    if shift and not isinstance(rules.index, int):
        raise UserError(
            f"The dates are shifted for each patient, so index cannot be a calendar date; got {rules.index}. "
            "Give it in days after entry."
        )
    data_end = shift.data_end if shift and shift.data_end is not None else observation.data_end
    min_offset = shift.min_offset if shift else 0
    index = entry + rules.index if isinstance(rules.index, int) else np.full_like(entry, to_day(rules.index))
    horizon = index + rules.horizon_days
    start, end = observation.find_period(index)
    # Follow-up ends with observation, death or a history code. What comes within the gap after that still counts.
    last_day = np.minimum(end, death)
    last_counted_day = np.minimum(last_day + rules.observation_gap_days, horizon)
    eligibility_steps = check_eligibility(timelines, rules, index)
    cohort_mask, flow = _apply_steps(
        {
            "with an entry code": entry < MISSING_DAY,
            "entered on or before the index date": entry <= index,
            **({EXCLUSION_STEP: eligibility_steps[EXCLUSION_STEP]} if EXCLUSION_STEP in eligibility_steps else {}),
            "no outcome on or before the index date": onsets.first_evidence > index,
            **({"no outcome code of unknown date": ~onsets.is_undated} if onsets.is_undated.any() else {}),
            "alive and observed after the index date": last_day > index,
            **({"observed on the index date": start <= index} if (observation.start > -MISSING_DAY).any() else {}),
            f"horizon within the data, which ends {to_date(data_end)}": horizon <= data_end + min_offset,
            **eligibility_steps,
            **_check_gap(timelines, rules, np.minimum(index + rules.gap_days, last_counted_day)),
        }
    )
    conditions = [
        onsets.day <= np.minimum(last_counted_day, onsets.first_evidence + rules.observation_gap_days),
        onsets.first_evidence <= last_counted_day,
        death <= last_counted_day,
        end >= horizon,
    ]
    follow_up_ends = [onsets.day, np.minimum(onsets.first_evidence, last_day), death, horizon]
    schema = _build_schema(rules, rules.horizon_days)
    return Selection(
        cohort_mask=cohort_mask,
        index_day=index,
        label=np.select(conditions, [onsets.label, schema.censored_label, NONE, NONE], schema.censored_label),
        follow_up_days=np.select(conditions, follow_up_ends, end) - index,
        flow=flow,
        schema=schema,
        notes=(
            "The dates are shifted for each patient, so a horizon must end within the data under every possible shift.",
        )
        if shift and shift.data_end is not None
        else (),
        error=UNKNOWN_SHIFT_ERROR if shift and shift.data_end is None else None,
    )


def count_label_sources(timelines: Timelines, selection: Selection) -> tuple[dict[str, dict[str, int]], int | None]:
    """Return each outcome's case count by the code that made the case, and the count of deaths with no outcome."""
    if timelines.label is not None:
        return {}, None
    onsets = timelines.onsets
    label = np.where(selection.cohort_mask, selection.label, -1)
    case_codes = {
        name: dict(Counter(onsets.code_names[i] for i in np.sort(onsets.code[label == outcome_label])).most_common())
        for outcome_label, name in enumerate(selection.schema.outcomes, 1)
    }
    if selection.schema.horizon_days is None:
        return case_codes, None
    has_died = timelines.observation.death <= selection.index_day + selection.follow_up_days
    return case_codes, int(np.count_nonzero(has_died & (label == NONE)))


def find_empty_outcome_warnings(selection: Selection, rules: CohortRules, earlier_warnings: list[str]) -> list[str]:
    """Return a warning for each outcome with no case, unless `earlier_warnings` has its cause.

    An empty code set disables a default outcome, which then gets no warning.
    """
    labels = selection.label[selection.cohort_mask]
    return [
        f"No patient of the cohort has the {name} outcome."
        for outcome_label, (name, definition) in enumerate(rules.outcome_definitions.items(), 1)
        if len(labels) and (definition.source_keys or rules.outcomes) and outcome_label not in labels
        if NO_MATCH_WARNING.format(outcome=name) not in earlier_warnings
    ]


def _select_case_control(timelines: Timelines, rules: CohortRules) -> Selection:
    """Follow each patient through the first observation period that does not end before entry."""
    onsets = timelines.onsets
    observation = timelines.observation
    entry = onsets.entry
    onset = onsets.day
    start, end = observation.find_period(entry - 1)
    last_day = np.minimum(end, observation.death)
    last_counted_day = last_day + rules.observation_gap_days
    is_case = onset <= last_counted_day
    steps = {
        "with an entry code": entry < MISSING_DAY,
        "no outcome on or before entry": onsets.first_evidence > entry,
    }
    has_undated_onset = onsets.is_undated | (onsets.first_evidence < np.minimum(onset, last_counted_day + 1))
    if (has_undated_onset := has_undated_onset | (is_case & (onset <= start))).any():
        steps["no outcome of unknown date or before observation"] = ~has_undated_onset
    steps["a case, or alive and observed after entry"] = is_case | (last_day > entry)

    # A case has one possible index date. A control has a range of them, which each rule narrows.
    last_index = np.where(is_case, onset, last_day).astype(np.int64) - 1 - rules.gap_days
    first_index = np.where(is_case, last_index, entry)
    if rules.gap_days:
        steps[f"observed with no outcome for {rules.gap_days:,} days after entry"] = last_index >= entry
    for window in list_index_windows(timelines, rules, np.maximum(start, observation.first_day)):
        first_index, last_index = np.maximum(first_index, window.first_day), np.minimum(last_index, window.last_day)
        steps[window.step] = first_index <= last_index
    is_eligible, _ = _apply_steps(steps)
    days_since_entry = np.where(is_case, last_index - entry, -1)
    controls = np.flatnonzero(is_eligible & ~is_case)
    days_since_entry[controls] = match_control_times(
        days_since_entry[is_eligible & is_case], (first_index - entry)[controls], (last_index - entry)[controls]
    )
    is_matched = is_eligible & (days_since_entry >= 0) & (entry + days_since_entry >= start)
    cohort_mask, flow = _apply_steps(steps | {"a case, or observed long enough to match one": is_matched})
    return Selection(
        cohort_mask=cohort_mask,
        index_day=entry + np.where(is_matched, days_since_entry, -1).astype(np.int32),
        label=np.where(is_case, onsets.label, NONE),
        follow_up_days=np.full_like(entry, -1),
        flow=flow,
        schema=_build_schema(rules, None),
        retrospective=True,
    )


def _select_labelled(timelines: Timelines, label: np.ndarray, rules: CohortRules) -> Selection:
    outcome_names = tuple(rules.outcome_definitions)
    targets = get_label_targets(outcome_names)
    is_undated = (label > 0) & (timelines.label_day == MISSING_DAY)
    if is_undated.any() and not rules.histories_already_cut:
        raise UserError(
            f"labels: {is_undated.sum():,} patients have no index_date, or a placeholder for one, so their "
            "histories have no end. Add the dates or, if the tables hold only what was known before each "
            "outcome, say so in a study file: cohort: {histories_already_cut: true}."
        )
    index = np.where(is_undated, timelines.last_record, timelines.label_day)
    has_outcome_in_history = (label > 0) & (timelines.onsets.first_evidence <= index)
    if has_outcome_in_history.any() and rules.outcome_in_history == "stop":
        raise UserError(
            f"{has_outcome_in_history.sum():,} labelled patients have a {' or '.join(outcome_names)} code in "
            "their history, which would reveal the label. Move their index_date to before the first such code, or "
            "leave them out in a study file: cohort: {outcome_in_history: exclude}."
        )
    cohort_mask, flow = _apply_steps(
        {
            "with a label": label > 0,
            "no outcome code in the history": ~has_outcome_in_history,
            **check_eligibility(timelines, rules, index),
            **_check_gap(timelines, rules, np.minimum(index + rules.gap_days, MISSING_DAY - 1)),
        }
    )
    is_unspecified_case = cohort_mask & (label == targets.index("case"))
    notes = []
    if len(outcome_names) > 1 and (
        count := np.count_nonzero(is_unspecified_case & (timelines.onsets.day == MISSING_DAY))
    ):
        notes.append(
            f"{count:,} cases have neither a label nor a later code that names the outcome: {outcome_names[0]}."
        )
    if count := np.count_nonzero(cohort_mask & (timelines.last_record == -MISSING_DAY)):
        notes.append(f"{count:,} labelled patients have no diagnoses and no medications.")
    has_no_onset = cohort_mask & (label != targets.index("none")) & (timelines.onsets.first_evidence == MISSING_DAY)
    if rules.gap_days and (count := np.count_nonzero(has_no_onset)):
        notes.append(f"{count:,} cases have no record that dates their outcome, so gap_days cannot exclude them.")
    if unused_keys := sorted(rules.model_dump(include={"design", "index", "horizon_days"}, exclude_defaults=True)):
        notes.append(
            f"The labels table determines the cohort, so {' and '.join(unused_keys)} had no effect. "
            "`use_labels: false` ignores the table."
        )
    is_dated = cohort_mask & ~is_undated
    is_control = label == targets.index("none")
    warnings = []
    if rules.exclude.source_keys and (timelines.onsets.exclusion == MISSING_DAY).all():
        warnings.append("No patient of the extract meets `exclude`.")
    if evidence := find_outcome_dependence(timelines, is_dated & ~is_control, is_dated & is_control):
        warnings.append(
            f"The labels' index_date depends on the outcome: {evidence}. The results are retrospective. For a "
            "prospective study, date all patients by one rule, or set `cohort: {use_labels: false}`."
        )
    return Selection(
        cohort_mask=cohort_mask,
        index_day=index,
        label=np.where(is_unspecified_case, timelines.onsets.label, label.astype(int) - 1),
        follow_up_days=np.full_like(index, -1),
        flow=flow,
        schema=_build_schema(rules, None),
        retrospective=bool(is_undated.any()) or rules.histories_already_cut or bool(warnings),
        notes=tuple(notes),
        warnings=tuple(warnings),
    )


def _check_gap(timelines: Timelines, rules: CohortRules, last_gap_day: np.ndarray) -> dict[str, np.ndarray]:
    step = f"no outcome within {rules.gap_days:,} days after the index date"
    return {step: timelines.onsets.first_evidence > last_gap_day} if rules.gap_days else {}


def _build_schema(rules: CohortRules, horizon_days: int | None) -> Schema:
    return Schema(outcomes=tuple(rules.outcome_definitions), horizon_days=horizon_days)


def _apply_steps(steps: dict[str, np.ndarray]) -> tuple[np.ndarray, tuple[tuple[str, int], ...]]:
    """Return the mask of the patients who pass all `steps`, and the patient count after each step."""
    masks = np.logical_and.accumulate(list(steps.values()))
    return masks[-1], (("in the extract", masks.shape[1]), *zip(steps, masks.sum(axis=1).tolist(), strict=True))
