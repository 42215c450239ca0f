"""Locks on files, which the system lifts when their process ends, however it ends."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO
from weakref import WeakSet

_LOCKED: WeakSet[BinaryIO] = WeakSet()


def _disown() -> None:
    """A forked child shares its parent's locks, and a DataLoader's worker may outlive a kill."""
    for file in _LOCKED:
        if not file.closed:
            with open(os.devnull, "wb") as nothing:
                os.dup2(nothing.fileno(), file.fileno(), inheritable=False)


if sys.platform != "win32":
    import fcntl

    os.register_at_fork(after_in_child=_disown)


def take(file: BinaryIO) -> bool:
    """Lock the file until it is closed. Return false if it is locked already."""
    if sys.platform != "win32":
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return not isinstance(error, BlockingIOError)  # Some file systems have no locks.
        _LOCKED.add(file)
    return True


@contextmanager
def holding(path: Path) -> Iterator[bool]:
    """Give whether this lock file could be had. If so, it is deleted at the end."""
    while True:
        with path.open("ab") as file:
            if not take(file):
                yield False
                return
            # Its last holder may have deleted it since it was opened.
            if _is_named(file, path):
                try:
                    yield True
                finally:
                    with suppress(OSError):
                        path.unlink()
                return


def _is_named(file: BinaryIO, path: Path) -> bool:
    with suppress(FileNotFoundError):
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    return False
