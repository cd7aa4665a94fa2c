"""Which numbers are ICD-9-CM diagnosis codes, and what that shows about a column of numbers."""

from collections.abc import Collection
from functools import cache
from pathlib import Path

import yaml

MIN_INVALID_COUNT = 5  # distinct numbers outside ICD-9 that are more than typing errors


@cache
def load_complete_codes() -> frozenset[str]:
    """Return the numeric codes that have all of their digits, without dots."""
    ranges = (
        item.split("-") for item in yaml.safe_load(Path(__file__).with_name("icd9_codes.yaml").read_text()).split()
    )
    return frozenset(
        str(number).zfill(len(ends[0])) for ends in ranges for number in range(int(ends[0]), int(ends[-1]) + 1)
    )


@cache
def load_valid_codes() -> frozenset[str]:
    """Return the complete codes, their categories, and the complete codes padded with trailing zeros."""
    return frozenset(code.ljust(5, "0")[:length] for code in load_complete_codes() for length in (3, 4, 5))


def list_zero_padded_codes(number: str, max_length: int) -> list[str]:
    """Return the codes of up to `max_length` digits that become `number` when they lose their leading zeros."""
    padded = ("0" * zero_count + number for zero_count in (1, 2) if len(number) + zero_count <= max_length)
    return [code for code in padded if code in load_complete_codes() or (len(code) == max_length == 3)]


def is_local_dictionary(numbers: Collection[str]) -> bool:
    """Whether the distinct `numbers` fall outside ICD-9 at least half as often as arbitrary numbers do."""
    valid_codes = load_valid_codes()
    invalid_rate = {n: 1 - sum(len(code) == n for code in valid_codes) / 10**n for n in (3, 4, 5)}
    lengths = [len(number) for number in numbers if len(number) in invalid_rate]
    invalid_count = sum(
        len(number) in invalid_rate and number not in valid_codes and not list_zero_padded_codes(number, 5)
        for number in numbers
    )
    is_substantial = invalid_count >= MIN_INVALID_COUNT or 2 * invalid_count > len(lengths)
    return is_substantial and 2 * invalid_count >= sum(invalid_rate[length] for length in lengths)


def has_lost_zeros(numbers: Collection[str], *, is_float: bool) -> bool:
    """Whether the distinct undotted codes `numbers` passed through a numeric type."""
    short_count = sum(len(number) < 3 and number[0] != "0" for number in numbers)
    if any(len(number) >= 3 and number[0] == "0" and number.strip("0") for number in numbers):
        return short_count >= MIN_INVALID_COUNT  # only some of the files lost them
    needs_zero = (number not in load_valid_codes() and list_zero_padded_codes(number, 5) for number in numbers)
    if short_count or is_float or any(needs_zero):
        return True
    # Next to 41071 and other complete codes, 4109 is 041.09 and not the incomplete 410.9.
    incomplete = [number for number in numbers if number not in load_complete_codes()]
    five_digit_categories = {number[:3] for number in numbers if len(number) == 5}
    return bool(incomplete) and all(
        number[:3] in five_digit_categories and list_zero_padded_codes(number, 5) for number in incomplete
    )
