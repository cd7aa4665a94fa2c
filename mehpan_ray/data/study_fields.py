"""The value types that the sections of a study file have in common."""

import re
from datetime import date
from typing import Annotated, Any

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    model_validator,
)

MAX_DAY_COUNT = 36_525
MIN_YEAR, MAX_YEAR = 1800, 2999


def split_commas(value: Any) -> Any:
    return [item.strip() for item in value.split(",")] if isinstance(value, str) else value


def parse_date(value: Any) -> Any:
    parts = re.fullmatch(r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)|(\d{4})(\d\d)(\d\d)", str(value))
    if not parts:
        raise ValueError(f"write a date with the year first, as in 2015-01-31; got {value!r:.80}.")
    year, month, day = (int(part) for part in parts.groups() if part)
    if not MIN_YEAR <= year <= MAX_YEAR:
        raise ValueError(f"the year must be from {MIN_YEAR} to {MAX_YEAR}; got {value!r}.")
    return date(year, month, day)


TextList = Annotated[list[str], BeforeValidator(split_commas)]
Date = Annotated[date, BeforeValidator(parse_date)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, str_strip_whitespace=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_empty_values(cls, values: Any) -> Any:
        return (
            {key: value for key, value in values.items() if value is not None} if isinstance(values, dict) else values
        )
