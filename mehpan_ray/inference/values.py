"""The numeric inputs: static features by their names, and measurements by their vocabulary entries."""

import numpy as np
import pandas as pd

from mehpan_ray.data.analytes import ANALYTES
from mehpan_ray.data.packed import Histories
from mehpan_ray.data.schema import AGE, MEASUREMENTS, SCORE_PREFIX, SEX, UNIT_SEPARATOR
from mehpan_ray.evaluation.privacy import MIN_CELL_SIZE

MAX_SUMMARIZED_PATIENTS = 20_000
MIN_TYPICAL_COVERAGE = 0.5  # below it, the study's typical patient does not have the measurement
_SIGNIFICANT_DIGITS = 4
_STATIC_TITLES = {AGE: "Age", SEX: "Sex"}
_STATIC_UNITS = {AGE: "years"}


def sample_rows(histories: Histories, max_count: int) -> np.ndarray:
    """Return up to `max_count` ascending rows, drawn under a fixed seed."""
    return np.sort(np.random.default_rng(0).permutation(len(histories))[:max_count])


def sample_patients(histories: Histories, max_count: int = MAX_SUMMARIZED_PATIENTS) -> Histories:
    return histories.select_patients(sample_rows(histories, max_count))


def round_value(value: float) -> float:
    return float(f"{value:.{_SIGNIFICANT_DIGITS}g}")


def split_entry(name: str) -> tuple[str, str]:
    """Return the code and the unit of a numeric input."""
    code, _, unit = name.partition(UNIT_SEPARATOR)
    return code, _STATIC_UNITS.get(name, unit)


def get_value_title(name: str) -> str:
    """Return the title of a numeric input, or "" for a local measurement."""
    if name.startswith(SCORE_PREFIX):
        return name.removeprefix(SCORE_PREFIX)
    analyte = ANALYTES.get(split_entry(name)[0])
    return analyte.title if analyte else _STATIC_TITLES.get(name, "")


def tabulate_values(histories: Histories) -> pd.DataFrame:
    """Return the `row`, `name` and `value` of each patient's static features and latest numeric measurements."""
    names = list(histories.static_features)
    patient_count = len(histories)
    keys = [index * patient_count + np.arange(patient_count) for index in range(len(names))]
    values = list(histories.static_features.values())
    if (events := histories.events_by_table.get(MEASUREMENTS.name)) is not None and events.value is not None:
        patient = np.repeat(np.arange(patient_count), events.lengths)
        keys.append((len(names) + events.code.astype(np.int64)) * patient_count + patient)
        values.append(events.value)
        names += events.vocabulary.tolist()
    value = np.concatenate([np.zeros(0, np.float32), *values])
    indices = np.flatnonzero(~np.isnan(value))[::-1]  # a patient's newest events come first
    unique_keys, first = np.unique(np.concatenate([np.zeros(0, np.int64), *keys])[indices], return_index=True)
    name_index, row = np.divmod(unique_keys, max(patient_count, 1))
    name = pd.Series(names, dtype="str").array.take(name_index)
    return pd.DataFrame({"row": row, "name": name, "value": value[indices[first]].astype(np.float64)})


def find_typical_values(histories: Histories) -> dict[str, float]:
    """Return the median of each static feature, and of each measurement that most patients have."""
    sample = sample_patients(histories)
    groups = tabulate_values(sample).groupby("name")["value"]
    counts = groups.size()
    is_common = (counts >= MIN_TYPICAL_COVERAGE * len(sample)) | counts.index.isin(list(sample.static_features))
    medians = groups.quantile(0.5, "lower")[is_common & (counts >= MIN_CELL_SIZE)]
    return {str(name): round_value(value) for name, value in medians.items()}


def find_present_values(histories: Histories, names: list[str]) -> np.ndarray:
    """Return [patient, name], true where the patient has a number for that input."""
    is_present = np.zeros((len(histories), len(names) + 1), bool)  # the last column takes all other events
    for column, name in enumerate(names):
        if name in histories.static_features:
            is_present[:, column] = ~np.isnan(histories.static_features[name])
    if (events := histories.events_by_table.get(MEASUREMENTS.name)) is not None and events.value is not None:
        columns = pd.Index(names, dtype="str").get_indexer(pd.Index(events.vocabulary, dtype="str")).astype(np.int32)
        patient = np.repeat(np.arange(len(histories), dtype=np.int32), events.lengths)
        is_present[patient, np.where(np.isnan(events.value), -1, columns[events.code])] = True
    return is_present[:, :-1]
