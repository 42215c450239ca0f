"""Fields and energies in plain torch, without checks."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastrbm._backends.gathering import Gather, gather_held, gather_rows
from fastrbm.units.categorical import Categorical
from fastrbm.units.states import as_means, scaled, times, unit_mask
from fastrbm.units.unit import Unit


def sent(layer: Unit, x: Tensor, weight: Tensor, gather: Gather = gather_rows) -> Tensor:
    """Return what a layer sends through weights that have a row for each of its units."""
    if isinstance(layer, Categorical) and not x.is_floating_point():
        return gather(x, weight)
    return scaled(layer, x) @ weight


def field(
    index: int,
    state: Sequence[Tensor],
    weights: Sequence[Tensor],
    layers: Sequence[Unit],
) -> Tensor:
    """Return the weighted sum over a layer's neighbours."""
    sums = []
    if index > 0:
        sums.append(sent(layers[index - 1], state[index - 1], weights[index - 1]))
    if index < len(weights):
        sums.append(sent(layers[index + 1], state[index + 1], weights[index].T))
    return sum(sums[1:], sums[0])


def unless_held(held: Tensor | None, kept: Tensor, otherwise: Tensor) -> Tensor:
    return otherwise if held is None else torch.where(held, kept, otherwise)


def mean_field(
    state: Sequence[Tensor],
    weights: Sequence[Tensor],
    layers: Sequence[Unit],
    clamp: Sequence[Tensor | None],
    steps: int,
) -> list[Tensor]:
    """Sites may start as indices. Those that are held then gather their rows once."""
    means, given = list(state), list(map(as_means, layers, state))
    masks = list(map(unit_mask, layers, clamp))
    settled: list[Tensor | float] = [0.0] * len(means)
    for step in range(steps):
        for i in (*range(1, len(means), 2), *range(0, len(means), 2)):
            input = scaled(layers[i], field(i, means, weights, layers) + settled[i])
            free, held = layers[i].mean(input), clamp[i]
            if held is None or state[i].is_floating_point():
                means[i] = unless_held(masks[i], given[i], free)
                continue
            means[i] = unless_held(masks[i], free.new_zeros(()), free)
            for j in (i - 1, i + 1) if step == 0 else ():
                if 0 <= j < len(means):
                    weight = weights[i] if j > i else weights[j].T
                    settled[j] = settled[j] + gather_held(state[i], held, weight)
    return list(map(unless_held, masks, given, means))


def energy(
    state: Sequence[Tensor],
    weights: Sequence[Tensor],
    layers: Sequence[Unit],
    gather: Gather = gather_rows,
) -> Tensor:
    terms = [layer.energy(x).sum(-1) for layer, x in zip(layers, state, strict=True)]
    for i, weight in enumerate(weights):
        upper, below = layers[i + 1], sent(layers[i], state[i], weight, gather)
        terms.append(-times(upper, below, scaled(upper, state[i + 1])).sum(-1))
    return sum(terms[1:], terms[0])


def hidden_input(
    visible: Tensor, weight: Tensor, layers: Sequence[Unit], gather: Gather = gather_rows
) -> Tensor:
    return scaled(layers[1], sent(layers[0], visible, weight, gather))


def free_energy(visible: Tensor, input: Tensor, layers: Sequence[Unit]) -> Tensor:
    return layers[0].energy(visible).sum(-1) - layers[1].log_partition(input).sum(-1)
