"""The titles of ICD tokens and of their concepts, for reports and explanations."""

import re
from collections.abc import Iterable
from functools import cache

from mehpan_ray.data.codes.icd9 import is_local_dictionary
from mehpan_ray.data.codes.icd_tables import (
    find_descendants,
    get_icd_system,
    list_ancestors,
    load_ccs,
    load_chapter_titles,
    load_titles,
)
from mehpan_ray.data.schema import DIAGNOSES, PROCEDURES

_PROCEDURE_CODE_LENGTH = 7  # ICD-10-PCS; the shorter ICD-9 procedure codes cannot be told from other systems' codes
_QUALIFIER_PATTERN = re.compile(
    r" with(out)? .*|( of| in)? unspecified (site|type|part|nature)\b| unspecified$|(other and )?unspecified ",
    re.IGNORECASE,
)


def get_titles(tokens: Iterable[str], table_name: str = DIAGNOSES.name) -> dict[str, str]:
    """Return the title of each of `tokens`, or "". Numbers get none if together they are not like ICD-9 codes."""
    titles = {str(token): get_title(str(token), table_name) for token in tokens}
    numbers = [token for token in titles if token.isdigit() and get_icd_system(token)]
    if table_name == DIAGNOSES.name and numbers and is_local_dictionary(numbers):
        titles.update(dict.fromkeys(numbers, ""))
    return titles


@cache
def get_title(token: str, table_name: str = DIAGNOSES.name) -> str:
    """Return the title of a token or of a concept from `get_concept`, or "" if it has none."""
    if table_name == PROCEDURES.name and len(token) == _PROCEDURE_CODE_LENGTH:
        return load_titles(table_name, "icd10").get(token, "")
    if table_name != DIAGNOSES.name:
        return ""
    if not (system := get_icd_system(token)):
        return load_chapter_titles().get(token) or load_ccs()[1].get(token, "")
    # National editions of ICD-10 extend its codes, but a number outside ICD-9 is from another system.
    prefixes = list_ancestors(token) if system == "icd10" else [token]
    return next(filter(None, (_summarize_titles(prefix, system) for prefix in prefixes)), "")


@cache
def _list_titled_codes(system: str) -> list[str]:
    return sorted(load_titles(DIAGNOSES.name, system))


def _summarize_titles(prefix: str, system: str) -> str:
    """Return a title for the codes that start with `prefix`. The tables have titles for complete codes only."""
    sorted_codes, titles = _list_titled_codes(system), load_titles(DIAGNOSES.name, system)
    codes = sorted_codes[find_descendants(sorted_codes, prefix)]
    if len(codes) <= 1:
        return titles[codes[0]] if codes else ""

    def rank_generality(code: str) -> tuple[bool, int, bool]:
        return code[len(prefix)] == "9", titles[code].lower().count("unspecified"), code[-1] in "89"

    def is_shared(word: str) -> bool:
        return 2 * sum(word in titles[code].lower() for code in codes) > len(codes)

    # The "unspecified" code's title, without its qualifiers, names the group, unless the codes have little in common.
    general_code = max(codes, key=rank_generality)
    title = _QUALIFIER_PATTERN.sub("", titles[general_code].partition(", ")[0]).strip()
    title = title[:1].upper() + title[1:]
    if general_code == f"{prefix}9" or all(map(is_shared, re.findall(r"\S{4,}", title.lower()))):
        return title
    return f"{title}, and related codes"
