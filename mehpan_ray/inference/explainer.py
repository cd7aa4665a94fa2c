"""Tabulates the contribution of each event and static feature to a model's scores."""

from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd

from mehpan_ray.data.codes.titles import get_titles
from mehpan_ray.data.packed import Histories
from mehpan_ray.data.schema import MEASUREMENTS
from mehpan_ray.inference.saved_models import THREAD_COUNT
from mehpan_ray.inference.values import get_value_title, split_entry
from mehpan_ray.models.predictor import Predictor

STATIC_TABLE = "patients"  # the `table` of a static feature
_MAX_EVENTS_PER_BATCH = 500_000


class Explainer:
    def __init__(
        self,
        predictor: Predictor,
        histories: Histories,
        typical_values: Mapping[str, float],
        thread_count: int = THREAD_COUNT,
    ) -> None:
        self._predictor = predictor
        self._histories = histories
        self._typical_values = typical_values
        self._thread_count = thread_count
        self._kinds = {table.name: pd.Series(table.kinds, dtype="str").array for table in predictor.schema.tables}
        self.entries = describe_entries(predictor, histories)

    def explain_batches(self, rows: np.ndarray) -> Iterator[pd.DataFrame]:
        """Yield the events and then the static features of consecutive `rows`. `entry` is an index into `entries`."""
        for batch in self._histories.split_batches(rows, _MAX_EVENTS_PER_BATCH):
            yield self._explain_batch(rows[batch])

    def _explain_batch(self, rows: np.ndarray) -> pd.DataFrame:
        predictor = self._predictor
        histories = self._histories.select_patients(rows)
        explanations = predictor.explain(
            histories, np.arange(len(rows)), typical_values=self._typical_values, thread_count=self._thread_count
        )
        frames = []
        entry_offset = 0
        for (table, events), explanation in zip(histories.events_by_table.items(), explanations, strict=True):
            columns = {
                "row": np.repeat(rows, events.lengths),
                "days": events.days,
                "entry": entry_offset + events.code.astype(np.int32),
                "kind": self._kinds[table].take(events.kind.astype(np.int32)),
                "value": np.float32("nan") if events.value is None else events.value,
            }
            frames.append(pd.DataFrame(columns | explanation))
            entry_offset += len(events.vocabulary)
        ablation = predictor.create_ablation(histories, self._typical_values, self._thread_count)
        contributions = ablation.compute_static_contributions()
        for entry, (name, contribution) in enumerate(contributions.items(), entry_offset):
            columns = {"row": rows, "days": 0, "entry": entry, "kind": "", "value": histories.static_features[name]}
            frames.append(pd.DataFrame(columns | {"attention": np.nan, "contribution": contribution}))
        return pd.concat(frames, ignore_index=True).astype({"attention": float, "contribution": float})


def describe_entries(predictor: Predictor, histories: Histories) -> pd.DataFrame:
    """Return a row for each code of each table of `histories`, and then each static feature that `predictor` reads."""
    names_by_table = {table: events.vocabulary for table, events in histories.events_by_table.items()}
    names_by_table[STATIC_TABLE] = np.array(list(predictor.select_inputs(histories).static_features), str)
    frames = [_describe_table(predictor, table, names) for table, names in names_by_table.items()]
    return pd.concat(frames, ignore_index=True)


def _describe_table(predictor: Predictor, table: str, names: np.ndarray) -> pd.DataFrame:
    codes = names.tolist()
    if table in (MEASUREMENTS.name, STATIC_TABLE):
        rows = [(*split_entry(name), get_value_title(name), "") for name in codes]
    else:
        is_read = table in predictor.table_names
        substitutes = predictor.vocabulary.substitute_codes(names, table).tolist() if is_read else codes
        titles = get_titles(codes, table)
        rows = [
            (code, "", titles[code], "" if substitute == code else substitute)
            for code, substitute in zip(codes, substitutes, strict=True)
        ]
    entries = pd.DataFrame(rows, columns=["code", "unit", "title", "read_as"], dtype="str")
    entries.insert(0, "table", pd.Series(table, entries.index, "str"))
    return entries.assign(name=pd.Series(codes, dtype="str"))
