"""Checked sets of rows, on the CPU."""

from typing import Any

import torch
from torch import Tensor

from fastrbm import _data
from fastrbm._arguments import count, generator_device


def matrix(name: str, data: Any, n_categories: int | None, *, least: int = 1) -> Tensor:
    """Return finite rows in their own dtype, or categories in a small one."""
    rows = _data.as_real(name, data).detach().cpu()
    if rows.ndim < 2 or len(rows) < least or not rows.numel():
        raise ValueError(
            f"{name} must have {least} or more rows, and columns, but its shape is "
            f"{tuple(rows.shape)}."
        )
    rows, first = rows.flatten(1), 0
    for chunk in _data.chunks(rows):
        x = chunk.double()
        bad, rule = ~x.isfinite(), "finite numbers"
        if n_categories is not None:
            bad = (x != x.round()) | (x < 0) | (x >= n_categories)
            rule = f"whole numbers from 0 to {n_categories - 1}"
        if bad.any():
            row, column = bad.nonzero()[0].tolist()
            raise ValueError(
                f"{name} must hold {rule}, but row {first + row}, column {column} is "
                f"{chunk[row, column].item()}."
            )
        first += len(chunk)
    if n_categories is None:
        return rows
    return rows.to(torch.uint8 if n_categories <= 256 else torch.int32)


def pair(
    samples: Any, data: Any, n_categories: int | None, data_weight: Any
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the samples, the data, and any weights as fractions of the greatest."""
    n_categories = None if n_categories is None else count("n_categories", n_categories)
    samples = matrix("samples", samples, n_categories, least=2)
    data = matrix("data", data, n_categories, least=2)
    if samples.shape[1] != data.shape[1]:
        raise ValueError(f"samples has {samples.shape[1]} columns, but data has {data.shape[1]}.")
    if data_weight is None:
        return samples, data, None
    weight = _data.as_real("data_weight", data_weight).detach().cpu().double()
    if weight.shape != (len(data),):
        raise ValueError(
            f"data_weight must have one number for each of the {len(data)} rows of data, but its "
            f"shape is {tuple(weight.shape)}."
        )
    if (bad := ~weight.isfinite() | (weight < 0)).any():
        row = int(bad.nonzero()[0])
        raise ValueError(
            f"data_weight must be finite and not negative, but for row {row} it is {weight[row]}."
        )
    if weight.count_nonzero() < 2:
        raise ValueError("data_weight must be positive for at least 2 rows.")
    if not weight.all():
        data, weight = data[weight > 0], weight[weight > 0]
    return samples, data, weight / weight.max()


def shuffled(n_rows: int, weight: Tensor | None, generator: torch.Generator | None) -> Tensor:
    """Return the indices of a fair draw of rows, in random order.

    Each is kept with probability ``weight``. Drawing with replacement would also follow the
    weighted law, but would make rows their own nearest neighbours.
    """
    device = generator_device(generator, torch.device("cpu"))
    order = torch.randperm(n_rows, generator=generator, device=device).cpu()
    if weight is None:
        return order
    chances = torch.rand(n_rows, generator=generator, device=device, dtype=torch.float64).cpu()
    return order[chances < weight[order]]
