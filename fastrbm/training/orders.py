"""Shuffling any number of rows in bounded memory."""

import math

import numpy as np
import torch
from torch import Tensor

# Up to this many rows, an order is a table. Beyond, it is the keys of a Feistel network.
_TABLED, _ROUNDS = 2**16, 6


def draw(n: int, generator: torch.Generator) -> Tensor:
    if n <= _TABLED:
        return torch.randperm(n, generator=generator, device=generator.device).cpu()
    return torch.randint(2**62, (_ROUNDS,), generator=generator, device=generator.device).cpu()


def look_up(order: Tensor, n: int, places: range) -> Tensor:
    """Return the entries at these places of a permutation of ``range(n)``."""
    if len(order) == n:
        return order[places.start : places.stop : places.step]
    side, keys = np.uint64(math.isqrt(n - 1) + 1), order.numpy().astype(np.uint64)
    values = np.arange(places.start, places.stop, places.step, dtype=np.uint64)
    # The network permutes a square. Applied again, it leads a value beyond n back within it.
    pending = np.ones(len(values), dtype=bool)
    while pending.any():
        left, right = np.divmod(values[pending], side)
        for key in keys:
            left, right = right, (left + mixed(right + key) % side) % side
        values[pending] = left * side + right
        pending = values >= n
    return torch.from_numpy(values.astype(np.int64))


def mixed(x: np.ndarray) -> np.ndarray:
    """Return a hash of each unsigned 64-bit integer."""
    for _ in range(2):
        x = x * np.uint64(0x9E3779B97F4A7C15)  # 2⁶⁴ over the golden ratio
        x ^= x >> np.uint64(32)
    return x
