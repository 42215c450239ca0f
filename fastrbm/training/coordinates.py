"""Adam on a continuous RBM, in coordinates that do not depend on the visibles' scale.

Behind a flow or a GRU, the spread that the RBM has to explain changes many times over as they
learn. Its weights are therefore measured in its own standard deviations, and follow those.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

from fastrbm._ranks import Ranks
from fastrbm.models.rbm import GaussianRBM
from fastrbm.models.spike_slab import SpikeSlabRBM
from fastrbm.training.adam import Adam
from fastrbm.training.phases import Phases
from fastrbm.training.statistics import Statistics

_OFFSET_RATE = 0.1

Named = dict[str, Tensor]


class ScaleFreeSteps:
    """Subclasses map ``free`` to the parameters. A frozen parameter is its own coordinate."""

    weight_name: str
    origin: Tensor
    offset: Tensor | float = 0.5

    def __init__(
        self,
        machine: GaussianRBM | SpikeSlabRBM,
        statistics: Statistics,
        *,
        peak: float,
        variance_peak: float,
        weight_decay: float,
        min_std: float,
        ranks: Ranks,
    ) -> None:
        self.machine, self.peak, self.ranks = machine, peak, ranks
        self.learned = {name: x for name, x in machine.named_parameters() if x.requires_grad}
        self.spread = statistics.spread.to(machine.visible_bias)
        self.least_log_variance = 2 * (self.spread.log() + math.log(min_std))
        with torch.no_grad():
            free = self._coordinates()
        self.free = {name: free[name].detach().clone().requires_grad_() for name in self.learned}
        groups = [
            {
                "params": [x],
                "peak": variance_peak if name in ("log_variance", "log_precision") else peak,
                "weight_decay": weight_decay if name == self.weight_name else 0.0,
            }
            for name, x in self.free.items()
        ]
        self.adam = Adam(groups, betas=(0.9, 0.99))

    def _coordinates(self) -> Named:
        raise NotImplementedError

    def _parameters(self) -> Named:
        """Return the learned parameters as functions of ``free``."""
        raise NotImplementedError

    def _limit(self) -> None:
        """Keep ``free`` within the floor on the variance."""
        raise NotImplementedError

    def largest_weight(self) -> float:
        weights = [x.detach().abs().max() for name, x in self.free.items() if "log_" not in name]
        return torch.stack(weights).max().item() if weights else 0.0

    def step(self, phases: Phases, share: float) -> float:
        values = self._parameters()
        torch.autograd.backward(
            [values[name] for name in self.learned], [x.grad for x in self.learned.values()]
        )
        for group in self.adam.param_groups:
            group["lr"] = group["peak"] * share
        self.adam.advance()
        with torch.no_grad():
            self._limit()
            values = self._parameters()
            for name, parameter in self.learned.items():
                parameter.copy_(values[name])
                parameter.grad = None
        return self.peak * share

    def state_dict(self) -> dict[str, Any]:
        return {
            "optimiser": self.adam.state_dict(),
            "free": {name: x.detach() for name, x in self.free.items()},
            "origin": self.origin,
            "offset": self.offset,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.adam.load_state_dict(state["optimiser"])
        self.origin, self.offset = state["origin"], state["offset"]
        for name, x in self.free.items():
            x.detach().copy_(state["free"][name])


class GaussianSteps(ScaleFreeSteps):
    """Its coordinates are ``W / σ``, and the biases about a running mean of the data's features.

    About any other point, the weights of units that are mostly off would all grow in one direction,
    and make a mode far from the data.
    """

    machine: GaussianRBM
    weight_name = "weight"

    def step(self, phases: Phases, share: float) -> float:
        assert phases.data[1] is not None
        with torch.no_grad():
            (features,) = self.ranks.mean([phases.data[1].mean(0)])
            self.offset = self.offset + _OFFSET_RATE * (features - self.offset)
            free = self._coordinates()
            for name in {"visible_bias", "hidden_bias"} & self.free.keys():
                self.free[name].copy_(free[name])
        return super().step(phases, share)

    def _coordinates(self) -> Named:
        weight, log_variance = self.machine.weight, self.machine.log_variance
        self.origin = centre = self.machine.visible_bias + (weight * self.offset).sum(1)
        return {
            "weight": weight * torch.exp(-0.5 * log_variance)[:, None],
            "visible_bias": torch.zeros_like(centre),
            "hidden_bias": self.machine.hidden_bias + (centre / log_variance.exp()) @ weight,
            "log_variance": log_variance,
        }

    def _parameters(self) -> Named:
        free, machine = self.free, self.machine
        log_variance = free.get("log_variance", machine.log_variance)
        weight: Tensor = machine.weight
        if "weight" in free:
            weight = free["weight"] * torch.exp(0.5 * log_variance)[:, None]
        pull = (weight * self.offset).sum(1)
        centre = machine.visible_bias + pull
        if "visible_bias" in free:
            centre = self.origin + self.spread * free["visible_bias"]
        return {
            "weight": weight,
            "visible_bias": centre - pull,
            "hidden_bias": free.get("hidden_bias", 0) - (centre / log_variance.exp()) @ weight,
            "log_variance": log_variance,
        }

    def _limit(self) -> None:
        if "log_variance" in self.free:
            self.free["log_variance"].clamp_(min=self.least_log_variance)


class SpikeSlabSteps(ScaleFreeSteps):
    """All its parameters but the visible bias are free of scale as they stand."""

    machine: SpikeSlabRBM
    weight_name = "free_weight"

    def _coordinates(self) -> Named:
        self.origin = self.machine.visible_bias.clone()
        return {**self.learned, "visible_bias": torch.zeros_like(self.origin)}

    def _parameters(self) -> Named:
        bias = self.origin + self.spread * self.free.get("visible_bias", 0)
        return {**self.free, "visible_bias": bias}

    def _limit(self) -> None:
        # The precision is highest with every spike on.
        log_precision = self.free.get("log_precision", self.machine.log_precision)
        shares = self.free.get("log_modulation", self.machine.log_modulation)
        room = -self.least_log_variance
        if "log_precision" in self.free:
            log_precision.clamp_(
                max=room if shares is None else room - softplus(shares.logsumexp(1))
            )
        elif shares is not None and "log_modulation" in self.free:
            most = (room - log_precision).expm1().clamp(min=1e-6).log()
            shares -= (shares.logsumexp(1) - most).clamp(min=0)[:, None]
