"""The view of a spike-and-slab RBM. Its state is the visibles, the spikes and the slabs."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fastrbm import _data, _memory, ops
from fastrbm._arguments import uniform
from fastrbm._backends import slabs, swaps
from fastrbm._backends.choice import without_autocast
from fastrbm._backends.spikes import Spikes, certify
from fastrbm._torch import tree_map_only
from fastrbm.views.protocol import State
from fastrbm.views.spike_slab_conditional import SpikeSlabConditional


@dataclass(frozen=True)
class SpikeSlabView:
    """The model of `ops.SpikeSlab`, with the visibles measured from ``origin``."""

    weight: Tensor
    origin: Tensor
    precision: Tensor
    spike_bias: Tensor
    slab_mean: Tensor
    modulation: Tensor | None
    constrained: bool  # Whether any finite parameters give a finite Z
    modes: Tensor | None = None

    @property
    def is_shifted(self) -> bool:
        return self.spike_bias.ndim > 1

    @property
    def units(self) -> ops.SpikeSlab:
        return ops.SpikeSlab(
            self.precision, self.spike_bias, slab_mean=self.slab_mean, modulation=self.modulation
        )

    @property
    def n_weights(self) -> int:
        return self.weight.numel()

    def widened(self, dtype: torch.dtype) -> slabs.Slabs:
        """Return the model as the formulas take it, in ``dtype`` or the weight's if wider."""
        dtype = torch.promote_types(dtype, self.weight.dtype)
        tensors = self.origin, self.weight, self.precision, self.spike_bias, self.slab_mean
        modulation = None if self.modulation is None else self.modulation.to(dtype)
        origin, weight, precision, spike_bias, slab_mean = (x.to(dtype) for x in tensors)
        return slabs.Slabs((), origin, weight, precision, spike_bias, slab_mean, modulation)

    def posterior(self, visible: Tensor) -> tuple[Tensor, Tensor]:
        """Return ``P(h = 1 | v)`` and ``E[s h | v]``."""
        model = self.widened(self.weight.dtype)
        fields = slabs.Fields.of(model, visible - self.origin)
        spike = torch.sigmoid(self.spike_bias + fields.tilt(model, 1.0))
        return spike, spike * (fields.linear + self.slab_mean)

    def visible_mean(self, spike: Tensor, product: Tensor) -> Tensor:
        """Return the visibles' mean, given ``h`` and ``s h``."""
        added = 0.0 if self.modulation is None else spike @ self.modulation.T
        return self.origin + product @ self.weight.T / (self.precision + added)

    def rows(self, name: str, data: Any) -> Tensor:
        return _data.checked_rows(name, data, len(self.weight), self.weight.dtype, binary=False)

    def start(self, visible: Tensor) -> State:
        visible = visible.detach().to(self.weight)
        return visible, *(visible.new_zeros(len(visible), len(self.slab_mean)) for _ in range(2))

    @property
    def n_units(self) -> int:
        return len(self.weight) + 2 * len(self.slab_mean)

    def visible_units(self, visible: Tensor) -> Tensor:
        return visible

    def require_chains(self, n_chains: int) -> None:
        _memory.require_chains(n_chains, self.n_units, self.weight)

    def random_start(self, n_chains: int, generator: torch.Generator | None) -> State:
        blank = self.weight.new_zeros(n_chains, len(self.weight))
        return self.run(blank, 1, generator, beta=0.0)

    def scattered_start(self, n_chains: int, generator: torch.Generator | None) -> State:
        draws = uniform((n_chains, len(self.slab_mean) + 1), self.weight.device, generator)
        spikes = draws[:, None, 1:] < draws[:, None, :1]
        return tuple(x[:, 0] for x in self.given().from_hidden(spikes, generator))

    def start_from_odd(self, odd: Tensor, generator: torch.Generator | None) -> State:
        """Return chains at these spikes, with the slabs and the visibles drawn exactly."""
        visible, slab = self.spikes().draw(odd.to(self.weight.device, torch.float64), generator)
        return tuple(x.to(self.weight) for x in (visible, odd, slab))

    start_from_enumerated = start_from_odd

    def sweep(self, state: State, steps: int, generator: torch.Generator | None) -> State:
        if steps == 0:
            return tuple(x.detach().clone() for x in state)
        return self.run(state[0], steps, generator)

    @torch.no_grad()
    def run(
        self, visible: Tensor, steps: int, generator: torch.Generator | None, **options: Any
    ) -> State:
        """Sweep from ``visible``, with further options of `ops.spike_slab_gibbs`."""
        centred, *hidden = ops.spike_slab_gibbs(
            visible - self.origin,
            self.weight,
            self.units,
            steps=steps,
            generator=generator,
            **options,
        )
        return centred + self.origin, *hidden

    def spikes(self) -> Spikes:
        """Return the law of the spikes alone, or raise if the model may have no distribution."""
        with torch.no_grad():
            model = self.widened(torch.float64)
            if not (self.constrained and _data.skips_checks()):
                certify(model)
        return Spikes(model)

    def certify(self) -> None:
        self.spikes()

    def for_jumps(self) -> tuple[list[Tensor], slabs.Slabs]:
        model = self.widened(torch.float32)
        return [model.weight], model

    def given(
        self, visible: Tensor | None = None, observed: Tensor | None = None
    ) -> SpikeSlabConditional:
        model = tree_map_only(Tensor, Tensor.detach, self.widened(torch.float32))
        return SpikeSlabConditional(model, visible, observed)

    def ladder(self, mean: Tensor | None, variance: Tensor) -> "SpikeSlabLadder":
        return SpikeSlabLadder(self)

    @property
    def n_enumerated(self) -> int:
        return len(self.slab_mean)

    @property
    def has_marginal(self) -> bool:
        return True

    @property
    def enumeration_cost(self) -> float:
        return len(self.slab_mean) ** 2 * sum(self.weight.shape) if self.constrained else math.inf

    def log_marginal(self, bits: Tensor) -> Tensor:
        return self.spikes().log_mass(bits.to(self.weight.device, torch.float64))


class SpikeSlabLadder:
    """Rungs that scale the weight and the modulation. A round swaps by free energy, then sweeps."""

    def __init__(self, view: SpikeSlabView) -> None:
        self.view = view

    @torch.no_grad()
    def run(
        self,
        state: State,
        betas: Tensor,
        steps: int,
        parity: Tensor,
        headings: Tensor,
        generator: torch.Generator | None,
    ) -> ops.TemperedResult:
        model, turn = self.view.widened(torch.float32), parity
        accepted, round_trips = torch.zeros_like(headings[1:]), torch.zeros_like(headings[0])
        attempted = headings.new_zeros(len(betas) - 1)
        for _ in range(steps):
            with without_autocast(betas.device):
                fields = slabs.Fields.of(model, state[0] - model.visible)
            own, other = (
                fields.log_hidden_mass(model, x[:, None, None])
                for x in (betas, betas[swaps.partners(len(betas), turn)])
            )
            gain = (other - own).sum(-1, dtype=torch.float64)
            (visible, headings), swapped = ops.replica_exchange(
                (state[0], headings), gain[:-1] + gain[1:], parity=turn, generator=generator
            )
            state = self.view.run(visible, 1, generator, beta=betas[:, None])
            headings, arrived = swaps.count_round_trips(headings)
            accepted, round_trips = accepted + swapped, round_trips + arrived
            attempted, turn = attempted + swaps.tried(attempted, turn), 1 - turn
        return ops.TemperedResult(state, accepted, attempted, round_trips, turn, headings)
