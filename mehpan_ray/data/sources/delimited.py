"""Detects the header of a delimited text file, and repairs or diagnoses a file that DuckDB refuses or misreads.

No message quotes a row, since rows hold patient ids.
"""

import csv
import io
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import IO, TextIO

from mehpan_ray.data.sources import sql
from mehpan_ray.data.sources.compression import COMPRESSION_SUFFIXES, DECOMPRESSION_ERRORS, open_decompressed
from mehpan_ray.data.sources.maps import normalize_label
from mehpan_ray.errors import UserError

DELIMITERS = ",;\t|"
MAX_HEADER_LINE = 50
MAX_LINE_LENGTH = 2_000_000
CHUNK_BYTES = 2**20
_DATE_OR_ID = re.compile(r'\s*"?\d{1,4}[-/. ]?\w{1,9}[-/. ]?\d\d')


@dataclass(frozen=True, kw_only=True)
class DelimitedFile:
    path: Path
    encoding: str
    delimiter: str = ","
    header: tuple[str, ...] = ()
    skipped_line_count: int = 0  # including the header

    @property
    def is_scannable(self) -> bool:
        """Whether DuckDB reads the file without a copy."""
        is_utf8 = normalize_label(self.encoding) in ("utf8", "utf8sig")
        return (
            is_utf8
            and self.skipped_line_count == 1
            and self.path.suffix.lower() not in set(COMPRESSION_SUFFIXES) - {".gz"}
        )

    @contextmanager
    def open_binary(self) -> Iterator[IO[bytes]]:
        try:
            with open_decompressed(self.path) as file:
                yield file
        except DECOMPRESSION_ERRORS as error:
            if getattr(error, "errno", None):  # a system error, such as a full disk
                raise
            name = self.path.suffix.lower().lstrip(".")
            raise UserError(
                f"{self.path} is not a whole {'gzip' if name == 'gz' else name} file. Copy it again."
            ) from None

    @contextmanager
    def open(self) -> Iterator[TextIO]:
        try:
            with self.open_binary() as file:
                yield io.TextIOWrapper(file, self.encoding)
        except UnicodeError:
            raise UserError(
                f"{self.path} is not {self.encoding} text. Name its encoding in the study file, as in "
                "`encoding: cp949` (or cp1252, or utf-16 for Excel's Unicode text), or save it as CSV UTF-8."
            ) from None

    def detect_header(self, expected_names: set[str]) -> "DelimitedFile":
        """Return this file with the delimiter and the first line that match the most `expected_names`."""
        with self.open() as file:
            lines = [file.readline(MAX_LINE_LENGTH).lstrip("\ufeff") for _ in range(MAX_HEADER_LINE)]
        best_file = self
        best_score = (0, 0)
        for line_number, line in enumerate(lines, 1):
            for delimiter in DELIMITERS if line.strip() else ():
                cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True))
                match_count = len(expected_names & set(map(normalize_label, cells)))
                score = (match_count, 0) if match_count else (0, min(len(cells), 2))
                if score > best_score:
                    best_file = replace(self, delimiter=delimiter, header=tuple(cells), skipped_line_count=line_number)
                    best_score = score
            if best_score[0] == len(expected_names):
                break
        return best_file

    def starts_with_data(self) -> bool:
        """Whether the line that `detect_header` chose, or the next one, is a whole row of values."""
        with self.open() as file:
            lines = [file.readline(MAX_LINE_LENGTH) for _ in range(self.skipped_line_count + 1)]
        return len(self.header) > 1 and any(map(self._is_row, lines[-2:]))

    def build_scan_sql(self) -> str:
        """Return SQL that reads the cells as text, into the columns c0, c1..."""
        columns = ", ".join(f"c{index}: 'VARCHAR'" for index in range(len(self.header)))
        return (
            f"read_csv({sql.quote_path(self.path)}, auto_detect = false, header = false, "
            f"skip = {self.skipped_line_count}, delim = {sql.quote_literal(self.delimiter)}, quote = '\"', "
            f"escape = '\"', columns = {{{columns}}}, "
            f"hive_partitioning = false, compression = '{'gzip' if self.path.suffix.lower() == '.gz' else 'none'}')"
        )

    def may_have_multiline_rows(self, row_count: int) -> bool:
        """Whether this UTF-8 file has quotes, and more lines than the `row_count` rows that were parsed from it."""
        with self.open_binary() as file:
            if not any(b'"' in chunk for chunk in iter(lambda: file.read(CHUNK_BYTES), b"")):
                return False
        with self.open_binary() as file:
            line_count = 0
            while chunk := file.read(CHUNK_BYTES) + file.readline():
                line_count += chunk.rstrip(b"\r\n").count(b"\n" if b"\n" in chunk else b"\r") + 1
        return line_count - self.skipped_line_count > row_count

    def copy_as_utf8(self, target: Path) -> "DelimitedFile":
        """Write the rows to `target` as uncompressed UTF-8, without the header and the lines above it."""
        with self.open() as file, target.open("w", encoding="utf-8") as copy:
            for _ in range(self.skipped_line_count):
                file.readline()
            shutil.copyfileobj(file, copy)
        return replace(self, path=target, encoding="utf-8", skipped_line_count=0)

    def copy_normalized(self, target: Path) -> tuple["DelimitedFile", int]:
        """Write the rows to `target` with uniform line endings and widths. Return it, and the count of padded rows."""
        width = len(self.header)
        short_row_count = 0
        with target.open("w", encoding="utf-8", newline="") as copy:
            writer = csv.writer(copy, delimiter=self.delimiter, lineterminator="\n")
            for line, cells in self.parse_rows():
                if len(cells) > width and "".join(cells[width:]).strip():
                    raise UserError(
                        f"{self.path}, line {line:,}: {len(cells)} cells under a header of {width}. "
                        f"Put quotes around any value that holds a {self.delimiter!r}."
                    )
                short_row_count += (
                    len(cells) < width and bool("".join(cells).strip()) and any(self.header[len(cells) :])
                )
                writer.writerow(cells[:width] + [""] * (width - len(cells)))
        return replace(self, path=target, encoding="utf-8", skipped_line_count=0), short_row_count

    def parse_rows(self) -> Iterator[tuple[int, list[str]]]:
        """Yield each row's line number and cells. A line that is a whole row is never part of a quoted cell."""
        consumed_lines: list[str] = []

        def record_lines(file: TextIO) -> Iterator[str]:
            for line, next_line in pairwise(chain(islice(file, self.skipped_line_count, None), [""])):
                # Tab-separated exports, such as OMOP's vocabulary, leave quotes unescaped.
                is_unescaped = self.delimiter == "\t" and '"' in line and not consumed_lines
                is_unescaped = is_unescaped and all(self._has_header_width(text) for text in (line, next_line or line))
                consumed_lines.append(line)
                yield self._escape_quotes(line) if is_unescaped else line

        line_number = self.skipped_line_count + 1
        with self.open() as file:
            try:
                for cells in self._create_reader(record_lines(file)):
                    if any(map(self._is_row, consumed_lines[1:])) and self._is_row(consumed_lines[0]):
                        yield from self._split_joined_rows(consumed_lines, line_number)
                    else:
                        yield line_number, cells
                    line_number += len(consumed_lines)
                    consumed_lines.clear()
            except csv.Error as error:
                raise UserError(
                    f"{self.path}, line {line_number:,}: {error}. Look there for a stray quotation mark."
                ) from None

    def read_column(self, index: int) -> Iterator[tuple[int, str]]:
        """Yield the line number and text of each cell of the column `index`."""
        return ((line, cells[index].strip(" ")) for line, cells in self.parse_rows() if index < len(cells))

    def _create_reader(self, lines: Iterator[str]) -> Iterator[list[str]]:
        return csv.reader(lines, delimiter=self.delimiter, strict=True, skipinitialspace=self.delimiter != "\t")

    def _has_header_width(self, line: str) -> bool:
        return line.count(self.delimiter) + 1 >= len(self.header)

    def _is_row(self, line: str) -> bool:
        """Whether `line` has the header's cell count and a cell that is a date or an id, unlike free text."""
        return self._has_header_width(line) and any(map(_DATE_OR_ID.match, line.split(self.delimiter)))

    def _split_joined_rows(self, lines: list[str], first_line_number: int) -> Iterator[tuple[int, list[str]]]:
        """Parse separately the `lines` that two stray quotes joined into one row."""
        if not all(self._is_row(line) for line in lines if line.strip(f"{self.delimiter} \n")):
            raise csv.Error(f"a quoted cell spans {len(lines):,} lines, some of which are whole rows")
        for line_number, line in enumerate(lines, first_line_number):
            yield line_number, next(self._create_reader(iter([self._escape_quotes(line)])), [])

    def _escape_quotes(self, line: str) -> str:
        """Return `line` with every quote that does not enclose a cell escaped."""
        delimiter = re.escape(self.delimiter)
        cell_pattern = f'{delimiter}(?:"((?:[^"]|"")*)"(?={delimiter}|$)|([^{delimiter}]*))'
        cells = re.findall(cell_pattern, self.delimiter + line.rstrip("\n"))
        return self.delimiter.join('"' + (quoted or plain.replace('"', '""')) + '"' for quoted, plain in cells)
