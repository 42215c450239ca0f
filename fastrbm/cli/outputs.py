"""Which files a command may replace."""

import argparse
import os
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path

import fastrbm
from fastrbm.io import reading
from fastrbm.storage import atomic, kinds

# The key of a model's metadata that has the `_marks` of the files that it was trained on.
KEY = "training_files"

_INPUTS = "model", "data", "validation", "start", "init", "trajectory"
_END_BYTES = 2**20


def _marks(path: str, model: str) -> set[int]:
    """Return checksums, one of which outlasts an edit of the file, or a move of it or its model.

    Models are shared, so they keep no name or path.
    """
    if not (file := Path(path).resolve()).is_file():
        return set()
    status = file.stat()
    with file.open("rb") as stream:
        start = stream.read(_END_BYTES)
        stream.seek(max(0, status.st_size - _END_BYTES))
        contents = status.st_size, zlib.crc32(start + stream.read())
    folder = Path(model).resolve().parent
    nearby = os.path.relpath(file, folder) if file.drive == folder.drive else str(file)
    # Contents alone would also match a result that happens to equal the data.
    traits = str(file), nearby, (contents, file.name), (contents, status.st_mtime_ns)
    return {zlib.crc32(ascii(trait).encode()) for trait in traits}


def _given(options: argparse.Namespace, *names: str) -> list[str]:
    values = (getattr(options, name, None) for name in names)
    return [reading.split(x)[0] for x in values if isinstance(x, str)]


def _recorded(models: Iterable[str]) -> set[int]:
    lists = (fastrbm.load_metadata(model).get(KEY) for model in models)
    return {x for marks in lists if isinstance(marks, list) for x in marks if isinstance(x, int)}


def training_files(options: argparse.Namespace, model: str) -> list[int]:
    """Return what `train` records under `KEY` in the file ``model``."""
    own = (_marks(path, model) for path in _given(options, "data", "validation"))
    return sorted(_recorded(_given(options, "init")).union(*own))


def check(
    options: argparse.Namespace, outputs: Mapping[str, tuple[str | None, kinds.Kind]]
) -> None:
    """Raise unless each flag's file can be written, and nothing is lost by that."""
    taken = {path: f"the input {path}" for path in _given(options, *_INPUTS)}
    for flag, (path, kind) in outputs.items():
        if path is None:
            continue
        for other, role in taken.items():
            linked = (
                os.path.exists(path) and os.path.exists(other) and os.path.samefile(path, other)
            )
            if linked or os.path.realpath(path) == os.path.realpath(other):
                raise ValueError(f"{flag} {path} would overwrite {role}. Choose another name.")
        atomic.check_writable(path)
        # fit resumes from a checkpoint, and never replaces any other file.
        if not options.force and kind != "checkpoint" and (loss := _loss(options, path, kind)):
            raise ValueError(
                f"{flag} {path} would overwrite {loss}. Choose another name, or pass --force."
            )
        taken[path] = f"the file of {flag}"


def _loss(options: argparse.Namespace, path: str, kind: kinds.Kind) -> str | None:
    if (found := kinds.of(path)) is None:
        return None
    if found != kind:
        return f"a file that is no {kind}" if found == "other" else f"a {found}"
    for model in _given(options, "model", "init"):
        if _marks(path, model) & _recorded([model]):
            return f"a file that {model} was trained or validated on"
    return None
