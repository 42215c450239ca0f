"""Samples of a model, and of its rows given their observed values."""

import math
from functools import partial

import torch
from torch import Tensor

from fastrbm._backends.choice import without_autocast
from fastrbm.modes import annealing, cache, enumeration, rows, search
from fastrbm.modes.grouping import MOST_MODES
from fastrbm.modes.pool import Pool
from fastrbm.views.protocol import Conditional, State, View

# A model's chains are annealed for this many steps. After resampling they take this many sweeps,
# which part the copies.
_STEPS, _SWEEPS = 600, 400

# There is a chain for each sample, in rounds of between these numbers.
_LEAST_CHAINS, _MOST_CHAINS = 64, 256

# The sweeps of a row's chains, where the caller gives none, and the rounds that it draws from.
_ROW_STEPS, _ROW_ROUNDS = 100, 4


def of_model(view: View, n: int, generator: torch.Generator | None) -> State:
    """If the model's biases differ by row, ``n`` is the number of those."""
    if view.is_shifted:
        return view.start(of_rows(view, view.given(), _ROW_STEPS, generator))
    like = view.random_start(0, generator)
    if n == 0:
        return like
    with without_autocast(like[0].device):
        if enumeration.suits_model(view, n):
            return enumeration.draws_of_model(view, n, generator)
        explored = cache.kept(view, "samples", partial(_explored, view))
        if isinstance(explored, Pool):
            state = view.start_from_odd(explored.sample(n, generator), generator)
            return view.sweep(state, _SWEEPS // 4, generator)
        rounds = math.ceil(n / _MOST_CHAINS)
        n_chains = max(math.ceil(n / rounds), _LEAST_CHAINS)
        most = MOST_MODES if n_chains * 3 // 4 >= MOST_MODES else _LEAST_CHAINS * 3 // 4
        plan = cache.kept(
            view, most, lambda x: search.of_model(view, explored, _STEPS, most, x)[1:]
        )
        found = search.Found(view.given(), *plan)
        shape = max(rounds, _STEPS // found.n_steps), n_chains
        state = annealing.run(*found[:3], shape, found.n_steps, generator).resampled(n, generator)
        state = found.conditional.sweep(state, _SWEEPS, generator)
    return tuple(x[:, 0].to(y) for x, y in zip(state, like, strict=True))


def _explored(view: View, generator: torch.Generator) -> Pool | search.Population:
    population = search.explore(view, None, _STEPS, generator, pool_suffices=True)
    return fitted.pool if (fitted := population.good_pool) else population


def of_rows(
    view: View, conditional: Conditional, steps: int, generator: torch.Generator | None
) -> Tensor:
    """Return a draw of the visibles for each row. ``view`` is the model without the rows."""

    def annealed(part: Conditional, start: State) -> Tensor:
        found, n_chains, most = rows.found(part, start, steps, generator)
        state = tuple(x[:1].clone() for x in found.state)
        # In a row with one mode, any of the chains will do.
        if len(divided := found.plan.modes.divided):
            some = found.take(divided)
            shape = min(most, _ROW_ROUNDS), n_chains
            run = annealing.run(*some[:3], shape, found.n_steps, generator)
            for x, drawn in zip(state, run.resampled(1, generator), strict=True):
                x[:, divided] = drawn
        return part.sweep(state, (steps + 1) // 2, generator)[0][0]

    exact = partial(enumeration.draws_of_rows, generator=generator)
    return rows.each(view, conditional, exact, annealed, generator)
