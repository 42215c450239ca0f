"""Whether a row's nearest neighbour tells which set it is from."""

import math
from collections.abc import Callable, Iterator
from hashlib import blake2b

import torch
from torch import Tensor

from fastrbm import _data
from fastrbm.quality import distances, sets

_MOST_ROUNDS = 10
_TILE = 1024
# Distances that differ by less than this share of the rows' squared lengths differ by rounding.
_ROUNDING = 1e-13


def accuracies(
    samples: Tensor,
    data: Tensor,
    weight: Tensor | None,
    categorical: bool,
    generator: torch.Generator | None,
) -> tuple[float, float, int]:
    """Return the samples' half of the accuracy, the data's, and the rows of each in a round."""
    expected = min(len(samples), len(data) if weight is None else weight.sum().item())
    n_rounds = min(_MOST_ROUNDS, math.ceil(max(len(samples), len(data)) / expected - 0.5))
    hits, sizes = torch.zeros(2, dtype=torch.float64, device="cpu"), []
    for _ in range(n_rounds):
        ours = sets.shuffled(len(samples), None, generator)
        theirs = sets.shuffled(len(data), weight, generator)
        if (n := min(len(ours), len(theirs))) > 1:
            pooled = torch.cat([samples[ours[:n]], data[theirs[:n]]])
            hits += _own_shares(pooled, categorical).view(2, n).sum(1)
            sizes.append(n)
    if not sizes:
        return math.nan, math.nan, 0
    of_samples, of_data = (hits / sum(sizes)).tolist()
    return of_samples, of_data, round(sum(sizes) / len(sizes))


def _own_shares(pooled: Tensor, categorical: bool) -> Tensor:
    """Return the share of each row's nearest neighbours that lie in its own half of ``pooled``."""
    n = len(pooled) // 2
    strip, height = (_categorical if categorical else _real)(pooled)
    shares = []
    for start in range(0, 2 * n, height):
        gaps, slack = strip(slice(start, start + height))
        rows = torch.arange(len(gaps), device="cpu")
        halves, index = gaps.view(-1, 2, n), start + rows
        # A row leaves out one of the other set too, so that it has n - 1 candidates in each.
        halves[rows, :, index % n] = math.inf
        nearest = gaps.amin(1, keepdim=True)
        ties = (gaps <= nearest + slack + _ROUNDING * nearest.abs()).view(-1, 2, n).sum(2).double()
        shares.append(ties[rows, index // n] / ties.sum(1))
    return torch.cat(shares)


_Strip = Callable[[slice], tuple[Tensor, Tensor | float]]


def _categorical(pooled: Tensor) -> tuple[_Strip, int]:
    sites = pooled.T.contiguous()
    tiles = sites.split(distances.TILE_COLUMNS, 1)

    def strip(rows: slice) -> tuple[Tensor, float]:
        return torch.cat([distances.mismatches(sites[:, rows], x) for x in tiles], 1).float(), 0.0

    return strip, distances.TILE_ROWS


def _real(pooled: Tensor) -> tuple[_Strip, int]:
    # Far from zero, the expanded square would lose the distances to cancellation.
    origin = pooled[:_TILE].double().median(0).values

    def strip(rows: slice) -> tuple[Tensor, Tensor]:
        own = pooled[rows].double() - origin
        gaps = [distances.squared(own, x.double() - origin) for x in pooled.split(_TILE)]
        return torch.cat(gaps, 1), _ROUNDING * own.square().sum(1, keepdim=True)

    return strip, max(1, min(_TILE, 2**23 // len(pooled)))


def copies(samples: Tensor, data: Tensor) -> float:
    """Return the share of the samples that equal a row of the data."""
    # A float32 copy of a float64 row is a copy.
    dtypes = [x.dtype for x in (samples, data) if x.is_floating_point()] or [torch.float64]
    dtype = min(dtypes, key=lambda x: x.itemsize)
    known = set(_digests(data, dtype))
    return sum(digest in known for digest in _digests(samples, dtype)) / len(samples)


def _digests(rows: Tensor, dtype: torch.dtype) -> Iterator[bytes]:
    for chunk in _data.chunks(rows):
        for row in (chunk.to(dtype).double() + 0.0).numpy():  # This turns -0.0 into 0.0.
            yield blake2b(row.tobytes(), digest_size=16).digest()
