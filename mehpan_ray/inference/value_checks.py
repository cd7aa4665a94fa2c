"""Compares the static features and measurements to score with a model's input profile."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import pandas as pd

from mehpan_ray.data.packed import Histories
from mehpan_ray.data.schema import AGE, MEASUREMENTS, SEX
from mehpan_ray.inference.mismatch import MIN_COVERAGE_RATIO, MIN_PATIENT_COUNT, Mismatch, is_coverage_low
from mehpan_ray.inference.profile import InputProfile, Quantiles, get_scale_key, get_value_key
from mehpan_ray.inference.values import find_present_values, round_value, split_entry, tabulate_values
from mehpan_ray.models.predictor import Predictor

MIN_ROUTINE_COVERAGE = 0.9  # of the study's patients, for a patient without the input to be marked
_REMEDIES = {AGE: "Add `birth_date` to `patients`.", SEX: "Add `sex` to `patients`."}


def find_value_mismatches(predictor: Predictor, profile: InputProfile, histories: Histories) -> list[Mismatch]:
    """`histories` are those of the patients who are compared with the study's."""
    values = tabulate_values(predictor.select_inputs(histories))
    summary = values.groupby("name")["value"].agg(["size", "median"])
    counts = summary["size"].to_dict()
    unit_mismatches = dict(_check_units(predictor, profile, values))
    mismatches = list(unit_mismatches.values())
    # The check of the whole table reports one that is empty.
    has_measurements = MEASUREMENTS.name in predictor.table_names and len(histories[MEASUREMENTS.name].code) > 0
    for name in _list_relied_on_values(profile):
        is_static = name in histories.static_features
        if is_static or (has_measurements and split_entry(name)[0] not in unit_mismatches):
            mismatches += _check_coverage(name, profile, counts.get(name, 0), len(histories), is_static=is_static)
    for name, patient_count, median in summary.itertuples():
        if name != SEX and name in profile.values and profile.relies_on(get_scale_key(name)):
            mismatches += _check_scale(name, profile, median, patient_count)
    return mismatches


def list_missing_values(profile: InputProfile, histories: Histories) -> np.ndarray:
    """Return, as text for each patient, the inputs that they lack although nearly all the study's patients had them."""
    names = [
        name
        for name in _list_relied_on_values(profile)
        if profile.coverage[get_value_key(name)] >= MIN_ROUTINE_COVERAGE
    ]
    texts = np.full(len(histories), "", object)
    if names:
        for name, is_present in zip(names, find_present_values(histories, names).T, strict=True):
            texts[~is_present] += f", {split_entry(name)[0]}"
    return np.array([text[2:] for text in texts.tolist()], object)


def _list_relied_on_values(profile: InputProfile) -> list[str]:
    return [
        name for name in profile.values if (key := get_value_key(name)) in profile.coverage and profile.relies_on(key)
    ]


def _check_coverage(
    name: str, profile: InputProfile, present_count: int, patient_count: int, *, is_static: bool
) -> Iterator[Mismatch]:
    expected = profile.coverage[get_value_key(name)]
    if is_coverage_low(present_count, patient_count, expected):
        code, unit = split_entry(name)
        remedy = _REMEDIES.get(name, f"Export it under the study's code{f', in {unit}' if unit else ''}.")
        yield Mismatch(
            f"{present_count:,} of {patient_count:,} patients have a value of {code}, against {expected:.0%} in the "
            f"study. {remedy}",
            is_conclusive=patient_count - present_count >= MIN_PATIENT_COUNT or (is_static and not present_count),
        )


def _check_units(predictor: Predictor, profile: InputProfile, values: pd.DataFrame) -> Iterator[tuple[str, Mismatch]]:
    """Yield each code that the model knows, but not in a unit that the extract has it in."""
    known_entries = defaultdict(list)
    for entry in predictor.known_codes_by_table.get(MEASUREMENTS.name, np.array([])).tolist():
        known_entries[split_entry(entry)[0]].append(entry)
    rows_by_name = {str(name): rows.to_numpy() for name, rows in values.groupby("name")["row"]}
    unknown_entries = defaultdict(list)
    for name in rows_by_name:
        if (code := split_entry(name)[0]) in known_entries and name not in known_entries[code]:
            unknown_entries[code].append(name)
    for code, entries in unknown_entries.items():
        keys = [get_value_key(entry) for entry in known_entries[code]]
        known_rows, unknown_rows = (
            {row for entry in group for row in rows_by_name.get(entry, ())} for group in (known_entries[code], entries)
        )
        patient_count = len(known_rows | unknown_rows)
        if len(known_rows) == patient_count or not any(map(profile.relies_on, keys)):
            continue
        is_measured = any(key in profile.reliance and profile.relies_on(key) for key in keys)
        actual, expected = (
            " or ".join(f"{split_entry(entry)[1] or 'no unit':.40}" for entry in group[:3])
            for group in (entries, known_entries[code])
        )
        message = (
            f"{patient_count - len(known_rows):,} of {patient_count:,} patients with {code} have it only in {actual}, "
            f"which the model cannot read. Convert it to the study's unit: {expected}."
        )
        yield code, Mismatch(message, is_measured and len(known_rows) < MIN_COVERAGE_RATIO * patient_count)


def _check_scale(name: str, profile: InputProfile, median: float, patient_count: int) -> Iterator[Mismatch]:
    expected: Quantiles = profile.values[name]
    is_conclusive = patient_count >= MIN_PATIENT_COUNT
    margin = 0 if is_conclusive else expected.p95 - expected.p05  # a few patients may all be atypical
    if expected.p05 - margin <= round_value(median) <= expected.p95 + margin:
        return
    code, unit = split_entry(name)
    remedy = "These patients are unlike the study's." if name == AGE else "Check its unit."
    yield Mismatch(
        f"The median of {code} is {'below' if median < expected.p05 else 'above'} the range of 90% of the study's "
        f"patients, {expected.p05:g} to {f'{expected.p95:g} {unit}'.strip()}. {remedy}",
        is_conclusive=is_conclusive and name != AGE and get_scale_key(name) in profile.reliance,
    )
