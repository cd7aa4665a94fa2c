"""The result of `predict_risk`: a table of scores, and their explanations."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from mehpan_ray.data.packed import Histories
from mehpan_ray.errors import UserError
from mehpan_ray.inference.baseline_codes import is_baseline_code
from mehpan_ray.inference.explainer import STATIC_TABLE, Explainer
from mehpan_ray.inference.profile import InputProfile
from mehpan_ray.inference.status import UNSCORED_STATUSES
from mehpan_ray.models.predictor import Predictor

_EVENT_COLUMNS = [
    *("patient_id", "date", "table", "code", "kind", "attention", "contribution"),
    *("title", "value", "unit", "read_as"),
]


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class RiskPredictions:
    patients: pd.DataFrame  # one row per patient of `histories`
    notes: list[str]  # the lines that `predict` prints
    predictor: Predictor
    histories: Histories
    profile: InputProfile

    def __repr__(self) -> str:
        return "\n".join(self.notes)

    def events(self, patient_id: str | None = None) -> pd.DataFrame:
        """Return the events and static features of `patient_id`, or of every scored patient, with contributions."""
        return pd.concat(self.generate_events(patient_id), ignore_index=True)

    def generate_events(self, patient_id: str | None = None) -> Iterator[pd.DataFrame]:
        """Yield the rows of `events` in batches of whole patients, which bounds memory."""
        rows = self._find_scored_rows() if patient_id is None else np.array([self._find_row(patient_id)])
        entries = self._explainer.entries
        is_baseline = is_baseline_code(entries, self.profile.baseline_codes)
        for batch in self._explainer.explain_batches(rows):
            batch = batch.take(np.lexsort((-batch["days"], batch["row"]))).reset_index(drop=True)
            patients = self.patients[["patient_id", "as_of"]].take(batch["row"]).reset_index(drop=True)
            events = pd.concat([batch, entries.take(batch["entry"]).reset_index(drop=True)], axis="columns").assign(
                patient_id=patients["patient_id"],
                date=patients["as_of"] - batch["days"].to_numpy("timedelta64[D]"),
                contribution=batch["contribution"].mask(is_baseline[batch["entry"]], 0.0),
            )[_EVENT_COLUMNS]
            events.attrs = self.patients.attrs
            yield events

    @cached_property
    def _explainer(self) -> Explainer:
        return Explainer(self.predictor, self.histories, self.profile.typical_values)

    def timeline(self, patient_id: str | None = None) -> bytes:
        """Return an SVG of the history of `patient_id`; by default, of the highest-risk patient whose score applies."""
        from mehpan_ray.inference.timeline import draw_timeline

        if patient_id is None:
            scored = self.patients.iloc[self._find_scored_rows()]
            order = np.lexsort((-scored["probability"], scored["has_outcome"], scored["status"] != "ok"))
            patient_id = scored["patient_id"].iloc[order[0]]
        patient = self.patients.iloc[self._find_row(patient_id)]
        events = self.events(patient_id)
        events = events[events["table"].isin([*self.predictor.table_names, STATIC_TABLE])]
        return draw_timeline(patient, events, self.predictor.spec.title, self.patients.attrs["marks"])

    def _find_row(self, patient_id: str) -> int:
        rows = np.flatnonzero(self.patients["patient_id"] == str(patient_id))
        if not len(rows):
            raise UserError("The requested patient is not among those scored. Give the id as it is in the extract.")
        if (status := self.patients["status"].iloc[rows[0]]) in UNSCORED_STATUSES:
            raise UserError(f"The requested patient has no score to explain: see `{status}` in docs/predict.md.")
        return int(rows[0])

    def _find_scored_rows(self) -> np.ndarray:
        rows = np.flatnonzero(self.patients["probability"].notna())
        if not len(rows):
            raise UserError("No patient has a score to explain. Score them with no explanation, and read `status`.")
        return rows
