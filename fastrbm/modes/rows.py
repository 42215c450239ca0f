"""What draws and means share when each row has a distribution of its own."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar, cast

import torch
from torch import Tensor

from fastrbm._backends.choice import without_autocast
from fastrbm.modes import annealing, enumeration, pool, search
from fastrbm.modes.enumeration import Table
from fastrbm.modes.grouping import hidden_of
from fastrbm.views.protocol import Conditional, Enumerable, State, View

# A row's chains come in rounds of at least this many, and of two for each base.
_LEAST_CHAINS, _MOST_BASES = 16, 32

# The sweeps of all a row's chains may take this many multiplications.
_EFFORT, _MOST_CHAINS = 100 * 2**25, 1024

# The rows are taken a few at a time, so that their chains have about this many units.
ELEMENTS = 2**21

# A row's sum over a pool may take this many multiplications. This many rows are summed at a time,
# and this many are checked at a time, by chains of this many sweeps.
_POOL_COST, _POOL_ROWS, _CHECKED_ROWS, _CHECK_SWEEPS = 2**24, 128, 16, 10

# So are the neighbours of at most this many of a row's likeliest states, for this work of sweeps.
_MOST_BEST, _NEIGHBOUR_COST = 24, 2**24

# A row is refitted until its means have this standard error, for real visibles as a share of their
# standard deviation.
_TOLERANCE = 0.005

# This many rows get a pool of their own at a time. Each has this many of its centres, and a state
# that holds this share of any of them is kept.
_REFITTED_ROWS, _CENTRES_A_ROW, _KEPT_SHARE = 16, 24, 1e-6

# A row is rugged if its states have this chance of being drawn, on average. For those that are and
# are not: the most refits, and the error above which they are then annealed, which does the former
# little good.
_RUGGED, _LAST = 0.3, {True: (6, 0.1), False: (2, 0.009)}

# A pool can be refitted to the rows if it is as good as this many samples of the model.
_SAMPLES = 100

# The standard deviations are measured on this many samples.
_SPREAD_SAMPLES = 128

_Kind = TypeVar("_Kind", bound=Conditional)

Summed = Callable[[Conditional, Table], Tensor]
Annealed = Callable[[Conditional, State], Tensor]  # It gets chains from `search.starts`.


def _parts(conditional: _Kind, size: int) -> Iterator[_Kind]:
    return (conditional.take(slice(i, i + size)) for i in range(0, conditional.n_rows, size))


def each(
    view: View,
    conditional: Conditional,
    summed: Summed,
    annealed: Annealed,
    generator: torch.Generator | None,
) -> Tensor:
    """Join the results for all rows: by all hidden states, by a pool, or else by annealing."""
    with without_autocast(conditional.device):
        if enumeration.suits_rows(conditional):
            size = enumeration.rows_at_a_time(conditional, 2**conditional.n_enumerated)
            return torch.cat([summed(x, Table.of(x)) for x in _parts(conditional, size)])
        if view.is_shifted:
            return _Job(summed, annealed, cast(Tensor, view.modes), generator).anneal(conditional)
        population = search.explore(view, None, 0, generator)
        job = _Job(summed, annealed, search.landmarks(view, population, generator), generator)
        fitted = population.fitted
        if fitted and isinstance(conditional, Enumerable) and fitted.pool.has(_SAMPLES):
            n_states = len(fitted.pool.states)
            if n_states * conditional.enumeration_cost <= _POOL_COST:
                size = min(enumeration.rows_at_a_time(conditional, n_states), _POOL_ROWS)
                unit, parts = _unit(view, fitted.pool, generator), _parts(conditional, size)
                return torch.cat([job.sum(x, fitted.cover, unit, 0) for x in parts])
        return job.anneal(conditional)


def _unit(view: View, states: pool.Pool, generator: torch.Generator | None) -> Tensor | float:
    """Return what the error of each column's mean is measured in."""
    if not view.given().is_real:
        return 1.0
    return view.start_from_odd(states.sample(_SPREAD_SAMPLES, generator), generator)[0].std(0)


def _total(weights: Tensor, values: Tensor) -> Tensor:
    """``(states, rows), (states, rows or 1, columns) -> (rows, columns)``"""
    return torch.einsum("sr,srd->rd", weights, values)


@dataclass(frozen=True)
class _Job:
    summed: Summed
    annealed: Annealed
    landmarks: Tensor
    generator: torch.Generator | None

    def anneal(self, rows: Conditional) -> Tensor:
        parts = _parts(rows, max(1, ELEMENTS // (4 * len(self.landmarks) * rows.n_units)))
        starts = ((x, search.starts(x, self.landmarks, self.generator)) for x in parts)
        return torch.cat([self.annealed(*pair) for pair in starts])

    def sum(self, rows: Enumerable, cover: pool.Cover, unit: Tensor | float, refits: int) -> Tensor:
        """Sum over the states, unless that is noisy or they lack some that matter to a row."""
        table = Table.of(rows, cover.states)
        # The draws cannot show a heavy state that they lack. It may lie where the row's chains go,
        # or next to its likeliest states.
        state = search.starts(rows, self.landmarks[:1], self.generator)
        ends = hidden_of(rows.sweep(state, _CHECK_SWEEPS, self.generator)).double()
        n_best = min(max(_NEIGHBOUR_COST // (rows.n_enumerated * rows.cost), 1), _MOST_BEST)
        best = table.log_weights.topk(min(n_best, len(cover.states)), 0).indices
        near = pool.neighbours(cover.states[best.flatten()]).view(-1, *ends.shape[1:])
        suspects = torch.cat([ends, near])

        table = table._replace(log_weights=table.log_weights - cover.log_chances[:, None])
        result, shares = self.summed(rows, table), table.log_weights.softmax(0)
        errors = (_variances(rows, cover, table, suspects) / unit**2).amax(1).sqrt()
        is_rugged = cover.log_chances.exp() @ shares > _RUGGED
        for rugged, (most, tolerance) in _LAST.items():
            has_ended = refits >= most
            is_unsure = ~(errors <= (tolerance if has_ended else _TOLERANCE))
            unsure = (is_unsure & (is_rugged == rugged)).nonzero()[:, 0]
            if not len(unsure):
                continue
            if has_ended:
                result[unsure] = self.anneal(rows.take(unsure)).to(result)
                continue
            for some in unsure.split(_REFITTED_ROWS):
                theirs = shares[:, some]
                picks = annealing.picks(theirs.T.sqrt(), _CENTRES_A_ROW, self.generator)
                centres = torch.cat([cover.states[picks.flatten()], ends[:, some].flatten(0, 1)])
                top = (theirs.amax(1) * cover.log_chances.exp()).topk(min(len(theirs), cover.n))
                kept = cover.states[top.indices[top.values > _KEPT_SHARE]]
                sure = torch.cat([kept, suspects[:, some].flatten(0, 1)])
                wider = cover.around(sure, centres, rugged, self.generator)
                result[some] = self.sum(rows.take(some), wider, unit, refits + 1)
        return result


def _variances(rows: Enumerable, cover: pool.Cover, table: Table, suspects: Tensor) -> Tensor:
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


def found(
    conditional: Conditional, start: State, steps: int, generator: torch.Generator | None
) -> tuple[search.Found, int, int]:
    """Return a plan for half the steps, the chains of a round, and the most rounds."""
    result = search.of_rows(conditional, start, (steps + 1) // 2, _MOST_BASES, generator)
    n_chains = max(_LEAST_CHAINS, 2 * result.plan.n_bases)
    most = min(_EFFORT // (steps * conditional.cost), _MOST_CHAINS)
    return result, n_chains, max(1, most // n_chains)
