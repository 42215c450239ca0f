"""Many samples of one model with its log Z, and carrying both to another model."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from fastrbm._arguments import uniform
from fastrbm.models.machine import BoltzmannMachine
from fastrbm.partition import bennett
from fastrbm.sampling import rungs, stages
from fastrbm.sampling.stages import Move
from fastrbm.views.protocol import State, joined

# Each chain is offered this many samples in turn, which lets it keep up with a moving model.
_OFFERS = 3


@dataclass(frozen=True, eq=False)
class Reservoir:
    model: BoltzmannMachine
    samples: State
    energies: Tensor
    log_z: float

    @classmethod
    def of(cls, model: BoltzmannMachine, samples: State, log_z: float) -> "Reservoir":
        return cls(model, samples, rungs.energy(model, samples), log_z)

    def exchange(
        self, model: BoltzmannMachine, chains: State, generator: torch.Generator | None
    ) -> tuple[State, float]:
        """Return chains of ``model`` after swaps with the samples, and then the chance of a swap.

        What a chain gives up is dropped. Kept, it would drain the reservoir of whichever mode the
        model is gaining.
        """
        n, device = len(chains[0]), self.energies.device
        picks = uniform(self.energies.shape, device, generator).argsort()[: _OFFERS * n]
        pool = joined([chains, rungs.taken(self.samples, picks)])
        below = torch.cat([rungs.energy(self.model, chains), self.energies[picks]])
        gains = below - rungs.energy(model, pool)
        own, *offers = torch.arange(len(gains), device=device).split(n)
        thresholds = uniform((_OFFERS, n), device, generator).log()
        for offer, threshold in zip(offers, thresholds, strict=True):
            own = torch.where(threshold < gains[offer] - gains[own], offer, own)
        # A few swaps leave the chains far behind a wild step, which the samples' weights show.
        weights = gains[n:].softmax(0)
        ahead = gains[n:][torch.searchsorted(weights.cumsum(0)[:-1], _quantiles(n, gains))]
        chance = min(rungs.acceptance(gains[n:], x) for x in (gains[own], ahead))
        return rungs.taken(pool, own), chance

    def moved(self, move: Move, n_samples: int | None = None) -> "Reservoir":
        samples = move(self.model, rungs.taken(self.samples, slice(n_samples)))
        return Reservoir.of(self.model, samples, self.log_z)

    def at(
        self,
        target: BoltzmannMachine,
        move: Move,
        generator: torch.Generator | None,
        stride: float = stages.STRIDE,
    ) -> "Reservoir":
        """Return the last of `towards`."""
        return deque(self.towards(target, move, generator, stride), maxlen=1)[0][0]

    def towards(
        self,
        target: BoltzmannMachine,
        move: Move,
        generator: torch.Generator | None,
        stride: float = stages.STRIDE,
    ) -> Iterator[tuple["Reservoir", float]]:
        """Yield the reservoirs on the way to a copy of ``target``, each with its stage's length."""
        log_z = self.log_z
        for stage in stages.between(self.model, self.samples, target, move, generator, stride):
            log_z += bennett.log_ratio(*stage.gains)
            yield Reservoir(stage.model, stage.samples, stage.energies, log_z), stage.length


def _quantiles(n: int, like: Tensor) -> Tensor:
    return (torch.arange(n, device=like.device, dtype=like.dtype) + 0.5) / n
