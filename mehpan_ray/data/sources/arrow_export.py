"""Streams the needed columns of a database table, or of a Stata or SAS file, into one Parquet file."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from mehpan_ray.data.sources.arrow_columns import convert_to_text
from mehpan_ray.data.sources.databases.base import Batch
from mehpan_ray.data.sources.layout import Column
from mehpan_ray.errors import UserError

MAX_ROW_COUNT = 2_000_000_000


def export_batches(
    batches: Iterable[Batch], columns: Mapping[str, Column], origin: str, path: Path, decimal_mark: str
) -> None:
    """Write `batches`, each with an array for each of `columns`, to `path`."""
    names = list(columns)
    writer = None
    row_count = 0
    with ExitStack() as stack:
        for batch_columns in batches:
            arrays = []
            for values, column in zip(batch_columns, columns.values(), strict=True):
                if not isinstance(values, pa.Array | pa.ChunkedArray):
                    values = convert_to_text(values, decimal_mark if column.type == "DOUBLE" else None)
                _require_exact_ids(values, column, origin)
                arrays.append(values)
            batch = pa.table(arrays, names=names)
            if (row_count := row_count + len(batch)) > MAX_ROW_COUNT:
                raise UserError(f"{origin} exceeds the limit of {MAX_ROW_COUNT:,} rows. Select fewer patients.")
            writer = writer or stack.enter_context(
                pq.ParquetWriter(path, batch.schema, compression="none", use_dictionary=False, write_statistics=False)
            )
            writer.write_table(batch)
    if not writer:
        pq.write_table(pa.table({name: pa.array([], pa.string()) for name in names}), path)


def _require_exact_ids(array: pa.Array, column: Column, origin: str) -> None:
    """Rounding merges ids. Stata's default type, float, is exact only up to 2^24."""
    if not column.name.lower().endswith("_id") or not pa.types.is_floating(array.type):
        return
    limit = 2 ** (np.finfo(array.type.to_pandas_dtype()).nmant + 1)
    if (pc.max(pc.abs(array)).as_py() or 0) >= limit:
        raise UserError(
            f"{origin}, column {column.header}: the ids are {array.type.bit_width}-bit floating-point numbers, which "
            f"are rounded from {limit:,} on. Export them again as text or integers."
        )
