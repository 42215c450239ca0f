"""Arrays in .npy, .npz and IDX files. No header is believed before its data has been seen."""

import io
import math
import os
import struct
import zipfile
from tokenize import TokenError
from typing import IO, Any, Literal, NamedTuple

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from fastrbm.io.source import listed

IDX_DTYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}

_PIECE = 2**24


class Header(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    order: Literal["C", "F"] = "C"

    @property
    def holds_rows(self) -> bool:
        return len(self.shape) > 1 and self.dtype.kind in "biuf"


def npy_header(file: IO[bytes]) -> Header:
    major, _ = npy.read_magic(file)
    read = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
    try:
        shape, fortran, dtype = read(file)
    except (TokenError, SyntaxError, TypeError, ValueError):
        raise ValueError("its header is damaged.") from None
    return Header(shape, dtype, "F" if fortran else "C")


def idx_header(file: IO[bytes]) -> Header:
    _, code, n_axes = struct.unpack(">HBB", file.read(4))
    return Header(struct.unpack(f">{n_axes}I", file.read(4 * n_axes)), np.dtype(IDX_DTYPES[code]))


def body(file: IO[bytes], header: Header) -> NDArray[Any]:
    """Return the array that follows a header. A plain file is mapped, and not loaded."""
    shape, dtype, order = header
    if dtype.hasobject:
        raise ValueError(
            "it holds pickled objects, which are never opened. Save an array of numbers."
        )
    if dtype.kind not in "biuf":
        raise ValueError(f"it holds {dtype}, not real numbers.")
    if len(shape) < 2 or min(shape) < 1:
        raise ValueError(f"its shape is {shape}, but data needs rows and columns.")
    size, data = math.prod(shape) * dtype.itemsize, bytearray()
    if isinstance(file, io.BufferedReader):
        found = os.fstat(file.fileno()).st_size - file.tell()
        if found >= size:
            return np.memmap(file, dtype, "r", file.tell(), shape, order)
    else:
        # Reading on to the end has a compressed file's checksum tested.
        while len(data) <= size and (piece := file.read(_PIECE)):
            data += piece
        if (found := len(data)) >= size:
            return np.frombuffer(data, dtype, math.prod(shape)).reshape(shape, order=order)
    raise ValueError(
        f"it is truncated or damaged. Its header claims a shape of {shape}, which takes "
        f"{size:,} bytes, but {found:,} follow."
    )


def from_npz(file: IO[bytes], path: str, name: str | None) -> NDArray[Any]:
    """Return the array of that name, or else the only one with rows and columns."""
    with zipfile.ZipFile(file) as archive:
        headers = {}
        for member in archive.namelist():
            if member.endswith(".npy"):
                with archive.open(member) as stream:
                    headers[member.removesuffix(".npy")] = npy_header(stream)
        if not headers:
            raise ValueError(
                "it is a zip file with no arrays. If it is a spreadsheet, save it as CSV."
            )
        candidates = [x for x, header in headers.items() if header.holds_rows] or [*headers]
        if name is None and len(candidates) == 1:
            name = candidates[0]
        if name not in headers:
            shapes = listed((f"{x} {header.shape}" for x, header in headers.items()), 20)
            raise ValueError(f"it holds {shapes}. Name one, as in {path}:{candidates[0]}.")
        with archive.open(f"{name}.npy") as stream:
            return body(stream, npy_header(stream))
