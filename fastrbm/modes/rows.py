"""What draws and means share when each row has a distribution of its own."""

import math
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
# and their sums are checked by chains of this many sweeps.
_POOL_COST, _POOL_ROWS, _CHECK_SWEEPS = 2**24, 128, 10

# Rows that a pool does not suit get one of their own, this many at a time and at most this often.
# Each has this many of its centres.
_REFITTED_ROWS, _REFITS, _CENTRES_A_ROW = 16, 3, 24

# A row's sum should be as good as this many samples. After the last refit, this many do.
_SAMPLES, _LAST_SAMPLES = 4000, 500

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
        if (fitted := population.good_pool) and isinstance(conditional, Enumerable):
            n_states = len(fitted.pool.states)
            if n_states * conditional.enumeration_cost <= _POOL_COST:
                size = min(enumeration.rows_at_a_time(conditional, n_states), _POOL_ROWS)
                return torch.cat([job.sum(x, fitted, _REFITS) for x in _parts(conditional, size)])
        return job.anneal(conditional)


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

    def sum(self, rows: Enumerable, fitted: pool.Fitted, refits: int) -> Tensor:
        """Sum over the pool, unless that is noisy or the row's chains find states that it lacks."""
        table = Table.of(rows, fitted.pool.states)
        table = table._replace(log_weights=table.log_weights - fitted.pool.log_chances[:, None])
        result, shares = self.summed(rows, table), table.log_weights.softmax(0)

        state = search.starts(rows, self.landmarks[:1], self.generator)
        found = hidden_of(rows.sweep(state, _CHECK_SWEEPS, self.generator)).double()
        masses = rows.given_hidden(found.flatten(0, 1))[0].unflatten(0, found.shape[:2])
        masses = masses.diagonal(0, 1, 2) - table.log_weights.logsumexp(0)
        chances = fitted.proposal.log_chances(found.flatten(0, 1), fitted.n).view_as(masses)
        # This is the log of what each such state adds to the sum's relative variance.
        excess = (2 * masses - chances + (-chances.expm1()).log()).amax(0)
        noise = torch.maximum((fitted.pool.misses @ shares.square()).log(), excess)

        for some in torch.nonzero(noise > -math.log(_SAMPLES if refits else _LAST_SAMPLES))[
            :, 0
        ].split(_REFITTED_ROWS):
            if len(some) and refits:
                picks = annealing.picks(shares[:, some].T.sqrt(), _CENTRES_A_ROW, self.generator)
                centres = torch.cat([table.states[picks.flatten()], found[:, some].flatten(0, 1)])
                own = fitted.around(centres, self.generator)
                result[some] = self.sum(rows.take(some), own, refits - 1)
            elif len(some):
                result[some] = self.anneal(rows.take(some)).to(result)
        return result


def found(
    conditional: Conditional, start: State, steps: int, generator: torch.Generator | None
) -> tuple[search.Found, int, int]:
    """Return a plan for half the steps, the chains of a round, and the most rounds."""
    result = search.of_rows(conditional, start, (steps + 1) // 2, _MOST_BASES, generator)
    n_chains = max(_LEAST_CHAINS, 2 * result.plan.n_bases)
    most = min(_EFFORT // (steps * conditional.cost), _MOST_CHAINS)
    return result, n_chains, max(1, most // n_chains)
