"""The mean of each row's visibles, given its observed values."""

import math

import torch
from torch import Tensor

from fastrbm._ranks import seeded
from fastrbm.modes import annealing, enumeration, rows, search
from fastrbm.views.protocol import Conditional, Enumerable, State, View, joined

# A row gets further rounds of chains until each mean has this standard error, for real visibles as
# a share of their standard deviation. The first rounds judge that error.
_TOLERANCE, _FIRST_ROUNDS, _MOST_FIRST_ROUNDS = 0.007, 8, 96

# A row that is still unsure may start again from this many times the starts, and from this many of
# the first run's draws.
_MORE_STARTS, _ENDS = 3, 96

# Each run's sweeps and chains, as multiples of the usual. Only a model that is cheap enough gets
# two. More sweeps even out the weights of Gibbs chains. A flow's bases fit well, so its work goes
# further in many short chains. It needs them more, as it has no sum over hidden states to try.
_ONCE, _GIBBS, _LANGEVIN = [(1.0, 1)], [(1.0, 1), (4.0, 12)], [(0.25, 4), (0.25, 96)]
_CHEAP_FLOW = 2**23

# The second half of the sweeps is averaged over, at this spacing.
_APART = 6


def of_rows(
    view: View, conditional: Conditional, steps: int, generator: torch.Generator | None
) -> Tensor:
    """Without a generator, the same call gives the same result. ``view`` lacks the rows."""
    generator = generator or seeded(0, conditional.device)

    def annealed(part: Conditional, start: State) -> Tensor:
        tolerance = torch.full((part.n_rows, 1), _TOLERANCE, device=part.device)
        if part.is_real:
            tolerance = tolerance * start[0][: search.TYPICAL].std(0)
        runs, limit = _LANGEVIN, _CHEAP_FLOW
        if isinstance(part, Enumerable):
            runs, limit = _GIBBS, search.CHEAP
        first, *later = [
            (math.ceil(x * steps), n) for x, n in (runs if part.cost < limit else _ONCE)
        ]
        means, unsure, ends = _converged(part, start, tolerance, *first, generator)
        if len(unsure) and later:
            # Where the chains ended shows the shape of a mode better than its few landmarks do.
            again = joined([tuple(x[:, unsure] for x in start)] * _MORE_STARTS + [ends])
            given = part.take(unsure), again, tolerance[unsure]
            means[unsure] = _converged(*given, *later[0], generator)[0]
        return means

    return rows.each(view, conditional, enumeration.means_of_rows, annealed, generator)


def _converged(
    conditional: Conditional,
    start: State,
    tolerance: Tensor,
    steps: int,
    more: int,
    generator: torch.Generator,
) -> tuple[Tensor, Tensor, State]:
    """Return the means, the rows whose error is still too large, and some draws for those."""
    found, n_chains, most = rows.found(conditional, start, steps, generator)
    active, most = torch.arange(len(tolerance), device=tolerance.device), more * most
    shape = min(more * _FIRST_ROUNDS, _MOST_FIRST_ROUNDS, most), n_chains
    log_weights, means, ends = _rounds(found, active, shape, steps, generator)
    result = torch.empty_like(means[0])
    while True:
        weights = log_weights.softmax(0)[..., None]
        result[active] = mean = (weights * means).sum(0)
        error = (weights * (means - mean)).norm(dim=0) / (1 - weights.square().sum(0)).sqrt()
        # An observed value has no spread, and so no tolerance.
        unsure = (~(error <= tolerance[active]) & (tolerance[active] > 0)).any(1)
        active, shape = active[unsure], (min(len(means), most - len(means)), n_chains)
        if not (shape[0] and len(active)):
            return result, active, tuple(x[:, unsure] for x in ends)
        new_log_weights, new_means, ends = _rounds(found, active, shape, steps, generator)
        log_weights = torch.cat([log_weights[:, unsure], new_log_weights])
        means = torch.cat([means[:, unsure], new_means])


def _rounds(
    found: search.Found,
    active: Tensor,
    shape: tuple[int, int],
    steps: int,
    generator: torch.Generator,
) -> tuple[Tensor, Tensor, State]:
    """Return the log-weight and the means of each round, and draws, for some of the rows."""
    log_weights, means, ends, each = [], [], [], shape[0] * shape[1] * found.conditional.n_units
    n_snapshots = max(1, steps // (2 * _APART))
    for some in active.split(max(1, rows.ELEMENTS // each)):
        part = found.take(some)
        conditional, run = (
            part.conditional,
            annealing.run(*part[:3], shape, part.n_steps, generator),
        )
        state, total = run.state, run.log_weights.new_zeros(())
        for _ in range(n_snapshots):
            state = conditional.sweep(state, _APART, generator)
            total = total + conditional.visible_mean(state)
        capped = annealing.capped(run.log_weights)
        weights = capped.softmax(1)[..., None] / n_snapshots
        log_weights.append(capped.logsumexp(1))
        means.append((weights * total).sum(1))
        ends.append(run._replace(state=state).resampled(_ENDS, generator))
    joint = tuple(torch.cat(layers, 1) for layers in zip(*ends, strict=True))
    return torch.cat(log_weights, 1), torch.cat(means, 1), joint
