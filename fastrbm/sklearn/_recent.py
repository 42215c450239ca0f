"""The latest rows of a stream, and the stand-ins that take their place in a pickle."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastrbm import PIAF, Scaled
from fastrbm._ranks import seeded
from fastrbm.training import memory

MOST_ROWS = 1024

# A smaller batch is filled up with recent rows. The chains jump to the modes of the batch, so it
# must show them all.
_FULL_BATCH = 64


class Recent(NamedTuple):
    """Rows in the data's units, the oldest first."""

    rows: Tensor
    n_new: int = 0  # The last ones, which are data and no stand-ins
    n_streamed: int = 0  # The last ones, which came from `partial_fit` or stand for such rows
    n_unseen: int = 0  # The last ones, which the model's memory of its modes has not seen

    @classmethod
    def of(cls, rows: Tensor) -> "Recent":
        return cls(rows[:0]).extended(rows)

    def extended(self, new: Tensor) -> "Recent":
        rows = torch.cat([self.rows, new])[-MOST_ROWS:]
        return Recent(rows, *(min(n + len(new), len(rows)) for n in self[1:]))

    def filled(self, batch: Tensor, generator: torch.Generator) -> Tensor:
        shape = (max(0, _FULL_BATCH - len(batch)),)
        picks = torch.randint(len(self.rows), shape, generator=generator, device="cpu")
        return torch.cat([batch, self.rows[picks]])

    def resampled(self, model: Scaled, seed: int) -> "Recent":
        """Put a sample of the model, from the same mode, in the place of each row of data."""
        if not self.n_new:
            return self
        view, old = model.view(), self.rows[: -self.n_new]
        start = view.start(view.rows("X", self.rows[-self.n_new :]))
        new = memory.stand_ins(view, start, seeded(seed, model.scale.device))[0]
        new = model.decode(model.base.decode(new) if isinstance(model.base, PIAF) else new)
        return self._replace(rows=torch.cat([old, new.cpu()]), n_new=0)

    def summarised(self, binary: bool, seed: int) -> "Recent":
        """Keep only each column's mean and spread, from which a stream's model starts again."""
        rows = self.rows.mean(0).repeat(len(self.rows), 1)
        if not binary and len(rows) > 1:
            noise = torch.empty_like(rows).normal_(generator=seeded(seed, rows.device))
            rows += (noise - noise.mean(0)) * self.rows.std(0) / noise.std(0)
        return self._replace(rows=rows, n_new=0)
