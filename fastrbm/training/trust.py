"""The trust region: shortening steps that would change the model faster than its chains can follow.

A gradient from chains is right only while they have the model's law. One step that moves a mode by
many nats leaves them in the wrong modes, and the steps after it overshoot further each time.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from fastrbm._arguments import amount
from fastrbm._backends.choice import without_autocast
from fastrbm._ranks import ALONE, Ranks
from fastrbm.models.machine import BoltzmannMachine
from fastrbm.models.model import Model
from fastrbm.training import rates
from fastrbm.training.phases import Phases, checked, joined
from fastrbm.training.transforms import Transform, Update

# The limit is this many nats up to this width, and beyond it grows in proportion. A wide model
# changes each row by many small terms, which the chains follow unit by unit.
_NATS, _NARROW = 0.5, 50

# A step that is further out than this comes from an absurd rate, which should fail and say so.
_SHORTEST = 1e-3


def default_limit(model: Model) -> float:
    return _NATS * max(1, rates.width(model) / _NARROW)


@contextmanager
def region(
    model: Model, phases: Phases, energies: Tensor, limit: float, ranks: Ranks = ALONE
) -> Iterator[Tensor]:
    """Shorten the step that the ``with`` block takes, to about ``limit`` nats at most.

    A step is measured by the standard deviation of the change in ``energies``, the free energies
    of the batch and then the chains. That ignores what all rows gain alike, which only changes Z.
    The tensor that it gives ends up with the share of the step that was undone.
    """
    learned = [x.detach() for x in model.parameters() if x.requires_grad]
    before = [x.clone() for x in learned]
    yield (undone := learned[0].new_zeros(()))
    with torch.no_grad():
        changes = model.state_energy(joined(phases.data, phases.model)) - energies
        (variance,) = ranks.mean([changes.var()])
        undone += 1 - (limit * variance.rsqrt()).nan_to_num(1).clamp(_SHORTEST, 1)
        for new, old in zip(learned, before, strict=True):
            new.lerp_(old, undone)


class Trusted(Update):
    """An update within the `region`, for a loop that has kept no energies."""

    def __init__(
        self,
        model: BoltzmannMachine,
        optimiser: torch.optim.Optimizer,
        transforms: Sequence[Transform],
        limit: float | None,
        ranks: Ranks,
    ) -> None:
        super().__init__(optimiser, transforms)
        self.model, self._ranks = model, ranks
        limit = default_limit(model) if limit is None else limit
        self._limit = limit if limit == math.inf else amount("trust_limit", limit)

    @torch.no_grad()
    def step(self, phases: Phases) -> None:
        """Take a step from the gradients that the parameters hold, and clear those."""
        model, view = self.model, self.model.view()
        with without_autocast(view.weights[0].device):
            rows = checked(phases, view)
            energies = model.state_energy(joined(rows.data, rows.model))
            with region(model, rows, energies, self._limit, self._ranks) as undone:
                super().step(phases)
            for transform in self.transforms:
                transform.shortened(undone, set(self.trained()))
