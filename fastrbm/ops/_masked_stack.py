"""Masked layers one after another, as one node of autograd.

On a few rows, a module's call and a node cost more than a layer's products.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastrbm._backends import choice
from fastrbm._backends.cpu_native import native
from fastrbm._backends.flows import ACTIVATION_NAMES
from fastrbm.ops._flow_checks import activation_code
from fastrbm.ops._masked import gradients_from_saved, masked_linear
from fastrbm.ops._shortcut import recorder, wants_one_node

# Weight, bias, in_degrees, out_degrees, strict and activation, as `masked_linear` takes them.
MaskedArguments = tuple[Any, Any, Any, Any, bool, str | None]


def masked_stack(x: Tensor, layers: Sequence[MaskedArguments]) -> Tensor | None:
    """Return `masked_linear` of each layer in turn, or else None. The shortcut must be open."""
    # A first layer that learns nothing need not keep its input, as the node would.
    learns = torch._C._any_requires_grad(x, layers[0][0])
    if not (learns and wants_one_node()) or torch._C._is_any_autocast_enabled():
        return None
    values, options, forced = [x], [], choice.forced()
    parameters: list[Tensor] = []
    degrees: list[Tensor] = []
    for weight, bias, ins, outs, strict, activation in layers:
        code = activation_code(activation)
        output = native.masked_linear(values[-1], weight, bias, ins, outs, strict, code, forced)
        if output is None:
            return None
        values.append(output)
        parameters += weight, bias
        degrees += ins, outs
        options.append((strict, code, forced))
    # Without an activation the result is not needed, so the caller may write to it.
    saved = *values[:-1], output if code else None, *parameters, *degrees
    result: Tensor = _record(x, *parameters, (saved, options, output))
    return result


class _Stacked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        ctx.to_save, ctx.options, output = arguments[-1]
        return output

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        saved, depth, needed = ctx.saved_tensors, len(ctx.options), ctx.needs_input_grad
        values, parameters = list(saved[: depth + 1]), saved[depth + 1 : 3 * depth + 1]
        degrees = saved[3 * depth + 1 :]
        # The saved hidden values are constants, which will not do for a second derivative.
        recomputed = ctx.options[:-1] if torch.is_grad_enabled() else []
        for i, (strict, code, forced) in enumerate(recomputed):
            with choice.force(forced), choice.without_autocast(grad.device):
                values[i + 1] = masked_linear(
                    values[i],
                    *parameters[2 * i : 2 * i + 2],
                    in_degrees=degrees[2 * i],
                    out_degrees=degrees[2 * i + 1],
                    strict=strict,
                    activation=ACTIVATION_NAMES[code],
                )
        results: list[Tensor | None] = [None] * len(needed)
        for i in reversed(range(depth)):
            wanted = i > 0 or needed[0], needed[2 * i + 1], needed[2 * i + 2]
            own = values[i], parameters[2 * i], degrees[2 * i], degrees[2 * i + 1], values[i + 1]
            found = gradients_from_saved(ctx.options[i], own, wanted, grad)
            grad, results[2 * i + 1], results[2 * i + 2] = found
        return grad, *results[1:]


_record = recorder(_Stacked)
