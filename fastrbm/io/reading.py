"""Opening a data file, whose kind its first bytes tell."""

import gzip
import io
import os
import struct
import zipfile
import zlib
from typing import IO, Any, cast

from numpy.typing import NDArray

from fastrbm.io import arrays, fasta
from fastrbm.io.layout import Hints
from fastrbm.io.source import Source
from fastrbm.io.tables import Table

_DAMAGE = EOFError, OSError, RuntimeError, struct.error, zlib.error, zipfile.BadZipFile
_FOREIGN = {
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"PAR1": "a Parquet file",
    b"\x89HDF": "an HDF5 file",
    b"MATLAB 5": "a MATLAB file",
    **{bytes([0x80, protocol]): "a pickle" for protocol in range(2, 6)},
}


def split(argument: str) -> tuple[str, str | None]:
    """Return the file and the array's name in ``FILE.npz:NAME``."""
    path, _, name = argument.rpartition(":")
    if path.lower().endswith(".npz") and not os.path.exists(argument):
        return path, name
    return argument, None


def read(argument: str, hints: Hints) -> Source:
    if not isinstance(found := contents(argument), bytes):
        return Source(argument, found)
    if fasta.is_fasta(argument, found):
        return fasta.Fasta(argument, found, hints.encoding)
    return Table(argument, found, hints)


def contents(argument: str) -> NDArray[Any] | bytes:
    """Return a file's array, or else its bytes, unzipped."""
    path, name = split(argument)
    with open(path, "rb") as file:
        try:
            return _contents(file if file.seekable() else io.BytesIO(file.read()), path, name)
        except ValueError as error:
            raise ValueError(f"Cannot read {argument}: {str(error).rstrip('.')}.") from None
        except _DAMAGE as error:
            raise ValueError(
                f"Cannot read {argument}: it is truncated or damaged ({error})."
            ) from None


def _contents(file: IO[bytes], path: str, name: str | None) -> NDArray[Any] | bytes:
    start = _start(file)
    if start.startswith(b"\x1f\x8b"):
        file = cast(IO[bytes], gzip.GzipFile(fileobj=file))
        start = _start(file)
    if start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return arrays.from_npz(file, path, name)
    if start.startswith(b"\x93NUMPY"):
        return arrays.body(file, arrays.npy_header(file))
    if len(start) > 3 and start.startswith(b"\0\0") and start[2] in arrays.IDX_DTYPES:
        return arrays.body(file, arrays.idx_header(file))
    for magic, kind in _FOREIGN.items():
        if start.startswith(magic):
            raise ValueError(f"it is {kind}. Save the data as CSV, .npy or .npz.")
    if start.startswith((b"# STOCKHO", b"CLUSTAL ", b"#NEXUS")):
        raise ValueError("it is an alignment, but not in FASTA. Export it as aligned FASTA.")
    if start[8:] == b"{" and start[5:8] == bytes(3):
        raise ValueError("it is a safetensors file, as a model is, and not data.")
    if path.lower().endswith((".npy", ".npz")):
        raise ValueError("it does not start as a NumPy file does.")
    return file.read()


def _start(file: IO[bytes]) -> bytes:
    start = file.read(9)
    file.seek(0)
    return start
