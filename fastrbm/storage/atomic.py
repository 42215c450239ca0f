"""Writing a file so that it is either whole or as it was."""

import glob
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

PathLike = str | os.PathLike[str]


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
    partial = target.with_name(f"{_prefix(target)}{secrets.token_hex(4)}.partial")
    try:
        with partial.open("xb") as file:
            with suppress(FileNotFoundError):
                shutil.copymode(target, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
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
        partial.unlink(missing_ok=True)


def _prefix(target: Path) -> str:
    # A name may have 255 bytes.
    return f".{os.fsencode(target.name)[:230].decode(errors='ignore')}."
