"""Detects a labels table whose index dates depend on the outcome."""

import numpy as np

from mehpan_ray.data.cohort.timelines import Timelines
from mehpan_ray.data.days import MISSING_DAY

MIN_CLASS_SIZE = 10
MAX_P_VALUE = 0.001
# Limits of the probability that a case's index date is later than a control's. Dating by onset makes the cases
# earlier. The upper limit is wider, since sicker patients have longer records under any dating.
MIN_AUROC, MAX_AUROC = 0.43, 0.7
MIN_COMMON_FRACTION = 0.02
MIN_SCHEDULED_FRACTION = 0.9


def find_outcome_dependence(timelines: Timelines, cases: np.ndarray, controls: np.ndarray) -> str | None:
    """Return the evidence that `label_day` depends on the outcome, or None. `cases` and `controls` are masks."""
    from scipy.stats import mannwhitneyu  # slow to import, and only needed with a labels table

    index_day = timelines.label_day.astype(np.int64)
    origins = {
        "calendar time": np.zeros_like(index_day),
        "time since the first record": timelines.first_record,
        "time since entry": timelines.onsets.entry,
    }
    differences = []
    for name, origin in origins.items():
        case_days, control_days = ((index_day - origin)[mask & (origin < MISSING_DAY)] for mask in (cases, controls))
        if min(len(case_days), len(control_days)) < MIN_CLASS_SIZE:
            continue
        statistic, p_value = mannwhitneyu(case_days, control_days, method="asymptotic")
        auroc = statistic / (len(case_days) * len(control_days))
        if p_value < MAX_P_VALUE and not MIN_AUROC <= auroc <= MAX_AUROC:
            direction = "earlier" if auroc < MIN_AUROC else "later"
            differences.append(f"the cases' index dates are {direction} than the controls' in {name}")
        elif _is_scheduled(case_days, control_days, cases.sum(), controls.sum()):
            return None  # one rule dated both classes, so any other difference is a property of the patients
    onset_day = np.minimum(timelines.onsets.day, timelines.observation.death)
    if _has_constant_lag((onset_day - index_day)[cases & (onset_day < MISSING_DAY)]):
        return "most cases' index dates precede their outcome by the same number of days"
    return differences[0] if differences else None


def _is_scheduled(case_days: np.ndarray, control_days: np.ndarray, case_count: int, control_count: int) -> bool:
    """Whether nearly all patients have one of a few values that are common in both classes."""
    classes = [(case_days, case_count), (control_days, control_count)]
    common_values = []
    for days, patient_count in classes:
        values, counts = np.unique(days, return_counts=True)
        common_values.append(values[counts >= max(2, MIN_COMMON_FRACTION * patient_count)])
    shared_values = np.intersect1d(common_values[0], common_values[1])
    return all(np.isin(days, shared_values).sum() >= MIN_SCHEDULED_FRACTION * count for days, count in classes)


def _has_constant_lag(lag_days: np.ndarray) -> bool:
    """Whether most of `lag_days` are equal. From 28 days they may differ by 3, as calendar months do."""
    lag_days = np.sort(lag_days)
    counts = np.searchsorted(lag_days, lag_days + 3 * (lag_days >= 28), side="right") - np.arange(len(lag_days))
    return len(lag_days) >= MIN_CLASS_SIZE and bool(2 * counts.max() > len(lag_days))
