"""The forward and the reverse run of AIS, for each row of a `Conditional`."""

import math
from typing import NamedTuple, cast

import torch
from torch import Tensor

from fastrbm._arguments import uniform
from fastrbm._ranks import ALONE, Ranks
from fastrbm._torch import tree_map_only
from fastrbm.modes import annealing
from fastrbm.modes.grouping import MOST_MODES, hidden_of
from fastrbm.modes.pool import Proposal
from fastrbm.modes.search import Found, Population
from fastrbm.views.protocol import State, View
from fastrbm.views.spike_slab_conditional import SpikeSlabConditional

# Short runs are made together until their chains have about this many units.
_ELEMENTS = 2**21


# A reverse chain is a stray if its path would have outweighed every forward one by this much. The
# second bound keeps its weight within float64.
_STRAY_NATS, _MOST_NATS = 8.0, 600.0


# However alike their weights, the chains could have missed as much as one of them holds. That is
# three times this error.
_UNSEEN = 1 / 3


# A pool takes the place of annealing if this many modes each have this share of the chains.
_MANY, _SIZEABLE = 8, 0.002

# Its reverse estimate is from this many samples for each chain, after this many sweeps. A draw that
# weighs this many nats less than the mean is one of little weight.
_BACK, _BACK_SWEEPS, _LITTLE = 16, 100, 1.0


class Estimate(NamedTuple):
    log_weights: Tensor  # (chains, rows), whose mean estimates Z
    forward: Tensor  # (3, rows): log Z, its standard error, and the chains' effective number
    base_log_z: Tensor  # (rows,): the mean over the chains' bases
    # (3, rows): log Z, its standard error, and the share of the chains that are strays
    reverse: Tensor | None


def both_ways(
    found: Found,
    n_steps: int,
    n_chains: int,
    reverse: bool,
    generator: torch.Generator | None,
    ranks: Ranks = ALONE,
) -> Estimate:
    """The ranks divide the chains, and all follow the plan of the first.

    If that is for fewer steps, each chain makes several runs, and has their mean weight.
    """
    conditional, device = found.conditional, found.conditional.device
    shared = tree_map_only(Tensor, lambda x: x.to(device), ranks.first(lambda: found[1:]))
    found, own = Found(conditional, *shared), slice(ranks.rank, None, ranks.size)
    every, form = found.plan.labels(n_chains), found.plan.form()
    labels, path = every[own], found.plan.path(conditional, every[own], form)
    bases = path.base_log_z.expand(labels.shape)
    betas = annealing.schedule(found.n_steps, device, lingering=form.is_broad).flip(0)
    factors = found.plan.factors(every)

    def runs(rounds: int) -> Tensor:
        shape = rounds, n_chains
        run = annealing.run(*found[:3], shape, found.n_steps, generator, own)
        results = [run.log_weights, run.factors]
        if reverse:
            start, factor = _starts(found, factors, labels.expand(rounds, -1, -1), generator)
            if form.n_bases == 1:  # Its chains may go anywhere, so they can settle further.
                start = conditional.sweep(start, found.n_steps // 10 + 1, generator)
            results += [bases - path.anneal(start, betas, generator)[1], factor]
        return torch.stack(results)

    def pooled(x: Tensor, axis: int = 0) -> Tensor:
        return torch.cat(ranks.gather(x), axis).to(device)

    n_runs, size = n_steps // found.n_steps, _ELEMENTS // (labels.numel() * conditional.n_units) + 1
    batches = [runs(min(size, n_runs - first)) for first in range(0, n_runs, size)]
    forward, reached, *backward = pooled(torch.cat(batches, 1), 2)
    log_weights, labels = forward.logsumexp(0) - math.log(n_runs), pooled(labels)
    summary = _forward(labels, log_weights)
    estimate = Estimate(log_weights, summary, pooled(bases).mean(0), None)
    if not reverse:
        return estimate
    strays = backward[0] + backward[1].log() > forward.amax((0, 1)) + _STRAY_NATS
    parts = _of_base(labels, (log_weights - summary[0]).exp()) / n_chains
    results = _reverse(labels, parts, backward[0] - summary[0], reached, strays)
    results[0] += summary[0]
    return estimate._replace(reverse=results)


def of_pool(
    view: View,
    population: Population,
    n_chains: int,
    reverse: bool,
    generator: torch.Generator | None,
    ranks: Ranks,
) -> Estimate | None:
    """Return the first rank's estimate by importance sampling, where that beats annealing."""

    def estimated() -> Estimate | None:
        n_modes = int((population.modes.sizes[:-1] > _SIZEABLE).sum())
        # Annealed weights of spikes and slabs have so heavy a tail that their error bar fails.
        is_wanted = n_modes >= _MANY or isinstance(view.given(), SpikeSlabConditional)
        if not (fitted := population.good_pool) or not is_wanted:
            return None
        proposal, each = Proposal.of(view, fitted.centres), math.ceil(fitted.n / n_chains)

        def weighed(states: Tensor) -> Tensor:
            return proposal.log_mass(states) - proposal.log_prob(states)

        draws = weighed(proposal.draw(each * n_chains, generator))
        log_weights = draws.view(n_chains, each, 1).logsumexp(1) - math.log(each)
        forward = _forward(torch.zeros_like(log_weights).long(), log_weights)
        if not reverse:
            return Estimate(log_weights, forward, draws.new_zeros(1), None)
        state = view.start_from_odd(fitted.pool.sample(_BACK * n_chains, generator), generator)
        back = weighed(hidden_of(view.sweep(state, _BACK_SWEEPS, generator)).double()) - forward[0]
        # No chain comes to the draws of little weight, so both sides leave those out.
        terms = (-back).exp() * (back > -_LITTLE) / (draws - forward[0] > -_LITTLE).double().mean()
        error = (terms.var() / len(terms) / terms.mean() ** 2 + forward[1, 0] ** 2).sqrt()
        strays = (back > draws.max() - forward[0] + _STRAY_NATS).double().mean()
        results = torch.stack([forward[0, 0] - terms.mean().log(), error, strays])
        return Estimate(log_weights, forward, draws.new_zeros(1), results[:, None])

    device = population.weights.device
    return cast(
        Estimate | None, tree_map_only(Tensor, lambda x: x.to(device), ranks.first(estimated))
    )


def _of_base(labels: Tensor, values: Tensor) -> Tensor:
    """Return for each chain the sum over those with its base."""
    return annealing.totals(labels, values, MOST_MODES).gather(0, labels)


def _forward(labels: Tensor, log_weights: Tensor) -> Tensor:
    """Return `Estimate.forward`. The error comes from the spread among each base's chains."""
    n = len(log_weights)
    log_mean = log_weights.logsumexp(0) - math.log(n)
    weights = (log_weights - log_mean).exp()
    counts, sums = (_of_base(labels, x) for x in (weights >= 0, weights))
    # A base's only chain could be off by all its weight.
    squares = ((weights - sums / counts) ** 2 * counts / (counts - 1)).where(counts > 1, weights**2)
    error = (squares.sum(0) + _UNSEEN**2).sqrt() / n
    return torch.stack([log_mean, error, n / weights.square().mean(0)])


def _starts(
    found: Found, factors: Tensor, labels: Tensor, generator: torch.Generator | None
) -> tuple[State, Tensor]:
    """Draw a chain of the search for each label, by its base's part, and return that factor too."""
    places = found.plan.modes.of(found.conditional.inputs(found.state))
    parts = factors.take_along_dim(places.T[None], 2)
    edges = (parts * found.typicality.T).transpose(0, 1).cumsum(2)
    edges = edges / edges[..., -1:] + torch.arange(len(factors), device=edges.device)[:, None]
    points = (labels + uniform(labels.shape, edges.device, generator)).flatten(0, 1).T.contiguous()
    chains = torch.searchsorted(edges.flatten(1), points, right=True).T.view(labels.shape) % len(
        places
    )
    rows = torch.arange(places.shape[1], device=places.device)
    return tuple(x[chains, rows] for x in found.state), parts[labels, rows, chains]


def _reverse(
    labels: Tensor, parts: Tensor, log_weights: Tensor, reached: Tensor, strays: Tensor
) -> Tensor:
    """Return `Estimate.reverse`, less the forward log Z, of which each chain's base has ``parts``.

    ``log_weights`` are what each reverse chain's path weighs when run forwards, less that too. The
    harmonic mean over a base's chains, times the mean factor that its forward chains ``reached``,
    estimates its part. A few chains can put that far too high, so they may raise it only so much.
    """
    least_error, n_runs = _UNSEEN / len(labels), len(log_weights)
    labels, parts = labels.repeat(n_runs, 1), parts.repeat(n_runs, 1)
    log_weights, reached, strays = (x.flatten(0, 1) for x in (log_weights, reached, strays))
    counts, factors = (_of_base(labels, x) for x in (reached >= 0, reached))
    inverses = (-log_weights).clamp(-_MOST_NATS, _MOST_NATS).exp()
    sums = _of_base(labels, inverses)
    each = (factors / (len(labels) * sums)).minimum(parts * (counts / 2).exp() / counts)
    total = each.sum(0)
    errors = (inverses / sums - reached / factors) * counts * each / total
    error = (errors.square().sum(0) + least_error**2).sqrt()
    return torch.stack([total.log(), error, (each * strays).sum(0) / total])
