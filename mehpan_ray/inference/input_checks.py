"""Compares the histories to score with a model's input profile."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from mehpan_ray.data.packed import Histories
from mehpan_ray.data.schema import MEDICATIONS
from mehpan_ray.inference.mismatch import MIN_PATIENT_COUNT, Mismatch, is_coverage_low
from mehpan_ray.inference.profile import (
    HISTORY_DAYS,
    INACTIVE_DAYS,
    MEDICATION_PERIOD,
    InputProfile,
    get_code_key,
    get_kind_column,
    get_kind_key,
    measure_presence,
    measure_statistics,
)
from mehpan_ray.inference.value_checks import find_value_mismatches
from mehpan_ray.inference.values import MAX_SUMMARIZED_PATIENTS
from mehpan_ray.models.predictor import Predictor

MIN_EVENT_COUNT = 10  # fewer events may all have an empty cell by chance
MAX_MEDIAN_RATIO = 5


class _CoverageCheck(NamedTuple):
    key: str
    table: str
    description: str  # follows "3 of 60"
    remedy: str
    is_column: bool = False  # an empty column is an export error in any number of patients


class _RangeCheck(NamedTuple):
    key: str
    description: str
    remedy: str
    checks_low: bool = True
    checks_high: bool = False  # histories grow after the index date, so a long one is expected
    tolerance: float = 0


def check_inputs(predictor: Predictor, profile: InputProfile, histories: Histories, rows: np.ndarray) -> list[Mismatch]:
    """Compare the patients `rows`, or a sample of them under a fixed seed, with the study's."""
    sample = histories.select_patients(np.sort(np.random.default_rng(0).permutation(rows)[:MAX_SUMMARIZED_PATIENTS]))
    presence, statistics = measure_presence(predictor, sample), measure_statistics(sample)
    return [
        *find_mismatches(profile, predictor.schema.table_names, presence, statistics),
        *find_value_mismatches(predictor, profile, sample),
    ]


def find_mismatches(
    profile: InputProfile, tables: Sequence[str], presence: pd.DataFrame, statistics: pd.DataFrame
) -> list[Mismatch]:
    """`presence` and `statistics` are from `measure_presence` and `measure_statistics`, on the tables `tables`."""
    mismatches = [
        *(_check_coverage(check, profile, presence, statistics) for check in _generate_coverage_checks(tables)),
        *(_check_range(check, profile, statistics) for check in _generate_range_checks(tables)),
    ]
    return [mismatch for mismatch in mismatches if mismatch]


def _generate_coverage_checks(tables: Sequence[str]) -> Iterator[_CoverageCheck]:
    for table in tables:
        yield _CoverageCheck(
            table, table, f"patients have {table}", "Check that the table is complete, and has the same patient ids."
        )
        yield _CoverageCheck(
            get_kind_key(table),
            table,
            f"patients with {table} have a `{get_kind_column(table)}`",
            "Add the column, or name it under `columns:` in the study file.",
            is_column=True,
        )
        yield _CoverageCheck(
            get_code_key(table),
            table,
            f"patients with {table} have a code that the model knows",
            "Use the study's code system.",
        )
    yield _CoverageCheck(
        MEDICATION_PERIOD,
        MEDICATIONS.name,
        "patients with medications have a `period`",
        "Add the column or `stop`, or name it under `columns:`.",
        is_column=True,
    )


def _generate_range_checks(tables: Sequence[str]) -> Iterator[_RangeCheck]:
    for table in tables:
        yield _RangeCheck(table, f"number of {table}", "Check that the table is complete.")
    yield _RangeCheck(MEDICATION_PERIOD, "medication `period` in days", "Check its unit.", checks_high=True)
    yield _RangeCheck(
        HISTORY_DAYS, "length of history in days", "Export whole histories, with their dates.", tolerance=30
    )
    yield _RangeCheck(
        INACTIVE_DAYS,
        "number of days from the last record to --as-of",
        "Give an earlier --as-of, or a newer extract.",
        checks_low=False,
        checks_high=True,
        tolerance=90,
    )


def _check_coverage(
    check: _CoverageCheck, profile: InputProfile, presence: pd.DataFrame, statistics: pd.DataFrame
) -> Mismatch | None:
    if check.key not in profile.coverage or not profile.relies_on(check.key):
        return None
    expected = profile.coverage[check.key]
    patient_count = int(presence[check.key].count())
    present_count = int(presence[check.key].sum())
    if not is_coverage_low(present_count, patient_count, expected):
        return None
    if check.is_column:
        is_conclusive = statistics[check.table][presence[check.key] == 0].sum() >= MIN_EVENT_COUNT
    else:
        is_conclusive = patient_count - present_count >= MIN_PATIENT_COUNT
    return Mismatch(
        f"{present_count:,} of {patient_count:,} {check.description}, against {expected:.0%} in the study. "
        f"{check.remedy}",
        is_conclusive=bool(is_conclusive),
    )


def _check_range(check: _RangeCheck, profile: InputProfile, statistics: pd.DataFrame) -> Mismatch | None:
    if check.key not in profile.quantiles or not profile.relies_on(check.key):
        return None
    expected = profile.quantiles[check.key]
    values = statistics[check.key].dropna()
    if values.empty:
        return None
    low = min(expected.p05, expected.p50 / MAX_MEDIAN_RATIO, expected.p50 - check.tolerance)
    high = max(expected.p95, expected.p50 * MAX_MEDIAN_RATIO, expected.p50 + check.tolerance)
    if check.checks_low and values.median() < low:
        bound = f"below {low:,.4g}"
    elif check.checks_high and values.median() > high:
        bound = f"above {high:,.0f}"
    else:
        return None
    return Mismatch(
        f"The median {check.description} is {bound}, against {expected.p50:,g} in the study. {check.remedy}",
        is_conclusive=len(values) >= MIN_PATIENT_COUNT,
    )
