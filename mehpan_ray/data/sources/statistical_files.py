"""Reads Stata and SAS files in batches. Special missing values, such as .a and .R, are empty cells."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyreadstat

from mehpan_ray.data.sources import xport_rows
from mehpan_ray.data.sources.arrow_columns import convert_to_text
from mehpan_ray.data.sources.layout import Column
from mehpan_ray.data.sources.maps import normalize_label
from mehpan_ray.data.sources.value_parsing import DATE_TYPES
from mehpan_ray.errors import UserError

BATCH_CELLS = 1_000_000  # each is a Python object until its batch is converted
_READERS: dict[str, Any] = {
    ".dta": pyreadstat.read_dta,
    ".sas7bdat": pyreadstat.read_sas7bdat,
    ".xpt": pyreadstat.read_xport,
}
_MAX_SAS_BATCH_COUNT = 16  # each batch of a .sas7bdat file scans the pages before it
_EPOCH = np.datetime64("1960-01-01", "s")  # of both programs
_SECONDS_PER_UNIT_BY_FORMAT = {
    r"%-?t[cC].*": 0.001,
    r"%-?t?d.*": 86_400,
    r"(?i)(DATETIME|DATEAMPM|MDYAMPM|DTDATE|DTWKDATX|NLDATM|[BE]8601D[NTXZ]|IS8601D[NTZ])[A-Z]*[\d.]*": 1,
    r"(?i)(DATE|YYMMDD|MMDDYY|DDMMYY|[BE]8601DA|IS8601DA|WORDDAT|WEEKDAT|NLDATE|MONYY|YYMM|MMYY|YYMON|JULIAN)"
    r"[A-Z]*[\d.]*": 86_400,
}
_CODE_COLUMN = re.compile(r"(code|_cd|_id|source_value|cause|version)(_?\d+)?$", re.IGNORECASE)
_MIN_COMPACT_DATE, _MAX_COMPACT_DATE = 1800_01_01, 9999_99_99


class StatisticalFile:
    def __init__(self, path: Path, encoding: str) -> None:
        self._path = path
        self._is_stata = path.suffix.lower() == ".dta"
        self._encoding = None if normalize_label(encoding) in ("utf8", "utf8sig") else encoding  # None: the file's own
        _, self._metadata = self._read(metadataonly=True)
        self.header: tuple[str, ...] = tuple(self._metadata.column_names)

    def read_batches(self, columns: Mapping[str, Column]) -> Iterator[list[pa.Array]]:
        """Yield the values of `columns`, whose keys are names in `header`."""
        read_values = self._read_xport_values if self._path.suffix.lower() == ".xpt" else self._read_values
        for batch in read_values(list(columns)):
            yield [
                self._convert_column(name, values, columns[name]) for name, values in zip(columns, batch, strict=True)
            ]

    def _read_values(self, names: list[str]) -> Iterator[list[Any]]:
        if (row_count := self._metadata.number_rows) is None:
            raise self._build_damage_error("its header has no row count")
        batch_rows = max(BATCH_CELLS // len(names), 0 if self._is_stata else row_count // _MAX_SAS_BATCH_COUNT)
        for row_offset in range(0, row_count, batch_rows):
            values, _ = self._read(usecols=names, row_offset=row_offset, row_limit=batch_rows)
            yield [values.pop(name) for name in names]

    def _read_xport_values(self, names: list[str]) -> Iterator[list[Any]]:
        types = self._metadata.readstat_variable_types
        with self._translate_errors():
            for batch in xport_rows.read_cells(self._path, self._metadata.variable_storage_width, names):
                yield [
                    xport_rows.decode_texts(cells, self._encoding or "utf-8")
                    if types[name] == "string"
                    else xport_rows.decode_numbers(cells)
                    for name, cells in zip(names, batch, strict=True)
                ]

    def _read(self, **options: Any) -> tuple[dict[str, Any], Any]:
        reader = _READERS[self._path.suffix.lower()]
        with self._translate_errors():
            return reader(
                self._path, output_format="dict", encoding=self._encoding, disable_datetime_conversion=True, **options
            )

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, UnicodeError) as error:
            if isinstance(error, UnicodeError) or re.search("encoding|character set", str(error)):
                raise UserError(
                    f"{self._path} has text in another encoding. Name it in the study file, as in `encoding: cp1252`."
                ) from None
            raise self._build_damage_error(str(error)) from None

    def _build_damage_error(self, cause: str) -> UserError:
        kind = "Stata" if self._is_stata else "SAS"
        return UserError(f"{self._path} is not a whole {kind} file ({cause}). Copy it again.")

    def _convert_column(self, name: str, values: Any, column: Column) -> pa.Array:
        storage_type = self._metadata.readstat_variable_types[name]
        if storage_type == "string":
            return pa.array(values, pa.string())
        numbers = np.array(values, np.float32 if storage_type == "float" else np.float64)
        display_format = self._metadata.original_variable_types.get(name) or ""
        for pattern, seconds_per_unit in _SECONDS_PER_UNIT_BY_FORMAT.items():
            if re.fullmatch(pattern, display_format):
                return pa.array(_EPOCH + np.floor(numbers.astype(float) * seconds_per_unit).astype("timedelta64[s]"))
        if column.type in DATE_TYPES:
            self._require_compact_dates(name, numbers)
        array = pa.array(numbers, from_pandas=True)
        labels = self._get_value_labels(name, column) if column.type == "VARCHAR" else {}
        if labels:
            unique_numbers = array.unique()
            texts = convert_to_text([labels.get(number, number) for number in unique_numbers.to_pylist()])
            return texts.take(pc.index_in(array, unique_numbers))
        if column.type == "VARCHAR" and (width := re.fullmatch(r"Z(\d+)\.?0?|%0(\d+)\.0f", display_format)):
            return pc.utf8_lpad(convert_to_text(array.to_pylist()), int(width[1] or width[2]), "0")
        return array

    def _get_value_labels(self, name: str, column: Column) -> dict[float, str]:
        """Return the labels that replace the numbers of the column `name`.

        Stata's `encode` numbers a column's texts from 1, so its labels are the data. Any other label of a code or an
        id is its title.
        """
        labels = self._metadata.variable_value_labels.get(name, {})
        labels = {number: label for number, label in labels.items() if not isinstance(number, str)}  # not .a to .z
        is_encoded = sorted(labels) == list(range(1, len(labels) + 1))
        return labels if is_encoded or not _CODE_COLUMN.search(column.name) else {}

    def _require_compact_dates(self, name: str, numbers: np.ndarray) -> None:
        """A number without a date format may count days, months or seconds, from any epoch."""
        is_outside = ((numbers < _MIN_COMPACT_DATE) | (numbers > _MAX_COMPACT_DATE)) & (numbers != 0)
        if is_outside.any() or (numbers.dtype == np.float32 and (numbers > 0).any()):
            example = f"format {name} %td" if self._is_stata else f"format {name} date9.;"
            raise UserError(
                f"{self._path}, column {name}: its numbers have no format of a day or a time, and are not exact "
                f"YYYYMMDD dates. If they are days since 1960, save the file with `{example}`."
            )
