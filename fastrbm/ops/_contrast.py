"""A binary RBM's contrastive loss and its gradient in one pass of the CPU kernels."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastrbm._backends.choice import forced, without_autocast
from fastrbm._backends.cpu_native import native
from fastrbm.ops._layers import Bernoulli, Layer
from fastrbm.ops._library import is_plain, is_watched, wants_plain_gradients
from fastrbm.ops._shortcut import (
    brief_key,
    is_barred,
    ordinary_call,
    recorder,
    wants_one_node,
)

LARGEST_FLOAT = torch.finfo(torch.float32).max
# A matrix product sums so many rows in registers, and with so many weights a second pass is dear.
_ONE_BLOCK, _UNCACHED = 128, 2**18
_IN_MEMORY, _BAND = 2**22, 512


def fused_contrast(
    data: Any, samples: Any, shares: Tensor, weight: Tensor, layers: Sequence[Layer]
) -> tuple[Tensor, Tensor] | None:
    """Return the sum of the rows' free energies times ``shares``, and the energies, or else None.

    It serves sparse or few binary rows, if a gradient is wanted in the parameters alone.
    """
    biases: list[Any] = [x.bias for x in layers if type(x) is Bernoulli and x.scale is None]
    return contrast(data, samples, shares, (weight, *biases)) if len(biases) == 2 else None


def contrast(
    data: Tensor, samples: Tensor, shares: Tensor, parameters: Sequence[Tensor]
) -> tuple[Tensor, Tensor] | None:
    """As `fused_contrast`, from a weight and two biases."""
    if not (
        not is_barred()
        and native.is_cpu_float(parameters[0])
        and wants_one_node()
        and parameters[0].requires_grad
        and not torch._C._any_requires_grad(data, samples, shares)
    ):
        return None
    if not (results := native.contrast(data, samples, parameters, shares, forced())):
        return None
    # The caller is free to overwrite a batch before the backward pass.
    return _record(results, data.clone(), samples, shares, *parameters), results[0]


def take_gradients(ctx: Any, grad: Tensor) -> Sequence[Tensor]:
    """Return those that a kernel left in ``ctx.gradients``, times ``grad``, if they will do."""
    # Autograd copies a gradient unless it is the only holder, so they serve only once.
    gradients: list[Tensor] | None = ctx.gradients
    ctx.gradients = None
    if not gradients or is_watched() or wants_plain_gradients(grad):
        return ()
    if (factor := grad.item()) != 1:
        torch._foreach_mul_(gradients, factor)
    return gradients


class _Contrast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, results: list[Tensor], *tensors: Tensor) -> Tensor:
        ctx.to_save, ctx.gradients = tensors, results[1:4]
        return results[4]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        data, samples, shares, *parameters = ctx.saved_tensors
        if gradients := take_gradients(ctx, grad):
            return None, None, None, None, *gradients
        # These are differentiable, as a second derivative needs.
        visible, weight, biases = torch.cat([data, samples]), parameters[0], parameters[1:]
        with without_autocast(grad.device):
            means, factors = torch.addmm(biases[1], visible, weight).sigmoid(), -grad * shares
            gradients = visible.T @ (factors[:, None] * means), factors @ visible, factors @ means
        return None, None, None, None, *gradients


_record = recorder(_Contrast)


def swept(
    data: Tensor,
    chains: Tensor,
    parameters: Sequence[Tensor],
    steps: int,
    generator: torch.Generator | None,
    threads: int = 0,
    lowest: Layer | None = None,
) -> tuple[Tensor, ...] | None:
    """Return the new state of an RBM's chains, if they and the batch need no conversion.

    The visibles are bits, unless their layer is given as ``lowest``.
    """
    weight, visible_bias, hidden_bias = parameters
    layers = lowest or Bernoulli(visible_bias), Bernoulli(hidden_bias)
    call = ordinary_call(steps, (chains, None), (weight,), layers, None, None, threads)
    if not (
        call
        and is_plain(data)
        and native.is_cpu_float(data)
        and data.ndim == chains.ndim == 2
        and (shape := data.shape)[0]
        and shape[1] == weight.shape[0]
    ):
        return None
    state = call.gibbs(*brief_key(generator, None).tolist(), steps)
    return tuple(state) if state else None


def descend(
    data: Tensor,
    chains: Tensor,
    parameters: Sequence[Tensor],
    steps: int,
    rate: float,
    generator: torch.Generator | None,
) -> tuple[Tensor, ...] | None:
    """Sweep a binary RBM's chains, and move its weight and biases down the contrast, in place.

    Returns the new state, or else None with the parameters as they were: the arguments then need
    a conversion or an error.
    """
    # Each step rewrites the weights. For one row, threads can lose more by fetching them from each
    # other's caches than they gain, until no cache holds them.
    online = steps == 1 and isinstance(data, Tensor) and data.shape[:1] == chains.shape[:1] == (1,)
    threads = 1 if online and parameters[0].numel() < _IN_MEMORY else 0
    if not (
        rate <= LARGEST_FLOAT
        and (state := swept(data, chains, parameters, steps, generator, threads))
    ):
        return None
    if native.descend(data, state[0], parameters, rate, threads, forced()):
        torch._C._increment_version(parameters)
        return state
    weight, visible_bias, hidden_bias = (x.detach() for x in parameters)
    rows = torch.cat([data.detach(), state[0]])
    low, high = rows.aminmax()
    if not 0 <= low.item() <= high.item() <= 1:
        return None
    shares = equal_shares(data.shape[0], chains.shape[0])
    with without_autocast(weight.device):
        means = torch.addmm(hidden_bias, rows, weight).sigmoid_()
        # A BLAS may add each row's share to its target in turn, where it would be rounded away.
        visible_bias.add_(shares @ rows, alpha=rate)
        hidden_bias.add_(shares @ means, alpha=rate)
        add_product(weight, rows.T, means.mul_(shares.unsqueeze(1)), rate)
    return state


def add_product(weight: Tensor, left: Tensor, right: Tensor, rate: float) -> None:
    """Add ``rate * left @ right`` in one rounding, and where that is safe in one pass."""
    if left.shape[1] <= _ONE_BLOCK and weight.numel() >= _UNCACHED:
        weight.addmm_(left, right, alpha=rate)
    elif weight.numel() < _IN_MEMORY or left.shape[1] > _BAND:
        weight.add_(left @ right, alpha=rate)
    else:
        # Fresh pages for a whole product would cost a good part of a shallow one's time.
        product = weight.new_empty(min(_BAND, len(weight)), weight.shape[1])
        for band, factor in zip(weight.split(_BAND), left.split(_BAND), strict=True):
            band.add_(torch.mm(factor, right, out=product[: len(band)]), alpha=rate)


@functools.lru_cache(8)
@torch.inference_mode(False)
def equal_shares(n_rows: int, n_chains: int) -> Tensor:
    shares = torch.full((n_rows + n_chains,), 1 / n_rows, dtype=torch.float32, device="cpu")
    shares[n_rows:] = -1 / n_chains
    return shares
