"""Which runs `fit` tries when it is given no epochs, and how much work it allows them."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from fastrbm.models.machine import BoltzmannMachine
from fastrbm.models.model import Model
from fastrbm.models.recurrent import Recurrent
from fastrbm.training.batches import Batches
from fastrbm.training.history import Trial
from fastrbm.training.survey import Survey

# Work is counted in steps of a tiny RBM. A search gets some for the square root of the number of
# values in the data, up to the usual amount. Large data gets more, in proportion to its values.
_WORK_PER_ROOT, _VALUES_PER_WORK = 100, 350
_LEAST_WORK, _USUAL_WORK, _MOST_WORK = 1500, 44_000, 200_000

# A step costs one more for this many weights times rows, in the machine or in a network.
_MACHINE_PRODUCTS, _NETWORK_PRODUCTS = 8e6, 40e6

# And one more for this many frames in its batch, and for this many of a GRU's turns.
_FRAMES, _TIME_STEPS = 120, 25

# The longest run takes about this share of the work, and each is this many times the one before.
_LONGEST, _GROWTH, _LEAST_STEPS = 0.55, 4, 25

# Fewer passes can hardly overfit, so they say nothing of the weight decay.
_LEAST_EPOCHS = 6

# In nats. No smaller gain is worth more work.
_LEAST_ERROR = 0.02

# The weight decay times the rows, which is the precision of a Gaussian prior on each weight.
_PRECISIONS = 0, 1, 3, 10, 30, 100, 300, 1000


def batch_size(survey: Survey, sequential: bool) -> int:
    """The chains of rows cost more than a small batch does, but each frame has one of its own."""
    rows = min(max(16, survey.n_rows // 4), 256 if sequential else 128)
    return math.ceil(rows * survey.n_items / survey.n_rows)


def step_work(model: Model | Recurrent, batches: Batches) -> float:
    """Return about what a step costs. It depends on sizes alone, so that seeded runs repeat."""
    n_rows = batches.survey.n_rows / len(batches)
    machine = sum(x.numel() for x in model.machine.parameters())
    networks = sum(x.numel() for x in model.parameters()) - machine
    n_layers = len(model.tensors().weights) if isinstance(model, BoltzmannMachine) else 1
    work = (
        1 + max(n_rows, 128) * machine / _MACHINE_PRODUCTS + n_rows * networks / _NETWORK_PRODUCTS
    )
    if isinstance(model, Recurrent):
        length = batches.survey.n_rows / batches.survey.n_items
        work += n_rows / _FRAMES + length / _TIME_STEPS
    return work * (2 * n_layers - 1)  # For mean field and pretraining


@dataclass(frozen=True)
class Plan:
    """Ever longer runs, and at each length a climb from the best weight decay so far."""

    budget: float  # In epochs
    spare: float  # The epochs of a last run that is worth making, though the budget is spent
    lengths: Sequence[int]
    decays: Sequence[float]

    @classmethod
    def of(cls, model: Model | Recurrent, batches: Batches, weight_decay: float | None) -> "Plan":
        n_rows, epoch = batches.survey.n_rows, len(batches) * step_work(model, batches)
        n_values = n_rows * model.n_visible
        work = min(_WORK_PER_ROOT * math.sqrt(n_values), _USUAL_WORK)
        budget = min(max(work, n_values / _VALUES_PER_WORK, _LEAST_WORK), _MOST_WORK) / epoch
        lengths = [max(1, round(_LONGEST * budget))]
        while (shorter := lengths[0] // _GROWTH) * len(batches) >= _LEAST_STEPS:
            lengths.insert(0, shorter)
        decays = [x / n_rows for x in _PRECISIONS] if weight_decay is None else [weight_decay]
        return cls(budget, _USUAL_WORK / _GROWTH / epoch, lengths, decays)

    def next(self, trials: Sequence[Trial]) -> tuple[int, float] | None:
        """Return the epochs and the weight decay of the run that should follow these, if any."""
        if not trials:
            return self.lengths[0], self.decays[0]
        left, epochs = self.budget - sum(x.epochs for x in trials), trials[-1].epochs
        peers = [x for x in trials if x.epochs == epochs]
        leader = peers[0]
        for peer in peers:
            leader = peer if peer.score - leader.score > max(peer.error, _LEAST_ERROR) else leader
        place = self.decays.index(leader.weight_decay)
        for decay in reversed(self.decays[max(place - 1, 0) : place + 2]):
            # A decay that was too weak for a shorter run is too weak for this one.
            is_weak = decay < leader.weight_decay and _has_lost(decay, trials)
            if (
                _LEAST_EPOCHS <= epochs <= left
                and not is_weak
                and all(x.weight_decay != decay for x in peers)
            ):
                return epochs, decay

        longer = [x for x in self.lengths if x >= 2 * epochs]
        gains = [_gain(trials, length) for length in sorted({x.epochs for x in trials})[1:]]
        is_level = len(gains) > 1 and max(gains[-2:]) < 1
        if not longer or is_level or (gains and gains[-1] < -2):
            return None
        following = longer[0] if len(longer) > 1 and longer[0] <= left else int(left)
        return (following, leader.weight_decay) if following >= 2 * epochs else None


def _best(trials: Iterable[Trial]) -> Trial:
    return max(trials, key=lambda x: x.score)


def _gain(trials: Sequence[Trial], epochs: int) -> float:
    """Return how many standard errors runs of this length gained on all shorter ones."""
    leader = _best(x for x in trials if x.epochs == epochs)
    gap = leader.score - _best(x for x in trials if x.epochs < epochs).score
    return gap / max(leader.error, _LEAST_ERROR)


def _has_lost(decay: float, trials: Sequence[Trial]) -> bool:
    return any(
        strong.score - weak.score > 3 * max(strong.error, weak.error)
        for weak, strong in itertools.product(trials, repeat=2)
        if weak.epochs == strong.epochs and weak.weight_decay == decay < strong.weight_decay
    )
