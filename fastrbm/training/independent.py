"""Turning any model into the one of independent units that fits the data."""

from collections.abc import Iterator

import torch
from torch import Tensor

from fastrbm.flows.made import MADE
from fastrbm.models.machine import BoltzmannMachine
from fastrbm.models.model import Model
from fastrbm.models.recurrent import Recurrent
from fastrbm.models.spike_slab import SpikeSlabRBM
from fastrbm.training import networks
from fastrbm.training.batches import Batches
from fastrbm.training.statistics import match_mean

# Weights keep this norm, which costs no likelihood and lets later training tell the units apart.
_NORM, _LOG_MODULATION = 0.01, -12.0


@torch.no_grad()
def make_independent(model: Model | Recurrent, batches: Batches, min_std: float) -> None:
    """Set every tensor that this takes, frozen or not."""
    for weight in _outputs(model):
        weight.zero_()
    machine, data = model.machine, batches.statistics
    seen = networks.start(model, data, batches.measure)
    # A flow now only shifts and scales each column, so shares of a spread carry over.
    share = batches.survey.moments.variance.to(data.spread).sqrt() / data.spread
    std = seen.spread * share.clamp(min=min_std)

    if isinstance(machine, SpikeSlabRBM):
        _shrink(machine.free_weight)
        machine.visible_bias.copy_(seen.mean)
        machine.log_precision.copy_(-2 * std.log())
        machine.hidden_bias.zero_()
        machine.slab_mean.zero_()
        if machine.log_modulation is not None:
            machine.log_modulation.fill_(_LOG_MODULATION)
        return
    assert isinstance(machine, BoltzmannMachine)
    weights, (visible, *hidden), log_variance = machine.tensors()
    for weight in machine.weight_parameters():
        _shrink(weight)
    for bias in hidden:
        bias.fill_(-_NORM)  # At zero, `fit` would take the model for a fresh one.
    if log_variance is None and not machine.domain.discrete:
        match_mean(machine, seen, {*map(id, machine.parameters())})
    elif log_variance is None:
        visible.copy_(machine.domain.smoothed_bias(seen.mean, seen.n_rows).view_as(visible))
    else:
        weights[0].mul_(std[:, None])
        visible.copy_(seen.mean)
        log_variance.copy_(2 * std.log())


def _outputs(model: Model | Recurrent) -> Iterator[Tensor]:
    """Yield the weights through which the networks act."""
    if isinstance(model, Recurrent):
        yield model.readout.weight
    for module in model.modules():
        if isinstance(module, MADE):
            yield module.layers[-1].get_parameter("weight")


def _shrink(weight: Tensor) -> None:
    weight.mul_(_NORM / weight.norm().clamp(min=_NORM))
