"""Parses the text of one cell into the codes that it holds, each with its status."""

import re
import unicodedata
from decimal import Decimal
from typing import NamedTuple

from mehpan_ray.data.codes.systems import CONFIRMED, HISTORY, UNCONFIRMED
from mehpan_ray.data.sources.maps import CERTAINTY_LETTERS

MAX_EXACT_DIGITS = 15  # of a number that passed through a double
_SINGLE_WORD = re.compile(r"[A-Za-z0-9.]+")
_WRAPPED = re.compile(r"""=\s*"(.*)"|'([^']*)'?|"([^"]*)\"""")
_SCIENTIFIC = re.compile(r"-?\d(\.\d+)?[Ee]\+\d{1,3}|-?\d\.\d+E\d\d?")
_DOTTED = r"[A-Z]\d[\dAB]\.[0-9A-Z]{1,4}|E?\d{3}\.\d\d?"
_UNDOTTED_ICD10 = r"[A-Z]\d[\dAB](?:[\dX][0-9A-Z]{0,3}|A\d)?"
_CODE = re.compile(rf"(?:{_DOTTED}|{_UNDOTTED_ICD10}|\d\d?\.\d\d?|\d{{3,18}})(?:\.?-|\.)?", re.IGNORECASE)
_CODE_LIST = re.compile(rf"(?:{_CODE.pattern}(?:[;|, ]++|$))++")
_EMBEDDED_CODE = re.compile(rf"(?<![\w.])(?:{_DOTTED}|{_UNDOTTED_ICD10})(?!\w)")
_SYSTEM_PREFIX = re.compile(r"\b(?:ICD[- ]?(?:9|10)(?:[- ]?(?:CM|GM))?|SNOMED(?:[- ]?CT)?|SCT)[:/ ]+", re.IGNORECASE)
_WORD_SEPARATOR = re.compile(r"""(?:[\s/+&†‡*!#^:=_~\\\[\]{}()"']|\band\b|(?<=\w)-(?=[A-Z]?\d\d)|\s-)+""")
_MARKER = re.compile(r"[LRB]?([GVAZ]?)[LRB]?")  # ICD-10-GM's certainty and side
_QUALIFIERS = {
    UNCONFIRMED: r"\?|\b(?:r/o|rule[ds]?[- ]?out|excluded|refuted|suspect(?:ed)?|susp|possible|probable|provisional|"
    r"preliminary|query|unconfirmed|not confirmed|family history of|v\. ?a|verdacht(?: auf)?|ausschluss|"
    r"ausgeschlossen)\b\.?",
    HISTORY: r"\b(?:h/o|s/p|hx(?: of)?|history(?: of)?|status post|z\. ?n|zustand nach)\b\.?",
}
_QUALIFIER = re.compile("|".join(f"(?P<{name}>{text})" for name, text in _QUALIFIERS.items()), re.IGNORECASE)


class CellCode(NamedTuple):
    text: str  # as written
    status: str = CONFIRMED
    ambiguity: str = ""


def unwrap_cell(cell: str) -> str:
    """Remove what a spreadsheet adds to keep a number as text: `="0410"` and `'0410` are 0410."""
    cell = cell.strip()
    wrapped = _WRAPPED.fullmatch(cell)
    return (wrapped[1] or wrapped[2] or wrapped[3] or "").strip() if wrapped else cell


def is_scientific(text: str) -> bool:
    return bool(_SCIENTIFIC.fullmatch(text.replace(",", ".")))


def expand_scientific(text: str) -> str | None:
    """Return the integer that `text` writes in scientific notation, or None if digits may have been rounded away."""
    digits = format(Decimal(text.replace(",", ".")).normalize(), "f")
    has_all_digits = len(re.sub(r"\D", "", re.split("[Ee]", text)[0])) >= len(digits.lstrip("-"))
    # R writes 1e+05 where that is shorter, and Java writes 1.2E7 exactly. A spreadsheet writes E+, and rounds.
    is_shortest_form = ("e" in text and len(text) < len(digits)) or "+" not in text
    is_exact = (has_all_digits or is_shortest_form) and len(digits) <= MAX_EXACT_DIGITS and "." not in digits
    return digits if is_exact else None


def parse_cell(cell: str, system: str) -> list[CellCode]:
    """Return the codes in `cell`. Text in which no code is recognized is one code, such as a local name."""
    if _SINGLE_WORD.fullmatch(cell) and not is_scientific(cell):
        return [CellCode(cell)]
    cell = unwrap_cell(unicodedata.normalize("NFKC", cell))
    if is_scientific(cell):
        digits = expand_scientific(cell)
        return [CellCode(digits or cell, ambiguity="" if digits else "rounded")]
    if system in ("read", "omop", "other"):
        parts = re.split(r"[;|]" if system == "other" else r"[;|,\s]", cell)
        return [CellCode(part.strip()) for part in parts if part.strip()]
    if re.fullmatch(r"[A-Za-z]?\d+,\d\d?", cell):  # a decimal comma
        return [CellCode(cell.replace(",", "."))]
    if block := re.fullmatch(r"(([A-Z])\d\d) ?- ?\2\d\d", cell):  # a block, such as I20-I25
        return [CellCode(block[1])]
    if _CODE_LIST.fullmatch(cell):  # the common case, at a fraction of the cost
        return [CellCode(text) for text in re.findall("[^;|, ]+", cell)]

    codes: list[CellCode] = []
    clause_start = 0
    text = re.sub(r"^([A-Z]) (?=\d\d)", r"\1", _SYSTEM_PREFIX.sub("", cell))
    for clause in re.split(r"[;|,\n、]", text):
        if (qualifier := _QUALIFIER.fullmatch(clause.strip(" ()"))) and codes:  # "I21.9, ruled out"
            codes[clause_start:] = [code._replace(status=str(qualifier.lastgroup)) for code in codes[clause_start:]]
        elif clause_codes := _parse_clause(clause):
            clause_start = len(codes)
            codes += clause_codes
    if not codes and re.fullmatch(r"[^\s;|]+([;|] ?[^\s;|]+)+", cell):
        return [CellCode(part.strip()) for part in re.split("[;|]", cell)]
    return codes if any(not code.ambiguity for code in codes) else [CellCode(cell), *codes]


def _parse_clause(clause: str) -> list[CellCode]:
    """Parse codes, then any description. A qualifier counts before the description, or as the last word."""
    qualifier = _QUALIFIER.search(clause)
    words = [word for word in _WORD_SEPARATOR.split(_QUALIFIER.sub(" ", clause)) if word.strip("-.")]
    codes: list[CellCode] = []
    description = ""
    for index, word in enumerate(words):
        if _CODE.fullmatch(word):
            codes.append(CellCode(word))
        elif codes and (marker := _MARKER.fullmatch(word.upper())):
            codes[-1] = codes[-1]._replace(status=CERTAINTY_LETTERS.get(marker[1], codes[-1].status))
        else:
            description = " ".join(words[index:])
            break
    embedded = _EMBEDDED_CODE.findall(description)
    if not codes and embedded and re.search(rf"[(\[]{re.escape(embedded[-1])}[)\]]\s*$", clause):  # "Stroke (I64)"
        codes.append(CellCode(embedded.pop()))
    if qualifier:
        text_before, text_after = clause[: qualifier.start()], clause[qualifier.end() :]
        is_certain = not (re.search("[A-Za-z]{3}", text_before) and re.search(r"\w", text_after))
        status, ambiguity = (str(qualifier.lastgroup), "") if is_certain else (CONFIRMED, "text")
        # The titles of V and Z codes have these words themselves: "Z86.73 Personal history of stroke".
        codes = [
            code if code.text[0] in "VZ" and description else CellCode(code.text, status, ambiguity) for code in codes
        ]
    return codes + [CellCode(text, ambiguity="text") for text in embedded]
