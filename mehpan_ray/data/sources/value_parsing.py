"""Parses dates and numbers from text, in two passes.

The first reads the common formats while a file is scanned. The second reads each remaining distinct text with the
whole column as evidence, so that the order of day and month is never guessed.
"""

import re

import duckdb

from mehpan_ray.data.sources import sql
from mehpan_ray.data.sources.maps import NULL_MARKERS
from mehpan_ray.data.study import Study
from mehpan_ray.errors import UserError

DATE_TYPES = ("DATE", "TIMESTAMP")
_UNAMBIGUOUS_DATE_FORMATS = ["%Y-%m-%d", "%d-%b-%Y", "%b-%d-%Y", "%d-%B-%Y", "%B-%d-%Y", "%d%b%Y"]
TIME_PATTERN = r"[ T,:]+\d\d?:\d\d.*$"
MISSING_WORDS = ("na", "n/a", "nan", "nat", "null", "none", "#n/a", "\\n", "-", ".", "?", "unknown", "<na>", "(null)")
# Dates outside the years 1800 to 9999, such as a database's minimum, become these limits, which mean "unknown".
_DATE_LIMITS = {
    "1800-01-01": r"(0\d|1[0-7])\d\d[-/]\d\d?[-/]\d\d?|\d\d?[-/.]\d\d?[-/.](0\d|1[0-7])\d\d"
    r"|00000000|(0001|1753)0101|-infinity",
    "9999-12-31": r"9999-?99-?99|infinity",
}


def build_first_pass_sql(
    cell: str, alias: str, sql_type: str, study: Study, table: str, delimiter: str
) -> tuple[str, str]:
    """Return SQL for the text of `cell`, and SQL for the value, or NULL, of that text under the name `alias`."""
    text = f"CASE WHEN prefix({cell}, ' ') OR suffix({cell}, ' ') THEN nullif(trim({cell}), '') ELSE {cell} END"
    if study.missing and (sql_type != "VARCHAR" or study.input_revision > 1):
        missing = ", ".join(sql.quote_literal(value.lower()) for value in study.missing)
        forms = (
            [text, f"split_part({text}, ' ', 1)"] if sql_type in DATE_TYPES else [text]
        )  # a date may have a time of day
        text = f"CASE WHEN {' AND '.join(f'lower({form}) NOT IN ({missing})' for form in forms)} THEN {text} END"
    if sql_type == "VARCHAR":
        return text, alias
    if study.input_revision > 1:
        text = f"CASE WHEN {text} NOT IN ({', '.join(map(sql.quote_literal, NULL_MARKERS))}) THEN {text} END"
    if sql_type in DATE_TYPES:
        return text, f"NULL::{sql_type}" if _get_date_format(study, table) else _build_year_first_sql(alias, sql_type)
    if study.decimal == "," or (delimiter == ";" and not study.decimal):  # 1.200 may be 1200
        return text, f"CASE WHEN NOT contains({alias}, '.') THEN try_cast({alias} AS {sql_type}) END"
    return text, f"try_cast({alias} AS {sql_type})"


def build_missing_mask_sql(value: str, sql_type: str, default: str | None, study: Study) -> str:
    """Return SQL for a parsed `value`, or for `default` where it equals a date or number in `study.missing`."""
    if sql_type == "VARCHAR" or not study.missing:
        return value
    compared_type = "DATE" if sql_type in DATE_TYPES else "DOUBLE"
    literals = map(sql.quote_literal, study.missing)
    missing = ", ".join(
        _build_year_first_sql(text, "DATE") if sql_type in DATE_TYPES else f"try_cast({text} AS DOUBLE)"
        for text in literals
    )
    return f"CASE WHEN {value}::{compared_type} IN ({missing}) THEN ({default or 'NULL'})::{sql_type} ELSE {value} END"


def build_validity_sql(value: str, sql_type: str) -> str:
    """Return SQL that is false for a two-digit year, or for `infinity` and `nan`, which DuckDB accepts."""
    return (
        f"{value} >= DATE '1800-01-01' AND {value} < DATE '10000-01-01'"
        if sql_type in DATE_TYPES
        else f"isfinite({value})"
    )


def build_remaining_text_sql(cell: str) -> str:
    """Return SQL for the text of `cell` without its time of day, which would make every row a distinct value."""
    return f"regexp_replace({cell}::VARCHAR, '{TIME_PATTERN}', '')"


def parse_remaining_values(
    connection: sql.Connection, text_query: str, sql_type: str, study: Study, table: str, result_table: str
) -> bool:
    """Create `result_table` (text, value) from `text_query`. Return whether some text has two possible values."""
    connection.execute(f"CREATE TABLE {result_table} AS SELECT text, NULL::{sql_type} AS value FROM ({text_query})")

    def fill_values(value: str) -> None:
        value = f"try_cast({value} AS {sql_type})"
        connection.execute(
            f"UPDATE {result_table} SET value = {value} WHERE value IS NULL AND {build_validity_sql(value, sql_type)}"
        )

    def has_unparsed_row(condition: str) -> bool:
        return bool(
            connection.execute(f"SELECT 1 FROM {result_table} WHERE value IS NULL AND {condition} LIMIT 1").fetchall()
        )

    if sql_type in DATE_TYPES:
        date_format = _get_date_format(study, table)
        if date_format == "excel":
            fill_values(r"DATE '1899-12-30' + try_cast(regexp_extract(text, '^(\d{1,5})([.,]\d+)?$', 1) AS INTEGER)")
        elif date_format:
            try:
                for form in (date_format, re.sub(r"[ T,:]+%-?[HI].*", "", date_format)):
                    parsed = f"try_strptime(text, {sql.quote_literal(form)})"
                    if "%y" in form and study.input_revision > 1:  # strptime reads 67 as 2067
                        parsed += f" - to_years(100 * ({parsed} > current_date + INTERVAL 1 YEAR)::INTEGER)"
                    fill_values(parsed)
            except duckdb.Error:
                raise UserError(f"date_format {date_format!r} is not `excel`, or a form such as '%d/%m/%Y'.") from None
        fill_values(_build_year_first_sql("text", sql_type))
        day = "trim(regexp_replace(text, '[-/.,\\pZ\\s年月日년월일]+', '-', 'g'), '-')"
        fill_values(f"try_strptime({day}, {_UNAMBIGUOUS_DATE_FORMATS})")
        fill_values(r"try_strptime(regexp_extract(text, '^(\d{8})(\d{4}|\d{6}|[ T][\d:]+Z?|\.0)$', 1), '%Y%m%d')")
        for limit, pattern in _DATE_LIMITS.items():
            fill_values(f"CASE WHEN regexp_full_match(text, '{pattern}') THEN DATE '{limit}' END")
        if date_format:
            return False
        first_reading, second_reading = (f"try_strptime({day}, '{order}-%Y')" for order in ("%d-%m", "%m-%d"))
    else:
        fill_values(
            r"regexp_extract(text, '(?i)^(-?\d+) ?d(ays?)?\b', 1)"
        )  # a duration, as pandas and databases write it
        number = r"replace(regexp_replace(text, '\pZ(\d{3})', '\1', 'g'), chr(8722), '-')"
        first_reading, second_reading = (
            rf"CASE WHEN regexp_full_match({number}, '-?([1-9]\d{{0,2}}([{group}]\d{{3}})+|\d+)([{point}]\d+)?') "
            f"THEN replace(replace({number}, '{group}', ''), '{point}', '.')::DOUBLE END"
            for point, group in (".,", ",.")
        )
    # Day first or month first, decimal point or decimal comma: a value that only one of them can read decides.
    evidence = [
        has_unparsed_row(f"{build_validity_sql(a, sql_type)} AND {b} IS NULL")
        for a, b in ((first_reading, second_reading), (second_reading, first_reading))
    ]
    if study.decimal and sql_type not in DATE_TYPES:
        evidence = [study.decimal == ".", study.decimal == ","]
    resolved_reading = None if evidence[0] == evidence[1] else first_reading if evidence[0] else second_reading
    fill_values(resolved_reading or f"CASE WHEN {first_reading} = {second_reading} THEN {first_reading} END")
    any_reading = f"try_cast(coalesce({first_reading}, {second_reading}) AS {sql_type})"
    return not resolved_reading and has_unparsed_row(build_validity_sql(any_reading, sql_type))


def format_parse_error(sql_type: str, example: str, *, is_ambiguous: bool) -> str:
    """Return the cause and remedy. Only the shape of `example` is shown, since it may be a patient id."""
    if example.lower() in MISSING_WORDS:
        return f"It holds {example}. If that means an empty cell, add `missing: ['{example}']` to the study file"
    shape = re.sub(r"[^\W_]", "x", re.sub(r"[0-9]", "#", example[:40]))
    if sql_type in DATE_TYPES and shape == "#####":
        return "It has the shape #####. If it is Excel's number for a day, add `date_format: excel` to the study file"
    if sql_type in DATE_TYPES:
        cause = (
            "and the column does not determine which is the day and which the month"
            if is_ambiguous
            else "and is not a date in a known format"
        )
        return (
            f"It has the shape {shape}, {cause}. Correct it, or give its form in the study file, "
            "as in `date_format: '%d/%m/%Y'` or `'%m/%d/%y'`"
        )
    if is_ambiguous:
        return f"It has the shape {shape}, which can be read two ways. Add `decimal: ','` or `'.'` to the study file"
    return f"It has the shape {shape}, and is not a number. Correct it"


def _get_date_format(study: Study, table: str) -> str | None:
    return study.date_format if isinstance(study.date_format, str) else study.date_format.get(table)


def _build_year_first_sql(text: str, sql_type: str) -> str:
    compact_date = f"try_strptime({text}, '%Y%m%d')::{sql_type}"
    return f"CASE WHEN strlen({text}) = 8 THEN {compact_date} ELSE try_cast({text} AS {sql_type}) END"
