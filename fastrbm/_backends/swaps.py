"""Swaps between neighbouring rungs in plain torch. The first axis counts the rungs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastrbm._backends import philox

# A replica's heading: it has not yet been on the first rung, has been there since it was last on
# the last rung, or has gone on from there to the last rung.
UNMARKED, UP, DOWN = 0, 1, 2


def tried(pairs: Tensor, parity: Tensor) -> Tensor:
    """Mark the pairs whose turn it is, in a mask that broadcasts against ``(rungs - 1, ...)``."""
    lower = torch.arange(len(pairs), device=pairs.device)
    return ((lower + parity) % 2 == 0).view(-1, *[1] * (pairs.ndim - 1))


def partners(n_rungs: int, parity: Tensor) -> Tensor:
    """Return the rung that each is paired with, or its own if it sits out."""
    rung = torch.arange(n_rungs, device=parity.device)
    return (rung + 1 - 2 * ((rung + parity) % 2)).clamp(0, n_rungs - 1)


def decide(log_ratio: Tensor, parity: Tensor, key: Tensor, step: int, layer: int) -> Tensor:
    """Apply Metropolis's rule. A pair's word is that of unit 0 in its lower rung's row."""
    words = philox.words(key, step, layer, (*log_ratio.shape, 1))[..., 0]
    uniform = (words.double() + 0.5) * 2.0**-32
    return (uniform.log() < log_ratio) & tried(log_ratio, parity)


def exchange(tensors: Sequence[Tensor], swapped: Tensor) -> list[Tensor]:
    """Return ``(rungs, ..., *)`` tensors with the marked ``(rungs - 1, ...)`` pairs swapped."""
    still = swapped.new_zeros(1, *swapped.shape[1:])
    moves = torch.cat([swapped, still]).long() - torch.cat([still, swapped]).long()
    rows = torch.arange(moves.numel(), device=moves.device) + moves.flatten() * still.numel()
    return [x.flatten(0, moves.ndim - 1)[rows].view(x.shape) for x in tensors]


def count_round_trips(headings: Tensor) -> tuple[Tensor, Tensor]:
    """Mark the replicas at both ends, and say in which chains one has come back to the first."""
    first, last = headings[:1], headings[-1:]
    marked = [torch.full_like(first, UP), headings[1:-1], last.masked_fill(last == UP, DOWN)]
    return torch.cat(marked), first[0] == DOWN
