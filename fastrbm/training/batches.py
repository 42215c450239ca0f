"""Shuffled batches of a data set, and each rank's share of them."""

import copy
import itertools
import math
from collections.abc import Callable, Hashable, Iterator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fastrbm._arguments import count
from fastrbm._domains import REAL
from fastrbm._ranks import Ranks, draw_seed, seeded
from fastrbm._transfers import Prefetcher, send
from fastrbm.models.model import Model
from fastrbm.models.recurrent import Recurrent
from fastrbm.ops._random import resolve_key
from fastrbm.ops._training import bernoulli
from fastrbm.training import clusters, orders
from fastrbm.training.items import Items
from fastrbm.training.screening import screened
from fastrbm.training.sources import Source
from fastrbm.training.statistics import Statistics
from fastrbm.training.step import Batch
from fastrbm.training.survey import Survey, are_shared, pooled, sample_size, survey

# By default a batch of sequences has about a 32nd of the frames, but at most this many.
_MOST_FRAMES = 1024

# The indices of about this many rows are worked out, and sent to their device, together.
_PLANNED_ROWS = 2**16


def generator_on(device: torch.device, generator: torch.Generator) -> torch.Generator:
    """Return this generator, or if it draws on another device, one that is seeded from it."""
    return (
        generator if generator.device.type == device.type else seeded(draw_seed(generator), device)
    )


def drawn(
    rows: Tensor, probabilities: bool, noise: Tensor | float | None, generator: torch.Generator
) -> Tensor:
    """Draw bits with these probabilities, or add noise of this standard deviation."""
    if probabilities:
        bits: Tensor = bernoulli(rows, resolve_key(rows, generator, None))
        return bits
    if noise is None:
        return rows
    normal = torch.randn(rows.shape, generator=generator, device=generator.device)
    return normal.to(rows).mul_(noise).add_(rows)


def default_size(n_rows: int) -> int:
    return min(128, max(16, n_rows // 32))


class Batches:
    """Ranks with the same data divide each batch. Ranks with different data each add a part.

    ``size`` counts a batch over all ranks, ``sample`` is some of this rank's rows, and
    ``pooled_sample`` some of all. The steps draw from ``generator``, on the model's device, and the
    rows' order comes from ``planner``.
    """

    def __init__(
        self,
        model: Model | Recurrent,
        source: Source,
        batch_size: int | None,
        generator: torch.Generator,
        ranks: Ranks,
    ) -> None:
        self.like, self.domain, self.ranks = next(model.parameters()), model.machine.domain, ranks
        own, self.sample = survey(source, self.like.dtype, self.domain)
        self.source, self.prefetch = source.resident(self.like.device), Prefetcher(self.like.device)
        surveys = ranks.gather(own)
        self.shared, self.survey, self.n_items = are_shared(surveys), pooled(surveys), own.n_items
        self.statistics, self.shards = self._statistics(self.survey), [x.n_items for x in surveys]
        # What one of this rank's rows counts for, as each rank draws by its own weights alone.
        self.importance = (own.weight / own.n_items) / (self.survey.weight / self.survey.n_items)
        self.edges = None if source.weights is None else source.weights.cumsum(0)
        self.pooled_sample = self.sample if self.shared else self._pooled_sample(surveys)

        self.is_regular = all(ranks.gather(source.n_items is not None))
        self.noise: Tensor | None = None  # A standard deviation to add to each column
        self._begin(batch_size, generator)

    def _pooled_sample(self, surveys: list[Survey]) -> Tensor:
        """A shard may lack whole clusters, so each gives rows in proportion to its weight."""
        weights = [x.moments.weight for x in surveys]
        rate = min(sum(x.n_rows for x in surveys), sample_size(self.source)) / sum(weights)
        rows = self.sample[: math.ceil(rate * weights[self.ranks.rank])]
        rows = torch.cat(self.ranks.gather(rows.clone()))
        return rows[torch.randperm(len(rows), generator=seeded(0, rows.device), device=rows.device)]

    @cached_property
    def is_clustered(self) -> bool:
        """All ranks must ask together."""
        return self.ranks.first(lambda: clusters.is_clustered(self.pooled_sample, self.domain))

    def _begin(self, batch_size: int | None, generator: torch.Generator) -> None:
        self.generator = generator_on(self.like.device, generator)
        self.planner = generator_on(torch.device("cpu"), generator)
        self.size = count("batch_size", self._default_size() if batch_size is None else batch_size)
        name, n_ranks = self.source.name, self.ranks.size
        if not (fewest := min(self.shards) // (n_ranks if self.shared else 1)):
            raise ValueError(f"{name} has fewer rows than there are ranks, {n_ranks}.")
        # Even sizes, because a last batch of one row would count as much as a full one.
        self.count = min(math.ceil(self.survey.n_items / self.size), fewest)
        self.plan: dict[str, Any] = {}  # All that is random in an unfinished epoch's order

    def anew(self, batch_size: int | None, generator: torch.Generator) -> "Batches":
        """Return the same data for another run."""
        other = copy.copy(self)
        other._begin(batch_size, generator)
        return other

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
            return {"seed": draw_seed(self.planner)}
        return {"order": orders.draw(self.n_items, self.planner), "offset": self._offset()}

    def _offset(self) -> float | None:
        if self.edges is None:
            return None
        return torch.rand((), generator=self.planner, device="cpu").item()

    def epoch(self, number: int, first: int) -> Iterator[Batch]:
        """Yield the planned epoch's batches from batch ``first`` on, as `prepared` takes them."""
        own = slice(self.ranks.rank, None, self.ranks.size) if self.shared else slice(None)
        if self.source.n_items is None:
            for batch in itertools.islice(self._streamed(number), first, None):
                yield self._sent(batch[own])
            return
        stride = math.ceil(_PLANNED_ROWS / self.size)
        for start in range(first, self.count, stride):
            parts = [self._places(i) for i in range(start, min(start + stride, self.count))]
            places = range(parts[0].start, parts[-1].stop)
            indices = orders.look_up(self.plan["order"], self.n_items, places)
            for part in self._weighted(indices, self.plan["offset"]).split([*map(len, parts)]):
                yield self._sent(self.source.fetch(part[own]))  # type: ignore[misc]

    def _places(self, batch: int, n_items: int | None = None) -> range:
        size, longer = divmod(n_items or self.n_items, self.count)
        return range(*(i * size + min(i, longer) for i in (batch, batch + 1)))

    def form(self, index: int, batch: Batch) -> Hashable | None:
        """Return what fixes the shapes of this batch on every rank, if that is known."""
        if self.ranks.size == 1:
            return None if batch.lengths is not None else (batch.rows.shape, batch.rows.dtype)
        if self.source.sequential or not self.is_regular:
            return None
        return tuple(len(self._places(index, n)) for n in self.shards)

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

    def another(self) -> Tensor:
        """Return rows that are drawn independently of the epoch's, as `prepared` takes them."""
        n = len(self.sample) if self.source.n_items is None else self.n_items
        shape = (min(math.ceil(self.size / self.ranks.size), n),)
        picks = torch.randint(n, shape, generator=self.planner, device="cpu")
        if self.source.n_items is None:
            return self.prefetch(self.sample[picks])
        return self._sent(self.source.fetch(self._weighted(picks, self._offset()))).rows  # type: ignore[misc, no-any-return]

    def _weighted(self, indices: Tensor, offset: float | None) -> Tensor:
        if self.edges is not None and offset is not None:
            # Evenly spaced points, so an epoch has each row its expected number of times, ± 1.
            points = (indices.double() + offset) * (self.edges[-1] / self.n_items)
            last = torch.searchsorted(self.edges, self.edges[-1])
            indices = torch.searchsorted(self.edges, points, right=True).minimum(last)
        return send(indices, self.source.device)

    def _sent(self, items: Items) -> Batch:
        if isinstance(items, Tensor):
            return Batch(self.source.convert(self.prefetch(items)))
        lengths = [*map(len, items)]
        padded = pad_sequence([x.to(self.like.dtype) for x in items], batch_first=True)
        is_ragged = min(lengths) < max(lengths)
        return Batch(
            self.prefetch(padded), torch.tensor(lengths, device="cpu") if is_ragged else None
        )

    def prepared(self, rows: Tensor) -> Tensor:
        """Return rows for the loss. Those that may differ from the first pass are checked again."""
        is_sound = None
        if not self.source.repeatable:
            rows, is_sound = screened(rows, self.domain, self.like)
        rows = drawn(rows.to(self.like), self.survey.probabilities, self.noise, self.generator)
        # The error may come many steps late, and this stops the guard in time.
        return rows if is_sound is None else rows.where(is_sound, torch.nan)
