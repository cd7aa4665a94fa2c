"""What a row showed on the index date: an export also holds what was added to it later."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from mehpan_ray.data.codes.systems import normalize_codes
from mehpan_ray.data.cohort.packing import EventRows
from mehpan_ray.data.days import MAX_DAY, MISSING_DAY
from mehpan_ray.data.schema import DAYS_PER_YEAR
from mehpan_ray.data.sources.ingestion_report import IngestionReport
from mehpan_ray.data.sources.views import View
from mehpan_ray.data.study import Study

MAX_STAY_DAYS = DAYS_PER_YEAR  # a later `discharge_date` is a placeholder, or the end of long-term care
LATE_RESULT = "result date over a year after the date"
MAX_SUPPLY_DAYS = 100  # a longer period is not one dispensing, so its end was recorded when the drug was stopped
# The smallest patient counts, and fractions of the cohort, at which a period of 0 or less is ambiguous.
MIN_AMBIGUOUS_COUNT = 10
MIN_ZERO_PERIOD_FRACTION = 0.05
MIN_LATER_STOP_FRACTION = 0.01
# Of the extract's patients. That no one stops a rarer drug would itself reveal the future of its few patients.
MIN_SINGLE_DOSE_FRACTION = 0.1


def find_late_results(view: View) -> np.ndarray:
    """Return the mask of the measurements whose `result_date` is too late for a delay, as that of a pending one is."""
    result_day = view.numbers["result_date"]
    if result_day.min(initial=MISSING_DAY) == MISSING_DAY:
        return np.broadcast_to(False, len(result_day))
    return (result_day < MISSING_DAY) & (result_day > view.numbers["date"] + MAX_STAY_DAYS)


def compute_delay_days(view: View, study: Study, column: str = "discharge_date") -> np.ndarray | None:
    """Return the days from each row's `date` to its date in `column`, or None if no row has a delay."""
    known_day = view.numbers.get(column)
    if known_day is None or not study.truncates_inputs or known_day.min(initial=MISSING_DAY) == MISSING_DAY:
        return None
    delay_days = known_day - view.numbers["date"]
    is_valid = (delay_days > 0) & (delay_days <= MAX_STAY_DAYS)
    return np.where(is_valid, delay_days, 0).astype(np.int16) if is_valid.any() else None


def mark_ongoing_drugs(
    day: np.ndarray, period: np.ndarray, stop: np.ndarray, study: Study
) -> tuple[np.ndarray, np.ndarray]:
    """Return `period` and `stop`, with NaN and MAX_DAY for a drug whose end is empty or a placeholder.

    A period of 0 for those would tell them from the drugs that stop after the index date. A table that records no
    ends at all is unchanged. A `period` of -inf is an empty cell in a column that exists.
    """
    has_ends = not np.isnan(period).all() or stop.min(initial=MISSING_DAY) < MISSING_DAY
    if not has_ends:
        return period, stop
    is_empty = period < -DAYS_PER_YEAR if study.truncates_inputs else np.isneginf(period)
    if is_empty.any():
        period = np.where(is_empty, np.float32("nan"), period)
    if study.truncates_inputs and (has_no_period := np.isnan(period)).any():
        stop = np.where(has_no_period & ((stop == MISSING_DAY) | (stop < day - DAYS_PER_YEAR)), np.int32(MAX_DAY), stop)
    return period, stop


def infer_zero_period(
    rows: EventRows, cohort_mask: np.ndarray, index_day: np.ndarray, study: Study, ingestion_report: IngestionReport
) -> Study:
    """Return `study`, with `zero_period: ongoing` if it is unset and a period of 0 or less may mean "not stopped".

    Under that meaning, a period that is truncated at the index date identifies a drug that was stopped after it.
    The values cannot tell that meaning from a single dose, but `ongoing` reveals the future under neither.
    A frequent drug that has no other period in the extract, such as a vaccine, is added to `single_dose_codes`.
    """
    if study.zero_period or not study.truncates_inputs or rows.period is None or rows.stop is None:
        return study
    is_zero = _find_zero_periods(rows.day, rows.period, rows.stop)
    has_no_period = np.isnan(rows.period)
    is_ongoing = has_no_period & (rows.stop >= MAX_DAY)
    if np.count_nonzero(is_ongoing) >= np.count_nonzero(is_zero):  # the export has another form for "not stopped"
        return study

    def count_patients(row_mask: np.ndarray) -> int:
        patient = rows.patient[row_mask]
        return len(np.unique(patient[cohort_mask[patient] & (rows.day[row_mask] <= index_day[patient])]))

    period = np.where(has_no_period, (rows.stop - rows.day).astype(np.float32), rows.period)
    is_long_term = (period > MAX_SUPPLY_DAYS) & ~is_ongoing
    zero_count = count_patients(is_zero)
    later_stop_count = count_patients(is_long_term & (period > index_day[rows.patient] - rows.day))
    patient_count = np.count_nonzero(cohort_mask)
    if (
        min(zero_count, later_stop_count) < MIN_AMBIGUOUS_COUNT
        or zero_count < MIN_ZERO_PERIOD_FRACTION * patient_count
        or later_stop_count < MIN_LATER_STOP_FRACTION * patient_count
    ):
        return study
    is_single_dose = np.bincount(rows.code[~is_zero], minlength=len(rows.vocabulary)) == 0
    is_candidate = is_single_dose[rows.code]
    patient_code_keys = np.unique(rows.patient[is_candidate].astype(np.int64) << 32 | rows.code[is_candidate])
    patients_by_code = np.bincount(patient_code_keys & 0xFFFFFFFF, minlength=len(rows.vocabulary))
    is_single_dose &= patients_by_code >= max(MIN_AMBIGUOUS_COUNT, MIN_SINGLE_DOSE_FRACTION * len(cohort_mask))
    single_dose_codes = sorted({*study.single_dose_codes, *rows.vocabulary[is_single_dose].tolist()})
    study = study.model_copy(update={"zero_period": "ongoing", "single_dose_codes": single_dose_codes})
    if row_count := np.count_nonzero(_find_ongoing_zero_periods(rows, is_zero, study)):
        ingestion_report.notes.append(
            f"{row_count:,} medication rows have a period of 0 or less, or stop when they start. That may mean 'not "
            "stopped', and would then reveal which drugs stop after the index date, so they count as still being "
            "taken. If they are single doses, add `zero_period: same_day` to the study file."
        )
    return study


def apply_zero_period(rows: EventRows, study: Study, ingestion_report: IngestionReport) -> EventRows:
    """Return `rows` with each period of 0 or less read as `study.zero_period` says."""
    if rows.period is None or rows.stop is None:
        return rows
    if study.zero_period == "ongoing":
        is_ongoing = _find_ongoing_zero_periods(rows, _find_zero_periods(rows.day, rows.period, rows.stop), study)
        period = np.where(is_ongoing, np.float32("nan"), rows.period)
        return replace(rows, period=period, stop=np.where(is_ongoing, np.int32(MAX_DAY), rows.stop))
    if count := np.count_nonzero((rows.period < 0) | (np.isnan(rows.period) & (rows.stop < rows.day))):
        ingestion_report.notes.append(
            f"{count:,} medication rows have a negative period or stop before they start; their period is 0."
        )
    return rows


def _find_ongoing_zero_periods(rows: EventRows, is_zero: np.ndarray, study: Study) -> np.ndarray:
    codes = set(normalize_codes(pa.array(study.single_dose_codes, pa.string())).to_pylist())
    return is_zero & np.array([code not in codes for code in rows.vocabulary], bool)[rows.code]


def _find_zero_periods(day: np.ndarray, period: np.ndarray, stop: np.ndarray) -> np.ndarray:
    return (period <= 0) | (np.isnan(period) & (stop <= day))
