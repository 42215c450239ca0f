"""The exact inverse of a whole step of an autoregressive flow."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastrbm._backends.choice import choose
from fastrbm._backends.flows import ACTIVATION_NAMES, Autoregression
from fastrbm.ops._checks import cast, require_sequence
from fastrbm.ops._crossing import MISFIT
from fastrbm.ops._flow_checks import (
    FlowArguments,
    activation_code,
    as_batch,
    as_rows,
    layer_fits,
    require_matrix,
    require_shape,
)
from fastrbm.ops._random import define_random, sampling_mode


def made_inverse(
    y: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    *,
    degrees: Sequence[Tensor | Sequence[int]],
    activation: str | None = "relu",
    held: Tensor | None = None,
) -> Tensor:
    """Return the ``x`` that ``gated_affine(x, *MADE(x), inverse=True)`` takes to ``y``.

    The kernels find each hidden unit once, so this costs about one pass of the network, where
    iterating costs one for each column. The result has the tensors' common dtype, and no gradient.

    Args:
        y: ``(..., n)``. Column ``d`` has degree ``d``.
        weights: Those of `masked_linear`, one for each hidden layer and a last of ``2 n`` rows.
            Rows ``2 d`` and ``2 d + 1`` give the shift and the gate's logit of column ``d``, and
            have degree ``d``. Only this last layer is strict, and it has no activation.
        biases: One for each of the weights.
        degrees: Those of each hidden layer, of which there may be none.
        held: A boolean mask that broadcasts to ``y``. Where it is true, ``y`` already holds ``x``.

    Example:
        >>> y, weight = torch.tensor([2.0, 4.0]), torch.zeros(4, 2)
        >>> made_inverse(y, [weight], [torch.zeros(4)], degrees=[])
        tensor([1., 2.])
    """
    arguments = FlowArguments("y", y)
    if y.ndim == 0:
        raise ValueError("y must have shape (..., n), not ().")
    for name, tensors in (("weights", weights), ("biases", biases), ("degrees", degrees)):
        require_sequence(name, tensors)
    if not len(weights) == len(biases) == len(degrees) + 1:
        raise ValueError(
            f"weights and biases must each have {len(degrees) + 1} entries, one more than degrees, "
            f"not {len(weights)} and {len(biases)}."
        )
    dtypes, below, hidden = {y.dtype}, y.shape[-1], []
    for i, (weight, bias) in enumerate(zip(weights, biases, strict=True)):
        name, bias_name = f"weights[{i}]", f"biases[{i}]"
        dtypes |= {arguments.floats(name, weight), arguments.floats(bias_name, bias)}
        require_matrix(name, weight)
        size = weight.shape[0] if i < len(degrees) else 2 * y.shape[-1]
        if weight.shape != (size, below):
            raise ValueError(
                f"{name} must have shape ({size}, {below}) to match y and the weights before it, "
                f"not {tuple(weight.shape)}."
            )
        require_shape(bias_name, bias, (size,))
        if i < len(degrees):
            hidden.append(arguments.degrees(f"degrees[{i}]", degrees[i], size))
        below = size
    wide = torch.float64 if y.dtype == torch.float64 else torch.float32
    if held is not None:
        try:
            held = as_rows(arguments.placed("held", held, torch.bool).to(wide).expand(y.shape))
        except RuntimeError:
            raise ValueError(
                f"held has shape {tuple(held.shape)}, which does not broadcast to y's "
                f"{tuple(y.shape)}."
            ) from None
    x = _MADE_INVERSE(
        as_rows(cast(y, wide)),
        [cast(weight, wide) for weight in weights],
        [cast(bias, wide) for bias in biases],
        hidden,
        activation_code(activation),
        held,
    )
    return cast(as_batch(x, y.shape[:-1]), y.dtype if len(dtypes) == 1 else wide)


def _fits(network: Autoregression) -> bool:
    """Whether a direct call of ``torch.ops.fastrbm`` is safe for the kernels."""
    y, weights, biases, degrees, activation, held = network
    if held is not None and (held.shape, held.dtype, held.device) != (y.shape, y.dtype, y.device):
        return False
    if y.ndim != 2 or not len(weights) == len(biases) == len(degrees) + 1:
        return False
    below = y.shape[1]
    for i, (weight, bias) in enumerate(zip(weights, biases, strict=True)):
        if not layer_fits(y, below, weight, bias, *degrees[i : i + 1]):
            return False
        below = weight.shape[0]
    return (
        below == 2 * y.shape[1]
        and y.dtype in (torch.float32, torch.float64)
        and 0 <= activation < len(ACTIVATION_NAMES)
    )


def _made_inverse(*arguments: Any) -> Tensor:
    y, weights, biases, degrees, *others = arguments
    network = Autoregression(y, weights, biases, [x.contiguous() for x in degrees], *others)
    if not _fits(network):
        raise ValueError(MISFIT)
    with sampling_mode(y.device):
        return choose(y).made_inverse(network)


def _fake_made_inverse(y: Tensor, *_: Any) -> Tensor:
    return y.new_empty(y.shape)


# It draws nothing, but like a sampler it carries no gradient.
_MADE_INVERSE = define_random(
    "made_inverse(Tensor y, Tensor[] weights, Tensor[] biases, Tensor[] degrees, int activation, "
    "Tensor? held=None) -> Tensor",
    _made_inverse,
    _fake_made_inverse,
)
