"""Number and list formatting for the terminal, the report and the exported tables."""

import math
from collections.abc import Iterable, Sequence

MISSING_TEXT = "n/a"
_MAX_DECIMALS = 7


def count_decimals(values: Iterable[float], *, digits: int, min_decimals: int = 0) -> int:
    """Return the decimals that give the smallest nonzero, finite one of `values` `digits` significant digits."""
    exponents = [int(f"{value:.{digits - 1}e}".partition("e")[2]) for value in values if value and math.isfinite(value)]
    return min(_MAX_DECIMALS, max([min_decimals, *(digits - 1 - exponent for exponent in exponents)]))


def format_decimals(value: float, decimals: int, *, is_signed: bool = False) -> str:
    return format(value, f"{'+' if is_signed else ''}z,.{decimals}f") if math.isfinite(value) else MISSING_TEXT


def format_number(value: float, digits: int = 3, *, is_signed: bool = False) -> str:
    """Keep `digits` significant digits and every integer digit, with no exponent: 0.0301, 0.781, 1,234."""
    return format_decimals(value, count_decimals([value], digits=digits), is_signed=is_signed)


def format_percent(fraction: float) -> str:
    """Keep one decimal and at least two significant digits: 0.042%, 3.1%, 45.0%."""
    if not math.isfinite(fraction):
        return MISSING_TEXT
    return format_decimals(100 * fraction, count_decimals([100 * fraction], digits=2, min_decimals=1)) + "%"


def join_words(items: Sequence[str], conjunction: str = "and") -> str:
    return f" {conjunction} ".join(filter(None, [", ".join(items[:-1]), items[-1]]))
