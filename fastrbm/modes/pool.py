"""A sum over drawn hidden states, which stands in for that over them all.

With all else summed out, p*(h) has a closed form. Where the hidden units are nearly independent
within a mode, states from a mixture of independent units cover thousands of modes, far more than
annealing has bases. The mixture is refitted to its own weighted draws (population Monte Carlo).
"""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from fastrbm._arguments import uniform
from fastrbm._backends.jumps import Marginal, blurred, log_components
from fastrbm._ranks import seeded
from fastrbm.modes.annealing import picks
from fastrbm.ops import _jumps
from fastrbm.views.protocol import View

# A pool has between these numbers of draws, and about this many values of the model's units.
_LEAST_DRAWS, _MOST_DRAWS, _VALUES = 2**12, 2**15, 2**23

# Its least draws may take this many multiplications.
_COST = 2**31

# A first one of this many draws must be as good as this many samples, or the mixture cannot fit.
_PROBE_DRAWS, _PROBE_SAMPLES = 512, 8

# A probe can pass by luck. So a later pool must be as good as this many, or raise log Z this much.
_ROUND_SAMPLES, _RISING = 24, 1.0

# The mixture has about this many centres, and this share of them is the mean of the model.
_CENTRES, _BROAD = 768, 0.1

# It is refitted until log Z moves by less than this in two rounds, but at most this often.
_SETTLED, _MOST_ROUNDS = 0.03, 12

# Between these numbers of states climb, for at most this many steps of so many multiplications. A
# unit's term takes as long as this many.
_LEAST_CLIMBERS, _MOST_CLIMBERS, _MOST_CLIMBS, _CLIMBING, _VALUE_COST = 16, 512, 8, 2**29, 50

# A pool is used if it is as good as this many independent samples.
SAMPLES = 1000

# Work is divided so that its largest tensor has about this many elements.
_ELEMENTS = 2**20


def keys(states: Tensor) -> Tensor:
    """Whole rows are slow to compare, so these sums of random whole numbers stand for them."""
    numbers = uniform(states.shape[-1:], states.device, seeded(0, states.device))
    return states @ numbers.mul_(2**53 / states.shape[-1]).floor_()


def _are_first(states: Tensor) -> Tensor:
    sums, order = keys(states).sort(stable=True)
    is_new = sums.diff(prepend=sums[:1] - 1) > 0
    return torch.empty_like(is_new).scatter_(0, order, is_new)


def distinct(states: Tensor) -> Tensor:
    """Return the first of each kind, in their order."""
    return states[_are_first(states)]


def _log_sums(logs: Tensor) -> Tensor:
    """As ``logsumexp(1)``. Float32 will do for the ratios, which are slow if they underflow."""
    top = logs.amax(1)
    return logs.sub_(top[:, None]).float().clamp_(min=-50).exp_().sum(1).log_() + top


@dataclass(frozen=True)
class Proposal:
    """Independent units at one of some centres, for a model whose ``size`` states fit in memory."""

    law: Marginal
    centres: Tensor
    size: int

    @classmethod
    def of(cls, view: View, centres: Tensor) -> Self:
        size = max(1, _ELEMENTS // view.given().n_units)
        return cls(_jumps.marginal(*view.for_jumps()), centres, size)

    def draw(self, n: int, generator: torch.Generator | None) -> Tensor:
        draws = uniform((n, 1 + self.law.size), self.centres.device, generator)
        return blurred(self.centres)[(draws[:, 0] * len(self.centres)).long()].gt_(draws[:, 1:])

    def log_prob(self, states: Tensor) -> Tensor:
        centres, parts = blurred(self.centres), states.split(_ELEMENTS // len(self.centres))
        sums = torch.cat([_log_sums(log_components(x, centres)) for x in parts])
        return sums - math.log(len(centres))

    def log_mass(self, states: Tensor) -> Tensor:
        """Return the model's ``log p*(h)``."""
        return torch.cat([*map(self.law.log_mass, states.split(self.size))])

    def log_chances(self, states: Tensor, n: int) -> Tensor:
        """Return the log of each state's chance of being among ``n`` draws."""
        log_q = self.log_prob(states)
        log_misses = n * log_q.exp().neg_().log1p_()
        # Below this, the chance is n q to all its digits, and q may underflow.
        return log_misses.expm1().neg_().log_().where(log_q > -50, log_q + math.log(n))


@dataclass(frozen=True)
class Pool:
    """Distinct states, each weighed by its p*(h) over its chance of being among the draws.

    That is the estimator of Horvitz and Thompson. It is exact once all the likely states are drawn.
    """

    states: Tensor
    log_weights: Tensor  # Normalised
    misses: Tensor  # Each one's chance of not being drawn
    log_chances: Tensor
    log_z: float

    @classmethod
    def drawn(cls, proposal: Proposal, n: int, generator: torch.Generator | None) -> Self:
        states = distinct(proposal.draw(n, generator))
        log_chances = proposal.log_chances(states, n)
        terms = proposal.log_mass(states) - log_chances
        log_z = terms.logsumexp(0)
        return cls(states, terms - log_z, -log_chances.expm1(), log_chances, log_z.item())

    def has(self, n_samples: int) -> bool:
        """Whether its sums are as good as those of this many independent samples."""
        return bool((2 * self.log_weights).exp() @ self.misses < 1 / n_samples)

    def sample(self, n: int, generator: torch.Generator | None, power: float = 1.0) -> Tensor:
        """With a ``power`` below 1, unlikely states get more than their share."""
        return self.states[picks((power * self.log_weights).softmax(0), n, generator)]


@dataclass(frozen=True)
class Fitted:
    """The centres of a proposal, and a pool of ``n`` draws from it."""

    centres: Tensor
    pool: Pool
    n: int


def neighbours(states: Tensor) -> Tensor:
    """Flip each unit in turn: ``(n, units) -> (units, n, units)``."""
    flips = torch.eye(states.shape[1], dtype=states.dtype, device=states.device)
    return (states - flips[:, None]).abs()


def _peaks(view: View, law: Marginal, size: int, generator: torch.Generator | None) -> Tensor:
    """Return the best states that steepest ascent of p*(h) reaches from fair coins.

    A Gibbs chain sticks wherever its visibles hold the hidden units, so a mode draws far fewer.
    """
    each = law.size * (view.enumeration_cost + _VALUE_COST * view.given().n_units)
    n, device = min(int(_CLIMBING / each), _MOST_CLIMBERS), view.given().device
    states = uniform((n * (n >= _LEAST_CLIMBERS), law.size), device, generator).round()
    peaks, heights = [states[:0]], [states[:0, 0]]
    for left in reversed(range(_MOST_CLIMBS if len(states) else 0)):
        options = torch.cat([states[None], law.settled(states).round()[None]])
        options = torch.cat([options, neighbours(states)])
        masses = torch.cat([*map(law.log_mass, options.flatten(0, 1).split(size))])
        height, best = masses.view(len(options), -1).max(0)
        states = options[best, torch.arange(len(states), device=device)]
        has_ended = (best == 0) | (not left)
        peaks.append(states)
        heights.append(height.where(has_ended, -torch.inf))
        if not len(states := states[~has_ended & _are_first(states)]):
            break
    best_first = torch.cat(heights).sort(descending=True)
    ended = best_first.indices[best_first.values > -torch.inf]
    return torch.cat(peaks)[ended[: _CENTRES // 4]]


def _is_promising(pool: Pool, n_draws: int, n_samples: int) -> bool:
    """A pool that is still finding likelier states is uneven too, but it draws some twice."""
    return len(pool.states) < n_draws - _PROBE_SAMPLES or pool.has(n_samples)


def fit(view: View, hidden: Tensor, generator: torch.Generator | None) -> Fitted | None:
    """Start from these hidden states, the best first. Return None if no pool suits the model."""
    if not (view.has_marginal and view.enumeration_cost * _LEAST_DRAWS <= _COST):
        return None
    start, n_units = Proposal.of(view, hidden.double()), view.given().n_units
    law, size = start.law, start.size

    def settled(states: Tensor) -> Tensor:
        return torch.cat([*map(law.settled, distinct(states).split(size))])

    def refitted(pool: Pool) -> Proposal:
        # Half of the centres look beyond the likely states, and the first ones keep every mode.
        likely, rare = (pool.sample(_CENTRES // 3, generator, power) for power in (1, 0.3))
        mean = (pool.log_weights.exp() @ pool.states).expand(int(_BROAD * _CENTRES), -1)
        likely = torch.cat([*map(law.settled, likely.split(size))])
        return Proposal(law, torch.cat([likely, settled(rare), mean, first]), size)

    best = distinct(start.centres)[: _CENTRES // 4]
    first = settled(torch.cat([best, _peaks(view, law, size, generator)]))
    pool = Pool.drawn(Proposal(law, first, size), _PROBE_DRAWS, generator)
    pool = Pool.drawn(refitted(pool), _PROBE_DRAWS, generator)
    if not _is_promising(pool, _PROBE_DRAWS, _PROBE_SAMPLES):
        return None
    calm = 0
    for _ in range(_MOST_ROUNDS):
        last, pool = pool, Pool.drawn(refitted(pool), _LEAST_DRAWS, generator)
        gain = pool.log_z - last.log_z
        if gain < _RISING and not _is_promising(pool, _LEAST_DRAWS, _ROUND_SAMPLES):
            return None
        calm = calm + 1 if abs(gain) < _SETTLED else 0
        if calm == 2:
            break
    proposal, n = refitted(pool), min(max(_VALUES // n_units, _LEAST_DRAWS), _MOST_DRAWS)
    return Fitted(proposal.centres, Pool.drawn(proposal, n, generator), n)
