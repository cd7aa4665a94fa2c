"""The concepts that ICD-9 and ICD-10 diagnosis tokens share: ICD-10 category, CCS category and ICD-10 chapter."""

from collections import defaultdict
from collections.abc import Callable
from functools import cache
from typing import Literal

from mehpan_ray.data.codes.equivalents import get_complete_codes, get_equivalents
from mehpan_ray.data.codes.icd_tables import (
    get_category,
    get_icd_system,
    list_ancestors,
    load_ccs,
    load_chapter_titles,
)

ConceptLevel = Literal["category", "ccs", "chapter"]


@cache
def get_concept(token: str, level: ConceptLevel) -> str:
    """Return the concept of a diagnosis token, such as E11, CCS49 or E00-E89 for 25000, or "" if it has none."""
    system = get_icd_system(token)
    if system is None:
        return ""
    if level == "chapter":
        category = get_concept(token, "category")
        return next((chapter for chapter in load_chapter_titles() if chapter[:3] <= category <= chapter[-3:]), "")
    if level == "category":
        return get_category(token) if system == "icd10" else _find_heaviest_group(token, get_equivalents, get_category)
    get_icd9_codes = get_complete_codes if system == "icd9" else get_equivalents
    return _find_heaviest_group(token, get_icd9_codes, lambda code: load_ccs()[0].get(code, ""))


def _find_heaviest_group(
    token: str, get_weighted_codes: Callable[[str], dict[str, float]], get_group: Callable[[str], str]
) -> str:
    """Return the group with the most weight among the codes of `token`, or of its nearest ancestor that has any."""
    weights: dict[str, float] = defaultdict(float)
    for code, weight in next(filter(None, map(get_weighted_codes, list_ancestors(token))), {}).items():
        weights[get_group(code)] += weight
    return max(sorted(weights), key=lambda group: round(weights[group], 9), default="")
