"""Seeing rows as images, and laying them side by side."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from fastrbm._arguments import count

# Fewer columns than this side gives are more often a table's than an image's.
_SMALLEST_SIDE = 8


def as_images(rows: Tensor, shape: Sequence[int] | None) -> Tensor | None:
    """Return the rows as ``(n, height, width, 1 or 3)``, or None if they are no images."""
    if shape is None:
        return _inferred(rows)
    if isinstance(shape, str) or not hasattr(shape, "__len__"):
        raise TypeError(f"shape must be a tuple such as (28, 28), not {shape!r}.")
    shape = tuple(count(f"shape[{i}]", size) for i, size in enumerate(shape))
    if math.prod(shape) != rows.shape[1]:
        raise ValueError(f"shape {shape} has {math.prod(shape)} values, not {rows.shape[1]}.")
    images = rows.reshape(-1, *shape)
    match shape:
        case (_,):
            return None
        case (_, _):
            return images[..., None]
        case (_, _, 1 | 3):
            return images
        case (1 | 3, _, _):
            return images.movedim(1, -1)
    raise ValueError(
        f"shape must be (height, width), with 1 or 3 channels before or after if any, not {shape}."
    )


def _inferred(rows: Tensor) -> Tensor | None:
    for channels in (1, 3):
        side = math.isqrt(rows.shape[1] // channels)
        if side >= _SMALLEST_SIDE and channels * side**2 == rows.shape[1]:
            first = rows.reshape(-1, channels, side, side).movedim(1, -1)
            return min(rows.reshape(first.shape), first, key=_roughness)
    return None


def _roughness(images: Tensor) -> float:
    """In the wrong order of channels, unrelated values become neighbours."""
    return sum(images.diff(dim=dim).abs().nanmean().item() for dim in (1, 2))


def mosaic(images: Tensor) -> Tensor:
    """Return one nearly square image of them all, with NaN between them."""
    n, height, width, channels = images.shape
    across = min(n, math.ceil(math.sqrt(n * height / width)))
    down, gap = math.ceil(n / across), 1 + max(height, width) // 64
    tiles: Tensor = pad(images, (0, 0, 0, gap, 0, gap, 0, down * across - n), value=math.nan)
    tiles = tiles.unflatten(0, (down, across)).transpose(1, 2)
    return tiles.reshape(down * (height + gap), -1, channels)[:-gap, :-gap]


def bounds(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return the least and the greatest of each column, leaving out NaN."""
    missing = values.isnan()
    return values.where(~missing, torch.inf).amin(0), values.where(~missing, -torch.inf).amax(0)
