"""Layers as an op's schema can take them: one list of tensors, and a code for each layer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastrbm.units.categorical import Categorical
from fastrbm.units.states import categories_of
from fastrbm.units.unit import FUSED, Unit

# A code is the sum of the kind, these times the number of tensors, this if the last is a scale, and
# this times any categories. A kind without kernels cannot cross a schema, and is its own code.
TENSOR, SCALED, CATEGORY = 16, 128, 256
Codes = Sequence[Any]


def flatten(layers: Sequence[Unit]) -> tuple[list[Tensor], list[Any]]:
    tensors: list[Tensor] = []
    codes: list[Any] = []
    for layer in layers:
        own, categories = layer.tensors(), categories_of(layer)
        tensors += own.values()
        flags = TENSOR * len(own) + SCALED * ("scale" in own)
        flags += CATEGORY * categories if categories > 1 else 0
        codes.append(layer if layer.kind is None else layer.kind + flags)
    return tensors, codes


def are_fused(codes: Codes) -> bool:
    return not any([isinstance(code, Unit) for code in codes])  # noqa: C419


def unflatten(tensors: Sequence[Tensor], codes: Codes) -> list[Unit]:
    counts = [len(x.tensors()) if isinstance(x, Unit) else x % SCALED // TENSOR for x in codes]
    if sum(counts) != len(tensors):
        raise ValueError(f"The layers' codes call for {sum(counts)} tensors, not {len(tensors)}.")
    layers: list[Unit] = []
    start = 0
    for code, count in zip(codes, counts, strict=True):
        own, start = list(tensors[start : start + count]), start + count
        if isinstance(code, Unit):
            layers.append(code.with_tensors(own))
        else:
            scale = own.pop() if code & SCALED else None
            layers.append(built(code % TENSOR, own, scale, code // CATEGORY))
    return layers


def built(kind: int, parameters: Sequence[Tensor], scale: Tensor | None, categories: int) -> Unit:
    if kind != Categorical.kind:
        return FUSED[kind](*parameters, scale=scale)  # type: ignore[call-arg]
    (bias,) = parameters
    return Categorical(torch.unflatten(bias, -1, (bias.shape[-1] // categories, categories)))
