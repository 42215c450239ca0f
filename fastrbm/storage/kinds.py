"""What an existing file holds, so that it is not replaced by something else."""

import json
import os
from typing import Literal

from fastrbm.storage.atomic import PathLike

Kind = Literal["model", "checkpoint", "trajectory", "other"]

_LONGEST_HEADER = 10**8  # The limit of safetensors


def of(path: PathLike) -> Kind | None:
    """Tell by the header alone. A file that is absent or empty gives None."""
    if not os.path.isfile(path) or not os.path.getsize(path):
        return None
    try:
        with open(path, "rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length * (length <= _LONGEST_HEADER)))["__metadata__"]
        if header["format"] != "fastrbm":
            return "other"
        if header["training"] != "null":
            return "checkpoint"
        return "trajectory" if json.loads(header["model"])["kind"] == "Trajectory" else "model"
    except (PermissionError, ValueError, TypeError, LookupError, RecursionError):
        return "other"
