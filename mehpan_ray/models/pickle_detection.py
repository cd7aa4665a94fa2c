"""Recognizing pickles in a saved file without loading them, including those of joblib, PyTorch and NumPy."""

import bz2
import gzip
import io
import lzma
import pickletools
import re
import warnings
import zipfile
import zlib
from collections.abc import Callable

_OPCODES = {opcode.code.encode("latin-1") for opcode in pickletools.opcodes}
_PROTOCOL_HEADER = re.compile(rb"\x80[\x02-\x05]")
_NPY_OBJECT_HEADER = re.compile(rb"\x93NUMPY[\s\S]{4}[^\n]*'\|O'")
_DECOMPRESSORS: dict[bytes, Callable[[bytes], bytes]] = {
    b"\x1f\x8b": gzip.decompress,
    b"BZh": bz2.decompress,
    b"\xfd7zXZ": lzma.decompress,
    b"\x78": zlib.decompress,
}


def contains_pickle(data: bytes) -> bool:
    """Return whether `data` is a pickle, an array of objects, or an archive or compressed file that contains one."""
    if _NPY_OBJECT_HEADER.match(data) or _is_pickle(data):
        return True
    if zipfile.is_zipfile(io.BytesIO(data)):
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            return any(contains_pickle(archive.read(name)) for name in archive.namelist())
    for magic, decompress in _DECOMPRESSORS.items():
        if data.startswith(magic):
            try:
                return contains_pickle(decompress(data))
            except (OSError, EOFError, zlib.error, lzma.LZMAError):
                return False
    return False


def _is_pickle(data: bytes) -> bool:
    if _PROTOCOL_HEADER.match(data):  # joblib embeds raw arrays, so the whole stream need not parse
        return data[2:3] in _OPCODES
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # about escapes in binary data
            *_, (_, _, stop_position) = pickletools.genops(data)  # protocols 0 and 1 have no header
    except ValueError:
        return False
    return stop_position == len(data) - 1 > 0
