"""The ops on a layered model behind one signature, for tests that treat them alike."""

import oracle
import torch

from fastrbm import ops


def gibbs(state, model, **options):
    return list(ops.gibbs(state, *model, **{"steps": 2, "key": _key(model)} | options))


def anneal(state, model, **options):
    base = [layer.replace(scale=None) for layer in model.layers]
    defaults = {"base": base, "betas": [0.25, 0.5, 1.0], "key": _key(model)}
    state, log_weights = ops.anneal(state, *model, **defaults | options)
    return [*state, log_weights]


def tempered_gibbs(state, model, **options):
    """Start every rung from ``state``. The results keep their batch axes in front of the rungs."""
    weight, parameters = model.weights[0], model.tensors()[len(model.weights) :]
    axes = max(getattr(x, "ndim", 1) for x in [*state, *parameters])
    # The base brings the axis of the rungs, so that the other arguments arrive as they are given.
    zero = torch.zeros([1] * (axes + 1), dtype=weight.dtype, device=weight.device)
    base = [_centred(layer, zero) for layer in model.layers]
    defaults = {"base": base, "betas": [0.5, 0.75, 1.0], "steps": 2, "key": _key(model)}
    result = ops.tempered_gibbs(state, *model, **defaults | options)
    tallies = result.accepted.movedim(0, -1), result.headings.movedim(0, -1), result.round_trips
    return [*(x.movedim(0, -2) for x in result.state), *tallies]


def mean_field(state, model, **options):
    return list(ops.mean_field(state, *model, **{"steps": 2} | options))


def energy(state, model):
    return [ops.energy(state, *model)]


def free_energy(state, model):
    return [ops.free_energy(state[0], model.weights[0], model.layers[:2])]


def _centred(layer, zero):
    ones = [1.0] * len(layer.positive)
    return type(layer)(*[zero] * max(len(ones), 1), *ones)


def _key(model):
    return torch.tensor([1, 0], device=model.weights[0].device)


SAMPLERS, ENERGIES = [gibbs, anneal, tempered_gibbs], [energy, free_energy]
SWEEPS = [*SAMPLERS, mean_field]
LAYERED = SWEEPS + ENERGIES


def example(kinds="GBB", *batch, rows=()):
    """Return a small state, and its model."""
    model = oracle.random_model(kinds, (5, 3, 4, 2)[: len(kinds)], scaled=True, rows=rows)
    return oracle.random_state(model, *batch), model
