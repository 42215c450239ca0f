"""What the ops of a flow share: checks that need no values, and the way to and from matrices.

Each cast or view is skipped where it would change nothing, as it costs more than a small kernel.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastrbm._backends.choice import autocasting
from fastrbm._backends.flows import ACTIVATION_NAMES
from fastrbm.ops._checks import INTEGERS, Placement, cast

_UP_TO_SINGLE = (torch.float32, torch.bfloat16, torch.float16)
FLOATS = (*_UP_TO_SINGLE, torch.float64)


class FlowArguments(Placement):
    """Checks one call's tensors against the one that is called ``lead``."""

    def __init__(self, lead: str, tensor: Tensor) -> None:
        super().__init__(lead, tensor)
        self.dtype = _float_dtype(lead, tensor)

    def any_floats(self, name: str, tensor: Tensor) -> torch.dtype:
        return _float_dtype(name, self.placed(name, tensor))

    def floats(self, name: str, tensor: Tensor) -> torch.dtype:
        """Return the dtype, which only under autocast may differ from the lead's."""
        dtype = self.placed(name, tensor).dtype
        if dtype != self.dtype and not (dtype in _UP_TO_SINGLE and self.autocasts()):
            raise TypeError(f"{name} has dtype {dtype}, but {self.lead} has {self.dtype}.")
        return dtype

    def autocasts(self) -> bool:
        return self.dtype != torch.float64 and autocasting(self.device)

    def degrees(self, name: str, degrees: Tensor | Sequence[int], size: int) -> Tensor:
        if not isinstance(degrees, Tensor):
            try:
                degrees = torch.tensor(degrees, device=self.device)
            except (TypeError, ValueError, RuntimeError) as error:
                raise TypeError(f"{name} must be a tensor or a list of integers.") from error
        if self.placed(name, degrees).dtype not in INTEGERS and degrees.numel():
            raise TypeError(f"{name} must hold integers, not {degrees.dtype}.")
        require_shape(name, degrees, (size,))
        return cast(degrees, torch.int64)


def _float_dtype(name: str, tensor: Tensor) -> torch.dtype:
    if tensor.dtype not in FLOATS:
        raise TypeError(
            f"{name} must have a floating-point dtype of at least 16 bits, not {tensor.dtype}."
        )
    return tensor.dtype


def require_shape(name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, not {tuple(tensor.shape)}.")


def require_matrix(name: str, weight: Tensor) -> None:
    if weight.ndim != 2:
        raise ValueError(f"{name} must be an (out, in) matrix, not of shape {tuple(weight.shape)}.")


def activation_code(activation: str | None) -> int:
    if not (activation is None or isinstance(activation, str)) or (
        activation not in ACTIVATION_NAMES
    ):
        names = ", ".join(map(repr, ACTIVATION_NAMES))
        raise ValueError(f"activation must be one of {names}, not {activation!r}.")
    return ACTIVATION_NAMES.index(activation)


def as_rows(x: Tensor) -> Tensor:
    """Turn ``(..., n)`` into a matrix."""
    return x if x.ndim == 2 else x[None] if x.ndim == 1 else x.flatten(0, -2)


def as_batch(x: Tensor, batch: Sequence[int]) -> Tensor:
    """Give the first axis, which counts rows, the shape ``batch``."""
    return x if len(batch) == 1 else x.view((*batch, *x.shape[1:]))


def layer_fits(
    like: Tensor, n_in: int, weight: Tensor, bias: Tensor | None, *degrees: Tensor
) -> bool:
    """Whether a layer from a direct call of ``torch.ops.fastrbm`` is safe for the kernels.

    ``degrees`` are those of the outputs and then those of the inputs, as far as they are given.
    """
    shape, dtype, device = weight.shape, like.dtype, like.device
    if len(shape) != 2 or (shape[1], weight.dtype, weight.device) != (n_in, dtype, device):
        return False
    for x, size in zip(degrees, shape, strict=False):
        if (x.shape, x.dtype, x.device) != ((size,), torch.int64, device):
            return False
    return bias is None or (bias.shape, bias.dtype, bias.device) == ((shape[0],), dtype, device)
