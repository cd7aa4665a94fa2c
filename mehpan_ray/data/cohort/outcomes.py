"""Matches an extract's codes against the cohort's code sets, and refuses a match whose meaning is not certain."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from mehpan_ray.data.codes.sets import CodeIndex, Term, parse_cause_set, parse_code_set
from mehpan_ray.data.codes.shipped_sets import CODE_SETS
from mehpan_ray.data.codes.systems import HISTORY, ICD_SYSTEMS, UNCONFIRMED, Code, infer_icd_systems
from mehpan_ray.data.cohort.definition import CohortRules
from mehpan_ray.data.sources.code_cells import MAX_EXACT_DIGITS
from mehpan_ray.errors import UserError

MIN_EXACT_FRACTION = 0.1  # of the rows at or below a listed category, for the category alone to be what was meant
MIN_SYSTEM_FRACTION = 0.05  # of the rows, for a code system to need items in each set
AMBIGUITY_MESSAGES = {
    "rounded": "were rounded as floating-point numbers, as a spreadsheet does to long codes ({examples}). Export the "
    "column as text, or leave these rows out with `unreadable: drop` in the study file.",
    "text": "have a code of a code set inside free text ({examples}), which may negate it or hold several codes. "
    "Put each code in a separate row, or leave these rows out with `unreadable: drop` in the study file.",
    "leading_zeros": "have ICD-9 codes that may have lost leading zeros as integers or floats ({examples}): 4109 "
    "is either 410.9 or 041.09. Export the column as text. If no zeros were lost, add "
    "`skip_checks: [leading_zeros]` to the study file.",
    "local_dictionary": "have numbers that match a code set as ICD-9 ({examples}), but many of the column's numbers "
    "are not ICD-9 codes. Name the system in the study file: `code_system: other` for local codes, which you "
    "then list under `cohort`, or `code_system: icd9`.",
}
NO_MATCH_WARNING = "The {outcome} outcome matches no diagnosis and no cause of death in this extract."
DROPPABLE_AMBIGUITIES = ("rounded", "text")
_HISTORY_TERMS = [term for term in parse_code_set(CODE_SETS) if term.is_history]


@dataclass(frozen=True, kw_only=True)
class Matches:
    """Masks over the codes of a CodeMatcher."""

    entry: np.ndarray
    exclusion: np.ndarray
    events: dict[str, np.ndarray]  # by outcome: the codes that date it
    history: dict[str, np.ndarray]  # by outcome: the codes that show it without dating it


@dataclass(frozen=True, kw_only=True)
class _CodeSet:
    name: str
    key: str  # in the study file, for messages
    terms: list[Term]
    is_whole_outcome: bool  # the outcome has no other source of records


class CodeMatcher:
    """Matches `codes` against the code sets that the definitions of `rules` have under `source_key`."""

    def __init__(
        self,
        codes: Sequence[Code],
        row_counts: np.ndarray,
        rules: CohortRules,
        ancestors: Mapping[str, Sequence[str]],
        source_key: Literal["codes", "death_causes"] = "codes",
    ) -> None:
        self._codes = codes
        self._row_counts = row_counts
        self._index = CodeIndex(codes, ancestors)
        self._has_default_outcomes = rules.outcomes is None
        self._source_key = source_key
        self._has_any_entry = source_key == "codes" and rules.entry.codes == ["any"]
        self._code_sets = [
            _CodeSet(
                name=key.rpartition(".")[2],
                key=key,
                terms=parse_code_set(definition.code_items)
                if source_key == "codes"
                else parse_cause_set(definition.death_causes),
                is_whole_outcome=index > 1 and definition.source_keys == (source_key,),
            )
            for index, (key, definition) in enumerate(rules.definitions.items())
        ]
        self._entry_set, self._exclusion_set, *self._outcome_sets = self._code_sets

    def match_codes(self) -> Matches:
        is_usable = np.array([bool(code.text) and code.status != UNCONFIRMED for code in self._codes], bool)
        has_history_status = np.array([code.status == HISTORY for code in self._codes], bool)
        is_history_code = self._build_mask(_HISTORY_TERMS)
        terms_by_outcome = {code_set.name: code_set.terms for code_set in self._outcome_sets}
        by_code = {name: self._build_mask(terms, by_concept=False) for name, terms in terms_by_outcome.items()}
        by_concept = {name: self._build_mask(terms, by_code=False) for name, terms in terms_by_outcome.items()}
        # Where a source value and its concept name different outcomes, the concept decides. A study's outcomes may
        # overlap, so a set that lists no ICD code does not contradict a source value.
        is_contradicted = np.zeros(len(self._codes), bool)
        for name, terms in terms_by_outcome.items():
            if self._has_default_outcomes or any(map(_is_icd_term, terms)):
                is_contradicted |= by_concept[name] & ~by_code[name]
        events = {}
        history = {}
        for name, terms in terms_by_outcome.items():
            is_match = is_usable & (by_concept[name] | (by_code[name] & ~is_contradicted))
            is_undated = is_history_code & ~self._build_mask([term for term in terms if _names_history_code(term)])
            is_undated |= has_history_status | self._build_mask([term for term in terms if term.is_history])
            is_undated &= self._source_key == "codes"  # a death has a date, whatever its cause
            events[name] = is_match & ~is_undated
            history[name] = is_match & is_undated
        return Matches(
            entry=is_usable & (self._has_any_entry | self._build_mask(self._entry_set.terms)),
            exclusion=is_usable & self._build_mask(self._exclusion_set.terms),
            events=events,
            history=history,
        )

    def check_ambiguous_codes(self) -> None:
        """Refuse codes with more than one possible meaning, unless no meaning is in a code set."""
        terms = [term for code_set in self._code_sets for term in code_set.terms]
        is_match = self._build_mask(terms, by_concept=False)
        is_icd_match = self._build_mask([term for term in terms if term.is_shipped or term.high], by_concept=False)
        # A spreadsheet keeps 15 digits of a longer number, and writes zeros for the rest.
        long_items = {term.low for term in terms if term.low.isdigit() and len(term.low) > MAX_EXACT_DIGITS}
        truncated_items = {item[:MAX_EXACT_DIGITS].ljust(len(item), "0") for item in long_items} - long_items
        indices_by_ambiguity: dict[str, list[int]] = {}
        for index, code in enumerate(self._codes):
            ambiguity = "rounded" if code.text in truncated_items else code.ambiguity
            is_relevant = (is_icd_match if ambiguity == "local_dictionary" else is_match)[index]
            if ambiguity and (is_relevant or ambiguity == "rounded") and self._row_counts[index]:
                indices_by_ambiguity.setdefault(ambiguity, []).append(index)
        for ambiguity, indices in indices_by_ambiguity.items():
            # A rounded number may be an id in the wrong column, so only its shape is shown.
            texts = {"#.##E+## or ###000" if ambiguity == "rounded" else self._codes[index].text for index in indices}
            cause = AMBIGUITY_MESSAGES[ambiguity].format(examples=", ".join(sorted(texts)[:5]))
            raise UserError(f"diagnoses, column code: {self._row_counts[indices].sum():,} rows {cause}")

    def find_item_errors(self) -> Iterator[str]:
        """Yield a message for each item that is malformed, or that misses the codes it was evidently meant for."""
        for code_set in self._code_sets:
            terms = code_set.terms
            matched_items = {term.item for term in terms if not term.is_well_formed and self._count_rows(term)}
            for item in dict.fromkeys(term.item for term in terms if not term.is_well_formed):
                if item not in matched_items:
                    yield (
                        f"{code_set.key}: {item!r:.80} is not a code in ICD or SNOMED form, and matches no code of the "
                        "extract. Write one code (I63.9), wildcard (I63.x) or range (I60-I69) in each item, or "
                        "`other:CODE` for a local code."
                    )
            for term, prefix, is_error in self._find_missed_codes(terms):
                if is_error:
                    yield (
                        f"{code_set.key}: {term.item} matches no other code than itself, and the extract has "
                        f"{'longer' if prefix == term.low else 'shorter'} codes instead. Write {prefix}* for every "
                        f'code that starts so, or "={term.item}" for that code alone.'
                    )

    def find_warnings(self, matches: Matches) -> Iterator[str]:
        """Yield the limits of the labels that follow from the code sets."""
        system_rows: Counter[str] = Counter()
        for code, row_count in zip(self._codes, self._row_counts.tolist(), strict=True):
            system_rows["other" if code.concept else code.system] += row_count
        for code_set in self._code_sets:
            name = code_set.name
            terms = code_set.terms
            if code_set.is_whole_outcome and not self._row_counts[matches.events[name]].any():
                yield NO_MATCH_WARNING.format(outcome=name)
                continue
            if terms and code_set is not self._entry_set and not self._row_counts[self._build_mask(terms)].any():
                yield f"{code_set.key}: `{self._source_key}` matches nothing in this extract."
            for term, prefix, is_error in self._find_missed_codes(terms):
                if not is_error:
                    yield f"In `{name}`, {term.item} does not match the extract's longer codes; {prefix}* would."
            for system in (*ICD_SYSTEMS, "snomed", "read") if self._source_key == "codes" else ():
                fraction = system_rows[system] / max(system_rows.total(), 1)
                if terms and fraction >= MIN_SYSTEM_FRACTION and not any(system in term.systems for term in terms):
                    yield f"`{name}` lists no {system} code, and {fraction:.0%} of the diagnoses are in that system."

    def _find_missed_codes(self, terms: list[Term]) -> Iterator[tuple[Term, str, bool]]:
        """Yield each single ICD code that misses related codes, their prefix, and whether that is an error."""
        is_match = self._build_mask(terms)
        listed_parents = {term.low[:length] for term in terms for length in range(3, len(term.low))}
        for term in terms:
            systems = tuple(system for system in term.systems if system in ICD_SYSTEMS)
            if (
                term.high
                or term.is_exact
                or not systems
                or not term.is_well_formed
                or re.fullmatch(r"\d{6,}", term.low)
            ):
                continue
            exact_count = self._count_rows(term)
            related = self._index.find_by_code(replace(term, systems=systems, high=term.low))
            if not exact_count and systems == ("icd9",) and term.low[3:].endswith("0"):  # 250.00 as a float is 250
                shortened = {term.low[:-1], term.low[:3] + term.low[3:].rstrip("0")}
                related += [i for low in shortened for i in self._index.find_by_code(replace(term, low=low))]
            if missed := [index for index in related if not is_match[index] and self._row_counts[index]]:
                is_rare = exact_count < MIN_EXACT_FRACTION * (exact_count + self._row_counts[missed].sum())
                prefix = min([term.low, *(self._codes[index].text for index in missed)], key=len)
                # A list with a category and some of its subcodes leaves the other subcodes out on purpose.
                yield term, prefix, is_rare and term.low not in listed_parents

    def _count_rows(self, term: Term) -> int:
        return int(self._row_counts[list({*self._index.find_by_code(term), *self._index.find_by_concept(term)})].sum())

    def _build_mask(self, terms: list[Term], *, by_code: bool = True, by_concept: bool = True) -> np.ndarray:
        mask = np.zeros(len(self._codes), bool)
        for term in terms:
            if by_code:
                mask[self._index.find_by_code(term)] = True
            if by_concept:
                mask[self._index.find_by_concept(term)] = True
        return mask


def _is_icd_term(term: Term) -> bool:
    """An item with no system, such as 22298006, has every system, so the form of its code decides."""
    return bool(set(term.systems) & set(infer_icd_systems(term.low.ljust(3, "0"))))


def _names_history_code(term: Term) -> bool:
    """Whether a user's `term` covers only history codes, such as I69*, and so asks for them as events."""
    ends = (term.low, term.high or term.low)
    return not term.is_shipped and any(all(end.startswith(other.low) for end in ends) for other in _HISTORY_TERMS)
