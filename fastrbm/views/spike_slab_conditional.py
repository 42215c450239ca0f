"""A spike-and-slab RBM as a distribution for each row, and the paths that lead to it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import softplus

from fastrbm import ops
from fastrbm._arguments import normal, uniform
from fastrbm._backends.slabs import Fields, Slabs
from fastrbm._backends.spikes import Reals, precision_given
from fastrbm.views.protocol import DRAW_COST, Path, State

# A base keeps each spike this far from certainty, and widens the visibles by this much in all.
_LEAST_IN_BASE, _WIDER = 1e-4, 1.0

# A spike's input tells modes apart up to this size. Beyond, it is mostly the noise of a square.
_DECIDED = 10.0


# Gibbs chains crawl along the directions in which slabs stretch the visibles. With up to this many
# hidden units, both are also drawn together, after a sweep for every so many units.
_MOST_FACTORED, _UNITS_A_SWEEP = 64, 3


def _units(model: Slabs) -> ops.SpikeSlab:
    return ops.SpikeSlab(
        model.precision, model.spike_bias, slab_mean=model.slab_mean, modulation=model.modulation
    )


@dataclass(frozen=True)
class SpikeSlabConditional:
    """See `Conditional`. The moments are u, u², h and s h, for the visibles u from their origin."""

    model: Slabs  # Its ``visible`` is the origin.
    visible: Tensor | None
    observed: Tensor | None

    @property
    def n_rows(self) -> int:
        by_row = [x for x in (self.visible, self.model.spike_bias) if x is not None and x.ndim > 1]
        return len(by_row[0]) if by_row else 1

    @property
    def n_units(self) -> int:
        return sum(self.model.weight.shape) + len(self.model.slab_mean)

    @property
    def cost(self) -> int:
        return 4 * (self.model.weight.numel() + DRAW_COST * self.n_units)

    @property
    def device(self) -> torch.device:
        return self.model.weight.device

    @property
    def is_real(self) -> bool:
        return True

    def take(self, rows: Tensor | slice) -> Self:
        bias = self.model.spike_bias
        model = self.model._replace(spike_bias=bias[rows] if bias.ndim > 1 else bias)
        visible, observed = (x if x is None else x[rows] for x in (self.visible, self.observed))
        return replace(self, model=model, visible=visible, observed=observed)

    def completed(self, centred: Tensor) -> Tensor:
        """Return the visibles, which are the observed ones or else these plus the origin."""
        visible = centred + self.model.visible
        if self.visible is None or self.observed is None:
            return visible.expand(*visible.shape[:-2], self.n_rows, -1)
        return self.visible.to(visible).where(self.observed, visible)

    def start(self, visible: Tensor) -> State:
        visible = self.completed(visible.to(self.model.weight) - self.model.visible)
        hidden = visible.new_zeros(*visible.shape[:-1], len(self.model.slab_mean))
        return visible, hidden, hidden

    def from_hidden(self, hidden: Tensor, generator: torch.Generator | None) -> State:
        spike = hidden.to(self.model.weight).expand(*hidden.shape[:-2], self.n_rows, -1)
        pieces = spike.split(1) if spike.ndim > 2 and self.period == math.inf else [spike]
        drawn = (self.drawn(self.reals(x), generator) for x in pieces)
        centred, slab = map(torch.cat, zip(*drawn, strict=True))
        return self.completed(centred), spike, slab

    @property
    def period(self) -> float:
        """The sweeps between two joint draws of the visibles and the slabs."""
        n_hidden = len(self.model.slab_mean)
        return math.ceil(n_hidden / _UNITS_A_SWEEP) if n_hidden <= _MOST_FACTORED else math.inf

    def reals(self, spike: Tensor, beta: float = 1.0, base: Sequence[Tensor] = ()) -> Reals:
        """Return the law given the spikes, or that at β from a base's parameters."""
        model, mean = self.model, spike.new_zeros(len(self.model.weight))
        precision, slab_mean = precision_given(model, spike), model.slab_mean
        if base:
            precision, slab_mean = base[1].lerp(precision, beta), base[2].lerp(slab_mean, beta)
            mean = (1 - beta) * base[0] * base[1] / precision
        variance = precision.reciprocal()
        if self.visible is not None and self.observed is not None:
            mean = (self.visible.to(mean) - model.visible).where(self.observed, mean)
            variance = variance * ~self.observed
        return Reals(*(x.double() for x in (beta * model.weight, mean, variance, slab_mean, spike)))

    def drawn(self, reals: Reals, generator: torch.Generator | None) -> list[Tensor]:
        blank = reals.spikes.new_empty(*reals.spikes.shape[:-1], sum(reals.weight.shape))
        return [x.to(self.model.weight) for x in reals.placed(normal(blank, generator))]

    def sweep(self, state: State, steps: int, generator: torch.Generator | None) -> State:
        centred, weight, units = (
            state[0] - self.model.visible,
            self.model.weight,
            _units(self.model),
        )
        each = int(min(steps, self.period))
        for _ in range(steps // each):
            centred, spike, slab = ops.spike_slab_gibbs(
                centred, weight, units, steps=each, clamp=self.observed, generator=generator
            )
            if self.period < math.inf:
                centred, slab = self.drawn(self.reals(spike), generator)
        return self.completed(centred), spike, slab

    def _given_slabs(self, state: State) -> Tensor:
        _, spike, slab = state
        pull = (spike * slab) @ self.model.weight.T
        return self.completed(pull / precision_given(self.model, spike))

    def visible_mean(self, state: State) -> Tensor:
        if self.period == math.inf:
            return self._given_slabs(state)
        return self.model.visible + self.reals(state[1]).placed()[0]

    def inputs(self, state: State) -> Tensor:
        return self.statistics(state)[0]

    def statistics(self, state: State) -> tuple[Tensor, Tensor]:
        model = self.model
        fields = Fields.of(model, state[0] - model.visible)
        logit = model.spike_bias + fields.tilt(model, 1.0)
        spike, mean = logit.sigmoid(), (self._given_slabs(state) - model.visible).double()
        square = mean.square() + precision_given(model, state[1]).reciprocal()
        moments = mean, square, spike, spike * (fields.linear + model.slab_mean)
        inputs = fields.linear, logit.clamp(-_DECIDED, _DECIDED)
        return torch.cat(inputs, -1), torch.cat(moments, -1)

    def path(self, moments: Tensor, is_broad: bool = False) -> Path:
        if is_broad and self.observed is None:
            return _FusedPath(self.model)
        return _AnchoredPath(self, moments)

    @property
    def n_enumerated(self) -> int:
        return len(self.model.slab_mean)

    @property
    def enumeration_cost(self) -> float:
        return self.n_enumerated**2 * (len(self.model.weight) + DRAW_COST // 4)

    def given_hidden(self, bits: Tensor) -> tuple[Tensor, Tensor]:
        model, spike = self.model, bits[:, None].to(self.model.weight)
        reals, precision = self.reals(spike), precision_given(model, spike).double()
        visibles = torch.where(reals.variance > 0, precision.log(), precision * reals.mean**2)
        spikes = (model.spike_bias.double() - 0.5 * reals.slab_mean**2).where(spike != 0, 0)
        log_mass = reals.log_gain() - 0.5 * visibles.sum(-1) + spikes.sum(-1)
        return log_mass, model.visible + reals.placed()[0]


class _FusedPath:
    """From the model without its weight and its modulation. Every model on the way is proper."""

    def __init__(self, model: Slabs) -> None:
        self.model = model
        logs = model.precision.double().log().sum()
        reals = sum(model.weight.shape) * math.log(2 * math.pi) - logs
        self.base_log_z = 0.5 * reals + softplus(model.spike_bias.double(), threshold=50).sum(-1)

    def anneal(
        self, state: State, betas: Tensor, generator: torch.Generator | None
    ) -> tuple[State, Tensor]:
        # A first sweep at the first β forgets the start if that is 0.
        model, betas = self.model, torch.cat([betas[:1], betas]).to(self.model.weight.device)
        (centred, *hidden), log_weights = ops.spike_slab_anneal(
            state[0] - model.visible, model.weight, _units(model), betas=betas, generator=generator
        )
        return (centred + model.visible, *hidden), log_weights


class _AnchoredPath:
    """The geometric means of the model and of independent units with given moments.

    In the base a slab has unit variance, and a mean of its own while its spike is on. The kernels
    take no such base, so the sweeps are plain torch.
    """

    def __init__(self, conditional: SpikeSlabConditional, moments: Tensor) -> None:
        self.conditional, self.model = conditional, conditional.model
        like, (n_visible, n_hidden) = self.model.weight, self.model.weight.shape
        mean, square, spike, product = moments.split([n_visible] * 2 + [n_hidden] * 2, -1)
        # A base that is narrower than the model in some direction would give weights a long tail.
        variance = (square - mean.square()) * (1 + _WIDER / math.sqrt(n_visible))
        self.mean, self.precision = mean.to(like), variance.reciprocal().to(like)
        slab = (product + _LEAST_IN_BASE * self.model.slab_mean) / (spike + _LEAST_IN_BASE)
        self.slab, self.logit = slab.to(like), spike.logit(_LEAST_IN_BASE).to(like)
        # An observed value is the base's mean, and so adds nothing.
        reals = 0.5 * torch.log(2 * math.pi / self.precision.double())
        if conditional.observed is not None:
            reals = reals.masked_fill(conditional.observed, 0)
        hidden = softplus(self.logit.double()) + 0.5 * math.log(2 * math.pi)
        self.base_log_z = reals.sum(-1) + hidden.sum(-1)

    def anneal(
        self, state: State, betas: Tensor, generator: torch.Generator | None
    ) -> tuple[State, Tensor]:
        model, observed, centred = self.model, self.conditional.observed, state[0]
        centred = centred - model.visible
        log_weights = centred.new_zeros(centred.shape[:-1], dtype=torch.float64)
        # Each pair is a natural parameter, of the base and of the model.
        base_cost = self.logit - 0.5 * self.slab.square()
        cost, pull = model.spike_bias - 0.5 * model.slab_mean.square(), self.precision * self.mean
        values = betas.tolist()
        for step, (old, new) in enumerate(zip(values[:1] + values[:-1], values, strict=True), 1):
            linear, quadratic = Fields.of(model, centred)
            slabs, costs = linear + model.slab_mean, cost - 0.5 * quadratic
            before, slab = (torch.lerp(self.slab, slabs, beta) for beta in (old, new))
            was = torch.lerp(base_cost, costs, old).addcmul(before, before, value=0.5)
            logit = torch.lerp(base_cost, costs, new).addcmul(slab, slab, value=0.5)
            gaps = self.precision * (centred - self.mean).square() - model.precision * centred**2
            log_weights += (softplus(logit) - softplus(was)).sum(-1, dtype=torch.float64)
            log_weights += 0.5 * (new - old) * gaps.sum(-1, dtype=torch.float64)

            spike = (uniform(logit.shape, logit.device, generator) < logit.sigmoid()).to(logit)
            if step % self.conditional.period == 0:
                reals = self.conditional.reals(spike, new, (self.mean, self.precision, self.slab))
                centred, slab = self.conditional.drawn(reals, generator)
                continue
            slab = normal(slab, generator).addcmul_(spike, slab)
            precision = torch.lerp(self.precision, precision_given(model, spike), new)
            mean = torch.lerp(pull, (spike * slab) @ model.weight.T, new) / precision
            drawn = mean.addcmul_(normal(mean, generator), precision.rsqrt())
            centred = drawn if observed is None else centred.where(observed, drawn)
        return (self.conditional.completed(centred), spike, slab), log_weights
