"""A flow as a distribution for each row. With no Gibbs sampler, its chains take Langevin steps.

The chains move in a `Chart`. There a mode can still be a narrow ridge, so its base has a covariance
for each block of coordinates, and the steps have that shape too. A state is the visibles, and a
factor of the steps' covariance.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from fastrbm._arguments import uniform
from fastrbm.models.flow_chart import Chart, times
from fastrbm.models.langevin import Chains, sloped
from fastrbm.views.protocol import DRAW_COST, State

_FIRST_LENGTH = 0.3

# The blocks have about this many covariances in all. Those come from few chains, so they are shrunk
# to the chart's own, which counts for this much with each column.
_COVARIANCES, _SHRINKAGE = 1024, 0.02

# A base is logistic, as a Gaussian's tails give rare huge weights. This is its scale over the
# mode's standard deviation, which makes it a little the wider.
_WIDTH = 0.65

# The search takes chains that stay apart for a few sweeps to be in different modes. Langevin steps
# are far shorter than Gibbs sweeps, so each of so few is this many steps.
_FEW, _STRETCH = 3, 8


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
        return int(self._width + self.flow.n_visible * self._block // 4)

    @property
    def _width(self) -> int:
        return int(self.flow.steps * (sum(self.flow.hidden) + 4 * self.flow.n_visible))

    @property
    def _block(self) -> int:
        return int(min(self.flow.n_visible, max(1, _COVARIANCES // self.flow.n_visible)))

    def _blocks(self, x: Tensor) -> Tensor:
        """``(..., n_visible) -> (..., blocks, block)``, filled up with zeros."""
        return torch.unflatten(pad(x, (0, -x.shape[-1] % self._block)), -1, (-1, self._block))

    @cached_property
    def _chart(self) -> Chart:
        return Chart.of(self.flow, self.visible, self.observed)

    @cached_property
    def cost(self) -> int:
        weights = sum(x.numel() for step in self.flow.flow for x in step.encoder.parameters())
        return int(4 * (weights + self.flow.n_visible**2) + DRAW_COST * self._width)

    @property
    def device(self) -> torch.device:
        return self.visible.device

    def take(self, rows: Tensor | slice) -> Self:
        flow = self.flow.of_rows(rows)
        part = replace(self, flow=flow, visible=self.visible[rows], observed=self.observed[rows])
        if "_chart" in vars(self):
            vars(part)["_chart"] = self._chart.take(flow, rows)
        return part

    def start(self, visible: Tensor) -> State:
        visible = self.visible.where(self.observed, visible)
        factor = self._blocks(_FIRST_LENGTH * (~self.observed).to(visible)).diag_embed()
        return visible, factor.flatten(-3).expand(*visible.shape[:-1], -1)

    def from_hidden(self, hidden: Tensor, generator: torch.Generator | None) -> State:
        encoded = self.flow.base.view().given().from_hidden(hidden, generator)[0]
        chart = self._chart
        return self.start(chart.visible(chart.coordinates(self.flow.decode(encoded))))

    def sweep(self, state: State, steps: int, generator: torch.Generator | None) -> State:
        factor = state[1][(0,) * (state[1].ndim - 2)]
        betas = [1.0] * (1 + (steps * _STRETCH if steps <= _FEW else steps))
        origin = self._chart.coordinates(state[0])
        return self.run(origin, factor, torch.zeros_like(origin), betas, generator)[0]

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

        def placed(z: Tensor) -> Tensor:
            return origin + times(blocks, self._blocks(z)).flatten(-2)[..., : z.shape[-1]]

        chains = Chains(lambda z: self._chart.energy(placed(z)), z, ~self.observed)
        log_weights = z.new_zeros(z.shape[:-1], dtype=torch.float64)
        for old, new in pairwise(betas):
            if new != old:
                log_weights += (new - old) * (chains.base_energy(chains.z) - chains.energy)[..., 0]
            chains.step(generator, new)
        # A row's chains go on with like steps. Those of their own bases depend on where they are,
        # and would drain the modes that they suit best.
        shared = chains.length * factor.reshape(-1, *factor.shape[-2:]).mean(0)
        visible = self.visible.where(self.observed, self._chart.visible(placed(chains.z)))
        state = visible, shared.expand(*z.shape[:-1], -1)
        return state, log_weights.nan_to_num(-1e30, -1e30, -1e30)

    def visible_mean(self, state: State) -> Tensor:
        """The energy's slope has a mean of zero, and cancels all the noise of a Gaussian mode."""
        tangent = self.flow.scale[:, None] * self._chart.tangents[0]
        pull = times(tangent, times(tangent.mT, sloped(self.flow.free_energy, state[0])[1]))
        # By Stein's identity, this is each column's least-squares coefficient.
        gain: Tensor = tangent.square().sum(2) / pull.square().flatten(0, -3).mean(0)
        return state[0] - (gain * pull).nan_to_num(0, 0, 0)

    def inputs(self, state: State) -> Tensor:
        return self._chart.coordinates(state[0]).double()

    def statistics(self, state: State) -> tuple[Tensor, Tensor]:
        x = self._blocks(inputs := self.inputs(state))
        return inputs, (x[..., None] * pad(x, (1, 0), value=1)[..., None, :]).flatten(-3)

    def path(self, moments: Tensor, is_broad: bool = False) -> "_Path":
        moments = moments.unflatten(-1, (-1, self._block, self._block + 1))
        mean, free = moments[..., :1], self._blocks(~self.observed)
        eye, pairs = torch.eye(self._block).to(mean), free[..., None] & free[..., None, :]
        share = 1 - 1 / (1 + _SHRINKAGE * self.flow.n_visible)
        covariance = (moments[..., 1:] - mean * mean.mT).lerp(eye, share).where(pairs, eye)
        factor, failed = torch.linalg.cholesky_ex(covariance)
        factor = _WIDTH * factor.where(failed[..., None, None] == 0, eye) * pairs
        mean, spread = (
            x.flatten(-2)[..., : self.flow.n_visible]
            for x in (mean[..., 0], factor.diagonal(0, -2, -1))
        )
        origin = mean.to(self.visible)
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
