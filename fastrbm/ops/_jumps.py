"""Jumps between modes, as `_backends.jumps` describes them. Training alone calls this op."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastrbm._backends.choice import choose
from fastrbm._backends.jumps import SCOUTS, Jump, Marginal
from fastrbm._backends.marginals import OddLayers, SpikeLayer
from fastrbm._backends.slabs import Slabs
from fastrbm.ops._crossing import MISFIT, checked_layers, is_key
from fastrbm.ops._random import define_random, resolve_key, sampling_mode
from fastrbm.units.codes import unflatten
from fastrbm.units.unit import Unit

Tensors = Sequence[Tensor]


def jump(
    weights: Tensors,
    units: Sequence[Unit] | Slabs,
    data: Tensors,
    chains: Tensors,
    scouts: Tensor | None,
    pool: int,
    *,
    kept: int = 0,
    generator: torch.Generator | None = None,
    key: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the chains' odd layers side by side, or else their spikes, and the float64 scouts.

    ``data`` and ``chains`` have a matrix for each even layer. A spike-and-slab model's
    ``visible`` is the visibles' origin, and its result means nothing unless its Z is finite. With
    ``kept``, an RBM's biases have a row for each chain, and ``data`` is not read.
    """
    (parameters, codes), key = _flat(weights, units), resolve_key(weights[0], generator, key)
    hidden, climbed = _JUMP(weights, parameters, codes, data, chains, scouts, pool, kept, key)
    return hidden, climbed


def marginal(weights: Tensors, units: Sequence[Unit] | Slabs) -> Marginal:
    """Return the law of the units that jump."""
    return _model(weights, *_flat(weights, units))


def _flat(weights: Tensors, units: Sequence[Unit] | Slabs) -> tuple[Tensors, Sequence[int]]:
    if not isinstance(units, Slabs):
        return checked_layers(weights, units)
    vectors = units.visible, units.precision, units.spike_bias, units.slab_mean
    return vectors if units.modulation is None else (*vectors, units.modulation), ()


def _model(weights: Tensors, parameters: Tensors, codes: Sequence[int]) -> Marginal:
    """A model without codes is spike-and-slab."""
    if codes:
        return OddLayers(weights, unflatten(parameters, codes))
    origin, precision, spike_bias, slab_mean, *modulation = parameters
    tensors = origin, weights[0], precision, spike_bias, slab_mean
    return SpikeLayer(Slabs((), *tensors, modulation[0] if modulation else None))


def _jump(
    weights: Tensors,
    parameters: Tensors,
    codes: Sequence[int],
    data: Tensors,
    chains: Tensors,
    scouts: Tensor | None,
    pool: int,
    kept: int,
    key: Tensor,
) -> tuple[Tensor, Tensor]:
    fits = len(data) == len(chains) == len(weights) // 2 + 1
    if not (is_key(key) and pool > 0 and kept >= 0 and fits):
        raise ValueError(MISFIT)
    with sampling_mode(key.device):
        model, dtype = _model(weights, parameters, codes), parameters[0].dtype
        return choose(weights[0]).jump(Jump(model, data, chains, scouts, pool, dtype, kept), key)


def _fake_jump(
    weights: Tensors,
    parameters: Tensors,
    codes: object,
    data: object,
    chains: Tensors,
    scouts: object,
    pool: int,
    kept: int,
    key: object,
) -> tuple[Tensor, Tensor]:
    size, like = sum(weight.shape[1] for weight in weights[::2]), parameters[0]
    climbed = like.new_empty(SCOUTS + kept, size, dtype=torch.float64)
    return like.new_empty(chains[0].shape[0], size), climbed


_JUMP = define_random(
    "jump(Tensor[] weights, Tensor[] parameters, int[] codes, Tensor[] data, Tensor[] chains, "
    "Tensor? scouts, int pool, int kept, Tensor key) -> (Tensor, Tensor)",
    _jump,
    _fake_jump,
)
