"""Distances between rows, a tile at a time."""

import numpy as np
import torch
from torch import Tensor

# Three tiles of bytes this large stay in L2, and a row of one is long enough for NumPy's loops.
TILE_ROWS, TILE_COLUMNS = 32, 8192


def mismatches(first: Tensor, second: Tensor) -> Tensor:
    """Count the sites that differ: ``(sites, m), (sites, n) -> (m, n)``.

    The cost does not grow with the number of categories, as that of a one-hot product would.
    """
    left, right = first.numpy(), second.numpy()
    total = np.zeros((left.shape[1], right.shape[1]), np.int32)
    differs, part = np.empty(total.shape, bool), np.empty(total.shape, np.uint8)
    for start in range(0, len(left), 255):  # A byte counts no further.
        part[:] = 0
        for a, b in zip(left[start : start + 255], right[start : start + 255], strict=True):
            np.not_equal(a[:, None], b, out=differs)
            part += differs.view(np.uint8)
        total += part
    return torch.from_numpy(total)


def squared(first: Tensor, second: Tensor) -> Tensor:
    """Return squared Euclidean distances: ``(m, columns), (n, columns) -> (m, n)``."""
    lengths = first.square().sum(1, keepdim=True) + second.square().sum(1)
    return lengths.addmm_(first, second.T, alpha=-2)
