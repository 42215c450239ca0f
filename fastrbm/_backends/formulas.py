"""Fields and energies in plain torch, without checks."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from fastrbm._backends.units import Units, scaled


def field(
    index: int, state: Sequence[Tensor], weights: Sequence[Tensor], layers: Sequence[Units]
) -> Tensor:
    """Return the weighted sum over a layer's neighbours."""
    sums = []
    if index > 0:
        sums.append(scaled(layers[index - 1], state[index - 1]) @ weights[index - 1])
    if index < len(weights):
        sums.append(scaled(layers[index + 1], state[index + 1]) @ weights[index].T)
    return sum(sums[1:], sums[0])


def unless_held(held: Tensor | None, kept: Tensor, otherwise: Tensor) -> Tensor:
    return otherwise if held is None else torch.where(held, kept, otherwise)


def mean_field(
    state: Sequence[Tensor],
    weights: Sequence[Tensor],
    layers: Sequence[Units],
    clamp: Sequence[Tensor | None],
    steps: int,
) -> list[Tensor]:
    means = list(state)
    for _ in range(steps):
        for i in (*range(1, len(means), 2), *range(0, len(means), 2)):
            tilt = scaled(layers[i], field(i, means, weights, layers))
            means[i] = unless_held(clamp[i], means[i], layers[i].expectation(tilt))
    return means


def energy(state: Sequence[Tensor], weights: Sequence[Tensor], layers: Sequence[Units]) -> Tensor:
    terms = [layer.potential(x).sum(-1) for layer, x in zip(layers, state, strict=True)]
    for (lower, upper), weight in zip(pairwise(map(scaled, layers, state)), weights, strict=True):
        terms.append(-((lower @ weight) * upper).sum(-1))
    return sum(terms[1:], terms[0])


def hidden_tilt(visible: Tensor, weight: Tensor, layers: Sequence[Units]) -> Tensor:
    return scaled(layers[1], scaled(layers[0], visible) @ weight)


def free_energy(visible: Tensor, tilt: Tensor, layers: Sequence[Units]) -> Tensor:
    return layers[0].potential(visible).sum(-1) - layers[1].log_partition(tilt).sum(-1)
