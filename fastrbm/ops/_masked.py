"""A linear layer under an autoregressive mask, with its derivatives."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from fastrbm._backends import choice, flows
from fastrbm._backends.choice import autocasting, choose, without_autocast
from fastrbm._backends.flows import Masked
from fastrbm.ops._checks import Placement
from fastrbm.ops._crossing import MISFIT
from fastrbm.ops._library import LIBRARY, define, is_transformed, wants_plain_gradients

_FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def masked_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    in_degrees: Tensor | Sequence[int],
    out_degrees: Tensor | Sequence[int],
    strict: bool = False,
    activation: str | None = None,
) -> Tensor:
    """Return ``activation(linear(x, weight * mask, bias))``: ``(..., in) -> (..., out)``.

    Output ``o`` sees input ``i`` where ``out_degrees[o] >= in_degrees[i]``. Ascending degrees are
    fast, as the kernels skip the empty part of the mask; any degrees are correct. The masked
    weights have no effect, whatever they hold, and get a gradient of zero. Like ``nn.Linear``, it
    follows autocast.

    Args:
        weight: ``(out, in)``.
        strict: Compare the degrees with ``>``.
        activation: None, "relu", "tanh", "sigmoid" or "elu".

    Example:
        >>> degrees = torch.arange(3)
        >>> masked_linear(torch.ones(3), torch.ones(3, 3), in_degrees=degrees, out_degrees=degrees)
        tensor([1., 2., 3.])
    """
    place = Placement("weight", weight)
    if weight.ndim != 2:
        raise ValueError(f"weight must be an (out, in) matrix, not of shape {tuple(weight.shape)}.")
    (n_out, n_in), dtype = weight.shape, weight.dtype
    if dtype not in _FLOATS:
        raise TypeError(f"weight must have a floating-point dtype, not {dtype}.")
    cast = dtype != torch.float64 and autocasting(place.device)
    dtype = torch.get_autocast_dtype(place.device.type) if cast else dtype

    def floats(name: str, tensor: Tensor) -> Tensor:
        own = place.placed(name, tensor).dtype
        if own != dtype and not (cast and own in _FLOATS and own != torch.float64):
            raise TypeError(f"{name} has dtype {own}, but weight has {weight.dtype}.")
        return tensor.to(dtype)

    x, bias = floats("x", x), None if bias is None else floats("bias", bias)
    if x.shape[-1:] != (n_in,):
        raise ValueError(f"x must have shape (..., {n_in}) to match weight, not {tuple(x.shape)}.")
    if bias is not None and bias.shape != (n_out,):
        raise ValueError(f"bias must have shape ({n_out},), not {tuple(bias.shape)}.")
    layer = Masked(
        x if x.ndim == 2 else x.reshape(x.shape[:-1].numel(), n_in),
        weight.to(dtype),
        bias,
        checked_degrees(place, "in_degrees", in_degrees, n_in),
        checked_degrees(place, "out_degrees", out_degrees, n_out),
        bool(strict),
        activation_code(activation),
    )
    result: Tensor = flows.masked_linear(layer) if is_transformed() else _MASKED_LINEAR(*layer)
    return result if x.ndim == 2 else result.view(*x.shape[:-1], n_out)


def activation_code(activation: str | None) -> int:
    if not isinstance(activation, str | None) or activation not in flows.ACTIVATION_NAMES:
        names = ", ".join(map(repr, flows.ACTIVATION_NAMES))
        raise ValueError(f"activation must be one of {names}, not {activation!r}.")
    return flows.ACTIVATION_NAMES.index(activation)


def checked_degrees(
    place: Placement, name: str, degrees: Tensor | Sequence[int], size: int
) -> Tensor:
    if not isinstance(degrees, Tensor):
        try:
            degrees = torch.tensor(degrees, device=place.device)
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(f"{name} must be a tensor or a list of integers.") from error
    if place.placed(name, degrees).dtype not in _INTEGERS and degrees.numel():
        raise TypeError(f"{name} must hold integers, not {degrees.dtype}.")
    if degrees.shape != (size,):
        raise ValueError(f"{name} must have shape ({size},), not {tuple(degrees.shape)}.")
    return degrees.long()


def fitting(layer: Masked) -> Masked:
    """Refuse direct calls of ``torch.ops.fastrbm`` that would be unsafe for the kernels."""
    x, weight, bias, in_degrees, out_degrees, strict, activation = layer
    floats = [x, weight] if bias is None else [x, weight, bias]
    if not (
        x.ndim == 2
        and weight.ndim == 2
        and weight.shape == out_degrees.shape + in_degrees.shape == (len(weight), x.shape[1])
        and (bias is None or bias.shape == out_degrees.shape)
        and in_degrees.shape == x.shape[1:]
        and in_degrees.dtype == out_degrees.dtype == torch.int64
        and weight.dtype in _FLOATS
        and all(y.dtype == weight.dtype for y in floats)
        and all(y.device == x.device for y in (*floats, in_degrees, out_degrees))
        and 0 <= activation < len(flows.ACTIVATION_NAMES)
    ):
        raise ValueError(MISFIT)
    degrees = in_degrees.contiguous(), out_degrees.contiguous()
    return Masked(x, weight, bias, *degrees, strict, activation)


def _masked_linear(*arguments: Any) -> Tensor:
    layer = fitting(Masked(*arguments))
    with without_autocast(layer.x.device):
        return choose(layer.weight).masked_linear(layer)


def _gradients(*arguments: Any) -> list[Tensor]:
    *fields, output, grad, needed = arguments
    layer = fitting(Masked(*fields))
    like = (len(layer.x), len(layer.weight)), layer.x.dtype, layer.x.device
    if len(needed) != 3 or any((y.shape, y.dtype, y.device) != like for y in (output, grad)):
        raise ValueError(MISFIT)
    with without_autocast(grad.device):
        return choose(layer.weight).masked_linear_gradients(layer, output, grad, needed)


def _fake_masked_linear(x: Tensor, weight: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0])


def _fake_gradients(x: Tensor, weight: Tensor, *others: Any) -> list[Tensor]:
    shapes = x.shape, weight.shape, weight.shape[:1]
    return [x.new_empty(shape) for shape in compress(shapes, others[-1])]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, _, in_degrees, out_degrees, ctx.strict, ctx.activation = inputs
    ctx.forced = choice.forced()
    # Without an activation the result is not needed, so the caller may write to it.
    ctx.save_for_backward(x, weight, in_degrees, out_degrees, output if ctx.activation else None)


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    x, weight, in_degrees, out_degrees, output = ctx.saved_tensors
    layer = Masked(x, weight, None, in_degrees, out_degrees, ctx.strict, ctx.activation)
    arguments = grad if output is None else output, grad, [*ctx.needs_input_grad, False][:3]
    if wants_plain_gradients(grad):
        with without_autocast(grad.device):
            results = iter(flows.masked_linear_gradients(layer, *arguments))
    else:
        # Autograd runs this in a thread of its own, or after the caller's block has ended.
        with choice.force(ctx.forced):
            results = iter(_GRADIENTS(*layer, *arguments))
    return *(next(results) if wanted else None for wanted in arguments[-1]), None, None, None, None


_LAYER = (
    "Tensor x, Tensor weight, Tensor? bias, Tensor in_degrees, Tensor out_degrees, bool strict, "
    "int activation"
)
_MASKED_LINEAR = define(f"masked_linear({_LAYER}) -> Tensor", _masked_linear, _fake_masked_linear)
_GRADIENTS = define(
    f"masked_linear_gradients({_LAYER}, Tensor output, Tensor grad, bool[] needed) -> Tensor[]",
    _gradients,
    _fake_gradients,
)
torch.library.register_autograd(_MASKED_LINEAR, _backward, setup_context=_save, lib=LIBRARY)
