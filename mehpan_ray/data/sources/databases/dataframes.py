"""pandas DataFrames as the tables of an extract."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import pandas as pd
import pyarrow as pa

from mehpan_ray.arguments import require_type
from mehpan_ray.data.sources.databases import base
from mehpan_ray.data.sources.databases.base import Batch, Database, DatabaseTable, Snapshot


class DataFrames(Database):
    def __init__(self, frames_by_name: Mapping[str, pd.DataFrame]) -> None:
        super().__init__(name="dataframes", description="the mapping of DataFrames")
        for name, frame in frames_by_name.items():
            require_type("A table's name", name, str, "text")
            require_type(f"The table {name:.80}", frame, pd.DataFrame, "a pandas DataFrame")
        self._frames_by_name = {name: _move_index_to_columns(frame) for name, frame in frames_by_name.items()}

    def open_snapshot(self) -> AbstractContextManager[Snapshot]:
        return nullcontext(self)

    def list_tables(self) -> list[DatabaseTable]:
        return [DatabaseTable(name=name) for name in self._frames_by_name]

    def list_columns(self, table: DatabaseTable) -> tuple[str, ...]:
        return tuple(map(str, self._frames_by_name[table.name].columns))

    def read_batches(self, table: DatabaseTable, sql_types: Mapping[str, str]) -> Iterator[Batch]:
        frame = self._frames_by_name[table.name]
        columns = [frame.iloc[:, self.list_columns(table).index(name)] for name in sql_types]
        for start in range(0, len(frame), base.BATCH_ROWS):
            yield [_convert_column(column.iloc[start : start + base.BATCH_ROWS]) for column in columns]


def _move_index_to_columns(frame: pd.DataFrame) -> pd.DataFrame:
    """The result shares the data of `frame`, and copy-on-write isolates it from later assignments."""
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    return frame.reset_index(level=levels) if levels else frame.copy(deep=False)


def _convert_column(column: pd.Series) -> pa.Array | list[Any]:
    if isinstance(column.dtype, pd.CategoricalDtype) and isinstance(column.dtype.categories.dtype, pd.StringDtype):
        return pa.array(column).cast(pa.string())
    is_typed = column.dtype.kind in "iufbmM" or isinstance(column.dtype, pd.StringDtype)
    if is_typed and not isinstance(column.dtype, pd.SparseDtype):
        return pa.array(column)
    return column.tolist()
