"""Parses the items of a set of drugs or procedures, and finds the codes that they match."""

import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

from mehpan_ray.data.codes.sets import DASH, MAX_ITEM_LENGTH

_ATC_CLASS = re.compile(r"[A-Z]\d\d[A-Z]{0,2}")
_ATC_CODE = r"[A-Z]\d\d(?:[A-Z](?:[A-Z](?:\d\d)?)?)?"
_RANGE_END = r"([A-Z]?\d[0-9A-Z.]*)[*%]?"
_RANGE = re.compile(rf"{_RANGE_END} *- *{_RANGE_END}")
_ICD9_PROCEDURE_DIGITS, _CPT_DIGITS = 4, 5
_LAST_CHARACTER = "\U0010ffff"


@dataclass(frozen=True, kw_only=True)
class TreatmentTerm:
    """Matches the code `low`, or with `high` every code from `low` up to those that start with `high`."""

    item: str  # as written
    low: str
    high: str | None = None
    pattern: str = ".*"  # the form of a matching code
    is_exact: bool = False  # written with `=`

    def find_codes(self, vocabulary: Sequence[str]) -> list[int]:
        """Return the indices of the matching codes in `vocabulary`, which is sorted."""
        upper_bound = self.low if self.high is None else self.high + _LAST_CHARACTER
        indices = range(bisect_left(vocabulary, self.low), bisect_right(vocabulary, upper_bound))
        return [index for index in indices if re.fullmatch(self.pattern, vocabulary[index], re.DOTALL)]


def parse_treatment_item(item: str) -> TreatmentTerm:
    """`item` is `CODE`, `=CODE`, `PREFIX*`, `LOW-HIGH` or an ATC class. Dots and letter case are ignored."""
    body = unicodedata.normalize("NFKC", item).strip().upper()
    text = body.lstrip("=").replace(".", "").strip()
    if len(item) > MAX_ITEM_LENGTH or not text.strip("*%"):
        raise ValueError(
            f"an item is a code, a prefix such as C09*, or a range such as C03-C09, of at most {MAX_ITEM_LENGTH} "
            f"characters; got {item!r:.80}."
        )
    if body.startswith("="):
        return TreatmentTerm(item=item, low=text, is_exact=True)
    if (ends := _RANGE.fullmatch(DASH.sub("-", body))) and (term := _parse_range(item, *ends.groups())):
        return term
    if (prefix := text.rstrip("*%")) != text or re.fullmatch(r"[A-Z]?\d+\.X+", body):
        prefix = prefix if prefix != text else text.rstrip("X")
        return TreatmentTerm(item=item, low=prefix, high=prefix)
    if _ATC_CLASS.fullmatch(text):
        return TreatmentTerm(item=item, low=text, high=text, pattern=_ATC_CODE)
    return TreatmentTerm(item=item, low=text)


def _parse_range(item: str, first: str, last: str) -> TreatmentTerm | None:
    """Return None for a code with a hyphen, such as 50090-347, whose parts are unlike the two ends of a range."""
    low, high = (re.sub(r"\.X+$|\.", "", end) for end in (first, last))
    has_dot = "." in first + last
    if low[0].isdigit() != high[0].isdigit() or (low[0].isdigit() and not has_dot and len(low) != len(high)):
        return None
    if low[: len(high)] > high:
        raise ValueError(
            f'{item!r:.80} is not a range from one code up to another. Write "={item:.80}" for a code with a hyphen.'
        )
    if not (low + high).isdigit():
        return TreatmentTerm(item=item, low=low, high=high)
    # Numbers of other systems start with the same digits: 36.1 is a bypass in ICD-9, and 36100 a needle in CPT.
    digit_count = max(_ICD9_PROCEDURE_DIGITS if has_dot else _CPT_DIGITS, len(low), len(high))
    return TreatmentTerm(item=item, low=low, high=high, pattern=rf"\d{{{min(len(low), len(high))},{digit_count}}}")
