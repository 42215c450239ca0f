"""The mean field over a stack's hidden layers, and the bound on the free energy that it gives.

Means have a value for each unit, so a categorical layer's are flat.
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fastrbm import ops
from fastrbm._arguments import uniform
from fastrbm._backends import formulas
from fastrbm._backends.gathering import gather_held
from fastrbm._torch import is_transformed
from fastrbm.ops._checks import cast
from fastrbm.stack.sides import Sides
from fastrbm.units.linear import Linear
from fastrbm.units.states import by_site, categories_of, further, scaled, unit_mask
from fastrbm.units.unit import Unit
from fastrbm.views.protocol import State

if TYPE_CHECKING:
    from fastrbm.stack.stack import Stack

MEAN_FIELD_STEPS = 25


def posterior(stack: "Stack", visible: Tensor, steps: int = MEAN_FIELD_STEPS) -> State:
    """Return the visibles and the mean field over them, which is exact for one hidden layer.

    If a gradient is wanted, the sweeps run in plain torch, which records them.
    """
    lowest, first, *upper = stack.units()
    field = formulas.sent(lowest, visible, stack.weights[0])
    if not upper:
        return visible, first.mean(scaled(first, field))
    # The visibles' input is the same in every sweep, so a shorter stack takes it as a bias.
    weights, field = stack.weights[1:], cast(field, stack.weights[0].dtype)
    means = _bottom_up(Sides(weights, [first, *upper]), field)
    if means[-1].requires_grad or is_transformed():
        units = [further(first, field), *upper]
        return visible, *formulas.mean_field(means, weights, units, [None] * len(units), steps)
    # The op refuses NaN, which a row of features passes on as an RBM's does.
    bad = means[0].isnan().any(-1, keepdim=True)
    units = [further(first, field.masked_fill(bad, 0)), *upper]
    try:
        means = _relaxed([x.masked_fill(bad, 0) for x in means], weights, units, steps)
        return visible, *(x.masked_fill(bad, math.nan) for x in means)
    except ValueError as error:
        refusal = error
    # The shorter stack numbers its parameters from the first hidden layer. Ask the whole one.
    ops.mean_field(stack.blank(1), stack.weights, stack.layers, steps=1)
    raise refusal


def _bottom_up(sides: Sides, field: Tensor) -> list[Tensor]:
    """Set each layer in turn, while those above it are undecided.

    Such a start stays the same if a bit's 0 and 1 are swapped.
    """
    means: list[Tensor] = []
    for i, layer in enumerate(sides.units):
        if i:
            field = formulas.sent(sides.units[i - 1], means[-1], sides.weights[i - 1])
        if i < len(sides.weights):
            field = field + formulas.sent(
                sides.units[i + 1], sides.undecided(i + 1), sides.weights[i].T
            )
        means.append(cast(layer.mean(scaled(layer, field)), sides.weights[0].dtype))
    return means


def _relaxed(
    means: Sequence[Tensor],
    weights: Sequence[Tensor],
    layers: Sequence[Unit],
    steps: int,
    clamp: Sequence[Tensor | None] | None = None,
) -> list[Tensor]:
    result = ops.mean_field(
        [*map(by_site, layers, means)], weights, layers, steps=steps, clamp=clamp
    )
    return [
        x.flatten(-2) if categories_of(y) > 1 else x for x, y in zip(result, layers, strict=True)
    ]


@torch.no_grad()
def completion(stack: "Stack", visible: Tensor, observed: Tensor, steps: int) -> State:
    """Return the mean field over the hidden units and the visibles that are not observed."""
    like, clamp, sides = stack.weights[0], [observed, *[None] * len(stack.weights)], stack.sides()
    lowest, first, *upper = sides.units
    prior = lowest.mean(sides.input(0, [None, sides.undecided(1)]))
    if not stack.domain.categories:
        start = posterior(stack, torch.where(observed, visible.to(like.dtype), prior), 0)
        start = tuple(x.to(start[0].dtype) for x in start)
        return tuple(_relaxed(start, stack.weights, stack.layers, steps, clamp))
    # Known sites gather their rows into the first hidden layer, and then send nothing.
    observed = observed.expand(visible.shape)
    layers = [lowest, further(first, gather_held(visible, observed, like).to(like.dtype)), *upper]
    known = observed.repeat_interleave(stack.domain.categories, -1)
    start = posterior(stack.unchecked(stack.weights, layers), torch.where(known, 0, prior), 0)
    free, *means = _relaxed([x.to(prior.dtype) for x in start], stack.weights, layers, steps, clamp)
    return torch.where(known, stack.domain.units(visible, free.dtype), free), *means


def bound(stack: "Stack", means: State, observed: Tensor | None = None) -> Tensor:
    """Return the variational free energy: the mean energy less the entropy.

    Without ``observed``, all the visibles are. The mean energy of a kind that is not `Linear` is
    not its energy at the mean. Such a layer takes one more update, to the distribution given an
    input I, whose mean energy less its entropy is ``I mean(I) - log_partition(I)``.
    """
    sides, state, layers = stack.sides(), list(means), list(stack.layers)
    terms = []
    for i in range(observed is None, len(layers)):
        layer, held = sides.units[i], None if i else unit_mask(sides.units[0], observed)
        if isinstance(layer, Linear):
            wide = state[i].to(torch.promote_types(state[i].dtype, torch.float32))
            terms.append(formulas.unless_held(held, wide.new_zeros(()), -layer.entropy(wide)))
            continue
        input, given = sides.input(i, state), state[i]
        free, layers[i] = layer.mean(input), ops.Bernoulli(0.0, scale=layers[i].scale)
        own = input * free - layer.log_partition(input)
        terms.append(own if held is None else layer.energy(given).where(held, own))
        state[i] = formulas.unless_held(held, given, free)
    energy = ops.energy([*map(by_site, layers, state)], stack.weights, layers)
    return sum((x.sum(-1, dtype=energy.dtype) for x in terms), energy)


def drawn_even(stack: "Stack", means: State, generator: torch.Generator | None) -> State:
    """Return the mean field as a sweep takes it. Even layers that are not binary are drawn."""
    state = list(means)
    for i in range(2, len(state), 2):
        if not isinstance(stack.layers[i], ops.Bernoulli | ops.Spin):
            sides, shape = stack.sides(), (*state[i].shape[:-1], stack.widths[i])
            numbers = uniform(shape, state[i].device, generator).clamp(2**-24, 1 - 2**-24)
            input = sides.input(i, means)
            state[i] = stack.typed(sides.units[i].sample(input, numbers.to(input)), i)
    return tuple(state)
