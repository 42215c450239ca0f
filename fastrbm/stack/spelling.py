"""Numbering the states of the odd or the even layers of a stack, by bits."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from fastrbm.units.linear import Linear
from fastrbm.units.spin import Spin
from fastrbm.units.states import categories_of
from fastrbm.units.unit import Unit
from fastrbm.views.protocol import UNCOUNTABLE


class Spelling(NamedTuple):
    layers: Sequence[Unit]
    parity: int
    bits: list[int]  # For each layer of that parity

    @classmethod
    def of(cls, layers: Sequence[Unit], widths: Sequence[int]) -> Self:
        """Choose the parity that has the fewer states."""
        bits = [
            n * max((categories_of(x) - 1).bit_length(), 1)
            if isinstance(x, Linear)
            else UNCOUNTABLE
            for x, n in zip(layers, widths, strict=True)
        ]
        parity = int(sum(bits[1::2]) <= sum(bits[::2]))
        return cls(layers, parity, bits[parity::2])

    def state(self, bits: Tensor) -> tuple[list[Tensor | None], Tensor]:
        """Return the layers that rows of float64 bits stand for, and whether they are a state."""
        state: list[Tensor | None] = [None] * len(self.layers)
        is_state = torch.ones_like(bits[..., 0], dtype=torch.bool)
        for i, x in enumerate(bits.split(self.bits, dim=-1)):
            layer = self.layers[index := self.parity + 2 * i]
            if (categories := categories_of(layer)) > 1:
                digits = x.long().unflatten(-1, (-1, (categories - 1).bit_length()))
                x = (digits << torch.arange(digits.shape[-1], device=x.device)).sum(-1)
                is_state &= (x < categories).all(-1)
            state[index] = 2 * x - 1 if isinstance(layer, Spin) else x
        return state, is_state
