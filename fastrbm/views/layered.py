"""The view of any stack of layers: Bernoulli or Gaussian visibles under Bernoulli hiddens."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from fastrbm import _data, ops
from fastrbm._backends.units import scaled
from fastrbm.views.paths import LayeredLadder, LayeredPath
from fastrbm.views.protocol import State
from fastrbm.views.stack import Stack


class LayeredView(Stack):
    def rows(self, name: str, data: Any) -> Tensor:
        rows = _data.as_rows(name, data, self.sizes[0])
        _data.check_values(name, rows, self.weights[0].dtype, binary=self.binary)
        return rows

    def _blank(self, n_chains: int) -> State:
        return tuple(self.weights[0].new_zeros(n_chains, size) for size in self.sizes)

    def random_start(self, n_chains: int, generator: torch.Generator | None) -> State:
        # At β = 0 a sweep draws each layer from its own parameters alone.
        base = [replace(layer, scale=None) for layer in self.layers]
        blank = self._blank(n_chains)
        uncoupled = [torch.zeros_like(weight) for weight in self.weights]
        return ops.gibbs(blank, uncoupled, base, generator=generator)

    def scattered_start(self, n_chains: int, generator: torch.Generator | None) -> State:
        # Fair coins for the odd layers, and the even ones as the model draws them from those.
        blank = self._blank(n_chains)
        uncoupled = [torch.zeros_like(weight) for weight in self.weights]
        coins = ops.gibbs(blank, uncoupled, [ops.Bernoulli(0.0)] * len(blank), generator=generator)
        return self._draw_even(coins, generator)

    def start_from_hidden(self, hidden: Tensor, generator: torch.Generator | None) -> State:
        """Return a two-layer model's chains at these hidden rows, with visibles drawn from them."""
        hidden = hidden.to(self.weights[0])
        return self._draw_even((hidden.new_zeros(len(hidden), self.sizes[0]), hidden), generator)

    def _draw_even(self, state: State, generator: torch.Generator | None) -> State:
        held = state[0].new_ones((), dtype=torch.bool)
        clamp = [held if i % 2 else None for i in range(len(state))]
        return ops.gibbs(state, self.weights, self.layers, clamp=clamp, generator=generator)

    def sweep(self, state: State, steps: int, generator: torch.Generator | None) -> State:
        return ops.gibbs(state, self.weights, self.layers, steps=steps, generator=generator)

    def hidden_side(self) -> "HiddenSide":
        return HiddenSide(self)

    def path(self, visible: Tensor) -> LayeredPath:
        return LayeredPath(self, visible)

    def ladder(self, mean: Tensor | None, variance: Tensor) -> LayeredLadder:
        return LayeredLadder(self, mean, variance)

    @cached_property
    def _enumerated(self) -> range:
        odd, even = (range(first, len(self.layers), 2) for first in (1, 0))
        sides = [odd, even] if self.binary else [odd]
        return min(sides, key=lambda side: sum(self.sizes[i] for i in side))

    @property
    def n_enumerated(self) -> int:
        return sum(self.sizes[i] for i in self._enumerated)

    @torch.no_grad()
    def log_marginal(self, bits: Tensor) -> Tensor:
        side = self._enumerated
        bits = bits.to(self.weights[0].device, torch.float64)
        parts = dict(zip(side, bits.split([self.sizes[i] for i in side], dim=1), strict=True))
        state = [parts.get(i) for i in range(len(self.layers))]
        return self.log_mass(side.start, state, torch.float64)


class HiddenSide:
    """A two-layer model as a law of its hidden units alone, in float64."""

    def __init__(self, view: LayeredView) -> None:
        (self.weight,) = (weight.detach().double() for weight in view.weights)
        with torch.no_grad():
            self.visible, self.hidden = view.units(torch.float64)

    def log_marginal(self, hidden: Tensor) -> Tensor:
        """Return ``log Σ_v exp(-E(v, h))``: ``(..., n_hidden) -> (...)``."""
        tilt = scaled(self.visible, hidden @ self.weight.T)
        return self.visible.log_partition(tilt).sum(-1) - self.hidden.potential(hidden).sum(-1)

    def posterior(self, visible: Tensor) -> Tensor:
        """Return ``P(h = 1 | v)``: ``(rows, n_visible) -> (rows, n_hidden)``."""
        return self.hidden.expectation(scaled(self.visible, visible.double()) @ self.weight)

    def visible_mean(self, hidden: Tensor) -> Tensor:
        """Return ``E[v | h]``: ``(rows, n_hidden) -> (rows, n_visible)``."""
        return self.visible.expectation(scaled(self.visible, hidden @ self.weight.T))
