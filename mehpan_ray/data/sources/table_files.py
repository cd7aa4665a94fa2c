"""Finds the files of a table by their names."""

import re
from pathlib import Path

from mehpan_ray.data.sources.compression import COMPRESSION_SUFFIXES
from mehpan_ray.data.sources.maps import normalize_label
from mehpan_ray.data.study import Study
from mehpan_ray.errors import UserError

SUBDIRECTORIES = ("hosp", "core", "csv")  # where MIMIC-IV and Synthea keep their tables
_COMPRESSION = "|".join(map(re.escape, COMPRESSION_SUFFIXES))
_TABLE_SUFFIX = re.compile(
    rf"((\.snappy)?\.(csv|tsv|psv|tab|txt|dat|parquet|pq|dta|sas7bdat|xpt)|{_COMPRESSION})+$", re.IGNORECASE
)
_UNSUPPORTED_SUFFIX = re.compile(
    r"\.(xls[xmb]?|ods|sas7bdat|xpt|dta|sav|rds|rdata|feather|arrow|orc|avro|(nd)?jsonl?|xml|pkl|tar|tgz|7z|rar|z|br"
    rf"|db|duckdb|sqlite3?)({_COMPRESSION})?$",
    re.IGNORECASE,
)
_METADATA_NAME = re.compile(
    r"^[.~]|^_(?!.*\.(csv|tsv|parquet))|^(readme|licen[cs]e|manifest|metadata|schema|sha\d+sums|md5sums|thumbs\.db)"
    r"|\.(md|pdf|docx?|html?|ya?ml|ini|log|crc|md5|sha\d+|sql|py|r|do|sas|sas7bcat|sas7bndx|done|lock)$",
    re.IGNORECASE,
)
_PART_NUMBER = r"(?:(?:part|chunk|batch|export|icd|q)?\d++)*+"


def has_table_suffix(path: Path) -> bool:
    return bool(_TABLE_SUFFIX.search(path.name)) and not has_unsupported_suffix(path)


def has_unsupported_suffix(path: Path) -> bool:
    """Stata and SAS files are supported only uncompressed."""
    return bool(_UNSUPPORTED_SUFFIX.search(path.name)) and not is_statistical_file(path)


def is_statistical_file(path: Path) -> bool:
    return path.suffix.lower() in (".dta", ".sas7bdat", ".xpt")


def is_parquet(path: Path) -> bool:
    """Parquet is compressed internally, whatever suffix follows, as in `.parquet.gzip`."""
    return bool(re.search(rf"\.(parquet|pq)({_COMPRESSION})?$", path.name, re.IGNORECASE))


def get_normalized_stem(path: Path) -> str:
    return normalize_label(_TABLE_SUFFIX.sub("", _UNSUPPORTED_SUFFIX.sub("", path.name)))


def is_part_name(normalized_stem: str, table: str) -> bool:
    """Whether `normalized_stem` is the name of `table`, with or without numbers."""
    number = "" if table == "labels" else _PART_NUMBER  # two label files are two tasks, and never parts
    return bool(re.fullmatch(number + re.escape(normalize_label(table)) + number, normalized_stem))


def list_entries(study: Study) -> list[Path]:
    """Return the extract's files and directories, without metadata files and `study.ignore_files`."""
    directories = [path for name in ("", *SUBDIRECTORIES) if (path := study.source_path / name).is_dir()]
    entries = (entry for directory in directories for entry in directory.iterdir())
    return sorted(entry for entry in entries if not _METADATA_NAME.search(entry.name) and not _is_ignored(entry, study))


def find_table_files(table: str, study: Study) -> tuple[Path, ...]:
    """Return the files that `study.files` gives for `table`, or else those named after it, with or without a number."""
    if table in study.files:
        entries = [entry for pattern in study.files[table] for entry in _expand_pattern(pattern, table, study)]
        return tuple(dict.fromkeys(part for entry in entries for part in list_parts(entry, study)))
    entries_by_stem: dict[str, Path] = {}
    for entry in sorted(list_entries(study), key=is_statistical_file):
        stem = get_normalized_stem(entry)
        if is_part_name(stem, table) and (list_parts(entry, study) if entry.is_dir() else has_table_suffix(entry)):
            key = _TABLE_SUFFIX.sub("", entry.name).lower() if re.search(r"\d", stem) else stem
            first = entries_by_stem.setdefault(key, entry)
            is_export = is_statistical_file(entry) and not is_statistical_file(first)  # a CSV file saved from `entry`
            if first != entry and not is_export:
                raise UserError(
                    f"Both {first} and {entry} could be the table {table}. Remove one, or choose in a study file: "
                    f"files: {{{table}: {first.relative_to(study.source_path)}}}."
                )
    return tuple(part for entry in sorted(entries_by_stem.values()) for part in list_parts(entry, study))


def find_single_parquet(source: Path) -> tuple[Path, ...]:
    """Return the only Parquet file of a MEDS extract that has no `data` directory."""
    paths = [source] if source.is_file() else [path for path in source.glob("[!.]*.parquet") if path.stem != "labels"]
    return tuple(paths) if len(paths) == 1 else ()


def list_parts(entry: Path, study: Study) -> list[Path]:
    """Return `entry` if it is a file, or else every data file below it, whatever its suffix."""
    if not entry.is_dir():
        return [entry]
    return sorted(
        path
        for path in entry.rglob("*")
        if path.is_file()
        and not any(_METADATA_NAME.search(name) for name in path.relative_to(entry).parts)
        and not _is_ignored(path, study)
    )


def _is_ignored(path: Path, study: Study) -> bool:
    return any(path.name == pattern or path.match(pattern) for pattern in study.ignore_files if Path(pattern).name)


def _expand_pattern(pattern: str, table: str, study: Study) -> list[Path]:
    """A pattern with a wildcard also matches compressed files: `dx_*.csv` matches dx_2.csv.gz."""
    root = Path(Path(pattern).anchor)
    relative = str(Path(pattern).relative_to(root))
    matches = set((study.source_path / root).glob(relative)) if Path(pattern).name else set()
    if matches and re.search(r"[*?[]", pattern) and not pattern.endswith("*"):
        compressed = (study.source_path / root).glob(f"{relative}.*")
        matches |= {
            path
            for path in compressed
            if path.suffix.lower() in COMPRESSION_SUFFIXES and path.with_suffix("") not in matches
        }
    if not matches:
        raise UserError(f"files: nothing in {study.source} matches {pattern!r}, given for the table {table}.")
    return sorted(path for path in matches if not _is_ignored(path, study))
