"""The native CPU module, and the forms in which it takes tensors."""

import importlib
from typing import Any

import torch
from torch import Tensor

# The instruction set, the address of torch_parallel_for, the threads, method, split and grid.
Runtime = tuple[str, int, int, int, int, int]


def _load() -> tuple[Any, str | None]:
    try:
        return importlib.import_module("fastrbm._cpu"), None
    except ImportError as error:
        return None, (
            f"the native module did not load ({error}). Install again with GCC or Clang present, "
            "and with FASTRBM_REQUIRE_NATIVE=1 set to see why a build fails. In the clone's own "
            "folder, Python finds the unbuilt sources first: leave it, or install with pip's -e"
        )


native, LOAD_FAILURE = _load()


def address(tensor: Tensor, dtype: torch.dtype = torch.float32) -> int:
    if tensor.dtype != dtype or not tensor.is_cpu:
        raise TypeError(f"Expected {dtype} on the CPU, not {tensor.dtype} on {tensor.device}.")
    return tensor.data_ptr()


def matrix(tensor: Tensor | None) -> tuple[int, ...]:
    """Describe a matrix, or a vector as a row that repeats."""
    return (0, 0, 0) if tensor is None else (address(tensor), *(0, *tensor.stride())[-2:])
