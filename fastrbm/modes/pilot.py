"""A trial run from every base, which shows what each mode holds and which bases reach it well."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastrbm.modes import annealing
from fastrbm.modes.annealing import Plan
from fastrbm.modes.grouping import Modes
from fastrbm.views.protocol import Conditional, State

# Each mode's base has about this many chains. The broad base has half as many as they all have.
_LEAST_CHAINS, _MOST_CHAINS = 4, 48

# Every base has this claim on every mode, so that no weight is zero and no mode is left out. A base
# that answers for less than this share of Z gets no chains.
_NEGLIGIBLE, _LEAST_SHARE = 1e-10, 1e-5

# A chain that only got to a mode counts as this share of an effective one.
_STRAY = 0.1

# A model is glassy if it has this many modes that each hold this share of the search's chains, and
# their log-weights have this variance, or less than this share of their chains stay.
_MANY, _SIZEABLE, _ROUGH, _STAYING = 10, 0.005, 1.0, 0.6


# A long run takes the broad base if its weights and their logs vary less than this, and it has this
# share of what the others find. It then also sees the small modes that the search has missed.
_SMOOTH, _NEAR = 2.0, 0.8


class Trial(NamedTuple):
    plan: Plan
    masses: Tensor  # (modes, rows): each one's share of Z
    is_easy: bool  # Whether every row has several modes, and weights that vary little in each


class _Tables(NamedTuple):
    """Sums over the chains by ``(base, row, mode at the end)``. The weights are relative."""

    visits: Tensor
    weights: Tensor
    squares: Tensor
    logs: Tensor
    squared_logs: Tensor

    @classmethod
    def of(cls, n_modes: int, labels: Tensor, ends: Tensor, log_weights: Tensor) -> "_Tables":
        logs = (log_weights - log_weights.amax(0)).clamp(min=-300)
        values = torch.stack([torch.ones_like(logs), logs.exp(), (2 * logs).exp(), logs, logs**2])
        sums = values.new_zeros(len(values), n_modes**2, labels.shape[1])
        sums.scatter_add_(1, (n_modes * labels + ends).expand_as(values), values)
        return cls(*sums.unflatten(1, (n_modes, n_modes)).transpose(2, 3))

    @property
    def counts(self) -> Tensor:
        return self.visits.sum(2, keepdim=True).clamp(min=1)


def trial(
    conditional: Conditional,
    modes: Modes,
    like: State,
    n_steps: int,
    n_chains: int,
    most: int,
    generator: torch.Generator | None,
    is_long: bool = False,
) -> Trial:
    """Plan for at most ``most`` bases, from about ``n_chains``. A row with one mode needs none.

    If the run ``is_long``, its chains cross low barriers, and it will be far longer than the trial.
    """
    n_modes, n_rows = modes.sizes.shape
    plan = Plan(
        modes, torch.zeros_like(modes.sizes), modes.sizes.new_ones(n_modes, n_rows, n_modes)
    )
    plan.shares[-1], masses = 1, modes.sizes.clone()
    if not len(rows := modes.divided):
        return Trial(plan, masses, False)

    sizes, conditional = modes.sizes[:, rows], conditional.take(rows)
    broad, like = plan.take(rows), tuple(x[:1, rows] for x in like)
    own = broad._replace(shares=(sizes > 0).double() - broad.shares)
    n_bases = own.form().n_bases
    each = min(max(2 * n_chains // (3 * n_bases), _LEAST_CHAINS), _MOST_CHAINS)
    runs = []
    for bases, n in ((own, each * n_bases), (broad, each * (n_bases + 1) // 2)):
        run = annealing.run(conditional, bases, like, (1, n), n_steps, generator)
        runs.append(
            (run.labels, bases.modes.of(conditional.inputs(run.state))[0], run.log_weights[0])
        )
    tables = _Tables.of(n_modes, *map(torch.cat, zip(*runs, strict=True)))
    claims, mass, roughness = _handed_over(tables, sizes.T, *_claims(tables), is_long)

    # The bases that reach a mode best get more than their due, as they are the safest.
    claims, shares = claims.square() + _NEGLIGIBLE, (sizes > 0).double()
    for _ in range(4):
        parts = shares[..., None] * claims
        shares = (mass * parts / parts.sum(0)).sum(2)
    ranks = shares.argsort(0, descending=True).argsort(0)
    plan.shares[:, rows] = shares * ((shares > _LEAST_SHARE) & (ranks < most))
    masses[:, rows], plan.claims[:, rows] = mass.T, claims
    return Trial(plan, masses, len(rows) == n_rows and bool((roughness < _ROUGH).all()))


def _claims(tables: _Tables) -> tuple[Tensor, Tensor]:
    """Return each base's effective share of chains in each mode, and the modes' masses."""
    visits, counts = tables.visits, tables.counts
    # One chain that strays into a mode says nothing of how well others would.
    is_own = torch.eye(len(visits), dtype=visits.dtype, device=visits.device)[:, None]
    effective = ((tables.weights.square() / tables.squares).nan_to_num(0) + is_own - 1).clamp(min=0)
    estimates, trust = tables.weights / counts, effective + _NEGLIGIBLE * visits
    mass = ((trust * estimates).sum(0) / trust.sum(0)).nan_to_num(0)
    # A base whose estimate falls short has rare large weights, which its chains have not shown.
    effective = effective * (estimates / mass).nan_to_num(0).clamp(max=1).square()
    return (effective + _STRAY * (visits + is_own)) / counts, mass


def _handed_over(
    tables: _Tables, sizes: Tensor, claims: Tensor, mass: Tensor, is_long: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the claims, the shares of Z, and the variance of the log-weights within a mode.

    A model can have far more modes than there are bases. The broad base then does better than
    theirs, though it sees too little of each to show that, and takes over those that it reaches.
    """

    def total(x: Tensor) -> Tensor:
        return x.sum(1, keepdim=True)

    stayed, logs, squared = (x.diagonal(0, 0, 2) for x in (tables.visits, *tables[3:]))
    counts, typical = tables.counts[..., 0].T, logs / stayed.clamp(min=1)
    counted = sizes.clamp(max=1000 * mass / total(mass))
    roughness = total(counted * (squared - logs * typical)) / total(counted * (stayed - 1).relu())
    is_glassy = ~(roughness < _ROUGH) | (
        total(counted * stayed) < _STAYING * total(counted * counts)
    )
    is_many = total(sizes[:, :-1] > _SIZEABLE) >= _MANY

    broad, seen = tables.weights[-1] / counts[:, -1:], (tables.visits[-1] + 1) / counts[:, -1:]
    variance = total(tables.squares[-1]) / total(tables.weights[-1]) ** 2 - 1 / counts[:, -1:]
    is_short = total(broad) * (1 - 3 * variance.relu().sqrt()) > 1.05 * total(mass)
    # The typical weight is safe from a lucky chain, and is the mean in a narrow mode.
    least = typical.exp() * stayed / counts / total(mass).maximum(total(broad))
    mean_log, mean_square = (total(x[-1]) / counts[:, -1:] for x in tables[3:])
    is_better = (roughness > _ROUGH / 2) & (mean_square - mean_log**2 < roughness / 2)
    if is_long:
        is_smooth = (mean_square - mean_log**2).maximum(variance * counts[:, -1:]) < _SMOOTH
        is_better |= is_many | is_smooth & (total(broad) > _NEAR * total(mass))
    handed = is_many & (is_glassy | is_short) | is_better & (total(broad) > total(mass) / 2)
    # Among many modes some look unreached by chance, and in a long run their chains would stray.
    reached = 2 * seen * (1 + 2 * (is_many & is_long))
    handed = handed & (least < reached) & (counted < 2 * reached)
    claims = claims * ~handed
    claims[-1] += handed
    part = total(mass * handed).maximum(total(broad * handed))
    mass = (part * seen / total(seen * handed)).where(handed, mass)
    return claims, mass / total(mass), roughness.masked_fill(total(handed) > 0, torch.inf)
