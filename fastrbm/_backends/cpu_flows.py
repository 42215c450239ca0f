"""The adapter from the ops of a flow to the native CPU module, which computes in float32."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastrbm._backends.cpu_native import Runtime, address, matrix, native
from fastrbm._backends.flows import Autoregression, Gated, Masked


def masked_linear(layer: Masked, runtime: Runtime) -> Tensor:
    x, weight, bias, *mask = layer
    bias = None if bias is None else bias.float()
    result: Tensor = native.masked_linear(x.float(), weight.float(), bias, *mask, runtime)
    return result.to(x.dtype)


def masked_linear_gradients(
    layer: Masked, output: Tensor, grad: Tensor, needed: Sequence[bool], runtime: Runtime
) -> list[Tensor]:
    x, weight, _, in_degrees, out_degrees, *options = layer
    y = output.float() if layer.activation else None
    saved = x.float(), weight.float(), in_degrees, out_degrees, y
    results = native.masked_linear_gradients(saved, grad.float(), needed, *options, runtime)
    return [result.to(x.dtype) for result in results if result is not None]


def gated_affine(step: Gated, runtime: Runtime) -> tuple[Tensor, Tensor]:
    y, log_det = native.gated_affine(*step, runtime)
    return y, log_det


def gated_affine_gradients(
    step: Gated, grad_y: Tensor, grad_log_det: Tensor, runtime: Runtime
) -> list[Tensor]:
    return list(native.gated_affine_gradients(*step, grad_y, grad_log_det, runtime))


def made_inverse(network: Autoregression, runtime: Runtime) -> Tensor:
    y, weights, biases, degrees, activation = network
    places = [*(address(own, torch.int64) for own in degrees), 0]
    layers = [
        (weight.shape[0], matrix(weight), matrix(bias), place)
        for weight, bias, place in zip(weights, biases, places, strict=True)
    ]
    x = y.new_empty(y.shape)
    native.made_inverse(matrix(y), *y.shape, layers, activation, x.data_ptr(), runtime)
    return x
