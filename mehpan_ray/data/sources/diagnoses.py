"""Turns a view with a `code` column into rows that each have one code of a known meaning."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
import pyarrow as pa

from mehpan_ray.data.codes import inference as code_inference
from mehpan_ray.data.codes.inference import EITHER_ICD
from mehpan_ray.data.codes.sets import parse_code_set
from mehpan_ray.data.codes.systems import CONFIRMED, ICD_SYSTEMS, STATUSES, SYSTEMS, Code
from mehpan_ray.data.days import MISSING_DAY
from mehpan_ray.data.sources.code_cells import parse_cell
from mehpan_ray.data.sources.value_parsing import MISSING_WORDS
from mehpan_ray.data.sources.views import DictionaryColumn
from mehpan_ray.data.study import Study


@dataclass(frozen=True, kw_only=True)
class CodedRows:
    patient: np.ndarray
    day: np.ndarray  # MISSING_DAY if unknown
    kind: np.ndarray
    code_index: np.ndarray  # into `codes`
    codes: list[Code]  # the text is empty where the cell holds no code
    delay_days: np.ndarray | None = None  # from `day` until the code was known; None if 0 for every row

    @property
    def known_day(self) -> np.ndarray:
        return (
            self.day
            if self.delay_days is None
            else np.where(self.day < MISSING_DAY, self.day + self.delay_days, self.day)
        )

    def find_rows(self, predicate: Callable[[Code], bool]) -> np.ndarray:
        """Return the mask of the rows whose code satisfies `predicate`."""
        mask = np.array([predicate(code) for code in self.codes], bool)
        return mask[self.code_index] if mask.any() else np.broadcast_to(False, len(self.code_index))

    def count_rows_by_code(self) -> np.ndarray:
        return np.bincount(self.code_index, minlength=len(self.codes))

    def select(self, rows: np.ndarray) -> "CodedRows":
        return replace(
            self,
            patient=self.patient[rows],
            day=self.day[rows],
            kind=self.kind[rows],
            code_index=self.code_index[rows],
            delay_days=None if self.delay_days is None else self.delay_days[rows],
        )


def decode_rows(
    *,
    patient: np.ndarray,
    day: np.ndarray,
    kind: np.ndarray,
    cell: DictionaryColumn,
    concept: DictionaryColumn,
    system: np.ndarray,
    status: np.ndarray,
    study: Study,
    delay_days: np.ndarray | None = None,
) -> CodedRows:
    """Return a row for each code in each `cell`. `system` and `status` are indices into SYSTEMS and STATUSES."""
    entry_index, entries = _encode_combinations([cell.index, concept.index, system, status])
    cells = code_inference.detach_certainty([text.strip() for text in cell.values.to_pylist()])
    concepts = ["" if text == "0" else text for text in concept.values.to_pylist()]
    default_system = study.code_system or "unknown"
    has_read_codes = _lists_read_codes(study) or code_inference.is_read_column([text for text in cells if text])

    def parse_entry(cell_index: int, concept_index: int, system_index: int, status_index: int) -> list[Code]:
        text = cells[cell_index]
        concept_id = concepts[concept_index]
        row_status = STATUSES[status_index]
        name = SYSTEMS[system_index] if system_index else default_system
        # NA may be a code, but not where a concept could replace it.
        if not text.strip(".") or (text.lower() in MISSING_WORDS and (concept_id or text.upper() != "NA")):
            return [Code(concept_id, "omop", True, row_status, concept_id)]
        if name == "unknown" and has_read_codes and code_inference.has_read_form(text):
            name = "read"
        return [
            Code(
                parsed.text,
                name,
                is_declared=name != "unknown",
                status=parsed.status if row_status == CONFIRMED else row_status,
                concept=parsed.text if name == "omop" else concept_id if index == 0 else "",
                ambiguity=parsed.ambiguity,
            )
            for index, parsed in enumerate(parse_cell(text, name))
        ] or [Code("", name, True)]

    index_by_code: dict[Code, int] = {}
    indices_by_entry = [
        [index_by_code.setdefault(code, len(index_by_code)) for code in parse_entry(*entry)] for entry in entries
    ]
    codes = list(index_by_code)
    rows = _assign_codes(
        CodedRows(patient=patient, day=day, kind=kind, code_index=entry_index, codes=codes, delay_days=delay_days),
        indices_by_entry,
    )
    codes = code_inference.normalize_column(codes, check_zeros="leading_zeros" not in study.skip_checks)
    if any(concepts):
        row_counts = rows.count_rows_by_code().tolist()
        codes = code_inference.override_contradicted_sources(codes, row_counts)
    return _resolve_icd_revisions(replace(rows, codes=codes))


def _lists_read_codes(study: Study) -> bool:
    items = {item for definition in study.cohort.definitions.values() for item in definition.code_items}
    return any(term.systems == ("read",) and term.is_well_formed for term in parse_code_set(items))


def _encode_combinations(columns: list[np.ndarray]) -> tuple[np.ndarray, list[tuple[int, ...]]]:
    """Return each row's index into the distinct combinations of the integer `columns`, and those combinations."""
    if not len(columns[0]):
        return np.zeros(0, np.int32), []
    minimums = [int(column.min()) for column in columns]
    sizes = [int(column.max()) - minimum + 1 for column, minimum in zip(columns, minimums, strict=True)]
    key: np.ndarray = np.zeros(len(columns[0]), np.int32 if np.prod(sizes, dtype=float) < 2**31 else np.int64)
    for column, minimum, size in zip(columns, minimums, sizes, strict=True):
        if size > 1:
            key *= size
            key += column - minimum
    encoded = pa.array(key).dictionary_encode()
    values = np.unravel_index(encoded.dictionary.to_numpy(), sizes)
    combinations = zip(
        *((value + minimum).tolist() for value, minimum in zip(values, minimums, strict=True)), strict=True
    )
    return encoded.indices.to_numpy().astype(np.min_scalar_type(len(encoded.dictionary))), list(combinations)


def _assign_codes(rows: CodedRows, indices_by_entry: list[list[int]]) -> CodedRows:
    """Replace each row, whose `code_index` is still that of its entry, by one row for each code of the entry."""
    code_counts = np.array([len(indices) for indices in indices_by_entry], np.int64)
    code_indices = np.fromiter(chain.from_iterable(indices_by_entry), np.min_scalar_type(len(rows.codes)))
    if len(code_indices) == len(code_counts):
        return replace(rows, code_index=code_indices[rows.code_index])
    repeats = code_counts[rows.code_index]
    repeated = rows.select(np.repeat(np.arange(len(repeats)), repeats))
    offset_in_cell = np.arange(len(repeated.day)) - np.repeat(np.cumsum(repeats) - repeats, repeats)
    entry_offsets = np.cumsum(code_counts) - code_counts
    return replace(repeated, code_index=code_indices[entry_offsets[repeated.code_index] + offset_in_cell])


def _resolve_icd_revisions(rows: CodedRows) -> CodedRows:
    """Give each E or V code that fits both ICD-9 and ICD-10 the revision of the other codes around it."""
    ambiguous_indices = [index for index, code in enumerate(rows.codes) if code.system == EITHER_ICD]
    if not ambiguous_indices:
        return rows
    votes = np.array([_get_revision_vote(code) for code in rows.codes], np.int8)
    codes = list(rows.codes)
    has_icd9, has_icd10 = votes.min() < 0, votes.max() > 0
    for index in ambiguous_indices:
        is_icd9 = has_icd9 or (not has_icd10 and codes[index].text[0] == "V")
        codes[index] = codes[index]._replace(system="icd9" if is_icd9 else "icd10")
    if not (has_icd9 and has_icd10):
        return replace(rows, codes=codes)

    # With both revisions in the table, the patient's other codes of that day decide, or else all patients' codes do.
    icd10_index = np.zeros(len(codes), np.int64)
    icd10_index[ambiguous_indices] = len(codes) + np.arange(len(ambiguous_indices))
    codes += [codes[index]._replace(system="icd10") for index in ambiguous_indices]
    ambiguous_rows = np.flatnonzero(icd10_index[rows.code_index])
    row_votes = votes[rows.code_index]
    visit = rows.patient.astype(np.int64) << 32 | rows.day.astype(np.int64) & 0xFFFFFFFF
    visit_index = pa.array(visit).dictionary_encode().indices.to_numpy()
    visit_votes = np.bincount(visit_index, row_votes)[visit_index[ambiguous_rows]]
    days, day_index = np.unique(rows.day[row_votes != 0], return_inverse=True)
    day_votes = np.interp(rows.day[ambiguous_rows], days, np.sign(np.bincount(day_index, row_votes[row_votes != 0])))
    icd10_rows = ambiguous_rows[np.where(visit_votes != 0, visit_votes, day_votes) > 0]
    code_index = rows.code_index.astype(np.int32)
    code_index[icd10_rows] = icd10_index[code_index[icd10_rows]]
    return replace(rows, code_index=code_index, codes=codes)


def _get_revision_vote(code: Code) -> int:
    """Return -1 for a code that shows ICD-9, 1 for one that shows ICD-10, and else 0."""
    if code.system not in ICD_SYSTEMS or code.is_overridden or code.text[:1] == "V":
        return 0
    return -1 if code.system == "icd9" else 1
