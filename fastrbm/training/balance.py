"""After training on clustered data: one exact step in the hidden biases, for the modes' shares.

All the weights move the odds of two clusters together, so even the last and shortest steps leave
those odds to chance, in a wide model by hundreds of nats. Adding δ to the biases of the units h of
a jump multiplies p*(h) by exp(δ · h). The δ that gives h the means that it has on the data is a
step of EM, so it raises the likelihood, and finding it is a convex problem. The model's side is a
sum over states that are drawn as a jump's pool is, or where that is too noisy, over its samples.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Self, cast

import torch
from torch import Tensor

from fastrbm._arguments import uniform
from fastrbm._backends.jumps import Marginal
from fastrbm._ranks import ALONE, Ranks, seeded
from fastrbm.models.machine import BoltzmannMachine
from fastrbm.models.model import Model
from fastrbm.models.recurrent import Recurrent
from fastrbm.modes.grouping import hidden_of
from fastrbm.modes.pool import Pool, Proposal
from fastrbm.ops import _jumps
from fastrbm.stack.stack import Stack
from fastrbm.training import frame_balance, input_jumps, memory, tilts
from fastrbm.training.batches import Batches
from fastrbm.training.input_jumps import odd_units, with_even
from fastrbm.training.jumps import Jumpable
from fastrbm.views.protocol import State

# States are drawn around this many rows: first a few, to see if more are worth their cost. Data
# that shows no clusters, and a stream, get fewer.
_CENTRES, _FIRST_DRAWS, _DRAWS, _FEW_DRAWS = 1024, 256, 8192, 512

# The sums must be as good as those of this many independent samples, of the few and of them all.
_FIRST_SAMPLES, _SAMPLES = 5, 100

# Each direction of δ lets in noise. It has at most this many.
_DIRECTIONS = 64

# Samples of the model cost more, so they go with the length of the run, and have fewer directions.
# They take this many sweeps, which give them hidden layers.
_SAMPLES_A_STEP, _LEAST_SAMPLES, _MOST_SAMPLES, _SAMPLED_DIRECTIONS, _SWEEPS = 2, 1024, 4096, 16, 10

# A step can raise a mode that no state was drawn from. So the scouts climb this often under each
# δ, which is then found again, until it stays or has had this many rounds.
_CLIMBS, _ROUNDS = 8, 8

# A gain of fewer nats a row is left. It is that of a share that is about 0.015 off.
_LEAST_GAIN = 5e-4

# Work is divided so that its largest tensor has about this many elements.
_ELEMENTS = 2**20


Mean = Callable[[Callable[[Tensor], Tensor]], Tensor]


def after_run(model: Model | Recurrent, batches: Batches, n_steps: int, thorough: bool) -> None:
    """Balance the model on all the rows of a run. It is always ``thorough`` on clustered ones."""
    draws, n_samples, ranks = _FEW_DRAWS, 0, batches.ranks
    if thorough or batches.is_clustered:
        draws = _DRAWS
        if _SAMPLES_A_STEP * n_steps >= _LEAST_SAMPLES:
            n_samples = min(_SAMPLES_A_STEP * n_steps, _MOST_SAMPLES)
    if isinstance(model, Recurrent):
        frame_balance.balance(model, batches, draws // 4, is_clustered=draws == _DRAWS)
        return
    sample = batches.prepared(batches.pooled_sample[: min(_CENTRES, draws // 2)].to(batches.like))
    balance(model, sample, partial(_mean, batches), draws, n_samples, ranks)


def on_rows(model: Model, rows: Tensor) -> None:
    """Balance the model quickly, on these rows alone."""
    balance(model, rows[-_FEW_DRAWS // 2 :], lambda function: function(rows).mean(0), _FEW_DRAWS)


@torch.no_grad()
def rough_likelihood(machine: Model, rows: Tensor) -> float:
    """Return an RBM's mean log-likelihood of these rows, with Z summed over a small pool."""
    rows = machine.domain.typed(rows[: _FEW_DRAWS // 2], _biases(machine)[0])
    pool, _ = next(
        _pools(machine, [rows], _FEW_DRAWS, _size(machine), _CLIMBS, seeded(0, rows.device))
    )
    return -machine.free_energy(rows).mean().item() - pool.log_z


@torch.no_grad()
def balance(
    model: Model, sample: Tensor, mean: Mean, draws: int, n_samples: int = 0, ranks: Ranks = ALONE
) -> None:
    """Shift the biases of the odd layers or the spikes, if that is sure to raise the likelihood.

    ``mean`` gives that of a function over the data's rows, of which ``sample`` is some. Where the
    sum over ``draws`` states is too noisy, ``n_samples`` of the model take their place.
    """
    machine = model.machine
    if not all(x.requires_grad and x.is_leaf for x in _biases(machine)):
        return
    like, posterior, size = _biases(machine)[0], _posterior(machine), _size(machine)

    def even_layers(rows: Tensor) -> Any:
        return machine.data_state(model.reduce(machine.domain.typed(rows, like)).rows)[::2]

    def features(rows: Tensor) -> Tensor:
        return torch.cat([posterior(even_layers(x)) for x in rows.split(size)])

    def is_summable() -> bool:
        pool, _ = next(_pools(machine, rows, _FIRST_DRAWS, size, 0, generator))
        return pool.has(_FIRST_SAMPLES)

    def found() -> Tensor:
        shift = _summed_shift(machine, rows, target, draws, size, generator) if summable else None
        if shift is None and n_samples:
            shift = _sampled_shift(machine, rows, target, n_samples, generator)
        return torch.zeros_like(target) if shift is None else shift

    rows, generator = even_layers(sample), seeded(0, like.device)
    if (summable := ranks.first(is_summable)) or n_samples:
        target = mean(features).to(like.device)
        if target.isfinite().all():
            _add(machine, ranks.first(found))


def _biases(machine: Model) -> Sequence[Tensor]:
    if isinstance(machine, BoltzmannMachine):
        return machine.tensors().biases[1::2]
    return [cast(Tensor, machine.hidden_bias)]


def _size(machine: Model) -> int:
    return max(1, _ELEMENTS // cast(Jumpable, machine.view()).n_units)


def _add(machine: Model, shift: Tensor) -> None:
    biases = _biases(machine)
    for bias, part in zip(biases, shift.split([x.numel() for x in biases]), strict=True):
        bias += part.to(bias).view_as(bias)


def _law(machine: Model) -> Marginal:
    return _jumps.marginal(*cast(Jumpable, machine.view()).for_jumps())


def _posterior(machine: Model) -> Callable[[Sequence[Tensor]], Tensor]:
    """Return the function from the even layers to the float64 means of h."""
    if not isinstance(stack := machine.view(), Stack) or stack.has_marginal:
        return _law(machine).posterior
    sides = stack.sides()
    return lambda rows: torch.cat(sides.means(1, with_even(stack, rows))[1::2], 1).double()


def _pools(
    machine: Model,
    rows: Sequence[Tensor],
    draws: int,
    size: int,
    climbs: int,
    generator: torch.Generator,
) -> Iterator[tuple["_Pool", Tensor]]:
    """Yield a pool of the machine as it then stands, and the means of h that it was drawn around.

    Those are at the rows, and wherever the scouts have been after each so many ``climbs``.
    """
    centres, scouts = _posterior(machine)(rows), None
    few, chain = ([x[:n] for x in rows] for n in (size, 1))
    while (view := cast(Jumpable, machine.view())).has_marginal:
        law, (weights, units) = _law(machine), view.for_jumps()
        for _ in range(climbs):
            _, scouts = _jumps.jump(weights, units, few, chain, scouts, 1, generator=generator)
        centres = centres if scouts is None else torch.cat([centres, law.settled(scouts)])
        yield _Pool.drawn(Proposal(law, centres, size), draws, generator), centres
    while True:
        stack = cast(Stack, machine.view())
        for left in reversed(range(climbs)):
            found = with_even(stack, input_jumps.scouted(stack, scouts, generator))
            scouts = hidden_of(stack.draw(1, found, generator))
            rows = rows if left else cast(State, with_even(stack, rows, found[::2])[::2])
        around, parts = with_even(stack, rows), []
        # Even spacing gives each mode its share of the draws, without noise.
        offset = uniform((1,), centres.device, generator)
        for places in ((torch.arange(draws, device=offset.device) + offset) / draws).split(size):
            sources = with_even(stack, input_jumps.picked(around, places))
            state = stack.draw(1, sources, generator)
            parts.append((odd_units(stack, state), input_jumps.log_ratios(stack, state, around)))
        yield _Pool.of(*map(torch.cat, zip(*parts, strict=True))), _posterior(machine)(rows)


def _mean(batches: Batches, function: Callable[[Tensor], Tensor]) -> Tensor:
    """Return the weighted mean of a function over the rows of all ranks."""
    weights, done, sums = batches.source.weights, 0, torch.zeros((), device="cpu")
    for piece in batches.source.pieces():
        rows = batches.prepared(cast(Tensor, piece).to(batches.like.device))
        values = torch.nn.functional.pad(function(rows), (1, 0), value=1).cpu()
        if weights is not None:
            values *= weights[done : done + len(piece), None]
        sums, done = sums + values.sum(0), done + len(piece)
    sums = torch.stack(batches.ranks.gather(sums)).sum(0)
    return sums[1:] / sums[0]


def _summed_shift(
    machine: Model,
    rows: Sequence[Tensor],
    target: Tensor,
    draws: int,
    size: int,
    generator: torch.Generator,
) -> Tensor | None:
    """Return δ if fresh states confirm its gain, and None if they cannot tell."""
    trial, shift = copy.deepcopy(machine), torch.zeros_like(target)
    pools = _pools(trial, rows, draws, size, _CLIMBS, generator)
    for left in reversed(range(_ROUNDS)):
        pool, centres = next(pools)
        step = pool.solved(target, tilts.axes_of(centres)[:, -_DIRECTIONS:])
        gain, error = pool.gain(target, step)
        if not (left and gain > _LEAST_GAIN + error):
            break
        shift += step
        _add(trial, step)
    loss, error = pool.gain(target, -shift)
    return shift * (-loss > 2 * error) if pool.has(_SAMPLES) else None


def _sampled_shift(
    machine: Model, rows: Sequence[Tensor], target: Tensor, n: int, generator: torch.Generator
) -> Tensor | None:
    """Return δ from samples of the model, if they span the data and its gain is beyond chance."""
    trial, centres = copy.deepcopy(machine), _posterior(machine)(rows)
    memory.remember(trial, rows[0], ALONE)
    view, axes = trial.view(), tilts.axes_of(centres)[:, -_SAMPLED_DIRECTIONS:]
    state = view.sweep(view.start(trial.sample(n, generator=generator)), _SWEEPS, generator)
    hidden = odd_units(view, state) if isinstance(view, Stack) else state[1]
    pool = _Pool.of(hidden, target.new_zeros(n))
    shift = pool.solved(target, axes)
    gain, error = pool.gain(target, shift)
    return shift if gain > axes.shape[1] / n and error**2 < 1 / _SAMPLES else None


class _Pool(Pool):
    @classmethod
    def of(cls, states: Tensor, log_weights: Tensor) -> Self:
        """Return plain importance samples."""
        ones = torch.ones_like(log_weights)
        return cls(states.double(), log_weights.log_softmax(0), ones, ones.log(), 0.0)

    def gain(self, target: Tensor, shift: Tensor) -> tuple[float, float]:
        """Return EM's bound on what a shift adds to the log-likelihood, and its standard error."""
        logits = self.log_weights + self.states @ shift
        variance = (logits.softmax(0) - self.log_weights.exp()).square() @ self.misses
        return (target @ shift - logits.logsumexp(0)).item(), variance.sqrt().item()

    def solved(self, target: Tensor, axes: Tensor) -> Tensor:
        """Return the best shift along these columns."""
        one = target.new_ones(1)
        laws, points = self.log_weights[None], (self.states - target) @ axes
        return axes @ tilts.solved(laws, points, 0 * points[:1], one[None], one, 0 * one)[0]
