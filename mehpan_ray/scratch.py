"""Temporary directories that may hold patient data, and their removal however their process ends.

A process holds a lock on a file in each of its scratch directories, which the kernel releases even after SIGKILL.
A scratch directory outside the temp directory has a symlink there, so that any later command finds it.
"""

import fcntl
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TextIO

from mehpan_ray.signals import defer_interrupts, interrupt_on_signals

SHORT_TEMP_DIRECTORY = Path("/tmp")  # for Ray, whose socket paths would be too long under some values of TMPDIR
_NAME_PATTERN = ".mehpan-*" + "[0-9a-f]" * 12
_LOCK_NAME = ".lock"


@contextmanager
def create_scratch_directory(prefix: str, parent: Path | None = None) -> Iterator[Path]:
    """Yield a mode 0700 directory under `parent` (default: the system's temp directory), and remove it on exit."""
    link = Path(tempfile.gettempdir(), f".mehpan-{prefix}{secrets.token_hex(6)}")
    directory = (parent or link.parent).absolute() / link.name
    locks = ExitStack()
    try:
        with defer_interrupts():
            locks.enter_context(_create_locked_directory(directory))
            if not link.exists():
                link.symlink_to(directory)
        yield directory
    finally:
        with defer_interrupts():
            locks.close()
            _remove_scratch(directory, link)


def remove_stale_directories(*parents: Path) -> None:
    """Remove this user's scratch directories in `parents`, or linked from there, whose process has exited."""
    for entry in [entry for parent in parents for entry in parent.glob(_NAME_PATTERN)]:
        with suppress(OSError), ExitStack() as locks:  # OSError: locked by a live process, or removed concurrently
            directory = entry.resolve()
            if entry.lstat().st_uid != os.getuid() or directory.name != entry.name:
                continue
            if directory.exists():
                fcntl.flock(locks.enter_context((directory / _LOCK_NAME).open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            _remove_scratch(directory, entry)


@contextmanager
def ensure_cleanup() -> Iterator[None]:
    """Wrap every command: remove what killed commands left, and unwind this one on any termination signal."""
    with interrupt_on_signals():
        remove_stale_directories(*{Path(tempfile.gettempdir()), SHORT_TEMP_DIRECTORY})
        yield


def _create_locked_directory(directory: Path) -> TextIO:
    """Retry if a concurrent `remove_stale_directories` removes `directory` before it is locked."""
    while True:
        directory.mkdir(mode=0o700, exist_ok=True)
        with suppress(FileNotFoundError), ExitStack() as on_failure:
            lock_file = on_failure.enter_context((directory / _LOCK_NAME).open("a"))
            fcntl.flock(lock_file, fcntl.LOCK_EX)
            if os.path.samestat(os.fstat(lock_file.fileno()), (directory / _LOCK_NAME).stat()):
                on_failure.pop_all()
                return lock_file


def _remove_scratch(directory: Path, link: Path) -> None:
    shutil.rmtree(directory, ignore_errors=True)
    if link.is_symlink():
        link.unlink(missing_ok=True)
