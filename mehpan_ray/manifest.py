"""Which files of an output directory this package wrote, and their checksums. Names are relative POSIX paths."""

import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path

from mehpan_ray.checksums import compute_checksum, compute_file_checksum, read_json, write_json
from mehpan_ray.errors import DamagedFileError
from mehpan_ray.run_layout import (
    ASSIGNMENTS_TABLE,
    COHORT_FILES,
    COHORT_TABLE,
    INGESTION_REPORT_TEXT,
    MANIFEST_JSON,
    PREDICTIONS_TABLE,
    RUN_FILES,
)

FORMAT_VERSION = 2  # version 1 is a directory that has no manifest


@dataclass(frozen=True)
class Manifest:
    """Checksums by file name. The checksum of a file that was written without a manifest is None."""

    files: dict[str, str | None] = field(default_factory=dict)
    previous_files: dict[str, str | None] = field(default_factory=dict)  # being replaced by an unfinished commit

    def save(self, root: Path) -> None:
        content = {key: dict(sorted(checksums.items())) for key, checksums in asdict(self).items()}
        write_json(root / MANIFEST_JSON, content, format_version=FORMAT_VERSION)

    def is_unmodified(self, root: Path, name: str) -> bool:
        """Return whether the file on disk is one that this package wrote."""
        expected = {checksums[name] for checksums in (self.files, self.previous_files) if name in checksums}
        if not expected or (root / name).is_symlink() or not (root / name).is_file():
            return False
        return None in expected or compute_file_checksum(root / name) in expected


def list_files(root: Path, patterns: Iterable[str]) -> list[str]:
    return sorted(path.relative_to(root).as_posix() for pattern in patterns for path in root.glob(pattern))


def load_manifest(root: Path) -> Manifest:
    if not os.path.lexists(root / MANIFEST_JSON):
        return _infer_manifest(root)
    try:
        manifest = Manifest(**read_json(root / MANIFEST_JSON, format_version=FORMAT_VERSION))
        is_valid = all(map(is_inside_root, manifest.files | manifest.previous_files))
    except (DamagedFileError, TypeError):
        is_valid = False
    if not is_valid:
        raise DamagedFileError(root / MANIFEST_JSON, "Restore it, or delete it to use the files without checksums.")
    return manifest


def is_inside_root(name: str) -> bool:
    """Return whether `name` is a relative path with no parent reference."""
    return not {"", ".."} & set(name.split("/"))


def _infer_manifest(root: Path) -> Manifest:
    """Recognize the files of a release that wrote no manifest by the private files that it wrote with them."""

    def has_files(*names: str) -> bool:
        return all(os.path.lexists(root / name) for name in names)

    if not has_files(COHORT_TABLE, INGESTION_REPORT_TEXT):
        return Manifest()
    has_results = has_files(PREDICTIONS_TABLE, ASSIGNMENTS_TABLE)
    return Manifest(dict.fromkeys(list_files(root, RUN_FILES if has_results else COHORT_FILES)))


class StoredFiles:
    """Verified reads from an output directory. A copy without private/ has no manifest, and is read unverified."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def has_file(self, name: str) -> bool:
        """Return True for a file that was written and then deleted too, so that reading it reports the loss."""
        return os.path.lexists(self.root / name) or name in load_manifest(self.root).files

    def read_bytes(self, name: str) -> bytes:
        path = self.root / name
        expected = load_manifest(self.root).files.get(name)
        if not path.is_file():
            raise DamagedFileError(path)
        data = path.read_bytes()
        if expected not in (None, compute_checksum(data)):
            raise DamagedFileError(path)
        return data
