"""The buffers of one call, and the launches that fill them."""

from typing import Any

import torch
from torch import Tensor

from fastrbm._backends import faults, grids, operands
from fastrbm._backends.operands import ABSENT, Operand, Parameters
from fastrbm._backends.problem import Problem
from fastrbm._backends.triton import tiles
from fastrbm._backends.triton.kernels.digits import Bits, Grid, pack_digits
from fastrbm._backends.triton.kernels.packing import pack_matrix
from fastrbm._backends.triton.kernels.terms import INTERPRETED, Planes, Product
from fastrbm._backends.triton.kernels.units import kind_of
from fastrbm._backends.triton.launch import Launch
from fastrbm._backends.triton.tiles import Tile

# Kernels without a product only stream memory, in tiles of this many rows.
_STREAMED_ROWS = 16


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


class Workspace:
    """It has planes for each weight and each message, and for ``spare`` more matrices."""

    def __init__(self, problem: Problem, tile: Tile, spare: int = 0) -> None:
        self.problem, self.tile = problem, tile
        self.rows, self.sizes = problem.rows, problem.sizes()
        self.padded_rows = _round_up(self.rows, max(tile.rows, tile.depth))
        self.padded = [_round_up(size, tile.padding) for size in self.sizes]
        self.faults = faults.slots(problem.device)
        # The top plane of each matrix, 16 bytes apart, as Triton specialises on alignment.
        tops = problem.empty((3 * len(self.sizes) + spare, 4), torch.int32).zero_()
        self.only_first, *self._tops = tops.unbind()
        self._weights: dict[int, Planes] = {}
        self._layers: dict[tuple[int, bool], Parameters] = {}
        self._grids: dict[tuple[int, int], Grid] = {}
        self._tables: dict[tuple[int, int], Operand] = {}

    def operand(
        self, tensor: Tensor | None, index: int, dtype: torch.dtype = torch.float32
    ) -> Operand:
        return operands.operand(tensor, self.problem, self.sizes[index], dtype)

    def layer(self, index: int, *, base: bool = False) -> Parameters:
        if (index, base) not in self._layers:
            layer = (self.problem.base if base else self.problem.layers)[index]
            size, kind = self.sizes[index], kind_of(layer)
            self._layers[index, base] = operands.parameters(layer, self.problem, size, kind)
        return self._layers[index, base]

    def planes(self, count: int, rows: int, columns: int) -> Planes:
        data = self.problem.empty((count, rows, columns), torch.bfloat16)
        return Planes(data, self._tops.pop(), rows * columns, columns, 1)

    def message(self, index: int, count: int = 3) -> Planes:
        """Return room for what a layer sends to its neighbours: its state times its scale."""
        return self.planes(count, self.padded_rows, self.padded[index])

    def flag(self) -> Tensor:
        """Return a word that is 0."""
        return self._tops.pop()

    def bits(self, index: int) -> Bits:
        length = _round_up(self.padded[index], self.tile.bit_depth)
        values = self.problem.empty((self.padded_rows, length), torch.int8)
        return Bits(values, self.flag(), length)

    def matrix(self, source: int, target: int) -> Operand:
        """Return the caller's weights, with a row for each unit of ``source``."""
        weight = self.problem.weights[min(source, target)]
        operands.weight_terms(self.problem, weight)  # This checks its dtype and its device.
        strides = weight.stride()
        return Operand(weight, *(strides[::-1] if source < target else strides))

    def grid(self, source: int, target: int, length: int) -> Grid:
        if (source, target) not in self._grids:
            units = self.padded[target]
            self._grids[source, target] = grid = Grid(
                self.problem.empty((3, units, length), torch.int8),
                self.problem.empty((units,)),
                units * length,
                self.sizes[source],
            )
            tile = tiles.for_digits(self.tile)
            safe_peak = grids.SAFE_PEAK if operands.sends_bits(self.problem, target) else 0.0
            sizes = self.sizes[target], length, grids.reach(self.sizes[source]), safe_peak
            arguments = self.matrix(source, target), grid, tile.units, tile.depth
            Launch(pack_digits, units // tile.units, tile, *sizes, *arguments)()
        return self._grids[source, target]

    def fields(self, index: int) -> Tensor:
        return self.problem.empty((self.padded_rows, self.padded[index]))

    def stream(
        self, kernel: Any, sizes: tuple[int, int], out: Planes | Bits, *arguments: Any
    ) -> None:
        """Run a kernel that fills all of ``out``, padding included."""
        rows, columns = out[0].shape[-2:]
        height, width = (
            min(rows & -rows, self.tile.rows if INTERPRETED else _STREAMED_ROWS),
            self.streamed_width,
        )
        across = columns // width
        tile = Tile(height, width, width, warps=4, stages=1)
        Launch(kernel, rows // height * across, tile, *sizes, across, *arguments, height, width)()

    @property
    def streamed_width(self) -> int:
        return min(64, self.tile.padding)

    def weight(self, index: int) -> Planes:
        if index not in self._weights:
            weight = self.problem.weights[index]
            count = operands.weight_terms(self.problem, weight)
            self._weights[index] = planes = self.planes(count, *self.padded[index : index + 2])
            matrix, sizes = operands.matrix(weight), (self.sizes[index], self.sizes[index + 1])
            self.stream(pack_matrix, sizes, planes, matrix, ABSENT, ABSENT, planes, count)
        return self._weights[index]

    def product(self, source: int, message: Planes, target: int) -> Product:
        weight = self.weight(source) if source < target else self.weight(target).transposed()
        return Product(message, weight, _round_up(self.sizes[source], self.tile.depth))

    def table(self, source: int, target: int) -> Operand:
        """Return the weights in their own dtype, with a padded row for each unit of ``source``."""
        if (source, target) not in self._tables:
            weight = self.problem.weights[min(source, target)]
            operands.weight_terms(self.problem, weight)  # This checks its dtype and its device.
            table = weight.new_zeros(self.sizes[source], self.padded[target])
            table[:, : self.sizes[target]] = weight if source < target else weight.T
            self._tables[source, target] = operands.matrix(table)
        return self._tables[source, target]

    def neighbours(self, index: int) -> list[int]:
        return [other for other in (index - 1, index + 1) if 0 <= other < len(self.sizes)]

    def across(self, index: int) -> int:
        return self.padded[index] // self.tile.units

    def programs(self, index: int) -> int:
        return self.padded_rows // self.tile.rows * self.across(index)

    def row_sums(self, parts: list[int]) -> tuple[Tensor, list[Tensor]]:
        """Return float64 (parts, rows) partial sums, and views of them with these many parts."""
        sums = self.problem.empty((sum(parts), self.rows), torch.float64)
        return sums, list(sums.split(parts))
