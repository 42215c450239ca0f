"""One pass over the data that checks it and describes it, in bounded memory."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fastrbm import _data
from fastrbm._data import NO_MOMENTS, Moments
from fastrbm._domains import Domain
from fastrbm.training import orders
from fastrbm.training.items import Items
from fastrbm.training.sources import Source

# The sample has about this many values, within these numbers of rows.
_SAMPLED_VALUES, _LEAST_SAMPLED, _MOST_SAMPLED = 2**21, 512, 4096


@dataclass
class Survey:
    n_items: int = 0
    n_rows: int = 0  # Of sequences, the frames
    weight: float = 0.0  # Of all the items
    moments: Moments = NO_MOMENTS
    dtype: torch.dtype = torch.float32
    probabilities: bool = False  # Whether binary visibles get values other than 0 and 1
    sketch: Tensor | float = 0.0  # The weighted sum of the rows, each with a sign set by its place

    def merged(self, other: "Survey") -> "Survey":
        return Survey(
            self.n_items + other.n_items,
            self.n_rows + other.n_rows,
            self.weight + other.weight,
            self.moments.merged(other.moments),
            other.dtype,
            self.probabilities or other.probabilities,
            self.sketch + other.sketch,
        )

    def fingerprint(self) -> Tensor:
        """Moments alone would be the same for all standardised data."""
        weight, mean, variance = self.moments
        sketch = torch.as_tensor(self.sketch) * self.n_rows**0.5 / weight
        return fingerprint(mean, variance.sqrt(), sketch, dtype=self.dtype)


def fingerprint(mean: Tensor, spread: Tensor, *more: Tensor, dtype: torch.dtype) -> Tensor:
    """Stack these under what the rounding of another processor may change in each column."""
    rounding = 1e-6 if dtype == torch.float32 else 1e-12
    return torch.stack([1e-5 * spread + rounding * mean.abs(), mean, spread, *more]).cpu()


def are_alike(first: Tensor, second: Tensor) -> bool:
    """Whether two fingerprints may be of the same rows."""
    return bool(((first - second).abs() <= first[0]).all())


def are_shared(surveys: list[Survey]) -> bool:
    """Whether the ranks all hold the same data, and not a shard each."""
    first, mark = surveys[0], surveys[0].fingerprint()
    return all(x.n_items == first.n_items and are_alike(mark, x.fingerprint()) for x in surveys[1:])


def pooled(surveys: list[Survey]) -> Survey:
    """Describe the ranks' data as a whole."""
    return surveys[0] if are_shared(surveys) else functools.reduce(Survey.merged, surveys)


def sample_size(source: Source) -> int:
    return min(_MOST_SAMPLED, max(_LEAST_SAMPLED, _SAMPLED_VALUES // source.n_columns))


def survey(source: Source, dtype: torch.dtype, domain: Domain) -> tuple[Survey, Tensor]:
    """Return the description, on the CPU, and a random sample of the rows."""
    size = sample_size(source)
    result, generator = Survey(), torch.Generator().manual_seed(0)
    sample = torch.empty(0, source.n_columns, dtype=dtype, device="cpu")
    keys, binary = sample.new_empty(0, dtype=torch.float64), domain.kind == "binary"
    for piece in source.pieces():
        first, rows = result.n_items, _rows(piece)
        lows, highs = zip(*_bounds(source, piece, dtype, first), strict=True)
        if binary and (min(lows) < 0 or max(highs) > 1):
            _data.refuse_range(source.name, filter(len, map(_rows, source.pieces())))
        domain.check_members(source.name, rows, first)
        weights = torch.ones(len(piece), dtype=torch.float64, device="cpu")
        if source.weights is not None:
            weights = source.weights[first : first + len(piece)]
        total = weights.sum().item()
        if source.sequential:
            weights = weights.repeat_interleave(weights.new_tensor([*map(len, piece)]).long())
        weight, mean, variance = domain.moments(rows, weights)
        between = binary and bool(((rows != 0) & (rows != 1)).any())
        moments = Moments(weight, mean.cpu(), variance.cpu())
        places = np.arange(result.n_rows, result.n_rows + len(rows), dtype=np.uint64)
        signs = torch.from_numpy(np.sign(orders.mixed(places + 1).view(np.int64)))
        sketch = domain.total(rows.cpu(), signs * weights)
        part = Survey(len(piece), len(rows), total, moments, rows.dtype, between, sketch)
        result = result.merged(part)

        # The rows with the least of these keys are a sample in proportion to weight.
        own = torch.empty_like(weights).exponential_(generator=generator) / weights
        wanted = own < (keys[-1] if len(keys) == size else torch.inf)
        keys, order = torch.cat([keys, own[wanted]]).sort()
        sample = torch.cat([sample, rows.to(sample)[wanted]])[order[:size]]
        keys = keys[:size]
    if not result.n_rows:
        raise ValueError(f"{source.name} has no rows.")
    return result, sample


def _rows(piece: Items) -> Tensor:
    return piece if isinstance(piece, Tensor) else torch.cat(piece)


def _bounds(
    source: Source, piece: Items, dtype: torch.dtype, first: int
) -> Iterator[tuple[float, float]]:
    if isinstance(piece, Tensor):
        yield _data.finite_bounds(source.name, piece, dtype, first=first)
        return
    for i, sequence in enumerate(piece, first):
        if not (time := len(sequence)):
            raise ValueError(f"Sequence {i} of {source.name} has no frames. Leave it out.")
        yield _data.finite_bounds(source.name, sequence, dtype, first=i * time, period=time)
