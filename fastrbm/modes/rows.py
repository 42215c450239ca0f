"""What draws and means share when each row has a distribution of its own."""

from collections.abc import Callable, Iterator
from typing import TypeVar

import torch
from torch import Tensor

from fastrbm._backends.choice import without_autocast
from fastrbm.modes import enumeration, search
from fastrbm.views.protocol import Conditional, Enumerable, State, View

# A row's chains come in rounds of at least this many, and of two for each base.
_LEAST_CHAINS, _MOST_BASES = 16, 32

# The sweeps of all a row's chains may take this many multiplications.
_EFFORT, _MOST_CHAINS = 100 * 2**25, 1024

# The rows are taken a few at a time, so that their chains have about this many units.
ELEMENTS = 2**21


_Kind = TypeVar("_Kind", bound=Conditional)


def _parts(conditional: _Kind, size: int) -> Iterator[_Kind]:
    return (conditional.take(slice(i, i + size)) for i in range(0, conditional.n_rows, size))


def each(
    view: View,
    conditional: Conditional,
    exact: Callable[[Enumerable], Tensor],
    annealed: Callable[[Conditional, State], Tensor],
    generator: torch.Generator | None,
) -> Tensor:
    """Join the results for all rows. ``annealed`` also gets chains from `search.starts`."""

    with without_autocast(conditional.device):
        if enumeration.suits_rows(conditional):
            return torch.cat(
                [*map(exact, _parts(conditional, enumeration.rows_at_a_time(conditional)))]
            )
        landmarks = search.landmarks(view, generator)
        size = max(1, ELEMENTS // (4 * len(landmarks) * conditional.n_units))
        return torch.cat(
            [annealed(x, search.starts(x, landmarks, generator)) for x in _parts(conditional, size)]
        )


def found(
    conditional: Conditional, start: State, steps: int, generator: torch.Generator | None
) -> tuple[search.Found, int, int]:
    """Return a plan for half the steps, the chains of a round, and the most rounds."""
    result = search.of_rows(conditional, start, (steps + 1) // 2, _MOST_BASES, generator)
    n_chains = max(_LEAST_CHAINS, 2 * result.plan.n_bases)
    most = min(_EFFORT // (steps * conditional.cost), _MOST_CHAINS)
    return result, n_chains, max(1, most // n_chains)
