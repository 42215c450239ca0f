"""The steps that `fit` takes in a restricted or a deep machine."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from fastrbm._data import numbers
from fastrbm._ranks import Ranks
from fastrbm.models.layered import LayeredModel
from fastrbm.training import centring, trust
from fastrbm.training.adam import Adam
from fastrbm.training.adaptive import AdaptiveRate
from fastrbm.training.phases import Phases
from fastrbm.training.statistics import Statistics


class LayeredSteps:
    """Adam, or with ``another``, which gives further batches, SGD under the adaptive rate."""

    def __init__(
        self,
        model: LayeredModel,
        statistics: Statistics,
        sample: Tensor,
        *,
        peak: float,
        gradient: str,
        another: Callable[[], tuple[Tensor, ...]] | None,
        weight_decay: float,
        min_std: float,
        ranks: Ranks,
    ) -> None:
        self.model, self.peak, self.another, self.ranks = model, peak, another, ranks
        self.spread = None if model.domain.discrete else statistics.spread
        learned = [x for x in model.parameters() if x.requires_grad]
        self.inner = (
            torch.optim.SGD(learned, peak, fused=True) if another else Adam(learned, lr=peak)
        )
        self.optimiser = centring.for_data(
            gradient,
            model,
            self.inner,
            statistics,
            weight_decay=weight_decay,
            min_std=min_std,
            ranks=ranks,
        )
        if isinstance(self.optimiser, centring.WhitenedGradient):
            self.optimiser.find_directions(sample, statistics)
        self.adaptive = (
            AdaptiveRate(model, self.optimiser, upper_bound=peak, distributed=ranks.size > 1)
            if another
            else None
        )
        limited = len(model.tensors().weights) > 1 or gradient == "enhanced" or another
        self.limit = trust.default_limit(model) if limited else None

    def largest_weight(self) -> float:
        """Return it in nats, or in spreads of its column."""
        first, *upper = (weight.detach() for weight in self.model.tensors().weights)
        if self.spread is not None:
            first = torch.stack([first.amin(1), first.amax(1)]) / self.spread
        values = numbers([bound for weight in (first, *upper) for bound in weight.aminmax()])
        return math.nan if any(map(math.isnan, values)) else max(max(values), -min(values))

    def step(self, phases: Phases, share: float) -> float:
        """Take a step, at this share of the peak unless adaptive, and return its rate."""
        with (
            trust.region(self.model, phases, self.limit, self.ranks)
            if self.limit
            else nullcontext()
        ):
            if self.adaptive and self.another:
                return self.adaptive.step(phases, *self.another())
            self.inner.param_groups[0]["lr"] = rate = self.peak * share
            self.optimiser.step(phases)
        return rate

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"optimiser": self.inner.state_dict()}
        if isinstance(self.optimiser, centring.CentredGradient):
            state |= {"offsets": self.optimiser.running, "steps": self.optimiser.steps}
        if isinstance(self.optimiser, centring.WhitenedGradient):
            state["shrinkage"] = self.optimiser.shrinkage
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.inner.load_state_dict(state["optimiser"])
        if isinstance(self.optimiser, centring.CentredGradient):
            self.optimiser.running, self.optimiser.steps = state["offsets"], state["steps"]
        if isinstance(self.optimiser, centring.WhitenedGradient):
            self.optimiser.shrinkage = state["shrinkage"]
