"""A stack of layers as a distribution for each row, given the row's observed values and biases."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from fastrbm import ops
from fastrbm.units.gaussian import Gaussian
from fastrbm.units.states import scaled, unit_mask
from fastrbm.units.unit import Unit
from fastrbm.views.paths import LayeredPath, working_dtype
from fastrbm.views.protocol import State
from fastrbm.views.stack import Partial, Sides, Stack

# Annealing interpolates the biases, so this stands for an infinite one.
_CERTAIN = 1e4

# A broad base gives each hidden unit this chance of the state that no chain has shown.
_RARE = 0.01

# Drawing a unit takes about as long as this many of a product's multiplications.
DRAW_COST = 200


def _with_biases(stack: Stack, weights: list[Tensor], biases: list[Tensor]) -> Stack:
    lowest: Unit = stack.layers[0]
    if isinstance(units := stack.units(weights[0].dtype)[0], Gaussian):
        scale = None if units.scale is None else units.scale.detach()
        lowest = ops.Gaussian(biases[0], units.variance.detach(), scale=scale)
    else:
        lowest = stack.visible_layer(biases[0])
    return Stack(weights, [lowest, *map(ops.Bernoulli, biases[1:])])


@dataclass(frozen=True)
class LayeredConditional:
    """See `Conditional`. The moments are each layer's means, and a Gaussian one's mean squares."""

    stack: Stack
    visible: Tensor | None
    observed: Tensor | None

    @classmethod
    def of(cls, stack: Stack, visible: Tensor | None, observed: Tensor | None) -> Self:
        dtype = working_dtype(stack)
        weights = [x.detach().to(dtype) for x in stack.weights]
        biases = [x.detach().to(dtype) for x in stack.biases()]
        biases = [x.nan_to_num(torch.nan, _CERTAIN, -_CERTAIN) for x in biases]
        stack = _with_biases(stack, weights, biases)
        return cls(stack, None if visible is None else stack.typed(visible.detach()), observed)

    @cached_property
    def _sides(self) -> Sides:
        return self.stack.sides()

    @cached_property
    def n_rows(self) -> int:
        by_row = [x for x in (self.visible, *self.stack.biases()) if x is not None and x.ndim > 1]
        return len(by_row[0]) if by_row else 1

    @property
    def n_units(self) -> int:
        return sum(self.stack.sizes)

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
        biases = [x[rows] if x.ndim > 1 else x for x in self.stack.biases()]
        visible, observed = (x if x is None else x[rows] for x in (self.visible, self.observed))
        stack = _with_biases(self.stack, list(self.stack.weights), biases)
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
        lowest = self._sides.units[0]
        return lowest.mean(scaled(lowest, state[1] @ self.stack.weights[0].T))

    def inputs(self, state: State) -> Tensor:
        return torch.cat([*self._sides.tilts(1, state).values()], -1)

    def statistics(self, state: State) -> tuple[Tensor, Tensor]:
        odd, layers = self._sides.tilts(1, state), self._sides.units
        tilts = self._sides.tilts(0, state) | odd
        means = [layer.mean(tilts[i]) for i, layer in enumerate(layers)]
        if isinstance(layers[0], Gaussian):
            means[0] = self._completed(means[0]).double()
            means.append(means[0].square())
        return torch.cat([*odd.values()], -1), torch.cat(means, -1)

    def path(self, moments: Tensor, is_broad: bool = False) -> LayeredPath:
        sizes, lowest = self.stack.sizes, self._sides.units[0]
        *means, squares = moments.double().split([*sizes, moments.shape[-1] - sum(sizes)], -1)
        if is_broad:
            means[1:] = [x.clamp(_RARE, 1 - _RARE) for x in means[1:]]
        if isinstance(lowest, Gaussian):
            squares = squares - means[0].square() + lowest.variance
        return LayeredPath.of(self.stack, means, squares, self.visible, self.observed)

    @property
    def n_enumerated(self) -> int:
        return sum(self.stack.sizes[1::2])

    @property
    def enumeration_cost(self) -> int:
        """For one state and one row. Biases of its own take a row's work out of the products."""
        is_shifted = any(x.ndim > 1 for x in self.stack.biases())
        return self.stack.sizes[0] * (DRAW_COST // 4 if is_shifted else 1)

    def _odd(self, bits: Tensor) -> Partial:
        parts = bits.split_with_sizes(self.stack.sizes[1::2], -1)
        return [parts[i // 2] if i % 2 else None for i in range(len(self.stack.layers))]

    def given_hidden(self, bits: Tensor) -> tuple[Tensor, Tensor]:
        sides, state = (
            self.stack.sides(torch.float64),
            self._odd(bits[:, None].to(self.device, torch.float64)),
        )
        lowest, input = sides.units[0], sides.tilts(0, state)[0]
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
        like, layers = self.stack.weights[0], self.stack.layers
        blank = [like.new_zeros(*hidden.shape[:-2], self.n_rows, n) for n in self.stack.widths]
        blank[0] = self._completed(self.stack.typed(blank[0]))
        odd = self._odd(hidden.to(like))
        state = [y if x is None else x for x, y in zip(odd, blank, strict=True)]
        held = like.new_ones((), dtype=torch.bool)
        clamp = [self.observed, *(held if i % 2 else None for i in range(1, len(layers)))]
        return ops.gibbs(state, self.stack.weights, layers, clamp=clamp, generator=generator)
