"""The view of any stack of layers: visibles of any kind under Bernoulli hiddens."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from fastrbm import _memory, ops
from fastrbm._arguments import uniform
from fastrbm.units.unit import Unit
from fastrbm.views.conditional import LayeredConditional
from fastrbm.views.paths import LayeredLadder
from fastrbm.views.protocol import State
from fastrbm.views.stack import Stack

# A scout follows one hidden unit's weights for up to this many times their length.
_FURTHEST = 30.0


@dataclass(frozen=True)
class LayeredView(Stack):
    modes: Tensor | None = None

    @property
    def is_shifted(self) -> bool:
        return any(bias.ndim > 1 for bias in self.biases())

    def rows(self, name: str, data: Any) -> Tensor:
        return self.domain.checked_rows(name, data, self.widths[0], self.weights[0].dtype)

    def visible_units(self, visible: Tensor) -> Tensor:
        return self.domain.units(visible, self.weights[0].dtype)

    @property
    def n_units(self) -> int:
        return sum(self.sizes)

    def require_chains(self, n_chains: int) -> None:
        _memory.require_chains(n_chains, self.n_units, self.weights[0])

    def _blank(self, n_chains: int) -> State:
        visible, *hidden = (self.weights[0].new_zeros(n_chains, size) for size in self.widths)
        return self.typed(visible), *hidden

    def random_start(self, n_chains: int, generator: torch.Generator | None) -> State:
        return self._uncoupled(n_chains, self.layers, generator)

    def scattered_start(self, n_chains: int, generator: torch.Generator | None) -> State:
        # Coins of any bias for the odd layers. In every other chain, one unit of the first is
        # pushed past 0 or 1, which leads to a mode that takes many units along that direction.
        like, sizes = self.weights[0], self.sizes[1::2]
        draws = uniform((n_chains, sum(sizes) + 3), like.device, generator)
        coins, chance, unit, length = draws.split_with_sizes([sum(sizes), 1, 1, 1], 1)
        odd = (coins < (1.5 * chance - 0.25)).to(like)
        push = (_FURTHEST ** (2 * length - 1).abs() * (length - 0.5).sign()).to(like)
        odd[::2].scatter_add_(1, (unit[::2] * sizes[0]).long(), push[::2])
        # Others have a single unit on, or off: each unit in turn, as far as the chains go.
        singles = odd[1::2][: 2 * sum(sizes)]
        units = uniform((sum(sizes),), like.device, generator).argsort().repeat(2)[: len(singles)]
        singles.zero_().scatter_(1, units[:, None], 1)
        singles[sum(sizes) :] = 1 - singles[sum(sizes) :]
        state = self._with_odd(odd)
        means = self.means(0, state)
        if categories := self.domain.categories:
            means = means[0].unflatten(-1, (-1, categories)).argmax(-1), *means[1:]
        return self.sweep((means[0], *(x.clamp(0, 1) for x in means[1:])), 1, generator)

    def _uncoupled(
        self, n_chains: int, layers: Sequence[Unit], generator: torch.Generator | None
    ) -> State:
        """Draw each layer from its own parameters alone."""
        zeros = [torch.zeros_like(weight) for weight in self.weights]
        return ops.gibbs(self._blank(n_chains), zeros, layers, generator=generator)

    def start_from_odd(self, odd: Tensor, generator: torch.Generator | None) -> State:
        """Return chains at these odd layers, side by side, with the even layers drawn from them."""
        return self._draw(0, self._with_odd(odd), generator)

    def _with_odd(self, odd: Tensor) -> State:
        like, domain, n = self.weights[0], self.domain, odd.shape[0]
        visible, *hidden = self.sizes
        state = [domain.typed(like.new_zeros(n, visible // domain.units_a_column), like)]
        parts = odd.to(like).split_with_sizes(hidden[::2], 1)
        for i, size in enumerate(hidden):
            state.append(like.new_zeros(n, size) if i % 2 else parts[i // 2])
        return tuple(state)

    def start_from_enumerated(self, bits: Tensor, generator: torch.Generator | None) -> State:
        parts, blank = self._spelled(bits), self._blank(len(bits))
        state = tuple(
            x if part is None else part.to(x) for part, x in zip(parts, blank, strict=True)
        )
        return self._draw(1 - self._enumerated.start, state, generator)

    def _draw(self, parity: int, state: State, generator: torch.Generator | None) -> State:
        held = state[0].new_ones((), dtype=torch.bool)
        clamp = [None if i % 2 == parity else held for i in range(len(state))]
        return ops.gibbs(state, self.weights, self.layers, clamp=clamp, generator=generator)

    def sweep(self, state: State, steps: int, generator: torch.Generator | None) -> State:
        return ops.gibbs(state, self.weights, self.layers, steps=steps, generator=generator)

    def for_jumps(self) -> tuple[Sequence[Tensor], Sequence[Unit]]:
        return self.weights, self.layers

    def certify(self) -> None:
        """With binary hidden units, Z is a finite sum of Gaussian integrals."""

    def given(
        self, visible: Tensor | None = None, observed: Tensor | None = None
    ) -> LayeredConditional:
        return LayeredConditional.of(self, visible, observed)

    def ladder(self, mean: Tensor | None, variance: Tensor) -> LayeredLadder:
        return LayeredLadder(self, mean, variance)

    @cached_property
    def _bits(self) -> list[int]:
        """The bits that spell each layer's state."""
        visible, *hidden = self.widths
        return [visible * max((self.domain.units_a_column - 1).bit_length(), 1), *hidden]

    @cached_property
    def _enumerated(self) -> range:
        odd, even = (range(first, len(self.layers), 2) for first in (1, 0))
        sides = [odd, even] if self.domain.discrete else [odd]
        return min(sides, key=lambda side: sum(self._bits[i] for i in side))

    @property
    def n_enumerated(self) -> int:
        return sum(self._bits[i] for i in self._enumerated)

    @property
    def enumeration_cost(self) -> int:
        return self.n_weights

    def _spelled(self, bits: Tensor) -> list[Tensor | None]:
        """Return the enumerated layers that these bits stand for, and None for the others."""
        side = self._enumerated
        bits = bits.to(self.weights[0].device, torch.float64)
        parts = dict(zip(side, bits.split([self._bits[i] for i in side], dim=-1), strict=True))
        if 0 in parts and self.domain.categories:
            digits = parts[0].long().unflatten(-1, (self.widths[0], -1))
            parts[0] = (digits << torch.arange(digits.shape[-1], device=bits.device)).sum(-1)
        elif 0 in parts and self.domain.kind == "spin":
            parts[0] = 2 * parts[0] - 1
        return [parts.get(i) for i in range(len(self.layers))]

    @torch.no_grad()
    def log_marginal(self, bits: Tensor) -> Tensor:
        state, categories = self._spelled(bits), self.domain.categories
        mass = self.sides(torch.float64).log_mass(self._enumerated.start, state)
        if state[0] is not None and categories:
            return mass.masked_fill((state[0] >= categories).any(-1), -torch.inf)
        return mass
