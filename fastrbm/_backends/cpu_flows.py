"""The adapter from the ops of a flow to the native CPU module, which computes in float32."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastrbm._backends.cpu_native import Runtime, address, matrix, native
from fastrbm._backends.flows import Autoregression, Gated, Masked


def _layer(layer: Masked, x: Tensor, weight: Tensor) -> tuple[Any, ...]:
    degrees = address(layer.in_degrees, torch.int64), address(layer.out_degrees, torch.int64)
    sizes = *x.shape, weight.shape[0]
    return *sizes, matrix(x), matrix(weight), *degrees, layer.strict, layer.activation


def masked_linear(layer: Masked, runtime: Runtime) -> Tensor:
    x, weight = layer.x.float(), layer.weight.float()
    bias = None if layer.bias is None else layer.bias.float()
    result = x.new_empty(x.shape[0], weight.shape[0])
    native.masked_linear(_layer(layer, x, weight), matrix(bias), result.data_ptr(), runtime)
    return result.to(layer.x.dtype)


def masked_linear_gradients(
    layer: Masked, output: Tensor, grad: Tensor, needed: Sequence[bool], runtime: Runtime
) -> list[Tensor]:
    x, weight, grad = layer.x.float(), layer.weight.float(), grad.float()
    output = output.float() if layer.activation else grad
    shapes = x.shape, weight.shape, weight.shape[:1]
    results = [
        x.new_empty(shape) if wanted else None for shape, wanted in zip(shapes, needed, strict=True)
    ]
    places = [0 if result is None else result.data_ptr() for result in results]
    native.masked_linear_gradients(
        _layer(layer, x, weight), matrix(output), matrix(grad), *places, runtime
    )
    return [result.to(layer.x.dtype) for result in results if result is not None]


def _step(step: Gated) -> tuple[Any, ...]:
    return *step.x.shape, matrix(step.x), matrix(step.shift), matrix(step.gate_logit), step.inverse


def gated_affine(step: Gated, runtime: Runtime) -> tuple[Tensor, Tensor]:
    y, log_det = step.x.new_empty(step.x.shape), step.x.new_empty(step.x.shape[0])
    native.gated_affine(_step(step), y.data_ptr(), log_det.data_ptr(), runtime)
    return y, log_det


def gated_affine_gradients(
    step: Gated, grad_y: Tensor, grad_log_det: Tensor, runtime: Runtime
) -> list[Tensor]:
    results = [step.x.new_empty(step.x.shape) for _ in range(3)]
    places = [result.data_ptr() for result in results]
    native.gated_affine_gradients(
        _step(step), matrix(grad_y), matrix(grad_log_det), *places, runtime
    )
    return results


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
