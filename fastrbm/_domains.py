"""The values that a model's visibles take, and what follows from that for its data."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from fastrbm import _data
from fastrbm._data import Moments


class Domain(NamedTuple):
    """Rows have a column for each site. Means and biases have one for each of its categories."""

    kind: Literal["binary", "spin", "categorical", "real"]
    categories: int = 0
    admits: Callable[[Tensor], Tensor] | None = None  # Of "real" visibles that are not Gaussian

    @property
    def discrete(self) -> bool:
        return self.kind != "real"

    @property
    def units_a_column(self) -> int:
        return self.categories or 1

    def checked_rows(self, name: str, data: Any, n_columns: int, dtype: torch.dtype) -> Tensor:
        rows = _data.checked_rows(name, data, n_columns, dtype, binary=self.kind == "binary")
        self.check_members(name, rows)
        return rows

    def contains(self, rows: Tensor) -> Tensor:
        """Return whether each value is one that data may have."""
        x = rows if rows.dtype in (torch.float32, torch.int64) else rows.double()
        if self.categories:
            return (x >= 0) & (x < self.categories) & (x == x.round())
        if self.admits:
            return self.admits(x)
        if self.kind == "binary":
            return (x >= 0) & (x <= 1)
        return x.abs() == 1 if self.kind == "spin" else x.isfinite()

    def check_members(self, name: str, rows: Tensor, first: int = 0) -> None:
        """Raise unless each value is one of the visibles', if they are not bits or Gaussians."""
        if self in (BINARY, REAL) or _data.skips_checks():
            return
        for piece in _data.chunks(rows.detach().reshape(-1, rows.shape[-1])):
            if not (good := self.contains(piece)).all():
                rule = "spins of -1 and 1 (for bits, take 2 * x - 1)"
                if self.categories:
                    rule = f"categories, as whole numbers from 0 to {self.categories - 1}"
                if self.admits:
                    rule = "values that the visible units can take"
                row, column = (~good).nonzero()[0].tolist()
                raise ValueError(
                    f"{name} must hold {rule}, but row {first + row}, column {column} is "
                    f"{piece[row, column].item()}."
                )
            first += len(piece)

    def typed(self, rows: Tensor, like: Tensor) -> Tensor:
        """Return checked rows as the ops take them, with weights that are ``like`` this."""
        return rows.to(like.device, torch.int64) if self.categories else rows.to(like)

    def placed(self, visible: Any, n_columns: int, like: Tensor) -> Tensor:
        """Return a caller's ``(..., n_columns)`` rows as `typed` does. Only indices are read."""
        visible = _data.placed(visible, n_columns, like)
        if self.categories and visible.numel():
            self.check_members("visible", visible)
        return self.typed(visible, like)

    def units(self, rows: Tensor, dtype: torch.dtype) -> Tensor:
        """Return checked rows with a value for each unit."""
        if not self.categories:
            return rows.to(dtype)
        # A failed draw is -1 until its late error comes, and that index would be fatal on a GPU.
        blank = rows.new_zeros(*rows.shape, self.categories, dtype=dtype)
        return blank.scatter_(-1, rows.long().clamp(min=0).unsqueeze(-1), 1).flatten(-2)

    def total(self, rows: Tensor, weights: Tensor) -> Tensor:
        """Return ``weights @ units(rows)`` in float64."""
        if not self.categories:
            return weights @ rows.double()
        sums = weights.new_zeros(self.categories, rows.shape[1])
        return sums.scatter_add_(0, rows.long(), weights[:, None].expand(rows.shape)).T.flatten()

    def moments(self, rows: Tensor, weights: Tensor | None = None) -> Moments:
        if not self.categories:
            return Moments.of(rows, weights)
        weights = torch.ones(len(rows)) if weights is None else weights
        weights = weights.to(rows.device, torch.float64)
        if not (total := weights.sum().item()):
            return _data.NO_MOMENTS
        mean = (self.total(rows, weights) / total).clamp(max=1)
        return Moments(total, mean, mean * (1 - mean))

    def probability(self, mean: Tensor) -> Tensor:
        """Return the chance that a discrete unit of this mean is on."""
        return (mean + 1) / 2 if self.kind == "spin" else mean

    def bias(self, probability: Tensor) -> Tensor:
        """Return the biases of independent units that are on with these chances."""
        if not self.categories:
            return probability.logit() / (2 if self.kind == "spin" else 1)
        logs = probability.log().unflatten(-1, (-1, self.categories))
        return (logs - logs.mean(-1, keepdim=True)).flatten(-2)  # type: ignore[no-any-return]

    def smoothed_bias(self, mean: Tensor, n_rows: int) -> Tensor:
        """Return biases that are finite even for a unit that never changes (Laplace's rule)."""
        return self.bias((self.probability(mean) * n_rows + 1) / (n_rows + max(self.categories, 2)))


BINARY, SPIN, REAL = Domain("binary"), Domain("spin"), Domain("real")
