"""Carrying samples from one model to another, in stages short enough to resample across."""

import copy
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastrbm.sampling import rungs
from fastrbm.sampling.rungs import Rung
from fastrbm.views.protocol import State

# A stage aims at log-weights of this standard deviation, and is shortened if they have twice that.
# The first tries this share of the way, and none is shorter than that.
_SPREAD, STRIDE, _LEAST_STRIDE = 0.5, 1 / 3, 1e-4

# Sweeps that settle the lowest rung, and that part the copies which resampling makes.
_FIRST_SWEEPS, SWEEPS = 20, 4

# A mode that is rare on one rung can be common on the next, and all chains share the error in its
# weight. So however few are wanted, this many climb, or at most this over the count of weights.
_CLIMBERS, _CLIMBING_WORK = 2**13, 2**26

# Moves samples of a model in a way that keeps its law, and ends with a sweep.
Move = Callable[[Any, State], State]


class Stage(NamedTuple):
    model: Any
    samples: State
    energies: Tensor
    gains: tuple[Tensor, Tensor]  # The arguments of Bennett's ratio from the stage before
    length: float  # The larger of their standard deviations


def between(
    start: Any,
    samples: State,
    target: Any,
    move: Move,
    generator: torch.Generator | None,
    stride: float = STRIDE,
) -> Iterator[Stage]:
    """Yield the stages from a layered model and its samples to a copy of ``target``.

    Each resamples and moves the samples. The first tries ``stride``, as a share of the way.
    """
    here, energies, done = start, rungs.energy(start, samples), 0.0
    while done < 1:
        share = 1.0 if done + 1.25 * stride >= 1 else done + stride
        model, may_shorten = blend(start, target, share), stride > _LEAST_STRIDE
        lower = energies - rungs.energy(model, samples)
        spread = lower.std().item()
        if not (may_shorten and spread > 2 * _SPREAD):
            moved = move(model, rungs.resampled(samples, lower, generator))
            own = rungs.energy(model, moved)
            upper = rungs.energy(here, moved) - own
            # A mode that has only now appeared shows on this side alone.
            spread = max(spread, upper.std().item())
        stride = (share - done) * min(max(_SPREAD / max(spread, 1e-9), 0.1), 2)
        stride = max(stride, _LEAST_STRIDE)
        if not (may_shorten and spread > 2 * _SPREAD):
            here, samples, energies, done = model, moved, own, share
            yield Stage(model, samples, energies, (lower, upper), spread)


def n_climbers(model: Any) -> int:
    """Return as many samples as are cheap to carry up a ladder of such models."""
    n_weights: int = model.view().n_weights
    return min(_CLIMBERS, _CLIMBING_WORK // n_weights)


def climbed(
    models: Sequence[Rung],
    n_chains: int,
    generator: torch.Generator | None,
    *,
    groups: int = 1,
    start: State | None = None,
) -> list[State]:
    """Return chains for each rung, which start near its law by being carried on from the first.

    Args:
        groups: The number of calls that divide the work of one among them.
        start: The first rung's chains, if it does not mix by itself.
    """
    view, layered = models[0].view(), hasattr(models[0], "tensors")
    if not n_chains:
        return [view.random_start(0, generator)] * len(models)
    n = max(n_chains, n_climbers(models[0]) // groups if layered else 0, 2)

    def move(model: Rung, state: State) -> State:
        return model.view().sweep(state, SWEEPS, generator)

    def kept(state: State) -> State:
        return tuple(x[:n_chains].clone() for x in state)

    if start is None:
        state = view.random_start(n, generator)
    else:
        state = rungs.taken(start, torch.arange(n, device=start[0].device) % n_chains)
    state = view.sweep(state, _FIRST_SWEEPS, generator)
    states = [start or kept(state)]
    for lower, upper in pairwise(models):
        if layered:
            state = deque(between(lower, state, upper, move, generator), maxlen=1)[0].samples
        else:  # The models between two others may have no finite Z.
            gains = rungs.energy(lower, state) - rungs.energy(upper, state)
            state = move(upper, rungs.resampled(state, gains, generator))
        states.append(kept(state))
    return states


@torch.no_grad()
def blend(first: Any, second: Any, share: float) -> Any:
    """Return a new model whose energy lies this share of the way from one model's to another's."""
    model = copy.deepcopy(second)
    if share == 1:
        return model
    own, other = model.tensors(), first.tensors()
    shares: dict[Tensor, Tensor] = {}
    if own.log_variance is not None and other.log_variance is not None:
        # The energy is linear in the precision, and in its products with the mean and the weights.
        precisions = (1 - share) * (-other.log_variance).exp(), share * (-own.log_variance).exp()
        total = precisions[0] + precisions[1]
        own.log_variance.copy_(-total.log())
        shares[own.biases[0]] = precisions[0] / total
        shares[own.weights[0]] = shares[own.biases[0]][:, None]
    for tensor, towards in zip(model.parameters(), first.parameters(), strict=True):
        if tensor is not own.log_variance:
            tensor.lerp_(towards, shares.get(tensor, 1 - share))
    return model
