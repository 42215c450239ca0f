"""A flow as a distribution for each row. With no Gibbs sampler, its chains take Langevin steps.

A mode can be a narrow ridge in any direction. So its base has a covariance for each block of
columns, and the steps have that shape too. A state is the visibles, and a factor of the steps'
covariance. Factors and moments are in each column's standard deviations.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from fastrbm._arguments import uniform
from fastrbm.models.langevin import Chains
from fastrbm.views.protocol import DRAW_COST, State

# The first steps, and the narrowest base.
_FIRST_LENGTH, _LEAST_SPREAD = 0.1, 0.02

# The blocks have about this many covariances in all. Those come from few chains, so correlations
# are shrunk by this much for each column of a block.
_COVARIANCES, _SHRINKAGE = 1024, 0.01

# A base is logistic, as a Gaussian's tails give rare huge weights. This is its scale over the
# mode's standard deviation, which makes it a little the wider.
_WIDTH = 0.65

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

    @property
    def _block(self) -> int:
        return int(min(self.flow.n_visible, max(1, _COVARIANCES // self.flow.n_visible)))

    def _blocks(self, x: Tensor) -> Tensor:
        """``(..., n_visible) -> (..., blocks, block)``, filled up with zeros."""
        return pad(x, (0, -x.shape[-1] % self._block)).unflatten(-1, (-1, self._block))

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
        factor = self._blocks(_FIRST_LENGTH * (~self.observed).to(visible)).diag_embed()
        return visible, factor.flatten(-3).expand(*visible.shape[:-1], -1)

    def from_hidden(self, hidden: Tensor, generator: torch.Generator | None) -> State:
        encoded = self.flow.base.view().given().from_hidden(hidden, generator)[0]
        return self.start(self.flow.decode(encoded))

    def sweep(self, state: State, steps: int, generator: torch.Generator | None) -> State:
        factor = state[1][(0,) * (state[1].ndim - 2)]
        betas = [1.0] * (1 + (steps * _STRETCH if steps <= _FEW else steps))
        return self.run(state[0], factor, torch.zeros_like(state[0]), betas, generator)[0]

    def run(
        self,
        origin: Tensor,
        factor: Tensor,
        z: Tensor,
        betas: list[float],
        generator: torch.Generator | None,
    ) -> tuple[State, Tensor]:
        """Anneal chains that stand at ``origin + factor z``, from a logistic z at β = 0."""
        blocks = factor.unflatten(-1, (-1, self._block, self._block))

        def visible(z: Tensor) -> Tensor:
            shift = torch.einsum("...ij,...j->...i", blocks, self._blocks(z))
            return origin.addcmul(self.flow.scale, shift.flatten(-2)[..., : z.shape[-1]])

        chains = Chains(lambda z: self.flow.free_energy(visible(z)), z, ~self.observed)
        log_weights = z.new_zeros(z.shape[:-1], dtype=torch.float64)
        for old, new in pairwise(betas):
            if new != old:
                log_weights += (new - old) * (chains.base_energy(chains.z) - chains.energy)[..., 0]
            chains.step(generator, new)
        # A row's chains go on with like steps. Those of their own bases depend on where they are,
        # and would drain the modes that they suit best.
        shared = chains.length * factor.reshape(-1, *factor.shape[-2:]).mean(0)
        state = visible(chains.z), shared.expand(*z.shape[:-1], -1)
        return state, log_weights.nan_to_num(-1e30, -1e30, -1e30)

    def visible_mean(self, state: State) -> Tensor:
        return state[0]

    def inputs(self, state: State) -> Tensor:
        return (state[0].double() * _NATS).div(self.flow.scale)

    def statistics(self, state: State) -> tuple[Tensor, Tensor]:
        x = self._blocks(state[0].double() / self.flow.scale)
        moments = x[..., None] * pad(x, (1, 0), value=1)[..., None, :]
        return self.inputs(state), moments.flatten(-3)

    def path(self, moments: Tensor, is_broad: bool = False) -> "_Path":
        moments = moments.unflatten(-1, (-1, self._block, self._block + 1))
        mean, free = moments[..., :1], self._blocks(~self.observed)
        eye, pairs = torch.eye(self._block).to(mean), free[..., None] & free[..., None, :]
        covariance = (moments[..., 1:] - mean * mean.mT) * (1 - _SHRINKAGE * len(eye) * (1 - eye))
        covariance = (covariance + _LEAST_SPREAD**2 * eye).where(pairs, eye)
        factor = _WIDTH * torch.linalg.cholesky(covariance) * pairs
        mean, spread = (
            self.flow.scale * x.flatten(-2)[..., : self.flow.n_visible]
            for x in (mean[..., 0], factor.diagonal(0, -2, -1))
        )
        origin = self.visible.where(self.observed, mean.to(self.visible))
        log_z = spread.log().masked_fill(self.observed, 0).sum(-1)
        return _Path(self, origin, factor.flatten(-3).to(origin), log_z)


@dataclass(frozen=True)
class _Path:
    """The geometric means of the flow's density and of a base. It runs forwards."""

    conditional: FlowConditional
    origin: Tensor
    factor: Tensor
    base_log_z: Tensor

    def anneal(
        self, state: State, betas: Tensor, generator: torch.Generator | None
    ) -> tuple[State, Tensor]:
        z = uniform(state[0].shape, self.origin.device, generator).logit(1e-15).to(self.origin)
        return self.conditional.run(self.origin, self.factor, z, betas.tolist(), generator)
