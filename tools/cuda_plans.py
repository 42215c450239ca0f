"""The plan that the CUDA backend prefers for a plain problem, on a GPU that is only described."""

import ctypes
import os
import subprocess
from pathlib import Path
from typing import Any
from unittest import mock

from null_driver import SHARED_BYTES

from fastrbm._backends import cuda
from fastrbm._backends.problem import Problem

ROOT = Path(__file__).resolve().parents[1]

# Of an A100 and an H100. The emulation knows no later GPU's clusters.
PROCESSORS = {80: 108, 90: 132}


class Summary(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_bool) for name in ("fits", "is_busy", "has_room")),
        *((name, ctypes.c_int64) for name in ("weight_bytes", "streamed_bytes")),
    )


class Planner:
    """It stands in for the native module, whose plans do not tell which weights are on chip."""

    def __init__(self, folder: Path) -> None:
        emulation, path = ROOT / "tests/gpu/emulation", folder / "plans.so"
        sources = Path(__file__).with_suffix(".cpp"), emulation / "fibers.cpp"
        flags = "-std=c++17", "-shared", "-fPIC", f"-I{emulation}", f"-I{ROOT / 'csrc'}"
        subprocess.run(["g++", *flags, *sources, "-o", path], check=True)
        self.library = ctypes.CDLL(str(path))
        self.library.summarise.restype = Summary
        self.MOST_GROUPS = ctypes.c_int.in_dll(self.library, "most_groups").value

    def _plan(self, native: Any, device: int, rows: int, *arguments: Any) -> Any:
        sizes, kinds, _, terms, plain, *rest = arguments
        if not plain:
            raise ValueError("Only a plain problem is planned.")
        arrays = ((ctypes.c_int * len(x))(*x) for x in (sizes, kinds))
        return self.library.summarise(rows, len(sizes), *arrays, terms, *rest)

    def likeliest(self, op: str, problem: Problem, capability: int) -> tuple[cuda.Kernels, Summary]:
        gpu = f"{capability // 10},{PROCESSORS[capability]},{SHARED_BYTES[capability]}"
        with (
            mock.patch.dict(os.environ, EMULATED_GPU=gpu),
            mock.patch.multiple(cuda, _load=lambda: (self, None), _plan=self._plan),
        ):
            return next(iter(cuda._offers(op, problem).items()))
