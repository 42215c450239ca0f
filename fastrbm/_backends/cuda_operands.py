"""Tensors as the native CUDA module takes them: addresses and strides."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastrbm._backends import operands
from fastrbm._backends.operands import ABSENT, Operand
from fastrbm._backends.problem import Ladder, Problem
from fastrbm._backends.units import SpinUnits

Flat = tuple[int, ...]


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def flat(operand: Operand) -> Flat:
    return address(operand.data), *(x or 0 for x in operand[1:])


def stream(device: torch.device) -> int:
    return torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0


def held_ends(problem: Problem) -> list[Tensor | None]:
    return list(map(operands.held_ends, problem.clamp, problem.columns()))


class Layers:
    """A problem's layers. It holds copies, and so must live until its kernel is in the stream."""

    def __init__(self, problem: Problem, ends: Sequence[Tensor | None] = ()) -> None:
        self.ends = ends or [None] * len(problem.layers)
        self.spins = [isinstance(layer, SpinUnits) for layer in problem.layers]
        self.operands = [
            [
                operands.operand(problem.state[i], problem, size),
                operands.operand(problem.clamp[i], problem, width, torch.bool),
                *operands.parameters(problem.layers[i], problem, size)[:3],
                *(
                    operands.parameters(problem.base[i], problem, size)[:2]
                    if problem.base
                    else [ABSENT] * 2
                ),
            ]
            for i, (size, width) in enumerate(zip(problem.sizes(), problem.columns(), strict=True))
        ]

    def flat(self) -> list[tuple[list[Flat], bool, int]]:
        layers = zip(self.operands, self.spins, self.ends, strict=True)
        return [(list(map(flat, x)), spins, address(ends)) for x, spins, ends in layers]


def ladder_tensors(
    problem: Problem, key: Tensor, ladder: Ladder, tallies: Sequence[Tensor]
) -> list[Tensor]:
    """Return what a ``Ladder`` of csrc/cuda/problem.h points to, but for its ``kept``."""
    betas, parity, headings = operands.checked_ladder(ladder, problem)
    slots, carried = (problem.empty((problem.rows,), x) for x in (torch.int32, torch.int64))
    return [key.contiguous(), parity, headings, betas, *tallies, slots, carried]
