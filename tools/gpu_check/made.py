"""One step of a flow, on fastrbm's ops and as plain torch would write it."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from fastrbm import ops


class Made:
    """A MADE with ELU, whose hidden degrees ascend and are spread evenly over the columns."""

    def __init__(self, weights: Sequence[Tensor], biases: Sequence[Tensor]) -> None:
        self.weights, self.biases = list(weights), list(biases)
        n, device = weights[0].shape[1], weights[0].device
        columns = torch.arange(n, device=device)
        self.hidden = [
            torch.arange(len(x), device=device) * (n - 1) // len(x) for x in weights[:-1]
        ]
        self.degrees = list(pairwise([columns, *self.hidden, columns.repeat_interleave(2)]))
        self.masks = [above[:, None] >= below for below, above in self.degrees[:-1]]
        self.masks.append(self.degrees[-1][1][:, None] > self.degrees[-1][0])

    def pairs(self, x: Tensor) -> Tensor:
        for i, (below, above) in enumerate(self.degrees):
            last = i == len(self.hidden)
            x = ops.masked_linear(
                *(x, self.weights[i], self.biases[i]),
                in_degrees=below,
                out_degrees=above,
                strict=last,
                activation=None if last else "elu",
            )
        return x

    def encode(self, x: Tensor) -> tuple[Tensor, Tensor]:
        pairs = self.pairs(x)
        return ops.gated_affine(x, pairs[:, 0::2], pairs[:, 1::2], inverse=True)

    def invert(self, y: Tensor) -> Tensor:
        return ops.made_inverse(y, self.weights, self.biases, degrees=self.hidden, activation="elu")

    def plain_pairs(self, x: Tensor, weights: Sequence[Tensor] | None = None) -> Tensor:
        """``weights`` are masked already."""
        *hidden, last = zip(weights or self._masked(), self.biases, strict=True)
        for weight, bias in hidden:
            x = functional.elu(functional.linear(x, weight, bias))
        return functional.linear(x, *last)

    @torch.no_grad()
    def plain_invert(self, y: Tensor) -> Tensor:
        x, weights = y, self._masked()
        for _ in range(y.shape[1]):
            pairs = self.plain_pairs(x, weights)
            x = torch.lerp(pairs[:, 0::2], y, pairs[:, 1::2].sigmoid())
        return x

    def _masked(self) -> list[Tensor]:
        return [weight * mask for weight, mask in zip(self.weights, self.masks, strict=True)]
