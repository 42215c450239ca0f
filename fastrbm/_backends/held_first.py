"""Reordering a layer's units so that those which every row holds come first.

The CPU kernel for mean field sums over whole leading tiles of held units once, and never into
them. A mask such as the left half of each line of an image has no such tile until it is sorted.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from fastrbm._backends.problem import Problem

_TILE = 64


def _order(held: Tensor | None, size: int) -> Tensor | None:
    """Return the new order of the units, or None if it would put no further tile first."""
    if held is None or size <= _TILE or held.shape[-1:] != (size,):
        return None
    always = held.reshape(-1, size).all(0)
    # The sort is stable, so it keeps the categories of a site together.
    count = int(always.sum()) // _TILE * _TILE
    return None if always[:count].all() else torch.argsort(~always, stable=True)


def _taken(x: Tensor, order: Tensor) -> Tensor:
    return x.index_select(-1, order) if x.shape[-1:] == order.shape else x


def held_first(problem: Problem) -> tuple[Problem, list[Tensor | None]]:
    """Return the same problem with its units reordered, and each layer's order or None."""
    orders = list(map(_order, problem.clamp, problem.sizes()))
    for i, order in enumerate(orders):
        if order is None:
            continue
        state, clamp = list(problem.state), list(problem.clamp)
        layers, weights = list(problem.layers), list(problem.weights)
        for group in (state, clamp):
            x = group[i]
            group[i] = None if x is None else _taken(x, order)
        layers[i] = layers[i].map(partial(_taken, order=order))
        if i > 0:
            weights[i - 1] = weights[i - 1].index_select(1, order)
        if i < len(weights):
            weights[i] = weights[i].index_select(0, order)
        problem = replace(problem, state=state, clamp=clamp, layers=layers, weights=weights)
    return problem, orders


def restored(state: Sequence[Tensor], orders: Sequence[Tensor | None]) -> list[Tensor]:
    """Put the units of each layer back in the caller's order."""
    return [
        x if order is None else torch.empty_like(x).index_copy_(-1, order, x)
        for x, order in zip(state, orders, strict=True)
    ]
