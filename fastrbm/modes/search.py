"""Finding the modes of a model, and those of each row with observed values or biases of its own."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from fastrbm._arguments import uniform
from fastrbm.modes import annealing, grouping, pilot
from fastrbm.modes.annealing import Plan
from fastrbm.ops import _jumps
from fastrbm.views.protocol import Conditional, State, View, joined

# A search has this many chains from data, and at least as many scattered scouts.
_CHAINS, _MOST_SCOUTS = 96, 384

# Scouts also climb the hidden units' marginal, for as many steps as fit in so many multiplications.
_CLIMBING, _MOST_CLIMBS = 2**21, 40

# A short annealing from a chain's own moments says how much probability lies around it. A scout is
# dropped if that is this many nats below the best, and also below most of the other chains.
_MERIT_STEPS, _HOPELESS = 8, 20.0

# A scout of little merit counts as this share of a chain.
_LEAST_WEIGHT = 0.01

# The sweeps between snapshots: the least, a row's most, and one for so many steps of annealing.
_LEAST_LAG, _MOST_LAG, _STEPS_A_LAG = 3, 25, 1000

# Each row's chains start from this many samples of the model, and at most this many of its modes.
# In a model of less than this cost, a mode gets several.
TYPICAL, _MOST_LANDMARKS, _CHEAP = 8, 28, 2**17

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


def _climbed(view: View, state: State, generator: torch.Generator | None) -> State:
    """Return chains at the peaks that the scouts of `ops._jumps` reach from these."""
    weights, units = view.for_jumps()
    even, scouts = state[: len(weights) + 1 : 2], None
    for _ in range(min(int(_CLIMBING / view.enumeration_cost), _MOST_CLIMBS)):
        one = [x[:1] for x in even]
        _, scouts = _jumps.jump(weights, units, even, one, scouts, 1, generator=generator)
    return tuple(x[:0] for x in state) if scouts is None else view.start_from_odd(scouts, generator)


def _population(
    view: View, rows: Tensor | None, lag: int, generator: torch.Generator | None
) -> tuple[grouping.Trace, Tensor, Tensor]:
    """Return what chains from everywhere did, what each counts for, and their merits."""
    conditional, trusted = view.given(), []
    if view.modes is not None:
        trusted.append(conditional.from_hidden(view.modes[:, None], generator))
    if rows is not None:
        order = uniform((len(rows),), rows.device, generator).argsort()[:_CHAINS]
        trusted.append(conditional.start(rows[order, None]))
    annealed = view.random_start(_CHAINS // 3 if trusted else _CHAINS, generator)
    annealed = conditional.start(annealed[0][:, None])
    path = conditional.path(conditional.statistics(annealed)[1].mean(0, keepdim=True))
    annealed, _ = path.anneal(annealed, annealing.schedule(30 * lag), generator)
    n_scouts = min(max(_EFFORT // conditional.cost, _CHAINS), _MOST_SCOUTS)
    scouts = view.sweep(view.scattered_start(n_scouts, generator), 8, generator)
    scouts = conditional.start(joined([scouts, _climbed(view, scouts, generator)])[0][:, None])
    trace = grouping.watch(conditional, joined([*trusted, annealed, scouts]), lag, generator)

    path = conditional.path(trace.moments.mean(2))
    merits = path.anneal(trace.state, annealing.schedule(_MERIT_STEPS), generator)[1]
    merits, n_trusted = (merits + path.base_log_z)[:, 0], sum(len(x[0]) for x in trusted) or _CHAINS
    kept = merits > (merits.max() - _HOPELESS).minimum(merits[:n_trusted].quantile(0.1))
    kept[:n_trusted] = True
    weights = (
        (merits - merits[:n_trusted].median()).exp().clamp(_LEAST_WEIGHT, 1) * _CHAINS / n_scouts
    )
    weights[:n_trusted] = 1
    return trace.take(kept), weights[kept], merits[kept]


def _lag(conditional: Conditional, n_steps: int) -> int:
    """Finer modes are safer, but only a cheap model can afford the trial that they need."""
    is_cheap = _EFFORT // conditional.cost >= _MANY
    return _LEAST_LAG if is_cheap else max(_LEAST_LAG, n_steps // _STEPS_A_LAG)


def _found(
    conditional: Conditional,
    trace: grouping.Trace,
    weights: Tensor,
    merits: Tensor | None,
    n_steps: int,
    most: int,
    generator: torch.Generator | None,
    effort: int = _EFFORT,
) -> Found:
    modes = grouping.group(trace, weights, merits)
    n_chains = effort // conditional.cost

    def tried(steps: int) -> pilot.Trial:
        return pilot.trial(conditional, modes, trace.state, steps, n_chains, most, generator)

    short, is_cheap = min(n_steps, _SHORT), n_chains >= _MANY
    trial = tried(short) if is_cheap else None
    if trial and trial.is_easy:
        n_steps //= n_steps // short
    elif not trial or n_steps // 8 > short:
        trial = tried(max(n_steps // 8, min(n_steps, _SHORT // 4)))
    plan, masses, _ = trial
    # The chains of a mode that has far more of them than of the probability count for less.
    surplus = (10 * masses / modes.sizes).gather(0, modes.of(trace.inputs[:, :, -1]))
    return Found(
        conditional, plan, trace.state, weights[:, None] * surplus.clamp(1e-30, 1), n_steps
    )


def of_model(
    view: View, rows: Tensor | None, n_steps: int, most: int, generator: torch.Generator | None
) -> Found:
    """Prepare to anneal for ``n_steps`` from at most ``most`` bases. Also search at ``rows``."""
    population = _population(view, rows, _lag(view.given(), n_steps), generator)
    return _found(view.given(), *population, n_steps, most, generator)


def landmarks(view: View, generator: torch.Generator | None) -> Tensor:
    """Return hidden states: some typical ones, and then the means in the likeliest modes.

    A model whose biases differ by row has been given those of the model without its shifts.
    """
    if view.is_shifted:
        assert view.modes is not None
        return view.modes
    trace, weights, merits = _population(view, None, _LEAST_LAG, generator)
    modes, hidden = grouping.group(trace, weights, merits), trace.hidden[:, 0].float()
    members = one_hot(modes.of(trace.inputs.movedim(2, 1))[..., 0], len(modes.sizes) - 1).float()
    means = torch.einsum("ntk,nth->kh", members, hidden) / members.sum((0, 1))[:, None]
    best = merits[:, None].where(members.any(1), -torch.inf).amax(0)
    means = means[best.argsort(descending=True)[:_MOST_LANDMARKS]]
    # A mode that chains soon leave would be lost with its only one.
    repeats = _MOST_LANDMARKS // len(means) if view.given().cost < _CHEAP else 1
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
    return _found(conditional, trace, weights, None, n_steps, most, generator, effort)
