"""Dates as int32 days since 1970, and their minimum and maximum by patient."""

from datetime import date

import numpy as np

MISSING_DAY = 2**30  # later than any real day, and small enough for int32 arithmetic


def to_day(value: date | str) -> int:
    return int(np.datetime64(value, "D").astype(int))


def to_date(day: int) -> date:
    return np.datetime64(int(day), "D").item()


def to_dates(days: np.ndarray) -> np.ndarray:
    """Return `days` as datetime64[D], with NaT for a missing day of either sign."""
    return np.where(np.abs(days) < MISSING_DAY, days.astype("datetime64[D]"), np.datetime64("NaT", "D"))


def find_first_days(patient: np.ndarray, day: np.ndarray, patient_count: int) -> np.ndarray:
    """Return each patient's earliest `day`, or MISSING_DAY."""
    days = np.full(patient_count, MISSING_DAY, np.int32)
    np.minimum.at(days, patient, day.astype(np.int32, copy=False))
    return days


def find_last_days(
    patient: np.ndarray, day: np.ndarray, patient_count: int, limit: int = MISSING_DAY - 1
) -> np.ndarray:
    """Return each patient's latest `day` up to `limit`, or -MISSING_DAY."""
    days = np.full(patient_count, -MISSING_DAY, np.int32)
    if day.max(initial=-MISSING_DAY) > limit:
        day = np.where(day > limit, -MISSING_DAY, day)
    np.maximum.at(days, patient, day.astype(np.int32, copy=False))
    return days


# Dates at or beyond these limits are a database's minimum and maximum, whatever the extract holds.
MIN_DAY, MAX_DAY = to_day("1800-01-01"), to_day("9000-01-01")
