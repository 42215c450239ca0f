"""The gated affine step of an autoregressive flow, and the exact inverse of a whole step."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastrbm._backends import choice, flows
from fastrbm._backends.choice import choose, without_autocast
from fastrbm._backends.flows import Autoregression, Gated
from fastrbm.ops._checks import Placement, require_sequence
from fastrbm.ops._crossing import MISFIT
from fastrbm.ops._library import LIBRARY, define, is_transformed, wants_plain_gradients
from fastrbm.ops._masked import activation_code, checked_degrees, fitting
from fastrbm.ops._random import define_random, sampling_mode

_WIDE = (torch.float32, torch.float64)


def gated_affine(
    x: Tensor, shift: Tensor, gate_logit: Tensor, *, inverse: bool = False
) -> tuple[Tensor, Tensor]:
    """Return ``y = σ x + (1 - σ) shift`` for ``σ = sigmoid(gate_logit)``, and ``Σ log σ``.

    With ``inverse``, return ``y = (x - (1 - σ) shift) / σ`` and ``-Σ log σ``. The sum is over the
    last axis, and is ``log |det ∂y/∂x|`` if each column's shift and gate depend only on the columns
    before it.

    The three tensors broadcast to ``(..., n)``. ``y`` has their common dtype, and the sum is
    float32, or else float64.

    Example:
        >>> gated_affine(torch.tensor([2.0, 4.0]), torch.ones(2), torch.zeros(2))
        (tensor([1.5000, 2.5000]), tensor(-1.3863))
    """
    place, named = Placement("x", x), {"x": x, "shift": shift, "gate_logit": gate_logit}
    for name, tensor in named.items():
        if not place.placed(name, tensor).is_floating_point():
            raise TypeError(f"{name} must have a floating-point dtype, not {tensor.dtype}.")
    shape = x.shape
    if not (shape and shape == shift.shape == gate_logit.shape):
        shape = _common_shape([tuple(tensor.shape) for tensor in named.values()])
    dtype = torch.promote_types(x.dtype, torch.promote_types(shift.dtype, gate_logit.dtype))
    wide = torch.promote_types(dtype, torch.float32)
    x, shift, gate_logit = (
        tensor.to(wide).expand(shape).reshape(shape[:-1].numel(), shape[-1])
        for tensor in named.values()
    )
    step = Gated(x, shift, gate_logit, bool(inverse))
    y, log_det = flows.gated_affine(step) if is_transformed() else _GATED_AFFINE(*step)
    return y.reshape(shape).to(dtype), log_det.view(shape[:-1])


def _common_shape(shapes: list[tuple[int, ...]]) -> torch.Size:
    try:
        shape: torch.Size = torch.broadcast_shapes(*shapes)
    except RuntimeError:
        shape = torch.Size()
    if not shape:
        raise ValueError(f"x, shift and gate_logit must broadcast to (..., n), but are {shapes}.")
    return shape


def made_inverse(
    y: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    *,
    degrees: Sequence[Tensor | Sequence[int]],
    activation: str | None = "relu",
) -> Tensor:
    """Return the ``x`` that ``gated_affine(x, *MADE(x), inverse=True)`` takes to ``y``.

    The kernels find each hidden unit once, so this costs about one pass of the network, where
    iterating costs one for each column. The result has the dtype of ``y``, and no gradient.

    Args:
        y: ``(..., n)``. Column ``d`` has degree ``d``.
        weights: Those of `masked_linear`, one for each hidden layer and a last of ``2 n`` rows.
            Rows ``2 d`` and ``2 d + 1`` give the shift and the gate's logit of column ``d``, and
            have degree ``d``. Only this last layer is strict, and it has no activation.
        biases: One for each of the weights.
        degrees: Those of each hidden layer, of which there may be none.
    """
    place = Placement("y", y)
    if not y.is_floating_point() or y.ndim == 0:
        raise TypeError(f"y must be (..., n) floats, not {tuple(y.shape)} of {y.dtype}.")
    for name, tensors in (("weights", weights), ("biases", biases), ("degrees", degrees)):
        require_sequence(name, tensors)
    if not len(weights) == len(biases) == len(degrees) + 1:
        raise ValueError(
            f"weights and biases must each have {len(degrees) + 1} entries, one more than degrees, "
            f"not {len(weights)} and {len(biases)}."
        )
    n = below = y.shape[-1]
    for i, (weight, bias) in enumerate(zip(weights, biases, strict=True)):
        place.placed(f"weights[{i}]", weight, y.dtype)
        size = 2 * n if i == len(degrees) else (*weight.shape, 0)[0]
        if (weight.shape, place.placed(f"biases[{i}]", bias, y.dtype).shape) != (
            (size, below),
            (size,),
        ):
            raise ValueError(
                f"weights[{i}] and biases[{i}] must have shapes ({size}, {below}) and ({size},), "
                f"not {tuple(weight.shape)} and {tuple(bias.shape)}."
            )
        below = size
    wide = torch.promote_types(y.dtype, torch.float32)
    x: Tensor = _MADE_INVERSE(
        y.to(wide).reshape(y.shape[:-1].numel(), n),
        [weight.to(wide) for weight in weights],
        [bias.to(wide) for bias in biases],
        [
            checked_degrees(place, f"degrees[{i}]", own, weights[i].shape[0])
            for i, own in enumerate(degrees)
        ],
        activation_code(activation),
    )
    return x.view(y.shape).to(y.dtype)


def _check_alike(*tensors: Tensor) -> None:
    """Refuse direct calls of ``torch.ops.fastrbm`` that would be unsafe for the kernels."""
    kinds = {(tuple(x.shape), x.dtype, x.device) for x in tensors}
    if len(kinds) > 1 or tensors[0].ndim != 2 or tensors[0].dtype not in _WIDE:
        raise ValueError(MISFIT)


def _gated_affine(*arguments: Any) -> tuple[Tensor, Tensor]:
    step = Gated(*arguments)
    _check_alike(*step[:3])
    with without_autocast(step.x.device):
        return choose(step.x).gated_affine(step)


def _gradients(*arguments: Any) -> list[Tensor]:
    *fields, grad_y, grad_log_det = arguments
    step = Gated(*fields)
    _check_alike(*step[:3], grad_y, grad_log_det[:, None].expand(-1, grad_y.shape[-1]))
    with without_autocast(step.x.device):
        return choose(step.x).gated_affine_gradients(step, grad_y, grad_log_det)


def _made_inverse(*arguments: Any) -> Tensor:
    y, weights, biases, degrees, activation = arguments
    _check_alike(y)
    if not len(weights) == len(biases) == len(degrees) + 1:
        raise ValueError(MISFIT)
    network = Autoregression(y, weights, biases, [x.contiguous() for x in degrees], activation)
    for layer in network.layers(y):
        fitting(layer._replace(x=y.new_empty(0, len(layer.in_degrees))))
    with sampling_mode(y.device):
        return choose(y).made_inverse(network)


def _fake_gated_affine(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.shape[0])


def _fake_gradients(x: Tensor, *_: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for _ in range(3)]


def _fake_made_inverse(y: Tensor, *_: Any) -> Tensor:
    return y.new_empty(y.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.inverse = inputs
    ctx.forced = choice.forced()
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, grad_y: Tensor, grad_log_det: Tensor) -> tuple[Any, ...]:
    x, shift, gate_logit = ctx.saved_tensors
    step = Gated(x, shift, gate_logit, ctx.inverse)
    if wants_plain_gradients(grad_y) or wants_plain_gradients(grad_log_det):
        return *flows.gated_affine_gradients(step, grad_y, grad_log_det), None
    with choice.force(ctx.forced):
        return *_GRADIENTS(*step, grad_y, grad_log_det), None


_STEP = "Tensor x, Tensor shift, Tensor gate_logit, bool inverse"
_GATED_AFFINE = define(
    f"gated_affine({_STEP}) -> (Tensor, Tensor)", _gated_affine, _fake_gated_affine
)
_GRADIENTS = define(
    f"gated_affine_gradients({_STEP}, Tensor grad_y, Tensor grad_log_det) -> Tensor[]",
    _gradients,
    _fake_gradients,
)
torch.library.register_autograd(_GATED_AFFINE, _backward, setup_context=_save, lib=LIBRARY)
# It draws nothing, but like a sampler it carries no gradient.
_MADE_INVERSE = define_random(
    "made_inverse(Tensor y, Tensor[] weights, Tensor[] biases, Tensor[] degrees, int activation)"
    " -> Tensor",
    _made_inverse,
    _fake_made_inverse,
)
