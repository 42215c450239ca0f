"""One pass over the data that checks it and describes it, in bounded memory."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from fastrbm import _data
from fastrbm._data import NO_MOMENTS, Moments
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

    def merged(self, other: "Survey") -> "Survey":
        return Survey(
            self.n_items + other.n_items,
            self.n_rows + other.n_rows,
            self.weight + other.weight,
            self.moments.merged(other.moments),
            other.dtype,
            self.probabilities or other.probabilities,
        )


def survey(source: Source, dtype: torch.dtype, *, binary: bool) -> tuple[Survey, Tensor]:
    """Return the description, on the CPU, and a random sample of the rows."""
    size = min(_MOST_SAMPLED, max(_LEAST_SAMPLED, _SAMPLED_VALUES // source.n_columns))
    result, generator = Survey(), torch.Generator().manual_seed(0)
    sample, keys = (
        torch.empty(0, source.n_columns, dtype=dtype, device="cpu"),
        torch.empty(0, device="cpu"),
    )
    for piece in source.pieces():
        first, rows = result.n_items, _rows(piece)
        if (
            any(low < 0 or high > 1 for low, high in [*_bounds(source, piece, dtype, first)])
            and binary
        ):
            _data.refuse_range(source.name, filter(len, map(_rows, source.pieces())))
        weights = torch.ones(len(piece), dtype=torch.float64, device="cpu")
        if source.weights is not None:
            weights = source.weights[first : first + len(piece)]
        total = weights.sum().item()
        if source.sequential:
            weights = weights.repeat_interleave(weights.new_tensor([*map(len, piece)]).long())
        weight, mean, variance = Moments.of(rows, weights)
        between = binary and bool(((rows != 0) & (rows != 1)).any())
        moments = Moments(weight, mean.cpu(), variance.cpu())
        result = result.merged(Survey(len(piece), len(rows), total, moments, rows.dtype, between))

        # The rows with the least of these keys are a sample in proportion to weight.
        own = torch.empty_like(weights).exponential_(generator=generator) / weights
        wanted = own < (keys[-1] if len(keys) == size else torch.inf)
        keys, order = torch.cat([keys.double(), own[wanted]]).sort()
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
