"""The records that match a definition, and the day on which they meet it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from mehpan_ray.data.codes.treatment_sets import TreatmentTerm, parse_treatment_item
from mehpan_ray.data.cohort.definition import TREATMENT_TABLES, CohortRules, Definition
from mehpan_ray.data.cohort.packing import EventRows
from mehpan_ray.data.days import MISSING_DAY, find_first_days
from mehpan_ray.data.schema import KINDS, PROCEDURES

_DAY_BITS = 32  # of a sort key, patient | day


@dataclass(frozen=True, kw_only=True)
class Records:
    """Rows of one table."""

    patient: np.ndarray
    day: np.ndarray  # MISSING_DAY if unknown
    code: np.ndarray  # an index into `names`
    names: Sequence[str]
    suffix: str  # follows a name in the counts of cases by code
    is_sufficient: bool = False  # one row meets the definition whatever its `min_count`, as a death does

    def select(self, code_mask: np.ndarray, kind: np.ndarray, kinds: Sequence[str]) -> "Records":
        """Return the rows whose code is in `code_mask`, and whose `kind` is one of `kinds` if there are any."""
        rows = np.flatnonzero(code_mask[self.code] if code_mask.any() else [])
        if kinds:
            rows = rows[has_kind(kind[rows], kinds)]
        return replace(self, patient=self.patient[rows], day=self.day[rows], code=self.code[rows])


def has_kind(kind: np.ndarray, kinds: Sequence[str]) -> np.ndarray:
    return np.isin(KINDS, kinds)[kind]


def find_met_days(sources: Sequence[Records], definition: Definition, patient_count: int) -> np.ndarray:
    """Return each patient's first day on which the records up to it meet `definition`, or MISSING_DAY."""
    met_days = np.full(patient_count, MISSING_DAY, np.int32)
    keys = [np.zeros(0, np.int64)]
    for records in sources:
        if records.is_sufficient or definition.min_count == 1:
            met_days = np.minimum(met_days, find_first_days(records.patient, records.day, patient_count))
        else:
            keys.append((records.patient.astype(np.int64) << _DAY_BITS) + records.day + MISSING_DAY)
    sorted_keys = np.sort(np.concatenate(keys))
    visits = sorted_keys[np.diff(sorted_keys, prepend=-1) > 0]  # a patient's records of one day count once
    patient, day = visits >> _DAY_BITS, (visits & 2**_DAY_BITS - 1) - MISSING_DAY
    last = np.arange(definition.min_count - 1, len(visits))
    first = last - (definition.min_count - 1)
    last = last[(patient[first] == patient[last]) & (day[last] - day[first] <= (definition.within_days or MISSING_DAY))]
    return np.minimum(met_days, find_first_days(patient[last], day[last], patient_count))


class TreatmentMatcher:
    """Matches the `medications` and `procedures` of each definition against the tables of those names."""

    def __init__(self, tables: Mapping[str, EventRows], rules: CohortRules) -> None:
        self._tables = tables
        self._definitions = rules.definitions
        self._vocabularies: dict[str, list[str]] = {
            table: tables[table].vocabulary.tolist() if table in tables and len(tables[table].day) else []
            for table in rules.treatment_tables
        }

    def find_records(self, definition: Definition, *, when_known: bool) -> Iterator[Records]:
        """With `when_known`, a procedure of a hospital stay is dated at discharge."""
        for table, vocabulary in self._vocabularies.items():
            if (terms := _parse_terms(definition, table)) and vocabulary:
                rows = self._tables[table]
                code_mask = np.zeros(len(vocabulary), bool)
                code_mask[[index for term in terms for index in term.find_codes(vocabulary)]] = True
                records = Records(
                    patient=rows.patient,
                    day=rows.known_day if when_known else rows.day,
                    code=rows.code,
                    names=vocabulary,
                    suffix=f" ({table[:-1]})",
                )
                yield records.select(code_mask, rows.kind, definition.kinds if table == PROCEDURES.name else [])

    def find_item_errors(self) -> Iterator[str]:
        """Yield a message for each item that matches no code, although longer codes start with it."""
        for key, table, terms in self._list_sets():
            vocabulary = self._vocabularies[table]
            for term in terms:
                is_missed = term.high is None and not term.is_exact and not term.find_codes(vocabulary)
                # A drug's or procedure's long number is not a category, whatever numbers start with it.
                is_category = not term.low.isdigit() or "." in term.item or len(term.low) <= 3
                if is_missed and is_category and replace(term, high=term.low).find_codes(vocabulary):
                    yield (
                        f"{key}: {term.item:.80} matches no code of {table}, and the extract has longer codes instead. "
                        f'Write {term.item:.80}* for every code that starts so, or "={term.item:.80}" for that code '
                        "alone."
                    )

    def find_warnings(self) -> Iterator[str]:
        for key, table, terms in self._list_sets():
            if not (vocabulary := self._vocabularies[table]):
                yield f"{key} lists {table}, and the extract has none."
            elif not any(term.find_codes(vocabulary) for term in terms):
                yield f"{key}: `{table}` matches no code of the extract's {table}."

    def _list_sets(self) -> list[tuple[str, str, list[TreatmentTerm]]]:
        """Return the key in the study file, the table and the terms of each set that has items."""
        return [
            (key, table, terms)
            for key, definition in self._definitions.items()
            for table in TREATMENT_TABLES
            if (terms := _parse_terms(definition, table))
        ]


def _parse_terms(definition: Definition, table: str) -> list[TreatmentTerm]:
    return [parse_treatment_item(item) for item in getattr(definition, table)]
