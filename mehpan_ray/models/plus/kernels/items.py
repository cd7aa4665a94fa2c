"""Aggregating a history into items: one for each distinct code, newest first, with features of its events."""

from typing import NamedTuple

import numpy as np

from mehpan_ray.data.schema import DAYS_PER_YEAR
from mehpan_ray.kernels.simd import compile_kernel

# The columns of an item's features. Those from COUNT up to FIRST_KIND are log(1 + value).
ONE = 0
LAST_DATE = 1  # four columns: exponentially decayed, at each of _DECAY_DAYS
FIRST_DATE = 5  # decayed
END_PROXIMITY = 6  # to the end of the history, in events
COUNT, DECAYED_COUNT, MONTH_COUNT, YEAR_COUNT, PRIOR_YEAR_COUNT = range(7, 12)
SUPPLY, DECAYED_SUPPLY, YEAR_SUPPLY = range(12, 15)  # in months
YEARS_SINCE_FIRST = 15
MONTHS_SPANNED = 16  # from the first date to the last
FIRST_KIND = 17  # five columns: whether any event has that kind or type
ITEM_FEATURE_COUNT = 22

_DAYS_PER_MONTH = 30
_MAX_MONTH = 63
_DECAY_DAYS = 45, 180, 720, 2880
DECAY_TABLE = np.exp(-np.arange(20_000)[:, None] / _DECAY_DAYS).astype(np.float32)  # [day, rate]


class EventArrays(NamedTuple):
    """One table's `Events`, in a form that Numba accepts."""

    offsets: np.ndarray
    code: np.ndarray
    kind: np.ndarray
    days: np.ndarray
    duration: np.ndarray
    code_class: np.ndarray  # int32 [code]: the index of each code's class


class Items(NamedTuple):
    offsets: np.ndarray  # [patient + 1]
    code: np.ndarray  # [item]
    days: np.ndarray  # [item], since its last event
    features: np.ndarray  # float32 [item, ITEM_FEATURE_COUNT]
    months: np.ndarray  # uint64 [item]: bit i is set if it was recorded or in supply i months ago; bit 63 if earlier
    event_item: np.ndarray  # [event]: the index of each event's item


def get_item_patients(items: Items) -> np.ndarray:
    return np.repeat(np.arange(len(items.offsets) - 1), np.diff(items.offsets))


@compile_kernel
def _aggregate_events(
    events: EventArrays, rows: np.ndarray, has_supply: bool, decay: np.ndarray, event_count: int
) -> Items:
    offsets, code, kind, days, duration, code_class = events
    items = Items(
        np.zeros(len(rows) + 1, np.int64),
        np.empty(event_count, np.int32),
        np.empty(event_count, np.int32),
        np.zeros((event_count, ITEM_FEATURE_COUNT), np.float32),
        np.zeros(event_count, np.uint64),
        np.empty(event_count, np.int32),
    )
    features = items.features
    latest_item = np.full(len(code_class), -1, np.int32)  # by code
    count = 0
    event_offset = 0
    for patient, row in enumerate(rows):
        for t in range(offsets[row + 1] - 1, offsets[row] - 1, -1):
            item = latest_item[code[t]]
            day = min(days[t], len(decay) - 1)
            if item < items.offsets[patient]:
                item = latest_item[code[t]] = count
                items.code[item] = code[t]
                items.days[item] = days[t]
                features[item, ONE] = 1
                for rate in range(len(_DECAY_DAYS)):
                    features[item, LAST_DATE + rate] = decay[day, rate]
                features[item, END_PROXIMITY] = 1 / (1 + (offsets[row + 1] - 1 - t) / 8)
                count += 1
            items.event_item[event_offset + t - offsets[row]] = item
            features[item, FIRST_DATE] = decay[day, 2]
            features[item, FIRST_KIND + kind[t]] = 1
            features[item, YEARS_SINCE_FIRST] = day / DAYS_PER_YEAR
            features[item, MONTHS_SPANNED] = (days[t] - items.days[item]) / _DAYS_PER_MONTH
            features[item, COUNT] += 1
            features[item, DECAYED_COUNT] += decay[day, 2] ** 2
            features[item, MONTH_COUNT] += day <= _DAYS_PER_MONTH
            features[item, YEAR_COUNT] += day <= DAYS_PER_YEAR
            features[item, PRIOR_YEAR_COUNT] += DAYS_PER_YEAR < day <= 2 * DAYS_PER_YEAR
            last_day = day
            if has_supply:
                months = (np.exp(duration[t]) - np.float32(1)) / np.float32(_DAYS_PER_MONTH)
                last_day = max(day - max(int(months * _DAYS_PER_MONTH - 0.5), 0), 0)
                features[item, SUPPLY] += months
                features[item, DECAYED_SUPPLY] += months * decay[day, 2] ** 2
                supply_end = max(day / _DAYS_PER_MONTH - months, 0)
                features[item, YEAR_SUPPLY] += max(min(day, DAYS_PER_YEAR) / _DAYS_PER_MONTH - supply_end, 0)
            oldest_month = np.uint64(min(day // _DAYS_PER_MONTH, _MAX_MONTH))
            newest_month = np.uint64(min(last_day // _DAYS_PER_MONTH, _MAX_MONTH))
            items.months[item] |= (np.uint64(2) << oldest_month) - (np.uint64(1) << newest_month)
        items.offsets[patient + 1] = count
        event_offset += offsets[row + 1] - offsets[row]
    return Items(
        items.offsets, items.code[:count], items.days[:count], features[:count], items.months[:count], items.event_item
    )


def build_items(events: EventArrays, rows: np.ndarray, *, has_supply: bool) -> Items:
    """`has_supply` means that `events.duration` is log(1 + a medication's period)."""
    event_count = (events.offsets[rows + 1] - events.offsets[rows]).sum()
    items = _aggregate_events(events, rows, has_supply, DECAY_TABLE, event_count)
    items.features[:, COUNT:FIRST_KIND] = np.log1p(items.features[:, COUNT:FIRST_KIND].copy())
    return items
