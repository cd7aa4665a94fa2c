"""Decides the series, conversion and valid range of a measurement from its code and unit alone.

Nothing here depends on other rows, so a row is encoded in the same way in every extract.
"""

import re
import unicodedata
from typing import NamedTuple

import numpy as np

from mehpan_ray.data.analytes import ANALYTES, Analyte, find_analyte, is_blood_pressure_panel
from mehpan_ray.data.schema import UNIT_SEPARATOR
from mehpan_ray.data.units import Conversion, find_conversion, normalize_spelling

MAX_MAGNITUDE = 1e15  # so that a value's square is finite in float32
# What databases and surveys write for "no result". So is -1, unless a measurement's name says that it is signed.
_SENTINELS = np.array([999, 9999, 99999, 999999, 9999999, 999.9, 999.99, 9999.9, -99, -999, -9999, -99999], np.float32)
MAX_UNIT_RATIO = 100  # between an analyte's canonical unit and any other that is in use
_NON_NEGATIVE_UNITS = ("mg/L", "U/L", "10^9/L", "kg", "cm", "/min", "kg/m2", "mg/g")
_SIGNED_CODE = re.compile(  # the codes are those of base excess and of the Richmond agitation scale
    r"BASE.?(EXCESS|DEFICIT)|(?<![A-Z])([TZ].?SCORE|RASS|CHANGE|DELTA|BALANCE)(?![A-Z])"
    r"|^(11555-0|1925-7|MIMIC:(50802|224828|228096)|OMOP:(3012501|3003396|36684829))$"
)


class Series(NamedTuple):
    entry: str  # of `Events.vocabulary`
    scale: float = 1.0
    offset: float = 0.0
    minimum: float = -MAX_MAGNITUDE  # after the conversion
    maximum: float = MAX_MAGNITUDE
    is_signed: bool = False  # -1 is a result, and not a sentinel
    unit_ranges: tuple[tuple[float, float, Conversion], ...] = ()  # of source values; they replace `scale`


def find_sentinels(values: np.ndarray) -> np.ndarray:
    return np.isin(values, _SENTINELS)


def split_unit(code: str) -> tuple[str, str]:
    """Return the analyte and unit of a code such as `Weight (lbs)`, or else `code` and no unit."""
    match = re.fullmatch(r"([^(\[]+)[(\[](.+)[)\]]", code.strip())
    if match and (analyte := find_analyte(match[1])) and analyte.find_conversion(match[2]):
        return match[1], match[2]
    return code, ""


def normalize_measurement_code(code: str) -> str:
    """Return the name of the analyte, or else `code` in upper case."""
    if analyte := find_analyte(code):
        return analyte.name
    if is_blood_pressure_panel(code):
        return "sbp"
    return " ".join(unicodedata.normalize("NFKC", code).upper().replace(UNIT_SEPARATOR, "/").split())


def find_series(code: str, unit: str) -> Series:
    """`code` is a result of `normalize_measurement_code`."""
    conversion = find_conversion(unit) or Conversion(normalize_spelling(unit).replace(UNIT_SEPARATOR, "/"))
    if analyte := ANALYTES.get(code):
        if not conversion.unit:
            return _find_unitless_series(analyte)
        if canonical := analyte.find_conversion(unit):
            minimum, maximum = analyte.plausible_range
            return Series(analyte.entry, canonical.scale, canonical.offset, minimum, maximum)
    is_signed = bool(_SIGNED_CODE.search(code))
    is_non_negative = analyte or (conversion.unit in _NON_NEGATIVE_UNITS and not is_signed)
    return Series(
        entry=f"{code}{UNIT_SEPARATOR}{conversion.unit}" if conversion.unit else code,
        scale=conversion.scale,
        offset=conversion.offset,
        minimum=0.0 if is_non_negative else -MAX_MAGNITUDE,
        is_signed=is_signed,
    )


def _find_unitless_series(analyte: Analyte) -> Series:
    minimum, maximum = analyte.plausible_range
    if analyte.unitless == {}:
        return Series(analyte.name, minimum=minimum / MAX_UNIT_RATIO)
    unit_ranges = tuple(
        (low, high, conversion)
        for unit, (low, high) in (analyte.unitless or {}).items()
        if (conversion := analyte.find_conversion(unit))
    )
    return Series(analyte.entry, minimum=minimum, maximum=maximum, unit_ranges=unit_ranges)
