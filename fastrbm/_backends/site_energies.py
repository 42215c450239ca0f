"""Energies with a categorical layer on a GPU: the reference's, over a family's gathering kernel."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from fastrbm._backends import operands
from fastrbm._backends.reference import ReferenceBackend


@dataclass(frozen=True)
class SiteEnergies(ReferenceBackend):
    """``fill(indices, weight, out)`` does as `gathering.gather_rows`, for contiguous matrices."""

    name: str = field()  # Without the reference's as a default
    fill: Callable[[Tensor, Tensor, Tensor], None]

    def gather(self, indices: Tensor, weight: Tensor) -> Tensor:
        rows = indices.reshape(-1, indices.shape[-1]).contiguous()
        out = operands.empty(weight, (len(rows), weight.shape[1]))
        self.fill(rows, weight, out)
        return out.view(*indices.shape[:-1], -1)
