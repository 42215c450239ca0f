"""Setting rows aside to judge a model by. The split depends on the data alone, and on no seed."""

import math
from dataclasses import replace
from typing import cast

import numpy as np
import torch
from torch import Tensor

from fastrbm._domains import Domain
from fastrbm._ranks import Ranks, seeded
from fastrbm.training import items, orders
from fastrbm.training.items import Items
from fastrbm.training.sources import Source
from fastrbm.training.survey import Survey

# A tenth is held out. Of small data it is up to a fifth, and of large data at most so many rows,
# or frames, which each have a log Z to estimate.
_ENOUGH_ROWS, _MOST_ROWS, _MOST_FRAMES = 50, 2000, 1500

# A stream, or data of more rows, gives way to a sample in memory of at most this size.
_SAMPLED_ROWS, _SAMPLED_VALUES = 2**20, 2**25

# With fewer sequences, their ends are held out. With fewer different rows, repeats are the data.
_FEW_SEQUENCES, _FEW_ROWS = 10, 40


def sample(source: Source, survey: Survey) -> Source:
    """Return the source if `split` can take it, and otherwise a random part of one pass."""
    if source.n_items is not None and source.n_items <= _SAMPLED_ROWS:
        return source
    chance = min(_SAMPLED_ROWS, _SAMPLED_VALUES / source.n_columns) / survey.n_rows
    chance, generator = max(chance, 100 / survey.n_items), seeded(0, torch.device("cpu"))
    parts, picks = [], []
    for piece in source.pieces():
        picks.append(torch.rand(len(piece), generator=generator, device="cpu") < chance)
        parts.append(_taken(piece, picks[-1].nonzero()[:, 0]))
    weights = None if source.weights is None else source.weights[torch.cat(picks)]
    return _holding(source, items.joined(parts), weights)


def split(source: Source, domain: Domain, ranks: Ranks) -> tuple[Source, Source]:
    """Return the part to train on, and the part to judge by. A lone row has to be both."""
    found = [
        (_hashes(x), sum(map(len, x)) if source.sequential else len(x)) for x in source.pieces()
    ]
    hashes, n_rows = np.concatenate([x for x, _ in found]), sum(n for _, n in found)
    used = np.arange(len(hashes)) if source.weights is None else source.weights.nonzero()[:, 0]
    used = np.asarray(used)
    _, groups, counts = np.unique(hashes[used], return_inverse=True, return_counts=True)
    if source.sequential and min(ranks.gather(len(counts))) < _FEW_SEQUENCES:
        return _by_time(source, used)

    recurs = _recurs(source, domain, counts)[groups]
    keys = orders.mixed(hashes[used] + used.astype(np.uint64) * recurs)

    n = n_rows * len(used) / len(hashes)
    most = _MOST_FRAMES if source.sequential else _MOST_ROWS
    share = min(most / n, max(0.1, min(0.2, _ENOUGH_ROWS / n)))
    # One bound for all ranks keeps together the copies that lie in different shards.
    bound = max(ranks.gather(int(np.sort(keys)[math.ceil(share * len(used)) - 1])))
    held = keys <= np.uint64(bound)
    if any(ranks.gather(bool((~held).sum() < ranks.size))):
        return source, source
    return _part(source, used[~held]), _part(source, used[held])


def leaders(source: Source, domain: Domain) -> np.ndarray:
    """Return for each row the one whose side of a split it must take: its first copy, or itself."""
    hashes = np.concatenate([_hashes(x) for x in source.pieces()])
    _, firsts, groups, counts = np.unique(hashes, True, True, True)
    return np.where(_recurs(source, domain, counts)[groups], np.arange(len(hashes)), firsts[groups])


def _recurs(source: Source, domain: Domain, counts: np.ndarray) -> np.ndarray:
    """Copies of a row stay together, unless it recurs of its own accord.

    New data will then hold it too, and a part without it would not be like the whole.
    """
    n_states = max(domain.categories, 2) ** source.n_columns if domain.discrete else math.inf
    is_crowded = len(counts) < _FEW_ROWS or n_states <= 10 * int(counts.sum())
    return cast(
        np.ndarray, (is_crowded and not source.sequential) | (counts > 4 * np.median(counts))
    )


def _hashes(piece: Items) -> np.ndarray:
    if not isinstance(piece, Tensor):
        return np.concatenate([_hashes(x.reshape(1, -1)) for x in piece])
    bits = (piece.to("cpu", torch.float64) + 0.0).numpy().view(np.uint64)  # Adding drops a -0.
    places = orders.mixed(np.arange(1, bits.shape[1] + 1, dtype=np.uint64))
    return cast(np.ndarray, orders.mixed(bits + places).sum(1))


def _taken(piece: Items, indices: Tensor) -> Items:
    return piece[indices] if isinstance(piece, Tensor) else [piece[i] for i in indices.tolist()]


def _holding(source: Source, held: Items, weights: Tensor | None) -> Source:
    blank = Source(source.name, source.n_columns, source.sequential, weights=weights)
    if isinstance(held, Tensor):
        return blank.holding(held)
    return replace(blank, n_items=len(held), fetch=lambda indices: _taken(held, indices))


def _part(source: Source, places: np.ndarray) -> Source:
    kept, whole = torch.from_numpy(places), source.fetch
    assert whole is not None
    there = kept.to(source.device)
    return replace(
        source,
        n_items=len(kept),
        fetch=lambda indices: whole(there[indices.to(there.device)]),
        weights=None if source.weights is None else source.weights[kept],
    )


def _by_time(source: Source, used: np.ndarray) -> tuple[Source, Source]:
    """Hold out the last fifth of each sequence. One of a single frame is in both parts."""
    part = _part(source, used)
    sequences = [x for piece in part.pieces() for x in piece]
    share = min(0.2, _MOST_FRAMES / sum(map(len, sequences)))
    cuts = [(x, len(x) - math.ceil(share * len(x))) for x in sequences]
    starts, ends = [x[: max(cut, 1)] for x, cut in cuts], [x[cut:] for x, cut in cuts]
    return _holding(part, starts, part.weights), _holding(part, ends, part.weights)
