"""The features of one event: its date, its position among the events of its code and class, and its neighbors.

Every feature is between 0 and about 1. A gap in days is encoded as a proximity: 1 for no gap, and 0 for no event.
"""

import numpy as np

from mehpan_ray.data.schema import ACUTE_KINDS, DAYS_PER_YEAR
from mehpan_ray.kernels.simd import LANES, compile_inline, compile_kernel, load, store
from mehpan_ray.models.plus.kernels.items import DECAY_TABLE, EventArrays
from mehpan_ray.models.plus.kernels.rules import NO_EVENT_DAYS

# The columns of an event's features.
ONE = 0
DECAYED_DATE = 1  # three columns
IN_YEAR, IN_TWO_YEARS, ACUTE, EMERGENCY, PERIOD, IN_SUPPLY = range(4, 10)
BY_CODE = 10  # the first of the group columns, among the events of the same code
BY_CLASS = 19  # likewise, among those of the same class
SWITCH, HISTORY_FRACTION, DAY_FRACTION, END_PROXIMITY = range(28, 32)
BY_DAY = 32  # the first of the day columns
EVENT_FEATURE_COUNT = 48

# The group columns, relative to BY_CODE or BY_CLASS.
IS_FIRST, IS_LAST, GROUP_FRACTION, PREVIOUS, NEXT, LAPSE_AFTER, LAPSE_BEFORE, YEAR_SUPPLY, SPAN = range(9)

# The day columns, relative to BY_DAY.
BEFORE = 0  # five columns: the proximity of the nearest earlier day with each marker
AFTER = 5  # likewise, of the nearest later day
EVENT_COUNT = 10  # one column for each table
HAS_NEW_DIAGNOSIS, HAS_NEW_DRUG, HAS_ACUTE_VISIT, DRUGS_IN_SUPPLY = range(12, 16)

ROUTINE_VISIT, ACUTE_VISIT, NEW_DIAGNOSIS, FILL, NEW_DRUG = range(5)  # the markers that a day can have
_MARKER_COUNT = 5
_HALF_PROXIMITY_DAYS = np.float32(45)
_INPATIENT_KIND, _EMERGENCY_KIND = ACUTE_KINDS  # among medications: injection and infusion


@compile_inline
def _compute_proximity(days: int) -> np.float32:
    return _HALF_PROXIMITY_DAYS / (_HALF_PROXIMITY_DAYS + np.float32(days))


@compile_inline
def _write_group_features(
    groups: np.ndarray, days: np.ndarray, period: np.ndarray, out: np.ndarray, offset: int, scratch: np.ndarray
) -> None:
    """Write the group columns of one patient's events, from column `offset`. A lapse is a time with no supply."""
    last_index, count, first_day, supply_end = scratch[0], scratch[1], scratch[2], scratch[3]
    one = np.float32(1)
    for group in groups:
        count[group] = 0
    for t, group in enumerate(groups):
        day = days[t]
        if count[group]:
            previous = last_index[group]
            out[t, offset + PREVIOUS] = out[previous, offset + NEXT] = _compute_proximity(days[previous] - day)
            lapse = one - _compute_proximity(max(supply_end[group] - day, 0))
            out[t, offset + LAPSE_BEFORE] = out[previous, offset + LAPSE_AFTER] = lapse
        else:
            out[t, offset + IS_FIRST] = 1
            first_day[group] = supply_end[group] = day
        added_days = min(day, supply_end[group], DAYS_PER_YEAR) - max(day - period[t], 0)
        out[t, offset + YEAR_SUPPLY] = max(added_days, 0) * (1 / 60)
        last_index[group] = t
        count[group] += 1
        supply_end[group] = min(supply_end[group], day - period[t])
    for t, group in enumerate(groups):
        out[t, offset + GROUP_FRACTION] = one / np.float32(count[group])
        out[t, offset + SPAN] = one - _compute_proximity((first_day[group] - days[last_index[group]]) // 4)
        if last_index[group] == t:
            out[t, offset + IS_LAST] = 1
            out[t, offset + LAPSE_AFTER] = one - _compute_proximity(max(supply_end[group], 0))


@compile_inline
def _merge_days(first: np.ndarray, second: np.ndarray, dates: np.ndarray, date_index: np.ndarray) -> int:
    """Write the distinct days, oldest first, to `dates`, and each event's index in it. Return their number."""
    i = k = count = 0
    while i < len(first) or k < len(second):
        dates[count] = day = max(first[i] if i < len(first) else -1, second[k] if k < len(second) else -1)
        while i < len(first) and first[i] == day:
            date_index[0, i] = count
            i += 1
        while k < len(second) and second[k] == day:
            date_index[1, k] = count
            k += 1
        count += 1
    return count


@compile_inline
def _complete_day_features(dates: np.ndarray, markers: np.ndarray, day_features: np.ndarray) -> None:
    """Write the columns that depend on `markers`, and map the counts into [0, 1)."""
    for marker in range(_MARKER_COUNT):
        before = NO_EVENT_DAYS
        after = 0 if marker == ROUTINE_VISIT else -NO_EVENT_DAYS  # the index date counts as a routine visit
        for early in range(len(dates)):
            late = len(dates) - 1 - early
            day_features[early, BEFORE + marker] = _compute_proximity(before - dates[early])
            day_features[late, AFTER + marker] = _compute_proximity(dates[late] - after)
            before = dates[early] if markers[early, marker] else before
            after = dates[late] if markers[late, marker] else after
    for index in range(len(dates)):
        day_features[index, HAS_NEW_DIAGNOSIS] = markers[index, NEW_DIAGNOSIS]
        day_features[index, HAS_NEW_DRUG] = markers[index, NEW_DRUG]
        day_features[index, HAS_ACUTE_VISIT] = markers[index, ACUTE_VISIT]
        for j in (EVENT_COUNT, EVENT_COUNT + 1, DRUGS_IN_SUPPLY):
            day_features[index, j] /= day_features[index, j] + np.float32(3)


@compile_kernel
def compute_event_features(
    tables: tuple[EventArrays, EventArrays], rows: np.ndarray, out: tuple[np.ndarray, np.ndarray]
) -> None:
    """Fill each table's zeroed [event, EVENT_FEATURE_COUNT] in `out` with the events of `rows`, in order."""
    diagnoses, medications = tables
    max_length = 0
    for row in rows:
        diagnosis_count = diagnoses.offsets[row + 1] - diagnoses.offsets[row]
        max_length = max(max_length, diagnosis_count + medications.offsets[row + 1] - medications.offsets[row])
    scratch = np.empty((4, max(len(diagnoses.code_class), len(medications.code_class))), np.int32)
    date_index = np.empty((2, max_length), np.int32)
    dates, period, classes = np.empty((3, max_length), np.int32)
    day_features = np.empty((max_length, EVENT_FEATURE_COUNT - BY_DAY), np.float32)
    markers = np.empty((max_length, _MARKER_COUNT), np.bool_)
    output_offsets = np.zeros(2, np.int64)
    for row in rows:
        spans = (
            slice(diagnoses.offsets[row], diagnoses.offsets[row + 1]),
            slice(medications.offsets[row], medications.offsets[row + 1]),
        )
        date_count = _merge_days(diagnoses.days[spans[0]], medications.days[spans[1]], dates, date_index)
        day_features[:date_count] = 0
        markers[:date_count] = False
        for is_drug in range(2):
            table = tables[is_drug]
            span = spans[is_drug]
            code, kind, days, duration = table.code[span], table.kind[span], table.days[span], table.duration[span]
            features = out[is_drug][output_offsets[is_drug] : output_offsets[is_drug] + len(code)]
            for t in range(len(code)):
                period[t] = np.exp(duration[t]) - 0.5 if is_drug else 0
                classes[t] = table.code_class[code[t]]
            _write_group_features(code, days, period, features, BY_CODE, scratch)
            _write_group_features(classes[: len(code)], days, period, features, BY_CLASS, scratch)
            history_fraction = 3 / np.sqrt(len(code) + 4)
            first_uncounted_date = scratch[0]  # by code, so that overlapping fills of one drug count once
            for t in range(len(code)):
                first_uncounted_date[code[t]] = 0
            for t in range(len(code)):
                index = date_index[is_drug, t]
                is_acute = (kind[t] == _INPATIENT_KIND) | (kind[t] == _EMERGENCY_KIND)
                is_new = features[t, BY_CODE + IS_FIRST] > 0
                features[t, ONE] = 1
                for rate in range(IN_YEAR - DECAYED_DATE):
                    features[t, DECAYED_DATE + rate] = DECAY_TABLE[min(days[t], len(DECAY_TABLE) - 1), rate]
                features[t, IN_YEAR] = days[t] <= DAYS_PER_YEAR
                features[t, IN_TWO_YEARS] = days[t] <= 2 * DAYS_PER_YEAR
                features[t, ACUTE] = is_acute
                features[t, EMERGENCY] = kind[t] == _EMERGENCY_KIND
                features[t, PERIOD] = is_drug * duration[t] * (1 / 3)
                features[t, IN_SUPPLY] = period[t] > days[t]
                features[t, SWITCH] = is_new * features[t, BY_CLASS + PREVIOUS]
                features[t, HISTORY_FRACTION] = history_fraction
                features[t, END_PROXIMITY] = np.float32(8) / np.float32(7 + len(code) - t)
                day_features[index, EVENT_COUNT + is_drug] += 1
                markers[index, FILL if is_drug else ACUTE_VISIT if is_acute else ROUTINE_VISIT] = True
                markers[index, NEW_DRUG if is_drug else NEW_DIAGNOSIS] |= is_new
                index = max(index, first_uncounted_date[code[t]])
                while is_drug and index < date_count and dates[index] > days[t] - period[t]:
                    day_features[index, DRUGS_IN_SUPPLY] += 1
                    index += 1
                first_uncounted_date[code[t]] = index
        _complete_day_features(dates[:date_count], markers, day_features)
        for is_drug in range(2):
            length = spans[is_drug].stop - spans[is_drug].start
            for t in range(length):
                index = date_index[is_drug, t]
                event = output_offsets[is_drug] + t
                out[is_drug][event, DAY_FRACTION] = (1 / day_features[index, EVENT_COUNT + is_drug] - 1) / 3
                for j in range(0, EVENT_FEATURE_COUNT - BY_DAY, LANES):
                    store(out[is_drug], event, BY_DAY + j, load(day_features, index, j))
            output_offsets[is_drug] += length
