"""Normalizes patient ids, and refuses tables whose ids do not join."""

from collections.abc import Mapping

import pyarrow as pa
import pyarrow.compute as pc

from mehpan_ray.data.sources.code_cells import MAX_EXACT_DIGITS, expand_scientific, is_scientific, unwrap_cell
from mehpan_ray.data.sources.value_parsing import MISSING_WORDS
from mehpan_ray.errors import UserError

_REMEDY = "Export the ids as text, in the same way for every table."


def remove_number_format(texts: pa.Array) -> tuple[pa.Array, int]:
    """Return `texts` with `123.0`, `="123"` and `1e+05` as plain integers, and how many of them were rounded."""
    texts = pc.utf8_trim_whitespace(texts)
    needs_parsing = pc.match_substring_regex(texts, r"""^[='"]|"$|^-?[\d.,]+[Ee]\+?\d+$""")
    parsed = [unwrap_cell(text).strip('"') for text in texts.filter(needs_parsing).to_pylist()]
    expanded = [expand_scientific(text) if is_scientific(text) else text for text in parsed]
    replacements = [text if digits is None else digits for text, digits in zip(parsed, expanded, strict=True)]
    texts = pc.replace_with_mask(texts, needs_parsing, pa.array(replacements, texts.type))
    long_floats = texts.filter(pc.match_substring_regex(texts, rf"^-?\d{{{MAX_EXACT_DIGITS + 2},}}\.0$"))
    return pc.replace_substring_regex(texts, r"^(-?\d+)[.,]0+$", r"\1"), expanded.count(None) + len(long_floats)


def normalize_ids(ids: pa.Array, table: str) -> pa.Array:
    """Return `ids` without number formats, and with the empty text for a word such as NULL."""
    ids, rounded_count = remove_number_format(ids)
    if rounded_count:
        raise UserError(
            f"{table}: {rounded_count:,} patient ids were rounded, as a spreadsheet does (#.##E+##). {_REMEDY}"
        )
    return pc.if_else(pc.is_in(pc.utf8_lower(ids), pa.array(MISSING_WORDS, ids.type)), "", ids)


def check_ids_join(ids_by_table: Mapping[str, pa.Array]) -> None:
    nonempty_ids = {table: ids.filter(pc.not_equal(ids, "")).unique() for table, ids in ids_by_table.items()}
    nonempty_ids = {table: ids for table, ids in nonempty_ids.items() if len(ids)}
    for table, ids in reversed(nonempty_ids.items()):
        others = [other for name, other in nonempty_ids.items() if name != table]
        if others and not any(pc.any(pc.is_in(ids, other)).as_py() for other in others):
            raise UserError(f"None of the {len(ids):,} patient ids in {table} is in any other table. {_REMEDY}")
    for table, ids in nonempty_ids.items():
        reference = nonempty_ids.get("diagnoses", ids)
        if not pc.any(pc.is_in(ids, reference)).as_py():
            raise UserError(f"None of the {len(ids):,} patient ids in {table} is in diagnoses. {_REMEDY}")
        unmatched = [a.filter(pc.invert(pc.is_in(a, b))) for a, b in ((ids, reference), (reference, ids))]
        simplified = [pc.replace_substring_regex(pc.utf8_upper(side), r"^0+", "") for side in unmatched]
        if near_match_count := pc.sum(pc.is_in(*simplified)).as_py():
            raise UserError(
                f"{near_match_count:,} patient ids in {table} match those in diagnoses but for leading zeros or "
                f"letter case. {_REMEDY}"
            )
