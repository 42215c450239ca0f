"""The host side of the ops of a flow."""

from collections.abc import Sequence
from itertools import compress

import torch
from torch import Tensor

from fastrbm._backends import operands, precision
from fastrbm._backends.flows import Autoregression, Gated, Masked
from fastrbm._backends.operands import ABSENT, Operand, matrix
from fastrbm._backends.triton.kernels.gated import (
    SortedLayer,
    gated_gradients,
    gated_step,
    invert_made,
)
from fastrbm._backends.triton.kernels.masked import (
    Rows,
    Side,
    masked_product,
    masked_weight_gradient,
)
from fastrbm._backends.triton.launch import Launch
from fastrbm._backends.triton.tiles import MASKED, SHORT_MASKED, Tile

# A weight has too few tiles to fill a GPU, so its gradient is summed in parts of the batch, until
# there are this many programs. A part has at least this many rows.
_ENOUGH_PROGRAMS, FEWEST_ROWS_A_PART = 512, 512

# The bias's gradient takes registers for each row that a program reads at once.
_MOST_ROWS_A_STEP = 32


def _tiles(size: int, tile: int) -> int:
    return -(-size // tile)


def _side(degrees: Tensor) -> Side:
    return Side(degrees, len(degrees))


def _product(
    layer: Masked, tile: Tile, rows: Rows, weight: Tensor, bias: Operand, outer: Side, inner: Side
) -> Tensor:
    n_rows = len(layer.x)
    out = operands.empty(layer.x, (n_rows, outer.size))
    Launch(
        masked_product,
        _tiles(n_rows, tile.rows) * _tiles(outer.size, tile.units),
        tile,
        *(n_rows, int(layer.strict), layer.activation, rows, matrix(weight), bias, outer, inner),
        *(out, precision.terms_for(out.dtype), tile.rows, tile.units, tile.depth),
    )()
    return out


def masked_linear(layer: Masked, tile: Tile) -> Tensor:
    bias = ABSENT if layer.bias is None else Operand(layer.bias, layer.bias.stride(0))
    sides = _side(layer.out_degrees), _side(layer.in_degrees)
    return _product(layer, tile, Rows(matrix(layer.x), ABSENT), layer.weight, bias, *sides)


def _of_parameters(layer: Masked, tile: Tile, grad: Rows, inputs: Side) -> list[Tensor]:
    n_rows, outputs = len(layer.x), _side(layer.out_degrees)
    tile = MASKED if tile == SHORT_MASKED else tile  # Few rows leave this one its programs.
    depth = min(tile.depth, _MOST_ROWS_A_STEP)
    programs = _tiles(outputs.size, tile.units) * _tiles(inputs.size, tile.units)
    parts = max(min(_ENOUGH_PROGRAMS // programs, n_rows // FEWEST_ROWS_A_PART), 1)
    leading, dtype = ((), layer.x.dtype) if parts == 1 else ((parts,), torch.float32)
    shapes = (*leading, outputs.size, inputs.size), (*leading, outputs.size)
    sums = [operands.empty(layer.x, shape, dtype) for shape in shapes]
    Launch(
        masked_weight_gradient,
        parts * programs,
        tile,
        *(n_rows, _tiles(n_rows, parts * depth), int(layer.strict), layer.activation),
        *(grad, matrix(layer.x), outputs, inputs, *sums),
        *(precision.terms_for(layer.x.dtype), tile.units, depth),
    )()
    return sums if parts == 1 else [x.sum(0).to(layer.x.dtype) for x in sums]


def masked_linear_gradients(
    layer: Masked, tile: Tile, output: Tensor, grad: Tensor, needed: Sequence[bool]
) -> list[Tensor]:
    rows, inputs = Rows(matrix(grad), matrix(output)), _side(layer.in_degrees)
    results = []
    if needed[0]:
        sides = inputs, _side(layer.out_degrees)
        results.append(_product(layer, tile, rows, layer.weight.T, ABSENT, *sides))
    if any(needed[1:]):
        # The bias alone needs only the first column of tiles.
        inputs = inputs if needed[1] else inputs._replace(size=min(inputs.size, tile.units))
        results += compress(_of_parameters(layer, tile, rows, inputs), needed[1:])
    return results


def gated_affine(step: Gated, tile: Tile) -> tuple[Tensor, Tensor]:
    shape, given = step.x.shape, tuple(map(matrix, step[:3]))
    y, log_det = operands.empty(step.x, shape), operands.empty(step.x, shape[:1])
    arguments = *shape, int(step.inverse), given, y, log_det, tile.rows, tile.units
    Launch(gated_step, _tiles(shape[0], tile.rows), tile, *arguments)()
    return y, log_det


def gated_affine_gradients(
    step: Gated, tile: Tile, grad_y: Tensor, grad_log_det: Tensor
) -> list[Tensor]:
    shape, given = step.x.shape, tuple(map(matrix, step[:3]))
    results, across = [operands.empty(step.x, shape) for _ in given], _tiles(shape[1], tile.units)
    Launch(
        gated_gradients,
        _tiles(shape[0], tile.rows) * across,
        tile,
        *(*shape, across, int(step.inverse), given, matrix(grad_y)),
        *(Operand(grad_log_det, 0, grad_log_det.stride(0)), tuple(results), tile.rows, tile.units),
    )()
    return results


def made_inverse(network: Autoregression, tile: Tile) -> Tensor:
    y, weights, biases, degrees, activation, held = network
    columns = below = below_order = torch.arange(y.shape[1], device=y.device)
    hidden = []
    for weight, bias, unsorted in zip(weights, biases, degrees, strict=False):
        own, order = unsorted.sort(stable=True)
        layer = SortedLayer(
            weight[order[:, None], below_order].contiguous(),
            bias[order],
            torch.searchsorted(below, own, right=True, out_int32=True),
            torch.searchsorted(own, columns, out_int32=True),
            operands.empty(y, (len(y), len(own))),
            len(own),
        )
        hidden.append(layer)
        below, below_order = own, order
    x, last = operands.empty(y, y.shape), weights[-1].index_select(1, below_order).contiguous()
    Launch(
        invert_made,
        _tiles(len(y), tile.rows),
        tile,
        *(*y.shape, activation, matrix(y), matrix(held)),
        *(tuple(hidden), last, biases[-1].contiguous(), x),
        *(tile.rows, tile.units, tile.depth),
    )()
    return x
