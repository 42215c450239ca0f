"""What draws and means share when each row has a distribution of its own."""

from collections.abc import Callable
from functools import partial
from typing import cast

import torch
from torch import Tensor

from fastrbm._backends.choice import without_autocast
from fastrbm.modes import cache, enumeration, pool, search, sums
from fastrbm.modes.enumeration import Table, parts
from fastrbm.views.protocol import Conditional, Enumerable, State, View

# A row's chains come in rounds of at least this many, and of two for each base.
_LEAST_CHAINS, _MOST_BASES = 16, 32

# The sweeps of all a row's chains may take this many multiplications.
_EFFORT, _MOST_CHAINS = 100 * 2**25, 1024

# The rows are taken a few at a time, so that their chains have about this many units.
ELEMENTS = 2**21

Annealed = Callable[[Conditional, State], Tensor]  # It gets chains from `search.starts`.


def each(
    view: View,
    conditional: Conditional,
    summed: sums.Summed,
    annealed: Annealed,
    generator: torch.Generator | None,
) -> Tensor:
    """Join the results for all rows: by all hidden states, by a pool, or else by annealing."""
    with without_autocast(conditional.device):
        if enumeration.suits_rows(conditional):
            size = enumeration.rows_at_a_time(conditional, 2**conditional.n_enumerated)
            return torch.cat([summed(x, Table.of(x)) for x in parts(conditional, size)])
        if view.is_shifted:
            return _anneal(annealed, cast(Tensor, view.modes), generator, conditional)
        landmarks, fitted = cache.kept(view, "rows", partial(_prepared, view))
        anneal = partial(_anneal, annealed, landmarks, generator)
        if fitted and isinstance(conditional, Enumerable) and sums.suits(conditional, fitted):
            return sums.of_rows(view, conditional, fitted, landmarks, summed, anneal, generator)
        return anneal(conditional)


def _prepared(view: View, generator: torch.Generator) -> tuple[Tensor, pool.Fitted | None]:
    population = search.explore(view, None, 0, generator)
    return search.landmarks(view, population, generator), population.fitted


def _anneal(
    annealed: Annealed, landmarks: Tensor, generator: torch.Generator | None, rows: Conditional
) -> Tensor:
    some = parts(rows, max(1, ELEMENTS // (4 * len(landmarks) * rows.n_units)))
    return torch.cat([annealed(x, search.starts(x, landmarks, generator)) for x in some])


def found(
    conditional: Conditional, start: State, steps: int, generator: torch.Generator | None
) -> tuple[search.Found, int, int]:
    """Return a plan for half the steps, the chains of a round, and the most rounds."""
    result = search.of_rows(conditional, start, (steps + 1) // 2, _MOST_BASES, generator)
    n_chains = max(_LEAST_CHAINS, 2 * result.plan.form().n_bases)
    most = min(_EFFORT // (steps * conditional.cost), _MOST_CHAINS)
    return result, n_chains, max(1, most // n_chains)
