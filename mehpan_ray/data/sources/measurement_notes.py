"""The ingestion report's notes on measurements. They name codes and counts, never a result, and change no input."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from enum import IntEnum
from itertools import compress

import numpy as np

from mehpan_ray.data.analytes import ANALYTES
from mehpan_ray.data.schema import UNIT_SEPARATOR

MAX_NAMES_SHOWN = 8
MAX_SAMPLE_ROWS = 1_000_000
# A series has two scales if two groups of its distinct values, each of this size and fraction, are this far apart.
MIN_SCALE_VALUE_COUNT = 10
MIN_SCALE_FRACTION = 0.02
MIN_SCALE_RATIO = 2.5


class Issue(IntEnum):
    TEXT = 1
    AMBIGUOUS_NUMBER = 2
    SENTINEL = 3
    IMPOSSIBLE = 4
    UNKNOWN_UNIT = 5
    INFERRED_UNIT = 6


_NO_VALUE = "count as taken, with no value"
_DESCRIPTIONS = {
    Issue.TEXT: f"are text, and {_NO_VALUE}",
    Issue.AMBIGUOUS_NUMBER: f"have two readings, as 1,234 has, and {_NO_VALUE} until the study file sets `decimal`",
    Issue.SENTINEL: f"are a sentinel such as 9999 or -1, and {_NO_VALUE}",
    Issue.IMPOSSIBLE: f"are outside the plausible range, and {_NO_VALUE}",
    Issue.UNKNOWN_UNIT: f"have no unit and a size that does not determine one, and {_NO_VALUE}",
    Issue.INFERRED_UNIT: "have no unit, and were given the only one that their size allows",
}


def describe_issues(counts_by_issue: Mapping[Issue, Counter[int]], entries: Sequence[str]) -> Iterator[str]:
    """`counts_by_issue` has row counts by index into `entries`."""
    for issue, counts in sorted(counts_by_issue.items()):
        ranked = sorted((-count, entries[index]) for index, count in counts.items())
        names = _join_names([f"{entry} ({-negated_count:,})" for negated_count, entry in ranked])
        yield f"{counts.total():,} measurements {_DESCRIPTIONS[issue]}: {names}."


def describe_scales(entries: Sequence[str], entry: np.ndarray, value: np.ndarray) -> Iterator[str]:
    """Name the codes that have several series, and the series with no unit that may hold two scales."""
    value_counts = np.zeros(len(entries), np.int64)
    for start in range(0, len(entry), MAX_SAMPLE_ROWS):
        block = slice(start, start + MAX_SAMPLE_ROWS)
        value_counts += np.bincount(entry[block], minlength=len(entries))
        value_counts -= np.bincount(entry[block][np.isnan(value[block])], minlength=len(entries))
    valued_entries = set(compress(entries, value_counts))
    units_by_code = defaultdict(list)
    for name in sorted(valued_entries):
        code, _, unit = name.partition(UNIT_SEPARATOR)
        units_by_code[code].append(unit or "no unit")
    if names := [f"{code} ({', '.join(units):.80})" for code, units in units_by_code.items() if len(units) > 1]:
        yield f"These measurements have a separate series for each unit with no conversion: {_join_names(names)}."

    step = 1 + len(entry) // MAX_SAMPLE_ROWS
    entry, value = entry[::step], value[::step]
    is_unitless = np.array([UNIT_SEPARATOR not in name for name in entries], bool)
    rows = np.flatnonzero(is_unitless[entry] & (value > 0))
    keys = np.unique(entry[rows].astype(np.int64) << 32 | value[rows].view(np.int32))  # positive floats order as bits
    groups = np.split(keys, np.flatnonzero(np.diff(keys >> 32)) + 1)
    mixed = {entries[group[0] >> 32] for group in groups if _has_two_scales(group.astype(np.int32).view(np.float32))}
    if names := sorted(mixed | (ANALYTES.keys() & valued_entries)):
        yield f"These measurements have no unit, and may mix two scales. Give them a `unit`: {_join_names(names)}."


def _has_two_scales(sorted_values: np.ndarray) -> bool:
    margin = max(MIN_SCALE_VALUE_COUNT, int(MIN_SCALE_FRACTION * len(sorted_values)))
    inner = sorted_values[margin - 1 : 1 - margin]
    return bool((inner[1:] > MIN_SCALE_RATIO * inner[:-1]).any())


def _join_names(names: Sequence[str]) -> str:
    other_count = len(names) - MAX_NAMES_SHOWN
    return ", ".join(name[:160] for name in names[:MAX_NAMES_SHOWN]) + (
        f" and {other_count:,} more" if other_count > 0 else ""
    )
