"""Turning what users pass as data into tensors, and describing it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


def as_real(name: str, data: Any) -> Tensor:
    """Return a tensor, array, sparse matrix or list as a dense tensor."""
    if isinstance(data, Tensor):
        tensor = data if data.layout == torch.strided else data.to_dense()
    else:
        if isinstance(data, np.ma.MaskedArray) and np.ma.is_masked(data):
            raise ValueError(
                f"{name} has {np.ma.count_masked(data)} masked entries. Drop their rows, or fill "
                "them in."
            )
        try:
            array = data.toarray() if hasattr(data, "toarray") else np.asarray(data)
        except (TypeError, ValueError) as error:
            raise TypeError(f"{name} must be a tensor or an array of numbers: {error}") from None
        if array.dtype.kind not in "biuf":
            raise TypeError(
                f"{name} must be a tensor or an array of real numbers, not "
                f"{type(data).__name__} with dtype {array.dtype}."
            )
        if array.dtype.type is np.longdouble:  # Torch has no such dtype.
            array = array.astype(np.float64)
        # Torch takes neither read-only, reversed nor byte-swapped arrays as they are.
        tensor = torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))
    if tensor.is_complex():
        raise TypeError(f"{name} must hold real numbers, not {tensor.dtype}.")
    return tensor


def with_gaps(data: Any) -> Any:
    """Return a masked array with NaN for its masked entries, and anything else as it is."""
    return np.ma.filled(data.astype(float), np.nan) if isinstance(data, np.ma.MaskedArray) else data


def as_tensor(name: str, data: Any, n_columns: int) -> Tensor:
    """As `as_real`, for a shape of ``(..., n_columns)``."""
    tensor = as_real(name, data)
    if tensor.ndim == 0 or tensor.shape[-1] != n_columns:
        raise ValueError(
            f"{name} must have a column for each of the {n_columns} visible units, but its shape "
            f"is {tuple(tensor.shape)}." + (" Flatten each example." if tensor.ndim > 2 else "")
        )
    return tensor


def as_rows(name: str, data: Any, n_columns: int) -> Tensor:
    """As `as_tensor`, flattened to a matrix that has at least one row."""
    rows = as_tensor(name, data, n_columns).reshape(-1, n_columns)
    if len(rows) == 0:
        raise ValueError(f"{name} has no rows.")
    return rows


def checked_rows(
    name: str, data: Any, n_columns: int, dtype: torch.dtype, *, binary: bool
) -> Tensor:
    """As `as_rows`, with `check_values`."""
    rows = as_rows(name, data, n_columns)
    check_values(name, rows, dtype, binary=binary)
    return rows


def chunks(rows: Tensor) -> tuple[Tensor, ...]:
    """Split a matrix so that converting a piece takes little memory."""
    return torch.split(rows, max(1, 2**22 // rows.shape[1]))


def check_values(
    name: str, rows: Tensor, dtype: torch.dtype, *, binary: bool, period: int | None = None
) -> None:
    """Raise unless every value is finite as ``dtype`` and, if ``binary``, lies in [0, 1].

    With ``period``, the rows are the frames of sequences of that length.
    """
    if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
        return  # A traced function cannot branch on values.
    first = 0
    for chunk in chunks(rows.detach()):
        low, high = torch.stack(chunk.to(dtype).aminmax()).tolist()
        if not (np.isfinite(low) and np.isfinite(high)):
            row, column = (~chunk.to(dtype).isfinite()).nonzero()[0].tolist()
            place, whole = f"row {first + row}", "row"
            if period:
                sequence, frame = divmod(first + row, period)
                place, whole = f"sequence {sequence}, frame {frame}", "sequence"
            raise ValueError(
                f"{name} must be finite as {dtype}, but {place}, column {column} is "
                f"{chunk[row, column].item()}. Drop that {whole}, or fill in the value."
            )
        if binary and (low < 0 or high > 1):
            _refuse_range(name, rows.detach())
        first += len(chunk)


def _refuse_range(name: str, rows: Tensor) -> None:
    bounds = [chunk.double().nan_to_num(0, 0, 0).aminmax(dim=0) for chunk in chunks(rows)]
    lows = torch.stack([bound.min for bound in bounds]).amin(0)
    highs = torch.stack([bound.max for bound in bounds]).amax(0)
    low, high = lows.min().item(), highs.max().item()
    column, value = (lows.argmin(), low) if low < 0 else (highs.argmax(), high)
    remedy = "Rescale it" if low < 0 else f"Divide by {high:.8g}"
    raise ValueError(
        f"Bernoulli visibles need values in [0, 1], but {name} runs from {low:.8g} to {high:.8g} "
        f"(column {int(column)} reaches {value:.8g}). {remedy}, binarise it, or use GaussianRBM "
        "or GaussianDBM."
    )


def moments(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return each column's mean and variance, in float64."""
    pieces = chunks(rows.detach())
    mean = torch.stack([piece.double().sum(0) for piece in pieces]).sum(0) / len(rows)
    squares = [(piece.double() - mean).square().sum(0) for piece in pieces]
    return mean, torch.stack(squares).sum(0) / len(rows)


def smoothed_logit(mean: Tensor, n_rows: int) -> Tensor:
    """Return the log-odds of each column, finite even if it is all 0 or all 1 (Laplace's rule)."""
    return torch.logit((mean * n_rows + 1) / (n_rows + 2))
