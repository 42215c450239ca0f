"""Finding the rows or the sequences in what a Dataset or a DataLoader gives."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, unpack_sequence

from fastrbm import _data, _sequences

# A matrix of rows, or a list of (time, columns) sequences.
Items = Tensor | list[Tensor]


def joined(parts: list[Items]) -> Items:
    if len(parts) == 1:
        return parts[0]
    if isinstance(parts[0], Tensor):
        return torch.cat(parts)  # type: ignore[arg-type]
    return [sequence for part in parts for sequence in part]


def _rank(value: Any) -> int:
    if isinstance(value, PackedSequence):
        return 3
    if isinstance(value, list | tuple):
        return 1 + _rank(value[0]) if value else 1
    return getattr(value, "ndim", 0)


def _only_entry(name: str, item: Mapping[Any, Any], n_columns: int) -> Any:
    keys = [key for key, x in item.items() if key != "lengths" and _rank(x)]
    if len(keys) > 1:
        keys = [key for key in keys if _example_rank(getattr(item[key], "shape", ()), n_columns)]
    if len(keys) != 1:
        raise ValueError(
            f"{name} gives dicts, and it is unclear which of {list(item)} holds the "
            f"{n_columns} visible units. Have it give that entry alone, or first in a tuple."
        )
    return item[keys[0]]


def _example_rank(shape: tuple[int, ...], n_columns: int) -> int:
    """Return how many of the last dimensions make up one example, or 0 if none do."""
    ranks = range(1, len(shape) + 1)
    return next((rank for rank in ranks if math.prod(shape[-rank:]) == n_columns), 0)


def rows_in(name: str, item: Any, n_columns: int, *, batched: bool = False) -> Tensor:
    """Take an example or a batch of any shape, bare or followed by labels."""
    if isinstance(item, Mapping):
        return rows_in(name, _only_entry(name, item, n_columns), n_columns, batched=batched)
    if isinstance(item, list | tuple) and _rank(item) > 1:
        shapes = {(getattr(x, "shape", None), getattr(x, "dtype", None)) for x in item}
        if (
            type(item) is list
            and len(item) == n_columns
            and len(shapes) == 1
            and _is_vector(item[0])
        ):
            item = torch.stack(
                list(item), dim=1
            )  # A DataLoader turns lists of numbers into columns.
        elif not (isinstance(item, list) and all(map(_is_plain_row, item))):
            return rows_in(name, item[0], n_columns, batched=batched)
    tensor = _data.as_real(name, item).detach()
    if math.prod(tensor.shape[1:]) != n_columns and (batched or tensor.numel() != n_columns):
        raise ValueError(
            f"{name} must give examples of {n_columns} values, one for each visible unit, but it "
            f"gave the shape {tuple(tensor.shape)}."
        )
    return tensor.reshape(-1, n_columns)


def _is_vector(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 1


def _is_plain_row(value: Any) -> bool:
    return isinstance(value, list) and _rank(value) == 1


def sequences_in(name: str, item: Any, n_columns: int) -> list[Tensor]:
    """Take a sequence or a batch of them, bare or followed by labels."""
    lengths = None
    if isinstance(item, PackedSequence):
        return sequences_in(name, unpack_sequence(item), n_columns)
    if isinstance(item, Mapping):
        item, lengths = _only_entry(name, item, n_columns), item.get("lengths")
    elif _is_labelled(item):
        _refuse_lengths(name, *item)
        return sequences_in(name, item[0], n_columns)
    if _rank(item) == 2:
        item, lengths = [item], None if lengths is None else [lengths]
    return _sequences.as_sequences(name, item, lengths, n_columns).unpadded()


def _is_labelled(item: Any) -> bool:
    """A list of nothing but sequences is a batch, and a tuple is a record."""
    if not (isinstance(item, list | tuple) and item and _rank(item[0]) > 1):
        return False
    return isinstance(item, tuple) or not all(_rank(x) == 2 for x in item)


def _refuse_lengths(name: str, first: Any, *others: Any) -> None:
    """Raise if what would be dropped as labels may be the lengths of padded sequences."""
    if getattr(first, "ndim", 0) != 3:
        return
    for other in others:
        numbers = other.tolist() if hasattr(other, "tolist") else other
        whole = isinstance(numbers, list | tuple) and all(type(x) is int for x in numbers)
        if whole and numbers and 0 < min(numbers) < max(numbers) <= first.shape[1]:
            beyond = [x[n:] for x, n in zip(first, numbers, strict=False) if n < len(x)]
            if all(((x == x[0, 0]) | (x != x)).all() for x in beyond):
                raise ValueError(
                    f"{name} gives padded sequences and what seem to be their lengths, where "
                    'labels would stand. Have it give {"frames": padded, "lengths": lengths}.'
                )
