"""Finding the modes of a model, and those of each row with observed values or biases of its own."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from fastrbm._arguments import uniform
from fastrbm._transfers import send
from fastrbm.modes import annealing, grouping, pilot, pool
from fastrbm.modes.annealing import Plan
from fastrbm.views.protocol import Conditional, State, View, joined

# A search has this many chains from data, and at least as many scattered scouts.
_CHAINS, _MOST_SCOUTS = 96, 384

# A short annealing from a chain's own moments says how much probability lies around it. A scout is
# dropped if that is this many nats below the best, and also below most of the other chains.
_MERIT_STEPS, _HOPELESS = 8, 20.0

# A scout of little merit counts as this share of a chain.
_LEAST_WEIGHT = 0.01

# The sweeps between snapshots: the least, a row's most, and one for so many steps of annealing.
_LEAST_LAG, _MOST_LAG, _STEPS_A_LAG = 3, 25, 1000

# Each row's chains start from this many samples of the model, and at most this many of its modes.
# In a model of less than this cost, a mode gets several.
TYPICAL, _MOST_LANDMARKS, CHEAP = 8, 28, 2**17

# Many short runs do better than a long one, if a trial of this many steps and chains is easy.
_SHORT, _MANY = 250, 24

# The scouts, and a trial's chains, may take this many multiplications a sweep.
_EFFORT = 2**23


class Found(NamedTuple):
    """A plan, and the chains that found its modes. Their axes begin with chains and rows."""

    conditional: Conditional
    plan: Plan
    state: State
    typicality: Tensor  # What each chain counts for as a sample of the model
    n_steps: int  # Those that the plan is for, which may be a fraction of those that were asked for

    def take(self, rows: Tensor) -> "Found":
        state, typicality = tuple(x[:, rows] for x in self.state), self.typicality[:, rows]
        return Found(
            self.conditional.take(rows), self.plan.take(rows), state, typicality, self.n_steps
        )


class Population(NamedTuple):
    """What chains from everywhere did in a model, and the modes that they show."""

    trace: grouping.Trace
    weights: Tensor  # What each chain counts for
    merits: Tensor
    modes: grouping.Modes
    fitted: pool.Fitted | None  # Only where there are several modes, and a pool suits them

    @property
    def good_pool(self) -> pool.Fitted | None:
        return self.fitted if self.fitted and self.fitted.pool.has(pool.SAMPLES) else None


def explore(
    view: View,
    rows: Tensor | None,
    n_steps: int,
    generator: torch.Generator | None,
    pool_suffices: bool = False,
) -> Population:
    """Look for modes, for a run of ``n_steps``. Also search at ``rows``.

    If a good ``pool_suffices``, the chains are not brought to the further modes that it shows.
    """
    conditional, trusted = view.given(), []
    lag = _lag(conditional, n_steps)
    if view.modes is not None:
        trusted.append(
            conditional.from_hidden(send(view.modes, conditional.device)[:, None], generator)
        )
    if rows is not None:
        order = uniform((len(rows),), rows.device, generator).argsort()[:_CHAINS]
        trusted.append(conditional.start(rows[order, None]))
    annealed = view.random_start(_CHAINS // 3 if trusted else _CHAINS, generator)
    annealed = conditional.start(annealed[0][:, None])
    path = conditional.path(conditional.statistics(annealed)[1].mean(0, keepdim=True))
    annealed, _ = path.anneal(annealed, annealing.schedule(30 * lag, conditional.device), generator)
    n_scouts = min(max(_EFFORT // conditional.cost, _CHAINS), _MOST_SCOUTS)
    scouts = view.sweep(view.scattered_start(n_scouts, generator), 8, generator)
    scouts = conditional.start(scouts[0][:, None])

    def watched(state: State, n_trusted: int) -> tuple[Population, Tensor]:
        trace = grouping.watch(conditional, state, lag, generator)
        path = conditional.path(trace.moments.mean(2))
        betas = annealing.schedule(_MERIT_STEPS, conditional.device)
        merits = path.anneal(trace.state, betas, generator)[1]
        merits = (merits + path.base_log_z)[:, 0]
        kept = merits > (merits.max() - _HOPELESS).minimum(merits[:n_trusted].quantile(0.1))
        weights = (merits - merits[:n_trusted].median()).exp().clamp(_LEAST_WEIGHT, 1)
        weights *= _CHAINS / n_scouts
        kept[:n_trusted], weights[:n_trusted] = True, 1
        chains = kept.nonzero()[:, 0]
        found = trace.take(chains), weights[chains], merits[chains]
        best_first = trace.hidden[merits.argsort(descending=True), 0, -1]
        return Population(*found, grouping.group(*found), None), best_first

    state = joined([*trusted, annealed, scouts])
    population, hidden = watched(state, sum(len(x[0]) for x in trusted) or _CHAINS)
    if not len(population.modes.divided) and len(population.weights) == len(hidden):
        return population
    if (fitted := pool.fit(view, hidden, generator)) is None:
        return population
    if pool_suffices and fitted.pool.has(pool.SAMPLES):
        return population._replace(fitted=fitted)
    # The pool climbs where chains cannot, so it may have found modes that they lack.
    drawn = torch.cat([fitted.pool.sample(_CHAINS, generator, power) for power in (1, 0.3)])
    state = joined([conditional.from_hidden(drawn[:, None], generator), population.trace.state])
    return watched(state, _CHAINS)[0]._replace(fitted=fitted)


def _lag(conditional: Conditional, n_steps: int) -> int:
    """Finer modes are safer, but only a cheap model can afford the trial that they need."""
    is_cheap = _EFFORT // conditional.cost >= _MANY
    return _LEAST_LAG if is_cheap else max(_LEAST_LAG, n_steps // _STEPS_A_LAG)


def _found(
    conditional: Conditional,
    trace: grouping.Trace,
    weights: Tensor,
    modes: grouping.Modes,
    n_steps: int,
    most: int,
    generator: torch.Generator | None,
    effort: int = _EFFORT,
    is_entangled: bool = False,
) -> Found:
    n_chains = effort // conditional.cost

    def tried(steps: int, is_long: bool = False) -> pilot.Trial:
        given = conditional, modes, trace.state, steps, n_chains, most, generator
        return pilot.trial(*given, is_long)

    trial = tried(n_steps // 8, True) if is_entangled and n_steps // 8 >= _SHORT else None
    if n_chains >= _MANY and not (trial and trial.plan.form().is_broad):
        brief = tried(short := min(n_steps, _SHORT))
        if brief.is_easy:
            n_steps //= n_steps // short
        if brief.is_easy or n_steps // 8 < _SHORT:
            trial = brief
    trial = trial or tried(max(n_steps // 8, min(n_steps, _SHORT // 4)))
    plan, masses, _ = trial
    # The chains of a mode that has far more of them than of the probability count for less.
    surplus = (10 * masses / modes.sizes).gather(0, modes.of(trace.inputs[:, :, -1]))
    return Found(
        conditional, plan, trace.state, weights[:, None] * surplus.clamp(1e-30, 1), n_steps
    )


def of_model(
    view: View, population: Population, n_steps: int, most: int, generator: torch.Generator | None
) -> Found:
    """Prepare to anneal for ``n_steps`` from at most ``most`` bases."""
    trace, weights, _, modes, _ = population
    # Where a pool suits the modes, so do their bases.
    is_entangled = population.good_pool is None
    return _found(
        view.given(), trace, weights, modes, n_steps, most, generator, _EFFORT, is_entangled
    )


def landmarks(view: View, population: Population, generator: torch.Generator | None) -> Tensor:
    """Return hidden states: some typical ones, and then the means in the likeliest modes."""
    trace, weights, merits, modes, _ = population
    hidden = trace.hidden[:, 0].float()
    members = one_hot(modes.of(trace.inputs.movedim(2, 1))[..., 0], len(modes.sizes) - 1).float()
    means = torch.einsum("ntk,nth->kh", members, hidden) / members.sum((0, 1))[:, None]
    best = merits[:, None].where(members.any(1), -torch.inf).amax(0)
    means = means[best.argsort(descending=True)[:_MOST_LANDMARKS]]
    # A mode that chains soon leave would be lost with its only one.
    repeats = _MOST_LANDMARKS // len(means) if view.given().cost < CHEAP else 1
    typical = hidden[annealing.picks(weights, TYPICAL, generator), -1]
    return torch.cat([typical, means.repeat(min(repeats, 4), 1)])


def starts(conditional: Conditional, hidden: Tensor, generator: torch.Generator | None) -> State:
    """Return chains at these landmarks, and some between them, for the observed values to steer."""
    centre = hidden[:TYPICAL].mean(0)
    between = torch.stack([centre, torch.full_like(centre, 0.5), torch.zeros_like(centre)])
    return conditional.from_hidden(torch.cat([hidden, between])[:, None], generator)


def of_rows(
    conditional: Conditional,
    state: State,
    n_steps: int,
    most: int,
    generator: torch.Generator | None,
    n_chains: int | None = None,
) -> Found:
    """Prepare as `of_model` does, from these chains.

    A run of only ``n_chains`` can afford few bases and a small trial, so its modes are coarser.
    """
    lag, effort = _lag(conditional, n_steps), _EFFORT
    if n_chains is not None and n_chains < 2 * _MANY:
        lag, effort = min(max(lag, n_steps // 16), _MOST_LAG), 0
    trace = grouping.watch(conditional, state, lag, generator)
    weights = trace.inputs.new_ones(len(state[0]))
    return _found(
        conditional,
        trace,
        weights,
        grouping.group(trace, weights),
        n_steps,
        most,
        generator,
        effort,
    )
