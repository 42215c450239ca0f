"""A binary RBM's contrastive loss and its gradient in one pass of the CPU kernels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastrbm._backends.choice import without_autocast
from fastrbm.ops._layers import Bernoulli, Layer
from fastrbm.ops._library import is_plain, is_watched, wants_plain_gradients
from fastrbm.ops._shortcut import direct_backend


def fused_contrast(
    data: Tensor, samples: Tensor, shares: Tensor, weight: Tensor, layers: Sequence[Layer]
) -> tuple[Tensor, Tensor] | None:
    """Return the sum of the rows' free energies times ``shares``, and the energies, or else None.

    It serves only sparse binary rows, and only if a gradient is wanted in the parameters alone.
    """
    backend = direct_backend()
    biases: list[Any] = [x.bias for x in layers if type(x) is Bernoulli and x.scale is None]
    rows, parameters = (data, samples, shares), (weight, *biases)
    if not (
        backend
        and len(biases) == 2
        and all(is_plain(x) and x.is_cpu and x.dtype == torch.float32 for x in (*rows, *parameters))
        and torch.is_grad_enabled()
        and weight.requires_grad
        # Activation checkpointing must find the same tensors saved when it runs again.
        and torch._C._autograd._top_saved_tensors_default_hooks(False) is None
        and not any(x.requires_grad for x in rows)
        and (results := backend.contrast(*rows, *parameters))
    ):
        return None
    # The caller is free to overwrite a batch before the backward pass.
    return _Contrast.apply(results, data.clone(), samples, shares, *parameters), results[0]


class _Contrast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, results: list[Tensor], *tensors: Tensor) -> Tensor:
        energies, *ctx.gradients = results
        ctx.save_for_backward(*tensors)
        return energies @ tensors[2]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        data, samples, shares, *parameters = ctx.saved_tensors
        # Autograd copies a gradient unless it is the only holder, so they serve only once.
        gradients, ctx.gradients = ctx.gradients, None
        if gradients and not is_watched() and not wants_plain_gradients(grad):
            if (factor := grad.item()) != 1:
                torch._foreach_mul_(gradients, factor)
            return None, None, None, None, *gradients
        # These are differentiable, as a second derivative needs.
        visible, weight, biases = torch.cat([data, samples]), parameters[0], parameters[1:]
        with without_autocast(grad.device):
            means, factors = torch.addmm(biases[1], visible, weight).sigmoid(), -grad * shares
            gradients = visible.T @ (factors[:, None] * means), factors @ visible, factors @ means
        return None, None, None, None, *gradients
