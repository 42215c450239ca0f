"""Shuffled batches of a data set, and each rank's share of them."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fastrbm._arguments import count
from fastrbm._domains import REAL
from fastrbm._ranks import Ranks, draw_seed
from fastrbm.models.model import Model
from fastrbm.models.recurrent import Recurrent
from fastrbm.training import orders
from fastrbm.training.items import Items
from fastrbm.training.sources import Source
from fastrbm.training.statistics import Statistics
from fastrbm.training.survey import Survey, are_shared, pooled, survey

# By default a batch of sequences has about a 32nd of the frames, but at most this many.
_MOST_FRAMES = 1024

# The arguments of a loss: rows, or padded sequences and their lengths.
Batch = tuple[Tensor, ...]


def default_size(n_rows: int) -> int:
    return min(128, max(16, n_rows // 32))


class Batches:
    """Ranks with the same data divide each batch. Ranks with different data each add a part.

    ``size`` counts a batch over all ranks, and ``sample`` is some of this rank's rows.
    """

    def __init__(
        self,
        model: Model | Recurrent,
        source: Source,
        batch_size: int | None,
        generator: torch.Generator,
        ranks: Ranks,
    ) -> None:
        self.source, self.generator, self.ranks = source, generator, ranks
        self.like = next(model.parameters())
        own, self.sample = survey(source, self.like.dtype, model.machine.domain)
        surveys = ranks.gather(own)
        self.shared, self.survey, self.n_items = are_shared(surveys), pooled(surveys), own.n_items
        self.statistics = self._statistics(self.survey)
        # What one of this rank's rows counts for, as each rank draws by its own weights alone.
        self.importance = (own.weight / own.n_items) / (self.survey.weight / self.survey.n_items)
        self.edges = None if source.weights is None else source.weights.cumsum(0)

        self.size = count("batch_size", self._default_size() if batch_size is None else batch_size)
        fewest = min(x.n_items for x in surveys) // (ranks.size if self.shared else 1)
        if not fewest:
            raise ValueError(f"{source.name} has fewer rows than there are ranks, {ranks.size}.")
        # Even sizes, because a last batch of one row would count as much as a full one.
        self.count = min(math.ceil(self.survey.n_items / self.size), fewest)
        self.noise: Tensor | None = None  # A standard deviation to add to each column
        self.plan: dict[str, Any] = {}  # All that is random in an unfinished epoch's order

    def _statistics(self, whole: Survey) -> Statistics:
        return Statistics.from_moments(whole.moments, whole.n_rows, whole.dtype, self.like)

    def _default_size(self) -> int:
        n_items, n_rows = self.survey.n_items, self.survey.n_rows
        if size := getattr(self.source.iterable, "batch_size", None):
            return int(size) * (1 if self.shared else self.ranks.size)
        if self.source.sequential:
            return math.ceil(min(_MOST_FRAMES, max(16, n_rows // 32)) * n_items / n_rows)
        return default_size(n_rows)

    def measure(self, function: Callable[[Tensor], Tensor]) -> Statistics:
        """Return the statistics of a function of the rows."""
        source = self.source.mapped(function, self.source.n_columns)
        own, _ = survey(source, self.like.dtype, REAL)
        return self._statistics(pooled(self.ranks.gather(own)))

    def __len__(self) -> int:
        return self.count

    def shuffle(self) -> None:
        """Plan the next epoch."""
        self.plan = self.ranks.first(self._draw_plan) if self.shared else self._draw_plan()

    def _draw_plan(self) -> dict[str, Any]:
        if self.source.n_items is None:
            return {"seed": draw_seed(self.generator)}
        order = orders.draw(self.n_items, self.generator)
        return {"order": order, "offset": None if self.edges is None else self._uniform(1).item()}

    def epoch(self, number: int, first: int) -> Iterator[Batch]:
        """Yield the planned epoch's batches, from batch ``first`` on."""
        own = slice(self.ranks.rank, None, self.ranks.size) if self.shared else slice(None)
        if self.source.n_items is None:
            for batch in itertools.islice(self._streamed(number), first, None):
                yield self._prepared(self.source.converted(batch[own]))
        else:
            for i in range(first, self.count):
                indices = orders.look_up(self.plan["order"], self.n_items, self._places(i)[own])
                yield self._take(indices, self.plan["offset"])

    def _places(self, batch: int) -> range:
        size, longer = divmod(self.n_items, self.count)
        return range(*(i * size + min(i, longer) for i in (batch, batch + 1)))

    def _streamed(self, number: int) -> Iterator[Items]:
        """A pass that is shorter than the first one is made up from another."""
        done, seed = 0, self.plan["seed"]
        while done < self.count:
            sizes, before = (len(self._places(i)) for i in range(done, self.count)), done
            for batch in self.source.stream(sizes, seed=seed + done, epoch=number + 1):
                if len(batch) >= (self.ranks.size if self.shared else 1):
                    done += 1
                    yield batch
            if done == before:
                raise ValueError(
                    f"{self.source.name} gave {self.n_items} examples when first read, but now "
                    "gives none. Its __iter__ must start afresh each time."
                )

    def another(self) -> Batch:
        """Return a batch that is drawn independently of the epoch's."""
        n = len(self.sample) if self.source.n_items is None else self.n_items
        shape = (min(math.ceil(self.size / self.ranks.size), n),)
        picks = torch.randint(n, shape, generator=self.generator, device=self.generator.device)
        if self.source.n_items is None:
            return self._prepared(self.sample[picks.cpu()])
        return self._take(picks.cpu(), None if self.edges is None else self._uniform(1).item())

    def _take(self, indices: Tensor, offset: float | None) -> Batch:
        if self.edges is not None and offset is not None:
            # Evenly spaced points, so an epoch has each row its expected number of times, ± 1.
            points = (indices.double() + offset) * (self.edges[-1] / self.n_items)
            last = torch.searchsorted(self.edges, self.edges[-1])
            indices = torch.searchsorted(self.edges, points, right=True).minimum(last)
        return self._prepared(self.source.take(indices))

    def _prepared(self, batch: Items) -> Batch:
        if isinstance(batch, Tensor):
            return (self._drawn(batch.to(self.like)),)
        padded = pad_sequence([x.to(self.like) for x in batch], batch_first=True)
        return self._drawn(padded), torch.tensor([*map(len, batch)], device="cpu")

    def _uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator, device=self.generator.device)

    def _drawn(self, batch: Tensor) -> Tensor:
        if self.survey.probabilities:
            return (self._uniform(*batch.shape).to(batch.device) < batch).to(batch)
        if self.noise is not None:
            device = self.generator.device
            normal = torch.randn(batch.shape, generator=self.generator, device=device)
            return batch.addcmul(normal.to(batch), self.noise.to(batch))
        return batch
