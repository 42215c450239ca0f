"""The view of any stack of layers: Bernoulli or Gaussian visibles under Bernoulli hiddens."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from fastrbm import _data, _memory, ops
from fastrbm.views.paths import LayeredLadder, LayeredPath, centred_path, fitted_path
from fastrbm.views.protocol import State
from fastrbm.views.stack import Partial, Stack


class LayeredView(Stack):
    def rows(self, name: str, data: Any) -> Tensor:
        dtype = self.weights[0].dtype
        return _data.checked_rows(name, data, self.sizes[0], dtype, binary=self.binary)

    @property
    def n_units(self) -> int:
        return sum(self.sizes)

    def require_chains(self, n_chains: int) -> None:
        _memory.require_chains(n_chains, self.n_units, self.weights[0])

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

    def start_from_odd(self, odd: Tensor, generator: torch.Generator | None) -> State:
        """Return chains at these rows of `OddSide`, with the even layers drawn from them."""
        layers = zip(_apart(odd, self.sizes), self._blank(len(odd)), strict=True)
        state = tuple(blank if x is None else x.to(blank).contiguous() for x, blank in layers)
        return self._draw_even(state, generator)

    def _draw_even(self, state: State, generator: torch.Generator | None) -> State:
        held = state[0].new_ones((), dtype=torch.bool)
        clamp = [held if i % 2 else None for i in range(len(state))]
        return ops.gibbs(state, self.weights, self.layers, clamp=clamp, generator=generator)

    def sweep(self, state: State, steps: int, generator: torch.Generator | None) -> State:
        return ops.gibbs(state, self.weights, self.layers, steps=steps, generator=generator)

    def odd_side(self) -> "OddSide":
        return OddSide(self)

    def certify(self) -> None:
        """With binary hidden units, Z is a finite sum of Gaussian integrals."""

    def path(self, visible: Tensor) -> LayeredPath:
        return fitted_path(self, visible)

    def row_path(self) -> LayeredPath:
        return centred_path(self)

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
        parts = dict(zip(side, bits.split([self.sizes[i] for i in side], dim=-1), strict=True))
        state = [parts.get(i) for i in range(len(self.layers))]
        return self.sides(torch.float64).log_mass(side.start, state)


class OddSide:
    """A model as a law of its odd layers alone, which lie side by side in one float64 row."""

    def __init__(self, view: LayeredView) -> None:
        with torch.no_grad():
            self.sides, self.sizes = view.sides(torch.float64), view.sizes

    def log_marginal(self, odd: Tensor) -> Tensor:
        """Return ``log Σ exp(-E)`` over the even layers: ``(..., odd units) -> (...)``."""
        return self.sides.log_mass(1, _apart(odd, self.sizes))

    def posterior(self, state: Partial) -> Tensor:
        """Return the odd units' means, given the even layers of ``state``."""
        given: Sequence[Tensor] = state  # type: ignore[assignment]
        even = [None if i % 2 else given[i].double() for i in range(len(self.sizes))]
        return torch.cat(self.sides.means(1, even)[1::2], dim=-1)

    def settled(self, odd: Tensor) -> Tensor:
        """Return the odd units' means, with the even layers at their means given ``odd``."""
        return self.posterior(self.sides.means(0, _apart(odd, self.sizes)))


def _apart(odd: Tensor, sizes: list[int]) -> Partial:
    """Return the state whose odd layers lie side by side in ``odd``."""
    parts = odd.split(sizes[1::2], dim=-1)
    return [parts[i // 2] if i % 2 else None for i in range(len(sizes))]
