"""First and connected second moments of two sets, and how well they agree."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fastrbm import _data

_PIECE = 2**21
# Beyond this many pairs of values, a random choice of about as many is kept.
_MOST_KEPT = 2**18


class Agreement(NamedTuple):
    error: float
    correlation: float
    slope: float
    values: Tensor  # (2, kept): the samples', then the data's


class Weighted:
    """The moments of one set. Categories count as their one-hot code, which is never built."""

    def __init__(self, rows: Tensor, weight: Tensor | None, n_categories: int | None) -> None:
        weight = rows.new_ones(len(rows), dtype=torch.float64) if weight is None else weight
        pieces = _data.chunks(rows)
        self.pieces = [*zip(pieces, (weight / weight.sum()).split(len(pieces[0])), strict=True)]
        self.width, self.n_categories = rows.shape[1], n_categories
        if n_categories is None:
            # Measured from the first row, a constant column's mean is exact.
            origin = rows[0].double()
            self.mean = origin + sum(w @ (x.double() - origin) for x, w in self.pieces)
        else:
            self.mean = self._shares(((x.long(), w) for x, w in self.pieces), n_categories)

    def covariances(self, diagonal: bool) -> Iterator[Tensor]:
        """Give those of each column with the later ones, in order, a piece at a time."""
        return self._of_categories(q) if (q := self.n_categories) else self._of_numbers(diagonal)

    def _of_numbers(self, diagonal: bool) -> Iterator[Tensor]:
        height = max(1, _PIECE // self.width)
        for first in range(0, self.width, height):
            strip = self.mean.new_zeros(min(height, self.width - first), self.width - first)
            for rows, weight in self.pieces:
                centred = rows[:, first:].double() - self.mean[first:]
                strip.addmm_(centred[:, :height].T * weight, centred)
            yield strip[torch.ones_like(strip, dtype=torch.bool).triu(0 if diagonal else 1)]

    def _of_categories(self, q: int) -> Iterator[Tensor]:
        span = max(1, _PIECE // q**2)
        for site in range(self.width):
            for first in range(site + 1, self.width, span):
                later = slice(first, first + span)
                codes = ((q * x[:, site, None].long() + x[:, later], w) for x, w in self.pieces)
                product = self.mean[site, :, None] * self.mean[later, None]
                yield self._shares(codes, q * q).flatten() - product.flatten()

    @staticmethod
    def _shares(pieces: Iterable[tuple[Tensor, Tensor]], n_codes: int) -> Tensor:
        """Return the weight of each code in each column: ``(columns, n_codes)``."""
        parts = (
            w.new_zeros(x.shape[1], n_codes).scatter_add_(1, x.T, w.expand(x.shape[1], -1))
            for x, w in pieces
        )
        return sum(parts, next(parts))


def two_valued(rows: Tensor) -> bool:
    """Whether the rows are binary or spins, so that their means fix their variances."""
    values: set[float] = set()
    for chunk in _data.chunks(rows):
        low, high = (x := chunk.double()).aminmax()
        values |= {low.item(), high.item()}
        if len(values) > 2 or ((x != low) & (x != high)).any():
            return False
    return True


def agreement(ours: Iterable[Tensor], theirs: Iterable[Tensor], n_values: int) -> Agreement:
    """Compare two long vectors that come in like pieces."""
    generator, kept = torch.Generator().manual_seed(0), []
    total, origin = torch.zeros(2, dtype=torch.float64, device="cpu"), None
    products, squared_error = total.new_zeros(2, 2), 0.0
    for pair in map(torch.stack, zip(ours, theirs, strict=True)):
        if not (n := pair.shape[1]):
            continue
        origin = pair[:, :1].clone() if origin is None else origin
        shifted = pair - origin
        total, products = total + shifted.sum(1), products + shifted @ shifted.T
        squared_error += (pair[0] - pair[1]).square().sum().item()
        if n_values > _MOST_KEPT:
            pair = pair[:, torch.rand(n, generator=generator, device="cpu") < _MOST_KEPT / n_values]
        kept.append(pair)
    if not kept:
        return Agreement(math.nan, math.nan, math.nan, total.new_zeros(2, 0))
    (own, shared), (_, other) = products - total.outer(total) / n_values
    correlation, slope = (shared / (own * other).sqrt()).clamp(-1, 1), shared / other
    error = math.sqrt(squared_error / n_values)
    return Agreement(error, correlation.item(), slope.item(), torch.cat(kept, 1))
