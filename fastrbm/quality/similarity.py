"""Weights that make a family of near copies count as one sequence."""

import math
from typing import Any

import torch
from torch import Tensor

from fastrbm._arguments import amount
from fastrbm.quality import distances, sets


def similarity_weights(sequences: Any, *, identity: float = 0.8) -> Tensor:
    """Return one over the number of rows, itself included, that each row resembles.

    Their sum is the effective number of sequences. The time grows as the square of the distinct
    rows. The result is in float64 on the CPU, and suits the ``sample_weight`` of `fit`.

    Args:
        sequences: ``(rows, sites)`` of categories, bits or spins. A gap counts as any other value.
        identity: The least share of the sites at which two rows must agree.

    Example:
        >>> similarity_weights([[0, 1, 2, 3, 4], [0, 1, 2, 3, 0], [4, 3, 2, 1, 0]]).tolist()
        [0.5, 0.5, 1.0]
    """
    if amount("identity", identity) > 1:
        raise ValueError(f"identity must be a share from 0 to 1, such as 0.8, not {identity}.")
    values, codes = sets.matrix("sequences", sequences, None).unique(return_inverse=True)
    if values.is_floating_point() and (values != values.round()).any():
        raise ValueError(
            "Only sequences of whole numbers can be weighted by similarity, but these hold "
            f"{values[values != values.round()][0].item()}."
        )
    codes = codes.to(torch.uint8 if len(values) <= 256 else torch.int32)
    rows, places, copies = codes.unique(dim=0, return_inverse=True, return_counts=True)
    most = math.floor((1 - identity) * rows.shape[1] + 1e-9)
    sites: Tensor = rows.T.contiguous()
    copies = copies.double()

    def near(some: slice, others: slice) -> Tensor:
        return distances.mismatches(sites[:, some], sites[:, others]).le(most).double()

    counts = torch.zeros_like(copies)
    for first in range(0, len(rows), distances.TILE_ROWS):
        own = slice(first, first + distances.TILE_ROWS)
        counts[own] += near(own, own) @ copies[own]
        for start in range(own.stop, len(rows), distances.TILE_COLUMNS):
            later = slice(start, start + distances.TILE_COLUMNS)
            tile = near(own, later)
            counts[own] += tile @ copies[later]
            counts[later] += copies[own] @ tile
    weights: Tensor = counts.reciprocal()[places]
    return weights
