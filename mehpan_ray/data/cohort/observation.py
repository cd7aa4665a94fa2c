"""When each patient was observed and died, and where the data ends."""

from dataclasses import dataclass, replace

import numpy as np

from mehpan_ray.data.cohort.definition import CohortRules
from mehpan_ray.data.days import MAX_DAY, MIN_DAY, MISSING_DAY, find_first_days, find_last_days, to_day
from mehpan_ray.data.schema import DAYS_PER_YEAR
from mehpan_ray.data.sources.placeholder_dates import MIN_PATIENT_COUNT, PatientDays, find_last_usual_day

MAX_POSTMORTEM_DAYS = 180  # claims and results still arrive for this long after a death
STRAY_MARGIN_DAYS = 31
MIN_ACTIVE_FRACTION = 0.25  # of the patients with the same far end date, for it to mean "still observed"


@dataclass(frozen=True, kw_only=True)
class Observation:
    """Unbroken periods, sorted by patient and start, with no two of a patient within the gap of each other."""

    patient: np.ndarray
    start: np.ndarray  # -MISSING_DAY if unknown
    end: np.ndarray
    death: np.ndarray  # by patient; MISSING_DAY if none
    first_day: np.ndarray  # by patient, of a record or a stated start; -MISSING_DAY if every start is stated
    data_end: int
    notes: tuple[str, ...] = ()

    def find_period(self, day: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the start and end of each patient's first period that ends after `day`.

        A patient with none gets MISSING_DAY and -MISSING_DAY.
        """
        rows = np.flatnonzero(self.end > day[self.patient])
        start, end = (find_first_days(self.patient[rows], days[rows], len(day)) for days in (self.start, self.end))
        return start, np.where(end < MISSING_DAY, end, -MISSING_DAY)

    def find_known_start(self, day: np.ndarray) -> np.ndarray:
        """Return the start of each patient's last period that starts by `day`, or MISSING_DAY.

        A period with no stated start is known only from the patient's first record.
        """
        rows = np.flatnonzero(self.start <= day[self.patient])
        start = np.maximum(find_last_days(self.patient[rows], self.start[rows], len(day)), self.first_day)
        return np.where(start > -MISSING_DAY, start, MISSING_DAY)


@dataclass(frozen=True, kw_only=True)
class PatientRows:
    """The rows of the `patients` view. A missing date is MISSING_DAY."""

    patient: np.ndarray
    start: np.ndarray
    end: np.ndarray
    death: np.ndarray


def build_observation(
    rows: PatientRows,
    records: list[PatientDays],
    *,
    patient_count: int,
    outlier_days: np.ndarray,
    history_years: int,
    rules: CohortRules,
) -> Observation:
    """`records` are all dated contacts, and `outlier_days` the placeholder dates that were removed from them."""
    last_record = find_last_records(records, patient_count)
    declared_end = to_day(rules.data_end) if rules.data_end else MIN_DAY
    first_record = find_first_records(records, patient_count)
    earliest_day = int(first_record.min()) - 10 * DAYS_PER_YEAR
    has_end = rows.end < MISSING_DAY
    precedes_records = (rows.end < first_record[rows.patient] - 10 * DAYS_PER_YEAR) & (rows.start >= rows.end)
    precedes_records &= first_record[rows.patient] < MISSING_DAY
    # An end that equals a record's placeholder date was computed from that record.
    is_unknown = has_end & ((rows.end < earliest_day) | precedes_records | np.isin(rows.end, outlier_days))
    latest_day = max(_find_latest_plausible_day(rows, int(last_record.max()), patient_count), declared_end)
    is_far = has_end & (rows.end > latest_day)
    is_open = _find_open_ends(rows, is_far & ~is_unknown, last_record)
    end = np.where(is_unknown | is_far, MISSING_DAY, rows.end)
    rows = replace(rows, start=np.where(rows.start > latest_day, MISSING_DAY, rows.start))

    last_seen = np.maximum(last_record, find_last_days(rows.patient, end, patient_count))
    usual_end = max(find_last_usual_day(last_seen, STRAY_MARGIN_DAYS), declared_end)
    if stray_count := np.count_nonzero(last_seen > usual_end):
        last_record = find_last_records(records, patient_count, usual_end)
        end = np.where(end > usual_end, MISSING_DAY, end)

    death_rows = _find_plausible_deaths(rows, end, last_record, (earliest_day, latest_day), rules.observation_gap_days)
    death = find_first_days(rows.patient[death_rows], rows.death[death_rows], patient_count)
    patient, start, end, is_open = _complete_periods(rows, end, is_open, last_record)
    has_start = start > -MISSING_DAY
    first_day = np.minimum(first_record, find_first_days(patient[has_start], start[has_start], patient_count))
    first_day = np.where(np.bincount(patient, ~has_start, patient_count) > 0, first_day, -MISSING_DAY)
    inferred_end = find_last_usual_day(find_last_days(patient, end, patient_count), 0)
    end = np.where(is_open, max(inferred_end, declared_end), end)
    if history_years:
        start = np.maximum(start, np.minimum(death, inferred_end)[patient] - round(365.25 * history_years))
    if rules.data_start:
        start = np.maximum(start, to_day(rules.data_start))

    remedy = "(with `cohort: {data_end: DATE}`, dates up to DATE count as written)"
    open_count = np.count_nonzero(is_open)
    replaced_count = np.count_nonzero(is_unknown | is_far) - open_count
    ignored_death_count = np.count_nonzero((rows.death < MISSING_DAY) & ~death_rows)
    notes = [
        (open_count, f"ends of observation are years after the last record, and mean the data's end {remedy}"),
        (replaced_count, f"ends of observation are years from all records, and mean the patient's last one {remedy}"),
        (stray_count, f"patients have a date far beyond all the others, which extends no follow-up {remedy}"),
        (ignored_death_count, "death dates are ignored, since they precede later records or are far from all records"),
    ]
    patient, start, end = _merge_periods(patient, start, end, rules.observation_gap_days)
    return Observation(
        patient=patient,
        start=start,
        end=end,
        death=death,
        first_day=first_day,
        data_end=declared_end if rules.data_end else inferred_end,
        notes=tuple(f"{count:,} {text}." for count, text in notes if count),
    )


def find_first_records(records: list[PatientDays], patient_count: int) -> np.ndarray:
    return np.min([find_first_days(patient, day, patient_count) for patient, day in records], axis=0)


def find_last_records(records: list[PatientDays], patient_count: int, limit: int = MISSING_DAY - 1) -> np.ndarray:
    return np.max([find_last_days(patient, day, patient_count, limit) for patient, day in records], axis=0)


def _find_latest_plausible_day(rows: PatientRows, last_record_day: int, patient_count: int) -> int:
    """Return the day after which an end of observation or a death is a placeholder."""
    if patient_count < MIN_PATIENT_COUNT:
        return last_record_day + 20 * DAYS_PER_YEAR
    # Deaths are records too: a cohort that was examined once is followed through a death registry.
    days = np.unique(np.append(rows.death[rows.death > last_record_day], [last_record_day, MISSING_DAY]))
    last_day = int(days[np.argmax(np.diff(days) > DAYS_PER_YEAR)])
    ends = rows.end[rows.end < MISSING_DAY]
    agreeing_count = np.count_nonzero((ends >= last_day - STRAY_MARGIN_DAYS) & (ends <= last_day + DAYS_PER_YEAR))
    return last_day + (1 if 10 * agreeing_count >= len(ends) else 3) * DAYS_PER_YEAR + 1


def _find_open_ends(rows: PatientRows, is_far: np.ndarray, last_record: np.ndarray) -> np.ndarray:
    """A far end means "still observed" if it is a database's maximum, or if its patients have recent records."""
    far_days, day_index = np.unique(rows.end[is_far], return_inverse=True)
    is_active = last_record[rows.patient[is_far]] >= find_last_usual_day(last_record, 0) - 2 * DAYS_PER_YEAR
    active_fraction = np.bincount(day_index, is_active) / np.bincount(day_index)
    return is_far & np.isin(rows.end, far_days[(far_days >= MAX_DAY) | (active_fraction >= MIN_ACTIVE_FRACTION)])


def _find_plausible_deaths(
    rows: PatientRows, end: np.ndarray, last_record: np.ndarray, day_range: tuple[int, int], gap_days: int
) -> np.ndarray:
    """A death long before the patient's last record is a placeholder, unless observation ends with it."""
    declared_end = find_last_days(rows.patient, end, len(last_record))[rows.patient].astype(np.int64)
    ends_observation = np.abs(declared_end - rows.death) <= gap_days
    is_last_event = last_record[rows.patient] <= rows.death + MAX_POSTMORTEM_DAYS
    return (rows.death >= day_range[0]) & (rows.death <= day_range[1]) & (is_last_event | ends_observation)


def _complete_periods(
    rows: PatientRows, end: np.ndarray, is_open: np.ndarray, last_record: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return patient, start, end and `is_open` with at least one period per patient. No unknown date closes a gap."""
    patient_count = len(last_record)
    has_start = (rows.start < MISSING_DAY) & (rows.start <= end)
    is_period = has_start | (end < MISSING_DAY) | is_open
    patient, end, is_open, has_start = (values[is_period] for values in (rows.patient, end, is_open, has_start))
    start = np.where(has_start, rows.start[is_period], -MISSING_DAY)
    is_latest = start >= find_last_days(patient, start, patient_count)[patient]
    end = np.where(end < MISSING_DAY, end, np.where(is_latest | is_open, last_record[patient], start))
    follows_dated_period = find_first_days(patient[has_start], end[has_start], patient_count)[patient] < end
    start = np.where(~has_start & follows_dated_period, end, start)
    others = np.flatnonzero(np.bincount(patient, minlength=patient_count) == 0)
    return (
        np.concatenate([patient, others]),
        np.concatenate([start, np.full(len(others), -MISSING_DAY)]),
        np.concatenate([end, last_record[others]]),
        np.concatenate([is_open, np.zeros(len(others), bool)]),
    )


def _merge_periods(
    patient: np.ndarray, start: np.ndarray, end: np.ndarray, gap_days: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Join each patient's periods that overlap, or that have at most `gap_days` unobserved days between them."""
    order = np.lexsort((start, patient))
    order = order[start[order] <= end[order]]
    patient, start, end = patient[order], start[order], end[order]
    offset = patient.astype(np.int64) << 32  # so that one running maximum serves all patients
    running_end = np.maximum.accumulate(offset + end)
    first_rows = np.flatnonzero(offset + start > np.append(-(2**32), running_end[:-1]) + gap_days + 1)
    return patient[first_rows], start[first_rows], np.maximum.reduceat(end, first_rows)
