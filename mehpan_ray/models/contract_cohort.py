"""The synthetic cohort of `check_model_spec`, and its variants. Its arrays are read-only, like a worker's."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mehpan_ray.data.analytes import ANALYTES
from mehpan_ray.data.packed import Events, Fold, Histories, Outcomes
from mehpan_ray.data.schema import (
    AGE,
    DAYS_PER_YEAR,
    DIAGNOSES,
    MEASUREMENTS,
    NONE,
    PAPER_TABLES,
    SEX,
    EventTable,
    Schema,
)
from mehpan_ray.training.batches import make_read_only

_PATIENT_COUNT = 480
_TRAIN_END = 280
_VALIDATION_END = 380
_CODE_COUNT = 24
_RISK_CODE_COUNT = 4  # the first codes are more frequent in cases
_HORIZON_DAYS = 2 * DAYS_PER_YEAR
_MAX_OBSERVED_OUTCOMES = 5  # any further outcomes have no case
_NEW_CODES = "000", "001"  # they sort before all other codes
_DIABETES_CODE = "E11"  # sorts after the invented codes
_TYPICAL_VALUES = {"egfr": 80, "hdl": 50, "sbp": 130, "total_cholesterol": 200}  # by analyte, sorted
_MISSING_FRACTION = 0.05  # of measurements' values, and of each static feature


class ContractCohort(NamedTuple):
    histories: Histories
    outcomes: Outcomes
    fold: Fold


def _freeze_events(events: Events) -> Events:
    return replace(events, **{name: make_read_only(array) for name, array in vars(events).items() if array is not None})


def _blank_at_random(values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return make_read_only(np.where(rng.random(len(values)) < _MISSING_FRACTION, np.nan, values).astype(np.float32))


def _list_codes(table: EventTable) -> list[str]:
    if table == MEASUREMENTS:
        return [ANALYTES[name].entry for name in _TYPICAL_VALUES]
    codes = [f"{'ABC'[index // 8]}{index // 2:02}A{index % 2}" for index in range(_CODE_COUNT)]
    return [*codes[:-1], _DIABETES_CODE] if table == DIAGNOSES else codes


def _generate_static_feature(name: str, is_case: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Cases are older, are more often male, and have higher scores."""
    latent = rng.normal(0.5 * is_case)
    return _blank_at_random({AGE: 55 + 10 * latent, SEX: latent > 0}.get(name, latent), rng)


def _generate_events(table: EventTable, is_case: np.ndarray, rng: np.random.Generator) -> Events:
    """Cases have longer histories and more risk codes. Every 20th patient has no events."""
    lengths = rng.poisson(5 + 3 * is_case)
    lengths[::20] = 0
    patient = np.repeat(np.arange(len(lengths)), lengths)
    has_risk_code = is_case[patient] & (rng.random(len(patient)) < 0.3)
    codes = _list_codes(table)
    code = rng.integers(np.where(has_risk_code, _RISK_CODE_COUNT, len(codes)), dtype=np.int32)
    kind = rng.integers(len(table.kinds), size=len(patient), dtype=np.uint8)
    days = rng.integers(3 * DAYS_PER_YEAR, size=len(patient), dtype=np.int32)
    order = np.lexsort((kind, code, -days, patient))
    events = Events(
        offsets=np.append(0, np.cumsum(lengths)),
        code=code[order],
        kind=kind[order],
        days=days[order],
        duration=rng.uniform(1, 4, len(patient)).astype(np.float32),
        vocabulary=np.array(codes),
    )
    if table == MEASUREMENTS:
        value = np.array([*_TYPICAL_VALUES.values()])[events.code] * rng.lognormal(0, 0.1, len(patient))
        events = replace(events, value=_blank_at_random(value, rng))
    return _freeze_events(events)


def generate_contract_cohort(
    outcome_count: int, tables: tuple[EventTable, ...] = PAPER_TABLES, static_features: tuple[str, ...] = ()
) -> ContractCohort:
    rng = np.random.default_rng(0)
    outcome_names = tuple(f"outcome_{index}" for index in range(outcome_count))
    schema = Schema(outcomes=outcome_names, horizon_days=_HORIZON_DAYS, tables=tables, static_features=static_features)
    is_case = rng.random(_PATIENT_COUNT) < 0.35
    is_censored = ~is_case & (rng.random(_PATIENT_COUNT) < 0.1)
    case_label = rng.integers(min(outcome_count, _MAX_OBSERVED_OUTCOMES), size=_PATIENT_COUNT) + 1
    label = np.select([is_case, is_censored], [case_label, schema.censored_label], NONE)
    follow_up_days = np.where(label == NONE, _HORIZON_DAYS, rng.integers(1, _HORIZON_DAYS, _PATIENT_COUNT))
    weight = np.where(is_censored, 0, rng.uniform(1, 1.3, _PATIENT_COUNT)).astype(np.float32)
    train, validation, test = np.split(make_read_only(np.arange(_PATIENT_COUNT)), [_TRAIN_END, _VALIDATION_END])
    events = {table.name: _generate_events(table, is_case, rng) for table in tables}
    return ContractCohort(
        Histories({name: _generate_static_feature(name, is_case, rng) for name in static_features}, **events),
        Outcomes(
            label=make_read_only(label.astype(np.int8)),
            follow_up_days=make_read_only(follow_up_days.astype(np.int32)),
            schema=schema,
        ),
        Fold(train=train, validation=validation, test=test, weight=make_read_only(weight)),
    )


def _perturb_events(events: Events, first_row: int) -> Events:
    lengths = events.lengths
    lengths[first_row:] //= 2
    offsets = np.append(0, np.cumsum(lengths))
    indices = np.repeat(events.offsets[:-1] - offsets[:-1], lengths) + np.arange(offsets[-1])
    events = events.select_events(offsets, indices)
    start = offsets[first_row]
    code = events.code + np.int32(len(_NEW_CODES))
    code[start::2] = np.arange(len(code[start::2])) % len(_NEW_CODES)
    if events.value is not None:
        events.value[start:] *= 1.5  # `select_events` copied it
    return _freeze_events(replace(events, code=code, vocabulary=np.append(_NEW_CODES, events.vocabulary)))


def perturb_test_patients(cohort: ContractCohort) -> ContractCohort:
    """Give the test patients other outcomes, weights and values, fewer events, and new codes that renumber the rest."""
    histories, outcomes, fold = cohort

    def overwrite_test_rows(array: np.ndarray, value: int) -> np.ndarray:
        array = array.copy()
        array[fold.test] = value
        return make_read_only(array)

    tables = {name: _perturb_events(events, fold.test[0]) for name, events in histories.events_by_table.items()}
    return ContractCohort(
        Histories({name: overwrite_test_rows(array, 1) for name, array in histories.static_features.items()}, **tables),
        replace(
            outcomes,
            label=overwrite_test_rows(outcomes.label, 1),
            follow_up_days=overwrite_test_rows(outcomes.follow_up_days, 1),
        ),
        replace(fold, weight=overwrite_test_rows(fold.weight, 2)),
    )


def clear_table(histories: Histories, table_name: str) -> Histories:
    """Return `histories` with no events and no codes in the table `table_name`."""
    events = histories[table_name]
    empty = replace(events.select_events(np.zeros_like(events.offsets), np.zeros(0, int)), vocabulary=np.array([], str))
    return Histories(histories.static_features, **histories.events_by_table | {table_name: _freeze_events(empty)})


def remove_onset_dates(outcomes: Outcomes) -> Outcomes:
    return Outcomes(
        label=outcomes.label,
        follow_up_days=make_read_only(np.full_like(outcomes.follow_up_days, -1)),
        schema=replace(outcomes.schema, horizon_days=None),
    )
