"""Transactional writes to an output directory: all of a command's files or none, and never over a user's file."""

import fcntl
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

import pandas as pd

from mehpan_ray.checksums import compute_checksum, compute_file_checksum
from mehpan_ray.errors import UserError
from mehpan_ray.files import create_private_directory, open_durably
from mehpan_ray.manifest import Manifest, StoredFiles, is_inside_root, list_files, load_manifest
from mehpan_ray.run_layout import (
    CACHE_DIRECTORY,
    LOCK_FILE,
    MANIFEST_JSON,
    PRIVATE_DIRECTORY,
    RECORD_FILES,
    RECORDS_DIRECTORY,
    RUN_JSON,
)
from mehpan_ray.scratch import create_scratch_directory, remove_stale_directories
from mehpan_ray.signals import defer_interrupts

_MAX_LISTED_CONFLICTS = 5
# What releases without a manifest left under private/ when they were killed.
_LEGACY_TEMP_DIRECTORIES = ("cache/staging-*", "cache/simulated-*")
_LEGACY_TEMP_FILES = (".*.partial", "*/.*.partial", "models/*/.*.partial")


class OutputDirectory(StoredFiles):
    """Writes are staged until `commit`, which replaces every file that matches `patterns`. Reads see staged files."""

    def __init__(self, root: Path, patterns: tuple[str, ...], staging_directory: Path) -> None:
        super().__init__(root)
        self.cache_directory = root / CACHE_DIRECTORY
        self._patterns = patterns
        self._staging_directory = staging_directory
        self._staged: dict[str, str] = {}  # checksums by name

    def has_file(self, name: str) -> bool:
        return name in self._staged or (not self._is_replaced(name) and super().has_file(name))

    def read_bytes(self, name: str) -> bytes:
        return (self._staging_directory / name).read_bytes() if name in self._staged else super().read_bytes(name)

    def write_bytes(self, name: str, data: bytes) -> None:
        if not is_inside_root(name):  # a name may be built from values that an untrusted run stored
            raise UserError(f"Refusing to write {name!r:.80}, which is outside {self.root}.")
        with open_durably(self._staging_directory / name) as file:
            file.write(data)
        self._staged[name] = compute_checksum(data)

    def write_parquet(self, name: str, frame: pd.DataFrame) -> None:
        self.write_bytes(name, frame.to_parquet(index=False))

    def commit(self) -> None:
        manifest = load_manifest(self.root)
        _check_conflicts(self.root, manifest, self._staged)
        obsolete = [
            name
            for name in list_files(self.root, self._patterns)
            if name not in self._staged and manifest.is_unmodified(self.root, name)
        ]
        files, previous_files = (
            {name: value for name, value in checksums.items() if not (name in self._staged or self._is_replaced(name))}
            for checksums in (manifest.files, manifest.previous_files)
        )
        files |= self._staged
        replaced_paths = {name: self.root / name for name in [*self._staged, *obsolete]}
        replaced_files = {name: compute_file_checksum(path) for name, path in replaced_paths.items() if path.exists()}
        with defer_interrupts():
            # After SIGKILL in this block, reads reject the old files and the next commit still recognizes them.
            Manifest(files, previous_files | replaced_files).save(self.root)
            for name in obsolete:
                (self.root / name).unlink()
            for name in sorted(self._staged, key=_get_commit_order):
                (self.root / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.move(self._staging_directory / name, self.root / name)
            Manifest(files, previous_files).save(self.root)
        self._staged.clear()

    def _is_replaced(self, name: str) -> bool:
        return any(PurePosixPath("/", name).match(f"/{pattern}") for pattern in self._patterns)


def _get_commit_order(name: str) -> tuple[bool, bool]:
    """An exact table precedes the masked one that may overwrite its only other copy, and RUN_JSON is last."""
    return name == RUN_JSON, not PurePosixPath(name).is_relative_to(PRIVATE_DIRECTORY)


@contextmanager
def open_output_directory(root: Path, patterns: tuple[str, ...]) -> Iterator[OutputDirectory]:
    """Lock `root` for a command that writes the files matching `patterns`, after checking that none is a user's."""
    manifest = load_manifest(root)
    private_directory = root / PRIVATE_DIRECTORY
    is_recognized = manifest.files or (root / MANIFEST_JSON).exists() or any(root.glob(RECORD_FILES))
    if not is_recognized and set(private_directory.glob("[!.]*")) - {root / LOCK_FILE, root / CACHE_DIRECTORY}:
        raise UserError(
            f"{private_directory} holds files that mehpan-ray did not write. Move them, or give another --out."
        )
    names = [name for name in list_files(root, patterns) if name in manifest.files]
    _check_conflicts(root, manifest, [*names, *(pattern for pattern in patterns if "*" not in pattern)])

    new_directories = [path for path in (private_directory, *private_directory.parents) if not path.exists()]
    create_private_directory(root)
    with (root / LOCK_FILE).open("a") as lock_file:
        try:
            fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # the kernel releases it however the process ends
        except BlockingIOError:
            raise UserError(f"Another command is writing to {root}. Wait for it, or give another --out.") from None
        try:
            remove_stale_directories(private_directory, root / CACHE_DIRECTORY, root / RECORDS_DIRECTORY)
            if not (root / MANIFEST_JSON).exists():
                _remove_legacy_temp_files(private_directory)
                load_manifest(root).save(root)
            with create_scratch_directory("output-", private_directory) as staging_directory:
                yield OutputDirectory(root, patterns, staging_directory)
        finally:
            with defer_interrupts():
                if new_directories and not load_manifest(root).files and not any(root.glob(RECORD_FILES)):
                    shutil.rmtree(private_directory)
                    remove_empty_directories(new_directories)


def remove_empty_directories(directories: Iterable[Path]) -> None:
    for directory in directories:
        with suppress(OSError):
            directory.rmdir()


def _remove_legacy_temp_files(private_directory: Path) -> None:
    for name in list_files(private_directory, _LEGACY_TEMP_DIRECTORIES):
        shutil.rmtree(private_directory / name)
    for name in list_files(private_directory, _LEGACY_TEMP_FILES):
        (private_directory / name).unlink()


def _check_conflicts(root: Path, manifest: Manifest, names: Iterable[str]) -> None:
    conflicts = set()
    for name in set(names):
        if os.path.lexists(root / name) and not manifest.is_unmodified(root, name):
            conflicts.add(root / name)
        conflicts |= {path for path in (root / name).parents if os.path.lexists(path) and not path.is_dir()}
    if conflicts:
        listed = ", ".join(map(str, sorted(conflicts)[:_MAX_LISTED_CONFLICTS]))
        omitted_count = len(conflicts) - _MAX_LISTED_CONFLICTS
        if omitted_count > 0:
            listed += f" and {omitted_count} more"
        raise UserError(
            f"Refusing to overwrite {listed}: not written by mehpan-ray, "
            "or edited or damaged since. Move or delete each, or use another output directory."
        )
