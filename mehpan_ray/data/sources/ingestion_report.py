"""Row counts by status: read, used, or the reason for exclusion. The statuses are stored in accounting.parquet."""

from dataclasses import dataclass, field
from typing import SupportsInt

READ = "read"
USED = "used"
DUPLICATE = "duplicate"
UNREADABLE = "unreadable date or number"
PLACEHOLDER_DATE = "placeholder date (before birth, or far from all other records)"
NO_PATIENT_ID = "no patient id"
NO_DATE = "no date"
NO_CODE = "no code"
NO_CERTAIN_CODE = "no certain code"
NO_LABEL = "no label"
_MISSING_VALUE_STATUSES = (UNREADABLE, NO_PATIENT_ID, NO_DATE, NO_CODE, NO_CERTAIN_CODE, NO_LABEL)
_UNMAPPED_DEFAULTS = {
    "kind": "other",
    "type": "unknown, unless the drug's name has a dose form",
    "sex": "unknown",
    "status": "confirmed",
}


@dataclass(kw_only=True)
class IngestionReport:
    layout: str = ""
    files: dict[str, dict[str, int]] = field(default_factory=dict)  # raw table -> status -> row count
    tables: dict[str, dict[str, int]] = field(default_factory=dict)  # view -> status -> row count
    unmapped: dict[str, dict[str, int]] = field(default_factory=dict)  # column -> value -> row count
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)  # limits of the labels, which every output repeats
    case_codes: dict[str, dict[str, int]] = field(default_factory=dict)  # outcome -> first code -> case count
    deaths_without_outcome: int | None = None  # patients labelled `none` who died within the horizon
    truncated_counts: dict[str, int] = field(default_factory=dict)  # table -> patients with over `max_events` events
    patient_columns: list[str] = field(default_factory=list)  # the names that `subgroups` can have
    sample_size_error: str | None = None  # why the cohort cannot be split, and the remedy

    def add_rows(self, table: str, status: str, row_count: SupportsInt) -> None:
        if row_count or status in (READ, USED):
            counts_by_status = self.tables.setdefault(table, {READ: 0})
            counts_by_status[status] = counts_by_status.get(status, 0) + int(row_count)

    def list_notes(self) -> list[str]:
        """Return the notes that are shown even without the full report."""
        notes = []
        if missing_count := self._count_rows(*_MISSING_VALUE_STATUSES):
            notes.append(f"{missing_count:,} rows were left out for a missing or unreadable id, date or code.")
        if placeholder_count := self._count_rows(PLACEHOLDER_DATE):
            notes.append(
                f"{placeholder_count:,} rows were left out for a {PLACEHOLDER_DATE}. To keep such dates, give the "
                "extract's range in the study file: cohort: {data_start: DATE, data_end: DATE}."
            )
        for column, counts_by_value in self.unmapped.items():
            values = ", ".join(f"{value} ({row_count:,} rows)" for value, row_count in counts_by_value.items())
            notes.append(
                f"No map has these values of {column}, so they count as {_UNMAPPED_DEFAULTS[column]}: {values}."
            )
        return notes + self.notes

    def describe_patient_columns(self) -> str:
        if not self.patient_columns:
            return "The extract has no table of patients."
        return f"The columns of the patients' table are {', '.join(self.patient_columns):.600}."

    def _count_rows(self, *statuses: str) -> int:
        sources = (*self.files.values(), *self.tables.values())
        return sum(counts_by_status.get(status, 0) for counts_by_status in sources for status in statuses)
