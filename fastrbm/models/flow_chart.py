"""Coordinates for a flow's missing values, in which their law is nearly a mixture of Gaussians.

With the observed inputs of a step held, its other outputs stand one to one for its other inputs.
The first step's are held at the observed values, and each later one's at a typical row's. The
coordinates are the last step's outputs for the missing columns, whitened for each row.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self, cast

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from fastrbm.flows.pairwise import PairwiseStep

# No coordinate's unit is longer than the inverse of this, in the encoding's standard deviations.
_LEAST_SLOPE = 0.1


def times(matrices: Tensor, vectors: Tensor) -> Tensor:
    """Unlike ``matmul``, this does not copy a matrix for each of the vectors that share it."""
    return torch.einsum("...ij,...j->...i", matrices, vectors)


class Chart(NamedTuple):
    """Its matrices are ``(rows, n, n)``, and zero for the observed columns."""

    flow: Any  # A PIAF
    observed: Tensor
    held: Sequence[Tensor]  # Each step's inputs in the typical row
    tangents: Sequence[Tensor]  # Their derivatives in the coordinates, there
    root: Tensor  # From the last outputs to the coordinates

    @classmethod
    def of(cls, flow: Any, visible: Tensor, observed: Tensor) -> Self:
        """Whiten by a root of the energy's Gauss-Newton curvature in the typical row."""
        known = ((visible - flow.location) / flow.scale).where(observed, 0)
        held, pairs = [flow.flow[0].encoder.invert_gated(known, held=observed)], ~observed[:, None]
        pairs = pairs & pairs.mT
        eye = torch.eye(flow.n_visible, dtype=torch.float64, device=visible.device)
        whole, inverses = eye, []
        for step in flow.flow:
            slopes = _jacobians(step, held[-1])
            whole = slopes @ whole
            inverses.append(torch.linalg.inv_ex(slopes.where(pairs, eye))[0] * pairs)
            held.append(step(held[-1]).y)
        tangents = [eye]
        for inverse in reversed(inverses):
            tangents.insert(0, inverse @ tangents[0])
        slopes = (flow.base_scale / flow.base_spread)[:, None] * whole @ tangents[0]
        least = (_LEAST_SLOPE * eye).expand_as(slopes)
        root = torch.linalg.qr(torch.cat([slopes, least], 1), "r").R
        inverse = torch.linalg.solve_triangular(root, eye, upper=True) * pairs
        tangents = [(x @ inverse).to(known) for x in tangents]
        return cls(flow, observed, held[:-1], tangents, (root * pairs).to(known))

    def take(self, flow: Any, rows: Tensor | slice) -> "Chart":
        held, tangents = ([x[rows] for x in part] for part in (self.held, self.tangents))
        return Chart(flow, self.observed[rows], held, tangents, self.root[rows])

    def coordinates(self, visible: Tensor) -> Tensor:
        x = (visible - self.flow.location) / self.flow.scale
        for step, held in zip(self.flow.flow, self.held, strict=True):
            x = step(held.where(self.observed, x)).y
        return times(self.root, x)

    def _stages(self, u: Tensor) -> list[Tensor]:
        """Return each step's inputs, and the last outputs."""
        stages = [times(self.tangents[-1], u)]
        for step, held in zip(self.flow.flow[::-1], self.held[::-1], strict=True):
            y = held.where(self.observed, stages[0])
            stages.insert(0, step.encoder.invert_gated(y, held=self.observed))
        return stages

    def visible(self, u: Tensor) -> Tensor:
        visible: Tensor = self.flow.location + self.flow.scale * self._stages(u)[0]
        return visible

    def energy(self, u: Tensor) -> Tensor:
        """Return minus the log-density of the coordinates, less a constant for each row.

        The exact inverse has no gradient, so the typical row's stands in for it. That affects only
        what the observed columns add to the slope, and any slope suits a Metropolis step.
        """
        stages, change = self._stages(u.detach()), u - u.detach()
        stages = [x + times(y, change) for x, y in zip(stages, self.tangents, strict=True)]
        x, energy = stages[0], u.new_zeros(())
        for step, inputs, outputs in zip(self.flow.flow, stages, stages[1:], strict=False):
            true = step(x)
            own = true if x is inputs else step(inputs)
            # The missing outputs are the chart's, and differ only as the observed inputs do.
            x = true.y.where(self.observed, outputs + (true.y - own.y))
            logs = logsigmoid(true.gate_logit) - logsigmoid(own.gate_logit) * ~self.observed
            energy = energy + logs.sum(-1)
        flow = self.flow
        return cast(
            Tensor, energy + flow.base.free_energy(flow.base_location + flow.base_scale * x)
        )


def _jacobians(step: PairwiseStep, x: Tensor) -> Tensor:
    """Return a float64 matrix for each row."""
    with torch.enable_grad():
        x = x.repeat(x.shape[1], 1, 1).requires_grad_()
        (slopes,) = torch.autograd.grad(step(x).y.diagonal(0, 0, 2).sum(), x)
    return slopes.movedim(0, 1).double()
