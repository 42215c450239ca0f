"""The adapter from the ops of a flow to the native CPU module, which computes in float32."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastrbm._backends.cpu_native import Runtime, address, matrix, native
from fastrbm._backends.flows import Masked


def _described(layer: Masked, x: Tensor, weight: Tensor) -> tuple[Any, ...]:
    degrees = address(layer.in_degrees, torch.int64), address(layer.out_degrees, torch.int64)
    sizes = *x.shape, weight.shape[0]
    return *sizes, matrix(x), matrix(weight), *degrees, layer.strict, layer.activation


def masked_linear(layer: Masked, runtime: Runtime) -> Tensor:
    x, weight = layer.x.float(), layer.weight.float()
    bias = None if layer.bias is None else layer.bias.float()
    result = x.new_empty(x.shape[0], weight.shape[0])
    native.masked_linear(_described(layer, x, weight), matrix(bias), result.data_ptr(), runtime)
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
        _described(layer, x, weight), matrix(output), matrix(grad), *places, runtime
    )
    return [result.to(layer.x.dtype) for result in results if result is not None]
