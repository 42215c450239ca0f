"""Each row's sum over a pool of hidden states, which is refitted to rows that it does not suit."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from fastrbm._backends.jumps import Marginal
from fastrbm.modes import annealing, enumeration, pool, search
from fastrbm.modes.enumeration import Table
from fastrbm.modes.grouping import hidden_of
from fastrbm.views.protocol import Conditional, Enumerable, View

# A row's sum over a pool may take this many multiplications. This many rows are summed at a time,
# and this many are checked at a time, by chains of this many sweeps.
_POOL_COST, _POOL_ROWS, _CHECKED_ROWS, _CHECK_SWEEPS = 2**24, 128, 16, 10

# So are the neighbours of at most this many of a row's likeliest states, for this work of sweeps.
_MOST_BEST, _NEIGHBOUR_COST = 24, 2**24

# This many rows get a pool of their own at a time, with about this many centres among them. A state
# that holds this share of any of them is kept.
_REFITTED_ROWS, _CENTRES, _KEPT_SHARE = 16, 384, 1e-6


class _Aim(NamedTuple):
    """The standard errors are of a row's means, for real ones in standard deviations."""

    error: float  # A row is refitted until it has this,
    refits: int  # but at most this often,
    growth: int  # each time with this many times the draws.
    last_error: float  # Above this, it is then annealed.


# A row is rugged if its states have this chance of being drawn, on average. Its error then comes in
# rare large parts, refits remove those for good, and annealing does it little good.
_RUGGED, _AIMS = 0.3, {True: _Aim(0.005, 6, 1, 0.1), False: _Aim(0.008, 2, 2, 0.025)}

# A rugged row's draws have about these numbers of further flips.
_NEAR_FLIPS, _FAR_FLIPS = 1, 3

# A pool can be refitted to the rows if it is as good as this many samples of the model.
_SAMPLES = 100

# The standard deviations are measured on this many samples.
_SPREAD_SAMPLES = 128

Summed = Callable[[Conditional, Table], Tensor]


class Cover(NamedTuple):
    """The states of a sum: ``n_sure`` that were chosen, and then the others among ``n`` draws."""

    proposal: pool.Proposal
    n: int
    states: Tensor
    log_chances: Tensor
    n_sure: int = 0

    def around(
        self, sure: Tensor, centres: Tensor, n: int, generator: torch.Generator | None
    ) -> "Cover":
        """Draw ``n`` around these centres, and a few of its own. The sure states add no noise."""
        old, sure = self.proposal, pool.distinct(sure)
        proposal = pool.Proposal(old.law, torch.cat([centres, old.centres[::4]]), old.size)
        states = pool.distinct(torch.cat([sure, proposal.draw(n, generator)]))
        log_chances = pad(proposal.log_chances(states[len(sure) :], n), (len(sure), 0))
        return Cover(proposal, n, states, log_chances, len(sure))

    def log_chances_of(self, states: Tensor) -> Tensor:
        is_sure = torch.isin(pool.keys(states), pool.keys(self.states[: self.n_sure]))
        return self.proposal.log_chances(states, self.n).masked_fill(is_sure, 0)


def suits(rows: Enumerable, fitted: pool.Fitted) -> bool:
    is_cheap = len(fitted.pool.states) * rows.enumeration_cost <= _POOL_COST
    return is_cheap and fitted.pool.has(_SAMPLES)


def of_rows(
    view: View,
    rows: Enumerable,
    fitted: pool.Fitted,
    landmarks: Tensor,
    summed: Summed,
    annealed: Callable[[Conditional], Tensor],
    generator: torch.Generator | None,
) -> Tensor:
    """Join the results for all rows. Those that no pool suits are ``annealed``."""
    unit: Tensor | float = 1.0
    if rows.is_real:
        hidden = fitted.pool.sample(_SPREAD_SAMPLES, generator)
        unit = view.start_from_odd(hidden, generator)[0].std(0)
    job = _Job(summed, annealed, landmarks[:1], unit, generator)
    cover = Cover(
        pool.Proposal.of(view, fitted.centres),
        fitted.n,
        fitted.pool.states,
        fitted.pool.log_chances,
    )
    size = min(enumeration.rows_at_a_time(rows, len(cover.states)), _POOL_ROWS)
    return torch.cat([job.sum(x, cover, 0) for x in enumeration.parts(rows, size)])


@dataclass(frozen=True)
class _Job:
    summed: Summed
    annealed: Callable[[Conditional], Tensor]
    typical: Tensor  # A hidden state
    unit: Tensor | float  # What the error of each column's mean is measured in
    generator: torch.Generator | None

    def sum(self, rows: Enumerable, cover: Cover, refits: int) -> Tensor:
        """Sum over the states, unless that is noisy or they lack some that matter to a row."""
        table = Table.of(rows, cover.states)
        ends, suspects = self._suspects(rows, table)
        table = table._replace(log_weights=table.log_weights - cover.log_chances[:, None])
        result, shares = self.summed(rows, table), table.log_weights.softmax(0)
        errors = (_variances(rows, cover, table, suspects) / self.unit**2).amax(1).sqrt()
        is_rugged = cover.log_chances.exp() @ shares > _RUGGED

        def refitted(some: Tensor, rugged: bool) -> Tensor:
            part, theirs = rows.take(some), shares[:, some]
            means = table.means[:, some] if table.means.shape[1] > 1 else table.means
            wanted = theirs.sqrt() if rugged else _importance(theirs, means / self.unit)
            picks = annealing.picks(wanted.T, _CENTRES // len(some), self.generator)
            likely = torch.cat([cover.states[picks.T], ends[:, some]])
            centres = self._centres(part, cover.proposal.law, likely, rugged)
            top = (theirs.amax(1) * cover.log_chances.exp()).topk(min(len(theirs), cover.n))
            kept = cover.states[top.indices[top.values > _KEPT_SHARE]]
            sure = torch.cat([kept, suspects[:, some].flatten(0, 1)])
            most = max(cover.n, int(_POOL_COST / rows.enumeration_cost))
            n = min(_AIMS[rugged].growth * cover.n, most)
            return self.sum(part, cover.around(sure, centres, n, self.generator), refits + 1)

        for rugged, aim in _AIMS.items():
            has_ended = refits >= aim.refits
            is_unsure = ~(errors <= (aim.last_error if has_ended else aim.error))
            if not len(unsure := (is_unsure & (is_rugged == rugged)).nonzero()[:, 0]):
                continue
            if has_ended:
                result[unsure] = self.annealed(rows.take(unsure)).to(result)
            else:
                for some in unsure.split(_REFITTED_ROWS):
                    result[some] = refitted(some, rugged)
        return result

    def _suspects(self, rows: Enumerable, table: Table) -> tuple[Tensor, Tensor]:
        """Return where each row's chains end, and those with its likeliest states' neighbours.

        The draws cannot show a heavy state that they lack, and these are where it would lie.
        """
        state = search.starts(rows, self.typical, self.generator)
        ends = hidden_of(rows.sweep(state, _CHECK_SWEEPS, self.generator)).double()
        n_best = min(max(_NEIGHBOUR_COST // (rows.n_enumerated * rows.cost), 1), _MOST_BEST)
        best = table.log_weights.topk(min(n_best, len(table.states)), 0).indices
        near = pool.neighbours(table.states[best.flatten()]).view(-1, *ends.shape[1:])
        return ends, torch.cat([ends, near])

    def _centres(self, rows: Enumerable, law: Marginal, likely: Tensor, is_rugged: bool) -> Tensor:
        """Return those of a proposal, from ``(states, rows, units)`` that the rows make likely."""
        states = likely.transpose(0, 1).flatten(0, 1)
        if not is_rugged:
            even = rows.from_hidden(likely, self.generator)[::2]
            return torch.cat([law.settled(states), law.posterior([x.flatten(0, 1) for x in even])])
        # These states are known, so the draws must differ from them. Likely states that lie far
        # from each other still share the values of many units.
        near, far = _spread(states, _NEAR_FLIPS), _spread(law.settled(states), _FAR_FLIPS)
        return torch.cat([near, far, (states + states.roll(1, 0) + states.roll(2, 0)) / 3])


def _importance(shares: Tensor, values: Tensor) -> Tensor:
    """Return the best law to draw from for these means, which gives outlying states more."""
    mean = _total(shares, values)
    squares = values.square().sum(2) - 2 * torch.einsum("srd,rd->sr", values, mean)
    squares = (squares + mean.square().sum(1)).relu()
    return shares * (1 + squares / (shares * squares).sum(0)).nan_to_num(1)


def _spread(centres: Tensor, n_flips: int) -> Tensor:
    return centres + (0.5 - centres) * min(1, 2 * n_flips / centres.shape[1])


def _variances(rows: Enumerable, cover: Cover, table: Table, suspects: Tensor) -> Tensor:
    """Return those of the means: what the draws show, and what each row's suspects would add."""
    shares, log_z = table.log_weights.softmax(0), table.log_weights.logsumexp(0)
    mean, noises = _total(shares, table.means), -cover.log_chances.expm1()[:, None] * shares**2
    values, centre = table.means - mean[0], mean - mean[0]
    variances = _total(noises, values**2) - 2 * centre * _total(noises, values)
    variances += centre**2 * noises.sum(0)[:, None]
    for first in range(0, rows.n_rows, _CHECKED_ROWS):
        own = slice(first, first + _CHECKED_ROWS)
        masses, means = _own(rows.take(own), suspects[:, own])
        chances = cover.log_chances_of(suspects[:, own].flatten(0, 1)).view_as(masses)
        noises = (2 * (masses - log_z[own]) - chances + (-chances.expm1()).log()).exp()
        variances[own] += _total(noises.clamp(max=1), (means - mean[own]) ** 2)
    return variances.relu()


def _own(rows: Enumerable, states: Tensor) -> tuple[Tensor, Tensor]:
    """Return `Enumerable.given_hidden` of ``(states, rows, units)``, each for its own row."""
    both = rows.given_hidden(states.flatten(0, 1))
    masses, means = (x.expand(-1, rows.n_rows, *x.shape[2:]) for x in both)
    masses, means = (x.unflatten(0, states.shape[:2]).diagonal(0, 1, 2) for x in (masses, means))
    return masses, means.mT


def _total(weights: Tensor, values: Tensor) -> Tensor:
    """``(states, rows), (states, rows or 1, columns) -> (rows, columns)``"""
    return torch.einsum("sr,srd->rd", weights, values)
