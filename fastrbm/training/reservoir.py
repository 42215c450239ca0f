"""Many samples of one model with its log Z, and carrying both to another model."""

import copy
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from fastrbm.models.layered import LayeredModel
from fastrbm.partition import bennett
from fastrbm.sampling import rungs
from fastrbm.views.protocol import State

# A stage aims at log-weights of this standard deviation, and is shortened if they have twice that.
# The first tries this share of the way, and none is shorter than that.
_SPREAD, _STRIDE, _LEAST_STRIDE = 0.5, 1 / 3, 1e-4

# Each chain is offered this many samples in turn, which lets it keep up with a moving model.
_OFFERS = 3

# Moves samples of a model in a way that keeps its law, and ends with a sweep.
Move = Callable[[LayeredModel, State], State]


@dataclass(frozen=True, eq=False)
class Reservoir:
    model: LayeredModel
    samples: State
    energies: Tensor
    log_z: float

    @classmethod
    def of(cls, model: LayeredModel, samples: State, log_z: float) -> "Reservoir":
        return cls(model, samples, rungs.energy(model, samples), log_z)

    def exchange(
        self, model: LayeredModel, chains: State, generator: torch.Generator | None
    ) -> tuple[State, float]:
        """Return chains of ``model`` after swaps with the samples, and then the chance of a swap.

        What a chain gives up is dropped. Kept, it would drain the reservoir of whichever mode the
        model is gaining.
        """
        n, device = len(chains[0]), self.energies.device
        picks = rungs.uniform(self.energies.shape, device, generator).argsort()[: _OFFERS * n]
        pool = rungs.joined([chains, rungs.taken(self.samples, picks)])
        below = torch.cat([rungs.energy(self.model, chains), self.energies[picks]])
        gains = below - rungs.energy(model, pool)
        own, *offers = torch.arange(len(gains), device=device).split(n)
        thresholds = rungs.uniform((_OFFERS, n), device, generator).log()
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
        target: LayeredModel,
        move: Move,
        generator: torch.Generator | None,
        stride: float = _STRIDE,
    ) -> "Reservoir":
        """Return the last of `towards`."""
        return deque(self.towards(target, move, generator, stride), maxlen=1)[0][0]

    def towards(
        self,
        target: LayeredModel,
        move: Move,
        generator: torch.Generator | None,
        stride: float = _STRIDE,
    ) -> Iterator[tuple["Reservoir", float]]:
        """Yield the reservoirs on the way to a copy of ``target``, each with its stage's length.

        A stage resamples, moves the samples, and takes Bennett's ratio. A few short stages lose far
        less to noise than a long one. The first tries ``stride``, as a share of the way.
        """
        here, done = self, 0.0
        while done < 1:
            share = 1.0 if done + 1.25 * stride >= 1 else done + stride
            model, may_shorten = blend(self.model, target, share), stride > _LEAST_STRIDE
            lower = here.energies - rungs.energy(model, here.samples)
            spread = lower.std().item()
            if not (may_shorten and spread > 2 * _SPREAD):
                samples = move(model, rungs.resampled(here.samples, lower, generator))
                energies = rungs.energy(model, samples)
                upper = rungs.energy(here.model, samples) - energies
                # A mode that has only now appeared shows on this side alone.
                spread = max(spread, upper.std().item())
            stride = (share - done) * min(max(_SPREAD / max(spread, 1e-9), 0.1), 2)
            stride = max(stride, _LEAST_STRIDE)
            if not (may_shorten and spread > 2 * _SPREAD):
                log_z = here.log_z + bennett.log_ratio(lower, upper)
                here, done = Reservoir(model, samples, energies, log_z), share
                yield here, spread


def _quantiles(n: int, like: Tensor) -> Tensor:
    return (torch.arange(n, device=like.device, dtype=like.dtype) + 0.5) / n


@torch.no_grad()
def blend(first: LayeredModel, second: LayeredModel, share: float) -> LayeredModel:
    """Return a new model whose energy lies this share of the way from one model's to another's."""
    model = copy.deepcopy(second)
    if share == 1:
        return model
    own, other = model.tensors(), first.tensors()
    shares: list[list[Tensor | float]] = [[1 - share] * len(x) for x in (own.weights, own.biases)]
    if own.log_variance is not None and other.log_variance is not None:
        # The energy is linear in the precision, and in its products with the mean and the weights.
        precisions = (1 - share) * (-other.log_variance).exp(), share * (-own.log_variance).exp()
        total = precisions[0] + precisions[1]
        own.log_variance.copy_(-total.log())
        shares[0][0], shares[1][0] = (precisions[0] / total)[:, None], precisions[0] / total
    tensors = [*own.weights, *own.biases], [*other.weights, *other.biases]
    for tensor, towards, by in zip(*tensors, [*shares[0], *shares[1]], strict=True):
        tensor.lerp_(towards, by)
    return model
