"""The host side of spike-and-slab sweeps: two launches for each."""

from typing import Any

import torch
from torch import Tensor

from fastrbm._backends import operands, precision
from fastrbm._backends.operands import Operand
from fastrbm._backends.problem import Problem
from fastrbm._backends.slabs import Slabs
from fastrbm._backends.triton.kernels.slabs import (
    pack_modulation,
    pack_slab_start,
    sweep_spikes,
    sweep_visibles,
)
from fastrbm._backends.triton.kernels.sweeps import Clamp
from fastrbm._backends.triton.kernels.terms import Planes, Product
from fastrbm._backends.triton.launch import Launch
from fastrbm._backends.triton.tiles import Tile
from fastrbm._backends.triton.workspace import Workspace


class SlabSweeps:
    """Layer 0 of its workspace is the visibles, and layer 1 the hidden units.

    Through the weight they send ``v`` and ``spike * slab``, and through the modulation ``v²`` and
    the spikes.
    """

    def __init__(self, model: Slabs, tile: Tile, key: Tensor) -> None:
        problem = Problem(model.batch, (), [model.weight], (), (), terms=precision.allowed_terms())
        self.model, self.key = model, key.contiguous()
        self.space = space = Workspace(problem, tile, spare=3)
        self.state = [problem.empty(shape) for shape in model.shapes()]
        self.start = space.operand(model.visible, 0)
        self.messages = [space.message(0), space.message(1)]
        self.weighted = [space.product(1 - i, self.messages[1 - i], i) for i in range(2)]
        self.second_messages: list[Planes | None] = [None, None]
        self.modulated: list[tuple[Product] | None] = [None, None]
        if model.modulation is not None:
            self._modulate(model.modulation)
        planes, sizes = (self.messages[0], self.second_messages[0]), (space.rows, space.sizes[0])
        space.stream(pack_slab_start, sizes, self.messages[0], self.start, *planes, space.faults)

    def gibbs(self, steps: int) -> list[Tensor]:
        beta, problem = self.model.beta, self.space.problem
        beta = self.model.weight.new_ones(1) if beta is None else beta
        betas = operands.operand(beta, problem, 1)._replace(unit_stride=1)
        self._run(steps, betas, problem.empty((1,), torch.float64), annealing=False)
        return self.state

    def anneal(self, betas: Tensor) -> list[Tensor]:
        space = self.space
        sums, _ = space.row_sums([space.across(1)])
        schedule = Operand(operands.schedule(betas, space.problem), 1)
        self._run(len(betas) - 1, schedule, sums, annealing=True)
        return [*self.state, sums.sum(0).view(self.model.batch)]

    def _modulate(self, modulation: Tensor) -> None:
        space, terms = self.space, self.space.problem.terms
        planes, sizes = space.planes(terms, *space.padded), (space.sizes[0], space.sizes[1])
        arguments = operands.matrix(modulation), planes, space.faults, terms
        space.stream(pack_modulation, sizes, planes, *arguments)
        squares, spikes = space.message(0), space.message(1, 1)
        self.second_messages = [squares, spikes]
        self.modulated = [
            (self.weighted[0]._replace(left=spikes, right=planes.transposed()),),
            (self.weighted[1]._replace(left=squares, right=planes),),
        ]

    def _run(self, steps: int, betas: Operand, sums: Tensor, *, annealing: bool) -> None:
        space, model = self.space, self.model

        def half(kernel: Any, i: int, *own: Any) -> Launch:
            return Launch(
                kernel,
                space.programs(i),
                space.tile,
                *(steps - 1, int(annealing), space.rows, space.sizes[i], space.across(i)),
                *(space.problem.terms, (self.weighted[i],), self.modulated[i], betas, self.key),
                *(space.faults, self.messages[i], self.second_messages[i], *own),
                *space.tile.constants,
            )

        parameters = space.operand(model.spike_bias, 1), space.operand(model.slab_mean, 1)
        hidden = half(sweep_spikes, 1, *parameters, *self.state[1:], sums)
        held = space.operand(model.clamp, 0, torch.bool)
        clamp = Clamp(held, held if model.clamp is None else self.start)
        visible = half(sweep_visibles, 0, space.operand(model.precision, 0), clamp, self.state[0])
        for step in range(steps):
            hidden(step)
            visible(step)
