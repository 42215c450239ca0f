"""Tensors as the GPU kernels read them: broadcast to (rows, units) by strides."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastrbm._backends.problem import Exchange, Ladder, Problem
from fastrbm.units.linear import Linear
from fastrbm.units.unit import Unit

# Kernels number the rows and the units in 32 bits, with room for padding. Offsets have 64.
MOST_ROWS_OR_UNITS = 2**31 - 2**16

# The number of bfloat16 terms that add up to any value of a dtype.
_EXACT_TERMS = {torch.bfloat16: 1, torch.float16: 2, torch.float32: 3}


class Operand(NamedTuple):
    """Row ``r`` starts at ``r // period * outer_stride + r % period * row_stride``.

    Without a period that is ``r * row_stride``, and without a stride all rows share their values.
    """

    data: Tensor | None
    unit_stride: int | None
    row_stride: int | None = None
    period: int | None = None
    outer_stride: int | None = None


# Triton 3.6 cannot ask whether a tuple that holds None is itself None, so kernels ask of its data.
ABSENT = Operand(None, None)


class Parameters(NamedTuple):
    """A layer: its own parameters in order, any scale, and what selects its kind's formulas."""

    own: tuple[Operand, ...] = ()
    scale: Operand = ABSENT
    kind: Any = 0

    @property
    def by_row(self) -> bool:
        return any(x.row_stride is not None for x in (*self.own, self.scale))


def empty(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """Return room for a kernel to fill."""
    return like.new_empty(shape, dtype=dtype)


def for_resampling(x: Tensor, n_rows: int) -> list[Tensor]:
    """Return room for the results of a population that has this vector."""
    n = x.shape[0]
    return [empty(x, (n,)), empty(x, (n,), torch.int64), empty(x, (n_rows + n,))]


def matrix(tensor: Tensor | None) -> Operand:
    return ABSENT if tensor is None else Operand(tensor, tensor.stride(1), tensor.stride(0))


def operand(
    tensor: Tensor | None, problem: Problem, units: int, dtype: torch.dtype = torch.float32
) -> Operand:
    """Broadcast a tensor against ``(*problem.batch, units)``."""
    if tensor is None:
        return ABSENT
    if tensor.dtype != dtype or tensor.device != problem.device:
        raise TypeError(
            f"Expected {dtype} on {problem.device}, not {tensor.dtype} on {tensor.device}."
        )
    if strides := _strides(tensor.shape, tensor.stride(), *problem.batch, units):
        return Operand(tensor, *strides)
    # Three or more batch axes that do not merge are too rare to earn a division each.
    return Operand(tensor.expand(*problem.batch, units).contiguous(), 1, units)


@functools.lru_cache(1024)
def _strides(shape: Sequence[int], strides: Sequence[int], *full: int) -> tuple[int, ...]:
    """Return the fields of an `Operand` that follow its data, or none if it needs a copy."""
    *outer, unit_stride = torch.empty_strided(shape, strides, device="meta").expand(full).stride()
    match _merged(full[:-1], outer):
        case [] | [(_, 0)]:
            return (unit_stride,)
        case [(_, stride)]:
            return unit_stride, stride
        case [(_, outer_stride), (period, stride)]:
            return unit_stride, stride, period, outer_stride
    return ()


def _merged(sizes: Sequence[int], strides: Sequence[int]) -> list[tuple[int, int]]:
    axes: list[tuple[int, int]] = []
    for size, stride in zip(sizes, strides, strict=True):
        if axes and axes[-1][1] == size * stride:
            axes[-1] = axes[-1][0] * size, stride
        elif size != 1:
            axes.append((size, stride))
    return axes


def parameters(layer: Unit, problem: Problem, units: int, kind: Any = None) -> Parameters:
    own = {name: operand(x, problem, units) for name, x in layer.tensors().items()}
    scale = own.pop("scale", ABSENT)
    return Parameters(tuple(own.values()), scale, kind)


def schedule(betas: Tensor, problem: Problem) -> Tensor:
    """Return the inverse temperatures as a kernel reads them."""
    if betas.dtype != torch.float32 or betas.device != problem.device:
        raise TypeError(f"betas must be float32 on {problem.device}.")
    return betas.contiguous()


def tallies(problem: Problem) -> list[Tensor]:
    """Return room for the swaps made, the headings and the round trips of tempering."""
    rungs, *chains = problem.batch
    shapes = (rungs - 1, *chains), problem.batch, chains
    return [problem.empty(shape, torch.int64) for shape in shapes]


def checked_ladder(ladder: Ladder, problem: Problem) -> Ladder:
    """Return a ladder as a kernel reads it."""
    if ladder.parity.device != problem.device or ladder.headings.device != problem.device:
        raise TypeError(f"parity and headings must be on {problem.device}.")
    return ladder._replace(betas=schedule(ladder.betas, problem))


class Copy(NamedTuple):
    """A tensor and room for its copy, as flat words, of which each row has ``words``."""

    source: Tensor
    target: Tensor
    words: int


def copies(exchange: Exchange) -> tuple[list[Tensor], list[Copy]]:
    """Return room for the new state, and the copies that fill it, in the widest words that fit."""
    log_ratio, device = exchange.log_ratio, exchange.key.device
    if log_ratio.device != device or exchange.parity.device != device:
        raise TypeError(f"log_ratio and parity must be on {device}.")
    rows = log_ratio.numel() // len(log_ratio) * (len(log_ratio) + 1)
    state, jobs = [x.new_empty(x.shape) for x in exchange.state], []
    for old, new in zip(exchange.state, state, strict=True):
        if old.numel():
            pair = [x.as_strided([x.numel()], [1]).view(torch.uint8) for x in (old, new)]
            if old.nbytes // rows % 4 == old.data_ptr() % 4 == pair[0].storage_offset() % 4 == 0:
                pair = [x.view(torch.int32) for x in pair]
            jobs.append(Copy(pair[0], pair[1], len(pair[0]) // rows))
    return state, jobs


def weight_terms(problem: Problem, weight: Tensor) -> int:
    if weight.dtype not in _EXACT_TERMS or weight.device != problem.device:
        raise TypeError(f"Weights of {weight.dtype} on {weight.device} do not fit the others.")
    return min(problem.terms, _EXACT_TERMS[weight.dtype])


def sends_bits(problem: Problem, index: int) -> bool:
    """Whether a layer, once drawn, sends its neighbours nothing but 0, 1 and -1."""
    layer = problem.layers[index]
    real = not isinstance(layer, Linear) or layer.scale is not None
    return not real and problem.clamp[index] is None


def held_ends(held: Tensor | None, columns: int) -> Tensor | None:
    """Return how many columns every row holds at the front of a layer and at its back, as int64.

    The counts stay on the device. Both are ``columns`` if the whole layer is held.
    """
    if held is None:
        return None
    always = held.flatten(0, -2).all(0) if held.ndim > 1 else held
    always = always.expand(columns)
    return torch.stack([always, always.flip(0)]).cumprod(1).sum(1)
