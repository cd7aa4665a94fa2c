"""Builds each patient's history from unordered rows: up to the index date, sorted, deduplicated and truncated."""

import hashlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import joblib
import numpy as np
import pyarrow as pa

from mehpan_ray.data.days import MISSING_DAY
from mehpan_ray.data.packed import Events, compute_diagnosis_durations, compute_medication_durations
from mehpan_ray.data.sources.ingestion_report import DUPLICATE, USED, IngestionReport

# Patients are packed in blocks whose rows fit the CPU cache. Within a block, an event is one 63-bit sort key,
# patient | day | item, where the item is the rank of the event's code | kind | period or value.
PATIENT_BITS, DAY_BITS, ITEM_BITS = 10, 22, 31
KIND_BITS, PERIOD_BITS = 3, 32
MAX_DAYS_BEFORE_INDEX = 2**DAY_BITS - 1
MAX_THREAD_COUNT = 8


@dataclass(frozen=True, kw_only=True)
class EventRows:
    patient: np.ndarray
    day: np.ndarray  # since 1970
    code: np.ndarray  # an index into `vocabulary`
    kind: np.ndarray
    vocabulary: np.ndarray  # sorted
    period: np.ndarray | None = None  # medications only; NaN if not given
    stop: np.ndarray | None = None  # medications only; MISSING_DAY if not given
    truncates_period: bool = True  # at the index date; a period computed from `stop` always ends there
    value: np.ndarray | None = None  # measurements only
    delay_days: np.ndarray | None = None  # from `day` until the row was known; None if 0 for every row

    @property
    def known_day(self) -> np.ndarray:
        return self.day if self.delay_days is None else self.day + self.delay_days

    def select_rows(self, row_mask: np.ndarray) -> "EventRows":
        columns: dict[str, Any] = {
            name: select_rows(column, row_mask)
            for name, column in vars(self).items()
            if name != "vocabulary" and isinstance(column, np.ndarray)
        }
        return replace(self, **columns)


def select_rows(column: np.ndarray, row_mask: np.ndarray) -> np.ndarray:
    """Return `column[row_mask]`; a broadcast column stays one."""
    return column[: np.count_nonzero(row_mask)] if column.strides == (0,) else column[row_mask]


def pack_events(
    rows: EventRows,
    cohort_mask: np.ndarray,
    index_day: np.ndarray,
    *,
    max_events: int,
    gap_days: int = 0,
    table: str,
    ingestion_report: IngestionReport,
) -> Events:
    """Return the newest `max_events` events up to `index_day - gap_days` of each patient in `cohort_mask`.

    Of measurements, the newest of every series are kept first, then the second newest, and so on.
    """
    block_count = (len(cohort_mask) + 2**PATIENT_BITS - 1) >> PATIENT_BITS
    block = (rows.patient >> PATIENT_BITS).astype(np.min_scalar_type(block_count))
    order = np.argsort(block, kind="stable")
    bounds = np.searchsorted(block[order], np.arange(block_count + 1, dtype=block.dtype))

    def pack_block(indices: np.ndarray) -> dict[str, np.ndarray]:
        return _pack_block(rows, indices, cohort_mask, index_day, max_events, gap_days)

    with ThreadPoolExecutor(min(joblib.cpu_count(), MAX_THREAD_COUNT)) as executor:
        blocks = list(executor.map(pack_block, np.split(order, bounds[1:-1])))
    del order
    # Each column is removed from the blocks as it is concatenated, which bounds peak memory.
    columns = {name: np.concatenate([packed.pop(name) for packed in blocks]) for name in list(blocks[0])}

    statuses = (
        "patient not in the cohort",
        "after the index date" + (f", or within {gap_days} days of it" if gap_days else ""),
        DUPLICATE,
        f"older than the newest {max_events}" + ("" if rows.value is None else ", which the series share"),
        USED,
    )
    for status, row_count in zip(statuses, columns["status_counts"].reshape(block_count, -1).sum(axis=0), strict=True):
        ingestion_report.add_rows(table, status, row_count)
    lengths = columns["lengths"][: len(cohort_mask)][cohort_mask]
    ingestion_report.truncated_counts[table] = int(np.count_nonzero(lengths > max_events))
    offsets = np.concatenate([[0], np.cumsum(np.minimum(lengths, max_events))])
    is_used = np.zeros(len(rows.vocabulary), bool)
    is_used[columns["code"]] = True
    return Events(
        offsets=offsets,
        code=(np.cumsum(is_used, dtype=np.int32) - 1)[columns["code"]],
        kind=columns["kind"],
        days=columns["days"],
        duration=compute_diagnosis_durations(offsets, columns["days"]) if rows.period is None else columns["duration"],
        vocabulary=rows.vocabulary[is_used].astype(str),
        value=columns.get("value"),
    )


def _pack_block(
    rows: EventRows, indices: np.ndarray, cohort_mask: np.ndarray, index_day: np.ndarray, max_events: int, gap_days: int
) -> dict[str, np.ndarray]:
    patient = rows.patient[indices]
    days = index_day[patient] - rows.day[indices]
    is_in_cohort = cohort_mask[patient]
    is_input = is_in_cohort & (days >= gap_days)
    indices, patient, days = (values[is_input] for values in (indices, patient, days))

    item = (rows.code[indices].astype(np.int64) << KIND_BITS | rows.kind[indices]) << PERIOD_BITS
    if rows.period is not None and rows.stop is not None:
        period, stop = rows.period[indices], rows.stop[indices]
        if (has_no_period := np.isnan(period)).any():  # a stop after the index date is not known on it
            period = np.where(has_no_period, np.minimum(stop - rows.day[indices], days) * (stop < MISSING_DAY), period)
        if rows.truncates_period:
            period = np.minimum(period, days)
        item |= np.where(period > 0, period, 0).astype(np.float32).view(np.int32)  # such floats order as their bits
    if rows.value is not None:
        item |= _flip_negative_floats((rows.value[indices] + np.float32(0)).view(np.int32)).view(np.uint32) ^ 2**31
        items, item_rank = np.unique(item, return_inverse=True)  # nearly all differ, so hashing would not help
    else:
        encoded = pa.array(item).dictionary_encode()
        items, ranks = np.unique(encoded.dictionary.to_numpy(), return_inverse=True)
        item_rank = ranks[encoded.indices.to_numpy()]

    block_patient = (patient & 2**PATIENT_BITS - 1).astype(np.int64)
    ascending_day = MAX_DAYS_BEFORE_INDEX - np.minimum(days, MAX_DAYS_BEFORE_INDEX)
    keys = (block_patient << DAY_BITS | ascending_day) << ITEM_BITS | item_rank
    keys.sort()
    keys = keys[np.diff(keys, prepend=-1) > 0]
    block_patient = keys >> DAY_BITS + ITEM_BITS
    lengths = np.bincount(block_patient, minlength=2**PATIENT_BITS)
    item_code = items >> KIND_BITS + PERIOD_BITS
    item_value = _flip_negative_floats((items ^ 2**31).astype(np.int32)).view(np.float32)
    if lengths.max() <= max_events:
        newest_keys = keys
    elif rows.value is None:
        newest_keys = keys[np.cumsum(lengths)[block_patient] - np.arange(len(keys)) <= max_events]
    else:  # a row without a value must not displace its series' last value, so such rows are a series of their own
        item_series = item_code << 1 | np.isnan(item_value)
        is_kept = lengths[block_patient] <= max_events
        is_kept[~is_kept] = _find_newest_of_series(
            block_patient[~is_kept], item_series[keys[~is_kept] & 2**ITEM_BITS - 1], max_events
        )
        newest_keys = keys[is_kept]

    item_index = newest_keys & 2**ITEM_BITS - 1
    remaining_counts = [
        len(is_input),
        int(np.count_nonzero(is_in_cohort)),
        len(indices),
        len(keys),
        len(newest_keys),
        0,
    ]
    columns = {
        "status_counts": -np.diff(remaining_counts),
        "lengths": lengths,
        "days": (MAX_DAYS_BEFORE_INDEX - (newest_keys >> ITEM_BITS & MAX_DAYS_BEFORE_INDEX)).astype(np.int32),
        "code": item_code.astype(rows.code.dtype)[item_index],
        "kind": (items >> PERIOD_BITS & 2**KIND_BITS - 1).astype(np.uint8)[item_index],
    }
    if rows.period is not None:
        columns["duration"] = compute_medication_durations(items.astype(np.int32).view(np.float32))[item_index]
    if rows.value is not None:
        columns["value"] = item_value[item_index]
    return columns


def _flip_negative_floats(bits: np.ndarray) -> np.ndarray:
    """Map the int32 `bits` of floats to integers in the floats' order. The map is its own inverse."""
    return bits ^ (bits >> 31 & np.int32(2**31 - 1))


def _find_newest_of_series(patient: np.ndarray, series: np.ndarray, max_events: int) -> np.ndarray:
    """Return the mask of each patient's `max_events` rows of lowest recency rank within a series.

    The rows are ordered by patient and date. Among equal ranks, the newer row is kept.
    """
    count = len(patient)
    patient, series, row = patient[::-1], series[::-1], np.arange(count)

    def rank_rows(group: np.ndarray, priority: np.ndarray) -> np.ndarray:
        """Return each row's rank within its `group`, by `priority` and then by row."""
        order = np.argsort(group * (priority.max(initial=0) + 1) + priority, kind="stable")
        is_first = np.diff(group[order], prepend=-1) != 0
        ranks = np.empty(count, np.int64)
        ranks[order] = row - np.maximum.accumulate(row * is_first)
        return ranks

    series_rank = rank_rows(patient << 32 | series, np.zeros(count, np.int64))
    return rank_rows(patient, series_rank)[::-1] < max_events


def compute_fingerprint(arrays: Iterable[np.ndarray]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(f"{array.dtype}{array.shape}".encode())
        digest.update(np.ascontiguousarray(array).view(np.uint8).data)
    return digest.hexdigest()
