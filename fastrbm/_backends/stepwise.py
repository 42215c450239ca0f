"""Models with a categorical layer on a GPU: the reference's steps, over three kernels of a family.

A softmax spans the tiles of the fused kernels, and indices are no operand of a tensor core. So the
fields of the other layers, and the log-weights, are torch's.
"""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from fastrbm._backends import operands
from fastrbm._backends.reference import ReferenceBackend
from fastrbm._backends.units import CategoricalUnits, GaussianUnits, SpinUnits, Units, categories_of


class SiteKernels(Protocol):
    """Each fills ``out``. All are contiguous matrices, but for the weight."""

    @property
    def name(self) -> str: ...

    def gather_rows(self, indices: Tensor, weight: Tensor, out: Tensor) -> None:
        """As `gathering.gather_rows`."""

    def draw(self, logits: Tensor, key: Tensor, offset: int, out: Tensor) -> None:
        """Draw indices, or bits if ``out`` has floats, at the key's position plus ``offset``."""


@dataclass(frozen=True)
class Stepwise(ReferenceBackend):
    kernels: SiteKernels

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.kernels.name

    def gather(self, indices: Tensor, weight: Tensor) -> Tensor:
        rows = indices.reshape(-1, indices.shape[-1]).contiguous()
        out = operands.empty(weight, (len(rows), weight.shape[1]))
        self.kernels.gather_rows(rows, weight, out)
        return out.view(*indices.shape[:-1], -1)

    def draw(self, layer: Units, tilt: Tensor, key: Tensor, step: int, index: int) -> Tensor:
        if isinstance(layer, GaussianUnits):
            return super().draw(layer, tilt, key, step, index)
        logits, spins = layer.bias + tilt, isinstance(layer, SpinUnits)
        rows = (2 * logits if spins else logits).reshape(-1, logits.shape[-1]).contiguous()
        dtype = torch.int64 if isinstance(layer, CategoricalUnits) else None
        out = operands.empty(rows, (len(rows), rows.shape[1] // categories_of(layer)), dtype)
        self.kernels.draw(rows, key.contiguous(), step + (index << 48), out)
        return (2 * out - 1 if spins else out).view(*logits.shape[:-1], -1)
