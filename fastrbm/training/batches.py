"""Shuffled batches of a data set."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fastrbm import _data
from fastrbm._arguments import count, generator_device
from fastrbm.views.layered import LayeredView


class Batches:
    """One epoch each time it is iterated. The rows stay in their own dtype and on their device."""

    def __init__(
        self,
        view: LayeredView,
        data: Any,
        batch_size: int | None,
        generator: torch.Generator | None,
    ) -> None:
        self.rows = view.rows("data", data).detach()
        self.like, self.generator = view.weights[0], generator
        self.device = generator_device(generator, self.like.device)
        if batch_size is None:
            batch_size = min(128, max(16, len(self.rows) // 32))
        self.size = count("batch_size", batch_size)
        # Even sizes, because a last batch of one row would count as much as a full one.
        self.count = math.ceil(len(self.rows) / self.size)
        self.probabilities = view.binary and any(
            ((chunk != 0) & (chunk != 1)).any() for chunk in _data.chunks(self.rows)
        )

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Tensor]:
        order = torch.randperm(len(self.rows), generator=self.generator, device=self.device)
        return map(self._take, order.tensor_split(self.count))

    def another(self) -> Tensor:
        """Return a batch that is drawn independently of the epoch's."""
        shape = (min(self.size, len(self.rows)),)
        return self._take(
            torch.randint(len(self.rows), shape, generator=self.generator, device=self.device)
        )

    def _take(self, indices: Tensor) -> Tensor:
        batch = self.rows[indices.to(self.rows.device)].to(self.like)
        if self.probabilities:
            uniform = torch.rand(batch.shape, generator=self.generator, device=self.device)
            batch = (uniform.to(batch.device) < batch).to(batch)
        return batch
