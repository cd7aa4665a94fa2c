"""Parses the items of a code set, and finds the codes that they match."""

import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from mehpan_ray.data.codes import icd9
from mehpan_ray.data.codes.shipped_sets import CODE_SETS
from mehpan_ray.data.codes.systems import ICD_PATTERNS, ICD_SYSTEMS, SYSTEMS, Code, infer_icd_systems, normalize_code

MAX_ITEM_LENGTH = 1000
_UNDECLARED = "undeclared"  # the index of codes whose system was inferred, for an item that names another system
_NON_ICD_SYSTEMS = ("unknown", "snomed", "omop", "other")
DASH = re.compile("[\u00ad\u2010-\u2015\u2212\ufe58\ufe63~\u301c]")
_PREFIXES = re.compile(rf"(=?)\s*(history\s*:)?\s*(?:({'|'.join(SYSTEMS)})\s*:)?\s*(.*)", re.IGNORECASE | re.DOTALL)
_WILDCARD_SUFFIX = re.compile(r"(?:\.?[*%]+|(?<=\d)\.?X+|\.[-_]+)$")
_ICD_ITEM = re.compile(r"(?:\d{3}|V\d\d|E\d{3})(?:\.?\d\d?)?|[A-Z]\d[\dAB](?:\.?[0-9A-Z]{1,4})?")
_ICD_PREFIX = re.compile(r"\d\d?|[A-Z]\d")


@dataclass(frozen=True, kw_only=True)
class Term:
    """Matches the code `low`, or with `high` every code from `low` up to those that start with `high`."""

    item: str  # as written
    systems: tuple[str, ...]
    low: str
    high: str | None = None
    pattern: str | None = None  # a further condition, for a wildcard inside a code
    is_exact: bool = False  # written with `=`: neither descendants nor a check for longer codes
    is_history: bool = False  # shows that the condition occurred, but not when
    is_shipped: bool = False
    is_well_formed: bool = True  # else it is a local code, or malformed if the data does not have it


def parse_code_set(items: Iterable[str]) -> list[Term]:
    """Each item is a shipped set's name, or `CODE`, `PREFIX*` or `LOW-HIGH` after any `=`, `history:` or `SYSTEM:`."""
    terms = []
    for item in dict.fromkeys(items):
        if len(item) > MAX_ITEM_LENGTH:
            raise ValueError(f"an item has at most {MAX_ITEM_LENGTH} characters; got {item!r:.80}.")
        if shipped_items := CODE_SETS.get(item.lower()):
            terms += [replace(term, is_shipped=True) for text in shipped_items for term in _parse_item(text)]
        else:
            terms += _parse_item(item)
    return terms


def parse_cause_set(items: Iterable[str]) -> list[Term]:
    """As `parse_code_set`, for causes of death: an item may also be a word, even the name of a shipped set."""
    terms = []
    for item in items:
        equals, _, system, body = _PREFIXES.findall(item)[0]
        is_word = not system and not re.fullmatch(r"[A-Za-z]?\d.*", body)
        if is_word:
            terms += [replace(term, item=item) for term in parse_code_set([f"{equals}other:{body}"])]
        if not is_word or item.lower() in CODE_SETS:
            terms += parse_code_set([item])
    return terms


def migrate_item(item: str) -> str:
    """Return a saved run's `item`. One that no longer parses matched a whole cell, which `other:` still does."""
    try:
        parse_code_set([item])
    except ValueError:
        return f"=other:{item}"[:MAX_ITEM_LENGTH]
    return item


def _parse_item(item: str) -> list[Term]:
    equals, history, system, body = _PREFIXES.findall(DASH.sub("-", unicodedata.normalize("NFKC", item)).strip())[0]
    system = system.lower()
    if not (body.strip(".*% ") if system else re.search(r"\d", body)):
        raise ValueError(f"{item!r:.80} is not a code, a range such as I10-I15, or one of {', '.join(CODE_SETS)}.")
    term = Term(item=item, systems=(), low="", is_exact=bool(equals), is_history=bool(history))
    if system in ("", *ICD_SYSTEMS) and (icd_term := _parse_icd_item(term, body.upper(), system)):
        return [icd_term]

    is_prefix = body.endswith(("*", "%")) and not equals and system not in ("snomed", "omop")
    body = body.rstrip("*%") if is_prefix else body
    if system in ("", "snomed", "omop"):
        is_well_formed = bool(re.fullmatch(r"\d+" if system == "omop" else r"\d{6,18}", body)) and not is_prefix
    elif system == "read":
        is_well_formed = bool(re.fullmatch(r"[A-Za-z0-9.]{1,5}(\d\d)?", body))
    else:
        is_well_formed = system not in ICD_SYSTEMS
    terms = []
    if system != "read":
        systems = (system, _UNDECLARED) if system else (*_NON_ICD_SYSTEMS, *ICD_SYSTEMS, _UNDECLARED)
        terms.append(replace(term, systems=systems, low=normalize_code(body, "other")))
    if system == "read" or not (system or is_well_formed):
        terms.append(
            replace(term, systems=("read",), low=body.rstrip(".") if is_prefix else normalize_code(body, "read"))
        )
    return [replace(term, high=term.low if is_prefix else None, is_well_formed=is_well_formed) for term in terms]


def _parse_icd_item(term: Term, body: str, system: str) -> Term | None:
    """Return `term` for an ICD code, wildcard or range in `body`, or None if it is none of them."""

    def find_systems(*codes: str) -> tuple[str, ...]:
        allowed = [(system,) if system else infer_icd_systems(code) for code in codes]
        return tuple(
            name
            for name, pattern in ICD_PATTERNS.items()
            if all(name in names for names in allowed) and all(re.fullmatch(pattern, c.replace(".", "")) for c in codes)
        )

    if ends := re.fullmatch(r"([A-Z]?\d[\w.*%]*) *- *([A-Z]?\d[\w.*%]*)", body):
        first, last = (_WILDCARD_SUFFIX.sub("", end).rstrip(".") for end in ends.groups())
        low, high = first.replace(".", ""), last.replace(".", "")
        systems = find_systems(first, last)
        if not systems or low[: len(high)] > high or not all(map(_ICD_ITEM.fullmatch, (first, last))):
            raise ValueError(
                f"{term.item!r:.80} is not a range from one ICD code up to another, such as I10-I15 or 401-405."
            )
        return replace(term, systems=systems, low=low, high=high)

    code = _WILDCARD_SUFFIX.sub("", body)
    text = code.replace(".", "")
    if code != body and (_ICD_ITEM.fullmatch(code) or _ICD_PREFIX.fullmatch(code)):
        systems = find_systems(code.ljust(3, "0"))
        return replace(term, systems=systems, low=text, high=text) if systems else None
    # A wildcard inside a code, as in 410.x1. In a longer ICD-10-CM code, X is a placeholder.
    if (inner := re.fullmatch(r"(\d{3}|[A-Z]\d\d)\.?[X*_?](\d)", body)) and (systems := find_systems(inner[1])):
        return replace(term, systems=systems, low=inner[1], high=inner[1], pattern=f"{inner[1]}.{inner[2]}")
    if _ICD_ITEM.fullmatch(body.removesuffix(".")) and (systems := find_systems(body)):
        return replace(term, systems=systems if system else (*systems, *_NON_ICD_SYSTEMS), low=text)
    return None


class CodeIndex:
    """Finds the indices in `codes` that a term matches, in time logarithmic in their number."""

    def __init__(self, codes: Sequence[Code], concepts_by_ancestor: Mapping[str, Sequence[str]]) -> None:
        """`concepts_by_ancestor` maps `SYSTEM:CODE` to its descendants, and `=SYSTEM:CODE` to its concept id."""
        self._concepts_by_ancestor = concepts_by_ancestor
        self._entries: dict[str, list[tuple[str, int]]] = defaultdict(list)
        self._indices_by_concept: dict[str, list[int]] = defaultdict(list)
        for index, code in enumerate(codes):
            if not code.is_overridden:
                self._entries[code.system].append((code.text, index))
            if not code.is_declared:
                self._entries[_UNDECLARED].append((code.text, index))
            if code.ambiguity == "leading_zeros":
                self._entries["icd9"] += [(text, index) for text in icd9.list_zero_padded_codes(code.text, 5)]
            if code.concept:
                self._indices_by_concept[code.concept].append(index)
        for entries in self._entries.values():
            entries.sort()

    def find_by_code(self, term: Term) -> list[int]:
        upper_bound = term.low if term.high is None else term.high + "\U0010ffff"
        indices = []
        for system in term.systems:
            entries = self._entries[system]
            matches = entries[bisect_left(entries, (term.low, 0)) : bisect_right(entries, (upper_bound, 2**62))]
            indices += [index for text, index in matches if not term.pattern or re.fullmatch(term.pattern, text)]
        return indices

    def find_by_concept(self, term: Term) -> list[int]:
        systems = [system for system in ("omop", "snomed") if system in term.systems]
        if not (systems and self._indices_by_concept) or (
            "icd9" in term.systems and term.low in icd9.load_valid_codes()
        ):
            return []
        concepts = [term.low] if "omop" in systems else []
        for system in systems:
            for prefix in ("=",) if term.is_exact else ("=", ""):
                concepts += self._concepts_by_ancestor.get(f"{prefix}{system}:{term.low}", ())
        return [index for concept in concepts for index in self._indices_by_concept.get(concept, ())]
