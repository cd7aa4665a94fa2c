"""Explains why a cohort is too small to split, and searches for settings that give enough patients."""

from datetime import date
from itertools import pairwise, product

import numpy as np

from mehpan_ray.data.cohort.definition import CohortRules
from mehpan_ray.data.cohort.rules import Selection, select_landmark
from mehpan_ray.data.cohort.timelines import Timelines
from mehpan_ray.data.days import MISSING_DAY, to_date
from mehpan_ray.data.schema import MIN_CLASS_COUNT, NONE

INDEX_DAYS = (0, 30, 90, 180, 365, 730, 1825)
HORIZON_DAYS = (30, 90, 180, 365, 730, 1095, 1825, 3650, 7300, 14600)


def describe_insufficient_sample(timelines: Timelines, rules: CohortRules, selection: Selection) -> str | None:
    """Return None if `selection` has MIN_CLASS_COUNT cases and as many controls."""
    case_count, control_count = _count_cases_and_controls(selection)
    if min(case_count, control_count) >= MIN_CLASS_COUNT:
        return None
    patient_count = selection.flow[-1][1]
    sentences = [
        f"The cohort has {case_count:,} cases and {control_count:,} controls, "
        f"and the splits need {MIN_CLASS_COUNT} of each."
    ]
    steps = [(rule, before, after) for (_, before), (rule, after) in pairwise(selection.flow) if before]
    rule, count_before, count_after = min(steps, key=lambda step: step[2] / step[1], default=("", 0, 0))
    if count_after < count_before:
        sentences.append(
            f'The rule "{rule}" removed the largest fraction: '
            f"{count_before - count_after:,} of {count_before:,} patients."
        )
    if (rules.min_age is not None or rules.max_age is not None) and (timelines.birth == MISSING_DAY).all():
        return " ".join([*sentences, "min_age and max_age need `birth_date` in `patients`, and no patient has one."])
    if timelines.label is not None:
        return " ".join([*sentences, "Label more patients."])
    if not patient_count:  # an empty cohort is refused before the notes are shown
        sentences += timelines.observation.notes
    if patient_count and case_count < MIN_CLASS_COUNT:
        within = (
            f" within horizon_days ({selection.schema.horizon_days:,}) of the index date"
            if selection.schema.horizon_days
            else ""
        )
        sentences.append(f"Of the {patient_count:,} at risk, {case_count or 'none'} had an outcome{within}.")
    onsets = timelines.onsets
    has_entry = onsets.entry < MISSING_DAY
    max_case_count = np.count_nonzero(has_entry & (onsets.first_evidence > onsets.entry) & (onsets.day < MISSING_DAY))
    if not has_entry.any():
        entry = rules.entry.model_dump()
        sentences.append(
            f"No diagnosis matches `entry` ({', '.join(entry):.200}): list the codes that this extract uses."
            if isinstance(entry, list)
            else f"No patient meets `entry` ({entry!s:.200}): list the codes that this extract uses, or require less."
        )
    elif max_case_count < MIN_CLASS_COUNT:
        sentences.append(
            f"In the whole extract {max_case_count} patients have a first outcome code after entry, so no index "
            "and horizon give enough. Widen the entry (`entry: any`) or the outcome codes, or add patients."
        )
    elif rules.design == "landmark":
        sentences.append(_suggest_settings(timelines, rules))
    return " ".join(sentences)


def _suggest_settings(timelines: Timelines, rules: CohortRules) -> str:
    entry = timelines.onsets.entry
    entry_quartiles = np.quantile(entry[entry < MISSING_DAY], [0.25, 0.5, 0.75])
    indexes = [rules.index, *INDEX_DAYS[::-1]]
    if not timelines.date_shift:
        indexes += [date(to_date(day).year + 1, 1, 1) for day in entry_quartiles]
    horizons = sorted({rules.horizon_days, *HORIZON_DAYS}, key=lambda days: abs(np.log(days / rules.horizon_days)))
    horizons = [days for days in horizons if days > rules.gap_days]
    best_option = ""
    best_count = -1
    for horizon, index in product(horizons, indexes):
        case_count, control_count = _count_cases_and_controls(
            select_landmark(timelines, rules.model_copy(update={"index": index, "horizon_days": horizon}))
        )
        option = (
            f"`index: {index}` with `horizon_days: {horizon}` gives {case_count:,} cases and {control_count:,} controls"
        )
        if min(case_count, control_count) >= MIN_CLASS_COUNT:
            return f"Other settings give enough: {option}."
        if min(case_count, control_count) > best_count:
            best_option = option
            best_count = min(case_count, control_count)
    return f"No candidate index and horizon give enough; at best, {best_option}. Widen the codes, or add patients."


def _count_cases_and_controls(selection: Selection) -> tuple[int, int]:
    counts = np.bincount(selection.label[selection.cohort_mask], minlength=len(selection.schema.labels))
    return int(counts[NONE + 1 : selection.schema.censored_label].sum()), int(counts[NONE])
