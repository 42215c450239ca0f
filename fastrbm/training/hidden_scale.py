"""Keeping the variance of unbounded hidden units over the data at 1 (Tubiana et al., 2019).

Dividing a unit by s, and multiplying its weights and biases by s and its precisions by s², leaves
the visibles' distribution as it is. Without a rule for s, a penalty on the weights would only
shrink them along that direction, and a step of a given length would mean less and less.
"""

import math
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from fastrbm._ranks import Ranks
from fastrbm.models.model import Model
from fastrbm.models.rbm import RestrictedModel
from fastrbm.training.phases import Phases
from fastrbm.training.transforms import Trained, Transform

# Each step closes this share of the gap to the batch's variance.
_PACE = 0.05

# A unit that is pressed against zero has a small variance at any precision. Scaled up, it would
# become exponential, and one strong input would send it far away.
_LEAST_PRECISION = 0.05


@dataclass(eq=False)
class HiddenScale(Transform):
    """The rule alone sets a unit's mean log-precision, which gets no gradient."""

    model: RestrictedModel
    ranks: Ranks
    generator: torch.Generator | None

    @classmethod
    def of(cls, model: Model, ranks: Ranks, generator: torch.Generator | None) -> list[Transform]:
        """Return none unless the model has such units, and all that scales with them is learned."""
        if not (isinstance(model, RestrictedModel) and model.hidden_kind.sides):
            return []
        own = cls(model, ranks, generator)
        is_free = all(x.requires_grad for x in (model.hidden_log_precision, *own.linear()))
        return [own] if is_free else []

    def linear(self) -> list[Tensor]:
        model = self.model
        return [model.weight, model.hidden_bias, *model.hidden_splits()]

    def enter(self, phases: Phases, trained: Trained) -> None:
        if (grad := self.model.hidden_log_precision.grad) is not None:
            grad -= grad.mean(0)
        # The chains make up for a batch that is too small to have a variance.
        rows = cast(Tensor, phases.data[0])
        rows = rows if len(rows) > 1 else torch.cat([rows, cast(Tensor, phases.model[0])[:1]])
        hidden = self.model.view().draw(1, [rows, None], self.generator)[1]
        (self.variance,) = self.ranks.mean([hidden.var(0)])

    def leave(self, trained: Trained) -> None:
        log_precision = self.model.hidden_log_precision
        room = (math.log(_LEAST_PRECISION) - log_precision.amin(0)).clamp_(max=0)
        change = (_PACE * (self.variance - 1)).log1p_().clamp_(min=room)
        log_precision.add_(change)
        scale = change.mul_(0.5).exp_()
        for parameter in self.linear():
            parameter *= scale
