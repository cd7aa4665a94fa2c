"""Parses the results that are not plain numbers: bounds, decimal commas, pairs, units and qualitative words."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Literal, NamedTuple

from mehpan_ray.data.schema import MEASUREMENTS
from mehpan_ray.data.units import find_conversion

DecimalMark = Literal[".", ","]
EXACT, BELOW, ABOVE = range(len(MEASUREMENTS.kinds))
NAN = float("nan")
MAX_TEXT_LENGTH = 60  # a longer text is a comment
_BOUND_KINDS = {
    **dict.fromkeys(("<=", "=<", "<", "\N{LESS-THAN OR EQUAL TO}", "less than", "below"), BELOW),
    **dict.fromkeys((">=", "=>", ">", "\N{GREATER-THAN OR EQUAL TO}", "greater than", "more than", "above"), ABOVE),
    **dict.fromkeys(("=", ""), EXACT),
}
_RESULT = re.compile(
    rf"(?P<bound>{'|'.join(_BOUND_KINDS)}) ?(?P<number>[-+]?(?:\d{{1,3}}(?:[ ']\d{{3}})+(?!\d)[.,]?\d*|[\d.,]*\d))"
    r"(?P<exponent>e[-+]?\d\d?)?(?: ?/ ?(?P<second>\d{2,3}))? ?(?P<suffix>.*)",
    re.IGNORECASE,
)
_NUMBERS = {
    mark: re.compile(rf"[-+]?(?:[1-9]\d{{0,2}}(?:[{separator} ']\d{{3}})+|\d*)(?:[{mark}]\d+)?")
    for mark, separator in (".,", ",.")
}
_FLAG = re.compile(r"\(?(hh?|ll?|high|low|[*!]+)\)?", re.IGNORECASE)  # a laboratory's mark on an abnormal value
# Each scale is a series of its own, with the scale's name as the unit.
_WORDS_BY_SCALE = {
    "positive": {
        0.0: "negative|neg|not detected|none detected|undetected|non reactive|nonreactive|absent|no|false",
        0.5: "trace|tr|equivocal|borderline",
        1.0: "positive|pos|detected|reactive|present|yes|true|+|1+",
        2.0: "++|2+",
        3.0: "+++|3+",
        4.0: "++++|4+",
    },
    "smoking": {
        0.0: "never smoker|never smoked|never smoked tobacco",
        1.0: "former smoker|ex smoker",
        2.0: "current smoker|current every day smoker|current some day smoker|smokes tobacco daily",
    },
}


class Result(NamedTuple):
    value: float = NAN
    kind: int = EXACT
    unit: str = ""  # written after the number
    scale: str = ""  # of a qualitative word
    second_value: float = NAN  # the 80 of 120/80
    is_ambiguous: bool = False  # as 1,234 is without a decimal mark


_RESULTS_BY_WORD = {
    word: Result(value, scale=scale)
    for scale, words_by_value in _WORDS_BY_SCALE.items()
    for value, words in words_by_value.items()
    for word in words.split("|")
}


def parse_results(texts: Sequence[str], decimal_mark: DecimalMark | None, *, has_points: bool = False) -> list[Result]:
    """With no `decimal_mark`, the numbers that have only one reading decide it for the others, if they agree.

    `has_points` says that other cells of the column have a decimal point.
    """
    texts = [
        " ".join(unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-").split())
        if len(text) <= MAX_TEXT_LENGTH
        else ""
        for text in texts
    ]
    matches = [_RESULT.fullmatch(text) for text in texts]
    readings = [_parse_number(match["number"]) if match else {} for match in matches]
    evidence = {mark for values in readings if len(values) == 1 for mark in values} | ({"."} if has_points else set())
    mark = decimal_mark or (evidence.pop() if len(evidence) == 1 else "")  # with none, 1.234 has a decimal point
    return [
        _RESULTS_BY_WORD.get(re.sub(r" \(.*\)$|\.$", "", text.casefold().replace("-", " ")))
        or (_build_result(match, values, mark) if match else Result())
        for text, match, values in zip(texts, matches, readings, strict=True)
    ]


def _parse_number(number: str) -> dict[str, float]:
    """Return the value of `number` under each decimal mark that can read it."""
    return {
        mark: float(re.sub(rf"[^-\d{mark}]", "", number).replace(",", "."))
        for mark, pattern in _NUMBERS.items()
        if pattern.fullmatch(number)
    }


def _build_result(match: re.Match[str], values_by_mark: dict[str, float], decimal_mark: str) -> Result:
    unit = "" if _FLAG.fullmatch(match["suffix"]) else match["suffix"]
    conversion = find_conversion(unit)
    decimal_mark = decimal_mark or ("" if "," in match["number"] else ".")
    values = {values_by_mark[decimal_mark]} if decimal_mark in values_by_mark else set(values_by_mark.values())
    if conversion is None or len(values) != 1:
        return Result(is_ambiguous=conversion is not None and len(values) > 1)
    return Result(
        value=values.pop() * float("1" + (match["exponent"] or "")),
        kind=_BOUND_KINDS[match["bound"].lower()],
        unit=unit if conversion.unit else "",
        second_value=float(match["second"] or NAN),
    )
