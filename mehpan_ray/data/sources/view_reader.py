"""Reads the columns common to all views: patient ids, reasons to leave a row out, and mapped values."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mehpan_ray.data.cohort.packing import select_rows
from mehpan_ray.data.sources import maps
from mehpan_ray.data.sources.ingestion_report import NO_PATIENT_ID, READ, IngestionReport
from mehpan_ray.data.sources.patient_ids import check_ids_join, normalize_ids
from mehpan_ray.data.sources.views import DictionaryColumn, View
from mehpan_ray.data.study import Study
from mehpan_ray.errors import UserError

MAX_LENGTHS = {"patient_id": 256, "code": 1000, "death_cause": 1000, "cell": 200}
MAX_CODE_COUNT = 5_000_000
MAX_VALUES_SHOWN = 10
_OPTIONAL_VIEWS = ("labels", "procedures", "measurements")  # reported only where the extract has them


class ViewReader:
    def __init__(self, views: Mapping[str, View], study: Study, ingestion_report: IngestionReport) -> None:
        self._study = study
        self._ingestion_report = ingestion_report
        self._reported_views = (*(table.name for table in study.event_tables), "patients", "labels")
        for view in views.values():
            _check_limits(view)
        self._ids = {
            name: normalize_ids(view.texts["patient_id"].values, name)
            for name, view in views.items()
            if "patient_id" in view.texts
        }
        check_ids_join({name: self._ids[name] for name in self._reported_views})
        self.patient_ids = pa.concat_arrays(list(self._ids.values())).unique().sort()[1:]  # the first is empty

    def filter_rows(self, view: View, exclusions: Mapping[str, np.ndarray] | None = None) -> np.ndarray:
        """Remove from `view` and count the rows with no id or in `exclusions`. Return the other rows' patients."""
        patient_index = pc.index_in(self._ids[view.name], self.patient_ids).fill_null(-1).to_numpy()
        patient = patient_index[view.texts["patient_id"].index]
        reason = view.texts["left_out"]
        reasons = sorted((text, index) for index, text in enumerate(reason.values.to_pylist()) if index)
        all_exclusions = {text: reason.index == index for text, index in reasons} | {NO_PATIENT_ID: patient < 0}
        is_counted = view.name in self._reported_views and (
            view.name not in _OPTIONAL_VIEWS or len(view) or view.name in self._ingestion_report.files
        )
        if is_counted:
            self._ingestion_report.add_rows(view.name, READ, len(view))
        ingestion_report = self._ingestion_report if is_counted else IngestionReport()
        row_mask = apply_exclusions(ingestion_report, view.name, all_exclusions | dict(exclusions or {}), len(view))
        if row_mask.all():
            return patient
        for column, texts in view.texts.items():
            view.texts[column] = DictionaryColumn(select_rows(texts.index, row_mask), texts.values)
        for column, values in view.numbers.items():
            view.numbers[column] = select_rows(values, row_mask)
        return patient[row_mask]

    def map_column(self, view: View, column: str, *, default: str | None) -> np.ndarray:
        """Return indices into the targets of `column`. A value in no map is reported, or with no `default` refused."""
        texts = view.texts[column]
        targets = self._get_targets(column)
        study_map = self._study.maps.get(column, {})  # type: ignore[call-overload]
        if len(view) and (invalid_targets := sorted(set(study_map.values()) - set(targets))):
            raise UserError(f"maps: a {column} is one of {', '.join(targets)}; got {invalid_targets[0]!r:.80}.")
        is_revision_1_input = self._study.input_revision == 1 and column in ("kind", "type")
        normalize = maps.normalize_label if is_revision_1_input else maps.normalize_value
        indices = np.array(maps.map_values(column, texts.values.to_pylist(), study_map, targets, normalize))
        if (indices < 0).any() and (unmapped := self._count_unmapped_values(texts, indices < 0)):
            if default is None:
                raise UserError(
                    f"{view.name}, column {column}: {sum(unmapped.values()):,} rows hold values that no map has: "
                    f"{', '.join(unmapped)}. Specify which of {', '.join(targets[1:])} each is, in the study file: "
                    f"maps: {{{column}: {{VALUE: {targets[1]}}}}}."
                )
            self._ingestion_report.unmapped[column] = unmapped
        indices = np.where(indices < 0, targets.index(default or "unknown"), indices).astype(np.uint8)
        return indices[texts.index] if len(indices) > 1 else np.broadcast_to(indices[0], len(view))

    def _get_targets(self, column: str) -> tuple[str, ...]:
        if column == "label":
            return maps.get_label_targets(self._study.cohort.outcome_code_sets)
        return maps.TARGETS[column]

    def _count_unmapped_values(self, texts: DictionaryColumn, is_unmapped: np.ndarray) -> dict[str, int]:
        row_counts = np.bincount(texts.index, minlength=len(is_unmapped)) * is_unmapped
        display_values = pc.if_else(
            pc.is_in(texts.values, self.patient_ids), "(a patient id)", texts.values
        ).to_pylist()
        ranked = sorted((-int(row_counts[i]), repr(display_values[i][:60])) for i in np.flatnonzero(row_counts))
        counts = {text: -negated_count for negated_count, text in ranked[:MAX_VALUES_SHOWN]}
        if other_count := int(row_counts.sum()) - sum(counts.values()):
            counts["(others)"] = other_count
        return counts


def apply_exclusions(
    ingestion_report: IngestionReport, table: str, exclusions: Mapping[str, np.ndarray], row_count: int
) -> np.ndarray:
    """Count each row under the first of its `exclusions`, and return the mask of the rows with none."""
    row_mask = np.ones(row_count, bool)
    for reason, mask in exclusions.items():
        if mask.any():
            ingestion_report.add_rows(table, reason, np.count_nonzero(mask & row_mask))
            row_mask &= ~mask
    return row_mask


def _check_limits(view: View) -> None:
    for column, texts in view.texts.items():
        if column in MAX_LENGTHS and pc.max(pc.utf8_length(texts.values)).as_py() > MAX_LENGTHS[column]:
            raise UserError(
                f"{view.name}: a {column} is over {MAX_LENGTHS[column]} characters. Is it the right column?"
            )
        if column == "code" and len(texts.values) > MAX_CODE_COUNT:
            raise UserError(f"{view.name} has over {MAX_CODE_COUNT:,} different codes. Is `code` the right column?")
