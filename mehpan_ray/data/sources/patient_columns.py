"""The further columns of `patients` that a study names, as groups or as existing scores."""

from dataclasses import dataclass

import numpy as np
import pyarrow.compute as pc

from mehpan_ray.data.days import MISSING_DAY, find_last_days
from mehpan_ray.data.sources.maps import NULL_MARKERS
from mehpan_ray.data.sources.view_reader import ViewReader
from mehpan_ray.data.sources.views import View


@dataclass(frozen=True, kw_only=True)
class PatientColumn:
    """The rows that have a value. A patient has several where `patients` has several periods."""

    patient: np.ndarray
    start: np.ndarray  # of the row's period; -MISSING_DAY if unknown
    value_index: np.ndarray
    values: np.ndarray  # str, sorted; the first is empty

    def select_indices(self, day: np.ndarray) -> np.ndarray:
        """Return each patient's index into `values`, from the last period that has started by `day`.

        It is 0 for a patient with no such row, or with several that disagree.
        """
        start = np.where(self.start <= day[self.patient], self.start, MISSING_DAY)
        is_latest = start == find_last_days(self.patient, start, len(day))[self.patient]
        patient, value_index = self.patient[is_latest], self.value_index[is_latest]
        indices = np.zeros(len(day), int)
        indices[patient] = value_index
        indices[patient[indices[patient] != value_index]] = 0
        return indices


def read_patient_column(view: View, reader: ViewReader) -> PatientColumn:
    patient = reader.filter_rows(view)
    cells = view.texts["cell"]
    texts = ["" if text in NULL_MARKERS else text for text in pc.utf8_trim_whitespace(cells.values).to_pylist()]
    values, ranks = np.unique(np.array(texts), return_inverse=True)
    value_index = ranks[cells.index]
    has_value = value_index > 0
    start = view.numbers["observed_from"][has_value]
    return PatientColumn(
        patient=patient[has_value],
        start=np.where(start < MISSING_DAY, start, -MISSING_DAY),
        value_index=value_index[has_value],
        values=values,
    )
