"""A flow as a distribution for each row. With no Gibbs sampler, its chains take Langevin steps.

A state is the visibles, and the length of a step along each. The moments are v and v².
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from fastrbm._arguments import normal, uniform
from fastrbm.views.protocol import DRAW_COST, State

# The acceptance that the steps' length is tuned to, and the pace of that tuning. All the chains of
# a row share it, so that no chain's own past biases it.
_ACCEPTANCE, _PACE = 0.85, 1.0

# A step keeps this much of the last one's momentum, which carries it along narrow ridges
# (Horowitz, 1991). A refusal turns the chain back, so those must be rare.
_PERSISTENCE = 0.9

# In each column's standard deviations: the first steps, and the narrowest base.
_FIRST_LENGTH, _LEAST_SPREAD = 0.1, 0.02

# The search takes chains that stay apart for a few sweeps to be in different modes. Langevin steps
# are far shorter than Gibbs sweeps, so each of so few is this many steps.
_FEW, _STRETCH = 3, 8

# The grouping of modes takes inputs in nats, of which this many stand for a standard deviation.
_NATS = 10.0


@dataclass(frozen=True)
class FlowConditional:
    """See `Conditional`."""

    flow: Any  # A PIAF
    visible: Tensor
    observed: Tensor

    is_real = True

    @property
    def n_rows(self) -> int:
        return len(self.visible)

    @property
    def n_units(self) -> int:
        return int(self.flow.steps * (sum(self.flow.hidden) + 4 * self.flow.n_visible))

    @cached_property
    def cost(self) -> int:
        return int(4 * sum(x.numel() for x in self.flow.parameters()) + DRAW_COST * self.n_units)

    @property
    def device(self) -> torch.device:
        return self.visible.device

    def take(self, rows: Tensor | slice) -> Self:
        flow = self.flow.of_rows(rows)
        return replace(self, flow=flow, visible=self.visible[rows], observed=self.observed[rows])

    def start(self, visible: Tensor) -> State:
        visible = self.visible.where(self.observed, visible)
        return visible, (_FIRST_LENGTH * self.flow.scale * ~self.observed).expand_as(visible)

    def from_hidden(self, hidden: Tensor, generator: torch.Generator | None) -> State:
        encoded = self.flow.base.view().given().from_hidden(hidden, generator)[0]
        return self.start(self.flow.decode(encoded))

    def sweep(self, state: State, steps: int, generator: torch.Generator | None) -> State:
        chains = _Chains(self.flow.free_energy, *state)
        for _ in range(steps * _STRETCH if steps <= _FEW else steps):
            chains.step(generator)
        return chains.x, chains.length

    def visible_mean(self, state: State) -> Tensor:
        return state[0]

    def inputs(self, state: State) -> Tensor:
        return (state[0].double() * _NATS).div(self.flow.scale)

    def statistics(self, state: State) -> tuple[Tensor, Tensor]:
        visible = state[0].double()
        return self.inputs(state), torch.cat([visible, visible.square()], -1)

    def path(self, moments: Tensor, is_broad: bool = False) -> "_Path":
        mean, square = moments.chunk(2, -1)
        variance = (square - mean.square()).clamp(min=0) + (_LEAST_SPREAD * self.flow.scale) ** 2
        return _Path(self, mean.to(self.visible), variance.sqrt().to(self.visible))


@dataclass(frozen=True)
class _Path:
    """The geometric means of the flow's density and of independent Gaussians. It runs forwards."""

    conditional: FlowConditional
    mean: Tensor
    spread: Tensor

    @property
    def base_log_z(self) -> Tensor:
        logs = 0.5 * math.log(2 * math.pi) + self.spread.double().log()
        return logs.masked_fill(self.conditional.observed, 0).sum(-1)

    def anneal(
        self, state: State, betas: Tensor, generator: torch.Generator | None
    ) -> tuple[State, Tensor]:
        free = ~self.conditional.observed
        x = self.conditional.start(self.mean + self.spread * normal(state[0], generator))[0]
        chains = _Chains(self.conditional.flow.free_energy, x, self.spread * free)
        chains.base = self.mean, free / self.spread.square()
        log_weights = x.new_zeros(x.shape[:-1], dtype=torch.float64)
        for old, new in zip(betas[:-1].tolist(), betas[1:].tolist(), strict=True):
            log_weights += (new - old) * (chains.base_energy(chains.x) - chains.energy)[..., 0]
            chains.step(generator, new)
        return (chains.x, chains.length.expand_as(x)), log_weights.nan_to_num(-1e30, -1e30, -1e30)


class _Chains:
    """Metropolis-adjusted Langevin steps, on ``β energy + (1 - β) base_energy``."""

    base: tuple[Tensor | float, Tensor | float] = 0.0, 0.0  # Its means and precisions

    def __init__(self, function: Callable[[Tensor], Tensor], x: Tensor, length: Tensor) -> None:
        self.function, self.x, self.length = function, x, length
        self.energy, self.slope = self._evaluated(x)
        self.momentum: Tensor | None = None

    def _evaluated(self, x: Tensor) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            x = x.clone().requires_grad_()
            energy = self.function(x)
            return energy.detach()[..., None], torch.autograd.grad(energy.sum(), x)[0]

    def base_energy(self, x: Tensor) -> Tensor:
        mean, precision = self.base
        return 0.5 * ((x - mean).square() * precision).sum(-1, keepdim=True)

    def step(self, generator: torch.Generator | None, beta: float = 1.0) -> None:
        def drift(x: Tensor, slope: Tensor) -> Tensor:
            mean, precision = self.base
            return 0.5 * length * (beta * slope + (1 - beta) * precision * (x - mean))

        # A random length serves the narrow parts of a density as well as the wide ones.
        length = self.length * (
            2 * uniform(self.energy.shape, self.x.device, generator) - 1.5
        ).exp().to(self.x)
        noise, forth = normal(self.x, generator) * (length != 0), drift(self.x, self.slope)
        if self.momentum is not None:
            noise = _PERSISTENCE * self.momentum + math.sqrt(1 - _PERSISTENCE**2) * noise
        x = self.x + length * (noise - forth)
        energy, slope = self._evaluated(x)
        back = forth + drift(x, slope) - noise
        log_ratio = 0.5 * (noise.square() - back.square()).sum(-1, keepdim=True)
        log_ratio += beta * (self.energy - energy)
        log_ratio += (1 - beta) * (self.base_energy(self.x) - self.base_energy(x))
        chance = log_ratio.clamp(max=0).exp().nan_to_num(0)
        accepted = uniform(chance.shape, chance.device, generator) < chance
        self.x, self.slope = x.where(accepted, self.x), slope.where(accepted, self.slope)
        self.energy, self.momentum = (
            energy.where(accepted, self.energy),
            -back.where(accepted, noise),
        )
        self.length = self.length * (_PACE * (chance.flatten(0, -3).mean(0) - _ACCEPTANCE)).exp()
