"""Finds the record dates that stand for "unknown", or are mistyped, by their distance from the other records."""

from collections.abc import Sequence
from datetime import date

import numpy as np

from mehpan_ray.data.cohort.definition import CohortRules
from mehpan_ray.data.days import MAX_DAY, MIN_DAY, MISSING_DAY, find_first_days, find_last_days, to_day
from mehpan_ray.data.schema import DAYS_PER_YEAR

MIN_PATIENT_COUNT = 10  # below it, an extract does not show which dates are usual
MAX_GAP_DAYS = 50 * DAYS_PER_YEAR  # between consecutive record dates of any extract
MAX_CLOSING_GAP_DAYS = 5 * DAYS_PER_YEAR
DENSE_DAY_COUNT = 100  # distinct record dates in a year of routine care
BIRTH_TOLERANCE_DAYS = 366  # a birth date may be known only to the year

PatientDays = tuple[np.ndarray, np.ndarray]  # each row's patient and day


def remove_placeholder_days(
    tables: Sequence[PatientDays], birth: np.ndarray, rules: CohortRules
) -> tuple[list[np.ndarray], np.ndarray]:
    """Return each table's days with MISSING_DAY for every placeholder, and the distinct days that were outliers."""
    tables = [(patient, _mask_days(day, (day <= MIN_DAY) | (day >= MAX_DAY))) for patient, day in tables]
    days, row_counts = _count_rows_by_day([day for _, day in tables])
    outlier_days = days[:0]
    if len(days):
        # A placeholder may have more rows than any real date, so a day's weight grows less than its row count.
        cumulative_weights = np.cumsum(row_counts**0.75 * np.where(_is_year_boundary(days), 0.5, 1))
        median_day = int(days[np.searchsorted(cumulative_weights, cumulative_weights[-1] / 2)])
        is_early = _find_early_outliers(days, row_counts, median_day)
        is_late = _find_late_outliers(days, row_counts, median_day, len(birth))
        is_early &= days < to_day(rules.data_start or date.max)
        is_late &= days > to_day(rules.data_end or date.min)
        outlier_days = days[is_early | is_late]
        if len(outlier_days):
            tables = _mask_outlier_days(tables, outlier_days, len(birth), is_shifted=median_day > to_day(date.today()))
    return _mask_days_before_birth(tables, birth), outlier_days


def find_last_usual_day(last_days: np.ndarray, min_margin_days: int) -> int:
    """Return the latest of the patients' `last_days`, without a few that lie far beyond the spread of the others."""
    descending = np.sort(last_days[last_days > -MISSING_DAY])[::-1].astype(np.int64)
    if len(descending) < MIN_PATIENT_COUNT:
        return int(descending.max(initial=MIN_DAY))
    max_outlier_count = max(1, min(3, len(descending) // 20), len(descending) // 100)
    reference_day = descending[max_outlier_count]
    spread_days = reference_day - descending[min(max(5 * max_outlier_count, 11), len(descending) - 1)]
    return int(descending[descending <= reference_day + max(min_margin_days, 10 * spread_days)][0])


def _find_early_outliers(days: np.ndarray, row_counts: np.ndarray, median_day: int) -> np.ndarray:
    """Old onset dates are real, so an early day must precede a long gap, or be an isolated epoch such as 1970-01-01."""
    gap_starts = days[:-1][(np.diff(days) > MAX_GAP_DAYS) & (days[:-1] < median_day)]
    cumulative_counts = np.append(0, np.cumsum(row_counts))
    window_start, window_end = (np.searchsorted(days, days + years * DAYS_PER_YEAR) for years in (-5, 5))
    neighbor_counts = cumulative_counts[window_end] - cumulative_counts[window_start] - row_counts
    is_epoch = (days < median_day - 25 * DAYS_PER_YEAR) & _is_year_boundary(days) & (row_counts > neighbor_counts)
    return is_epoch | (days <= gap_starts.max(initial=MIN_DAY))


def _find_late_outliers(days: np.ndarray, row_counts: np.ndarray, median_day: int, patient_count: int) -> np.ndarray:
    """Mark every day from the first one that follows an implausible gap, or that lies in the future."""
    today = to_day(date.today())
    index = np.arange(len(days))
    gap_days = np.diff(days, prepend=days[0])
    later_day_counts = len(days) - index
    later_row_counts = np.cumsum(row_counts[::-1])[::-1]
    is_sparse_tail = 10 * later_day_counts < len(days)
    is_cutoff = gap_days > MAX_GAP_DAYS
    if median_day <= today:  # else the dates were shifted for de-identification
        is_cutoff |= (days > today) & ((gap_days > DAYS_PER_YEAR) | (is_sparse_tail & (days > today + DAYS_PER_YEAR)))
    if patient_count >= MIN_PATIENT_COUNT:
        is_minority = (2 * later_row_counts < patient_count) & (later_day_counts < DENSE_DAY_COUNT)
        is_cutoff |= (gap_days > 10 * DAYS_PER_YEAR) & is_minority
    follows_dense_year = index - np.searchsorted(days, days - gap_days - DAYS_PER_YEAR) >= DENSE_DAY_COUNT
    is_isolated = np.searchsorted(days, days + DAYS_PER_YEAR) - index <= 3
    # A study's closing examination, or a registry's last contact, gives many patients one late but real date.
    is_closing_visit = (4 * row_counts >= patient_count) & (gap_days <= MAX_CLOSING_GAP_DAYS) & (days <= today)
    is_cutoff |= (gap_days > DAYS_PER_YEAR // 2) & follows_dense_year & is_isolated & is_sparse_tail & ~is_closing_visit
    return np.logical_or.accumulate(is_cutoff & (days > median_day))


def _mask_outlier_days(
    tables: Sequence[PatientDays], outlier_days: np.ndarray, patient_count: int, *, is_shifted: bool
) -> list[PatientDays]:
    """Mask `outlier_days`, but not for a patient whose whole record plausibly lies in another period."""
    masks = [np.isin(day, outlier_days, kind="table") for _, day in tables]
    has_usual_day = np.zeros(patient_count, bool)
    for (patient, day), mask in zip(tables, masks, strict=True):
        has_usual_day[patient[~mask & (day < MISSING_DAY)]] = True
    outliers = [(patient[mask], day[mask]) for (patient, day), mask in zip(tables, masks, strict=True)]
    outlier_patient, outlier_day = map(np.concatenate, zip(*outliers, strict=True))
    first_day = find_first_days(outlier_patient, outlier_day, patient_count)
    last_day = find_last_days(outlier_patient, outlier_day, patient_count)
    today = to_day(date.today())
    is_exempt = ~has_usual_day & (first_day > today if is_shifted else (first_day < last_day) & (last_day <= today))
    return [
        (patient, _mask_days(day, mask & ~is_exempt[patient]))
        for (patient, day), mask in zip(tables, masks, strict=True)
    ]


def _mask_days_before_birth(tables: Sequence[PatientDays], birth: np.ndarray) -> list[np.ndarray]:
    """Where most of a patient's rows precede `birth`, the birth date is the placeholder, and no row is masked."""
    earliest_day = np.where(birth < MISSING_DAY, birth - BIRTH_TOLERANCE_DAYS, MIN_DAY).astype(np.int32)
    masks = [day < earliest_day[patient] for patient, day in tables]
    if not any(mask.any() for mask in masks):
        return [day for _, day in tables]
    balance = np.zeros(len(birth))
    for (patient, day), mask in zip(tables, masks, strict=True):
        balance += np.bincount(patient, np.where(mask, -1, day < MISSING_DAY), len(birth))
    return [_mask_days(day, mask & (balance >= 0)[patient]) for (patient, day), mask in zip(tables, masks, strict=True)]


def _mask_days(day: np.ndarray, mask: np.ndarray) -> np.ndarray:
    return np.where(mask, np.int32(MISSING_DAY), day) if mask.any() else day


def _count_rows_by_day(columns: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted distinct days of `columns`, without MISSING_DAY, and the row count of each."""
    counts = np.zeros(MAX_DAY - MIN_DAY + 1, np.int64)
    for day in columns:
        for start in range(0, len(day), 2**20):  # bincount copies its input to int64
            block_counts = np.bincount(np.minimum(day[start : start + 2**20], MAX_DAY) - MIN_DAY)
            counts[: len(block_counts)] += block_counts
    indices = np.flatnonzero(counts[:-1])
    return indices + MIN_DAY, counts[indices]


def _is_year_boundary(days: np.ndarray) -> np.ndarray:
    """Whether each of `days` is 30 December, 31 December or 1 January, where software starts counting days."""
    shifted = (days + 2).astype("datetime64[D]")
    return (shifted - shifted.astype("datetime64[Y]")).astype(int) <= 2
