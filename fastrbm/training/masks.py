"""Weights that the user holds still, by a hook that zeroes their gradient."""

from collections.abc import Iterable

from torch import Tensor, nn

from fastrbm._torch import has_hooks


def may_be_masked(parameter: Tensor) -> bool:
    return parameter.ndim == 2 and has_hooks(nn.ParameterList([parameter]))


def held(parameters: Iterable[Tensor]) -> dict[Tensor, Tensor]:
    """Return the entries that have no gradient, of each matrix with a hook."""
    return {x: x.grad == 0 for x in parameters if x.grad is not None and may_be_masked(x)}
