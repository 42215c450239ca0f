"""Tensors as the native CUDA module takes them: addresses and strides."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastrbm._backends import operands
from fastrbm._backends.operands import Operand
from fastrbm._backends.problem import Ladder, Problem
from fastrbm.units.states import categories_of

Flat = tuple[int, ...]
_ABSENT = (0,) * 5


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def flat(operand: Operand) -> Flat:
    data, unit_stride, row_stride, period, outer_stride = operand
    if data is None:
        return _ABSENT
    return data.data_ptr(), unit_stride or 0, row_stride or 0, period or 0, outer_stride or 0


def stream(device: torch.device) -> int:
    return torch.cuda.current_stream(device.index).cuda_stream if device.type == "cuda" else 0


def kinds(problem: Problem) -> tuple[int | None, ...]:
    return tuple(layer.kind for layer in problem.layers)


def held_ends(problem: Problem) -> list[Tensor | None]:
    return list(map(operands.held_ends, problem.clamp, problem.columns()))


class Weights:
    """A problem's weights as float32. Like `Layers`, it may hold copies."""

    def __init__(self, problem: Problem) -> None:
        for weight in problem.weights:
            operands.weight_terms(problem, weight)  # This checks its dtype and its device.
        self.tensors = problem.widened().weights
        self.flat = [(x.data_ptr(), *x.stride()) for x in self.tensors]


class Layers:
    """A problem's layers. It holds copies, and so must live until its kernel is in the stream."""

    def __init__(
        self, problem: Problem, sizes: Sequence[int], ends: Sequence[Tensor | None] = ()
    ) -> None:
        self.operands, self.flat = [], []
        for i, (layer, size) in enumerate(zip(problem.layers, sizes, strict=True)):
            state = operands.operand(problem.state[i], problem, size)
            columns = size // categories_of(layer)
            held = operands.operand(problem.clamp[i], problem, columns, torch.bool)
            own, scale, _ = operands.parameters(layer, problem, size)
            if problem.base:
                own += operands.parameters(problem.base[i], problem, size).own
            self.operands.append((state, held, scale, own))
            tensors = (flat(state), flat(held), flat(scale)), list(map(flat, own))
            self.flat.append((*tensors, layer.kind, address(ends[i]) if ends else 0))


def ladder_tensors(
    problem: Problem, key: Tensor, ladder: Ladder, tallies: Sequence[Tensor]
) -> list[Tensor]:
    """Return what a ``Ladder`` of csrc/cuda/problem.h points to, but for its ``kept``."""
    betas, parity, headings = operands.checked_ladder(ladder, problem)
    slots, carried = (problem.empty((problem.rows,), x) for x in (torch.int32, torch.int64))
    return [key.contiguous(), parity, headings, betas, *tallies, slots, carried]
