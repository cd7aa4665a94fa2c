"""Converts units whose conversion is certain for any substance: spellings, SI prefixes and a few customary units."""

import re
import unicodedata
from functools import lru_cache
from typing import NamedTuple

MAX_UNIT_LENGTH = 40
_PREFIXES = {"k": 1e3, "": 1.0, "d": 1e-1, "c": 1e-2, "m": 1e-3, "u": 1e-6, "n": 1e-9, "p": 1e-12, "f": 1e-15}
_PREFIX = f"([{''.join(_PREFIXES)}]?)"
# For each amount in a concentration: the unit that it is converted to, and the size of one amount per litre in it.
_AMOUNTS = {
    "g": ("mg/L", 1e3),
    "mol": ("mmol/L", 1e3),
    "eq": ("mEq/L", 1e3),
    "u": ("U/L", 1.0),
    "kat": ("U/L", 6e7),
}
_COUNT_EXPONENTS = {"": 0, "k": 3, "thou": 3, "thousand": 3, "m": 6, "mil": 6, "million": 6}
_SPELLING_RULES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"[\s\[\]{}()_\N{DEGREE SIGN}]|#|cells", ""),
        (r"\N{GREEK SMALL LETTER MU}|micro|^mc(?=g|mol)|(?<=/)mc(?=l)", "u"),
        ("milli(?!on)", "m"),
        ("kilo", "k"),
        ("deci", "d"),
        ("centi(?!grade)", "c"),
        ("nano", "n"),
        ("pico", "p"),
        ("(?<!^)per(?!cent)|^per(?!cent)", "/"),
        ("lit(er|re)s?", "l"),
        ("met(er|re)s?", "m"),
        ("grams?", "g"),
        ("moles?", "mol"),
        ("equivalents?", "eq"),
        ("(international)?units?|iu", "u"),
        (r"(?<=m)[\^*]+(?=\d)", ""),
        ("(?<=/)(mm3|cumm|cmm)$", "ul"),
        ("(?<=/)100ml$", "dl"),
    )
]


class Conversion(NamedTuple):
    """A value in the source unit is `value * scale + offset` in `unit`."""

    unit: str
    scale: float = 1.0
    offset: float = 0.0


_CONVERSIONS = {
    spelling: conversion
    for conversion, spellings in (
        (Conversion(""), "- . ? n/a na none null unk unknown nomatchingconcept"),
        (Conversion("%"), "% percent pct %hb"),
        (Conversion("mmHg"), "mmhg torr mmmercurycolumn mmofmercury"),
        (Conversion("mmHg", 7.50062), "kpa"),
        (Conversion("kg"), "kg kgs"),
        (Conversion("kg", 1e-3), "g"),
        (Conversion("kg", 0.45359237), "lb lbs lbav lbus pound pounds poundus"),
        (Conversion("kg", 0.45359237 / 16), "oz ozav ounce ounces"),
        (Conversion("cm"), "cm"),
        (Conversion("cm", 100.0), "m"),
        (Conversion("cm", 0.1), "mm"),
        (Conversion("cm", 2.54), "in ini inus inch inches inchus"),
        (Conversion("Cel"), "cel c degc celsius degreecelsius degreescelsius centigrade"),
        (Conversion("Cel", 5 / 9, -160 / 9), "f degf fahrenheit degreefahrenheit degreesfahrenheit"),
        (Conversion("kg/m2"), "kg/m2 kg/sqm kg/squarem"),
        (Conversion("/min"), "/min 1/min /minute bpm beats/min beats/minute breaths/min insp/min counts/min"),
        (Conversion("mL/min"), "ml/min"),
        (Conversion("mL/min/1.73m2"), "ml/min/1.73m2 ml/min/1,73m2 ml/min/1.73 ml/min/1.73sqm ml/min/173m2"),
        (Conversion("mg/g"), "mg/g ug/mg mg/gcreat mg/gcr"),
        (Conversion("mg/mmol"), "mg/mmol g/mol"),
        (Conversion("mmol/mol"), "mmol/mol mmol/molhb"),
    )
    for spelling in spellings.split()
}


@lru_cache(maxsize=4096)
def find_conversion(unit: str) -> Conversion | None:
    """Return the conversion of `unit` to the one unit of its dimension, or None for an unknown unit."""
    if molarity := re.fullmatch("([munp])M", unit.strip()):  # only letter case tells mM from mm
        unit = f"{molarity[1]}mol/L"
    spelling = normalize_spelling(unit)
    if not spelling:
        return Conversion("")
    if match := re.fullmatch(f"{_PREFIX}({'|'.join(_AMOUNTS)})/{_PREFIX}l", spelling):
        target, scale = _AMOUNTS[match[2]]
        return Conversion(target, scale * _PREFIXES[match[1]] / _PREFIXES[match[3]])
    if match := re.fullmatch(rf"(?:[x*×]?10[\^*e]*(\d\d?)|({'|'.join(_COUNT_EXPONENTS)}))/{_PREFIX}l", spelling):  # noqa: RUF001
        exponent = int(match[1] or _COUNT_EXPONENTS[match[2]])
        return Conversion("10^9/L", 10.0 ** (exponent - 9) / _PREFIXES[match[3]])
    return _CONVERSIONS.get(spelling)


def normalize_spelling(unit: str) -> str:
    """Return `unit` in lower case, with abbreviated words, and without spaces and brackets."""
    spelling = unicodedata.normalize("NFKC", unit[:MAX_UNIT_LENGTH]).casefold()
    for pattern, replacement in _SPELLING_RULES:
        spelling = pattern.sub(replacement, spelling)
    return spelling
