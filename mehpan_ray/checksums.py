"""SHA-256 checksums, and the stored formats that embed a checksum."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import numpy as np

from mehpan_ray.errors import DamagedFileError, UserError
from mehpan_ray.files import write_atomically

_MARKER = "mehpan-ray-sha256:"
CHECKSUM_PLACEHOLDER = _MARKER + "0" * 64


def compute_checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def compute_file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def embed_checksum(data: bytes) -> bytes:
    """Replace each CHECKSUM_PLACEHOLDER in `data` with the checksum of `data`."""
    return data.replace(CHECKSUM_PLACEHOLDER.encode(), (_MARKER + compute_checksum(data)).encode())


def has_embedded_checksum(data: bytes) -> bool:
    return _MARKER.encode() in data


def matches_embedded_checksum(data: bytes) -> bool:
    original, count = re.subn(_MARKER.encode() + rb"[0-9a-f]{64}", CHECKSUM_PLACEHOLDER.encode(), data)
    return count > 0 and embed_checksum(original) == data


def write_json(path: Path, content: dict[str, Any], *, format_version: int) -> None:
    document = {"format_version": format_version, "checksum": CHECKSUM_PLACEHOLDER, **content}
    write_atomically(path, embed_checksum(json.dumps(document).encode()))


def read_json(path: Path, *, format_version: int) -> dict[str, Any]:
    """Read a file of `write_json`, of `format_version` or earlier. Version 1 has no checksum."""
    try:
        data = path.read_bytes()
        content = json.loads(data)
        stored_version = int(content.pop("format_version"))
    except (FileNotFoundError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise DamagedFileError(path) from None
    if (stored_version != 1 or has_embedded_checksum(data)) and not matches_embedded_checksum(data):
        raise DamagedFileError(path)
    if stored_version > format_version:
        raise UserError(f"{path} was written by a later release of mehpan-ray. Upgrade, or give another --out.")
    content.pop("checksum", None)
    return content


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """Read an .npz file, verifying the CRC of each member."""
    try:
        with ZipFile(path) as archive:
            arrays = {}
            for name in archive.namelist():
                with archive.open(name) as member:
                    arrays[name.removesuffix(".npy")] = np.lib.format.read_array(member, allow_pickle=False)
                    member.read()  # zipfile compares the CRC only at the end of the member
            return arrays
    except PermissionError:
        raise
    except Exception as error:  # zipfile and NumPy's header parser raise a dozen types on corrupt bytes
        raise DamagedFileError(path) from error
