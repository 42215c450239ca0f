"""Writing a file so that it is either whole or as it was."""

import errno
import glob
import os
import secrets
import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from fastrbm.storage import locks

PathLike = str | os.PathLike[str]

NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG

_DESCRIPTORS = "/proc/self/fd"


def check_writable(path: PathLike) -> Path:
    """Return the file that ``path`` leads to, or raise if `replacing` is sure to fail."""
    target = Path(path).resolve()
    if target.is_dir():
        raise IsADirectoryError(f"Cannot write {path}: it is a folder.")
    if target.exists() and not target.is_file():
        raise OSError(f"Cannot write {path}: it is not a regular file.")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: the folder {target.parent} does not exist.")
    if not all(os.access(x, os.W_OK) for x in (target.parent, target) if x.exists()):
        raise PermissionError(f"Cannot write {path}: it or its folder is read-only.")
    return target


@contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """Give a file that takes the place of ``path`` if the ``with`` block ends well."""
    target = check_writable(path)
    remove_partial(target)
    partial = target.with_name(f"{_prefix(target)}{secrets.token_hex(4)}.partial")
    try:
        unnamed = _unnamed(target.parent)
        with _naming(path), unnamed or partial.open("xb") as file:
            locks.take(file)
            if not unnamed:
                _copy_mode(target, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
            if unnamed:
                _copy_mode(target, source := f"{_DESCRIPTORS}/{file.fileno()}")
                # Python follows the link only if it is given a descriptor, which it then ignores.
                os.link(source, partial, src_dir_fd=file.fileno())
            if sys.platform == "win32":
                file.close()  # Elsewhere the lock must last until the file has its name.
            partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
    # This makes the new name outlast a power cut. Some systems cannot open or sync a folder.
    with suppress(OSError):
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def remove_partial(path: PathLike) -> None:
    """Delete what killed writers of ``path`` left behind."""
    target = Path(path).resolve()
    for partial in target.parent.glob(f"{glob.escape(_prefix(target))}{'[0-9a-f]' * 8}.partial"):
        with suppress(OSError), partial.open("r+b") as file:
            if locks.take(file):
                partial.unlink()


@contextmanager
def reserving(path: PathLike) -> Iterator[bool]:
    """Give whether ``path`` is free. If so, others find it taken until the ``with`` block ends."""
    target = check_writable(path)
    with ExitStack() as stack:
        with _naming(path):
            free = stack.enter_context(locks.holding(target.with_name(f"{_prefix(target)}lock")))
        yield free


def _unnamed(folder: Path) -> BinaryIO | None:
    """Return a file that vanishes with its process, if the file system has such files."""
    if sys.platform == "linux" and os.path.isdir(_DESCRIPTORS):
        with suppress(OSError):
            return open(os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb")
    return None


def _copy_mode(target: Path, new: PathLike) -> None:
    with suppress(FileNotFoundError):
        shutil.copymode(target, new)


@contextmanager
def _naming(path: PathLike) -> Iterator[None]:
    """A full disk's error names no file, or else a hidden one."""
    try:
        yield
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


def _prefix(target: Path) -> str:
    # A name may have 255 bytes.
    return f".{os.fsencode(target.name)[:230].decode(errors='ignore')}."
