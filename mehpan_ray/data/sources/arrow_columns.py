"""Converts a column of dynamically typed Python values to Arrow text."""

from collections.abc import Sequence
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

MAX_EXACT_INTEGER = 2**53  # of a float64


def convert_to_text(values: Sequence[Any], decimal_mark: str | None = None) -> pa.Array:
    """Return `values`, which may mix types, as a CSV export would have them.

    `decimal_mark` is given for a column of quantities, whose numbers may have an exponent, unlike an id or a code.
    """
    try:
        array = pa.array(values, from_pandas=True)
        if decimal_mark and (pa.types.is_floating(array.type) or pa.types.is_decimal(array.type)):
            return pc.replace_substring(array.cast(pa.string()), ".", decimal_mark)
        if pa.types.is_string(array.type) or pa.types.is_integer(array.type) or pa.types.is_null(array.type):
            return array.cast(pa.string())
    except (pa.ArrowException, OverflowError, TypeError):  # mixed types
        pass
    return pa.array([_format_value(value, decimal_mark or ".") for value in values], pa.string())


def _format_value(value: Any, decimal_mark: str) -> str | None:
    if value is None or value is pd.NA or value is pd.NaT:
        return None
    if isinstance(value, float):
        is_exact_integer = value.is_integer() and abs(value) < MAX_EXACT_INTEGER
        return None if value != value else str(int(value) if is_exact_integer else value).replace(".", decimal_mark)
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
