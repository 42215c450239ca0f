"""The host side of the energies and their derivatives."""

import math
from collections.abc import Sequence

from torch import Tensor

from fastrbm._backends import gradients
from fastrbm._backends.operands import ABSENT, Operand
from fastrbm._backends.triton import tiles
from fastrbm._backends.triton.kernels.energies import (
    Derivative,
    add_parts,
    layer_energy,
    layer_gradients,
    weight_gradient,
)
from fastrbm._backends.triton.kernels.packing import pack_matrix, pack_visible
from fastrbm._backends.triton.kernels.terms import Planes, Product
from fastrbm._backends.triton.kernels.units import has_closed_form
from fastrbm._backends.triton.launch import Launch, over
from fastrbm._backends.triton.workspace import Workspace

_UNWANTED = Derivative(None, None)


def _sent(space: Workspace, index: int, state: Tensor | None, grad: Operand) -> Planes:
    planes, sizes = space.message(index), (space.rows, space.sizes[index])
    factors = space.layer(index).scale, grad
    space.stream(pack_matrix, sizes, planes, space.operand(state, index), *factors, planes, 3)
    return planes


def energy(space: Workspace, means: Tensor | None) -> Tensor:
    """Return the energy, or the free energy if the upper of two layers has no state."""
    problem, upper = space.problem, range(1, len(space.sizes))
    sums, parts = space.row_sums(
        [space.padded[0] // space.streamed_width, *map(space.across, upper)]
    )
    sent = space.message(0)
    visible = space.operand(problem.state[0], 0), space.layer(0), sent, parts[0], space.faults
    space.stream(pack_visible, (space.rows, space.sizes[0]), sent, *visible)
    for i in upper:
        if i > 1:
            sent = _sent(space, i - 1, problem.state[i - 1], ABSENT)
        layer, tile = space.layer(i), space.tile
        if not has_closed_form(layer):
            tile = tiles.for_rectified(tile, layer.by_row)
        Launch(
            layer_energy,
            space.programs(i),
            tile,
            *(space.rows, space.sizes[i], space.across(i), problem.terms, i),
            (space.product(i - 1, sent, i),),
            *(layer, space.operand(problem.state[i], i), means, parts[i], space.faults),
            *tile.constants,
        )()
    energies = problem.empty(problem.batch)
    over(add_parts, space.rows, 128, space.rows, len(sums), sums, energies)()
    return energies


class Backward:
    """Odd layers send their states times ``-grad``, so every product has that factor once."""

    def __init__(self, space: Workspace, grad: Tensor, means: Tensor | None) -> None:
        self.space, self.problem = space, space.problem
        self.given = [x for x in self.problem.state if x is not None]
        self.state = self.given if means is None else [*self.given, means]
        self.grad = space.operand(grad.unsqueeze(-1), 0)._replace(unit_stride=0)
        self.messages: dict[int, Planes] = {}

    def run(self, needed: Sequence[bool]) -> list[Tensor]:
        layers = self.problem.layers
        slots = [(i, "state") for i in range(len(self.given))]
        slots += [(i, "weight") for i in range(len(layers) - 1)]
        slots += [(i, name) for i, layer in enumerate(layers) for name in layer.tensors()]
        tensors = zip(slots, gradients.inputs(self.problem), needed, strict=True)
        wanted = {slot: tensor for slot, tensor, need in tensors if need}
        results = {(i, name): self._of_weight(i) for i, name in wanted if name == "weight"}
        for index in range(len(layers)):
            own = {name: x for (i, name), x in wanted.items() if i == index and name != "weight"}
            if own:
                results |= {(index, name): x for name, x in self._of_layer(index, own).items()}
        return [results[slot] for slot in wanted]

    def _message(self, index: int) -> Planes:
        if index not in self.messages:
            factor = self.grad if index % 2 else ABSENT
            self.messages[index] = _sent(self.space, index, self.state[index], factor)
        return self.messages[index]

    def _of_weight(self, index: int) -> Tensor:
        space, lower, upper = self.space, self._message(index), self._message(index + 1)
        tile = space.tile._replace(rows=min(space.tile.rows, space.tile.padding))
        out, across = self.problem.empty(space.sizes[index : index + 2]), space.across(index + 1)
        products = (Product(lower.transposed(), upper, space.padded_rows),)
        arguments = *out.shape, across, self.problem.terms, products, out, *tile[:3]
        Launch(weight_gradient, space.padded[index] // tile.rows * across, tile, *arguments)()
        return out

    def _of_layer(self, index: int, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        space, size = self.space, self.space.sizes[index]
        tile = tiles.BACKWARD if space.tile == tiles.PAIRED else space.tile
        across = space.padded[index] // tile.units
        row_tiles = space.padded_rows // tile.rows
        buffers, outputs = {}, {}
        for name, tensor in tensors.items():
            if math.prod(tensor.shape[:-1]) == 1:
                buffers[name] = self.problem.empty((row_tiles, *[1] * (tensor.ndim - 2), size))
                outputs[name] = Derivative(None, buffers[name])
            else:
                buffers[name] = self.problem.empty((*self.problem.batch, size))
                outputs[name] = Derivative(buffers[name], None)
        names = [name for name in self.problem.layers[index].tensors() if name != "scale"]
        of_state, of_scale, *of_own = (
            outputs.get(x, _UNWANTED) for x in ("state", "scale", *names)
        )
        summed_out = index >= len(self.given)
        needs_input = summed_out and not has_closed_form(space.layer(index))
        sources = (
            space.neighbours(index) if needs_input or tensors.keys() & {"state", "scale"} else []
        )
        Launch(
            layer_gradients,
            row_tiles * across,
            tile,
            *(space.rows, size, across, self.problem.terms),
            tuple(space.product(i, self._message(i), index) for i in sources) or None,
            *(space.layer(index), space.operand(self.state[index], index), self.grad),
            *(of_state, tuple(of_own), of_scale),
            *(index % 2 == 1, summed_out, *tile.constants),
        )()
        return {name: buffers[name].sum_to_size(tensor.shape) for name, tensor in tensors.items()}
