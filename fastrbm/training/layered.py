"""The steps that `fit` takes in a restricted or a deep machine."""

from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor

from fastrbm.models.layered import LayeredModel
from fastrbm.training import centring, trust
from fastrbm.training.adaptive import AdaptiveRate
from fastrbm.training.phases import Phases
from fastrbm.training.statistics import Statistics


class LayeredSteps:
    """Adam, or with ``another``, which gives further batches, SGD under the adaptive rate."""

    def __init__(
        self,
        model: LayeredModel,
        statistics: Statistics,
        *,
        peak: float,
        gradient: str,
        another: Callable[[], tuple[Tensor, ...]] | None,
        weight_decay: float,
        min_std: float,
    ) -> None:
        self.model, self.peak, self.another = model, peak, another
        self.spread = None if model.binary else statistics.spread
        learned = [x for x in model.parameters() if x.requires_grad]
        self.inner = (torch.optim.SGD if another else torch.optim.Adam)(learned, peak, fused=True)
        self.optimiser = centring.for_data(
            gradient, model, self.inner, statistics, weight_decay=weight_decay, min_std=min_std
        )
        self.adaptive = AdaptiveRate(model, self.optimiser, upper_bound=peak) if another else None
        limited = len(model.tensors().weights) > 1 or gradient == "enhanced" or another
        self.limit = trust.default_limit(model) if limited else None

    def largest_weight(self) -> float:
        """Return it in nats, or in spreads of its column."""
        first, *upper = (weight.detach() for weight in self.model.tensors().weights)
        if self.spread is not None:
            first = torch.stack([first.amin(1), first.amax(1)]) / self.spread
        bounds = [bound.abs() for weight in (first, *upper) for bound in weight.aminmax()]
        return torch.stack(bounds).max().item()

    def step(self, phases: Phases, share: float) -> float:
        """Take a step, at this share of the peak unless adaptive, and return its rate."""
        with trust.region(self.model, phases, self.limit) if self.limit else nullcontext():
            if self.adaptive and self.another:
                return self.adaptive.step(phases, *self.another())
            self.inner.param_groups[0]["lr"] = rate = self.peak * share
            self.optimiser.step(phases)
        return rate
