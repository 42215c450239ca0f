"""Nested state as JSON and a list of tensors, so that it needs no pickle."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor


def flatten(value: Any, tensors: list[Tensor]) -> Any:
    """Return ``value`` as JSON data, and append its tensors to ``tensors``."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return {"tensor": len(tensors) - 1}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if type(value) is list:
        return [flatten(x, tensors) for x in value]
    if type(value) is tuple:
        return {"tuple": flatten(list(value), tensors)}
    if isinstance(value, dict):
        return {"dict": [flatten(list(item), tensors) for item in value.items()]}
    raise TypeError(
        f"A checkpoint cannot hold a {type(value).__name__}. A sampler's state must consist of "
        "tensors, numbers, strings, and plain tuples, lists and dicts."
    )


def unflatten(value: Any, tensors: Sequence[Tensor]) -> Any:
    if isinstance(value, list):
        return [unflatten(x, tensors) for x in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "tensor":
        return tensors[content]
    return {"float": float, "tuple": tuple, "dict": dict}[kind](unflatten(content, tensors))
