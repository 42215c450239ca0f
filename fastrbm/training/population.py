"""Keeping persistent chains in step with a model whose modes they cannot move between.

Plain PCD fails on clustered data. Its chains stay in the clusters where they are, so the gradient
keeps pushing the clusters' probabilities apart and never sees the result. Here each chain carries
an importance weight that follows every change of the parameters, as in sequential Monte Carlo
(Carbone, Hua, Coste and Vanden-Eijnden, 2023), and that closes the loop.
"""

from typing import cast

import torch
from torch import Tensor

from fastrbm.ops._random import resolve_key
from fastrbm.ops._training import resample
from fastrbm.views.protocol import Partial, State


def follow(
    chains: State,
    weighing: tuple[Tensor, Tensor],
    now: Tensor,
    data: Partial,
    generator: torch.Generator | None,
) -> tuple[State, Tensor, Tensor]:
    """Return the chains, their log-weights and the loss's shares, for the free energies ``now``.

    ``weighing`` is the last log-weights and free energies, and ``data`` is the batch, with a deep
    model's mean field over it. Only the layers that a sweep starts from are moved.
    """
    moved, key, rows = list(chains), resolve_key(now, generator, None), cast(State, data)
    given = weighing[0].to(now), weighing[1].to(now), now, rows[0].shape[0]
    log_weights, sources, shares = resample(*given, key)
    for i in range(0, len(rows), 2):
        moved[i] = torch.cat([rows[i].to(chains[i]), chains[i]]).index_select(0, sources)
    return tuple(moved), log_weights, shares
