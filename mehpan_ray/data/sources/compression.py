"""Opens a file through the decompressor that its suffix names."""

import bz2
import gzip
import lzma
import zipfile
import zlib
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from mehpan_ray.errors import UserError

DECOMPRESSION_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, NotImplementedError)


def _open_zip_member(path: Path) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:
        members = [item for item in archive.infolist() if not item.is_dir() and "__MACOSX" not in item.filename]
        if len(members) != 1 or members[0].flag_bits & 1:
            raise UserError(f"{path} must hold one file with no password. Unpack it into the extract's directory.")
        return archive.open(members[0])


_OPENERS: dict[str, Any] = {
    ".gz": gzip.open,
    ".gzip": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": _open_zip_member,
    ".zst": lambda path: pa.input_stream(path, "zstd"),
    ".zstd": lambda path: pa.input_stream(path, "zstd"),
    ".lz4": lambda path: pa.input_stream(path, "lz4"),
}
COMPRESSION_SUFFIXES = tuple(_OPENERS)


def open_decompressed(path: Path) -> IO[bytes]:
    opener = _OPENERS.get(path.suffix.lower())
    return opener(path) if opener else path.open("rb")
