"""Reads the measurements view into rows whose values are comparable within each vocabulary entry."""

from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
import pyarrow as pa

from mehpan_ray.data.cohort.packing import EventRows
from mehpan_ray.data.schema import MEASUREMENTS
from mehpan_ray.data.sources.ingestion_report import NO_CODE, READ, IngestionReport
from mehpan_ray.data.sources.known_dates import LATE_RESULT, compute_delay_days, find_late_results
from mehpan_ray.data.sources.measurement_notes import Issue, describe_issues, describe_scales
from mehpan_ray.data.sources.measurement_series import (
    Series,
    find_sentinels,
    find_series,
    normalize_measurement_code,
    split_unit,
)
from mehpan_ray.data.sources.patient_ids import remove_number_format
from mehpan_ray.data.sources.result_texts import EXACT, parse_results
from mehpan_ray.data.sources.view_reader import ViewReader
from mehpan_ray.data.sources.views import View
from mehpan_ray.data.study import Study

BLOCK_ROWS = 2**20


class _Encoder:
    """Encodes blocks of rows. Each distinct text, and each distinct pair of code and unit, is interpreted once."""

    def __init__(self, view: View, study: Study) -> None:
        self._view = view
        codes_and_units = [split_unit(code) for code in remove_number_format(view.texts["code"].values)[0].to_pylist()]
        codes_and_units.append(("dbp", ""))  # of the rows that are split from a pair
        self._codes = [normalize_measurement_code(code) for code, _ in codes_and_units]
        self._code_units = [unit for _, unit in codes_and_units]
        self.entries: dict[str, int] = {}
        self.issue_counts: dict[Issue, Counter[int]] = defaultdict(Counter)  # issue -> entry index -> row count
        self._series_by_key: dict[int, Series] = {}
        sample = view.numbers["value"][:: 1 + len(view) // BLOCK_ROWS]
        results = parse_results(
            view.texts["value_text"].values.to_pylist(), study.decimal, has_points=bool((sample % 1 > 0).any())
        )
        self._units = view.texts["unit"].values.to_pylist()
        text_units = sorted({result.scale or result.unit for result in results} - {""})
        unit_indices = {unit: index for index, unit in enumerate(text_units, len(self._units))}
        self._units += text_units
        self._text_unit = np.array([unit_indices.get(result.scale or result.unit, 0) for result in results])
        with np.errstate(over="ignore"):
            self._text_value = np.array([result.value for result in results], np.float32)
        self._text_kind = np.array([result.kind for result in results], np.uint8)
        self._second_value = np.array([result.second_value for result in results], np.float32)
        self._is_ambiguous = np.array([result.is_ambiguous for result in results])
        self._is_systolic = np.array([code == "sbp" for code in self._codes])
        operators = view.texts["operator"].values.to_pylist()
        self._operator_kind = np.array(
            [result.kind for result in parse_results([f"{o}1" for o in operators], ".")], "u1"
        )

    def find_diastolic_rows(self) -> np.ndarray:
        """Return the indices of the blood pressures that are written as 120/80."""
        is_pair = ~np.isnan(self._second_value)
        rows = np.flatnonzero(is_pair[self._view.texts["value_text"].index] if is_pair.any() else [])
        return rows[self._is_systolic[self._view.texts["code"].index[rows]]]

    def encode_rows(self, rows: slice | np.ndarray, *, is_diastolic: bool = False) -> tuple[np.ndarray, ...]:
        """Return the entry index, kind and value of `rows`."""
        code, unit, text, operator = (
            self._view.texts[column].index[rows] for column in ("code", "unit", "value_text", "operator")
        )
        value = self._view.numbers["value"][rows].copy()
        kind = self._operator_kind.take(operator)
        key = np.full(len(code), len(self._codes) - 1, np.int64) if is_diastolic else code.astype(np.int64)
        key <<= 32
        key |= unit
        text_rows = np.flatnonzero((text > 0) & np.isnan(value))
        text = text[text_rows]
        is_other_pair = ~np.isnan(self._second_value[text]) & ~self._is_systolic[code[text_rows]]
        text_value = (self._second_value if is_diastolic else self._text_value)[text]
        value[text_rows] = np.where(is_other_pair, np.nan, text_value)
        kind[text_rows] = np.maximum(kind[text_rows], self._text_kind[text])
        key[text_rows] += np.where(self._text_unit[text] > 0, self._text_unit[text] - unit[text_rows], 0)

        encoded = pa.array(key).dictionary_encode()
        series_index = encoded.indices.to_numpy().astype(np.intp)
        series = [self._get_series(key) for key in encoded.dictionary.to_pylist()]
        entry = np.array([self.entries.setdefault(s.entry, len(self.entries)) for s in series], np.int32)[series_index]
        converted, issue = _convert_values(value, series, series_index)
        text_issue = np.where(self._is_ambiguous[text], Issue.AMBIGUOUS_NUMBER, Issue.TEXT)
        issue[text_rows] = np.where(np.isnan(value[text_rows]), text_issue, issue[text_rows])
        issue_rows = np.flatnonzero(issue)
        keys, counts = np.unique(entry[issue_rows].astype(np.int64) << 8 | issue[issue_rows], return_counts=True)
        for issue_key, count in zip(keys.tolist(), counts.tolist(), strict=True):
            self.issue_counts[Issue(issue_key & 0xFF)][issue_key >> 8] += count
        kind[np.isnan(converted)] = EXACT
        return entry, kind, converted

    def _get_series(self, key: int) -> Series:
        if key not in self._series_by_key:
            code, unit = key >> 32, key & 0xFFFFFFFF
            self._series_by_key[key] = find_series(self._codes[code], self._units[unit] or self._code_units[code])
        return self._series_by_key[key]


def _convert_values(value: np.ndarray, series: list[Series], series_index: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each value in the unit of its series, NaN where it is not usable, and each row's `Issue` or 0."""
    scale, offset, minimum, maximum, is_signed = np.array(
        [(item.scale, item.offset, item.minimum, item.maximum, item.is_signed) for item in series]
    ).T.copy()
    converted = scale.take(series_index)
    converted *= value
    if offset.any():
        converted += offset.take(series_index)
    issue = np.zeros(len(value), np.uint8)
    for index, item in enumerate(series):
        if item.unit_ranges:
            rows = np.flatnonzero((series_index == index) & ~np.isnan(value))
            converted[rows] = np.nan
            issue[rows] = Issue.UNKNOWN_UNIT
            for low, high, conversion in item.unit_ranges:
                selected = rows[(value[rows] >= low) & (value[rows] <= high)]
                converted[selected] = value[selected].astype(np.float64) * conversion.scale + conversion.offset
                issue[selected] = Issue.INFERRED_UNIT
    with np.errstate(over="ignore"):
        converted = converted.astype(np.float32)
    minimum, maximum = (limit.astype(np.float32).take(series_index) for limit in (minimum, maximum))
    impossible_rows = np.flatnonzero((converted < minimum) | (converted > maximum))
    rows = np.flatnonzero((value <= -1) | (value >= 999))
    sentinel_rows = rows[find_sentinels(value[rows]) | ((value[rows] == -1) & (is_signed[series_index[rows]] == 0))]
    for rows, row_issue in ((impossible_rows, Issue.IMPOSSIBLE), (sentinel_rows, Issue.SENTINEL)):
        converted[rows] = np.nan
        issue[rows] = row_issue
    return converted, issue


def read_measurements(view: View, reader: ViewReader, study: Study, ingestion_report: IngestionReport) -> EventRows:
    has_no_code = np.array([not code.strip() for code in view.texts["code"].values.to_pylist()])
    exclusions = {NO_CODE: has_no_code[view.texts["code"].index], LATE_RESULT: find_late_results(view)}
    patient = reader.filter_rows(view, exclusions)
    encoder = _Encoder(view, study)
    diastolic_rows = encoder.find_diastolic_rows()
    row_count = len(view) + len(diastolic_rows)
    entry, kind, value = np.empty(row_count, np.int32), np.empty(row_count, np.uint8), np.empty(row_count, np.float32)
    for start in range(0, len(view), BLOCK_ROWS):
        block = slice(start, min(start + BLOCK_ROWS, len(view)))
        entry[block], kind[block], value[block] = encoder.encode_rows(block)
    rows = EventRows(
        patient=patient,
        day=view.numbers["date"],
        delay_days=compute_delay_days(view, study, "result_date"),
        code=entry,
        kind=kind,
        value=value,
        vocabulary=np.array([], object),
    )
    if len(diastolic_rows):
        block = slice(len(view), None)
        entry[block], kind[block], value[block] = encoder.encode_rows(diastolic_rows, is_diastolic=True)
        rows = replace(
            rows,
            patient=np.append(patient, patient[diastolic_rows]),
            day=np.append(rows.day, rows.day[diastolic_rows]),
            delay_days=None if rows.delay_days is None else np.append(rows.delay_days, rows.delay_days[diastolic_rows]),
        )
        ingestion_report.add_rows(MEASUREMENTS.name, READ, len(diastolic_rows))
        ingestion_report.notes.append(f"{len(diastolic_rows):,} blood pressures were split into rows of sbp and dbp.")
    entries = list(encoder.entries)
    ingestion_report.notes += describe_issues(encoder.issue_counts, entries)
    ingestion_report.notes += describe_scales(entries, entry, value)
    vocabulary, ranks = np.unique(np.array(entries, object), return_inverse=True)
    return replace(rows, code=ranks.astype(np.min_scalar_type(len(entries)))[entry], vocabulary=vocabulary)
