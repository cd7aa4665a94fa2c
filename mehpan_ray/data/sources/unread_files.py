"""Refuses an extract with a file that looks like part of a table, and that would not be read."""

import re
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from mehpan_ray.data.sources import table_files
from mehpan_ray.data.sources.databases.base import Database
from mehpan_ray.data.sources.delimited import DelimitedFile
from mehpan_ray.data.sources.layout import Layout, RawTable
from mehpan_ray.data.sources.maps import normalize_label
from mehpan_ray.data.sources.statistical_files import StatisticalFile
from mehpan_ray.data.sources.value_parsing import DATE_TYPES
from mehpan_ray.data.study import Study
from mehpan_ray.errors import UserError

# Tables of other clinical domains have the columns of diagnoses. These names and columns identify them.
_OTHER_DOMAIN_NAME = re.compile(
    "procedur|measurement|^lab(?!el)|vital|^observations?$|immuni|vaccin|allerg|careplan|device|supplies|imaging"
)
_MEASUREMENT_NAME = re.compile("measurement|^lab(?!el)|vital|^observations?$")
_OTHER_DOMAIN_COLUMNS = {"value", "unit", "units", "contribution"}


def check_unread_files(layout: Layout, study: Study) -> None:
    if isinstance(study.source, Database):
        return
    for path in layout.files:
        if table_files.has_unsupported_suffix(path):
            raise _create_format_error(path)
    tables = [table for table in layout.tables if not table.is_skipped]
    used_paths = {used for path in layout.files for used in (path, *path.parents)}
    used_stems = {table_files.get_normalized_stem(path) for path in used_paths}
    for entry in table_files.list_entries(study):
        if entry in used_paths:
            continue
        stem = table_files.get_normalized_stem(entry)
        if table_files.is_statistical_file(entry) and stem in used_stems:  # the file that a CSV file was saved from
            continue
        if table_files.has_unsupported_suffix(entry):
            is_part = any(table_files.is_part_name(stem, t.name) and t.name not in study.files for t in tables)
            if is_part and stem not in used_stems:  # else it is the workbook that a CSV file was saved from
                raise _create_format_error(entry)
            continue
        for path, candidate_tables, is_named in _list_candidates(entry, tables, study):
            if table := _find_fitting_table(path, candidate_tables, study, is_named=is_named):
                files = f"{path.relative_to(study.source_path)}{', ...' if table.files else ''}"
                raise UserError(
                    f"{path} looks like part of the table {table.name}, and would not be read. In the study file, "
                    f"either list all of the table's files, as in `files: {{{table.name}: [{files}]}}`, or exclude "
                    f"this one with `ignore_files: [{entry.relative_to(study.source_path)}]`."
                )


def describe_unread_inputs(layout: Layout, study: Study) -> Iterator[str]:
    """Yield a note on the files of plain tables that are not read, and whose names suggest measurements."""
    if layout.name != "tables" or study.input_revision < 3 or isinstance(study.source, Database):
        return
    used_paths = {used for path in layout.files for used in (path, *path.parents)}
    entries = (entry for entry in table_files.list_entries(study) if entry not in used_paths)
    if names := [entry.name for entry in entries if _MEASUREMENT_NAME.search(table_files.get_normalized_stem(entry))]:
        yield (
            f"Not read: {', '.join(names):.300}. To read such a file as measurements, list it in the study file: "
            f"files: {{measurements: [{names[0]}]}}."
        )


def _list_candidates(entry: Path, tables: list[RawTable], study: Study) -> Iterator[tuple[Path, list[RawTable], bool]]:
    """Yield each file at or below `entry` to check, the tables that it may be part of, and whether it names them."""
    stem = table_files.get_normalized_stem(entry)
    if named_tables := [table for table in tables if normalize_label(table.name) in stem]:
        yield from ((path, named_tables, True) for path in table_files.list_parts(entry, study)[:1])
    elif entry.is_dir():
        if re.search(r"\d", entry.name) and not (entry / "study.yaml").exists():  # a batch, such as 2019/
            for path in sorted(entry.glob("*")):
                path_stem = table_files.get_normalized_stem(path)
                yield path, [table for table in tables if table_files.is_part_name(path_stem, table.name)], True
    elif table_files.has_table_suffix(entry) and not _OTHER_DOMAIN_NAME.search(stem):
        yield entry, [table for table in tables if not _OTHER_DOMAIN_NAME.search(table.name)], False


def _create_format_error(path: Path) -> UserError:
    return UserError(
        f"{path} looks like part of a table, in a format that is not supported. Save it as CSV or Parquet, or add "
        f"`ignore_files: [{path.name}]` to the study file."
    )


def _find_fitting_table(path: Path, tables: list[RawTable], study: Study, *, is_named: bool) -> RawTable | None:
    """Return the table with the most columns in the header of `path`, unless `study.files` lists its files."""
    if not tables or not path.is_file():
        return None
    expected_names = {normalize_label(column.header) for table in tables for column in table.columns}
    try:
        if table_files.is_parquet(path):
            header = set(map(normalize_label, pq.read_schema(path).names))
            has_rows = True
        elif table_files.is_statistical_file(path):
            header = set(map(normalize_label, StatisticalFile(path, study.encoding).header))
            has_rows = True
        else:
            file = DelimitedFile(path=path, encoding=study.encoding).detect_header(expected_names)
            header = set(map(normalize_label, file.header))
            has_rows = file.starts_with_data()
    except (UserError, OSError, pa.ArrowException):
        header = set()
        has_rows = table_files.has_table_suffix(path)
    if is_named and has_rows and not header & expected_names:  # no header, other column names, or another encoding
        stem = table_files.get_normalized_stem(path)
        dated_tables = (table for table in tables if any(column.type in DATE_TYPES for column in table.columns))
        return next(
            (t for t in dated_tables if stem.startswith(normalize_label(t.name)) and t.name not in study.files), None
        )
    if header & _OTHER_DOMAIN_COLUMNS and not is_named:
        return None
    ranked = []
    for table in tables:
        present = [column for column in table.columns if normalize_label(column.header) in header]
        has_date = any(column.type in DATE_TYPES and not re.search("birth|dob", column.name) for column in present)
        has_required = all(column in present for column in table.columns if column.required)
        if has_required and len(present) >= 2 and (is_named or has_date or len(present) >= 4):
            ranked.append(((len(present), not table.files, table.name in study.files), table))
    best = max(ranked, key=lambda pair: pair[0])[1] if ranked else None
    return None if best is None or best.name in study.files else best
