"""Launching one kernel many times."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import triton

from fastrbm._backends.dispatch import KernelError
from fastrbm._backends.triton.kernels.terms import INTERPRETED
from fastrbm._backends.triton.tiles import STREAMING, Tile


def checked(function: Callable[..., object], *arguments: Any) -> None:
    """Turn any failure but a lack of memory into a `KernelError`."""
    try:
        function(*arguments)
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise KernelError(str(error)) from error


class Launch:
    """A kernel with all but its leading arguments, which Triton must not specialise on.

    Triton spends longer on binding arguments than a small kernel runs, so only the first call does.
    """

    def __init__(self, kernel: Any, programs: int, tile: Tile, *arguments: Any) -> None:
        self.kernel, self.grid, self.arguments = kernel, (programs, 1, 1), arguments
        self.options = {
            "num_warps": tile.warps,
            "num_stages": tile.stages,
            # Without contraction, equal expressions round alike, so annealing at a fixed β adds 0.
            "enable_fp_fusion": False,
            # Unless told that it may have them all, ptxas spills a few to fit more blocks.
            "maxnreg": 255,
        }
        self.compiled: Any = None
        self.again: tuple[Any, ...] | None = None

    def __call__(self, *leading: int) -> None:
        if self.compiled is None:
            return checked(self._bind, *leading, *self.arguments)
        if self.again is None:
            self.again = _addresses(self.arguments)
            self.launch = partial(self.compiled[self.grid], stream=_stream())
        return checked(self.launch, *leading, *self.again)

    def _bind(self, *arguments: Any) -> None:
        if INTERPRETED:
            with np.errstate(all="ignore"):
                self.kernel[self.grid](*arguments)
        else:
            self.compiled = self.kernel[self.grid](*arguments, **self.options)


def _addresses(argument: Any) -> Any:
    """Triton would ask the driver about each tensor at each launch."""
    if isinstance(argument, tuple):
        return tuple(map(_addresses, argument))
    return argument.data_ptr() if isinstance(argument, torch.Tensor) else argument


def _stream() -> int:
    driver = triton.runtime.driver.active
    stream: int = driver.get_current_stream(driver.get_current_device())
    return stream


def over(kernel: Any, count: int, share: int, *arguments: Any) -> Launch:
    """Give each program ``share`` of ``count`` things, or in the interpreter nearly all."""
    if INTERPRETED:
        share = max(share, min(1 << (count - 1).bit_length(), 2**13))
    return Launch(kernel, -(-count // share), STREAMING, *arguments, share)
