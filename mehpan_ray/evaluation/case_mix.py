"""The case mix of a cohort, and its standardized differences from another's.

A summary has a row for each characteristic: its name, the patients in whom it is known, their mean and standard
deviation, and whether disclosure control masks it. The mean of a binary characteristic is a proportion.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import logit

from mehpan_ray.data.packed import Events, Histories
from mehpan_ray.data.schema import DAYS_PER_YEAR, MEASUREMENTS, UNIT_SEPARATOR, Schema
from mehpan_ray.evaluation.privacy import MIN_CELL_SIZE, suppress_marginals

COHORT_ROLES = ("development", "validation")
MAX_MEASUREMENT_COUNT = 25  # in a comparison
_BLOCK_EVENT_COUNT = 1_000_000  # bounds the working memory
_MIN_PROBABILITY = 1e-9
_HISTORY_YEARS = "Years since the first record"


class _Characteristic(NamedTuple):
    characteristic: str
    unit: str  # "proportion", "risk" or "number"
    patients: int
    mean: float
    sd: float
    is_masked: bool
    measurement: str = ""  # the entry of the measurements' vocabulary that it describes


def summarize_patients(patients: pd.DataFrame, schema: Schema) -> pd.DataFrame:
    """Summarize `patients`, which has the columns of private/cohort.parquet."""
    rows = [_summarize_categories("Outcome within the horizon", patients["label"], schema.outcomes)]
    if len(schema.outcomes) > 1:
        rows += [_summarize_categories(f"Outcome: {name}", patients["label"], (name,)) for name in schema.outcomes]
    rows += [
        _summarize_categories("Lost to follow-up", patients["label"], ("censored",)),
        _summarize_numbers("Age, years", patients["age"].to_numpy(float)),
        _summarize_categories("Female", patients["sex"], ("female",)),
        _summarize_categories("Sex unknown", patients["sex"], ("unknown",)),
        *(_summarize_numbers(f"Number of {name}", patients[name].to_numpy(float)) for name in schema.table_names),
    ]
    return pd.DataFrame(rows)


def summarize_histories(histories: Histories, rows: np.ndarray) -> pd.DataFrame:
    """Summarize the length of the records of the patients `rows`, and each of their measurements."""
    history_days = np.zeros(len(histories))
    for events in histories.tables:
        has_events = events.lengths > 0
        history_days[has_events] = np.maximum(history_days[has_events], events.days[events.offsets[:-1][has_events]])
    characteristics = [_summarize_numbers(_HISTORY_YEARS, history_days[rows] / DAYS_PER_YEAR)]
    if MEASUREMENTS.name in histories.events_by_table:
        characteristics += _summarize_measurements(histories[MEASUREMENTS.name], rows)
    return pd.DataFrame(characteristics)


def summarize_risks(probability: np.ndarray) -> pd.DataFrame:
    log_odds = logit(probability.clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY))
    risk = _summarize_numbers("Predicted risk", probability)._replace(unit="risk")
    return pd.DataFrame([risk, _summarize_numbers("Predicted log odds", log_odds)])


def compare_case_mix(development: pd.DataFrame, validation: pd.DataFrame) -> pd.DataFrame:
    """Return the two summaries side by side, without their masked values, and without rows that neither has."""
    summaries = [summary.set_index("characteristic") for summary in (development, validation)]
    combined = pd.concat(summaries[::-1])
    availability = combined[(combined["unit"] == "proportion") & (combined["measurement"] != "")]
    availability = availability[~availability["is_masked"] | (availability["mean"] > 0.5)]
    measurements = availability.groupby("measurement")["mean"].max().nlargest(MAX_MEASUREMENT_COUNT).index
    combined = combined[combined["measurement"].isin(["", *measurements]) & ~combined.index.duplicated()]
    table = combined.sort_values("measurement", kind="stable")[["unit", "measurement"]]
    for role, summary in zip(COHORT_ROLES, summaries, strict=True):
        values = summary.reindex(table.index)
        if _HISTORY_YEARS in summary.index:  # the histories were summarized, so an unlisted measurement is absent
            values.loc[
                values["unit"].isna() & (table["unit"] == "proportion") & (table["measurement"] != ""), ["mean", "sd"]
            ] = 0
        is_masked = values["is_masked"].eq(True)
        table[f"{role}_mean"] = values["mean"].mask(is_masked)
        table[f"{role}_sd"] = values["sd"].mask(is_masked)
        table[f"{role}_is_masked"] = is_masked
    pooled_sd = np.sqrt((table["development_sd"] ** 2 + table["validation_sd"] ** 2) / 2)
    difference = table["validation_mean"] - table["development_mean"]
    table["standardized_difference"] = (difference / pooled_sd).mask(difference == 0, 0.0)
    is_informative = table.filter(regex="_(mean|is_masked)$").astype(float).fillna(0).any(axis="columns")
    return table[is_informative].drop(columns="measurement").reset_index()


def _summarize_numbers(name: str, values: np.ndarray) -> _Characteristic:
    known = values[np.isfinite(values)].astype(float)
    mean, sd = (known.mean(), known.std(ddof=1)) if len(known) > 1 else (np.nan, np.nan)
    is_rare = 0 < int(np.count_nonzero(known)) < MIN_CELL_SIZE  # the mean of a count would reveal those patients' total
    return _Characteristic(name, "number", len(known), mean, sd, is_rare or 0 < len(known) < MIN_CELL_SIZE)


def _summarize_categories(name: str, values: pd.Series, selected: tuple[str, ...]) -> _Characteristic:
    """Mask the proportion of `selected` wherever it would reveal a count that the table of participants masks."""
    counts = values.value_counts().sort_index()
    return _summarize_counts(name, counts.to_numpy(), counts.index.isin(selected))


def _summarize_counts(name: str, counts: np.ndarray, is_selected: np.ndarray) -> _Characteristic:
    mask = suppress_marginals(counts)
    proportion = counts[is_selected].sum() / counts.sum()
    is_masked = bool(mask[is_selected].any() and mask[~is_selected].any())
    return _Characteristic(
        name, "proportion", counts.sum(), proportion, np.sqrt(proportion * (1 - proportion)), is_masked
    )


def _summarize_measurements(events: Events, rows: np.ndarray) -> Iterator[_Characteristic]:
    block_count = 1 + len(events.code) // _BLOCK_EVENT_COUNT
    moments = np.sum([_sum_latest_values(events, block) for block in np.array_split(rows, block_count)], axis=0)
    for entry, (patient_count, value_count, total, square_total) in zip(
        events.vocabulary.tolist(), moments.T, strict=True
    ):
        if not patient_count:
            continue
        title = entry.replace(UNIT_SEPARATOR, " in ", 1)
        counts = np.array([patient_count, len(rows) - patient_count], int)
        yield _summarize_counts(f"{title}: measured", counts, np.array([True, False]))._replace(measurement=entry)
        if value_count:
            mean = total / value_count
            sd = np.sqrt(max(square_total - total * mean, 0) / max(value_count - 1, 1))
            is_masked = value_count < MIN_CELL_SIZE
            yield _Characteristic(f"{title}: latest value", "number", int(value_count), mean, sd, is_masked, entry)


def _sum_latest_values(events: Events, rows: np.ndarray) -> list[np.ndarray]:
    """Return, for each code, its patient count, and the count, sum and sum of squares of their latest numbers."""
    assert events.value is not None
    code_count = len(events.vocabulary)
    indices = events.get_event_indices(rows)
    keys = np.repeat(rows.astype(np.int64), events.lengths[rows]) * code_count + events.code[indices]
    order = np.argsort(2 * keys + np.isfinite(events.value[indices]), kind="stable")  # the latest number is last
    latest = indices[order[np.diff(keys[order], append=-1) != 0]]
    values = events.value[latest].astype(float)
    numbers = np.nan_to_num(values)
    weights = (None, np.isfinite(values), numbers, numbers**2)
    return [np.bincount(events.code[latest], weight, code_count) for weight in weights]
