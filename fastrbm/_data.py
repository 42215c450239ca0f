"""Turning what users pass as data into tensors, and describing it."""

import math
import zlib
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor

from fastrbm._torch import are_transforms_active

_is_unchecked = ContextVar("fastrbm_unchecked", default=False)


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
            _check_lengths(name, data)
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


def _check_lengths(name: str, data: Any) -> None:
    if isinstance(data, list | tuple) and all(
        isinstance(row, list | tuple) or getattr(row, "ndim", 0) for row in data
    ):
        for i, row in enumerate(data):
            if len(row) != len(data[0]):
                raise ValueError(
                    f"Row {i} of {name} has {len(row)} values, but row 0 has {len(data[0])}."
                ) from None


def with_gaps(data: Any) -> Any:
    """Return a masked array with NaN for its masked entries, and anything else as it is."""
    return np.ma.filled(data.astype(float), np.nan) if isinstance(data, np.ma.MaskedArray) else data


def as_tensor(name: str, data: Any, n_columns: int) -> Tensor:
    """As `as_real`, for a shape of ``(..., n_columns)``."""
    tensor = as_real(name, data)
    check_columns(name, tensor.shape, n_columns)
    return tensor


def check_columns(name: str, shape: tuple[int, ...], n_columns: int) -> None:
    if not shape or shape[-1] != n_columns:
        raise ValueError(
            f"{name} must have a column for each of the {n_columns} visible units, but its shape "
            f"is {tuple(shape)}." + (" Flatten each example." if len(shape) > 2 else "")
        )


def as_rows(name: str, data: Any, n_columns: int) -> Tensor:
    """As `as_tensor`, flattened to a matrix that has at least one row."""
    rows = as_tensor(name, data, n_columns).reshape(-1, n_columns)
    if rows.shape[0] == 0:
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
    size = max(1, 2**22 // rows.shape[1])
    return (rows,) if rows.shape[0] <= size else torch.split(rows, size)


def is_traced() -> bool:
    """Whether the code may not branch on a tensor's values."""
    return torch.compiler.is_compiling() or are_transforms_active()


def skips_checks() -> bool:
    """Whether values are taken as they come, and so are not read from the device."""
    return is_traced() or _is_unchecked.get()


def unchecked() -> AbstractContextManager[None]:
    """Return a block whose data has been checked already, such as a step of training."""
    return nullcontext() if is_traced() else _unchecked()


@contextmanager
def _unchecked() -> Iterator[None]:
    token = _is_unchecked.set(True)
    try:
        yield
    finally:
        _is_unchecked.reset(token)


def check_values(
    name: str, rows: Tensor, dtype: torch.dtype, *, binary: bool, period: int | None = None
) -> None:
    """Raise unless every value is finite as ``dtype`` and, if ``binary``, lies in [0, 1].

    With ``period``, the rows are the frames of sequences of that length.
    """
    if skips_checks():
        return
    first, pieces = 0, chunks(rows.detach())
    for chunk in pieces:
        low, high = finite_bounds(name, chunk, dtype, first=first, period=period)
        if binary and (low < 0 or high > 1):
            refuse_range(name, pieces)
        first += chunk.shape[0]


def finite_bounds(
    name: str, rows: Tensor, dtype: torch.dtype, *, first: int, period: int | None = None
) -> tuple[float, float]:
    """Return the least and the greatest value, or name one that is not finite as ``dtype``."""
    low, high = torch.stack(rows.to(dtype).aminmax()).tolist()
    if not (math.isfinite(low) and math.isfinite(high)):
        row, column = (~rows.to(dtype).isfinite()).nonzero()[0].tolist()
        place, whole = f"row {first + row}", "row"
        if period:
            sequence, frame = divmod(first + row, period)
            place, whole = f"sequence {sequence}, frame {frame}", "sequence"
        raise ValueError(
            f"{name} must be finite as {dtype}, but {place}, column {column} is "
            f"{rows[row, column].item()}. Drop that {whole}, or fill in the value."
        )
    return low, high


def refuse_range(name: str, pieces: Iterable[Tensor]) -> NoReturn:
    lows, highs = torch.tensor(np.inf), torch.tensor(-np.inf)
    for piece in pieces:
        bounds = piece.double().nan_to_num(0, 0, 0).aminmax(dim=0)
        lows, highs = bounds.min.cpu().minimum(lows), bounds.max.cpu().maximum(highs)
    low, high = lows.min().item(), highs.max().item()
    column, value = (lows.argmin(), low) if low < 0 else (highs.argmax(), high)
    remedy = "Rescale it" if low < 0 else f"Divide by {high:.8g}"
    raise ValueError(
        f"Bernoulli visibles need values in [0, 1], but {name} runs from {low:.8g} to {high:.8g} "
        f"(column {int(column)} reaches {value:.8g}). {remedy}, binarise it, or use GaussianRBM "
        "or GaussianDBM."
    )


class Moments(NamedTuple):
    """Each column's mean and variance in float64, over rows of this total weight."""

    weight: float
    mean: Tensor
    variance: Tensor

    @classmethod
    def of(cls, rows: Tensor, weights: Tensor | None = None) -> "Moments":
        weights = torch.ones(len(rows), device=rows.device) if weights is None else weights
        pieces, result = chunks(rows.detach()), NO_MOMENTS
        for piece, own in zip(pieces, weights.split(len(pieces[0])), strict=True):
            piece, own = piece.double(), own.to(piece.device, torch.float64)
            if total := own.sum().item():
                mean = own @ piece / total
                result = result.merged(cls(total, mean, own @ (piece - mean).square_() / total))
        return result

    def merged(self, other: "Moments") -> "Moments":
        if not (self.weight and other.weight):
            return self if self.weight else other
        total = self.weight + other.weight
        share, gap = other.weight / total, other.mean - self.mean
        variance = self.variance.lerp(other.variance, share) + share * (1 - share) * gap.square()
        return Moments(total, self.mean + share * gap, variance)


NO_MOMENTS = Moments(0.0, torch.zeros((), device="cpu"), torch.zeros((), device="cpu"))


def checksum(tensors: Iterable[Tensor], start: int = 0) -> int:
    """Return the CRC-32 of the tensors' bytes."""
    for tensor in tensors:
        if tensor.numel():
            flat = tensor.detach().cpu().contiguous().view(-1)
            start = zlib.crc32(flat.view(torch.uint8).numpy().data, start)
    return start


def placed(visible: Any, n_columns: int, like: Tensor) -> Tensor:
    """Return rows on a model's device, where a tensor must be already."""
    if isinstance(visible, Tensor) and visible.device != like.device:
        raise ValueError(f"visible is on {visible.device}, but the model is on {like.device}.")
    return as_tensor("visible", visible, n_columns).to(like.device)


def require_numbers(model: torch.nn.Module, what: str = "used") -> None:
    """Raise if a parameter or a buffer holds NaN."""
    for name, x in (*model.named_parameters(), *model.named_buffers()):
        if x.isnan().any():
            raise ValueError(
                f"The model cannot be {what}, as its parameters are not all finite: {name} holds "
                "NaN. Train it again, at a lower learning rate."
            )
