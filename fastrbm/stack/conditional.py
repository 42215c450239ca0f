"""A stack of layers as a distribution for each row, given the row's observed values and biases."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor

from fastrbm import ops
from fastrbm.stack.paths import StackPath, working_dtype
from fastrbm.stack.sides import Sides
from fastrbm.units.gaussian import Gaussian
from fastrbm.units.linear import Linear
from fastrbm.units.states import unit_mask
from fastrbm.units.unit import Unit
from fastrbm.views.protocol import DRAW_COST, State

if TYPE_CHECKING:
    from fastrbm.stack.stack import Stack

# Annealing interpolates the biases, so this stands for an infinite one.
_CERTAIN = 1e4

# A path's base keeps each discrete unit this far from certainty, and a broad one each hidden unit
# this far.
_LEAST_IN_BASE, _RARE = 1e-4, 0.01


def _detached(layer: Unit, size: int) -> Unit:
    """Return the layer with finite biases, one for each unit."""
    layer = layer.map(Tensor.detach)
    if isinstance(layer, Linear):
        finite = layer.tensors()["bias"].nan_to_num(math.nan, _CERTAIN, -_CERTAIN)
        layer = layer.with_tensors([finite, *[*layer.tensors().values()][1:]])
    return layer if layer.kind is None else layer.map(lambda x: x.expand(*x.shape[:-1], size))


def _taken(x: Tensor, rows: Tensor | slice) -> Tensor:
    return x[rows] if x.ndim > 1 else x


@dataclass(frozen=True)
class StackConditional:
    """See `Conditional`.

    The moments are the means of discrete layers, the means and then the mean squares of Gaussian
    visibles, and the inputs of any other layer.
    """

    stack: "Stack"
    visible: Tensor | None
    observed: Tensor | None

    @classmethod
    def of(cls, stack: "Stack", visible: Tensor | None, observed: Tensor | None) -> Self:
        sides = stack.sides(working_dtype(stack))
        layers = [*map(_detached, sides.units, stack.sizes)]
        stack = stack.unchecked([x.detach() for x in sides.weights], layers)
        return cls(stack, None if visible is None else stack.typed(visible.detach()), observed)

    @cached_property
    def _sides(self) -> Sides:
        return self.stack.sides()

    @cached_property
    def n_rows(self) -> int:
        own = (x for layer in self.stack.layers for x in layer.tensors().values())
        by_row = [x for x in (self.visible, *own) if x is not None and x.ndim > 1]
        return len(by_row[0]) if by_row else 1

    @property
    def n_units(self) -> int:
        return self.stack.n_units

    @property
    def cost(self) -> int:
        return self.stack.n_weights + DRAW_COST * self.n_units

    @property
    def device(self) -> torch.device:
        return self.stack.weights[0].device

    @property
    def is_real(self) -> bool:
        return not self.stack.domain.discrete

    def take(self, rows: Tensor | slice) -> Self:
        layers = [x.map(partial(_taken, rows=rows)) for x in self.stack.layers]
        visible, observed = (x if x is None else x[rows] for x in (self.visible, self.observed))
        stack = self.stack.unchecked(self.stack.weights, layers)
        return replace(self, stack=stack, visible=visible, observed=observed)

    def _completed(self, visible: Tensor) -> Tensor:
        if self.visible is None or self.observed is None:
            return visible.expand(*visible.shape[:-2], self.n_rows, -1)
        return self.visible.where(self.observed, visible)

    def start(self, visible: Tensor) -> State:
        return self.stack.start(self._completed(self.stack.typed(visible)))

    def sweep(self, state: State, steps: int, generator: torch.Generator | None) -> State:
        weights, layers = self.stack.weights, self.stack.layers
        clamp = [self.observed, *[None] * len(weights)]
        return ops.gibbs(state, weights, layers, steps=steps, clamp=clamp, generator=generator)

    def visible_mean(self, state: State) -> Tensor:
        return self._sides.units[0].mean(self._sides.input(0, state))

    def inputs(self, state: State) -> Tensor:
        return torch.cat([*self._sides.inputs(1, state).values()], -1)

    def statistics(self, state: State) -> tuple[Tensor, Tensor]:
        odd, layers = self._sides.inputs(1, state), self._sides.units
        inputs = self._sides.inputs(0, state) | odd
        moments = [
            layer.mean(inputs[i]) if isinstance(layer, Linear) else inputs[i]
            for i, layer in enumerate(layers)
        ]
        if isinstance(layers[0], Gaussian):
            moments[0] = self._completed(layers[0].mean(inputs[0])).double()
            moments.append(moments[0].square())
        return torch.cat([*odd.values()], -1), torch.cat(moments, -1)

    def path(self, moments: Tensor, is_broad: bool = False) -> StackPath:
        sizes, layers, like = self.stack.sizes, self._sides.units, self.stack.weights[0]
        *means, squares = moments.double().split([*sizes, moments.shape[-1] - sum(sizes)], -1)
        base = [
            layer.with_mean(x, _RARE if i and is_broad else _LEAST_IN_BASE).map(
                lambda x: x.to(like)
            )
            if isinstance(layer, Linear)
            else layer.tilted(x.to(like))
            for i, (layer, x) in enumerate(zip(layers, means, strict=True))
        ]
        if isinstance(layers[0], Gaussian):
            base[0] = Gaussian(means[0], squares - means[0].square() + layers[0].variance)
        return StackPath.of(self.stack, base, self.visible, self.observed)

    @property
    def n_enumerated(self) -> int:
        return sum(self.stack.sizes[1::2])

    @property
    def enumeration_cost(self) -> float:
        """For one state and one row. Biases of its own take a row's work out of the products."""
        if not all(isinstance(x, ops.Bernoulli) for x in self.stack.layers[1::2]):
            return math.inf
        return self.stack.sizes[0] * (DRAW_COST // 4 if self.stack.is_shifted else 1)

    def given_hidden(self, bits: Tensor) -> tuple[Tensor, Tensor]:
        sides, bits = self.stack.sides(torch.float64), bits[:, None].to(self.device, torch.float64)
        parts = bits.split_with_sizes(self.stack.sizes[1::2], -1)
        state = [parts[i // 2] if i % 2 else None for i in range(len(sides.units))]
        lowest, input = sides.units[0], sides.input(0, state)
        log_mass = sides.log_mass(1, state)
        if self.visible is not None and self.observed is not None:
            held = self.stack.domain.units(self.visible, torch.float64)
            held = held * unit_mask(lowest, self.observed)  # type: ignore[operator]
            log_mass = log_mass + input[:, 0] @ held.T
            log_mass -= torch.einsum(
                "srd,rd->sr", lowest.log_partition(input), self.observed.double()
            )
        return log_mass, lowest.mean(input)

    def from_hidden(self, hidden: Tensor, generator: torch.Generator | None) -> State:
        weights, layers = self.stack.weights, self.stack.layers
        visible, *upper = self.stack.with_odd(hidden, *hidden.shape[:-2], self.n_rows)
        held = weights[0].new_ones((), dtype=torch.bool)
        clamp = [self.observed, *(held if i % 2 else None for i in range(1, len(layers)))]
        state = self._completed(visible), *upper
        return ops.gibbs(state, weights, layers, clamp=clamp, generator=generator)
