"""Shuffled batches of a data set."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fastrbm import _data, _sequences
from fastrbm._arguments import count, generator_device
from fastrbm.models.model import Model
from fastrbm.models.recurrent import Recurrent

# By default a batch of sequences has about a 32nd of the frames, but at most this many.
_MOST_FRAMES = 1024


class Batches:
    """One epoch each time it is iterated, as the arguments of a loss.

    The data stays in its own dtype and on its device. ``rows`` has all its rows or frames.
    """

    def __init__(
        self,
        model: Model | Recurrent,
        data: Any,
        lengths: Any,
        batch_size: int | None,
        generator: torch.Generator | None,
    ) -> None:
        self.like, self.generator = next(model.parameters()), generator
        self.device, binary = generator_device(generator, self.like.device), model.machine.binary
        self.lengths: Tensor | None = None
        if isinstance(model, Recurrent):
            sequences = _sequences.as_sequences("data", data, lengths, model.n_visible)
            _sequences.check_values("data", sequences, self.like.dtype, binary=binary)
            self.rows = _data.as_rows("data", sequences.rows(), model.n_visible).detach()
            used = sequences.lengths > 0
            self.items, self.lengths = sequences.frames.detach()[used], sequences.lengths[used]
            frames = min(_MOST_FRAMES, max(16, len(self.rows) // 32))
            default = math.ceil(frames * len(self.items) / len(self.rows))
        elif lengths is not None:
            raise ValueError("lengths applies only to a Recurrent model.")
        else:
            self.items = self.rows = model.checked_rows("data", data).detach()
            default = min(128, max(16, len(self.rows) // 32))
        self.size = count("batch_size", default if batch_size is None else batch_size)
        # Even sizes, because a last batch of one row would count as much as a full one.
        self.count = math.ceil(len(self.items) / self.size)
        self.probabilities = binary and any(
            ((chunk != 0) & (chunk != 1)).any() for chunk in _data.chunks(self.rows)
        )
        self.noise: Tensor | None = None  # A standard deviation to add to each column

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[tuple[Tensor, ...]]:
        order = torch.randperm(len(self.items), generator=self.generator, device=self.device)
        return map(self._take, order.tensor_split(self.count))

    def another(self) -> tuple[Tensor, ...]:
        """Return a batch that is drawn independently of the epoch's."""
        shape = (min(self.size, len(self.items)),)
        return self._take(
            torch.randint(len(self.items), shape, generator=self.generator, device=self.device)
        )

    def _take(self, indices: Tensor) -> tuple[Tensor, ...]:
        indices = indices.to(self.items.device)
        if self.lengths is None:
            return (self._drawn(self.items[indices]),)
        lengths = self.lengths[indices]
        return self._drawn(self.items[indices, : int(lengths.max())]), lengths

    def _drawn(self, batch: Tensor) -> Tensor:
        batch = batch.to(self.like)
        if self.probabilities:
            uniform = torch.rand(batch.shape, generator=self.generator, device=self.device)
            return (uniform.to(batch.device) < batch).to(batch)
        if self.noise is not None:
            normal = torch.randn(batch.shape, generator=self.generator, device=self.device)
            return batch.addcmul(normal.to(batch), self.noise.to(batch))
        return batch
