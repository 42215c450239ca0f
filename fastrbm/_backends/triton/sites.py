"""The host side of the kernels for a categorical layer."""

from typing import Any

import torch
from torch import Tensor

from fastrbm._backends import operands
from fastrbm._backends.operands import ABSENT, Operand
from fastrbm._backends.triton import tiles
from fastrbm._backends.triton.kernels import fields
from fastrbm._backends.triton.kernels.sites import start_sites
from fastrbm._backends.triton.kernels.terms import INTERPRETED
from fastrbm._backends.triton.launch import Launch
from fastrbm._backends.triton.workspace import Workspace
from fastrbm.units.states import categories_of


def gather_rows(indices: Tensor, weight: Tensor, out: Tensor) -> None:
    """Fill ``out`` as `gathering.gather_rows` does, for contiguous indices."""
    (rows, units), sites, tile = out.shape, indices.shape[1], tiles.GATHERING
    height = min(1 << (rows - 1).bit_length(), 2**13) if INTERPRETED else tile.rows
    across = -(-units // tile.units)
    gather = fields.Gather(indices, operands.matrix(weight), sites, len(weight) // sites)
    arguments = rows, units, across, (gather,), out, height, tile.units
    Launch(fields.gather_rows, -(-rows // height) * across, tile, *arguments)()


class Sites:
    """A categorical layer of a workspace. If it has ``indices``, its neighbours gather by them."""

    def __init__(self, space: Workspace, index: int, *, indexed: bool) -> None:
        problem, self.space, self.index = space.problem, space, index
        self.categories = categories_of(problem.layers[index])
        self.count = problem.columns()[index]
        self.tile = tiles.for_sites(space.tile, self.count, self.categories)
        self.across = -(-self.count // self.tile.units)
        self.held = operands.operand(problem.clamp[index], problem, self.count, torch.bool)
        self.indices = problem.empty((*problem.batch, self.count), torch.int64) if indexed else None

    def start(self) -> None:
        """Check and copy the given indices that a sweep reads."""
        problem = self.space.problem
        given = operands.operand(problem.state[self.index], problem, self.count, torch.int64)
        arguments = given, self.held if self.index % 2 else ABSENT, self.indices, self.space.faults
        self._launch(start_sites, *self._sizes, *arguments, *self.tile[:2])()

    def gather(self, target: int, held: Operand = ABSENT) -> fields.Gather:
        assert self.indices is not None
        table = self.space.table(self.index, target)
        return fields.Gather(self.indices, table, self.count, self.categories, held)

    def update(self, kernel: Any, steps: int, *arguments: Any) -> Launch:
        return self._launch(kernel, steps - 1, *self._sizes, *arguments, *self.tile[:3])

    @property
    def _sizes(self) -> tuple[int, ...]:
        return self.space.rows, self.count, self.across, self.categories, self.index

    def _launch(self, kernel: Any, *arguments: Any) -> Launch:
        programs = -(-self.space.rows // self.tile.rows) * self.across
        return Launch(kernel, programs, self.tile, *arguments)
