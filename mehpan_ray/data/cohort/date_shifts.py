"""Relates dates that were shifted for each patient, for de-identification, to the real calendar."""

import re
from dataclasses import dataclass
from datetime import date

import numpy as np

from mehpan_ray.data.days import MISSING_DAY, find_first_days, to_day
from mehpan_ray.data.sources.placeholder_dates import find_last_usual_day
from mehpan_ray.data.sources.views import DictionaryColumn, View
from mehpan_ray.data.study import Study
from mehpan_ray.data.study_fields import MAX_YEAR, MIN_YEAR
from mehpan_ray.errors import UserError

UNKNOWN_SHIFT_ERROR = (
    "The dates are shifted for each patient by an unknown amount, so the data's end cannot be located in a patient's "
    "record, and late entrants would be kept only as cases. Give `patients` the columns anchor_year and "
    "anchor_year_group, set `date_shift_days` to the largest shift (0 if all patients have the same one), supply a "
    "labels table, or set `cohort: {design: case_control}`."
)


@dataclass(frozen=True, kw_only=True)
class DateShift:
    """An offset is a patient's recorded day minus the real day."""

    data_end: int | None = None  # on the real calendar; None if the offsets have no known bound
    min_offset: np.ndarray | int = 0  # -MISSING_DAY for a patient with no anchor
    estimated_offset: np.ndarray | None = None  # None without anchors; -MISSING_DAY for a patient with none

    def estimate_real_days(self, day: np.ndarray) -> np.ndarray:
        """Return each patient's `day` on the real calendar, or MISSING_DAY where there is no estimate."""
        if self.estimated_offset is None:
            return np.full_like(day, MISSING_DAY)
        return np.where(self.estimated_offset > -MISSING_DAY, day.astype(np.int64) - self.estimated_offset, MISSING_DAY)


def find_date_shift(
    patients: View, patient: np.ndarray, last_record: np.ndarray, recorded_data_end: int, study: Study
) -> DateShift | None:
    """Return None if dates are comparable between patients. `patient` has the patient of each row of `patients`."""
    shift_days = study.date_shift_days
    declared_end = study.cohort.data_end
    if shift_days == 0:
        return None
    if isinstance(shift_days, int):  # the latest recorded date may itself be `shift_days` too late
        data_end = to_day(declared_end) if declared_end else recorded_data_end - shift_days
        return DateShift(data_end=data_end, min_offset=-shift_days)
    if anchored_shift := _read_anchors(patients, patient, len(last_record), declared_end):
        return anchored_shift
    is_in_future = np.median(last_record[last_record > -MISSING_DAY]) > to_day(date.today())
    return DateShift() if shift_days == "unknown" or is_in_future else None


def _read_anchors(
    patients: View, patient: np.ndarray, patient_count: int, declared_end: date | None
) -> DateShift | None:
    """A patient's recorded `anchor_year` is one of the real years of `anchor_year_group`."""
    if len(patients.texts["anchor_year_group"].values) == 1:  # only the empty text
        return None
    anchor, _, earliest, latest = (
        find_first_days(patient, days, patient_count).astype(np.int64)
        for column in ("anchor_year", "anchor_year_group")
        for days in _parse_year_ranges(patients.texts[column], column)
    )
    has_anchor = (anchor < MISSING_DAY) & (latest < MISSING_DAY)
    if not has_anchor.any():
        raise UserError("patients: anchor_year_group needs anchor_year, the shifted year that lies in that group.")
    if declared_end and declared_end > date.today():
        raise UserError(f"With anchor_year_group, data_end is a real date, not a shifted one; got {declared_end}.")
    return DateShift(
        data_end=to_day(declared_end) if declared_end else find_last_usual_day(latest[has_anchor], 0),
        min_offset=np.where(has_anchor, anchor - latest, -MISSING_DAY),
        estimated_offset=np.where(has_anchor, anchor - (earliest + latest) // 2, -MISSING_DAY),
    )


def _parse_year_ranges(texts: DictionaryColumn, column: str) -> np.ndarray:
    """Return [2, rows]: the last day of each row's first and last year; MISSING_DAY for an empty cell."""
    days = [[MISSING_DAY, MISSING_DAY]]
    for text in texts.values.to_pylist()[1:]:
        match = re.fullmatch(r"\s*(\d{4})(?:\s*-\s*(\d{4}))?\s*", text)
        first_year, last_year = map(int, match.groups(match[1])) if match else (0, 0)
        if not MIN_YEAR <= first_year <= last_year <= MAX_YEAR:
            raise UserError(f"patients: each {column} must be a year, or a range of years such as 2008 - 2010.")
        days.append([to_day(date(year, 12, 31)) for year in (first_year, last_year)])
    return np.array(days)[texts.index].T
