"""Jumps between modes in plain torch, with no read of a value: the specification of the kernel.

With the visibles summed out, p*(h) has a closed form, so a chain can jump to any hidden state. A
pool of states is drawn from a mixture q of independent units, and each chain picks among the pool
and its own state in proportion to p*(h) / q(h). That is iterated sampling importance resampling,
which leaves the model's law as it is whatever q may be. The mixture has a component at each row of
the batch, for the modes of the data, and at each of a few scouts, which climb p*(h) in search of
the modes that the data lacks. Nothing is enumerated. In a deep model, h is the odd layers;
in a spike-and-slab RBM, it is the spikes.

The frames of a sequence have biases of their own, and so each weighs the pool by its own p*(h).
Their chains start at the batch, on which q must then not depend. So its components are at the
features of earlier batches' frames, which are kept below the scouts.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from fastrbm._backends.philox import Uniforms

# In each update a scout tries this many flips of one unit. It starts again with this chance from
# fair coins, and with the same chance from a row of the batch.
SCOUTS, FLIPS, RESTART_RATE = 32, 5, 0.03

# Each update replaces this many of the earlier frames' features.
_RENEWED = 8


class Marginal(Protocol):
    """A model as a law of its binary units h alone, which are the columns of float64 rows.

    Biases that have rows broadcast against those.
    """

    @property
    def size(self) -> int: ...

    def of_rows(self, rows: Tensor) -> "Marginal":
        """Return the model with these rows of its biases."""

    def log_mass(self, hidden: Tensor) -> Tensor:
        """Return ``log p*(h)`` for each row."""

    def posterior(self, given: Sequence[Tensor]) -> Tensor:
        """Return the means of h, given the even layers."""

    def settled(self, hidden: Tensor) -> Tensor:
        """Return the means of h, with all else at its mean given ``hidden``."""


class Jump(NamedTuple):
    """The batch and the chains are matrices, one for each even layer."""

    model: Marginal
    data: Sequence[Tensor]
    chains: Sequence[Tensor]
    scouts: Tensor | None  # float64 (SCOUTS + kept, size). Without any, all start again.
    pool: int
    dtype: torch.dtype  # Of the chains' new h
    kept: int = 0  # The earlier frames' features, if the biases have a row for each chain


class _Draws(NamedTuple):
    """A jump's uniform numbers, in the order of the key's stream. csrc/cpu/jumps.cpp has it too."""

    chances: Tensor  # of each scout's restart
    data_rows: Tensor  # three for each scout
    data_bits: Tensor
    places: Tensor  # of the flips
    centres: Tensor  # one for each state of the pool
    state_bits: Tensor  # of the pool, and then of the chains
    points: Tensor  # for each chain's pick
    frames: Tensor  # whose biases the scouts climb under, and then those to keep. Often empty.


def jump(job: Jump, key: Tensor, draw: Callable[[Uniforms], Tensor]) -> tuple[Tensor, Tensor]:
    """Return the chains' h and the scouts. ``draw`` is called once, for all the random numbers."""
    model, size, n = job.model, job.model.size, len(job.chains[0])
    shapes = [(SCOUTS, 1), (3 * SCOUTS,), (3 * SCOUTS, size), (FLIPS, SCOUTS, 1)]
    shapes += [(job.pool,), (job.pool + n, size), (n,), (job.kept and SCOUTS + job.kept,)]
    counts = list(map(math.prod, shapes))
    parts = draw(Uniforms(key, sum(counts))).split_with_sizes(counts)
    draws = _Draws(*[x.view(shape) for x, shape in zip(parts, shapes, strict=True)])

    if job.kept:
        own, frames = model.posterior(job.chains), _indices(draws.frames, n)
        climbed, features = model.of_rows(frames[:SCOUTS]), own.index_select(0, frames[SCOUTS:])
        scouts, latest = None, features[:_RENEWED]
        if job.scouts is not None:
            scouts, features = job.scouts.split_with_sizes([SCOUTS, job.kept])
    else:
        means = model.posterior([torch.cat(x) for x in zip(job.data, job.chains, strict=True)])
        features, own = means.split_with_sizes([len(means) - n, n])
        climbed, scouts = model, job.scouts
    scouts = _climb(climbed, scouts, features, draws)
    centres = torch.cat([features, climbed.settled(scouts), torch.full_like(scouts[:1], 0.5)])
    if job.kept:
        scouts = torch.cat([scouts, latest, features[: -len(latest)]])
    return _resample(model, own, centres, draws).to(job.dtype), scouts


def _indices(uniform: Tensor, size: int) -> Tensor:
    return uniform.mul_(size).long()


def _climb(model: Marginal, scouts: Tensor | None, features: Tensor, draws: _Draws) -> Tensor:
    """Move each scout to the most probable of a few states near it."""
    rows = features.index_select(0, _indices(draws.data_rows, len(features)))
    restarts, first, second = rows.chunk(3)
    if scouts is None:
        scouts = restarts
        draws.chances.zero_()
    restarts.masked_fill_(draws.chances < RESTART_RATE, 0.5)
    rows.gt_(draws.data_bits)
    scouts = torch.where(draws.chances < 2 * RESTART_RATE, restarts, scouts)

    places, copies = _indices(draws.places, model.size), scouts.expand(FLIPS, -1, -1)
    flipped = copies.scatter(2, places, copies.gather(2, places).logical_not_())
    # A false mode is often one cluster's code plus the difference between two others'.
    shifted = first.sub_(second).add_(scouts).clamp_(0, 1)
    options = torch.cat([scouts, model.settled(scouts).round_(), shifted, flipped.flatten(0, 1)])
    options = options.view(-1, SCOUTS, model.size)
    best = model.log_mass(options).argmax(0)
    return options.gather(0, best.view(1, -1, 1).expand(1, -1, model.size)).squeeze_(0)


def blurred(centres: Tensor) -> Tensor:
    """Flip about one unit of each draw, which reaches the neighbours that huge weights wall off."""
    return centres.sub(0.5).mul_(1 - 2 * min(0.25, 1 / centres.shape[1])).add_(0.5)


def log_components(states: Tensor, centres: Tensor) -> Tensor:
    """Return each state's log-probability under independent units at each centre."""
    return torch.addmm(centres.neg().log1p_().sum(1), states, centres.logit().T)


def _resample(model: Marginal, means: Tensor, centres: Tensor, draws: _Draws) -> Tensor:
    """Draw each chain's h from ``means``, and let it pick among that and a pool around ``centres``.

    The last centre is of fair coins, which keeps q from vanishing anywhere.
    """
    pool, centres = len(draws.centres), blurred(centres)
    sources = centres.index_select(0, _indices(draws.centres, len(centres)))
    states = torch.cat([sources, means]).gt_(draws.state_bits)
    # The coins give every state the same probability, so their share of q is proportional to 1 / q.
    rarities = log_components(states, centres).log_softmax(1)[:, -1]
    pooled = model.log_mass(states[:pool, None]).T.contiguous().add_(rarities[:pool])  # 1 or n rows
    own = model.log_mass(states[pool:]).add_(rarities[pool:])
    return states.index_select(0, picks_among(pooled, own, draws.points))


def picks_among(pooled: Tensor, own: Tensor, points: Tensor) -> Tensor:
    """Return each chain's pick, as an index into the pool and then the chains.

    The log-weights of the pool, for all chains or for each, and those of the chains are used up.
    """
    n, pool, top = len(own), pooled.shape[1], pooled.amax(1)
    edges = pooled.sub_(top[:, None]).exp_().cumsum(1)
    points = own.sub_(top).exp_().add_(edges[:, -1]).mul_(points)
    picks = torch.searchsorted(edges, points.view(len(edges), -1), right=True).flatten()
    stays = torch.arange(pool, pool + n, device=picks.device)
    return picks.where(picks < pool, stays)
