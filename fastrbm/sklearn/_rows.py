"""Reading an array or a sparse matrix a piece at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Values stay in their own dtype, and `span` names the place of a NaN.
ACCEPTED = {"accept_sparse": "csr", "dtype": "numeric", "ensure_all_finite": False}

# MinMaxScaler's rounding can pass 0 and 1 by this much.
_ROUNDING = 1e-6


def dense(rows: Any) -> NDArray[np.float64]:
    return np.array(rows.toarray() if hasattr(rows, "toarray") else rows, np.float64, order="C")


def pieces(rows: Any) -> Iterator[NDArray[np.float64]]:
    size = max(1, min(4096, 2**22 // rows.shape[1]))
    return (dense(rows[first : first + size]) for first in range(0, rows.shape[0], size))


def span(rows: Any) -> tuple[float, float]:
    """Return the least and the greatest value, which must be finite."""
    low, high, first = np.inf, -np.inf, 0
    for piece in pieces(rows):
        if not (finite := np.isfinite(piece)).all():
            row, column = np.argwhere(~finite)[0]
            value = "NaN" if np.isnan(piece[row, column]) else piece[row, column]
            raise ValueError(
                f"X must be finite, but row {first + row}, column {column} is {value}. Drop that "
                "row, or fill in the value."
            )
        low, high, first = min(low, piece.min()), max(high, piece.max()), first + len(piece)
    return float(low), float(high)


def are_probabilities(low: float, high: float) -> bool:
    return low >= -_ROUNDING and high <= 1 + _ROUNDING


def checked(rows: Any, *, binary: bool) -> Any:
    """Return rows that are finite and, if ``binary``, lie in [0, 1]."""
    low, high = span(rows)
    if not binary or (low >= 0 and high <= 1):
        return rows
    if not are_probabilities(low, high):
        remedy = "Rescale it" if low < 0 else f"Divide by {high:.8g}"
        raise ValueError(
            f"Bernoulli visibles need values in [0, 1], but X runs from {low:.8g} to {high:.8g}. "
            f'{remedy}, binarise it, or fit with visible="gaussian".'
        )
    if not hasattr(rows, "toarray"):
        return rows.clip(0, 1)
    rows = rows.copy()
    rows.data = rows.data.clip(0, 1)
    return rows
