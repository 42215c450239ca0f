"""Jumps between modes for a stack of any kinds of units, by the method of `_backends.jumps`.

Each component of the proposal q is the distribution of the odd layers h, given the input I from a
row of the data or from a scout. So the units' own energies cancel from p*(h) / q(h), which leaves
the even layers' log-partition, less the log of the mean of exp(I · h - log_partition(I)).
"""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from fastrbm._arguments import uniform
from fastrbm._backends.jumps import RESTART_RATE, SCOUTS, picks_among
from fastrbm.modes.grouping import hidden_of
from fastrbm.stack.scouts import scattered_values
from fastrbm.stack.stack import Stack
from fastrbm.units.states import as_means
from fastrbm.views.protocol import Partial, State


def with_even(stack: Stack, *parts: Sequence[Tensor | None]) -> Partial:
    """Return a state with the rows of all these even layers, and no odd ones."""
    state: list[Tensor | None] = [None] * len(stack.layers)
    for i, rows in enumerate(zip(*parts, strict=True)):
        state[2 * i] = torch.cat([stack.typed(cast(Tensor, x), 2 * i) for x in rows])
    return state


def odd_units(stack: Stack, state: Partial) -> Tensor:
    """Return the odd layers side by side, with a value for each unit."""
    return torch.cat([*map(as_means, stack.units()[1::2], cast(State, state[1::2]))], -1)


def picked(centres: Partial, places: Tensor) -> list[Tensor]:
    """Return the rows of the even layers at these places, which run from 0 to 1."""
    even = cast(State, centres[::2])
    return [x.index_select(0, (places * len(x)).long()) for x in even]


def log_ratios(stack: Stack, state: State, centres: Partial) -> Tensor:
    """Return ``log p*(h) - log q(h)`` in float64, up to a constant."""
    sides = stack.sides()
    inputs = torch.cat([*sides.inputs(1, centres).values()], 1)
    # The odd layers' log-partition is the centres' own energy less their free energy.
    own = (x.energy(y).sum(1) for x, y in zip(sides.units, centres, strict=True) if y is not None)
    logits = odd_units(stack, state) @ inputs.T + (stack.state_energy(centres) - sum(own))
    even = sum(sides.units[i].log_partition(x).sum(1) for i, x in sides.inputs(0, state).items())
    return (even - logits.logsumexp(1)).double()


def scouted(stack: Stack, scouts: Tensor | None, generator: torch.Generator | None) -> State:
    """Return the even layers that the scouts lead to, after some of those have started again."""
    fresh = scattered_values(stack.sides(), SCOUTS, generator)
    if scouts is not None:
        chances = uniform((SCOUTS, 1), fresh.device, generator)
        fresh = fresh.where(chances < 2 * RESTART_RATE, scouts.to(fresh))
    return stack.start_from_odd(fresh, generator)[::2]


def jump(
    stack: Stack,
    chains: State,
    data: Partial,
    scouts: Tensor | None,
    pool: int,
    generator: torch.Generator | None,
) -> tuple[Tensor, Tensor]:
    """Return the chains' odd layers side by side, and those of the scouts, which make one sweep."""
    found = scouted(stack, scouts, generator)
    centres = with_even(stack, data[::2], found)
    numbers = uniform((pool + len(chains[0]),), found[0].device, generator)
    sources = with_even(stack, picked(centres, numbers[:pool]), chains[::2], found)
    state = stack.draw(1, sources, generator)
    ratios, hidden = log_ratios(stack, state, centres)[:-SCOUTS], hidden_of(state)
    picks = picks_among(ratios[None, :pool], ratios[pool:], numbers[pool:])
    return hidden.index_select(0, picks), hidden[-SCOUTS:]
