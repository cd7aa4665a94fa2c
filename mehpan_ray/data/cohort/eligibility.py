"""The rules that apply on the index date in every design: exclusions, washout and age limits."""

from dataclasses import dataclass

import numpy as np

from mehpan_ray.data.cohort.definition import CohortRules
from mehpan_ray.data.cohort.timelines import Timelines
from mehpan_ray.data.days import MISSING_DAY

EXCLUSION_STEP = "no exclusion on or before the index date"


@dataclass(frozen=True, kw_only=True)
class IndexWindow:
    """The index dates that one rule allows each patient. Both ends are included."""

    step: str  # in the flow table
    status: str  # in `predict`, of a patient outside the window
    first_day: np.ndarray | int = -MISSING_DAY
    last_day: np.ndarray | int = MISSING_DAY

    def contains(self, day: np.ndarray) -> np.ndarray:
        return (self.first_day <= day) & (day <= self.last_day)


def list_index_windows(timelines: Timelines, rules: CohortRules, observation_start: np.ndarray) -> list[IndexWindow]:
    """Return a window for each rule that is set. `observation_start` is that of the index date's period."""
    windows = []
    if rules.exclude.source_keys:
        windows.append(IndexWindow(step=EXCLUSION_STEP, status="excluded", last_day=timelines.onsets.exclusion - 1))
    if rules.washout_days:
        step = f"observed for {rules.washout_days:,} days before the index date"
        first_day = observation_start + rules.washout_days
        windows.append(IndexWindow(step=step, status="short_observation", first_day=first_day))
    birth = timelines.birth
    status = "age_out_of_range"
    if (rules.min_age is not None or rules.max_age is not None) and (birth == MISSING_DAY).any():
        first_day = np.where(birth == MISSING_DAY, MISSING_DAY, -MISSING_DAY)
        windows.append(IndexWindow(step="with a birth date", status=status, first_day=first_day))
    if rules.min_age is not None:
        step = f"aged {rules.min_age} or more on the index date"
        windows.append(IndexWindow(step=step, status=status, first_day=_find_birthdays(birth, rules.min_age)))
    if rules.max_age is not None:
        step = f"aged {rules.max_age} or less on the index date"
        windows.append(IndexWindow(step=step, status=status, last_day=_find_birthdays(birth, rules.max_age + 1) - 1))
    return windows


def check_eligibility(timelines: Timelines, rules: CohortRules, index_day: np.ndarray) -> dict[str, np.ndarray]:
    """Return the mask of the patients who satisfy each rule on `index_day`, by the rule's step in the flow table."""
    windows = list_index_windows(timelines, rules, timelines.observation.find_known_start(index_day))
    return {window.step: window.contains(index_day) for window in windows}


def find_unmet_rules(timelines: Timelines, rules: CohortRules, day: np.ndarray) -> np.ndarray:
    """Return the status of each patient's first rule that fails on `day`, or the empty string."""
    statuses = np.full(len(day), "")
    for window in reversed(list_index_windows(timelines, rules, timelines.observation.find_known_start(day))):
        statuses = np.where(window.contains(day), statuses, window.status)
    return statuses


def _find_birthdays(birth_day: np.ndarray, age: int) -> np.ndarray:
    """Return the day on which each patient reaches `age`. In a common year, 29 February becomes 1 March."""
    birth_date = birth_day.astype("datetime64[D]")
    birth_month = birth_date.astype("datetime64[M]")
    return (birth_month + np.timedelta64(12 * age, "M") + (birth_date - birth_month)).astype(np.int64)
