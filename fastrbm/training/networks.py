"""Starting and stepping the networks that wrap an RBM: a flow's MADEs, and a GRU."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from fastrbm.flows.made import MADE
from fastrbm.flows.pairwise import INITIAL_LOGIT, PairwiseStep
from fastrbm.models.model import Model
from fastrbm.models.piaf import PIAF
from fastrbm.models.recurrent import READOUT_GAIN, Recurrent
from fastrbm.training.adam import Adam
from fastrbm.training.statistics import Statistics

# A gradient is cut to this many times the running mean of its norm, which moves at this pace. A
# flow's gradient on one odd row can be thousands of times the usual, and would stall Adam.
_LONGEST, _PACE = 2.0, 0.1


def flow_of(model: Model | Recurrent) -> PIAF | None:
    inner = model.base if isinstance(model, Recurrent) else model
    return inner if isinstance(inner, PIAF) else None


def _is_untouched(location: Tensor, scale: Tensor) -> bool:
    return not location.any() and bool((scale == 1).all())


@torch.no_grad()
def start(
    model: Model | Recurrent,
    statistics: Statistics,
    measure: Callable[[Callable[[Tensor], Tensor]], Statistics],
) -> Statistics:
    """Give fresh wrappers the data's scale, and return the statistics that the machine sees.

    ``measure`` gives the statistics of a function of the data's rows.
    """
    seen = statistics
    if flow := flow_of(model):
        fresh = all(cast(PairwiseStep, step).is_fresh() for step in flow.flow)
        if flow.standardise and fresh and _is_untouched(flow.location, flow.scale):
            # The encoded rows then start with a standard deviation of 1.
            flow.location.copy_(statistics.mean)
            flow.scale.copy_(statistics.spread * (1 + math.exp(-INITIAL_LOGIT)) ** flow.steps)
            if flow.base.visible_bias.any() or flow.base.hidden_bias.any():
                flow.base_location.copy_(statistics.mean)
                flow.base_scale.copy_(statistics.spread)
        seen = measure(partial(flow.encoded_rows, "data"))
        # A constant column is encoded as little more than its rounding.
        least = statistics.spread * flow.base_scale / flow.scale
        seen = replace(seen, spread=seen.spread.maximum(least))
    if isinstance(model, Recurrent) and not model.machine.binary:
        small = model.readout.weight.abs().max() <= READOUT_GAIN / math.sqrt(model.hidden_size)
        if small and _is_untouched(model.location, model.scale):
            model.location.copy_(statistics.mean)
            model.scale.copy_(statistics.spread)
            if len(model.base.shift_sizes) > 1:
                model.shift_scale[model.n_hidden :] = seen.spread
    return seen


def _networks(model: Model | Recurrent) -> Iterator[tuple[list[nn.Parameter], int]]:
    """Yield each network's parameters, and its width."""
    if isinstance(model, Recurrent):
        yield [*model.rnn.parameters(), *model.readout.parameters()], model.hidden_size
    for module in model.modules():
        if isinstance(module, MADE):
            yield list(module.parameters()), max((module.n_features, *module.hidden))


def default_peak(width: int) -> float:
    """Adam moves all of a unit's weights in concert, so a wider network needs a lower rate."""
    return min(0.01, 1.5 / width)


class NetworkSteps:
    """Adam on each network that has anything to learn."""

    def __init__(self, model: Model | Recurrent, peak: float | None, weight_decay: float) -> None:
        self.networks: list[list[nn.Parameter]] = []
        groups = []
        for parameters, width in _networks(model):
            if learned := [x for x in parameters if x.requires_grad]:
                self.networks.append(learned)
                rate = default_peak(width) if peak is None else peak
                for matrices, decay in ((True, weight_decay), (False, 0.0)):
                    chosen = [x for x in learned if (x.ndim > 1) == matrices]
                    groups.append({"params": chosen, "peak": rate, "weight_decay": decay})
        self.adam = Adam(groups, betas=(0.9, 0.99)) if groups else None
        self.usual: list[Tensor | None] = [None] * len(self.networks)

    def step(self, share: float) -> None:
        if self.adam is None:
            return
        for i, parameters in enumerate(self.networks):
            grads = [x.grad for x in parameters if x.grad is not None]
            norm, usual = nn.utils.get_total_norm(grads), self.usual[i]
            if usual is None or not usual > 0:
                usual = norm
            elif norm > _LONGEST * usual:
                torch._foreach_mul_(grads, _LONGEST * usual / norm)
            self.usual[i] = usual.lerp(norm.minimum(_LONGEST * usual), _PACE)
        for group in self.adam.param_groups:
            group["lr"] = group["peak"] * share
        self.adam.advance()

    def state_dict(self) -> dict[str, Any]:
        return {"optimiser": self.adam and self.adam.state_dict(), "norms": self.usual}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.adam:
            self.adam.load_state_dict(state["optimiser"])
        self.usual = state["norms"]
