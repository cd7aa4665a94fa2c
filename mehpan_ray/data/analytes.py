"""The measurements that are known by name: their codes, canonical units and plausible ranges."""

import re
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from mehpan_ray.data.schema import UNIT_SEPARATOR
from mehpan_ray.data.units import Conversion, find_conversion


@dataclass(frozen=True, kw_only=True)
class Analyte:
    """analytes.yaml describes the fields."""

    name: str
    title: str
    unit: str
    plausible_range: list[float]
    codes: str
    factors: dict[str, float] = field(default_factory=dict)
    offsets: dict[str, float] = field(default_factory=dict)
    unitless: dict[str, list[float]] | None = None

    @property
    def entry(self) -> str:
        """The entry of `Events.vocabulary` for the values in `unit`."""
        return f"{self.name}{UNIT_SEPARATOR}{self.unit}"

    def find_conversion(self, unit: str) -> Conversion | None:
        """Return the conversion of `unit` to the canonical unit, or None if there is none."""
        if (source := find_conversion(unit)) is None:
            return None
        for known_unit, factor in {self.unit: 1.0, **self.factors}.items():
            if (known := find_conversion(known_unit)) and known.unit == source.unit:
                scale = factor / known.scale
                return Conversion(
                    self.unit, source.scale * scale, source.offset * scale + self.offsets.get(known_unit, 0.0)
                )
        return None


def _normalize_code(code: str) -> str:
    """A LOINC code keeps its hyphen, so that no numeric local code matches it."""
    code = code.strip().casefold()
    loinc = re.fullmatch(r"(?:loinc\W*)?(\d+-\d)", code)
    return loinc[1] if loinc else re.sub(r"[\W_]", "", code)


ANALYTES = {
    name: Analyte(name=name, **fields)
    for name, fields in yaml.safe_load(Path(__file__).with_suffix(".yaml").read_text("utf-8")).items()
}
_ANALYTES_BY_CODE = {
    _normalize_code(code): analyte
    for analyte in ANALYTES.values()
    for code in (analyte.name, analyte.title, *analyte.codes.split())
}
_BLOOD_PRESSURE_CODES = {
    "bp",
    "bloodpressure",
    "bloodpressuresitting",
    "bloodpressurelying",
    "nibp",
    "85354-9",
    "55284-4",
    "35094-2",
}


def find_analyte(code: str) -> Analyte | None:
    return _ANALYTES_BY_CODE.get(_normalize_code(code))


def is_blood_pressure_panel(code: str) -> bool:
    """Whether the values of `code` are written as systolic/diastolic."""
    return _normalize_code(code) in _BLOOD_PRESSURE_CODES
