"""A cohort as flat NumPy arrays with offsets: without padding, and readable from Ray's object store without a copy."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np

from mehpan_ray.data.schema import NONE, Schema


@dataclass(frozen=True, kw_only=True, eq=False)
class Events:
    """One table's events. Patient i has `offsets[i]:offsets[i + 1]`, ordered by date, code and kind."""

    offsets: np.ndarray  # int64 [patients + 1]
    code: np.ndarray  # int32 [events], an index into `vocabulary`
    kind: np.ndarray  # uint8 [events], an index into `EventTable.kinds`
    days: np.ndarray  # int32 [events], days before the index date
    duration: np.ndarray  # float32 [events], the paper's DUR or MD_DUR
    vocabulary: np.ndarray  # str [codes], sorted; it spans the cohort, so a fit maps it to the codes that it knows
    value: np.ndarray | None = None  # float32 [events], of measurements only; NaN if the result is not a number

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    def select_events(self, offsets: np.ndarray, indices: np.ndarray) -> "Events":
        """Return the events at `indices`, divided among patients by `offsets`."""
        names = ("code", "kind", "days", "duration", "value")
        columns = {name: column[indices] for name in names if (column := getattr(self, name)) is not None}
        return replace(self, offsets=offsets, **columns)

    def filter_events(self, mask: np.ndarray) -> "Events":
        indices = np.flatnonzero(mask)
        return self.select_events(np.searchsorted(indices, self.offsets), indices)

    def select_patients(self, rows: np.ndarray) -> "Events":
        return self.select_events(np.append(0, self.get_lengths(rows).cumsum()), self.get_event_indices(rows))

    def get_lengths(self, rows: np.ndarray) -> np.ndarray:
        """Unlike `lengths[rows]`, this takes no time for the other patients."""
        return self.offsets[rows + 1] - self.offsets[rows]

    def get_event_indices(self, rows: np.ndarray) -> np.ndarray:
        """Return the indices of the events of the patients `rows`, concatenated in that order."""
        lengths = self.get_lengths(rows)
        return np.repeat(self.offsets[rows] - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())


class Histories:
    """The model inputs: the events of each table, and each static feature, by name."""

    def __init__(self, static_features: Mapping[str, np.ndarray] | None = None, **events_by_table: Events) -> None:
        self.events_by_table = events_by_table
        self.static_features = dict(static_features or {})  # float32 [patients], NaN if unknown
        self._selections: dict[tuple[str, ...], Histories] = {}

    def __len__(self) -> int:
        return len(self.tables[0].offsets) - 1 if self.tables else len(next(iter(self.static_features.values())))

    def __getitem__(self, table_name: str) -> Events:
        return self.events_by_table[table_name]

    @property
    def tables(self) -> tuple[Events, ...]:
        return tuple(self.events_by_table.values())

    @property
    def input_names(self) -> tuple[str, ...]:
        return (*self.events_by_table, *self.static_features)

    def select_inputs(self, names: tuple[str, ...] | None) -> "Histories":
        """Return the inputs `names`, or all for None. Equal calls return one object, which caches are keyed by."""
        if names is None or names == self.input_names:
            return self
        static_features = {name: self.static_features[name] for name in names if name in self.static_features}
        events_by_table = {name: self[name] for name in names if name not in static_features}
        return self._selections.setdefault(names, Histories(static_features, **events_by_table))

    def select_patients(self, rows: np.ndarray) -> "Histories":
        """`rows` may repeat."""
        events_by_table = {name: events.select_patients(rows) for name, events in self.events_by_table.items()}
        return Histories({name: values[rows] for name, values in self.static_features.items()}, **events_by_table)

    def split_batches(self, rows: np.ndarray, max_event_count: int) -> list[slice]:
        """Return consecutive slices of `rows` whose patients have about `max_event_count` events in each."""
        sizes = sum((events.get_lengths(rows) for events in self.tables), np.ones(len(rows), np.int64))
        batch_index = (np.cumsum(sizes) - sizes) // max_event_count
        return [slice(*bounds) for bounds in pairwise([*np.flatnonzero(np.diff(batch_index, prepend=-1)), len(rows)])]


@dataclass(frozen=True, kw_only=True, eq=False)
class Outcomes:
    label: np.ndarray  # int8 [patients], an index into `schema.labels`
    follow_up_days: np.ndarray  # int32 [patients], index date to onset, death, censoring or horizon; -1 if unknown
    schema: Schema

    @property
    def horizon_days(self) -> int | None:
        return self.schema.horizon_days

    @property
    def is_censored(self) -> np.ndarray:
        return self.label == self.schema.censored_label

    @property
    def is_case(self) -> np.ndarray:
        return (self.label != NONE) & ~self.is_censored


@dataclass(frozen=True, kw_only=True, eq=False)
class Corpus:
    """What a model may pre-train on. Its rows are the cohort's patients, then those of `outside`.

    Days count from a patient's anchor, which in the cohort is the index date. The cohort's rows include test patients,
    so a fit may read only those that it trains on.
    """

    outside: Histories  # up to the anchor, of patients of the extract who are not in the cohort
    has_entry: np.ndarray  # bool [rows]: met the entry definition by the anchor
    onset_days: np.ndarray  # int32 [rows], to the first evidence of an outcome; at most 0 if it was already present
    observed_days: np.ndarray  # int32 [rows], from 0 to the horizon; the horizon for a patient who died within it
    visible_days: np.ndarray  # int32 [rows], up to the horizon: the last day that a fit may read; negative for none
    later_diagnoses: Events  # [rows], within the horizon; `days` counts forward


@dataclass(frozen=True, kw_only=True, eq=False)
class DatedCorpus:
    """A corpus, with the columns that limit it for a split. Those stay on the machine that read the extract."""

    corpus: Corpus
    anchor_date: np.ndarray  # datetime64[D] [rows], on the real calendar; NaT if unknown
    groups: dict[str, np.ndarray]  # [rows], as `Cohort.groups`

    def hide_period(self, first_date: np.datetime64) -> Corpus:
        """Return the corpus without anything from `first_date` on."""
        days = np.where(self.anchor_date < first_date, (first_date - self.anchor_date).astype(np.int64) - 1, -1)
        return replace(self.corpus, visible_days=np.minimum(self.corpus.visible_days, days).astype(np.int32))

    def hide_groups(self, column: str, values: list[str]) -> Corpus:
        """Return the corpus without the patients who have any of `values` in `column`."""
        is_hidden = np.isin(self.groups[column], values)
        return replace(self.corpus, visible_days=np.where(is_hidden, np.int32(-1), self.corpus.visible_days))


@dataclass(frozen=True, kw_only=True, eq=False)
class Fold:
    """The patients of one fit, as ascending row numbers. Censored patients are among them, with weight 0."""

    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray  # empty in a search and in the final fit
    weight: np.ndarray  # float32 [all patients], inverse probability of censoring, estimated without `test`
    scores_trial: bool = False  # `validation` scores a search trial, so no weight may be trained on it
    corpus: Corpus | None = None  # without the period or the group of `test`, if it has one


@dataclass(frozen=True, kw_only=True, eq=False)
class Cohort:
    """A study's patients, sorted by id. Only `histories`, `outcomes` and the corpus go to the workers."""

    patient_id: np.ndarray  # str
    index_date: np.ndarray  # datetime64[D]
    sex: np.ndarray  # "female", "male" or "unknown"
    age: np.ndarray  # float32, years at the index date; NaN if unknown
    histories: Histories
    outcomes: Outcomes
    flow: tuple[tuple[str, int], ...]  # (step, remaining patient count), from the extract to the cohort
    name: str
    study: dict[str, Any]  # the settings that define it, as JSON and with no paths
    fingerprint: str  # of the arrays above
    retrospective: bool
    simulated: bool
    true_risk_auroc: float | None = None  # simulated cohorts only
    real_index_date: np.ndarray | None = None  # estimated, or NaT, where dates are shifted for each patient
    groups: dict[str, np.ndarray] = field(default_factory=dict)  # str, "" if unknown, by the column of `patients`
    dated_corpus: DatedCorpus | None = None  # None without a horizon, and for validation

    @property
    def schema(self) -> Schema:
        return self.outcomes.schema


def compute_diagnosis_durations(offsets: np.ndarray, days: np.ndarray) -> np.ndarray:
    """DUR = max(log(T_last - T_i + 1), 1), where T_last is the date of the patient's last diagnosis."""
    lengths = np.diff(offsets)
    last_days = np.repeat(days[offsets[1:][lengths > 0] - 1].astype(np.int32), lengths[lengths > 0])
    durations = last_days.view(np.float32)  # written in place, block by block, which bounds peak memory
    for start in range(0, len(days), 2**16):
        block = slice(start, start + 2**16)
        durations[block] = np.maximum(np.log1p(days[block] - last_days[block], dtype=np.float32), np.float32(1))
    return durations


def compute_medication_durations(period: np.ndarray) -> np.ndarray:
    """MD_DUR = log(period + 1)."""
    return np.log1p(period, dtype=np.float32)
