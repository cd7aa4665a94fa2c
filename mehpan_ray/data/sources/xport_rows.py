"""Decodes the fixed-width rows of a SAS transport file with NumPy.

ReadStat reaches a row of this format only by parsing all before it, so its batches would take quadratic time.
"""

import mmap
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from pathlib import Path

import numpy as np
import pyarrow as pa

from mehpan_ray.errors import UserError

BATCH_BYTES = 16 * 2**20
_RECORD_BYTES = 80  # the file is padded with spaces to a multiple of this
_ROWS_HEADER = b"HEADER RECORD*******OBS"
_MEMBER_HEADER = b"HEADER RECORD*******MEMB"


def read_cells(path: Path, widths: Mapping[str, int], names: Sequence[str]) -> Iterator[list[np.ndarray]]:
    """Yield the columns `names` as uint8 [rows, width]. `widths` has every column's bytes, in the file's order."""
    row_bytes = sum(widths.values())
    starts = dict(zip(widths, accumulate(widths.values(), initial=0), strict=False))
    first_byte, row_count = _locate_rows(path, row_bytes)
    batch_rows = max(BATCH_BYTES // row_bytes, 1)
    with path.open("rb") as file:
        file.seek(first_byte)
        for start in range(0, row_count, batch_rows):
            data = file.read(min(batch_rows, row_count - start) * row_bytes)
            rows = np.frombuffer(data, np.uint8).reshape(-1, row_bytes)
            yield [rows[:, starts[name] : starts[name] + widths[name]] for name in names]


def decode_texts(cells: np.ndarray, encoding: str) -> pa.Array:
    buffers = [None, pa.py_buffer(np.ascontiguousarray(cells))]
    encoded = pa.Array.from_buffers(pa.binary(cells.shape[1]), len(cells), buffers).dictionary_encode()
    texts = [text.rstrip(b" \0").decode(encoding) for text in encoded.dictionary.to_pylist()]
    return pa.array(texts, pa.string()).take(encoded.indices)


def decode_numbers(cells: np.ndarray) -> np.ndarray:
    """Convert IBM's hexadecimal floats of 2 to 8 bytes. A missing value is a letter, `.` or `_`, followed by zeros."""
    padded = np.zeros((len(cells), 8), np.uint8)
    padded[:, 1 : cells.shape[1]] = cells[:, 1:]
    fraction = padded.view(">i8")[:, 0]
    sign, exponent = np.divmod(cells[:, 0].astype(int), 128)
    numbers = (1 - 2 * sign) * np.ldexp(fraction.astype(float), 4 * (exponent - 64) - 56)
    return np.where((fraction == 0) & (exponent != 0), np.nan, numbers)


def _locate_rows(path: Path, row_bytes: int) -> tuple[int, int]:
    """Return the offset and the count of the rows, which the format does not store."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        first_byte = content.find(_ROWS_HEADER) + _RECORD_BYTES
        if content.find(_MEMBER_HEADER, first_byte) >= 0:
            raise UserError(f"{path} holds several tables. Export each to a file of its own.")
        row_count = (len(content) - first_byte) // row_bytes
        if len(content) % _RECORD_BYTES or content[first_byte + row_count * row_bytes :].strip(b" "):
            raise UserError(f"{path} is not a whole SAS transport file. Copy it again.")
        padding_bytes = _RECORD_BYTES - len(content[-_RECORD_BYTES:].rstrip(b" "))
        return first_byte, -((first_byte + padding_bytes - len(content)) // row_bytes) if row_count else 0
