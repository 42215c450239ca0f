"""The forward and the reverse run of AIS, for each row of a `Conditional`."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fastrbm._arguments import uniform
from fastrbm._ranks import ALONE, Ranks
from fastrbm._torch import tree_map_only
from fastrbm.modes import annealing
from fastrbm.modes.annealing import Plan
from fastrbm.modes.search import Found
from fastrbm.views.protocol import State

# Short runs are made together until their chains have about this many units.
_ELEMENTS = 2**21


# A reverse chain is a stray if its path would have outweighed every forward one by this much.
_STRAY_NATS = 8.0


# However alike their weights, the chains could have missed as much as one of them holds. That is
# three times this error.
_UNSEEN = 1 / 3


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
    every = found.plan.labels(n_chains)
    labels, path = every[own], found.plan.path(conditional, every[own])
    bases, betas = path.base_log_z.expand(labels.shape), found.plan.schedule(found.n_steps).flip(0)
    factors = found.plan.factors(every)

    def runs(rounds: int) -> Tensor:
        shape = rounds, n_chains
        run = annealing.run(*found[:3], shape, found.n_steps, generator, own)
        results = [run.log_weights, run.factors]
        if reverse:
            start, factor = _starts(found, factors, labels.expand(rounds, -1, -1), generator)
            results += [bases - path.anneal(start, betas, generator)[1], factor]
        return torch.stack(results)

    def pooled(x: Tensor, axis: int = 0) -> Tensor:
        return torch.cat(ranks.gather(x), axis).to(device)

    n_runs, size = n_steps // found.n_steps, _ELEMENTS // (labels.numel() * conditional.n_units) + 1
    parts = [runs(min(size, n_runs - first)) for first in range(0, n_runs, size)]
    forward, reached, *backward = pooled(torch.cat(parts, 1), 2)
    log_weights, labels = forward.logsumexp(0) - math.log(n_runs), pooled(labels)
    summary = _forward(found.plan, labels, log_weights)
    estimate = Estimate(log_weights, summary, pooled(bases).mean(0), None)
    if not reverse:
        return estimate
    strays = backward[0] + backward[1].log() > forward.amax((0, 1)) + _STRAY_NATS
    parts = found.plan.totals(labels, (log_weights - summary[0]).exp()) / n_chains
    back = _reverse(found.plan, labels, parts, backward[0] - summary[0], reached, strays)
    back[0] += summary[0]
    return estimate._replace(reverse=back)


def _forward(plan: Plan, labels: Tensor, log_weights: Tensor) -> Tensor:
    """Return `Estimate.forward`. The error comes from the spread among each base's chains."""
    n = len(log_weights)
    log_mean = log_weights.logsumexp(0) - math.log(n)
    weights = (log_weights - log_mean).exp()
    counts, sums = (plan.totals(labels, x).gather(0, labels) for x in (weights >= 0, weights))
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
    plan: Plan, labels: Tensor, parts: Tensor, log_weights: Tensor, reached: Tensor, strays: Tensor
) -> Tensor:
    """Return `Estimate.reverse`, less the forward log Z, of which the bases have these ``parts``.

    ``log_weights`` are what each reverse chain's path weighs when run forwards, less that too. The
    harmonic mean over a base's chains, times the mean factor that its forward chains ``reached``,
    estimates its part. The bases' ratios to the forward run are pooled by a harmonic mean as well,
    so that the few chains of a small one cannot decide the result.
    """
    least_error, labels = _UNSEEN / len(labels), labels.repeat(len(log_weights), 1)
    log_weights, reached, strays = (x.flatten(0, 1) for x in (log_weights, reached, strays))
    counts, factors = (plan.totals(labels, x).gather(0, labels) for x in (reached >= 0, reached))
    each = parts.gather(0, labels) / counts
    logs = (each * parts.gather(0, labels) * len(labels) / factors).log() - log_weights
    terms = logs.softmax(0)
    sums = plan.totals(labels, terms).gather(0, labels)
    error = ((terms - sums * reached / factors).square().sum(0) + least_error**2).sqrt()
    return torch.stack([-logs.logsumexp(0), error, (each * strays).sum(0)])
