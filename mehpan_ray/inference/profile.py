"""A model's input profile: the distribution of each input in its study, and its scores' sensitivity to each."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import logit

from mehpan_ray.data.packed import Events, Histories
from mehpan_ray.data.schema import DAYS_PER_YEAR, DIAGNOSES, MEASUREMENTS, MEDICATIONS, SEX
from mehpan_ray.data.study import Study
from mehpan_ray.evaluation.privacy import MIN_CELL_SIZE
from mehpan_ray.inference.baseline_codes import find_baseline_codes, match_entry_tokens
from mehpan_ray.inference.saved_models import THREAD_COUNT
from mehpan_ray.inference.unknown_codes import count_by_patient, count_unknown_events
from mehpan_ray.inference.values import find_typical_values, round_value, sample_patients, tabulate_values
from mehpan_ray.models.explanation import replace_inputs
from mehpan_ray.models.predictor import Predictor

# The stored keys of inputs. The others are a table's name and the results of the `get_*_key` functions.
MEDICATION_PERIOD = "medications.period"
HISTORY_DAYS = "history_days"
INACTIVE_DAYS = "inactive_days"
MIN_RELIANCE = 0.02  # in log odds; an input with less effect on the scores is not checked
_ABLATION_PATIENT_COUNT = 500
_MAX_ABLATED_VALUES = 40  # the most common ones; a mismatch in any other numeric input is only a warning
_SCALE_ERROR = 10  # the factor by which a numeric input is changed, as in a wrong unit
_QUANTILE_LEVELS = [0.05, 0.5, 0.95, 0.99]
_MIN_PROBABILITY = 1e-6


@dataclass(frozen=True)
class Quantiles:
    """The 5th, 50th, 95th and 99th percentiles of a statistic over patients."""

    p05: float
    p50: float
    p95: float
    p99: float


@dataclass(frozen=True, kw_only=True)
class InputProfile:
    """The keys name inputs, as `medications` or `medications.type`. An input that is not listed is not checked."""

    coverage: dict[str, float]  # the fraction of patients who have the input
    quantiles: dict[str, Quantiles]
    reliance: dict[str, float]  # the mean absolute change in log odds when the input is ablated; empty if unmeasured
    baseline_codes: dict[str, list[str]]  # by table: the codes that explanations leave out
    values: dict[str, Quantiles] = field(default_factory=dict)  # by static feature or measurement, most common first
    typical_values: dict[str, float] = field(default_factory=dict)  # those that explanations compare with

    def relies_on(self, key: str) -> bool:
        return self.reliance.get(key, MIN_RELIANCE) >= MIN_RELIANCE

    def to_bytes(self) -> bytes:
        return json.dumps(asdict(self), indent=1).encode()

    @classmethod
    def from_bytes(cls, data: bytes) -> "InputProfile":
        record = json.loads(data)
        for key in record.keys() & {"quantiles", "values"}:
            record[key] = {name: Quantiles(**values) for name, values in record[key].items()}
        return cls(**record)


def get_kind_column(table: str) -> str:
    """Return the extract's name for `Events.kind` in `table`."""
    return "type" if table == MEDICATIONS.name else "kind"


def get_kind_key(table: str) -> str:
    return f"{table}.{get_kind_column(table)}"


def get_code_key(table: str) -> str:
    return f"{table}.code"


def get_value_key(name: str) -> str:
    """Return the key of having a value of the static feature or measurement `name`."""
    return f"value:{name}"


def get_scale_key(name: str) -> str:
    return f"scale:{name}"


def build_profile(
    predictor: Predictor, histories: Histories, held_out_rows: np.ndarray, saved_study: dict[str, Any]
) -> InputProfile:
    """The vocabulary holds the training patients' codes, so code coverage is measured on `held_out_rows` alone."""
    presence = measure_presence(predictor, histories)
    for key in map(get_code_key, predictor.table_names):
        presence[key] = presence[key].iloc[held_out_rows]
    inputs = predictor.select_inputs(histories)
    sample = sample_patients(inputs)
    groups = tabulate_values(sample).groupby("name")["value"]
    counts = groups.size().sort_values(ascending=False, kind="stable")
    names = counts.index[counts >= MIN_CELL_SIZE].tolist()
    common_names = list(
        dict.fromkeys([*filter(names.__contains__, sample.static_features), *names[:_MAX_ABLATED_VALUES]])
    )
    quantiles = groups.quantile(np.array(_QUANTILE_LEVELS))
    profile = _summarize_inputs(
        presence,
        measure_statistics(histories),
        _measure_reliance(predictor, histories, common_names),
        find_baseline_codes(histories, saved_study),
    )
    return replace(
        profile,
        coverage=profile.coverage
        | {get_value_key(name): round(counts[name] / len(sample), 4) for name in common_names},
        values={name: Quantiles(*map(round_value, quantiles[name])) for name in names},
        typical_values=find_typical_values(inputs),
    )


def build_profile_from_counts(
    predictor: Predictor, event_counts: pd.DataFrame, saved_study: dict[str, Any]
) -> InputProfile:
    """`event_counts` has one row per patient and one column per table."""
    known_codes = predictor.known_codes_by_table
    counts = event_counts[list(known_codes)]
    tokens = known_codes.get(DIAGNOSES.name, np.array([], str))
    entry = Study().apply_saved_settings(saved_study).cohort.entry
    baseline_codes = {DIAGNOSES.name: tokens[match_entry_tokens(tokens, DIAGNOSES.name, entry)].tolist()}
    return _summarize_inputs((counts > 0).astype(float), counts.where(counts > 0), {}, baseline_codes)


def measure_presence(predictor: Predictor, histories: Histories) -> pd.DataFrame:
    """Return 1 where a patient has an input of `predictor` and 0 where not; NaN for the columns of an empty table."""
    presence = {}
    for table, unknown_counts in count_unknown_events(predictor, histories).items():
        events = histories[table]
        has_events = events.lengths > 0
        presence[table] = has_events
        if table != MEASUREMENTS.name:  # its kind is part of the value
            presence[get_kind_key(table)] = np.where(has_events, count_by_patient(events, events.kind > 0) > 0, np.nan)
        presence[get_code_key(table)] = np.where(has_events, unknown_counts < events.lengths, np.nan)
        if table == MEDICATIONS.name:
            # A period is truncated at the scoring date, so it is 0 for every medication of that day.
            has_earlier_events = count_by_patient(events, events.days > 0) > 0
            has_period = count_by_patient(events, events.duration > 0) > 0
            presence[MEDICATION_PERIOD] = np.where(has_earlier_events, has_period, np.nan)
    return pd.DataFrame(presence, pd.RangeIndex(len(histories)), dtype=float)


def measure_statistics(histories: Histories) -> pd.DataFrame:
    """Return each patient's event counts and typical period, and days since the first and last event; NaN if none."""
    first_days, last_days = np.full((2, len(histories)), np.nan)
    statistics = {}
    for table, events in histories.events_by_table.items():
        has_events = events.lengths > 0
        statistics[table] = np.where(has_events, events.lengths, np.nan)
        first_days[has_events] = np.fmax(first_days[has_events], events.days[events.offsets[:-1][has_events]])
        last_days[has_events] = np.fmin(last_days[has_events], events.days[events.offsets[1:][has_events] - 1])
        if table == MEDICATIONS.name:
            statistics[MEDICATION_PERIOD] = _compute_typical_periods(events)
    return pd.DataFrame(statistics | {HISTORY_DAYS: first_days, INACTIVE_DAYS: last_days})


def _compute_typical_periods(medications: Events) -> np.ndarray:
    """Return the geometric mean of period + 1, minus 1, over each patient's positive periods."""
    has_events = medications.lengths > 0
    log_totals = np.zeros(len(has_events))
    log_totals[has_events] = np.add.reduceat(medications.duration, medications.offsets[:-1][has_events])
    period_counts = count_by_patient(medications, medications.duration > 0)
    return np.expm1(log_totals / np.where(period_counts > 0, period_counts, np.nan))


def _summarize_inputs(
    presence: pd.DataFrame, statistics: pd.DataFrame, reliance: dict[str, float], baseline_codes: dict[str, list[str]]
) -> InputProfile:
    coverage = presence.mean().dropna().round(4)
    quantiles = statistics.quantile(_QUANTILE_LEVELS).dropna(axis="columns").round(1)
    return InputProfile(
        coverage={str(name): float(value) for name, value in coverage.items()},
        quantiles={str(name): Quantiles(*values.tolist()) for name, values in quantiles.items()},
        reliance=reliance,
        baseline_codes=baseline_codes,
    )


def _measure_reliance(predictor: Predictor, histories: Histories, value_names: list[str]) -> dict[str, float]:
    sample = sample_patients(histories, _ABLATION_PATIENT_COUNT)

    def compute_log_odds(inputs: Mapping[str, Events | np.ndarray]) -> np.ndarray:
        log_odds = predictor.compute_logit(replace_inputs(sample, inputs), np.arange(len(sample)), THREAD_COUNT)
        return log_odds.clip(logit(_MIN_PROBABILITY), -logit(_MIN_PROBABILITY))

    baseline = compute_log_odds({})
    ablations = chain(_generate_ablations(sample.events_by_table), _generate_value_ablations(sample, value_names))
    return {key: round(float(np.abs(compute_log_odds(inputs) - baseline).mean()), 3) for key, inputs in ablations}


def _generate_value_ablations(
    histories: Histories, names: list[str]
) -> Iterator[tuple[str, Mapping[str, Events | np.ndarray]]]:
    """Yield each numeric input's keys, and the inputs that change if it is missing or has a wrong unit."""
    for name in names:
        if (values := histories.static_features.get(name)) is not None:
            yield get_value_key(name), {name: np.full_like(values, np.nan)}
            if name != SEX:
                yield get_scale_key(name), {name: values / _SCALE_ERROR}
        else:
            events = histories[MEASUREMENTS.name]
            assert events.value is not None
            has_name = (events.vocabulary == name)[events.code]
            scaled = replace(events, value=np.where(has_name, events.value * _SCALE_ERROR, events.value))
            yield get_value_key(name), {MEASUREMENTS.name: events.filter_events(~has_name)}
            yield get_scale_key(name), {MEASUREMENTS.name: scaled}


def _generate_ablations(tables: dict[str, Events]) -> Iterator[tuple[str, dict[str, Events]]]:
    """Yield each input's key, and the tables that change in an extract that lacks it or has it out of range."""
    same_day_tables = {}
    for table, events in tables.items():
        yield table, {table: events.select_events(np.zeros_like(events.offsets), np.zeros(0, np.int64))}
        yield get_code_key(table), {table: replace(events, vocabulary=np.char.add("?", events.vocabulary))}
        if table != MEASUREMENTS.name:
            yield get_kind_key(table), {table: replace(events, kind=np.zeros_like(events.kind))}
        if table == MEDICATIONS.name:
            yield MEDICATION_PERIOD, {table: replace(events, duration=np.zeros_like(events.duration))}
        # A diagnosis's duration is derived from the dates.
        duration = np.ones_like(events.duration) if table == DIAGNOSES.name else events.duration
        same_day_tables[table] = replace(events, days=np.zeros_like(events.days), duration=duration)
    yield INACTIVE_DAYS, {table: replace(events, days=events.days + DAYS_PER_YEAR) for table, events in tables.items()}
    yield HISTORY_DAYS, same_day_tables
