"""For each op, its commonest call ("plain") and the one that asks most of a tile ("full").

The ops on layers also have those with dReLU units for the hidden bits, or for the Gaussians.
"""

from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch

from fastrbm._backends import gradients
from fastrbm._backends.flows import Autoregression, Gated, Masked
from fastrbm._backends.philox import Coins, Uniforms
from fastrbm._backends.problem import Exchange, Ladder, Problem
from fastrbm._backends.resampling import MOST_IN_A_BLOCK, Population
from fastrbm._backends.slabs import Slabs
from fastrbm._backends.subjects import outline
from fastrbm._backends.triton import tiles
from fastrbm.units.bernoulli import Bernoulli
from fastrbm.units.categorical import Categorical
from fastrbm.units.drelu import DReLU
from fastrbm.units.gaussian import Gaussian
from fastrbm.units.spin import Spin
from fastrbm.units.unit import Unit

Call = tuple[Any, ...]

FORMS = "plain", "full", "drelu_plain", "drelu_full"

_ON_LAYERS = *tiles.WITH_SITES, "energy", "free_energy", "gradients"
_KEY = torch.tensor([1, 0])


def _binary(chains: int) -> Problem:
    """The chains stand on four rungs."""
    weight, batch = torch.zeros(784, 500), [4, chains // 4]
    states = [torch.zeros(*batch, size) for size in weight.shape]
    binary = [Bernoulli(torch.zeros(size)) for size in weight.shape]
    return Problem(batch, states, [weight], binary, [None] * 2)


def _problem(tile: tiles.Tile, full: bool) -> Problem:
    if not full:
        return _binary(256)
    state = [torch.zeros(4, 64, 500)] * 3
    by_row, shared = (
        Problem(
            [4, 64],
            state,
            [torch.zeros(500, 500)] * 2,
            [*[Gaussian(x, x, scale=x)] * 2, Spin(x, scale=x)],
            [x > 0] * 3,
        )
        for x in (torch.ones(4, 1, 500), torch.ones(500))
    )
    return by_row if tiles.has_registers(tile, outline(by_row)) else shared


def _site_problem(full: bool) -> Problem:
    """In the full form an odd and an even layer of each sort both gather and multiply."""
    if not full:
        layers: list[Unit] = [
            Categorical(torch.zeros(31, 21)),
            Bernoulli(torch.zeros(100)),
        ]
        state = [torch.zeros(4, 64, 31, dtype=torch.int64), None]
        return Problem([4, 64], state, [torch.zeros(651, 100)], layers, [None] * 2)
    x, indices = torch.ones(4, 1, 500), torch.zeros(4, 64, 25, dtype=torch.int64)
    each = {
        "G": (Gaussian(x, x, scale=x), torch.zeros(4, 64, 500), x > 0),
        "C": (Categorical(x.unflatten(-1, (-1, 20))), indices, indices[:, :1] > 0),
    }
    units, given, clamp = zip(*(each[kind] for kind in "CCGGCCG"), strict=True)
    return Problem([4, 64], given, [torch.zeros(500, 500)] * (len(units) - 1), units, clamp)


def _unscaled(layer: Unit) -> Unit:
    return layer if isinstance(layer, Categorical) else layer.replace(scale=None)


def _rectified(problem: Problem, full: bool) -> Problem:
    layers = list(problem.layers)
    for i, layer in enumerate(layers):
        if isinstance(layer, Gaussian) if full else i == 1:
            x, *_ = layer.tensors().values()
            layers[i] = DReLU(x, x, x, x, scale=layer.scale)
    return replace(problem, layers=layers)


def _layered(op: str, tile: tiles.Tile, full: bool, rectified: bool = False) -> Call:
    problem = _site_problem(full) if op.startswith("site_") else _problem(tile, full)
    return _call_on(_rectified(problem, full) if rectified else problem, op, full)


def plain_call(op: str, chains: int) -> Call:
    return _call_on(_binary(chains), op, False)


def _call_on(problem: Problem, op: str, full: bool) -> Call:
    betas, parity = torch.linspace(0, 1, 4), torch.tensor(0)
    two = replace(problem, weights=problem.weights[:1], layers=problem.layers[:2])
    two = replace(two, state=[problem.state[0], None], clamp=[None] * 2)
    annealed = replace(problem, base=list(map(_unscaled, problem.layers)))
    ladder = Ladder(betas, parity, torch.zeros(problem.batch, dtype=torch.int64))
    state = [torch.zeros(4, 3), torch.zeros(4, 3, dtype=torch.bool)]
    needed = [True] * len(gradients.inputs(two))
    chains = torch.zeros(MOST_IN_A_BLOCK if full else 100)
    each: dict[str, Call] = {
        "gibbs": (problem, _KEY, 3),
        "mean_field": (problem, 3),
        "anneal": (annealed, _KEY, betas),
        "tempered_gibbs": (annealed, _KEY, ladder, 3),
        "replica_exchange": (Exchange(state, betas[1:].double(), parity, _KEY),),
        "uniforms": (Uniforms(_KEY, 1000),),
        "bernoulli": (Coins(torch.zeros(1000), _KEY),),
        "resample": (Population(chains, chains, chains, 50, _KEY),),
        "energy": (problem,),
        "free_energy": (two, True),
        "gradients": (two, torch.ones(two.batch), torch.ones(two.shapes()[1]), needed),
    }
    return each[op.removeprefix("site_")]


def _slabs(op: str, tile: tiles.Tile, full: bool) -> Call:
    """The full form has a modulation, and a bias, a clamp and a β that differ between rows."""
    weight, visible, hidden = torch.zeros(784, 500), torch.zeros(4, 64, 784), torch.zeros(4, 1, 500)
    model = Slabs([4, 64], visible, weight, visible[0, 0], hidden[0, 0], hidden[0, 0], None)
    if full:
        model = model._replace(spike_bias=hidden, modulation=weight)
        model = model._replace(clamp=visible[:, :1] > 0, beta=hidden[..., :1])
    return model, _KEY, torch.linspace(0, 1, 4) if op == "spike_slab_anneal" else 3


def _masked(op: str, tile: tiles.Tile, full: bool) -> Call:
    """The full form has odd sizes, whose values are read singly, if the tile takes those."""
    n_in, n_out = (783, 501) if full and tile in (tiles.MASKED, tiles.HALVES) else (784, 512)
    dtype = (
        torch.float32
        if tile in (tiles.MASKED, tiles.SHORT_MASKED)
        else torch.float16
        if full
        else torch.bfloat16
    )
    x, output = (torch.zeros(256, size, dtype=dtype) for size in (n_in, n_out))
    degrees = torch.arange(n_in), torch.arange(n_out)
    layer = Masked(x, x.new_zeros(n_out, n_in), output[0], *degrees, False, 1)
    return (layer,) if op == "masked_linear" else (layer, output, output, [True] * 3)


def _gated(op: str, tile: tiles.Tile, full: bool) -> Call:
    x, pairs = torch.zeros(256, 784 - full), torch.zeros(256, 784 - full, 2)
    step = Gated(x, pairs[..., 0], pairs[..., 1], True)
    return (step,) if op == "gated_affine" else (step, x, x[:, 0])


def _autoregression(op: str, tile: tiles.Tile, full: bool) -> Call:
    n, *hidden = (783, 501, 1, 501, 501) if full else (784, 512, 512, 512)
    weights = [torch.zeros(above, below) for below, above in pairwise([n, *hidden, 2 * n])]
    biases, degrees = [x[:, 0] for x in weights], [torch.arange(size) for size in hidden]
    return (Autoregression(torch.zeros(256, n), weights, biases, degrees, 1),)


def _sites(op: str, tile: tiles.Tile, full: bool) -> Call:
    """The full form of a gather reads a transposed weight."""
    if op != "site_gather":
        return _layered(op, tile, full)
    weight = torch.zeros(100, 651).T if full else torch.zeros(651, 100)
    return torch.zeros(256, 31, dtype=torch.int64), weight


_MAKERS = {
    "site": _sites,
    "spike": _slabs,
    "masked": _masked,
    "gated": _gated,
    "made": _autoregression,
}


def calls(op: str, tile: tiles.Tile) -> dict[str, Call]:
    make = _MAKERS.get(op.partition("_")[0], _layered)
    each = {"plain": make(op, tile, False), "full": make(op, tile, True)}
    if op.removeprefix("site_") in _ON_LAYERS:
        each |= {f"drelu_{form}": _layered(op, tile, form == "full", True) for form in each}
    return each
