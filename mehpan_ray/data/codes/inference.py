"""Decides what a table's codes mean from the whole column: their system, their lost zeros, and OMOP contradictions."""

import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Sequence

from mehpan_ray.data.codes import icd9
from mehpan_ray.data.codes.shipped_sets import CODE_SETS
from mehpan_ray.data.codes.systems import ICD_SYSTEMS, Code, infer_icd_systems, normalize_code

EITHER_ICD = "icd9 or icd10"  # the system of an E or V code until its row's neighbors decide it
_READ_CODE = re.compile(r"[A-HJ-Za-z0-9][A-Za-z0-9]{0,4}\.*(\d\d)?")
_READ_ONLY_CODE = re.compile(r"\w{1,4}\.+(?<=^.{5})(\d\d)?|X[a-zA-Z]\w{3}")
_ATTACHED_CERTAINTY = re.compile(r"([A-Z]\d\d(?:\.?\d\d?|\.?-)?)([LRB]?[GVAZ][LRB]?)")
# The first category of each ICD-9 chapter, and the first letter of that chapter in ICD-10.
_ICD9_CHAPTERS = dict(
    zip(
        (0, 140, 240, 280, 290, 320, 390, 460, 520, 580, 630, 680, 710, 740, 760, 780, 800),
        "ACECFGIJKNOLMQPRS",
        strict=True,
    )
)
_CIRCULATORY_CONCEPTS = {
    item.partition(":")[2] for items in CODE_SETS.values() for item in items if item.startswith(("omop:", "=omop:"))
}


def is_read_column(cells: Sequence[str]) -> bool:
    """Whether at least a fifth of the distinct `cells` have a form that only Read codes have, such as G30.."""
    return 5 * sum(bool(_READ_ONLY_CODE.fullmatch(cell)) for cell in cells) >= max(len(cells), 1)


def has_read_form(cell: str) -> bool:
    return len(cell) in (5, 7) and bool(_READ_CODE.fullmatch(cell))


def detach_certainty(cells: list[str]) -> list[str]:
    """Turn I21.9A into `I21.9 A` where the column follows ICD-10-GM. Elsewhere such a letter is part of the code."""
    matches = [_ATTACHED_CERTAINTY.fullmatch(cell) for cell in cells]
    if 10 * sum("G" in match[2] for match in matches if match) < 3 * len(cells):
        return cells
    return [f"{match[1]} {match[2]}" if match else cell for cell, match in zip(cells, matches, strict=True)]


def normalize_column(codes: list[Code], *, check_zeros: bool) -> list[Code]:
    """Return `codes`, whose texts are as written, with normalized texts and with a system where it can be inferred."""
    texts = [code.text for code in codes if code.system != "read"]
    # 412.0 is the float 412 only in a column with no decimals; 4019.0 always is.
    is_float = any(re.fullmatch(r"\d{4,}\.0+", text) for text in texts)
    float_pattern = (
        r"(\d+)\.0+" if is_float and not any(re.fullmatch(r"\d+\.\d*[1-9]\d*", t) for t in texts) else r"(\d{4,})\.0+"
    )

    def remove_float_format(text: str) -> str:
        if integer := re.fullmatch(float_pattern, text):
            return integer[1]
        return f"{float(text):.2f}".removesuffix("0") if re.fullmatch(r"\d{1,3}\.\d{5,}", text) else text

    codes = [code._replace(text=remove_float_format(code.text)) if code.text[:1].isdigit() else code for code in codes]
    numbers = {code.text for code in codes if _is_undotted_number(code)}
    undeclared_numbers = {code.text for code in codes if _is_undotted_number(code) and not code.is_declared}
    is_local = bool(undeclared_numbers) and icd9.is_local_dictionary(undeclared_numbers)
    has_lost_zeros = check_zeros and bool(numbers) and icd9.has_lost_zeros(numbers, is_float=is_float)
    max_length = 5 if any(len(number) > 3 for number in numbers) else 3  # 3 for categories, or with dots
    has_concepts = any(code.concept for code in codes)

    def normalize(code: Code) -> Code:
        if _is_undotted_number(code) and is_local and not code.is_declared:
            code = code._replace(is_overridden=True) if has_concepts else code._replace(ambiguity="local_dictionary")
        elif _is_undotted_number(code) and has_lost_zeros:
            padded_codes = icd9.list_zero_padded_codes(code.text, max_length)
            if len(padded_codes) == 1 and code.text not in icd9.load_valid_codes():
                code = code._replace(text=padded_codes[0])
            elif padded_codes:
                code = code._replace(is_overridden=True) if code.concept else code._replace(ambiguity="leading_zeros")
        return code._replace(text=normalize_code(code.text, code.system), system=_infer_system(code))

    return [normalize(code) for code in codes]


def override_contradicted_sources(codes: list[Code], row_counts: Sequence[int]) -> list[Code]:
    """Mark each OMOP source value that looks like ICD, but from another chapter than its row's concept."""
    concepts_by_text = defaultdict(set)
    for code in codes:
        concepts_by_text[code.text].add(code.concept)
    # A combination code has several concepts, from several chapters, so it does not show the chapter of any.
    chapter_counts: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for code, row_count in zip(codes, row_counts, strict=True):
        if code.concept and (chapter := _get_chapter(code)) and len(concepts_by_text[code.text] - {""}) == 1:
            chapter_counts[code.concept, code.system][chapter] += row_count
    chapters = {
        key: chapter
        for key, counts in chapter_counts.items()
        for chapter, n in counts.items()
        if 2 * n > counts.total()
    }

    # ICD-9 and ICD-10 put some concepts in different chapters, so across the two only a majority of rows is evidence.
    agreement: dict[bool, int] = defaultdict(int)
    for code, row_count in zip(codes, row_counts, strict=True):
        expected = "I" if code.concept in _CIRCULATORY_CONCEPTS else None
        is_number = code.text.isdigit()
        expected = expected or (chapters.get((code.concept, "icd10")) if is_number else None)
        if expected and (_get_chapter(code) or _is_undotted_number(code)):
            agreement[is_number] += row_count if _get_chapter(code) == expected else -row_count

    def is_contradicted(code: Code) -> bool:
        chapter = _get_chapter(code)
        is_local = agreement[code.text.isdigit()] < 0
        return bool(chapter) and (is_local or chapters.get((code.concept, code.system), chapter) != chapter)

    return [code._replace(is_overridden=True) if is_contradicted(code) else code for code in codes]


def _is_undotted_number(code: Code) -> bool:
    return code.system in ("unknown", "icd9") and len(code.text) <= 5 and code.text.isascii() and code.text.isdigit()


def _infer_system(code: Code) -> str:
    if code.system not in ("unknown", "icd9"):
        return code.system
    systems = infer_icd_systems(code.text)
    if code.system == "icd9":  # a column that was not updated when the hospital changed to ICD-10
        return "icd10" if systems == ("icd10",) and code.text[0].upper() not in "EVM" else "icd9"
    if len(systems) == 2:
        return "icd9" if re.fullmatch(r"[Vv]\d\d\.?\d\d", code.text) else EITHER_ICD
    return systems[0] if systems else "unknown"


def _get_chapter(code: Code) -> str | None:
    """Return the ICD-10 letter of the chapter of `code`, or None for a status, an external cause or another system."""
    if code.system not in ICD_SYSTEMS or code.is_declared:
        return None
    if code.text.isdigit():
        starts = list(_ICD9_CHAPTERS)
        return _ICD9_CHAPTERS[starts[bisect_right(starts, int(code.text[:3])) - 1]]
    letter = code.text[0].translate(str.maketrans("BDHT", "ACGS"))
    return letter if code.system == "icd10" and letter < "U" else None
