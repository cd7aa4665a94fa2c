"""Atomic writes: a crash leaves the old file or the new one, never part of either."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from mehpan_ray.run_layout import PRIVATE_DIRECTORY
from mehpan_ray.scratch import create_scratch_directory


@contextmanager
def open_durably(path: Path) -> Iterator[BinaryIO]:
    """Open `path` for writing, and flush it to the disk on exit."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def open_atomically(path: Path) -> Iterator[BinaryIO]:
    """Open a file that replaces `path` once it is complete."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with create_scratch_directory("write-", path.parent) as directory:
        with open_durably(directory / "partial") as file:
            yield file
        (directory / "partial").replace(path)


def write_atomically(path: Path, data: bytes) -> None:
    with open_atomically(path) as file:
        file.write(data)


def create_private_directory(output_directory: Path) -> Path:
    """Create the mode 0700 subdirectory that holds all patient-level data."""
    directory = output_directory / PRIVATE_DIRECTORY
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    directory.chmod(0o700)
    return directory
