"""The host side of the kernels for a model with a categorical layer."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fastrbm._backends import operands
from fastrbm._backends.triton.kernels import sites
from fastrbm._backends.triton.kernels.terms import INTERPRETED
from fastrbm._backends.triton.launch import Launch
from fastrbm._backends.triton.tiles import GATHERING, SITES, Tile


def _fill(kernel: Any, tile: Tile, out: Tensor, *arguments: Any) -> None:
    rows, columns = out.shape
    height = min(1 << (rows - 1).bit_length(), 2**13) if INTERPRETED else tile.rows
    across = -(-columns // tile.units)
    Launch(
        kernel,
        -(-rows // height) * across,
        tile,
        rows,
        columns,
        across,
        *arguments,
        out,
        height,
        tile.units,
    )()


@dataclass(frozen=True)
class SiteKernels:
    name = "triton"

    def gather_rows(self, indices: Tensor, weight: Tensor, out: Tensor) -> None:
        counts = len(weight) // indices.shape[1], indices.shape[1]
        _fill(sites.gather_rows, GATHERING, out, *counts, indices, operands.matrix(weight))

    def draw(self, logits: Tensor, key: Tensor, offset: int, out: Tensor) -> None:
        _fill(sites.draw, SITES, out, logits.shape[1] // out.shape[1], offset, logits, key)
